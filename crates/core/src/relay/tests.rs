//! The dispatcher against an outbox, a `held` table and a destination that are all in memory.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Duration,
};

use jiff::Timestamp;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{pressure::BUFFER, *};
use crate::{
    event::Event,
    retry::{Retry, after},
};

/// How long an attempt takes, and how it ends.
type Answer = (Duration, Option<Fault>);
const QUICK: Duration = Duration::from_millis(1);
const MINUTE: Duration = Duration::from_secs(60);

struct World {
    now: Timestamp,
    next_look: Timestamp,
    looked_to: usize,
    keys: Vec<u32>,
    cursor: usize,
    held: BTreeMap<i64, HeldRow>,
    dispatcher: Dispatcher<usize>,
    read: usize,
    already_held: HashSet<i64>,
    flights: Vec<(Timestamp, Attempt, Option<Fault>)>,
    delivered: Vec<usize>,
    attempts: usize,
}

impl World {
    fn new(keys: impl IntoIterator<Item = u32>) -> Self {
        Self {
            now: Timestamp::UNIX_EPOCH,
            next_look: Timestamp::UNIX_EPOCH,
            keys: keys.into_iter().collect(),
            looked_to: 0,
            cursor: 0,
            held: BTreeMap::new(),
            dispatcher: Dispatcher::new(Retry::ROUTE, 32, Vec::new(), 1),
            read: 0,
            already_held: HashSet::new(),
            flights: Vec::new(),
            delivered: Vec::new(),
            attempts: 0,
        }
    }

    fn event(&self, seq: usize) -> Event {
        Event { seq: seq as i64, key: Some(self.keys[seq].to_string()), ..Event::default() }
    }

    fn commit(&mut self) {
        let checkpoint = self.dispatcher.take_checkpoint();
        self.cursor = checkpoint.mark.unwrap_or(self.cursor);
        for (position, row) in checkpoint.held {
            match row {
                Some(row) => self.held.insert(position, row),
                None => self.held.remove(&position),
            };
        }
    }

    /// Forgets whatever has not been committed.
    fn restart(&mut self) {
        let mut lanes = BTreeMap::new();
        for row in self.held.values() {
            let first =
                HeldLane { lane: row.lane, parked: row.state == HeldState::Parked, retry_at: row.retry_at };
            lanes.entry(row.lane).or_insert(first);
        }
        let position = self.held.keys().last().map_or(1, |last| last + 1);
        self.dispatcher = Dispatcher::new(Retry::ROUTE, 32, lanes.into_values().collect(), position);
        self.already_held = self.held.values().map(|row| row.seq).collect();
        self.read = self.cursor;
        self.flights.clear();
    }

    fn unread_from(&self, first: usize) -> Vec<Unread> {
        let unread =
            (first.max(self.read)..self.keys.len()).filter(|seq| !self.already_held.contains(&(*seq as i64)));
        unread.map(|seq| (Some(self.keys[seq].to_string()), seq as i64)).collect()
    }

    fn look_ahead(&mut self) {
        if self.dispatcher.is_hiding_new_keys() && self.looked_to < self.keys.len() {
            let chosen = self.dispatcher.choose_early(self.unread_from(self.looked_to));
            self.looked_to = self.keys.len();
            for event in
                self.unread_from(0).iter().filter(|event| chosen.iter().any(|(key, _)| *key == event.0))
            {
                self.already_held.insert(event.1);
                self.dispatcher.take_early(event);
            }
        }
        if self.dispatcher.is_crowded() {
            self.dispatcher.consider(&self.unread_from(0));
        }
    }

