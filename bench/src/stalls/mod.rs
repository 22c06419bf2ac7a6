//! What a failure, or a large piece of work, costs everything else. Each case runs at a usual size and at ten times it.

mod events;
mod sagas;
mod service;

use std::time::{Duration, Instant};

use self::service::Service;
use crate::process::until;

type Case = (&'static str, fn(&Service, usize) -> futures_util::future::LocalBoxFuture<'_, String>);

const CASES: [Case; 11] = [
    ("A healthy key behind 20,000 events on 500 keys that get 500", |at, size| {
        Box::pin(events::failing(at, size, 500))
    }),
    ("The same with 503", |at, size| Box::pin(events::failing(at, size, 503))),
    ("The same with 429", |at, size| Box::pin(events::failing(at, size, 429))),
    ("Requests to a destination that gives 503 to 20,000 events on 500 keys", |at, size| {
        Box::pin(events::down(at, size))
    }),
    ("A live event during a replay of 60,000", |at, size| Box::pin(events::replay(at, size))),
    ("Draining 20,000 released events", |at, size| Box::pin(events::released(at, size))),
    ("A saga beside 20,000 that retry a dead participant", |at, size| {
        Box::pin(sagas::dead_participant(at, size))
    }),
    ("A loop in a loop over 450 lines", |at, size| Box::pin(sagas::expression(at, size))),
    ("100 sagas with three answers of 1 MB", |at, size| Box::pin(sagas::large_outputs(at, size))),
    ("One `for_each` over 100 items", |at, size| Box::pin(sagas::for_each(at, size))),
    ("Idle beside an open transaction, after 4,000 sagas", |at, size| Box::pin(sagas::idle(at, size))),
];

pub async fn all() {
    let (service, only) = (Service::start().await, std::env::var("CASE").unwrap_or_default());
    println!("| Case | At that size | At ten times it |");
    for (name, case) in CASES.into_iter().filter(|(name, _)| name.contains(&only)) {
        println!("| {name} | {} | {} |", case(&service, 1).await, case(&service, 10).await);
    }
}

/// The slowest of `count` runs of `job`, each after a pause.
async fn slowest(count: usize, mut job: impl AsyncFnMut(usize)) -> Duration {
    let mut slowest = Duration::ZERO;
    for number in 0..count {
        tokio::time::sleep(Duration::from_millis(500)).await;
        let started = Instant::now();
        job(number).await;
        slowest = slowest.max(started.elapsed());
    }
    slowest
}

async fn until_none(site: &crate::site::Site, rows: &str) {
    until(rows, async || {
        tokio::time::sleep(Duration::from_millis(80)).await;
        site.number(&format!("SELECT count(*) FROM (SELECT FROM {rows} LIMIT 1) left_over")).await == 0
    })
    .await;
}
