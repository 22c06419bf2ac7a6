//! A route's loop around the real dispatcher.

use std::{collections::BTreeSet, rc::Rc, time::Duration};

use estorno_core::{
    event::Event,
    leases::route_lease,
    relay::{Attempt, Dispatcher, Failure, Fault, LaneId, Load, Loaded, Origin},
    retry::Retry,
};

use crate::{
    executor::Tray,
    network::Lost,
    node::Node,
    store::{Fence, Store},
};

/// Nothing is parked, since no operator would retry it.
const RETRY: Retry =
    Retry { attempts: u32::MAX, backoff: Duration::from_millis(100), max_backoff: Duration::from_secs(1) };
const CONCURRENCY: usize = 3;
const POLL_GAP: Duration = Duration::from_millis(200);

struct Session<'a> {
    node: &'a Node,
    route: usize,
    fence: &'a Fence,
    version: u64,
    read: usize,
    already_held: BTreeSet<i64>,
    dispatcher: Dispatcher<usize>,
    in_flight: usize,
    results: Rc<Tray<(LaneId, Result<(), Failure>)>>,
}

fn event(store: &Store, seq: usize) -> Event {
    Event { seq: seq as i64, key: Some(store.outbox[seq].to_string()), ..Event::default() }
}

impl Node {
    /// After any doubt about a statement, it starts again from the store.
    pub async fn relay(self: Rc<Self>, route: usize) {
        let lease = route_lease(&route.to_string());
        loop {
            if let Some(fence) = self.try_hold(&lease)
                && let Some(session) = Session::open(&self, route, &fence).await
            {
                session.run().await;
            }
            self.world.executor.sleep(POLL_GAP).await;
        }
    }
}

impl<'a> Session<'a> {
    async fn open(node: &'a Node, route: usize, fence: &'a Fence) -> Option<Self> {
        let claim = fence.clone();
        let opened = node.world.ask(move |store, world| {
            let row = store.open_route(route, &claim, world)?;
            let next_position = row.held.keys().last().map_or(1, |last| last + 1);
            let dispatcher = Dispatcher::new(RETRY, CONCURRENCY, row.held_lanes(), next_position);
            Some((row.version, row.cursor, row.held.values().map(|held| held.seq).collect(), dispatcher))
        });
        let (version, read, already_held, dispatcher) = opened.await?;
        Some(Self {
            node,
            route,
            fence,
            version,
            read,
            already_held,
            dispatcher,
            in_flight: 0,
            results: Tray::new(),
        })
    }

    async fn run(mut self) -> Option<()> {
        while self.node.is_open(self.fence) {
            let loads = self.dispatcher.take_loads();
            self.commit().await?;
            self.read(loads).await?;
            self.dispatcher.tick(self.node.clock());
            while let Some(attempt) = self.dispatcher.next_attempt(self.node.clock()) {
                self.deliver(attempt);
            }
            self.take_results().await;
        }
        while self.in_flight > 0 && self.node.is_held(self.fence) {
            self.take_results().await;
        }
        self.node.is_held(self.fence).then_some(())?;
        self.dispatcher.prepare_handover();
        self.commit().await
    }

    async fn commit(&mut self) -> Option<()> {
        if self.dispatcher.has_changes() {
            let (row, fence, changes) =
                ((self.route, self.version), self.fence.clone(), self.dispatcher.take_checkpoint());
            self.node.world.ask(move |store, world| store.checkpoint(row, &fence, &changes, world)).await?;
            self.version += 1;
        }
        Some(())
    }

    async fn read(&mut self, loads: Vec<Load>) -> Option<()> {
        let (route, version, from) = (self.route, self.version, self.read);
        let page = self.dispatcher.room().map_or(0, |_| self.node.world.roll(1..12) as usize);
        let found = self.node.world.ask(move |store, _| {
            let row = Some(&store.routes[route]).filter(|row| row.version == version)?;
            let load = |&Load { lane, after, rows }| {
                let held = row.held.range(after + 1..).filter(|(_, held)| held.lane == lane).take(rows);
                let held =
                    Vec::from_iter(held.map(|(_, held)| (event(store, held.seq as usize), held.clone())));
                Loaded { lane, has_more: held.len() == rows, rows: held }
            };
            let events = (from..store.outbox.len()).take(page).map(|seq| event(store, seq));
            Some((Vec::from_iter(loads.iter().map(load)), Vec::from_iter(events)))
        });
        let (loaded, events) = found.await?;
        loaded.into_iter().for_each(|loaded| self.dispatcher.load(loaded));
        for event in events {
            self.read += 1;
            if !self.already_held.remove(&event.seq) {
                self.dispatcher.accept(event, Origin::Source(self.read));
            }
        }
        if self.read > from {
            self.dispatcher.pass(self.read);
        }
        Some(())
    }

    fn deliver(&mut self, Attempt { lane, event, .. }: Attempt) {
        let (world, results, route) = (self.node.world.clone(), self.results.clone(), self.route);
        self.in_flight += 1;
        self.node.spawn(async move {
            let result = match world.send(true, move |world| world.consume(route, &event)).await {
                Ok(answer) => answer,
                Err(Lost::NotSent) => Err(Fault::Unreachable),
                Err(Lost::Unknown) => Err(Fault::Unavailable),
            };
            results.put(&world.executor, (lane, result.map_err(|fault| Failure::new(fault, "no"))));
        });
    }

    async fn take_results(&mut self) {
        for (lane, result) in self.results.take(&self.node.world.executor, POLL_GAP).await {
            self.in_flight -= 1;
            self.dispatcher.finish(lane, result, self.node.clock());
        }
    }
}
