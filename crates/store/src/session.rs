//! A route's owner's view of the database, from taking the route over until the first error.

use std::collections::{BTreeMap, HashMap, HashSet};

use estorno_core::{
    config::Route,
    event::Event,
    flow::Flow,
    leases::flow_lease,
    relay::{Checkpoint, HeldLane, HeldRow, HeldState, Load, Loaded, Origin, Room},
    text::matches_pattern,
    wal::{Slice, Snapshot},
};
use jiff::Timestamp;

use crate::{
    Cursor, Error, Result, Store, Token,
    backend::Owner,
    copies::{COPIED_EVENT, COPY_SIZE, WITH_COPY, take_copy},
    outbox::{KIND, Snapshots, Window, event_columns, row_size, take_event},
    routes::topics_json,
    sql::{Param, Row, Rows, sql, to_json},
};

/// The widest stretch of the outbox that one page scans.
const PAGE_SPAN: i64 = 4096;
/// Past this, only the log has a gap's further causes.
const GAP_CHARS: usize = 2000;

pub struct Page<M = Cursor> {
    pub events: Vec<(Event, Origin<M>)>,
    /// The source has nothing else for the route up to here. `None` if the cursor did not move.
    pub passed: Option<M>,
    /// More can be read at once.
    pub has_more: bool,
}

/// After any error, drop it and all that was read through it, and open another.
pub struct RouteSession {
    store: Store,
    owner: Owner,
    patterns: Vec<String>,
    /// Only events of this type are read.
    kind: Option<String>,
    pub start_at: Option<Timestamp>,
    /// The default group of a route from a broker.
    pub broker_group: Option<String>,
    /// What such a route knows of its place in the broker.
    pub places: BTreeMap<String, String>,
    /// When such a route left format 1.
    pub upgraded_at: Option<Timestamp>,
    window: Window,
    /// Events that were set aside before the cursor reached them.
    already_held: HashSet<i64>,
    /// `None` once every replay request has been read.
    replayed_up_to: Option<i64>,
    revision: i64,
    /// An operator has changed the route, so the session should hand over to a new one.
    pub outdated: bool,
    pub paused: bool,
    pub error: Option<String>,
}

impl Store {
    pub async fn open_route(&self, route: &Route, token: Token) -> Result<RouteSession> {
        self.open_cursor(&route.name, Some(route), token).await
    }

    /// Its events are those that start the flow.
    pub async fn open_flow(&self, flow: &Flow, token: Token) -> Result<RouteSession> {
        Ok(RouteSession {
            kind: Some(flow.start.clone()),
            ..self.open_cursor(&flow_lease(&flow.name), None, token).await?
        })
    }

    async fn open_cursor(&self, name: &str, route: Option<&Route>, token: Token) -> Result<RouteSession> {
        let backend = &*self.0;
        let (fence, cursor) = (backend.fence("$2"), backend.cursor_columns());
        // A write, so that it waits for any commit of an earlier session whose outcome is unknown.
        let claim = sql!(
            "UPDATE estorno.routes SET version = version + 1 WHERE name = $1 AND {fence}
             RETURNING id, version, revision, paused, error, start_at, broker_group, coalesce(places, '{{}}'), upgraded_at,
                 topics, {cursor}",
            name,
            token.0
        );
        let mut row = backend.write(claim).await?.one()?;
        let owner = Owner { route: row.take()?, token, version: row.take()? };
        let (revision, paused, error, start_at) = (row.take()?, row.take()?, row.take()?, row.take()?);
        let (broker_group, places, upgraded_at) = (row.take()?, row.take_json()?, row.take()?);
        let topics: String = row.take()?;
        if let Some(route) = route.filter(|route| topics != topics_json(route)) {
            self.change_topics(owner, route).await?;
        }
        let window = backend.reopen(&Cursor::take(&mut row)?).await?;
        let passed = backend.passed();
        let held_ahead = sql!(
            "SELECT h.seq FROM estorno.held h JOIN estorno.routes r ON r.id = h.route
             JOIN estorno.outbox o ON o.seq = h.seq WHERE h.route = $1 AND NOT {passed}",
            owner.route
        );
        Ok(RouteSession {
            store: self.clone(),
            owner,
            patterns: route.map_or_else(|| vec![backend.pattern("*")], |route| self.patterns(route)),
            kind: None,
            start_at,
            broker_group,
            places,
            upgraded_at,
            window,
            already_held: backend.read(held_ahead).await?.decode(Row::take)?.into_iter().collect(),
            replayed_up_to: Some(i64::MIN),
            revision,
            outdated: false,
            paused,
            error,
        })
    }

