//! How far a reader has come in the outbox.

use std::{any::Any, collections::VecDeque, sync::Arc};

/// A place in the outbox. Only the database that made it can tell which events it has passed.
#[derive(Debug, Clone)]
pub struct Cursor {
    /// Whatever else the database needs to name a window, such as two snapshots.
    window: Option<Arc<dyn Any + Send + Sync>>,
    /// The last position that has been passed within the window.
    pub(crate) position: i64,
}

impl Cursor {
    /// For a database whose events become visible in the order of their positions.
    pub(crate) fn after(position: i64) -> Self {
        Self { window: None, position }
    }

    pub(crate) fn within(window: impl Any + Send + Sync, position: i64) -> Self {
        Self { window: Some(Arc::new(window)), position }
    }

    pub(crate) fn window<T: Any>(&self) -> &T {
        self.window
            .as_ref()
            .and_then(|window| window.downcast_ref())
            .expect("a cursor stays with its database")
    }

    pub(crate) fn at(&self, position: i64) -> Self {
        Self { window: self.window.clone(), position }
    }
}

/// A fixed set of committed events, read in order of position.
#[derive(Debug)]
pub struct Window {
    pub cursor: Cursor,
    /// The ranges of positions still to read, first and last included.
    ranges: VecDeque<(i64, i64)>,
    /// What the cursor becomes once they are read, if that differs from the last position.
    end: Option<Cursor>,
}

impl Window {
    pub fn new(cursor: Cursor, mut ranges: Vec<(i64, i64)>, end: Option<Cursor>) -> Self {
        ranges.sort_unstable();
        let position = cursor.position;
        let mut window = Self { cursor, ranges: ranges.into(), end };
        window.advance(position);
        window
    }

    pub fn finished(cursor: Cursor) -> Self {
        Self::new(cursor, Vec::new(), None)
    }

    /// The next range to read. It is at most `span` wide, so that a page's cost does not grow with the backlog.
    pub fn next_range(&self, span: i64) -> Option<(i64, i64)> {
        let first = self.ranges.front()?.0.max(self.cursor.position + 1);
        let limit = first + span - 1;
        let (_, last) = self.ranges.iter().take_while(|(start, _)| *start <= limit).last()?;
        Some((first, limit.min(*last)))
    }

    pub fn advance(&mut self, position: i64) {
        self.cursor.position = position;
        while self.ranges.pop_front_if(|(_, last)| *last <= position).is_some() {}
        if let Some(end) = self.end.take_if(|_| self.ranges.is_empty()) {
            self.cursor = end;
        }
    }

    pub fn is_finished(&self) -> bool {
        self.ranges.is_empty()
    }
}