    fn feed(&mut self) {
        self.dispatcher.tick(self.now);
        if self.next_look <= self.now {
            self.next_look = after(self.now, Duration::from_millis(250));
            self.look_ahead();
        }
        let loads = self.dispatcher.take_loads();
        self.commit();
        for Load { lane, after, rows } in loads {
            let found = self.held.range(after + 1..).filter(|(_, row)| row.lane == lane).take(rows);
            let found = Vec::from_iter(found.map(|(_, row)| (self.event(row.seq as usize), row.clone())));
            self.dispatcher.load(Loaded { lane, has_more: found.len() == rows, rows: found });
        }
        while let Some(room) = self.dispatcher.room().filter(|_| self.read < self.keys.len()) {
            for seq in self.read..self.keys.len().min(self.read + room.events) {
                self.read = seq + 1;
                match self.already_held.contains(&(seq as i64)) {
                    true => self.dispatcher.pass(self.read),
                    false => self.dispatcher.accept(self.event(seq), Origin::Source(self.read)),
                }
            }
        }
        assert!(self.dispatcher.memory.live.events <= BUFFER.events);
    }

    fn run(&mut self, duration: Duration, mut destination: impl FnMut(u32) -> Answer) {
        let end = after(self.now, duration);
        while self.now < end {
            self.feed();
            while let Some(attempt) = self.dispatcher.next_attempt(self.now) {
                let (takes, fault) = destination(self.keys[attempt.event.seq as usize]);
                self.attempts += 1;
                self.flights.push((after(self.now, takes), attempt, fault));
            }
            let queues = &self.dispatcher.queues;
            let has_work = !(queues.to_load.is_empty() && queues.to_load_at_once.is_empty())
                || self.dispatcher.must_commit()
                || (self.dispatcher.room().is_some() && self.read < self.keys.len());
            let soon = has_work.then(|| after(self.now, QUICK));
            let times =
                self.flights.iter().map(|flight| flight.0).chain(self.dispatcher.wake_at()).chain(soon);
            self.now = times.min().unwrap_or(end).clamp(self.now, end);
            for (_, attempt, fault) in self.flights.extract_if(.., |flight| flight.0 <= self.now) {
                self.delivered.extend(fault.is_none().then_some(attempt.event.seq as usize));
                self.dispatcher.finish(
                    attempt.lane,
                    fault.map_or(Ok(()), |fault| Err(Failure::new(fault, "no"))),
                    self.now,
                );
            }
        }
    }

    fn parked(&self) -> usize {
        self.held.values().filter(|row| row.state == HeldState::Parked).count()
    }

    fn delivered_for(&self, key: u32) -> usize {
        self.delivered.iter().filter(|&&seq| self.keys[seq] == key).count()
    }

    fn assert_all_delivered_in_order(&mut self) {
        self.commit();
        let mut seen = HashSet::new();
        let mut latest = HashMap::new();
        for &seq in self.delivered.iter().filter(|&&seq| seen.insert(seq)) {
            assert!(
                latest.insert(self.keys[seq], seq) < Some(seq),
                "event {seq} first arrived after a later one"
            );
        }
        assert_eq!((seen.len(), self.cursor, self.held.len()), (self.keys.len(), self.keys.len(), 0));
    }
}

fn healthy(_: u32) -> Answer {
    (QUICK, None)
}

#[test]
fn a_failing_key_is_parked_and_holds_only_itself() {
    for fault in [Fault::Rejected, Fault::Failed, Fault::Unavailable, Fault::Unsendable] {
        let mut world = World::new((0..30_000).map(|seq| seq % 3));
        world.run(20 * MINUTE, |key| (QUICK, (key == 0).then_some(fault)));
        assert_eq!([0, 1, 2].map(|key| world.delivered_for(key)), [0, 10_000, 10_000]);
        assert_eq!((world.parked(), world.held.len(), world.cursor), (1, 10_000, 30_000));
        assert_eq!(
            world.attempts - 20_000,
            if fault == Fault::Unsendable {
                1
            } else if fault == Fault::Unavailable {
                21
            } else {
                20
            }
        );
    }
}

#[test]
fn a_hanging_key_that_fills_the_buffer_lets_others_through_before_it_times_out() {
    let mut world = World::new(std::iter::repeat_n(0, 20_000).chain([1]));
    world.run(Duration::from_secs(3), |key| {
        if key == 0 { (MINUTE, Some(Fault::Unavailable)) } else { healthy(key) }
    });
    assert_eq!(world.delivered_for(1), 1);
}

