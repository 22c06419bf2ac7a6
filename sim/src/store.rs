//! The tables in memory. Each method is one atomic statement, with the conditions of the real one.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use estorno_core::{
    leases::{Holder, Offer, Roster, Token},
    relay::{Checkpoint, HeldLane, HeldRow},
    saga::Progress,
};
use jiff::Timestamp;

use crate::world::{ROUTES, World};

#[derive(Default)]
pub struct Store {
    nodes: BTreeMap<String, (Offer, Duration)>,
    leases: BTreeMap<String, Holder>,
    /// Each event's key, in the order of their commits.
    pub outbox: Vec<u64>,
    pub routes: [RouteRow; ROUTES],
    pub sagas: BTreeMap<usize, SagaRow>,
    /// The sagas that have an operator's abort in their mail.
    pub aborts: BTreeSet<usize>,
}

#[derive(Default)]
pub struct RouteRow {
    pub version: u64,
    pub cursor: usize,
    pub held: BTreeMap<i64, HeldRow>,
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
    ) -> Option<()> {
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
        world.checker.borrow_mut().committed(fence);
        Some(())
    }

    /// Only an insert with no call in flight goes without a fence.
    pub fn write_saga(
        &mut self,
        saga: usize,
        row: &SagaRow,
        fence: Option<&Fence>,
        takes_mail: bool,
        world: &World,
    ) -> Option<()> {
        fence.map_or(Some(()), |fence| self.passes(fence, world))?;
        (self.sagas.get(&saga).map(|stored| stored.version) == row.version.checked_sub(1)).then_some(())?;
        self.sagas.insert(saga, row.clone());
        self.aborts.retain(|&other| other != saga || !takes_mail);
        fence.inspect(|fence| world.checker.borrow_mut().committed(fence));
        Some(())
    }
}

impl RouteRow {
    pub fn held_lanes(&self) -> Vec<HeldLane> {
        let mut lanes = BTreeMap::new();
        for row in self.held.values() {
            let lane =
                lanes.entry(row.lane).or_insert(HeldLane { lane: row.lane, parked: false, retry_at: None });
            lane.retry_at = lane.retry_at.max(row.retry_at);
        }
        lanes.into_values().collect()
    }
}
