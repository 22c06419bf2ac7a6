//! One run: work and faults for a while, and then calm until all is done.

use std::{
    cell::RefCell,
    panic::{AssertUnwindSafe, catch_unwind},
    rc::Rc,
    time::Duration,
};

use estorno_core::{
    event::Event,
    relay::Fault,
    saga::{Content, Mail, StepState},
};
use jiff::Timestamp;

use crate::{
    node::Node,
    plan::SIGNAL_TIMEOUT,
    world::{CLOCK_SKEW, FIRST_BAD_KEY, ROUTES, SHARDS, SIGNAL, SIGNAL_ROUTE, Tally, World},
};

const STORM: Duration = Duration::from_secs(8);
/// Longer than any freeze, and than any message is late.
const LAST_STRAGGLER: Duration = Duration::from_secs(4);
const PATIENCE: Duration = Duration::from_secs(120);
/// From the end of the faults, until every saga has ended and every healthy event has arrived.
const RECOVERY: Duration = Duration::from_secs(20);
/// For a new key's event, while other keys fail and more of them come.
const PROMPT: Duration = Duration::from_secs(2);
const SAGAS: usize = 8;

#[derive(Clone)]
struct Scenario {
    world: Rc<World>,
    nodes: Rc<RefCell<Vec<Rc<Node>>>>,
}

#[derive(Debug)]
pub struct Violation {
    pub seed: u64,
    /// The promise that was broken.
    pub broken: String,
}

pub fn run(seed: u64, is_told: bool) -> Result<Tally, Violation> {
    let world = World::new(seed, is_told);
    world.executor.spawn(&world.outside, Scenario { world: world.clone(), nodes: Rc::default() }.play());
    catch_unwind(AssertUnwindSafe(|| world.executor.run(&world.outside)))
        .map_err(|_| Violation { seed, broken: "a panic".into() })?;
    world.checker.take().broken.map_or(Ok(world.tally.take()), |broken| Err(Violation { seed, broken }))
}

impl Scenario {
    async fn play(self) {
        let world = &self.world;
        // In some runs nodes only come and go.
        let has_faults = world.chance(0.85);
        world.checker.borrow_mut().is_strict = !has_faults;
        world.trouble.set(if has_faults { [0.0, 0.01, 0.03, 0.1][world.roll(0..4) as usize] } else { 0.0 });
        (0..world.roll(1..4)).for_each(|_| self.add_node());
        if world.chance(0.3) {
            let faults =
                [Fault::Failed, Fault::Unavailable, Fault::Throttled, Fault::NoPlace, Fault::Rejected];
            world.bad_keys_get.set(Some(faults[world.roll(0..5) as usize]));
            world.executor.spawn(&world.outside, self.clone().write_bad_events());
        }
        world.executor.spawn(&world.outside, self.clone().write_events());
        world.executor.spawn(&world.outside, self.clone().operate());
        (0..SAGAS).for_each(|saga| world.executor.spawn(&world.outside, self.clone().order(saga)));
        while world.now() < STORM {
            world.pause(100..1500).await;
            self.disturb(has_faults).await;
        }
        world.trouble.set(0.0);
        self.add_node();
        world.executor.sleep(LAST_STRAGGLER).await;
        self.check_liveness().await;
        world.bad_keys_get.set(None);
        while !(self.is_done() && self.is_shared_evenly()) && world.now() < PATIENCE {
            world.pause(300..600).await;
        }
        self.judge();
        world.outside.is_dead.set(true);
    }

    /// Call it once the faults have ended. The bad keys still fail.
    async fn check_liveness(&self) {
        let world = &self.world;
        let deadline = self.world.now() + RECOVERY;
        for key in 100.. {
            let is_settled = self.is_shared_evenly();
            let seq = self.write(key);
            world.executor.sleep(PROMPT).await;
            let mut checker = world.checker.borrow_mut();
            let is_prompt = checker.has_arrived(seq);
            checker.require(is_prompt || !is_settled, || {
                format!("healthy event {seq} waited for over {PROMPT:?}")
            });
            let has_recovered =
                is_settled && checker.has_every_healthy_event() && self.has_ended_every_saga();
            if has_recovered || world.now() > deadline {
                return checker.require(has_recovered, || {
                    format!("healthy work was left {RECOVERY:?} after the faults")
                });
            }
        }
    }

    /// Returns its `seq`.
    fn write(&self, key: u64) -> i64 {
        let seq = self.append("orders", key);
        self.world.checker.borrow_mut().written(seq, key);
        seq
    }

    fn append(&self, topic: &str, key: u64) -> i64 {
        let outbox = &mut self.world.store.borrow_mut().outbox;
        let seq = outbox.len() as i64 + 1;
        let time = Timestamp::UNIX_EPOCH + self.world.now();
        outbox.push(Event { seq, topic: topic.into(), key: Some(key.to_string()), time, ..Event::default() });
        seq
    }

    /// An operator who retries whatever is parked, and during the faults now and then pauses a route or asks for a replay.
    async fn operate(self) {
        let world = &self.world;
        loop {
            world.pause(200..2000).await;
            let mut store = world.store.borrow_mut();
            for route in 0..ROUTES {
                store.retry_parked(route, world);
                store.set_paused(route, world.now() < STORM && world.chance(0.1), world);
            }
            if world.now() < STORM && world.chance(0.3) {
                let first = world.roll(0..store.outbox.len() as u64 + 1) as usize;
                store.replay(world.roll(0..SIGNAL_ROUTE as u64) as usize, first..first + 10, world);
            }
        }
    }

