//! The tables in memory. Each method is one atomic statement, with the conditions of the real one.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    ops::Range,
    time::Duration,
};

use estorno_core::{
    event::Event,
    leases::{Holder, Offer, Roster, Token},
    relay::{Changes, Checkpoint, HeldLane, HeldRow, HeldState, LaneId, Repairs},
    saga::{Horizon, Mail, Progress},
};
use jiff::Timestamp;

use crate::world::{ROUTES, SIGNAL, SIGNAL_ROUTE, World};

#[derive(Default)]
pub struct Store {
    nodes: BTreeMap<String, (Offer, Duration)>,
    leases: BTreeMap<String, Holder>,
    /// In the order of their commits. The first has the `seq` 1.
    pub outbox: Vec<Event>,
    pub routes: [RouteRow; ROUTES],
    pub sagas: BTreeMap<usize, SagaRow>,
    /// By saga, the mail that it has yet to take.
    pub mail: BTreeMap<usize, Vec<Mail>>,
}

#[derive(Default, Clone)]
pub struct RouteRow {
    pub version: u64,
    pub cursor: usize,
    pub held: BTreeMap<i64, HeldRow>,
    pub replays: BTreeSet<i64>,
    /// Counts the operators' changes.
    pub revision: u64,
    pub is_paused: bool,
    repaired_lanes: BTreeSet<LaneId>,
}

#[derive(Clone)]
pub struct SagaRow {
    pub version: u64,
    pub shard: i64,
    pub started_at: Timestamp,
    pub progress: Progress,
    pub wake_at: Option<Timestamp>,
}

/// The lease that a write claims to be under.
#[derive(Clone)]
pub struct Fence {
    pub lease: String,
    pub token: Token,
}

impl Store {
    fn is_alive(&self, node: &str, world: &World) -> bool {
        self.nodes.get(node).is_some_and(|(_, expires_at)| *expires_at > world.now())
    }

    pub fn join(&mut self, node: &str, offer: &Offer, term: Duration, world: &World) {
        self.nodes.retain(|_, (_, expires_at)| *expires_at > world.now());
        self.nodes.insert(node.to_owned(), (offer.clone(), world.now() + term));
    }

    pub fn renew(&mut self, node: &str, term: Duration, world: &World) -> bool {
        let row = self.nodes.get_mut(node).filter(|(_, expires_at)| *expires_at > world.now());
        row.map(|(_, expires_at)| *expires_at = world.now() + term).is_some()
    }

    pub fn withdraw_offer(&mut self, node: &str) {
        self.nodes.get_mut(node).into_iter().for_each(|(offer, _)| offer.leases.clear());
    }

    pub fn leave(&mut self, node: &str) {
        self.nodes.remove(node);
    }

    pub fn roster(&self, world: &World) -> Roster {
        let nodes = self.nodes.iter().filter(|(node, _)| self.is_alive(node, world));
        let holders = self.leases.iter().filter(|(_, holder)| self.is_alive(&holder.node, world));
        Roster {
            nodes: nodes.map(|(node, (offer, _))| (node.clone(), offer.clone())).collect(),
            holders: holders.map(|(lease, holder)| (lease.clone(), holder.clone())).collect(),
        }
    }

    pub fn acquire(&mut self, lease: &str, node: &str, world: &World) {
        if self.leases.get(lease).is_none_or(|holder| !self.is_alive(&holder.node, world)) {
            let token = Token(world.roll(0..u64::MAX) as i64);
            self.leases.insert(lease.to_owned(), Holder { node: node.to_owned(), token });
            world.checker.borrow_mut().taken(lease, token);
            world.note("acquired", format_args!("{lease} by {node}"));
        }
    }

    pub fn release(&mut self, fence: &Fence, world: &World) {
        if self.leases.get(&fence.lease).is_some_and(|holder| holder.token == fence.token) {
            self.leases.remove(&fence.lease);
            world.note("released", format_args!("{}", fence.lease));
        }
    }

    fn passes(&self, fence: &Fence, world: &World) -> Option<()> {
        let is_held = self.leases.values().any(|holder| holder.token == fence.token);
        if !is_held {
            world.note("fenced off", format_args!("a write under {}", fence.lease));
        }
        is_held.then_some(())
    }

    pub fn open_route(&mut self, route: usize, fence: &Fence, world: &World) -> Option<&RouteRow> {
        self.passes(fence, world)?;
        world.checker.borrow_mut().committed(fence);
        self.routes[route].version += 1;
        Some(&self.routes[route])
    }

