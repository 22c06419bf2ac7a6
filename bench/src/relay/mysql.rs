//! What slows a cursor on InnoDB: a snapshot that keeps old rows alive, and the gaps that rollbacks leave.

use super::{Table, fill_and_drain, kafka::read_all, site_for, table::KEYS, warm_kafka};
use crate::{
    figures::{Latency, in_turns},
    site::Store,
};

const EVENTS: usize = 100_000;
const ROUNDS: usize = 5;
const RATE: usize = 500;
const ROLLBACKS: usize = 1_000_000;

/// A snapshot holds back the whole server, so the cases cannot take turns.
pub async fn snapshot_and_rollbacks() {
    let sink = warm_kafka(EVENTS * 5).await;
    let site = site_for(Store::MySQL, &sink, Table::Estornos, "poll").await;
    let pace =
        async || in_turns::<1>(ROUNDS, async |_| fill_and_drain(&sink, &site, EVENTS, KEYS).await.0).await[0];
    let trickle = async |seconds: usize| {
        let (_node, topic, events) = (site.start(0).await, sink.new_topic().await, seconds * RATE);
        let arrivals = read_all(&topic, events);
        Table::Estornos.trickle(&site, &topic, RATE, events).await;
        Latency::of(&arrivals.await[events - 20 * RATE..])
    };
    let mut rows = vec![("Neither, before", trickle(25).await, pace().await)];

    let mut backup = site.connect().await;
    sqlx::raw_sql("START TRANSACTION WITH CONSISTENT SNAPSHOT").execute(&mut backup).await.unwrap();
    rows.push(("A snapshot, open for five minutes", trickle(300).await, pace().await));
    sqlx::raw_sql("COMMIT").execute(&mut backup).await.unwrap();

    // A commit after each ten makes them 100,000 separate gaps.
    let (topic, commits) = (sink.new_topic().await, ROLLBACKS / 10);
    let insert = Table::Estornos.insert(Store::MySQL, &format!("'{topic}'"), "n", &KEYS.to_string());
    let rollback = format!("{insert}; ROLLBACK; ").repeat(10);
    site.repeat(&format!("{rollback}{insert}; COMMIT"), commits).await;
    let (among, _) = super::drain_backlog(&site, 1, &sink, &topic, commits).await;
    rows.push(("After a million rollbacks", trickle(25).await, pace().await));

    println!("| Case | Events/s | Ratio | p50 and p99 |");
    for (name, latency, pace) in &rows {
        println!("| {name} | {pace:.0} | {:.2} | {latency} |", pace / rows[0].2);
    }
    println!("| Among those rollbacks | {among:.0} | {:.2} | |", among / rows[0].2);
}
