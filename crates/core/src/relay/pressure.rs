//! Keeps a route's memory bounded without letting one key stop the others.

use std::time::Duration;

use jiff::Timestamp;

use super::{Dispatcher, LaneId, Room, lane::Status};
use crate::retry::after;

pub(super) const BUFFER: Room = Room { events: 8192, bytes: 16 << 20 };
const PAGE: Room = Room { events: 2048, bytes: 4 << 20 };
const LOADED: Room = Room { events: 4096, bytes: 8 << 20 };
const LANES: usize = 50_000;

const REVIEW_GAP: Duration = Duration::from_millis(100);
const SLOW_ATTEMPT: Duration = Duration::from_secs(1);
/// With this many slow attempts and no success, it is the destination that is slow.
const SLOW_LANES: usize = 3;
/// A buffer that stays full for this long is being drained slowly, or not at all.
const STALL: Duration = Duration::from_secs(1);
/// With this many keys failing and no success, an outage is believed and no other key is looked for.
const KEYS_FOR_CERTAINTY: usize = 100;

impl<M> Dispatcher<M> {
    pub const LOAD_BYTES: usize = PAGE.bytes;

    /// How much may be read from the source now.
    pub fn room(&self) -> Option<Room> {
        let events = BUFFER.events.saturating_sub(self.fresh.events).min(PAGE.events);
        let is_worth_a_read = if self.health.outage.is_some() { events > 0 } else { events == PAGE.events };
        let has_room = is_worth_a_read && self.fresh.bytes < BUFFER.bytes && self.lanes.len() < LANES;
        has_room.then_some(Room { events, bytes: PAGE.bytes })
    }

    /// Why the whole route is not moving, if it is not.
    pub fn trouble(&self) -> Option<&str> {
        let crowded = "50,000 keys are held or parked, so no new events are read: retry or discard some";
        let outage = self.health.outage.as_ref().map(|outage| outage.error.as_str());
        outage.or((self.lanes.len() >= LANES).then_some(crowded))
    }

    /// Lets the cursor pass every delivered event, so that the next owner repeats none.
    pub fn prepare_handover(&mut self) {
        while let Some(lane) = self.ledger.overtaken_lane() {
            self.set_aside(lane, 1);
        }
    }

    pub(super) fn can_load(&self) -> bool {
        self.loaded.events < LOADED.events && self.loaded.bytes < LOADED.bytes
    }

    pub(super) fn is_full(&self) -> bool {
        self.fresh.events + PAGE.events > BUFFER.events
            || self.fresh.bytes >= BUFFER.bytes
            || self.ledger.span() >= self.window
    }

    pub(super) fn relieve_pressure(&mut self, now: Timestamp) {
        while let Some(straggler) =
            self.ledger.overtaken_lane().filter(|_| self.ledger.span() > 2 * BUFFER.events)
        {
            self.set_aside(straggler, usize::MAX);
        }
        self.full_since = self.is_full().then(|| self.full_since.unwrap_or(now));
        if !self.is_full() || now < self.next_review {
            return;
        }
        self.next_review = after(now, REVIEW_GAP);
        if self.health.outage.is_none() {
            for lane in self.blocked_lanes(now) {
                self.set_aside(lane, usize::MAX);
            }
        }
    }

    fn blocked_lanes(&self, now: Timestamp) -> Vec<LaneId> {
        let slow: Vec<_> =
            self.flights.iter().filter(|(_, flight)| after(flight.since, SLOW_ATTEMPT) <= now).collect();
        let alone = slow
            .iter()
            .filter(|(_, flight)| slow.len() < SLOW_LANES || self.health.has_succeeded_since(flight.serial));
        let failing = self.lanes.iter().filter(|(_, lane)| lane.is_failing() && !lane.fresh.is_empty());
        let mut lanes: Vec<_> = alone.map(|(id, _)| **id).chain(failing.map(|(id, _)| *id)).collect();
        lanes.sort_unstable();
        lanes
    }

    /// The few slow or failing keys that have filled the buffer, if that is so. They may hide healthy keys, and
    /// even look like an outage. If the source has another key ahead, call [`Self::make_room`].
    pub fn crowding_keys(&self, now: Timestamp) -> Option<Vec<String>> {
        self.full_since.filter(|&since| after(since, STALL) <= now && self.untried.is_empty())?;
        let has_few_keys = match &self.health.outage {
            Some(outage) => {
                !outage.unreachable
                    && self.lanes.values().filter(|lane| lane.status != Status::Parked).count()
                        < KEYS_FOR_CERTAINTY
            }
            None => self.flights.len() < self.concurrency,
        };
        let keys = self.lanes.values().filter_map(|lane| lane.fresh.front()?.0.key.clone());
        has_few_keys.then(|| keys.collect())
    }

    /// Sets the whole buffer aside, so that reading goes on.
    pub fn make_room(&mut self) {
        let mut lanes: Vec<_> =
            self.lanes.iter().filter(|(_, lane)| !lane.fresh.is_empty()).map(|(id, _)| *id).collect();
        lanes.sort_unstable();
        for lane in lanes {
            self.set_aside(lane, usize::MAX);
        }
        self.full_since = None;
    }
}
