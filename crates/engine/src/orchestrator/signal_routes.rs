//! Whether a route may still bring a signal that was sent in time. All of a node's sagas share one look at the routes.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use estorno_core::{
    event::Medium,
    expression::Expression,
    limits,
    saga::{Expired, Horizon, SignalProgress},
};
use estorno_store::{HeldEvent, Result, SagaKey, SignalRoute, Store};
use jiff::Timestamp;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until},
};

/// Keeps the scans of a large backlog to a small share of the time.
const REST_PER_LOOK: u32 = 4;
const SHORTEST_REST: Duration = Duration::from_millis(20);
/// How long a look may be the reason to hold a timeout.
const FRESH_FOR: Duration = Duration::from_millis(50);
const LOAD_EVENTS: usize = 1000;
const LOAD_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(super) struct SignalRoutes(Mutex<Option<Look>>);

struct Look {
    began_at: Timestamp,
    rest_until: Instant,
    routes: Vec<RouteLook>,
}

struct RouteLook {
    route: SignalRoute,
    progress: SignalProgress,
    /// The id of the saga that each held event is for. The next look reuses it, so that each event is read once.
    held: HashMap<HeldEvent, Option<String>>,
}

impl SignalRoutes {
    /// Why the signal may still come. With `None`, any signal that a route had for the wait is in the saga's mail.
    pub async fn obstacle(&self, store: &Store, saga: &SagaKey, expired: &Expired) -> Result<Option<String>> {
        let mut last = self.0.lock().await;
        if let Some(look) = &*last {
            let obstacle = look.obstacle(saga, expired);
            if look.began_at >= expired.at
                && (obstacle.is_none() || Instant::now() < look.rest_until + FRESH_FOR)
            {
                return Ok(obstacle);
            }
            sleep_until(look.rest_until).await;
        }
        let earlier = last.take().map_or_else(Vec::new, |look| look.routes);
        Ok(last.insert(Look::take(store, earlier).await?).obstacle(saga, expired))
    }
}

impl Look {
    async fn take(store: &Store, mut earlier: Vec<RouteLook>) -> Result<Self> {
        let began_at = Timestamp::now();
        let started = Instant::now();
        let mut routes = Vec::new();
        for route in store.signal_routes().await? {
            let is_same =
                |look: &RouteLook| look.route.name == route.name && look.route.target == route.target;
            let known = earlier.iter().position(is_same).map(|at| earlier.swap_remove(at).held);
            routes.push(RouteLook::take(store, route, known.unwrap_or_default()).await?);
        }
        let rest_until = Instant::now() + SHORTEST_REST.max(started.elapsed() * REST_PER_LOOK);
        Ok(Self { began_at, rest_until, routes })
    }

    fn obstacle(&self, saga: &SagaKey, expired: &Expired) -> Option<String> {
        self.routes.iter().find_map(|look| look.progress.obstacle(&saga.name, &saga.id, expired))
    }
}

impl RouteLook {
    async fn take(
        store: &Store,
        route: SignalRoute,
        mut known: HashMap<HeldEvent, Option<String>>,
    ) -> Result<Self> {
        let far_behind = Horizon { at: Timestamp::UNIX_EPOCH, is_held_by_sources: false };
        let horizon = match route.medium {
            Medium::Broker => route.caught_up_at.map_or(far_behind, |at| Horizon { at, ..far_behind }),
            Medium::Outbox => store.outbox_horizon(&[&route.name]).await?,
        };
        let progress = |horizon, held_for| SignalProgress {
            route: route.name.clone(),
            saga: route.target.saga.clone(),
            signal: route.target.signal.clone(),
            horizon,
            held_for,
        };
        let listed = store.held_by(&route, limits::HELD_SIGNALS + 1).await?;
        if listed.len() > limits::HELD_SIGNALS {
            return Ok(Self { progress: progress(far_behind, HashSet::new()), route, held: known });
        }
        let saga_id = Expression::parse(&route.target.saga_id).ok();
        let mut held = HashMap::new();
        let mut unread = listed;
        unread.retain(|event| known.remove(event).map(|id| held.insert(*event, id)).is_none());
        let mut rest = &unread[..];
        while !rest.is_empty() {
            let mut bytes = 0;
            let has_room = |event: &&HeldEvent| {
                bytes += event.size;
                bytes <= LOAD_BYTES
            };
            let batch;
            (batch, rest) = rest.split_at(rest.iter().take(LOAD_EVENTS).take_while(has_room).count().max(1));
            let events = store.load_held(&route, batch).await?;
            // One in which `saga_id` finds no id is parked and reported, and holds no saga.
            for (listed, event) in batch.iter().zip(&events) {
                let id = match &saga_id {
                    Some(saga_id) => crate::effort::text_for(saga_id, event).await.ok(),
                    None => None,
                };
                held.insert(*listed, id);
            }
        }
        Ok(Self { progress: progress(horizon, held.values().flatten().cloned().collect()), route, held })
    }
}
