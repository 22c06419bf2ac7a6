//! The last hour of each route's lag and throughput. It comes from the database, so it covers every node's routes.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use estorno_engine::Engine;
use estorno_store::RouteStatus;

const KEPT: Duration = Duration::from_secs(3600);
const GAP: Duration = Duration::from_secs(5);
/// Keeps the counting of a large backlog to a small share of the time.
const REST_PER_WORK: u32 = 20;

#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    lag: Duration,
    delivered: u64,
}

#[derive(Default)]
pub struct History(Mutex<HashMap<String, VecDeque<Sample>>>);

impl History {
    pub fn keep(engine: Arc<Engine>) -> Arc<Self> {
        let history = Arc::new(Self::default());
        let kept = history.clone();
        tokio::spawn(async move {
            while engine.check_ready().await.is_err() {
                tokio::time::sleep(GAP / 20).await;
            }
            loop {
                let started = Instant::now();
                // The node's own loops report a database that is down.
                let rest = engine
                    .store()
                    .routes()
                    .await
                    .map(|routes| kept.add(routes))
                    .map(|()| started.elapsed() * REST_PER_WORK);
                tokio::time::sleep(rest.unwrap_or_default().max(GAP)).await;
            }
        });
        history
    }

    fn add(&self, routes: Vec<RouteStatus>) {
        let mut all = self.0.lock().expect("no panic holds this lock");
        all.retain(|name, _| routes.iter().any(|route| route.name == *name));
        for route in routes {
            let lag = route.lag();
            let samples = all.entry(route.name).or_default();
            samples.push_back(Sample { at: Instant::now(), lag, delivered: route.delivered });
            samples.retain(|sample| sample.at.elapsed() <= KEPT);
        }
    }

    /// In seconds, each with its time.
    pub fn lag(&self, route: &str) -> Vec<(Instant, f64)> {
        self.of(route).iter().map(|sample| (sample.at, sample.lag.as_secs_f64())).collect()
    }

    /// In events a second.
    pub fn throughput(&self, route: &str) -> Vec<(Instant, f64)> {
        let rate = |[before, after]: &[Sample; 2]| {
            (
                after.at,
                after.delivered.saturating_sub(before.delivered) as f64
                    / (after.at - before.at).as_secs_f64(),
            )
        };
        self.of(route).array_windows().map(rate).collect()
    }

    fn of(&self, route: &str) -> Vec<Sample> {
        self.0.lock().expect("no panic holds this lock").get(route).cloned().unwrap_or_default().into()
    }
}
