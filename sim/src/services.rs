//! A consumer behind an inbox, and participants behind a step guard.

use std::collections::{BTreeMap, BTreeSet};

use estorno_core::{
    event::Event,
    relay::Fault,
    saga::{Content, Mail, Phase},
};

use crate::world::{FIRST_BAD_KEY, SIGNAL, World};

#[derive(Default)]
pub struct Services {
    inbox: BTreeSet<(usize, i64)>,
    /// By saga and step: the answer that a repeated action gets.
    guards: BTreeMap<(usize, usize), u16>,
}

impl World {
    pub fn consume(&self, route: usize, event: &Event) -> Result<(), Fault> {
        let is_bad =
            event.key.as_ref().is_some_and(|key| key.parse().is_ok_and(|key: u64| key >= FIRST_BAD_KEY));
        if let Some(fault) = self.bad_keys_get.get().filter(|_| is_bad) {
            self.note("bad event", format_args!("{} on route {route}", event.seq));
            return Err(fault);
        }
        if self.goes_wrong() {
            return Err([Fault::Rejected, Fault::Failed, Fault::Throttled][self.roll(0..3) as usize]);
        }
        let is_first_time = self.services.borrow_mut().inbox.insert((route, event.seq));
        self.note(
            if is_first_time { "event" } else { "repeated event" },
            format_args!("{} on route {route}", event.seq),
        );
        self.checker.borrow_mut().arrived(route, event.seq, is_first_time);
        Ok(())
    }

    /// What a route to `saga:order` does with a signal.
    pub fn post_signal(&self, event: &Event) -> Result<(), Fault> {
        let saga = event.key.as_ref().and_then(|key| key.parse().ok()).expect("a signal's key is its saga");
        let mut store = self.store.borrow_mut();
        if self.store_is_down.get() {
            return Err(Fault::Unreachable);
        }
        if !store.sagas.contains_key(&saga) || self.goes_wrong() {
            return Err(Fault::Rejected);
        }
        let signal = Content::signal(SIGNAL, b"{}").expect("it is a signal");
        store.mail.entry(saga).or_default().push(Mail::new(event.seq.to_string(), signal, event.time));
        self.note("signal", format_args!("to saga {saga}"));
        Ok(())
    }

    /// Returns the status of its answer.
    pub fn participate(&self, saga: usize, step: usize, phase: Phase) -> u16 {
        if self.goes_wrong() {
            return 503;
        }
        let mut checker = self.checker.borrow_mut();
        let guards = &mut self.services.borrow_mut().guards;
        let planned = &self.plan.steps[step];
        checker.called(saga, step, phase);
        let status = match (phase, guards.get(&(saga, step))) {
            (Phase::Compensate, _) => {
                guards.insert((saga, step), 422);
                checker.undone(saga, step, self.plan);
                200
            }
            (Phase::Action, Some(&status)) => status,
            (Phase::Action, None) if planned.may_refuse && self.chance(0.1) => {
                guards.extend(planned.remembers_refusals.then_some(((saga, step), 422)));
                422
            }
            (Phase::Action, None) => {
                guards.insert((saga, step), 200);
                checker.done(saga, step, self.plan);
                200
            }
        };
        self.note("call", format_args!("saga {saga} step {step} {phase:?} gets {status}"));
        status
    }
}
