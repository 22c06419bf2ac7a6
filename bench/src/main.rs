//! The benchmarks of `docs/performance.md`. Each part prints a table, and panics if work was left undone.
//!
//! Run them with `bench/run [PART]...`, which also gives them a network of their own, so ports are fixed.

mod figures;
mod guards;
mod http;
mod idle;
mod process;
mod relay;
mod sagas;
mod site;
mod stalls;
mod upgrade;
mod writer;

use futures_util::future::LocalBoxFuture;

type Part = (&'static str, fn() -> LocalBoxFuture<'static, ()>);

const PARTS: [Part; 21] = [
    ("sagas", || Box::pin(sagas::against_peers())),
    ("sagas-alone", || Box::pin(sagas::alone())),
    ("sagas-released", || Box::pin(sagas::against_the_release())),
    ("saga-history", || Box::pin(sagas::history())),
    ("saga-nodes", || Box::pin(sagas::nodes())),
    ("drain", || Box::pin(relay::drain())),
    ("drain-released", || Box::pin(relay::against_the_release())),
    ("latency", || Box::pin(relay::latency())),
    ("writer", || Box::pin(writer::commits())),
    ("destinations", || Box::pin(relay::destinations())),
    ("shapes", || Box::pin(relay::shapes())),
    ("open-transaction", || Box::pin(relay::open_transaction())),
    ("idle", || Box::pin(idle::cost())),
    ("stalls", || Box::pin(stalls::all())),
    ("guards", || Box::pin(guards::cost())),
    ("upgrade", || Box::pin(upgrade::pause())),
    ("steady", || Box::pin(relay::steady())),
    ("capture", || Box::pin(process::script("capture"))),
    ("outage", || Box::pin(process::script("outage"))),
    ("audit", || Box::pin(process::script("audit"))),
    ("console", || Box::pin(process::script("console"))),
];

#[tokio::main(flavor = "current_thread")]
async fn main() {
    sqlx::any::install_default_drivers();
    let (asked, names) = (Vec::from_iter(std::env::args().skip(1)), PARTS.map(|(name, _)| name));
    if let Some(unknown) = asked.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("no part is named `{unknown}`; there are: {}", names.join(", "));
        std::process::exit(2);
    }
    for (name, part) in PARTS {
        if asked.is_empty() || asked.iter().any(|asked| asked == name) {
            println!("\n{name}");
            part().await;
        }
    }
}