#[test]
fn a_few_busy_failing_keys_are_not_taken_for_an_outage_for_good() {
    let mut world = World::new((0..60_000).map(|seq| seq % 4).chain([9]));
    world.run(20 * MINUTE, |key| (QUICK, (key < 4).then_some(Fault::Failed)));
    assert_eq!((world.delivered_for(9), world.parked()), (1, 4));
}

const ANSWERS: [Fault; 5] =
    [Fault::Failed, Fault::Unavailable, Fault::Throttled, Fault::NoPlace, Fault::Rejected];

#[test]
fn a_healthy_key_passes_five_hundred_failing_ones_within_two_seconds_while_more_arrive() {
    for fault in ANSWERS {
        let destination = |key| (QUICK, (key < 100_000).then_some(fault));
        let mut world = World::new((0..20_000).map(|seq| seq % 500));
        for round in 0..30 {
            world.keys.push(100_000 + round);
            for part in 0..10 {
                world.keys.extend((0..5).map(|key| 1000 + round * 50 + part * 5 + key));
                world.run(Duration::from_millis(200), destination);
            }
            assert_eq!(world.delivered_for(100_000 + round), 1, "{fault:?}, round {round}");
        }
    }
}

#[test]
fn a_new_key_passes_more_failing_keys_than_can_be_tried_and_keeps_its_order() {
    let destination = |key| (QUICK, (key > 0).then_some(Fault::Unavailable));
    let mut world = World::new(1..12_000);
    world.run(Duration::from_secs(10), destination);
    world.keys.extend([0, 0, 0]);
    world.run(Duration::from_secs(1), destination);
    assert_eq!(world.delivered_for(0), 3);
    world.run(MINUTE, healthy);
    world.assert_all_delivered_in_order();
    assert_eq!(world.delivered.len(), world.keys.len());
}

#[test]
fn new_keys_are_still_tried_long_after_the_quick_sweep() {
    let destination = |key| (QUICK, (key > 0).then_some(Fault::Unavailable));
    let mut world = World::new(1..3000);
    world.run(MINUTE, destination);
    world.keys.extend((0..1).chain(5000..5020));
    world.run(Duration::from_secs(2), destination);
    assert_eq!((world.delivered_for(0), world.parked()), (1, 0));
}

#[test]
fn a_missing_topic_with_a_key_for_each_event_hides_no_other() {
    let mut world = World::new((1..=20_000).chain([0]));
    world.run(Duration::from_secs(2), |key| (QUICK, (key > 0).then_some(Fault::NoPlace)));
    assert_eq!(world.delivered_for(0), 1);
}

#[test]
fn keys_that_hang_leave_slots_for_a_new_one() {
    let destination =
        |key| if key > 0 { (Duration::from_secs(10), Some(Fault::Unavailable)) } else { healthy(0) };
    let mut world = World::new(1..500);
    world.run(Duration::from_secs(35), destination);
    world.keys.push(0);
    world.run(Duration::from_secs(1), destination);
    assert_eq!(world.delivered_for(0), 1);
}

#[test]
fn a_discard_drops_an_event_from_the_buffer_or_from_flight_and_its_key_moves_on() {
    for takes in [QUICK, Duration::from_secs(20)] {
        let mut world = World::new([0, 0, 1, 1]);
        world.run(Duration::from_secs(5), |_| (takes, Some(Fault::Unreachable)));
        world.dispatcher.repair(Repairs { lanes: Vec::new(), discarded: vec![0, 3] });
        world.run(MINUTE, healthy);
        world.commit();
        world.delivered.sort_unstable();
        assert_eq!((&world.delivered[..], world.cursor, world.held.len()), (&[1, 2][..], 4, 0));
    }
}

#[test]
fn a_slow_busy_key_hides_no_other() {
    let mut world = World::new(std::iter::repeat_n(0, 20_000).chain([1]));
    world.run(Duration::from_secs(5), |_| (Duration::from_millis(200), None));
    assert_eq!(world.delivered_for(1), 1);
}

