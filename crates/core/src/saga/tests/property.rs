//! Random sagas under every kind of answer, with a crash after each transition in turn.
//!
//! `ESTORNO_TEST_SEEDS` sets how many. A failure names its seed.

use std::{collections::BTreeMap, mem::take, time::Duration};

use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{
    checker::Checker,
    plan::{Kind, Plan},
    world::{Sent, World},
    *,
};
use crate::{environment::Environment, saga::place::parse_call_key};

/// After this many transitions, participants behave and every signal is sent.
const TROUBLED: usize = 40;
const LONGEST: usize = 200;

struct Game<'a> {
    plan: &'a Plan,
    rng: StdRng,
    saga: Saga,
    now: Timestamp,
    world: World,
    checker: Checker<'a>,
    in_flight: Vec<Sent>,
    /// Replies, which may come late and more than once.
    replies: Vec<Content>,
    serial: usize,
    trouble: f64,
}

impl Game<'_> {
    /// Returns how many transitions it took.
    fn play(&mut self, crash_after: Option<usize>) -> Result<usize, String> {
        let mut has_signalled = false;
        for transition in 0..LONGEST {
            if transition == TROUBLED {
                self.trouble = 0.0;
            }
            let (mut is_blocked, trouble) = (false, self.trouble);
            let next = next(&mut self.saga, self.now, |_| {
                let is_full = self.rng.random_bool(trouble);
                is_blocked |= is_full;
                !is_full
            });
            self.send(&next)?;
            if crash_after == Some(transition) {
                let stored = serde_json::to_string(&self.saga.progress).unwrap();
                self.saga.progress = serde_json::from_str(&stored).unwrap();
                self.in_flight.clear();
                self.saga.resume(&Environment::default(), self.now);
            } else if self.saga.progress.state.has_ended() {
                return self.finish().map(|()| transition);
            } else if !self.something_happens(next.wake_at) && !is_blocked {
                if has_signalled && (self.saga.progress.stuck.is_none() || self.rng.random_bool(0.3)) {
                    return self.finish().map(|()| transition);
                }
                if has_signalled {
                    self.operate()
                } else {
                    (0..self.plan.steps.len()).for_each(|step| self.signal(step, true))
                }
                has_signalled = true;
            }
        }
        self.finish().map(|()| TROUBLED)
    }

    fn send(&mut self, next: &Next) -> Result<(), String> {
        let calls = next.calls.iter().map(|call| (self.saga.call_key(call.place, call.phase), true));
        for (key, is_request) in
            Vec::from_iter(calls.chain(next.commands.iter().map(|command| (command.id.clone(), false))))
        {
            let (_, place, phase) = parse_call_key(&key).unwrap();
            self.serial += 1;
            let sent = Sent { place, phase, key, serial: self.serial };
            self.checker.leaves(&sent, &self.world, &self.in_flight, self.saga.progress.state)?;
            self.in_flight.extend(is_request.then(|| sent.clone()));
            self.world.on_the_way.push(sent);
        }
        Ok(())
    }

    /// False if nothing can.
    fn something_happens(&mut self, wake_at: Option<Timestamp>) -> bool {
        let step = self.rng.random_range(0..self.plan.steps.len());
        let (is_odd, choice) =
            (self.rng.random_bool((3.0 * self.trouble).min(1.0)), self.rng.random_range(0..12));
        match choice {
            0 if is_odd => self.deliver(Content::Abort),
            1 if is_odd => self.operate(),
            2 | 3 if is_odd => self.signal(step, choice == 2),
            4..=6 if is_odd => self.now += Duration::from_secs(4),
            7 | 8 if is_odd && !self.in_flight.is_empty() => self.lose_a_request(choice == 7),
            _ if !self.world.on_the_way.is_empty() && (self.replies.is_empty() || choice % 2 == 0) => {
                self.let_one_arrive()
            }
            _ if !self.in_flight.is_empty() && (self.replies.is_empty() || choice % 3 == 0) => {
                self.accept_a_request()
            }
            _ if !self.replies.is_empty() => {
                let reply = self.replies.swap_remove(self.rng.random_range(0..self.replies.len()));
                self.replies.extend(self.rng.random_bool(self.trouble).then(|| reply.clone()));
                self.deliver(reply);
            }
            _ => return wake_at.map(|time| self.now = time).is_some(),
        }
        true
    }

    fn deliver(&mut self, content: Content) {
        self.saga.deliver(mail(content, self.now), &Environment::default(), self.now);
    }

    fn signal(&mut self, step: usize, is_ok: bool) {
        self.deliver(
            Content::signal(&format!("s{step}"), format!("{{\"ok\": {is_ok}}}").as_bytes()).unwrap(),
        );
    }

    fn end_request(&mut self, at: usize, outcome: Outcome) {
        let sent = self.in_flight.swap_remove(at);
        self.saga.record(sent.place, &outcome, &Environment::default(), self.now);
    }

    fn lose_a_request(&mut self, may_have_left: bool) {
        let at = self.rng.random_range(0..self.in_flight.len());
        match self.world.on_the_way.iter().position(|sent| sent.serial == self.in_flight[at].serial) {
            Some(unsent) if !may_have_left => {
                self.world.on_the_way.swap_remove(unsent);
                self.end_request(at, Outcome::NotSent("no connection".into()));
            }
            _ => self.end_request(at, Outcome::Unanswered("lost".into())),
        }
    }

    /// A callback's request gets its 202, before or after the reply. Any other has yet to arrive.
    fn accept_a_request(&mut self) {
        match self.in_flight.iter().position(|sent| self.plan.steps[sent.place.step].kind == Kind::Callback) {
            Some(at) => self.end_request(at, answer(202, "")),
            None => self.let_one_arrive(),
        }
    }

    fn let_one_arrive(&mut self) {
        let sent = self.world.on_the_way.swap_remove(self.rng.random_range(0..self.world.on_the_way.len()));
        let is_command = self.plan.steps[sent.place.step].kind == Kind::Message;
        self.world
            .on_the_way
            .extend((is_command && self.rng.random_bool(self.trouble)).then(|| sent.clone()));
        let (status, body) = self.world.arrive(&sent, self.plan, self.trouble, &mut self.rng);
        if self.plan.steps[sent.place.step].kind != Kind::Http {
            self.replies
                .extend((!self.rng.random_bool(self.trouble)).then(|| reply(&sent.key, status, body)));
        } else if let Some(at) = self.in_flight.iter().position(|other| other.serial == sent.serial) {
            self.end_request(at, answer(status, body));
        }
    }

    /// An operator retries, or looks at a participant and tells the truth about it.
    fn operate(&mut self) {
        let stuck = self.saga.progress.places(|step| step.stuck.is_some() && step.action.count > 0);
        let Some(&place) = stuck.first().filter(|_| self.rng.random_bool(0.7)) else {
            return self.deliver(Content::Retry);
        };
        let (is_undoing, truth) = (
            self.saga.progress.state == SagaState::Compensating,
            self.world.truths.entry(place).or_default(),
        );
        let (resolution, output) = match truth.has_effect {
            true if is_undoing && self.rng.random() => (Resolution::Compensated, None),
            true => (Resolution::Done, Some(&br#"{"id": 7}"#[..])),
            false => (Resolution::Refused, None),
        };
        if resolution != Resolution::Done {
            (truth.has_effect, truth.is_barred) = (false, true);
        }
        self.deliver(
            Content::resolve(Some(self.saga.progress[place].name.clone()), resolution, output, false)
                .unwrap(),
        );
    }

    /// What is still on its way must change nothing about a saga that has ended.
    fn finish(&mut self) -> Result<(), String> {
        self.checker.rests(&self.saga.progress, &self.world)?;
        let state = self.saga.progress.state;
        if state.has_ended() {
            take(&mut self.replies)
                .into_iter()
                .chain([Content::Abort, Content::Retry])
                .for_each(|late| self.deliver(late));
            let next = next(&mut self.saga, self.now, |_| true);
            let is_still = next.calls.is_empty() && next.commands.is_empty() && next.wake_at.is_none();
            if !(is_still && self.in_flight.is_empty() && self.saga.progress.state == state) {
                return Err("it moved after its end".into());
            }
        }
        Ok(())
    }
}

#[test]
fn every_saga_ends_all_done_or_all_undone_or_stuck_for_a_reason() {
    let seeds = std::env::var("ESTORNO_TEST_SEEDS").map_or(1000, |seeds| seeds.parse().unwrap());
    let mut endings = BTreeMap::<_, u64>::new();
    for seed in 0..seeds {
        let plan = Plan::random(&mut StdRng::seed_from_u64(seed));
        let definition =
            Arc::new(parse(&plan.text).unwrap_or_else(|problem| panic!("{problem}\n{}", plan.text)));
        let mut play = |crash_after| {
            let mut game = Game {
                plan: &plan,
                rng: StdRng::seed_from_u64(!seed),
                saga: begin(definition.clone()),
                now: Timestamp::UNIX_EPOCH,
                world: World::default(),
                checker: Checker::new(&plan),
                in_flight: Vec::new(),
                replies: Vec::new(),
                serial: 0,
                trouble: [0.02, 0.1, 0.3][seed as usize % 3],
            };
            let played = game.play(crash_after);
            let Progress { state, stuck, .. } = &game.saga.progress;
            *endings.entry(if stuck.is_some() { "stuck" } else { state.as_str() }).or_default() += 1;
            played.unwrap_or_else(|broken| {
                let progress = serde_json::to_string(&game.saga.progress).unwrap();
                panic!("seed {seed}, crash after {crash_after:?}: {broken}\n{}\n{progress}", plan.text)
            })
        };
        (0..play(None)).for_each(|transition| _ = play(Some(transition)));
    }
    println!("{endings:?}");
    assert!(["completed", "compensated", "stuck"].iter().all(|ending| endings[ending] > seeds / 20));
}
