//! Reading the events that a route's cursor has yet to pass.

use estorno_core::{
    limits,
    relay::{Origin, Room},
    text::matches_pattern,
    wal::{Slice, Snapshot},
};

use super::{Page, RouteSession};
use crate::{
    Cursor, Result,
    outbox::{KIND, Snapshots, Window, event_columns, row_size, take_event},
    sql::{Param, Rows, sql},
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

    /// The keys of some events that the cursor has yet to pass, each with a `seq`: those of the newest events, and of
    /// one further stretch on each call. Also says whether that stretch was the last.
    pub async fn look_ahead(&mut self) -> Result<(Vec<(Option<String>, i64)>, bool)> {
        let backend = &*self.store.0;
        let unread = self.window.next_range(1).map_or(self.read_to, |(first, _)| first);
        let bounds = sql!(
            "SELECT coalesce((SELECT min(seq) FROM estorno.outbox WHERE seq >= $1), 0),
                 coalesce((SELECT max(seq) FROM estorno.outbox), 0)",
            unread.max(self.looked_to)
        );
        let mut row = backend.read(bounds).await?.one()?;
        let (first, newest): (i64, i64) = (row.take()?, row.take()?);
        let (passed, owed, key) =
            (backend.passed(), self.store.owed(), backend.start_of("o.key", limits::ATTRIBUTE_BYTES + 1));
        let keys_from = |first: &str| {
            format!(
                "SELECT {key}, max(o.seq) FROM estorno.routes r, estorno.outbox o
                 WHERE r.id = $1 AND o.seq BETWEEN {first} AND {first} + {LOOK_SPAN} AND NOT {passed} AND {owed} GROUP BY 1"
            )
        };
        let (stretch, end) = (keys_from("$2"), keys_from("$3"));
        let select = sql!("{stretch} UNION ALL {end}", self.owner.route, first, newest - LOOK_SPAN);
        let keys = backend.read(select).await?.decode(|row| Ok((row.take()?, row.take()?)))?;
        let is_last = first == 0 || first + 2 * LOOK_SPAN >= newest;
        self.looked_to = if is_last { 0 } else { first + LOOK_SPAN };
        Ok((keys, is_last))
    }
}
