//! What the outbox costs the application's own transactions.

use std::time::Instant;

use futures_util::future::join_all;
use sqlx::{AnyConnection, AssertSqlSafe, Connection};
use tokio::process::Command;

use crate::{
    figures::in_turns,
    relay::{Sink, Table},
    site::{Site, Store},
};

const SECONDS: u64 = 4;

/// What a polling relay needs of an outbox.
fn conventional_columns(store: Store) -> &'static str {
    match store {
        Store::MySQL => {
            "ALTER TABLE outbox ADD created_at datetime(6) NOT NULL DEFAULT now(6), ADD published_at datetime(6),
             ADD INDEX (published_at, created_at)"
        }
        _ => {
            "ALTER TABLE outbox ADD created_at timestamptz NOT NULL DEFAULT now(), ADD published_at timestamptz;
             CREATE INDEX ON outbox (created_at) WHERE published_at IS NULL"
        }
    }
}

async fn by_prepared_statements(site: &Site, table: Table, writers: usize) -> f64 {
    let event = table.insert(site.store, "'orders'", "?", "1000");
    let connections = join_all((0..writers).map(|_| site.connect())).await;
    let began = Instant::now();
    let write = async |mut connection: AnyConnection| {
        let mut commits = 0;
        while began.elapsed().as_secs() < SECONDS {
            let number = (uuid::Uuid::new_v4().as_u128() % 1_000_000) as i32;
            let mut transaction = connection.begin().await.unwrap();
            sqlx::query("INSERT INTO orders (cents) VALUES (?)")
                .bind(number)
                .execute(&mut *transaction)
                .await
                .unwrap();
            sqlx::query(AssertSqlSafe(&*event))
                .bind(number)
                .bind(number)
                .execute(&mut *transaction)
                .await
                .unwrap();
            transaction.commit().await.unwrap();
            commits += 1;
        }
        commits
    };
    let commits: u32 = join_all(connections.into_iter().map(write)).await.into_iter().sum();
    f64::from(commits) / began.elapsed().as_secs_f64()
}

async fn commits_a_second(site: &Site, table: Table, writers: usize) -> f64 {
    match site.store {
        Store::MySQL => by_prepared_statements(site, table, writers).await,
        _ => by_pgbench(site, table, writers).await,
    }
}

async fn by_pgbench(site: &Site, table: Table, writers: usize) -> f64 {
    let (script, event) =
        (tempfile::NamedTempFile::new().unwrap(), table.insert(site.store, "'orders'", ":n", "1000"));
    let text = format!(
        "\\set n random(1, 1000000)\nBEGIN;\nINSERT INTO orders (cents) VALUES (:n);\n{event};\nCOMMIT;"
    );
    std::fs::write(&script, text).unwrap();
    let mut pgbench = Command::new("pgbench");
    pgbench
        .args(["-n", "-M", "prepared", "-T", &SECONDS.to_string(), "-c", &writers.to_string(), "-f"])
        .arg(script.path());
    let output = pgbench.arg(&site.url).output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    let report = String::from_utf8(output.stdout).unwrap();
    report.split_once("tps = ").and_then(|(_, rest)| rest.split(' ').next()).unwrap().parse().unwrap()
}

pub async fn commits(store: Store) {
    let sink = Sink::start_http().await;
    let route = format!("[[route]]\nname = 'all'\nto = '{}'", sink.url());
    let (conventional, bare) = (Site::empty(store), Site::empty(store));
    let (stopped, running) = (Site::new(store, ""), Site::new(store, &route));
    conventional.run(&format!("{}; {}", Table::create_debeziums(store), conventional_columns(store))).await;
    bare.run(&Table::create_debeziums(store)).await;
    let cases = [
        ("Conventional", &conventional, Table::Debeziums),
        ("Debezium's", &bare, Table::Debeziums),
        ("Estorno's, relay stopped", &stopped, Table::Estornos),
        ("Estorno's, relay running", &running, Table::Estornos),
    ];
    for (_, site, _) in cases {
        let id = if store == Store::MySQL { "bigint AUTO_INCREMENT" } else { "bigserial" };
        site.run(&format!("CREATE TABLE orders (id {id} PRIMARY KEY, cents bigint NOT NULL)")).await;
    }
    let _node = running.start(0).await;
    let mut paces = Vec::<[_; 4]>::new();
    for writers in [1, 32] {
        paces.push(
            in_turns(9, async |case| commits_a_second(cases[case].1, cases[case].2, writers).await).await,
        );
    }
    sink.until_it_has("orders", running.number("SELECT count(*) FROM orders").await as usize).await;
    println!("| Outbox | Commits/s, 1 writer | Ratio | Commits/s, 32 writers | Ratio |");
    for (case, (name, ..)) in cases.into_iter().enumerate() {
        let cells =
            paces.iter().map(|paces| format!(" {:.0} | {:.2} |", paces[case], paces[case] / paces[0]));
        println!("| {name} |{}", String::from_iter(cells));
    }
}
