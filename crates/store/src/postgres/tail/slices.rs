//! The outbox's newest events, as the WAL brought them, cut into the same windows that polling reads.
//!
//! The table stays the truth. A route that finds no slice here for its cursor reads the table, so no route can
//! hold the WAL, and nothing that the WAL misses is lost.

use std::{collections::VecDeque, sync::Arc};

use estorno_core::{event::Event, relay::Room};

use super::snapshot::Snapshot;

/// A slice must fit in one of a route's pages.
const SLICE: Room = Room { events: 2048, bytes: 4 << 20 };
const TAIL_BYTES: usize = SLICE.bytes;
const TAIL_SLICES: usize = 1024;

/// Every event that `to` sees and `from` does not, with its transaction, in order of `seq`.
pub struct Slice {
    pub from: Arc<Snapshot>,
    pub to: Arc<Snapshot>,
    pub events: Vec<(u64, Event)>,
    pub bytes: usize,
}

/// The events that have come since the last cut.
#[derive(Default)]
pub struct Gatherer {
    last: Option<Arc<Snapshot>>,
    events: Vec<(u64, Event)>,
    bytes: usize,
    has_dropped: bool,
}

impl Gatherer {
    pub fn last(&self) -> Option<&Snapshot> {
        self.last.as_deref()
    }

    pub fn needs_a_cut(&self) -> bool {
        self.last.is_none() || self.has_dropped || !self.events.is_empty()
    }

    /// `event` is called only if it is worth keeping. One with a defect is left for the table to describe.
    pub fn add(&mut self, transaction: u64, event: impl FnOnce() -> Option<Event>) {
        if self.last().is_some_and(|last| last.sees(transaction)) {
            return;
        }
        let has_room = self.events.len() < SLICE.events && self.bytes < SLICE.bytes;
        match has_room.then(event).flatten().filter(|event| event.defect.is_none()) {
            Some(event) => {
                self.bytes += event.size();
                self.events.push((transaction, event));
            }
            None => self.has_dropped = true,
        }
    }

    /// Call it once the WAL has brought all that `to` sees. `count` is the table's own, since the last cut.
    /// A commit that is in the WAL and not yet visible stays for a later cut.
    pub fn cut(&mut self, to: Arc<Snapshot>, count: usize) -> Option<Slice> {
        let mut events: Vec<_> =
            self.events.extract_if(.., |(transaction, _)| to.sees(*transaction)).collect();
        events.sort_unstable_by_key(|(_, event)| event.seq);
        let bytes = events.iter().map(|(_, event)| event.size()).sum();
        (self.bytes, self.has_dropped) = (self.bytes - bytes, false);
        let from = self.last.replace(to.clone())?;
        (events.len() == count).then_some(Slice { from, to, events, bytes })
    }
}

#[derive(Default)]
pub struct Slices {
    newest: Option<Arc<Snapshot>>,
    /// With no gap between them, up to `newest`.
    slices: VecDeque<Arc<Slice>>,
    bytes: usize,
}

pub enum Next {
    Slice(Arc<Slice>),
    CaughtUp,
    InTheTable,
}

impl Slices {
    pub fn newest(&self) -> Option<Arc<Snapshot>> {
        self.newest.clone()
    }

    pub fn extend(&mut self, to: Arc<Snapshot>, slice: Option<Slice>) {
        let Some(slice) = slice else { return *self = Self { newest: Some(to), ..Self::default() } };
        (self.newest, self.bytes) = (Some(to), self.bytes + slice.bytes);
        self.slices.push_back(slice.into());
        while self.bytes > TAIL_BYTES || self.slices.len() > TAIL_SLICES {
            self.bytes -= self.slices.pop_front().map_or(0, |oldest| oldest.bytes);
        }
    }

    /// What comes after all that `read` sees.
    pub fn after(&self, read: &Snapshot) -> Next {
        match self.slices.get(self.slices.partition_point(|slice| read.covers(&slice.to))) {
            Some(slice) if read.covers(&slice.from) => Next::Slice(slice.clone()),
            None if self.newest.as_ref().is_some_and(|newest| read.covers(newest)) => Next::CaughtUp,
            _ => Next::InTheTable,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn snapshot(text: &str) -> Arc<Snapshot> {
        Snapshot::parse(text).unwrap().into()
    }

    fn cut(gatherer: &mut Gatherer, tail: &mut Slices, events: &[(u64, i64)], to: &str, count: usize) {
        for &(transaction, seq) in events {
            gatherer.add(transaction, || Some(Event { seq, ..Event::default() }));
        }
        tail.extend(snapshot(to), gatherer.cut(snapshot(to), count));
    }

    fn after(tail: &Slices, read: &str) -> Option<Vec<i64>> {
        match tail.after(&snapshot(read)) {
            Next::Slice(slice) => Some(slice.events.iter().map(|(_, event)| event.seq).collect()),
            Next::CaughtUp => Some(Vec::new()),
            Next::InTheTable => None,
        }
    }

    #[test]
    fn a_commit_that_is_not_yet_visible_waits_for_a_later_slice() {
        let (mut gatherer, mut tail) = Default::default();
        cut(&mut gatherer, &mut tail, &[(9, 1)], "10:10:", 0);
        cut(&mut gatherer, &mut tail, &[(10, 2), (12, 4), (11, 3)], "10:13:10", 2);
        assert!(gatherer.needs_a_cut());
        cut(&mut gatherer, &mut tail, &[], "13:13:", 1);
        let found = ["9:9:", "10:10:", "10:13:10", "13:13:"].map(|read| after(&tail, read));
        assert_eq!(found, [None, Some(vec![3, 4]), Some(vec![2]), Some(vec![])]);
    }

    #[test]
    fn what_the_wal_missed_or_memory_cannot_hold_is_left_to_the_table() {
        let (mut gatherer, mut tail) = Default::default();
        cut(&mut gatherer, &mut tail, &[], "10:10:", 0);
        cut(&mut gatherer, &mut tail, &[(11, 2)], "12:12:", 2);
        assert_eq!(after(&tail, "10:10:"), None);
        cut(&mut gatherer, &mut tail, &Vec::from_iter((3..5003).map(|seq| (12, seq))), "13:13:", 5000);
        cut(&mut gatherer, &mut tail, &[(13, 6000)], "14:14:", 1);
        assert_eq!([after(&tail, "12:12:"), after(&tail, "13:13:")], [None, Some(vec![6000])]);
    }
}
