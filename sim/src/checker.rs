//! The promises, held against what the services and the store saw. Of a node's own state it reads only each verdict.

use std::collections::{BTreeMap, BTreeSet};

use estorno_core::{
    leases::Token,
    saga::{Phase, SagaState},
};

use crate::{
    plan::Plan,
    store::Fence,
    world::{FIRST_BAD_KEY, ROUTES},
};

#[derive(Default)]
pub struct Checker {
    /// With no faults, nothing may be sent twice.
    pub is_strict: bool,
    pub broken: Option<String>,
    holders: BTreeMap<String, Token>,
    /// Each event's key.
    written: Vec<u64>,
    arrived: BTreeSet<(usize, usize)>,
    calls: BTreeSet<(usize, usize, &'static str)>,
    /// By saga and step, those that took effect, and whether it remains.
    effects: BTreeMap<(usize, usize), bool>,
}

impl Checker {
    pub fn require(&mut self, holds: bool, broken: impl FnOnce() -> String) {
        if !holds {
            self.broken.get_or_insert_with(broken);
        }
    }

    pub fn taken(&mut self, lease: &str, token: Token) {
        self.holders.insert(lease.to_owned(), token);
    }

    pub fn committed(&mut self, Fence { lease, token }: &Fence) {
        self.require(self.holders[lease] == *token, || {
            format!("a node committed under {lease} after its takeover")
        });
    }

    pub fn written(&mut self, key: u64) {
        self.written.push(key);
    }

    pub fn arrived(&mut self, route: usize, seq: usize, takes_effect: bool) {
        let before = (0..seq).rfind(|&earlier| self.written[earlier] == self.written[seq]);
        let is_in_order = before.is_none_or(|before| self.arrived.contains(&(route, before)));
        self.require(is_in_order, || {
            format!("event {seq} overtook an earlier one of its key on route {route}")
        });
        let is_new = self.arrived.insert((route, seq));
        self.require(is_new == takes_effect, || format!("event {seq} took effect twice on route {route}"));
        self.require(is_new || !self.is_strict, || format!("with no fault, event {seq} was sent twice"));
    }

    pub fn called(&mut self, saga: usize, step: usize, phase: Phase) {
        let is_new = self.calls.insert((saga, step, phase.as_str()));
        self.require(is_new || !self.is_strict, || {
            format!("with no fault, saga {saga} called step {step} twice")
        });
    }

    fn remains(&self, saga: usize, step: usize) -> bool {
        self.effects.get(&(saga, step)) == Some(&true)
    }

    pub fn done(&mut self, saga: usize, step: usize, plan: &Plan) {
        let is_ready = plan.steps[step].ancestors.iter().all(|&earlier| self.remains(saga, earlier));
        self.require(is_ready, || format!("step {step} of saga {saga} took effect without an earlier one"));
        self.effects.insert((saga, step), true);
    }

    pub fn undone(&mut self, saga: usize, step: usize, plan: &Plan) {
        let later = (0..plan.steps.len())
            .find(|&later| plan.steps[later].ancestors.contains(&step) && self.remains(saga, later));
        self.require(later.is_none(), || format!("step {step} of saga {saga} was undone before a later one"));
        self.effects.entry((saga, step)).and_modify(|remains| *remains = false);
    }

    pub fn has_arrived(&self, seq: usize) -> bool {
        (0..ROUTES).all(|route| self.arrived.contains(&(route, seq)))
    }

    pub fn has_every_healthy_event(&self) -> bool {
        self.written.iter().enumerate().all(|(seq, key)| *key >= FIRST_BAD_KEY || self.has_arrived(seq))
    }

    pub fn has_every_event(&self) -> bool {
        self.arrived.len() == ROUTES * self.written.len()
    }

    /// For when no message is on its way any more.
    pub fn rests(&mut self, sagas: impl Iterator<Item = (usize, SagaState)>, plan: &Plan) {
        self.require(self.has_every_event(), || "an event never arrived".to_owned());
        for (saga, state) in sagas {
            let remaining = (0..plan.steps.len()).filter(|&step| self.remains(saga, step)).count();
            let expected = if state == SagaState::Completed { plan.steps.len() } else { 0 };
            let broken =
                || format!("saga {saga} is {} with the effects of {remaining} steps", state.as_str());
            self.require(state.has_ended() && remaining == expected, broken);
        }
    }
}
