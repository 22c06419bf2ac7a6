//! Going through the outbox a page at a time.

use estorno_core::{
    error::Result,
    relay::{Origin, Room},
};
use jiff::Timestamp;

use super::{
    cursor::{Cursor, Window},
    outbox::{OutboxStore, Owner, PageQuery, Selection},
};

/// The widest range of the outbox that one page covers.
const PAGE_SPAN: i64 = 4096;

pub type Page = estorno_core::relay::Page<Cursor>;

pub(crate) struct Scan {
    pub selection: Selection,
    pub start_at: Option<Timestamp>,
    pub window: Window,
    /// The position at which the last page ended.
    pub read_to: i64,
}

impl Scan {
    /// Opens the next window if this one is finished. If it polled, it returns the count of operators' changes.
    pub async fn poll(&mut self, store: &dyn OutboxStore, owner: &mut Owner) -> Result<Option<i64>> {
        if !self.window.is_finished() {
            return Ok(None);
        }
        let polled = store.poll(*owner, &self.window.cursor).await?;
        (owner.version, self.window) = (polled.version, polled.window);
        Ok(Some(polled.revision))
    }

    /// `None` at the end of the window.
    pub async fn next_page(&mut self, store: &dyn OutboxStore, room: Room) -> Result<Option<Page>> {
        let Some(range) = self.window.next_range(PAGE_SPAN) else { return Ok(None) };
        let cursor = &self.window.cursor;
        let query = PageQuery { cursor, range, selection: &self.selection, start_at: self.start_at, room };
        let rows = store.read_page(query).await?;
        let is_full =
            rows.len() >= room.events || rows.iter().map(|row| row.size).sum::<usize>() >= room.bytes;
        self.read_to = rows.last().filter(|_| is_full).map_or(range.1, |row| row.position);
        let events =
            rows.into_iter().map(|row| (row.event, Origin::Source(cursor.at(row.position)))).collect();
        self.window.advance(self.read_to);
        Ok(Some(Page {
            events,
            passed: Some(self.window.cursor.clone()),
            has_more: !self.window.is_finished(),
            ..Page::default()
        }))
    }
}
