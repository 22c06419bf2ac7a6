//! Estorno and Debezium, on the same database and the same Kafka.

use std::time::Instant;

use super::{
    Sink, Table,
    debezium::{Debezium, FOR_LATENCY, FOR_THROUGHPUT},
    drain_backlog,
    kafka::read_all,
    site_for,
    table::KEYS,
    warm_kafka,
};
use crate::{
    figures::Latency,
    site::{Site, Store},
};

const BACKLOG: usize = 1_000_000;
const RATE: usize = 1000;
const CASES: [(&str, Table, &str); 3] = [
    ("Estorno, polling", Table::Estornos, "poll"),
    ("Estorno, with the WAL", Table::Estornos, "wal"),
    ("Estorno, Debezium's table from the WAL", Table::Debeziums, "wal"),
];

/// MySQL is only polled.
fn cases(store: Store) -> impl Iterator<Item = (&'static str, Table, &'static str)> {
    CASES.into_iter().filter(move |&(.., capture)| store == Store::Postgres || capture == "poll")
}

async fn fill(sink: &Sink, site: &Site, table: Table, events: usize) -> String {
    let topic = sink.new_topic().await;
    table.fill(site, &format!("'{topic}'"), events, KEYS).await;
    topic
}

async fn warm_debezium(store: Store, sink: &Sink, tuning: &[(&str, &str)], events: usize) -> Debezium {
    let debezium = Debezium::start(store, tuning).await;
    let topic = fill(sink, &debezium.site, Table::Debeziums, events).await;
    sink.until_it_has(&topic, events).await;
    debezium
}

pub async fn drain(store: Store) {
    // Kafka speeds up over its first million events of each shape, so each side sends as many before either is timed.
    let sink = warm_kafka(BACKLOG).await;
    let debezium = warm_debezium(store, &sink, FOR_THROUGHPUT, BACKLOG).await;
    debezium.stop().await;
    let topic = fill(&sink, &debezium.site, Table::Debeziums, BACKLOG).await;
    debezium.resume().await;
    sink.until_it_has(&topic, 1).await;
    let first_arrival = Instant::now();
    sink.until_it_has(&topic, BACKLOG).await;
    let theirs = BACKLOG as f64 / first_arrival.elapsed().as_secs_f64();
    read_all(&topic, BACKLOG).await;
    println!("| Relay | Events/s | Ratio | Peak memory |");
    println!("| Debezium | {theirs:.0} | 1 | {:.0} MB |", debezium.process.peak_megabytes());
    drop(debezium);

    for (name, table, capture) in cases(store) {
        let site = site_for(store, &sink, table, capture).await;
        let topic = fill(&sink, &site, table, BACKLOG).await;
        let (pace, megabytes) = drain_backlog(&site, 1, &sink, &topic, BACKLOG).await;
        read_all(&topic, BACKLOG).await;
        println!("| {name} | {pace:.0} | {:.2} | {megabytes:.0} MB |", pace / theirs);
    }
}

/// The first 10 of 40 seconds are not counted.
async fn commit_to_arrival(sink: &Sink, site: &Site, table: Table) -> Latency {
    let (topic, events) = (sink.new_topic().await, 40 * RATE);
    let arrivals = read_all(&topic, events);
    table.trickle(site, &topic, RATE, events).await;
    Latency::of(&arrivals.await[events / 4..])
}

pub async fn latency(store: Store) {
    let sink = Sink::start_kafka().await;
    let debezium = warm_debezium(store, &sink, FOR_LATENCY, 300_000).await;
    // Kafka's own code for single events must be warm too, or the first case would pay for it.
    commit_to_arrival(&sink, &debezium.site, Table::Debeziums).await;
    let theirs = commit_to_arrival(&sink, &debezium.site, Table::Debeziums).await;
    println!("| Relay | p50 and p99 | Ratios | Peak memory |");
    println!("| Debezium | {theirs} | 1, 1 | {:.0} MB |", debezium.process.peak_megabytes());
    drop(debezium);

    for (name, table, capture) in cases(store) {
        let site = site_for(store, &sink, table, capture).await;
        let node = site.start(0).await;
        let ours = commit_to_arrival(&sink, &site, table).await;
        let (p50, p99) = (ours.p50 / theirs.p50, ours.p99 / theirs.p99);
        println!("| {name} | {ours} | {p50:.2}, {p99:.2} | {:.0} MB |", node.peak_megabytes());
    }
}
