//! One route's lanes: which to attempt, and what an attempt's result does to it.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap, VecDeque},
    sync::Arc,
};

use jiff::Timestamp;

use super::{
    Attempt, Checkpoint, Failure, Fault, HeldLane, HeldRow, HeldState, LaneId, Load, Loaded, Origin,
    health::{Blame, Health, Pick},
    lane::{Lane, Record, Status, Usage},
    lane_of,
    ledger::{Ledger, Ticket},
};
use crate::{
    event::Event,
    retry::{Retry, after},
};

const LANES_PER_LOAD: usize = 64;
const ROWS_PER_LANE: usize = 64;

pub(super) struct Flight {
    pub serial: u64,
    pub since: Timestamp,
    is_probe: bool,
    is_retry: bool,
}

pub struct Dispatcher<M> {
    retry: Retry,
    pub(super) concurrency: usize,
    pub(super) lanes: HashMap<LaneId, Lane>,
    pub(super) untried: VecDeque<LaneId>,
    tried: VecDeque<LaneId>,
    pub(super) to_load: VecDeque<LaneId>,
    sleeping: BinaryHeap<Reverse<(Timestamp, LaneId)>>,
    pub(super) flights: HashMap<LaneId, Flight>,
    retries_in_flight: usize,
    pub(super) fresh: Usage,
    pub(super) loaded: Usage,
    pub(super) ledger: Ledger<M>,
    pub(super) health: Health,
    pub(super) next_review: Timestamp,
    pub(super) full_since: Option<Timestamp>,
    pub(super) window: usize,
    next_position: i64,
}

impl<M> Dispatcher<M> {
    pub fn new(retry: Retry, concurrency: usize, held: Vec<HeldLane>, next_position: i64) -> Self {
        let mut dispatcher = Self {
            retry,
            concurrency,
            lanes: HashMap::new(),
            untried: VecDeque::new(),
            tried: VecDeque::new(),
            to_load: VecDeque::new(),
            sleeping: BinaryHeap::new(),
            flights: HashMap::new(),
            retries_in_flight: 0,
            fresh: Usage::default(),
            loaded: Usage::default(),
            ledger: Ledger::new(),
            health: Health::default(),
            next_review: Timestamp::MIN,
            full_since: None,
            window: usize::MAX,
            next_position,
        };
        for HeldLane { lane: id, rows, parked, retry_at } in held {
            let record = Record { failures: retry_at.is_some().into(), ..Record::default() };
            let status = if parked { Status::Parked } else { Status::Sleeping };
            dispatcher.lanes.insert(id, Lane { unloaded: rows, status, record, ..Lane::default() });
            dispatcher
                .sleeping
                .extend((!parked).then_some(Reverse((retry_at.unwrap_or(Timestamp::MIN), id))));
        }
        dispatcher
    }

    /// For a source that gives few more events once the cursor is this far behind.
    pub fn with_window(self, window: usize) -> Self {
        Self { window, ..self }
    }

    /// Takes the next event in the source's order.
    pub fn accept(&mut self, event: Event, origin: Origin<M>) {
        let id = lane_of(&event);
        let ticket = self.ledger.open(id, origin);
        self.fresh.add(&event);
        let lane = self.lanes.entry(id).or_default();
        let was_empty = lane.is_empty();
        lane.fresh.push_back((Arc::new(event), ticket));
        if was_empty {
            self.schedule(id);
        } else if lane.is_failing() && self.health.outage.is_none() {
            self.set_aside(id, usize::MAX);
        }
    }

    /// The source has nothing more for this route up to `mark`.
    pub fn pass(&mut self, mark: M) {
        self.ledger.pass(mark);
    }

    /// Wakes the lanes that are due, and makes room in the buffer. Call it before asking for attempts.
    pub fn tick(&mut self, now: Timestamp) {
        while let Some(&Reverse((_, id))) = self.sleeping.peek().filter(|Reverse((due, _))| *due <= now) {
            self.sleeping.pop();
            self.schedule(id);
        }
        self.relieve_pressure(now);
    }

