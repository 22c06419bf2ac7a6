//! Dead participants, slow expressions, large outputs and long lists.

use std::time::{Duration, Instant};

use serde_json::json;
use sqlx::{Connection, Row};
use tokio::time::sleep;

use super::{Service, slowest, until_none};
use crate::{
    http::send,
    process::processor_seconds,
    site::{Site, Store},
};

const OPEN: &str = "estorno.sagas WHERE wake_at IS NOT NULL";

fn lines(count: usize) -> String {
    json!({"id": 1, "lines": Vec::from_iter((0..count).map(|sku| json!({"sku": format!("sku-{sku}")})))})
        .to_string()
}

async fn start_many(site: &Site, name: &str, count: usize, input: &str) {
    site.run(&format!(
        "SELECT count(estorno.saga_start('{name}', n::text, '{input}')) FROM generate_series(1, {count}) n"
    ))
    .await;
}

/// Returns the state that it ends in.
async fn run(name: &str, id: usize, input: &str) -> String {
    let saga = send("PUT", &format!("{}/v1/sagas/{name}/live-{id}?wait=50s", Site::address(0)), input).await;
    saga["state"].as_str().unwrap().to_owned()
}

async fn slowest_small_saga(count: usize) -> u128 {
    slowest(count, async |id| assert_eq!(run("each", id, &lines(1)).await, "completed")).await.as_millis()
}

/// Of the backends that the node has now.
async fn seconds_of_postgres(site: &Site) -> f64 {
    let others = "SELECT pid::bigint FROM pg_stat_activity WHERE application_name = 'estorno' AND datname = current_database()";
    let backends = sqlx::raw_sql(others).fetch_all(&mut site.connect().await).await.unwrap();
    assert!(!backends.is_empty());
    backends.iter().map(|backend| processor_seconds(backend.get(0))).sum()
}

pub async fn dead_participant(_: &Service, size: usize) -> String {
    let site = Site::new(Store::Postgres, "orchestrator.backlog = 1000000");
    start_many(&site, "dead", 20_000 * size, "{}").await;
    let _node = site.start(0).await;
    until_none(
        &site,
        "estorno.sagas WHERE progress NOT LIKE '%not_sent%' AND (waits_for >= 0 OR version = 0)",
    )
    .await;
    sleep(Duration::from_secs(2)).await;
    format!("{} ms", slowest_small_saga(10).await)
}

pub async fn expression(_: &Service, size: usize) -> String {
    let site = Site::new(Store::Postgres, "");
    let (_node, input) = (site.start(0).await, lines(450 * size));
    let heavy = async {
        let started = Instant::now();
        (run("unique", 0, &input).await, started.elapsed().as_millis())
    };
    let ((state, took), other) = tokio::join!(heavy, slowest_small_saga(4));
    format!("{state} in {took} ms; another saga takes {other} ms")
}

pub async fn large_outputs(_: &Service, size: usize) -> String {
    let site = Site::new(Store::Postgres, "");
    start_many(&site, "large", 100 * size, "{}").await;
    let node = site.start(0).await;
    until_none(&site, OPEN).await;
    assert_eq!(site.number("SELECT count(*) FROM estorno.parts").await, 300 * size as i64);
    format!("{:.0} MB of memory", node.peak_megabytes())
}

/// The mean of twenty sagas, one after another.
pub async fn for_each(_: &Service, size: usize) -> String {
    const SAGAS: usize = 20;
    let site = Site::new(Store::Postgres, "");
    let (node, input) = (site.start(0).await, lines(100 * size));
    run("each", SAGAS, &input).await;
    let spent = async || {
        let wal = site.number("SELECT (pg_current_wal_insert_lsn() - '0/0')::bigint").await;
        (node.processor_seconds() + seconds_of_postgres(&site).await, wal as usize)
    };
    let before = spent().await;
    for id in 0..SAGAS {
        assert_eq!(run("each", id, &input).await, "completed");
    }
    let after = spent().await;
    format!(
        "{:.0} ms of CPU, {} KiB of WAL",
        (after.0 - before.0) * 1000.0 / SAGAS as f64,
        (after.1 - before.1) / SAGAS / 1024
    )
}

pub async fn idle(_: &Service, size: usize) -> String {
    const SECONDS: u64 = 20;
    let site = Site::new(Store::Postgres, "");
    let (_node, mut connection) = (site.start(0).await, site.connect().await);
    let mut open = connection.begin().await.unwrap();
    sqlx::raw_sql("SELECT pg_current_xact_id()::text").execute(&mut *open).await.unwrap();
    start_many(&site, "unique", 4000 * size, &lines(1)).await;
    until_none(&site, OPEN).await;
    sleep(Duration::from_secs(5)).await;
    let before = seconds_of_postgres(&site).await;
    sleep(Duration::from_secs(SECONDS)).await;
    format!(
        "{:.1}% of a core in Postgres",
        (seconds_of_postgres(&site).await - before) * 100.0 / SECONDS as f64
    )
}