    /// One event for each of `seqs`, in that order.
    pub(crate) async fn events_of_route(
        &self,
        route: i64,
        reads_a_broker: bool,
        seqs: &[i64],
    ) -> Result<Vec<Event>> {
        let backend = &*self.0;
        let list = Param::ints(seqs.iter().copied());
        let events = if reads_a_broker {
            let wanted = backend.is_in("h.seq", "$1");
            // `+ 0` keeps the plan off the indexes that start with the route, which would scan all its rows.
            let copies = sql!(
                "SELECT {COPIED_EVENT} FROM estorno.held h {WITH_COPY} WHERE {wanted} AND h.route + 0 = $2",
                list,
                route
            );
            backend.read(copies).await?.decode(take_copy)?
        } else {
            let (columns, wanted) = (event_columns(backend), backend.is_in("o.seq", "$1"));
            backend
                .read(sql!("SELECT {columns} FROM estorno.outbox o WHERE {wanted}", list))
                .await?
                .decode(take_event)?
        };
        let by_seq: HashMap<_, _> = events.into_iter().map(|event| (event.seq, event)).collect();
        Ok(seqs.iter().map(|&seq| by_seq.get(&seq).cloned().unwrap_or_else(|| Event::missing(seq))).collect())
    }

    /// Retained events that only the new topics match are owed too, though the cursor has passed them. Topics that
    /// come back, as when an old node restarts in a rollout, owe only what was written since they left.
    async fn change_topics(&self, owner: Owner, route: &Route) -> Result<()> {
        let backend = &*self.0;
        let patterns = Param::texts(self.patterns(route));
        let (passed, fence, since_start) = (backend.passed(), backend.fence("$4"), self.since_start());
        let (new, old) = (backend.topic_matches("$2"), backend.topic_matches("r.patterns"));
        let (former, before_leaving) =
            (backend.topic_matches("r.former_patterns"), backend.is_before("former_mark"));
        let mark = backend.settled_mark();
        let owe = sql!(
            "INSERT INTO estorno.replays (route, seq) SELECT r.id, o.seq FROM estorno.routes r, estorno.outbox o
             WHERE r.id = $1 AND {passed} AND {new} AND NOT {old} AND NOT ({former} AND {before_leaving}) AND {since_start}
             ON CONFLICT DO NOTHING",
            owner.route,
            patterns.clone()
        );
        let change = sql!(
            "UPDATE estorno.routes SET patterns = $2, topics = $3, former_patterns = patterns, former_mark = {mark}
             WHERE id = $1 AND {fence} RETURNING id",
            owner.route,
            patterns,
            topics_json(route),
            owner.token.0
        );
        backend.transact(vec![owe, change.required()]).await.map(drop)
    }
}

impl RouteSession {
    /// The lanes that have held rows, and the first free position.
    pub async fn held_lanes(&self) -> Result<(Vec<HeldLane>, i64)> {
        let route = self.owner.route;
        let lanes = sql!(
            "SELECT lane, count(*), count(*) FILTER (WHERE state = 'parked') > 0, max(retry_at) FROM estorno.held
             WHERE route = $1 AND state <> 'discarded' GROUP BY lane",
            route
        );
        let lanes = self.store.0.read(lanes).await?.decode(|row| {
            Ok(HeldLane { lane: row.take()?, rows: row.take()?, parked: row.take()?, retry_at: row.take()? })
        })?;
        let next = sql!("SELECT coalesce(max(position), 0) + 1 FROM estorno.held WHERE route = $1", route);
        Ok((lanes, self.store.0.read(next).await?.one()?.take()?))
    }