    pub fn checkpoint(
        &mut self,
        (route, version): (usize, u64),
        fence: &Fence,
        changes: &Checkpoint<usize>,
        world: &World,
    ) -> Option<u64> {
        self.passes(fence, world)?;
        let row = Some(&mut self.routes[route]).filter(|row| row.version == version)?;
        (row.version, row.cursor) = (version + 1, changes.mark.unwrap_or(row.cursor));
        for (position, held) in &changes.held {
            match held {
                Some(held) => row
                    .held
                    .insert(*position, held.clone())
                    .is_none()
                    .then(|| world.note("held", format_args!("{held:?}"))),
                None => row.held.remove(position).map(drop),
            };
        }
        row.replays.retain(|seq| !changes.finished_replays.contains(seq));
        world.checker.borrow_mut().committed(fence);
        Some(row.revision)
    }

    /// What operators have changed, and the route's revision.
    pub fn take_repairs(&mut self, (route, version): (usize, u64)) -> Option<(Changes, u64)> {
        let row = Some(&mut self.routes[route]).filter(|row| row.version == version)?;
        let repairs = Repairs {
            lanes: std::mem::take(&mut row.repaired_lanes).into_iter().collect(),
            discarded: Vec::new(),
        };
        Some((Changes { repairs, must_halt: row.is_paused }, row.revision))
    }

    pub fn set_paused(&mut self, route: usize, is_paused: bool, world: &World) {
        let row = &mut self.routes[route];
        if std::mem::replace(&mut row.is_paused, is_paused) != is_paused {
            row.revision += 1;
            world.note(if is_paused { "paused" } else { "resumed" }, format_args!("route {route}"));
        }
    }

    pub fn retry_parked(&mut self, route: usize, world: &World) {
        let row = &mut self.routes[route];
        for held in row.held.values_mut().filter(|held| held.state == HeldState::Parked) {
            (held.state, held.attempts) = (HeldState::Waiting, 0);
            row.repaired_lanes.insert(held.lane);
            row.revision += 1;
            world.note("retried", format_args!("event {} on route {route}", held.seq));
        }
    }

    /// Asks for the delivered events among these again.
    pub fn replay(&mut self, route: usize, seqs: Range<usize>, world: &World) {
        let seqs = seqs.start..seqs.end.min(self.routes[route].cursor);
        for seq in Vec::from_iter(self.events_for(route, seqs).map(|event| event.seq)) {
            let row = &mut self.routes[route];
            if row.held.values().all(|held| held.seq != seq) && row.replays.insert(seq) {
                row.revision += 1;
                world.checker.borrow_mut().replay_asked(route, seq);
                world.note("replay", format_args!("of event {seq} on route {route}"));
            }
        }
    }

    pub fn event(&self, seq: i64) -> &Event {
        &self.outbox[seq as usize - 1]
    }

    /// Those that the route takes, of the events at these indexes of the outbox.
    pub fn events_for(&self, route: usize, range: Range<usize>) -> impl Iterator<Item = &Event> {
        let events = self.outbox.get(range).unwrap_or_default().iter();
        events.filter(move |event| (event.topic == SIGNAL) == (route == SIGNAL_ROUTE))
    }

    /// `now` is by the clock of the node that asks.
    pub fn signal_horizon(&self, now: Timestamp) -> Horizon {
        let unread = self.events_for(SIGNAL_ROUTE, self.routes[SIGNAL_ROUTE].cursor..self.outbox.len());
        Horizon { at: unread.map(|event| event.time).fold(now, Timestamp::min), is_held_by_sources: false }
    }

    /// The ids of the sagas whose signal has been set aside.
    pub fn held_signals(&self) -> HashSet<String> {
        self.routes[SIGNAL_ROUTE].held.values().filter_map(|held| self.event(held.seq).key.clone()).collect()
    }

    /// Only an insert with no call in flight goes without a fence.
    pub fn write_saga(
        &mut self,
        saga: usize,
        row: &SagaRow,
        fence: Option<&Fence>,
        taken_mail: usize,
        world: &World,
    ) -> Option<()> {
        fence.map_or(Some(()), |fence| self.passes(fence, world))?;
        (self.sagas.get(&saga).map(|stored| stored.version) == row.version.checked_sub(1)).then_some(())?;
        self.sagas.insert(saga, row.clone());
        self.mail.entry(saga).or_default().drain(..taken_mail);
        fence.inspect(|fence| world.checker.borrow_mut().committed(fence));
        Some(())
    }
}

impl RouteRow {
    pub fn held_lanes(&self) -> Vec<HeldLane> {
        let mut lanes = BTreeMap::new();
        for row in self.held.values() {
            let lane = lanes.entry(row.lane).or_insert(HeldLane {
                lane: row.lane,
                parked: row.state == HeldState::Parked,
                retry_at: None,
            });
            lane.retry_at = lane.retry_at.max(row.retry_at);
        }
        lanes.into_values().collect()
    }
}
