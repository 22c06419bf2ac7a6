//! One process of Estorno: it keeps its leases, and runs a loop for each route and one that picks sagas up.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use estorno_core::leases::{Member, Move, Offer, route_lease, shard_lease};
use jiff::Timestamp;

use crate::{
    executor::Process,
    store::{Fence, Store},
    world::{CLOCK_SKEW, LEASE, ROUTES, SHARDS, World},
};

pub struct Node {
    pub name: String,
    pub world: Rc<World>,
    pub process: Rc<Process>,
    pub is_stopping: Cell<bool>,
    /// The sagas that it has in memory.
    pub live: RefCell<BTreeSet<usize>>,
    member: RefCell<Member>,
    /// Each lease has as many holds as its `Rc` has other owners.
    leases: RefCell<BTreeMap<String, Rc<Fence>>>,
    clock_skew: Duration,
}

impl Node {
    pub fn start(world: &Rc<World>, name: String) -> Rc<Self> {
        world.note("started", format_args!("{name}"));
        let node = Rc::new(Self {
            name,
            world: world.clone(),
            process: Rc::default(),
            is_stopping: Cell::default(),
            live: RefCell::default(),
            member: Member::new(LEASE).into(),
            leases: RefCell::default(),
            clock_skew: world.millis(0..CLOCK_SKEW.as_millis() as u64),
        });
        node.spawn(node.clone().keep_leases());
        node.spawn(node.clone().keep_picking());
        (0..ROUTES).for_each(|route| node.spawn(node.clone().relay(route)));
        node
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.world.executor.spawn(&self.process, task);
    }

    pub fn clock(&self) -> Timestamp {
        Timestamp::UNIX_EPOCH + self.world.now() + self.clock_skew
    }

    pub fn try_hold(&self, lease: &str) -> Option<Rc<Fence>> {
        self.leases.borrow().get(lease).filter(|fence| self.is_open(fence)).cloned()
    }

    fn phase(&self, fence: &Fence) -> Option<bool> {
        self.member.borrow().held().find(|(_, token, _)| *token == fence.token).map(|(.., is_open)| is_open)
    }

    pub fn is_open(&self, fence: &Fence) -> bool {
        !self.is_stopping.get() && self.phase(fence) == Some(true)
    }

    pub fn is_held(&self, fence: &Fence) -> bool {
        self.phase(fence).is_some()
    }

    /// Whether the lease is still held. After a freeze or an outage, it waits for a renewal to tell.
    pub async fn confirm(&self, fence: &Fence) -> bool {
        while self.is_held(fence) && self.member.borrow().trusted_until() <= self.world.now() {
            self.world.pause(50..100).await;
        }
        self.is_held(fence)
    }

    async fn keep_leases(self: Rc<Self>) {
        let names =
            (0..ROUTES).map(|route| route_lease(&route.to_string())).chain((0..SHARDS).map(shard_lease));
        let mut offer = Offer {
            started_at: self.clock(),
            leases: names.map(|name| (name, 0)).collect(),
            ..Offer::default()
        };
        while !(offer.leases.is_empty() && self.leases.borrow().is_empty()) {
            let has_moved = self.review(&mut offer).await == Some(true);
            let rest = if has_moved { Duration::ZERO } else { self.member.borrow().rest() };
            self.world.executor.sleep(rest).await;
        }
        let id = self.member.borrow().id().unwrap_or_default().to_owned();
        self.world.tell(move |store, _| store.leave(&id)).await;
        self.process.is_dead.set(true);
    }

    async fn join(&self, offer: &Offer) -> Option<String> {
        let world = &self.world;
        let asked = self.world.now();
        let term = self.member.borrow().term();
        let joined = self.member.borrow().id().map(str::to_owned);
        if let Some(id) = joined {
            if !self.member.borrow().must_renew(asked) {
                return Some(id);
            }
            let sent = id.clone();
            if world.ask(move |store, world| Some(store.renew(&sent, term, world))).await? {
                self.member.borrow_mut().renewed(id.clone(), asked);
                return Some(id);
            }
            world.note("expired", format_args!("{id}"));
            self.member.borrow_mut().expired();
            self.leases.borrow_mut().clear();
        }
        let id = format!("{}/{}", self.name, world.roll(0..1_000_000_000));
        let sent = id.clone();
        let offer = offer.clone();
        world.tell(move |store, world| store.join(&sent, &offer, term, world)).await?;
        self.member.borrow_mut().renewed(id.clone(), asked);
        Some(id)
    }

    /// Says whether it made a move.
    async fn review(&self, offer: &mut Offer) -> Option<bool> {
        let world = &self.world;
        let id = self.join(offer).await?;
        if self.is_stopping.get() && !offer.leases.is_empty() {
            let id = id.clone();
            world.tell(move |store, _| store.withdraw_offer(&id)).await?;
            offer.leases.clear();
        }
        let roster = world.ask(|store, world| Some(store.roster(world))).await?;
        let mut earlier = self.leases.take();
        let is_idle = |lease: &str| earlier.get(lease).is_none_or(|fence| Rc::strong_count(fence) == 1);
        let moves = self.member.borrow_mut().review(&roster, world.now(), is_idle);
        for (lease, token, _) in self.member.borrow().held() {
            let same = earlier.remove(lease).filter(|fence| fence.token == token);
            self.leases.borrow_mut().insert(
                lease.clone(),
                same.unwrap_or_else(|| Rc::new(Fence { lease: lease.clone(), token })),
            );
        }
        for change in moves.clone() {
            let id = id.clone();
            let make = move |store: &mut Store, world: &World| match change.clone() {
                Move::Acquire(lease) => store.acquire(&lease, &id, world),
                Move::Release(lease, token) => store.release(&Fence { lease, token }, world),
            };
            world.tell(make).await?;
        }
        Some(!moves.is_empty())
    }
}
