//! The order saga: three HTTP steps, with a tenth refused at the third and undone.

mod load;
mod systems;

use std::time::{Duration, Instant};

use self::{
    load::{Shop, measure},
    systems::System,
};
use crate::{
    figures::{Latency, in_turns},
    http::send,
    process::Process,
    site::{Build, Site, Store},
};

pub const SHOP: &str = "http://127.0.0.1:8080";
const IN_FLIGHT: usize = 64;
const STORES: [Store; 2] = [Store::Postgres, Store::SQLite];

struct Figures {
    pace: f64,
    loaded: Latency,
    single: Latency,
    megabytes: f64,
}

async fn figures_of(system: System) -> Figures {
    let (shop, running) = (Shop::start().await, system.start().await);
    shop.check(system).await;
    measure(system, IN_FLIGHT, 10).await;
    let ((_, single), (pace, loaded)) = (measure(system, 1, 10).await, measure(system, IN_FLIGHT, 20).await);
    Figures { pace, loaded, single, megabytes: running.processes.iter().map(Process::peak_megabytes).sum() }
}

/// The ratios are to the best of `baselines`.
async fn compare(baselines: &[System], others: &[System], name: fn(System) -> String) {
    let mut rows = Vec::new();
    for &system in baselines.iter().chain(others) {
        rows.push((system, figures_of(system).await));
    }
    let bases = || rows[..baselines.len()].iter().map(|(_, figures)| figures);
    let fastest = bases().map(|base| base.pace).fold(0.0, f64::max);
    let promptest = bases().map(|base| base.single.p50).fold(f64::MAX, f64::min);
    println!("| System | Sagas/s | Ratio | p50 and p99 | With 1 in flight | Ratio of p50 | Peak memory |");
    for (system, Figures { pace, loaded, single, megabytes }) in rows {
        let (name, faster, later) = (name(system), pace / fastest, single.p50 / promptest);
        println!(
            "| {name} | {pace:.0} | {faster:.2} | {loaded} | {single} | {later:.2} | {megabytes:.0} MB |"
        );
    }
}

fn one_node(store: Store) -> System {
    System::Estorno { store, nodes: 1 }
}

/// Asking often costs dtmrs time, and asking seldom leaves it idle. Which is best depends on the machine.
fn dtmrs(store: Store) -> [System; 3] {
    [50, 100, 200].map(|millis| System::Dtmrs { store, poll: Duration::from_millis(millis) })
}

pub async fn against_peers() {
    let peers = [&dtmrs(Store::Postgres)[..], &[System::Restate, System::Dbos]].concat();
    compare(&peers, &STORES.map(one_node), System::name).await;
}

pub async fn on_mysql() {
    compare(&dtmrs(Store::MySQL), &[one_node(Store::MySQL)], System::name).await;
}

pub async fn alone() {
    compare(&[one_node(Store::Postgres)], &[one_node(Store::SQLite)], System::name).await;
}

/// Each build has its own database, and they take turns.
pub async fn against_the_release() {
    let _shop = Shop::start().await;
    println!("| Store | In flight | Released, sagas/s | Present, sagas/s | Ratio |");
    for (store, in_flight) in STORES.into_iter().flat_map(|store| [(store, IN_FLIGHT), (store, 1)]) {
        let sites = [Build::Released, Build::Present].map(|build| Site::of_build(store, build, ""));
        let [released, present] = in_turns(7, async |case| {
            let _node = sites[case].start(0).await;
            measure(one_node(store), in_flight, 4).await.0
        })
        .await;
        println!("| {store:?} | {in_flight} | {released:.0} | {present:.0} | {:.2} |", present / released);
    }
}

pub async fn nodes() {
    let name = |system| if system == one_node(Store::Postgres) { "1 node" } else { "3 nodes" }.to_owned();
    compare(&[one_node(Store::Postgres)], &[System::Estorno { store: Store::Postgres, nodes: 3 }], name)
        .await;
}

/// Copies of one saga that a node has taken as far as it goes.
async fn site_with(store: Store, copies: usize, saga: &str) -> Site {
    let site = Site::new(store, "");
    let node = site.start(0).await;
    let url = format!("{}/v1/sagas/{saga}/model?wait=1s", Site::address(0));
    send("PUT", &url, r#"{"id": "model", "phase": "load", "refuse": false}"#).await;
    drop(node);
    let same = "name, definition, correlation_id, input, progress, state, started_at, wake_at, ended_at";
    site.run(&format!(
        "WITH RECURSIVE numbers (n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM numbers WHERE n < {copies})
         INSERT INTO estorno.sagas (id, nonce, shard, {same})
         SELECT (n * 997 % 1009) || '-' || n, nonce || n, n % 16, {same} FROM numbers, estorno.sagas"
    ))
    .await;
    assert_eq!(site.number("SELECT count(*) FROM estorno.sagas").await, copies as i64);
    site.settle().await;
    site
}

/// What stored sagas cost the live ones.
pub async fn history() {
    const CASES: [(&str, usize, &str); 3] = [
        ("100,000 ended", 100_000, "order"),
        ("1,000,000 ended", 1_000_000, "order"),
        ("1,000,000 asleep", 1_000_000, "trial"),
    ];
    let _shop = Shop::start().await;
    println!("| Store | Stored | Sagas/s | Ratio | Slowest start-up | Peak memory |");
    for store in STORES {
        let (mut sites, mut worst) = (Vec::new(), [(0, 0.0); 3]);
        for (_, copies, saga) in CASES {
            sites.push(site_with(store, copies, saga).await);
        }
        let paces: [_; 3] = in_turns(5, async |case| {
            let launched = Instant::now();
            let (node, start_up) = (sites[case].start(0).await, launched.elapsed().as_millis());
            let (pace, _) = measure(one_node(store), IN_FLIGHT, 5).await;
            worst[case] = (start_up.max(worst[case].0), node.peak_megabytes().max(worst[case].1));
            pace
        })
        .await;
        for (((name, ..), pace), (start_up, megabytes)) in CASES.into_iter().zip(paces).zip(worst) {
            println!(
                "| {store:?} | {name} | {pace:.0} | {:.2} | {start_up} ms | {megabytes:.0} MB |",
                pace / paces[0]
            );
        }
    }
}
