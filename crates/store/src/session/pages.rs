//! Reading the events that a route's cursor has yet to pass.

use estorno_core::{
    limits,
    relay::{Origin, Room, Unread},
    text::matches_pattern,
    wal::{Slice, Snapshot},
};

use super::{Page, RouteSession};
use crate::{
    Cursor, Result,
    outbox::{KIND, Snapshots, Window, event_columns, row_size, take_event},
    sql::{Param, Rows, Statement, sql},
};

/// The widest stretch of the outbox that one page scans.
const PAGE_SPAN: i64 = 4096;
/// The same for a look ahead, which reads only keys.
const LOOK_SPAN: i64 = 8192;

impl RouteSession {
    /// All that the route has read, if it has finished its replays and its window.
    pub fn read_so_far(&self) -> Option<Snapshot> {
        let is_between_windows = !self.is_replaying() && self.window.is_finished();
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

    /// The next events of the outbox that the route owes.
    pub async fn read(&mut self, room: Room) -> Result<Page> {
        if !self.replays.is_withholding() {
            if self.window.is_finished() {
                let polled = self.store.0.poll(self.owner, &self.window.cursor).await?;
                (self.owner.version, self.window) = (polled.version, polled.window);
                self.note_revision(polled.revision);
            }
            let Some(range) = self.window.next_range(PAGE_SPAN) else { return Ok(Page::default()) };
            let page = self.read_range(range, room).await?;
            self.replays.withhold(page);
        }
        self.read_behind_replays().await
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
        self.read_to = reached;
        Ok(Page {
            events,
            passed: Some(self.window.cursor.clone()),
            has_more: !self.window.is_finished(),
            ..Page::default()
        })
    }

    /// The keys of the events that were written since the last call, each with a `seq`.
    pub async fn look_at_newest(&mut self) -> Result<Vec<Unread>> {
        let newest = sql!("SELECT coalesce(max(seq), 0) FROM estorno.outbox");
        let newest: i64 = self.store.0.read(newest).await?.one()?.take()?;
        let first = (std::mem::replace(&mut self.newest_seen, newest) + 1).max(newest - LOOK_SPAN);
        if first > newest { Ok(Vec::new()) } else { self.unread_keys(first, newest).await }
    }

    /// The same for one further stretch of the backlog on each call. `None` ends each pass over it.
    pub async fn look_further(&mut self) -> Result<Option<Vec<Unread>>> {
        let unread = self.window.next_range(1).map_or(self.read_to, |(first, _)| first);
        let next = sql!("SELECT min(seq) FROM estorno.outbox WHERE seq >= $1", unread.max(self.looked_to));
        let first: Option<i64> = self.store.0.read(next).await?.one()?.take()?;
        self.looked_to = first.map_or(0, |first| first + LOOK_SPAN);
        let Some(first) = first else { return Ok(None) };
        self.unread_keys(first, first + LOOK_SPAN - 1).await.map(Some)
    }

    async fn unread_keys(&self, first: i64, last: i64) -> Result<Vec<Unread>> {
        let mut select = sql!("", self.owner.route, first, last);
        let unread = self.unread_rows(&mut select);
        select.sql = format!(
            "SELECT o.key, max(o.seq) {unread} AND o.seq BETWEEN $2 AND $3
             GROUP BY o.key, CASE WHEN o.key IS NULL THEN o.seq END"
        );
        self.find_unread(select).await
    }

    /// SQL: the events `o` that the route `$1` owes and has not read. One whose key is too long is left for its page.
    fn unread_rows(&self, statement: &mut Statement) -> String {
        let (owed, is_read) = (self.store.owed(), self.store.0.is_read(&self.window.cursor, statement));
        format!(
            "FROM estorno.routes r, estorno.outbox o
             WHERE r.id = $1 AND NOT {is_read} AND {owed} AND coalesce(octet_length(o.key), 1) BETWEEN 1 AND {}",
            limits::ATTRIBUTE_BYTES
        )
    }

    async fn find_unread(&self, select: Statement) -> Result<Vec<Unread>> {
        let mut found: Vec<Unread> =
            self.store.0.read(select).await?.decode(|row| Ok((row.take()?, row.take()?)))?;
        found.retain(|(_, seq)| !self.already_held.contains(seq));
        Ok(found)
    }

    /// The first unread events of these events' keys, in order. The route must take them, since no page will have them.
    pub async fn read_early(&mut self, chosen: Vec<Unread>) -> Result<Vec<Unread>> {
        // A replay of its key would have to come first.
        if chosen.is_empty() || self.is_replaying() {
            return Ok(Vec::new());
        }
        let (keyed, mut events): (Vec<_>, Vec<_>) = chosen.into_iter().partition(|(key, _)| key.is_some());
        events.retain(|(_, seq)| !self.already_held.contains(seq));
        let mut select =
            sql!("", self.owner.route, Param::texts(keyed.into_iter().filter_map(|(key, _)| key)));
        let (unread, has_key) = (self.unread_rows(&mut select), self.store.0.is_in_hashed("o.key", "$2"));
        select.sql =
            format!("SELECT o.key, o.seq {unread} AND {has_key} ORDER BY o.seq + 0 LIMIT {LOOK_SPAN}");
        events.extend(self.find_unread(select).await?);
        events.sort_by_key(|(_, seq)| *seq);
        self.already_held.extend(events.iter().map(|(_, seq)| *seq));
        Ok(events)
    }
}
