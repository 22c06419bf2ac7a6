//! Failing keys, replays and released events.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use tokio::time::sleep;

use super::{Service, slowest, until_none};
use crate::{
    process::until,
    site::{Site, Store},
};

async fn fill(site: &Site, events: usize, keys: usize, status: u16) {
    site.run(&format!(
        "INSERT INTO estorno.outbox (topic, key, payload) SELECT 't', n % {keys}, '{status}' FROM generate_series(1, {events}) n"
    ))
    .await;
}

/// The slowest of ten events, each with a new key, from its insert to its arrival.
async fn slowest_live_event(service: &Service, site: &Site) -> String {
    let slowest = slowest(10, async |number| {
        let before = service.counts.live.load(Relaxed);
        site.run(&format!(
            "INSERT INTO estorno.outbox (topic, key, payload) VALUES ('t', 'live {number}', 'live')"
        ))
        .await;
        until("the live event has come", async || service.counts.live.load(Relaxed) > before).await;
    });
    format!("{} ms", slowest.await.as_millis())
}

/// Twenty more failing keys come each second.
pub async fn failing(service: &Service, size: usize, status: u16) -> String {
    let site = Site::new(Store::Postgres, &service.route(""));
    fill(&site, 20_000 * size, 500 * size, status).await;
    let _node = site.start(0).await;
    let arrivals = async {
        let insert =
            format!("INSERT INTO estorno.outbox (topic, key, payload) VALUES ('t', random(), '{status}')");
        let (mut connection, mut ticks) =
            (site.connect().await, tokio::time::interval(Duration::from_millis(50)));
        loop {
            ticks.tick().await;
            sqlx::raw_sql(site.in_dialect(&insert)).execute(&mut connection).await.unwrap();
        }
    };
    tokio::select! {
        figure = slowest_live_event(service, &site) => figure,
        never = arrivals => never,
    }
}

pub async fn down(service: &Service, size: usize) -> String {
    let site = Site::new(Store::Postgres, &service.route(""));
    fill(&site, 20_000 * size, 500 * size, 503).await;
    let _node = site.start(0).await;
    sleep(Duration::from_secs(5)).await;
    let first = service.requests();
    sleep(Duration::from_secs(10)).await;
    assert_eq!(site.number("SELECT count(*) FROM estorno.held WHERE state = 'parked'").await, 0);
    format!("{first} in 5 s, and then {:.1} a second", (service.requests() - first) as f64 / 10.0)
}

/// One at a time, so that the replay outlasts the measurement.
pub async fn replay(service: &Service, size: usize) -> String {
    let site = Site::new(Store::Postgres, &service.route("start = 'now'\nconcurrency = 1"));
    fill(&site, 60_000 * size, 1000, 200).await;
    let _node = site.start(0).await;
    let site = std::sync::Arc::new(site);
    let replaying = site.clone();
    tokio::task::spawn_blocking(move || replaying.estorno("events replay --route all")).await.unwrap();
    slowest_live_event(service, &site).await
}

/// The table of held events is analyzed while it is empty, and never again.
pub async fn released(service: &Service, size: usize) -> String {
    let (site, events) = (Site::new(Store::Postgres, &service.route("retry.attempts = 1")), 20_000 * size);
    site.run("ALTER TABLE estorno.held SET (autovacuum_enabled = false)").await;
    site.settle().await;
    fill(&site, events, 500, 400).await;
    let _node = site.start(0).await;
    let held = "SELECT count(*) FROM estorno.held";
    until("all are held", async || site.number(held).await == events as i64).await;
    sleep(Duration::from_secs(1)).await;
    service.counts.is_cured.store(true, Relaxed);
    let (before, started) = (service.requests(), Instant::now());
    site.estorno("events retry --all");
    until("they have come", async || service.requests() >= before + events).await;
    let pace = events as f64 / started.elapsed().as_secs_f64();
    until_none(&site, "estorno.held").await;
    format!("{pace:.0} events/s")
}