    /// Begins before the saga does, so the signal may come first, in time, late or never.
    async fn signal(self, saga: usize) {
        let world = &self.world;
        let surely_in_time = world.now() + SIGNAL_TIMEOUT - CLOCK_SKEW;
        world.pause(0..2500).await;
        if world.chance(0.9) {
            self.append(SIGNAL, saga as u64);
            world.checker.borrow_mut().signalled(saga, world.now() < surely_in_time);
        }
    }

    /// They begin as the faults end, and each has a new key.
    async fn write_bad_events(self) {
        self.world.executor.sleep(STORM).await;
        for key in (FIRST_BAD_KEY..).take_while(|_| self.world.bad_keys_get.get().is_some()) {
            self.write(key);
            self.world.pause(100..500).await;
        }
    }

    fn running(&self) -> Vec<Rc<Node>> {
        let is_running = |node: &&Rc<Node>| !node.process.is_dead.get() && !node.is_stopping.get();
        self.nodes.borrow().iter().filter(is_running).cloned().collect()
    }

    fn any_node(&self) -> Option<Rc<Node>> {
        let running = self.running();
        running.get(self.world.roll(0..running.len().max(1) as u64) as usize).cloned()
    }

    fn add_node(&self) {
        if self.running().len() < 3 {
            let name = format!("node {}", self.nodes.borrow().len());
            self.nodes.borrow_mut().push(Node::start(&self.world, name));
        }
    }

    async fn disturb(&self, has_faults: bool) {
        let world = &self.world;
        let Some(node) = self.any_node() else { return self.add_node() };
        let what = match world.roll(0..if has_faults { 8 } else { 3 }) {
            0 | 1 => return self.add_node(),
            2 => {
                node.is_stopping.set(true);
                "stopped"
            }
            3 | 4 => {
                node.process.is_dead.set(true);
                self.add_node();
                "crashed"
            }
            5 | 6 => {
                node.process.thaws_at.set(world.now() + world.millis(100..4000));
                "froze"
            }
            _ => {
                world.note("outage", format_args!("of the store"));
                world.store_is_down.set(true);
                world.pause(100..2500).await;
                return world.store_is_down.set(false);
            }
        };
        world.note(what, format_args!("{}", node.name));
    }

    async fn write_events(self) {
        let world = &self.world;
        let keys = self.world.roll(1..8);
        while world.now() < STORM {
            for _ in 0..world.roll(1..8) {
                self.write(world.roll(0..keys));
            }
            world.pause(50..2000).await;
        }
    }

    /// A client that asks one node after another until its saga exists. Some then abort it.
    async fn order(self, saga: usize) {
        let world = &self.world;
        world.pause(0..STORM.as_millis() as u64).await;
        if world.plan.waits_for_signal {
            world.executor.spawn(&world.outside, self.clone().signal(saga));
        }
        while !world.store.borrow().sagas.contains_key(&saga) {
            self.any_node().inspect(|node| node.spawn(Rc::clone(node).start_saga(saga)));
            world.pause(20..400).await;
        }
        if world.chance(0.1) {
            let abort = Mail::new("abort".into(), Content::Abort, Timestamp::UNIX_EPOCH + world.now());
            world.store.borrow_mut().mail.entry(saga).or_default().push(abort);
        }
    }

    fn has_ended_every_saga(&self) -> bool {
        self.world.store.borrow().sagas.values().filter(|row| row.progress.state.has_ended()).count() == SAGAS
    }

    fn is_done(&self) -> bool {
        self.has_ended_every_saga() && self.world.checker.borrow().has_every_event()
    }

    fn is_shared_evenly(&self) -> bool {
        let roster = self.world.store.borrow().roster(&self.world);
        let is_even = |kind: &str| {
            let share = |node: &String| {
                roster
                    .holders
                    .iter()
                    .filter(|(lease, holder)| lease.starts_with(kind) && holder.node == *node)
                    .count()
            };
            let shares = Vec::from_iter(roster.nodes.keys().map(share));
            shares.iter().all(|one| shares.iter().all(|other| one.abs_diff(*other) <= 1))
        };
        roster.holders.len() == ROUTES + SHARDS as usize && ["route", "sagas"].into_iter().all(is_even)
    }

    fn judge(&self) {
        let world = &self.world;
        let is_even = self.is_shared_evenly();
        let store = world.store.borrow();
        let mut checker = world.checker.borrow_mut();
        let state = |saga| store.sagas.get(&saga).map(|row| row.progress.state).unwrap_or_default();
        (0..SAGAS).for_each(|saga| world.note(state(saga).as_str(), format_args!("saga {saga}")));
        for (saga, row) in store.sagas.iter().filter(|_| world.plan.waits_for_signal) {
            let wait = row.progress.steps[world.plan.steps.len()].state;
            checker.waited(*saga, wait);
            if wait == StepState::Failed {
                world.note("timed out", format_args!("saga {saga}"));
            }
        }
        checker.rests((0..SAGAS).map(|saga| (saga, state(saga))), world.plan);
        checker.require(is_even, || "the leases never came to be shared evenly".to_owned());
    }
}