    /// All that the route has read, if it has finished its replays and its window.
    pub fn read_so_far(&self) -> Option<Snapshot> {
        let is_between_windows = self.replayed_up_to.is_none() && self.window.is_finished();
        Snapshot::parse(&self.window.cursor.snapshots.as_ref().filter(|_| is_between_windows)?.open)
    }

    /// Reads a window from memory. The table must have nothing between [`Self::read_so_far`] and `read`.
    pub fn read_slice(&mut self, read: &Snapshot, slice: &Slice, topics: &[String], page: &mut Page) {
        let window = Snapshots { done: read.text().into(), open: slice.to.text().into() };
        let cursor = Cursor { snapshots: Some(window.into()), last_seq: 0 };
        let unread = slice.events.iter().filter(|(transaction, _)| !read.sees(*transaction));
        let owed = unread.map(|(_, event)| event).filter(|event| {
            topics.iter().any(|pattern| matches_pattern(pattern, &event.topic))
                && self.start_at.is_none_or(|start| event.time >= start)
                && !self.already_held.remove(&event.seq)
        });
        page.events.extend(owed.map(|event| (event.clone(), Origin::Source(cursor.at(event.seq)))));
        self.window = Window::new(cursor, Vec::new());
        page.passed = Some(self.window.cursor.clone());
    }

    /// The next events that the route owes: replays first, then the outbox.
    pub async fn read(&mut self, room: Room) -> Result<Page> {
        if let Some(after) = self.replayed_up_to {
            return self.read_replays(after, room).await;
        }
        if self.window.is_finished() {
            let polled = self.store.0.poll(self.owner, &self.window.cursor).await?;
            self.owner.version = polled.version;
            self.outdated |= polled.revision != self.revision;
            self.window = polled.window;
        }
        match self.window.next_range(PAGE_SPAN) {
            Some(range) => self.read_range(range, room).await,
            None => Ok(Page { events: Vec::new(), passed: None, has_more: false }),
        }
    }

    async fn read_range(&mut self, (first, last): (i64, i64), room: Room) -> Result<Page> {
        let backend = &*self.store.0;
        let mut page =
            sql!("", first, last, room.bytes, room.events, Param::texts(&self.patterns), self.start_at);
        let (in_window, matches) =
            (backend.in_window(&self.window.cursor, &mut page), backend.topic_matches("$5"));
        let matches = self
            .kind
            .as_deref()
            .map_or(matches.clone(), |kind| format!("{matches} AND {KIND} = {}", page.bind(kind)));
        let owed = format!("{in_window} AND {matches} AND ($6 IS NULL OR o.created_at >= $6)");
        let (size, columns) = (row_size(), event_columns(backend));
        page.sql = format!(
            "SELECT {size}, {columns} FROM estorno.outbox o
             WHERE {owed} AND o.seq BETWEEN $1 AND $2 AND o.seq <= coalesce((
                 SELECT seq FROM (
                     SELECT o.seq, sum({size}) OVER (ORDER BY o.seq ROWS UNBOUNDED PRECEDING) AS total
                     FROM estorno.outbox o WHERE {owed} AND o.seq BETWEEN $1 AND $2 ORDER BY o.seq LIMIT $4
                 ) sizes WHERE total >= $3 ORDER BY seq LIMIT 1), $2)
             ORDER BY o.seq LIMIT $4"
        );
        let rows = backend.read(page).await?.decode(|row| Ok((row.take::<usize>()?, take_event(row)?)))?;
        let is_cut_short =
            rows.len() >= room.events || rows.iter().map(|(size, _)| size).sum::<usize>() >= room.bytes;
        let reached = rows.last().filter(|_| is_cut_short).map_or(last, |(_, event)| event.seq);
        let events =
            rows.into_iter().map(|(_, event)| event).filter(|event| !self.already_held.remove(&event.seq));
        let events = events.map(|event| (self.window.cursor.at(event.seq), event));
        let events = events.map(|(cursor, event)| (event, Origin::Source(cursor))).collect();
        self.window.advance(reached);
        Ok(Page { events, passed: Some(self.window.cursor.clone()), has_more: !self.window.is_finished() })
    }

