//! What a node costs while there is nothing to do.

use std::time::Duration;

use tokio::time::sleep;

use crate::{
    relay::Sink,
    site::{Site, Store},
};

const SECONDS: u64 = 60;
/// Postgres may hold its counts back for ten seconds.
const SETTLING: Duration = Duration::from_secs(15);

/// To the table of nodes, whose rows hold the leases, and to all others.
async fn writes(site: &Site) -> [i64; 2] {
    let count =
        "SELECT sum(n_tup_ins + n_tup_upd + n_tup_del)::bigint FROM pg_stat_user_tables WHERE relname";
    [site.number(&format!("{count} = 'nodes'")).await, site.number(&format!("{count} <> 'nodes'")).await]
}

pub async fn cost() {
    let sink = Sink::start_http().await;
    println!("| Store | Share of a core | Memory | Lease renewals | Other writes |");
    for (store, capture) in [(Store::Postgres, "poll"), (Store::Postgres, "wal"), (Store::SQLite, "poll")] {
        let config = format!("outbox.capture = '{capture}'\n[[route]]\nname = 'all'\nto = '{}'", sink.url());
        let site = Site::new(store, &config);
        let node = site.start(0).await;
        sleep(SETTLING).await;
        let counts = async || if store == Store::Postgres { Some(writes(&site).await) } else { None };
        let (written, used) = (counts().await, node.processor_seconds());
        sleep(Duration::from_secs(SECONDS)).await;
        let share = (node.processor_seconds() - used) / SECONDS as f64 * 100.0;
        let written = Option::zip(written, counts().await).map_or(" | ".to_owned(), |(before, after)| {
            format!("{} | {}", after[0] - before[0], after[1] - before[1])
        });
        println!("| {store:?}, {capture} | {share:.2}% | {:.0} MB | {written} |", node.present_megabytes());
    }
}
