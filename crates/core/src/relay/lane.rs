//! The events of one key, in order.

use std::{collections::VecDeque, sync::Arc};

use super::{HeldRow, ledger::Ticket};
use crate::event::Event;

/// A healthy key that fails once in a false outage must not join the slow queue of the bad ones.
const QUICK_PROBES: u8 = 3;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Status {
    /// Its first event is in memory, and is queued or in flight.
    #[default]
    Active,
    /// It waits for a load, which was asked for when this many of its rows were stored.
    Loading(u64),
    Sleeping,
    Parked,
}

/// Its order is `loaded`, then `unloaded` rows of the `held` table, then `fresh`.
#[derive(Default)]
pub(super) struct Lane {
    pub loaded: VecDeque<(Arc<Event>, HeldRow)>,
    pub unloaded: u64,
    pub fresh: VecDeque<(Arc<Event>, Ticket)>,
    pub status: Status,
    pub record: Record,
}

/// How the lane's first event has fared.
#[derive(Default)]
pub(super) struct Record {
    /// Including those that did not count as attempts. It sets the backoff.
    pub failures: u32,
    /// How many attempts the route had started when it first failed.
    pub first_failure: Option<u64>,
    /// Its failures during an outage.
    pub probes: u8,
}

impl Lane {
    pub fn head(&self) -> Option<&Arc<Event>> {
        match self.loaded.front() {
            Some((event, _)) => Some(event),
            None => self.fresh.front().filter(|_| self.unloaded == 0).map(|(event, _)| event),
        }
    }

    pub fn head_is_replay(&self) -> bool {
        match self.loaded.front() {
            Some((_, row)) => row.replayed,
            None => matches!(self.fresh.front(), Some((_, Ticket::Replay(_)))),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.loaded.is_empty() && self.unloaded == 0 && self.fresh.is_empty()
    }

    pub fn is_failing(&self) -> bool {
        self.record.failures > 0 || self.status == Status::Parked
    }

    pub fn was_tried(&self) -> bool {
        self.is_failing() || self.record.probes >= QUICK_PROBES
    }
}

/// A count of events in memory, and of their bytes.
#[derive(Default)]
pub(super) struct Usage {
    pub events: usize,
    pub bytes: usize,
}

impl Usage {
    pub fn add(&mut self, event: &Event) {
        self.events += 1;
        self.bytes += event.size();
    }

    pub fn remove(&mut self, event: &Event) {
        self.events -= 1;
        self.bytes -= event.size();
    }
}