    async fn read_replays(&mut self, after: i64, room: Room) -> Result<Page> {
        let size = row_size();
        let requests = sql!(
            "SELECT p.seq, {size} FROM estorno.replays p LEFT JOIN estorno.outbox o ON o.seq = p.seq
             WHERE p.route = $1 AND p.seq > $2 ORDER BY p.seq LIMIT $3",
            self.owner.route,
            after,
            room.events
        );
        let requests =
            self.store.0.read(requests).await?.decode(|row| Ok((row.take::<i64>()?, row.take()?)))?;
        let seqs = within_budget(requests, room.bytes);
        self.replayed_up_to = seqs.last().copied();
        let events = self.events(&seqs).await?.into_iter().zip(seqs);
        let events = events.map(|(event, seq)| (event, Origin::Replay(seq))).collect();
        Ok(Page { events, passed: None, has_more: true })
    }

    /// The first held rows of each lane, with their events, as far as `bytes` allows.
    pub async fn load(&self, loads: &[Load], bytes: usize) -> Result<Vec<Loaded>> {
        if loads.is_empty() {
            return Ok(Vec::new());
        }
        let mut statement = sql!("", self.owner.route);
        let lanes = loads.iter().map(|load| {
            let (lane, rows) = (statement.bind(load.lane), load.rows);
            format!(
                "SELECT * FROM (SELECT * FROM estorno.held WHERE route = $1 AND lane = {lane} AND state <> 'discarded'
                 ORDER BY position LIMIT {rows}) one_lane"
            )
        });
        let lanes = lanes.collect::<Vec<_>>().join(" UNION ALL ");
        let (size, with_event) = match self.broker_group {
            Some(_) => (COPY_SIZE.to_owned(), WITH_COPY),
            None => (row_size(), "LEFT JOIN estorno.outbox o ON o.seq = h.seq"),
        };
        statement.sql = format!(
            "SELECT h.position, h.lane, h.seq, h.attempts, h.replayed, {size}
             FROM ({lanes}) h {with_event} ORDER BY h.position"
        );
        let rows = self.store.0.read(statement).await?.decode(|row| {
            let (position, lane, seq, attempts, replayed) =
                (row.take()?, row.take()?, row.take()?, row.take()?, row.take()?);
            let state = HeldState::Waiting;
            Ok((
                HeldRow { position, lane, seq, state, attempts, retry_at: None, error: None, replayed },
                row.take()?,
            ))
        })?;
        let mut found: HashMap<_, _> = loads.iter().map(|load| (load.lane, Some(Vec::new()))).collect();
        found.extend(rows.iter().map(|(row, _)| (row.lane, None)));
        let rows = within_budget(rows, bytes);
        let events = self.events(&rows.iter().map(|row| row.seq).collect::<Vec<_>>()).await?;
        for (event, row) in events.into_iter().zip(rows) {
            found.entry(row.lane).or_default().get_or_insert_default().push((event, row));
        }
        Ok(loads
            .iter()
            .map(|load| Loaded { lane: load.lane, rows: found.remove(&load.lane).flatten() })
            .collect())
    }

    async fn events(&self, seqs: &[i64]) -> Result<Vec<Event>> {
        self.store.events_of_route(self.owner.route, self.broker_group.is_some(), seqs).await
    }

    /// Whether the route owes an event of any other key. It may scan the whole backlog.
    pub async fn has_keys_besides(&self, keys: &[String]) -> Result<bool> {
        let backend = &*self.store.0;
        let (ahead, owed, listed) = (backend.ahead(), self.store.owed(), backend.is_in("o.key", "$2"));
        let select = sql!(
            "SELECT 1 FROM estorno.routes r, estorno.outbox o
             WHERE r.id = $1 AND {ahead} AND {owed} AND (o.key IS NULL OR NOT {listed}) LIMIT 1",
            self.owner.route,
            Param::texts(keys)
        );
        Ok(!backend.read(select).await?.is_empty())
    }

    /// A number below that of every held event, from which to count down those that a broker gives.
    pub async fn first_free_seq(&self) -> Result<i64> {
        let lowest =
            sql!("SELECT coalesce(min(seq), 0) - 1 FROM estorno.held WHERE route = $1", self.owner.route);
        self.store.0.read(lowest).await?.one()?.take()
    }

    /// Whether the route has set aside fewer events than this.
    pub async fn holds_fewer_than(&self, events: usize) -> Result<bool> {
        let beyond =
            sql!("SELECT 1 FROM estorno.held WHERE route = $1 LIMIT 1 OFFSET $2", self.owner.route, events);
        Ok(self.store.0.read(beyond).await?.is_empty())
    }

    /// Records how many messages wait in the broker, for `status`.
    pub async fn note_backlog(&self, messages: u64) -> Result<()> {
        let Owner { route, version, .. } = self.owner;
        let note = sql!(
            "UPDATE estorno.routes SET backlog = $3 WHERE id = $1 AND version = $2",
            route,
            version,
            messages as usize
        );
        self.store.0.write(note).await.map(drop)
    }

    /// A gap that an operator has yet to accept gains each further cause.
    pub async fn note_places(&mut self, places: BTreeMap<String, String>, gap: Option<&str>) -> Result<()> {
        let (Owner { route, version, .. }, flushed) = (self.owner, self.store.0.flushed());
        let note = sql!(
            "UPDATE estorno.routes SET places = $3, gap = coalesce(CASE WHEN gap <> $4 AND length(gap) < {GAP_CHARS} THEN gap || ', and ' || $4 END, gap, $4)
             WHERE id = $1 AND version = $2 RETURNING {flushed}",
            route,
            version,
            to_json(&places),
            gap
        );
        self.store.0.write(note).await?.one()?;
        self.places = places;
        Ok(())
    }

    /// Records that a route from a broker has delivered or set aside all that was sent before `time`.
    pub async fn note_caught_up(&self, time: Timestamp) -> Result<()> {
        let Owner { route, version, .. } = self.owner;
        let note = sql!(
            "UPDATE estorno.routes SET caught_up_at = $3 WHERE id = $1 AND version = $2",
            route,
            version,
            time
        );
        self.store.0.write(note).await.map(drop)
    }

    /// Commits the cursor, the held rows and the route's error together.
    pub async fn commit(&mut self, checkpoint: Checkpoint<Cursor>, error: Option<String>) -> Result<()> {
        let revision = self.store.0.checkpoint(self.owner, checkpoint, error.as_deref()).await?;
        self.owner.version += 1;
        self.outdated |= revision != self.revision;
        self.error = error;
        Ok(())
    }

    /// Looks for an operator's changes, for when nothing else has asked the database lately.
    pub async fn refresh(&mut self) -> Result<()> {
        let statement = sql!("SELECT version, revision FROM estorno.routes WHERE id = $1", self.owner.route);
        let mut row = self.store.0.read(statement).await?.one()?;
        if row.take::<i64>()? != self.owner.version {
            return Err(Error::Stale);
        }
        self.outdated |= row.take::<i64>()? != self.revision;
        Ok(())
    }
}

/// The longest start of `items` whose sizes fit, and at least one item.
fn within_budget<T>(items: Vec<(T, usize)>, bytes: usize) -> Vec<T> {
    let mut total = 0;
    let fits = |(_, size): &(T, usize)| {
        let has_room = total < bytes;
        total += size;
        has_room
    };
    items.into_iter().take_while(fits).map(|(item, _)| item).collect()
}
