//! A route's owner's view of the database, from taking the route over until the first error.

mod broker;
mod held;
mod pages;
mod replays;

use std::collections::{BTreeMap, HashSet};

use estorno_core::{
    config::Route,
    event::Event,
    flow::Flow,
    leases::flow_lease,
    relay::{Checkpoint, Origin, Repairs, Unread},
};
use jiff::Timestamp;

use self::replays::Replays;
use crate::{
    Cursor, Error, Result, Store, Token,
    backend::Owner,
    events::EventFilter,
    outbox::Window,
    routes::topics_json,
    sql::{Param, Row, Rows, sql},
};

const REPAIRS_AT_ONCE: usize = 1024;

pub struct Page<M = Cursor> {
    /// Replays that must be set aside before any further event of their key is taken.
    pub replays_ahead: Vec<Unread>,
    pub events: Vec<(Event, Origin<M>)>,
    /// The source has nothing else for the route up to here. `None` if the cursor did not move.
    pub passed: Option<M>,
    /// More can be read at once.
    pub has_more: bool,
}

impl<M> Default for Page<M> {
    fn default() -> Self {
        Self { replays_ahead: Vec::new(), events: Vec::new(), passed: None, has_more: false }
    }
}

/// What operators have done since the owner last asked.
pub struct Changes {
    pub repairs: Repairs,
    /// The route is paused or renamed.
    pub must_halt: bool,
}

/// After any error, drop it and all that was read through it, and open another.
pub struct RouteSession {
    store: Store,
    name: String,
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
    /// Events that were set aside or discarded before the cursor reached them.
    already_held: HashSet<i64>,
    /// The end of the last page from the table.
    read_to: i64,
    /// Where the next look ahead goes on.
    looked_to: i64,
    newest_seen: i64,
    replays: Replays,
    revision: i64,
    /// An operator has changed the route, so the owner should call [`Self::take_changes`].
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
            name: name.to_owned(),
            owner,
            patterns: route.map_or_else(|| vec![backend.pattern("*")], |route| self.patterns(route)),
            kind: None,
            start_at,
            broker_group,
            places,
            upgraded_at,
            window,
            already_held: backend.read(held_ahead).await?.decode(Row::take)?.into_iter().collect(),
            read_to: 0,
            looked_to: 0,
            newest_seen: 0,
            replays: Replays::default(),
            revision,
            outdated: route.is_some(),
            paused,
            error,
        })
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
        for piece in self.pieces(&EventFilter::default()).await? {
            let mut owe = sql!("", owner.route, patterns.clone());
            let in_piece = piece.condition(backend, &mut owe);
            owe.sql = format!(
                "INSERT INTO estorno.replays (route, seq) SELECT r.id, o.seq FROM estorno.routes r, estorno.outbox o
                 WHERE r.id = $1 AND {in_piece} AND {passed} AND {new} AND NOT {old} AND NOT ({former} AND {before_leaving})
                     AND {since_start}
                 ON CONFLICT DO NOTHING"
            );
            backend.write(owe).await?;
        }
        let change = sql!(
            "UPDATE estorno.routes SET patterns = $2, topics = $3, former_patterns = patterns, former_mark = {mark},
                 moved_at = estorno.clock(0)
             WHERE id = $1 AND {fence} RETURNING id",
            owner.route,
            patterns,
            topics_json(route),
            owner.token.0
        );
        backend.write(change).await?.one().map(drop)
    }
}

impl RouteSession {
    /// Commits the cursor, the held rows and the route's error together.
    pub async fn commit(&mut self, checkpoint: Checkpoint<Cursor>, error: Option<String>) -> Result<()> {
        self.replays.finish(&checkpoint.finished_replays);
        let revision = self.store.0.checkpoint(self.owner, checkpoint, error.as_deref()).await?;
        self.owner.version += 1;
        self.note_revision(revision);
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
        self.note_revision(row.take()?);
        Ok(())
    }

    fn note_revision(&mut self, revision: i64) {
        if std::mem::replace(&mut self.revision, revision) != revision {
            self.outdated = true;
            self.replays.look_again();
        }
    }

    /// The session stays `outdated` while there may be more.
    pub async fn take_changes(&mut self) -> Result<Changes> {
        let (backend, Owner { route, version, token }) = (self.store.0.clone(), self.owner);
        let look = sql!(
            "SELECT revision, paused OR name <> $3, EXISTS (SELECT 1 FROM estorno.repairs WHERE route = $1)
             FROM estorno.routes WHERE id = $1 AND version = $2",
            route,
            version,
            self.name.as_str()
        );
        let mut row = backend.read(look).await?.one()?;
        self.note_revision(row.take()?);
        let mut changes = Changes { repairs: Repairs::default(), must_halt: row.take()? };
        self.outdated = row.take()?;
        if !self.outdated {
            return Ok(changes);
        }
        let (fence, Repairs { lanes, discarded }) = (backend.fence("$3"), &mut changes.repairs);
        let lock = sql!(
            "UPDATE estorno.routes SET revision = revision WHERE id = $1 AND version = $2 AND {fence} RETURNING 1",
            route,
            version,
            token.0
        );
        let first = format!(
            "SELECT lane, seq FROM estorno.repairs WHERE route = $1 ORDER BY lane, seq LIMIT {REPAIRS_AT_ONCE}"
        );
        // The route may have set such an event aside while the operator discarded it.
        let twins = sql!(
            "DELETE FROM estorno.held WHERE route + 0 = $1 AND state <> 'discarded' AND seq IN (SELECT seq FROM ({first}) chosen)
             RETURNING lane, 0",
            route
        );
        let take = sql!(
            "DELETE FROM estorno.repairs WHERE route = $1 AND (lane, seq) IN ({first}) RETURNING lane, seq",
            route
        );
        for mut row in
            backend.transact(vec![lock.required(), twins, take]).await?.into_iter().skip(1).flatten()
        {
            match (row.take()?, row.take()?) {
                (lane, 0) => lanes.push(lane),
                (_, seq) => discarded.push(seq),
            }
        }
        self.already_held.extend(&*discarded);
        self.replays.drop_withheld(discarded);
        Ok(changes)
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
