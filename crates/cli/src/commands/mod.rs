//! One module for each command. Operators' commands work on the database, so they need no running node.

pub mod check;
pub mod events;
pub mod idempotency;
pub mod init;
pub mod migrate;
pub mod purge;
pub mod routes;
pub mod run;
pub mod sagas;
pub mod schema;
pub mod sources;
pub mod status;

use estorno_core::{
    config::{Basics, Database},
    environment::Environment,
    limits,
};
use estorno_engine::files;
use estorno_store::Store;

use crate::{
    Options,
    failure::{Failure, Outcome},
};

fn limit_parser() -> clap::builder::RangedU64ValueParser<usize> {
    clap::builder::RangedU64ValueParser::new().range(1..=limits::LISTED as u64)
}

/// It connects to nothing, so a failure is the URL's fault.
fn open(database: &Database, environment: &Environment) -> Outcome<Store> {
    Store::open(database, environment).map_err(|error| Failure::usage(error.to_string()))
}

/// The configured database, with its tables checked.
async fn connect(options: &Options) -> Outcome<(Store, Basics)> {
    let environment = files::environment();
    let basics = files::load_basics(&options.config, &environment)?;
    let store = open(&basics.database, &environment)?;
    store.check_schema().await?;
    Ok((store, basics))
}

/// Tells the reader of a list that it is not the whole.
fn note_limit(shown: usize, limit: usize) {
    if shown >= limit {
        eprintln!("Only the first {limit} are shown; --limit shows more.");
    }
}
