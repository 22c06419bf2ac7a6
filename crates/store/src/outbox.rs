//! Places in the outbox, and how its rows become events.

use std::{collections::VecDeque, sync::Arc};

use estorno_core::{
    event::{Event, OutboxRow},
    limits,
};

use crate::{Result, backend::Backend, sql::Row};

/// Two Postgres snapshots. A window is the events that `open` sees and `done` does not.
#[derive(Debug)]
pub(crate) struct Snapshots {
    pub done: String,
    pub open: String,
}

/// A place in the outbox: a window, and the last `seq` passed within it. SQLite needs only the `seq`.
#[derive(Debug, Clone)]
pub struct Cursor {
    pub(crate) snapshots: Option<Arc<Snapshots>>,
    pub(crate) last_seq: i64,
}

impl Cursor {
    pub(crate) fn take(row: &mut Row) -> Result<Self> {
        let snapshots =
            Option::zip(row.take()?, row.take()?).map(|(done, open)| Arc::new(Snapshots { done, open }));
        Ok(Self { snapshots, last_seq: row.take()? })
    }

    pub(crate) fn at(&self, last_seq: i64) -> Self {
        Self { snapshots: self.snapshots.clone(), last_seq }
    }

    fn at_end_of_window(&self) -> Self {
        let Some(snapshots) = &self.snapshots else { return self.clone() };
        let closed = Snapshots { done: snapshots.open.clone(), open: snapshots.open.clone() };
        Self { snapshots: Some(Arc::new(closed)), last_seq: 0 }
    }
}

/// A fixed set of committed events, read in order of `seq`.
#[derive(Debug)]
pub(crate) struct Window {
    pub cursor: Cursor,
    /// The stretches of `seq` still to read, first and last included.
    blocks: VecDeque<(i64, i64)>,
}

impl Window {
    pub fn new(cursor: Cursor, mut blocks: Vec<(i64, i64)>) -> Self {
        blocks.sort_unstable();
        let last_seq = cursor.last_seq;
        let mut window = Self { cursor, blocks: blocks.into() };
        window.advance(last_seq);
        window
    }

    /// The next stretch to read, at most `span` wide, so that a page's cost does not grow with the backlog.
    pub fn next_range(&self, span: i64) -> Option<(i64, i64)> {
        let first = self.blocks.front()?.0.max(self.cursor.last_seq + 1);
        let limit = first + span - 1;
        let (_, last) = self.blocks.iter().take_while(|(start, _)| *start <= limit).last()?;
        Some((first, limit.min(*last)))
    }

    pub fn advance(&mut self, last_seq: i64) {
        self.cursor.last_seq = last_seq;
        while self.blocks.pop_front_if(|(_, last)| *last <= last_seq).is_some() {}
        if self.blocks.is_empty() {
            self.cursor = self.cursor.at_end_of_window();
        }
    }

    pub fn is_finished(&self) -> bool {
        self.blocks.is_empty()
    }
}

/// SQL: the type of the event `o`, which is its topic if it has none.
pub(crate) const KIND: &str = "coalesce(nullif(o.type, ''), o.topic)";
const PAYLOAD_SIZE: &str =
    "(CAST(coalesce(octet_length(o.payload), 0) AS bigint) + coalesce(octet_length(o.payload_bytes), 0))";

/// What a row counts against a read's budget of bytes.
pub(crate) fn row_size() -> String {
    format!("({PAYLOAD_SIZE} + coalesce(octet_length(o.headers), 0))")
}

/// The columns that [`take_event`] reads. Oversized values are cut or left in the database.
pub(crate) fn event_columns(backend: &dyn Backend) -> String {
    let attributes = ["id", "topic", "key", "type", "content_type", "correlation_id", "causation_id"];
    let attributes =
        attributes.map(|name| backend.start_of(&format!("o.{name}"), limits::ATTRIBUTE_BYTES + 1)).join(", ");
    let headers = backend.start_of("o.headers", limits::EVENT_HEADERS_BYTES + 1);
    let fits = format!("{PAYLOAD_SIZE} <= {}", limits::PAYLOAD_BYTES);
    format!(
        "o.seq, {attributes}, {headers}, o.created_at, {PAYLOAD_SIZE},
         CASE WHEN {fits} THEN o.payload END, CASE WHEN {fits} THEN o.payload_bytes END"
    )
}

pub(crate) fn take_event(row: &mut Row) -> Result<Event> {
    let mut outbox = OutboxRow {
        seq: row.take()?,
        id: row.take()?,
        topic: row.take()?,
        key: row.take()?,
        kind: row.take()?,
        content_type: row.take()?,
        correlation_id: row.take()?,
        causation_id: row.take()?,
        headers: row.take()?,
        time: row.take().ok(),
        payload_size: row.take()?,
        ..OutboxRow::default()
    };
    let (text, binary): (Option<Vec<u8>>, Option<Vec<u8>>) = (row.take()?, row.take()?);
    outbox.has_both_payloads = text.is_some() && binary.is_some();
    outbox.payload = text.or(binary);
    Ok(outbox.into())
}