    pub fn next_attempt(&mut self, now: Timestamp) -> Option<Attempt> {
        if self.flights.len() >= self.concurrency {
            return None;
        }
        let (has_untried, has_tried) = self.waiting();
        let pick = match &mut self.health.outage {
            Some(outage) => outage.probe(has_untried, has_tried, &self.retry, now)?,
            None if has_tried => Pick::Tried,
            None => Pick::OldestUntried,
        };
        let lane = match pick {
            Pick::OldestUntried => self.untried.pop_front(),
            Pick::NewestUntried => self.untried.pop_back(),
            Pick::Tried => self.tried.pop_front(),
        }?;
        let is_retry = matches!(pick, Pick::Tried);
        self.retries_in_flight += usize::from(is_retry);
        let is_probe = self.health.outage.is_some();
        self.flights
            .insert(lane, Flight { serial: self.health.start_attempt(), since: now, is_probe, is_retry });
        let event = self.lanes[&lane].head().expect("a queued lane has its first event in memory").clone();
        Some(Attempt { lane, event, is_replay: self.lanes[&lane].head_is_replay() })
    }

    /// Whether each queue could supply an attempt. Retries get half the slots, since they may all hang.
    fn waiting(&self) -> (bool, bool) {
        (
            !self.untried.is_empty(),
            !self.tried.is_empty() && self.retries_in_flight < self.concurrency.div_ceil(2),
        )
    }

    /// Takes the result of a lane's attempt. Returns whether that parked the event.
    pub fn finish(&mut self, id: LaneId, result: Result<(), Failure>, now: Timestamp) -> bool {
        let flight = self.flights.remove(&id).expect("only an attempt in flight finishes");
        self.retries_in_flight -= usize::from(flight.is_retry);
        match result {
            Ok(()) => {
                self.health.succeed(flight.serial);
                self.remove_delivered(id);
                self.ledger.pending.delivered += 1;
                false
            }
            Err(failure) => self.fail(id, &flight, failure, now),
        }
    }

    fn remove_delivered(&mut self, id: LaneId) {
        let lane = self.lanes.get_mut(&id).expect("a lane outlives its attempt");
        lane.record = Record::default();
        if let Some((event, row)) = lane.loaded.pop_front() {
            self.loaded.remove(&event);
            self.ledger.pending.held.insert(row.position, None);
            self.ledger.pending.copies.remove(&row.position);
        } else if let Some((event, ticket)) = lane.fresh.pop_front() {
            self.fresh.remove(&event);
            self.ledger.deliver(ticket);
        }
        self.schedule(id);
    }

    fn fail(&mut self, id: LaneId, flight: &Flight, failure: Failure, now: Timestamp) -> bool {
        let record = &mut self.lanes.get_mut(&id).expect("a lane outlives its attempt").record;
        self.health.note_failure(record, flight.is_probe);
        let blame = self.health.blame(id, record, &failure, &self.retry, now);
        if matches!(blame, Blame::Destination) {
            record.probes = record.probes.saturating_add(1);
            let wait = failure.retry_after.map(|asked| self.retry.delay(1, id as u64, Some(asked)));
            self.rest(id, Some(after(now, wait.unwrap_or_default())));
            return false;
        }
        record.failures = record.failures.saturating_add(1);
        let retry_at = after(now, self.retry.delay(record.failures, id as u64, failure.retry_after));
        self.set_aside(id, usize::MAX);
        let mut row =
            self.lanes[&id].loaded.front().expect("an active lane keeps its first event loaded").1.clone();
        row.attempts += u32::from(matches!(blame, Blame::Event));
        let parked = failure.fault == Fault::Unsendable || row.attempts >= self.retry.attempts;
        row.state = if parked { HeldState::Parked } else { HeldState::Held };
        row.retry_at = (!parked).then_some(retry_at);
        row.error = Some(failure.message);
        self.rest(id, row.retry_at);
        self.ledger.pending.held.insert(row.position, Some(row));
        parked
    }

    /// Frees a lane's loaded events until `wake_at`, or for good.
    fn rest(&mut self, id: LaneId, wake_at: Option<Timestamp>) {
        let lane = self.lanes.get_mut(&id).expect("only a known lane rests");
        for (event, _) in std::mem::take(&mut lane.loaded) {
            self.loaded.remove(&event);
            lane.unloaded += 1;
        }
        lane.status = if wake_at.is_some() { Status::Sleeping } else { Status::Parked };
        self.sleeping.extend(wake_at.map(|wake_at| Reverse((wake_at, id))));
    }

