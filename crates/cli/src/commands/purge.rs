//! `estorno purge`.

use serde_json::json;

use crate::{failure::Outcome, options::Options, output::count};

pub async fn run(options: &Options) -> Outcome {
    let (store, basics) = super::connect(options).await?;
    let deleted = store.purge(basics.retention).await?;
    options.report(&json!({"deleted": deleted}), || format!("{} deleted.", count(deleted, "row")))
}