#[test]
fn an_outage_on_a_few_keys_copies_no_backlog_aside() {
    let mut world = World::new((0..60_000).map(|seq| seq % 5));
    world.run(MINUTE, |_| (QUICK, Some(Fault::Unavailable)));
    assert!(world.held.len() < BUFFER.events, "{} events were set aside", world.held.len());
}

#[test]
fn a_healthy_key_that_fails_once_among_bad_ones_is_soon_retried() {
    let mut world = World::new(0..20);
    world.run(5 * MINUTE, |_| (QUICK, Some(Fault::Failed)));
    world.keys.push(99);
    let mut faults = [Fault::Failed].into_iter();
    world.run(Duration::from_secs(3), |key| {
        (QUICK, if key == 99 { faults.next() } else { Some(Fault::Failed) })
    });
    assert_eq!(world.delivered_for(99), 1);
}

#[test]
fn an_outage_of_hours_parks_nothing_copies_little_and_is_probed_gently() {
    for fault in [Fault::Unreachable, Fault::Unavailable, Fault::Throttled, Fault::Failed] {
        let mut world = World::new((0..20_000).map(|seq| seq % 10_000));
        world.run(120 * MINUTE, |_| (QUICK, Some(fault)));
        assert!(world.dispatcher.trouble().is_some());
        assert_eq!(world.parked(), 0);
        // The 256 newest keys are taken early, with two events each.
        assert!(world.held.len() < 520, "{} events were set aside", world.held.len());
        assert!(world.attempts < 120 * 60 + 1200, "{} probes", world.attempts);
        world.run(MINUTE, healthy);
        world.assert_all_delivered_in_order();
    }
}

#[test]
fn a_lone_event_outlasts_an_outage() {
    for fault in [Fault::Unreachable, Fault::Unavailable, Fault::Throttled] {
        let mut world = World::new([0]);
        world.run(600 * MINUTE, |_| (QUICK, Some(fault)));
        world.run(MINUTE, healthy);
        world.assert_all_delivered_in_order();
    }
}

#[test]
fn a_handover_repeats_nothing() {
    let mut world = World::new((0..500).map(|seq| seq % 50));
    world.run(Duration::from_secs(1), |key| if key == 0 { (MINUTE, None) } else { healthy(key) });
    world.dispatcher.prepare_handover();
    world.commit();
    world.restart();
    world.run(MINUTE, healthy);
    world.assert_all_delivered_in_order();
    assert_eq!(world.delivered.len(), 500);
}

#[test]
fn random_faults_and_crashes_lose_and_reorder_nothing() {
    let faults = [&ANSWERS[..], &[Fault::Unreachable]].concat();
    for seed in 0..200 {
        println!("seed {seed}");
        let mut random = StdRng::seed_from_u64(seed);
        let keys = random.random_range(1..40);
        let mut world = World::new((0..300).map(|_| random.random_range(0..keys)));
        for _ in 0..20 {
            let failing = random.random_range(0.0..0.6);
            world.run(Duration::from_millis(random.random_range(1..900)), |_| {
                let fault = random.random_bool(failing).then(|| faults[random.random_range(0..faults.len())]);
                (Duration::from_millis(random.random_range(1..200)), fault)
            });
            if random.random_bool(0.5) {
                world.restart();
            }
            let lanes = world.held.values().map(|row| row.lane).filter(|_| random.random_bool(0.1)).collect();
            world.dispatcher.repair(Repairs { lanes, discarded: Vec::new() });
        }
        world.run(5 * MINUTE, healthy);
        world.assert_all_delivered_in_order();
    }
}

#[test]
fn the_cursor_passes_an_event_that_is_delivered_in_an_outage() {
    for bad in [100, 9000] {
        let mut world = World::new(0..=bad);
        world.run(MINUTE, |key| (QUICK, (key < bad).then_some(Fault::NoPlace)));
        assert_eq!((world.delivered_for(bad), world.cursor), (1, world.keys.len()));
    }
}