    fn schedule(&mut self, id: LaneId) {
        let lane = self.lanes.get_mut(&id).expect("only a known lane is scheduled");
        if lane.is_empty() {
            self.lanes.remove(&id);
        } else if lane.head().is_none() {
            lane.status = Status::Loading(0);
            self.to_load.push_back(id);
        } else {
            lane.status = Status::Active;
            if lane.was_tried() { self.tried.push_back(id) } else { self.untried.push_back(id) }
        }
    }

    /// Moves up to `limit` of a lane's buffered events to the `held` table, and says how many.
    pub(super) fn set_aside(&mut self, id: LaneId, limit: usize) -> usize {
        let lane = self.lanes.get_mut(&id).expect("only a known lane is set aside");
        let count = limit.min(lane.fresh.len());
        for (event, ticket) in lane.fresh.drain(..count) {
            let row = HeldRow {
                position: self.next_position,
                lane: id,
                seq: event.seq,
                state: HeldState::Waiting,
                attempts: 0,
                retry_at: None,
                error: None,
                replayed: matches!(ticket, Ticket::Replay(_)),
            };
            self.next_position += 1;
            self.fresh.remove(&event);
            self.ledger.settle(ticket);
            self.ledger.pending.held.insert(row.position, Some(row.clone()));
            self.ledger.pending.copies.extend(event.is_received().then(|| (row.position, event.clone())));
            if lane.status == Status::Active && lane.loaded.is_empty() {
                self.loaded.add(&event);
                lane.loaded.push_back((event, row));
            } else {
                lane.unloaded += 1;
            }
        }
        if lane.fresh.is_empty() {
            lane.fresh.shrink_to_fit();
        }
        count
    }

    pub fn has_changes(&self) -> bool {
        !self.ledger.pending.is_empty()
    }

    pub fn take_checkpoint(&mut self) -> Checkpoint<M> {
        std::mem::take(&mut self.ledger.pending)
    }

    /// The lanes whose rows to read, once a checkpoint taken now has committed.
    pub fn take_loads(&mut self) -> Vec<Load> {
        let count = if self.can_load() { self.to_load.len().min(LANES_PER_LOAD) } else { 0 };
        let ask = |id| {
            let lane = self.lanes.get_mut(&id).expect("a lane stays while it waits for a load");
            lane.status = Status::Loading(lane.unloaded);
            // A failing lane is likely to need only its first event.
            Load { lane: id, rows: if lane.is_failing() { 1 } else { ROWS_PER_LANE } }
        };
        self.to_load.drain(..count).map(ask).collect()
    }

    pub fn load(&mut self, Loaded { lane: id, rows }: Loaded) {
        let lane = self.lanes.get_mut(&id).expect("a lane stays while it waits for a load");
        if let (Some(rows), Status::Loading(asked)) = (rows, lane.status) {
            // Having none left means that an operator discarded them.
            lane.unloaded =
                lane.unloaded.saturating_sub(if rows.is_empty() { asked } else { rows.len() as u64 });
            lane.record.failures = lane.record.failures.max(rows.first().map_or(0, |(_, row)| row.attempts));
            for (event, row) in rows {
                self.loaded.add(&event);
                lane.loaded.push_back((Arc::new(event), row));
            }
        }
        self.schedule(id);
    }

    /// When [`Self::tick`] or [`Self::next_attempt`] may have something to do without other input.
    pub fn wake_at(&self) -> Option<Timestamp> {
        let (has_untried, has_tried) = self.waiting();
        let outage = self.health.outage.as_ref().filter(|_| self.flights.len() < self.concurrency);
        let probe = outage.and_then(|outage| outage.next_probe(has_untried, has_tried));
        let sleeper = self.sleeping.peek().map(|Reverse((due, _))| *due);
        [probe, sleeper, self.is_full().then_some(self.next_review)].into_iter().flatten().min()
    }
}
