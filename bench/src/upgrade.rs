//! What an application feels of an upgrade from the released tables.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use crate::site::{Build, Site, Store};

const EVENTS: usize = 10_000_000;
/// Of the inbox, the step guard and the keys, each.
const GUARD_ROWS: usize = 1_000_000;
const CALM: Duration = Duration::from_secs(2);

async fn fill(site: &Site) {
    let tables = [
        (EVENTS, "outbox (id, topic, key, payload)", "CAST(n AS text), 'orders', CAST(n / 4 AS text), '{}'"),
        (GUARD_ROWS, "inbox (consumer, message_id)", "'billing', CAST(n AS text)"),
        (GUARD_ROWS, "steps (step_id, action_status)", "CAST(n AS text), 200"),
        (GUARD_ROWS, "idempotency (key, scope, status)", "CAST(n AS text), 'user', 200"),
    ];
    for (rows, table, values) in tables {
        site.run(&format!(
            "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {rows})
             INSERT INTO estorno.{table} SELECT {values} FROM numbers"
        ))
        .await;
    }
    site.settle().await;
}

/// When each transaction began and ended. Each writes to the inbox and the outbox, as a consumer does.
async fn write(site: &Site, store: Store, is_done: &AtomicBool) -> Vec<(Instant, Instant)> {
    let (mut connection, mut spans) = (site.connect().await, Vec::new());
    let begin = if store == Store::SQLite { "BEGIN IMMEDIATE" } else { "BEGIN" };
    while !is_done.load(Relaxed) {
        let transaction = site.in_dialect(&format!(
            "{begin}; INSERT INTO estorno.inbox (consumer, message_id) VALUES ('live', '{}') ON CONFLICT DO NOTHING;
             INSERT INTO estorno.outbox (topic) VALUES ('orders'); COMMIT",
            spans.len()
        ));
        let began = Instant::now();
        sqlx::raw_sql(transaction).execute(&mut connection).await.unwrap();
        spans.push((began, Instant::now()));
    }
    spans
}

pub async fn pause() {
    println!("| Store | `migrate` | The writer's slowest transaction before it | From its start on |");
    for store in [Store::Postgres, Store::SQLite] {
        let mut site = Site::of_build(store, Build::Released, "");
        fill(&site).await;
        site.build = Build::Present;
        let (site, is_done) = (Arc::new(site), AtomicBool::new(false));
        let upgrade = async {
            tokio::time::sleep(CALM).await;
            let (site, started) = (site.clone(), Instant::now());
            tokio::task::spawn_blocking(move || site.migrate()).await.unwrap();
            let took = started.elapsed();
            tokio::time::sleep(CALM).await;
            is_done.store(true, Relaxed);
            (started, took)
        };
        let (spans, (started, took)) = tokio::join!(write(&site, store, &is_done), upgrade);
        assert_eq!(site.number("SELECT count(*) FROM estorno.outbox").await as usize, EVENTS + spans.len());
        let (before, after): (Vec<_>, Vec<_>) = spans.into_iter().partition(|(_, ended)| *ended < started);
        let [before, after] =
            [before, after].map(|spans| spans.iter().map(|(began, ended)| *ended - *began).max().unwrap());
        println!(
            "| {store:?} | {} ms | {} ms | {} ms |",
            took.as_millis(),
            before.as_millis(),
            after.as_millis()
        );
    }
}
