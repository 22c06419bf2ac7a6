//! What the outbox costs the application's own transactions.

use tokio::process::Command;

use crate::{
    figures::in_turns,
    relay::{Sink, Table},
    site::{Site, Store},
};

const SECONDS: &str = "4";
/// What a polling relay needs of an outbox.
const CONVENTIONAL: &str =
    "ALTER TABLE outbox ADD created_at timestamptz NOT NULL DEFAULT now(), ADD published_at timestamptz;
    CREATE INDEX ON outbox (created_at) WHERE published_at IS NULL";

async fn commits_a_second(site: &Site, table: Table, writers: usize) -> f64 {
    let (script, event) = (tempfile::NamedTempFile::new().unwrap(), table.insert("'orders'", ":n", "1000"));
    let text = format!(
        "\\set n random(1, 1000000)\nBEGIN;\nINSERT INTO orders (cents) VALUES (:n);\n{event};\nCOMMIT;"
    );
    std::fs::write(&script, text).unwrap();
    let mut pgbench = Command::new("pgbench");
    pgbench
        .args(["-n", "-M", "prepared", "-T", SECONDS, "-c", &writers.to_string(), "-f"])
        .arg(script.path());
    let output = pgbench.arg(&site.url).output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    let report = String::from_utf8(output.stdout).unwrap();
    report.split_once("tps = ").and_then(|(_, rest)| rest.split(' ').next()).unwrap().parse().unwrap()
}

pub async fn commits() {
    let sink = Sink::start_http().await;
    let route = format!("[[route]]\nname = 'all'\nto = '{}'", sink.url());
    let (conventional, bare) = (Site::empty(Store::Postgres), Site::empty(Store::Postgres));
    let (stopped, running) = (Site::new(Store::Postgres, ""), Site::new(Store::Postgres, &route));
    conventional.run(&format!("{}; {CONVENTIONAL}", Table::DEBEZIUMS)).await;
    bare.run(Table::DEBEZIUMS).await;
    let cases = [
        ("Conventional", &conventional, Table::Debeziums),
        ("Debezium's", &bare, Table::Debeziums),
        ("Estorno's, relay stopped", &stopped, Table::Estornos),
        ("Estorno's, relay running", &running, Table::Estornos),
    ];
    for (_, site, _) in cases {
        site.run("CREATE TABLE orders (id bigserial PRIMARY KEY, cents bigint NOT NULL)").await;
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
