//! `estorno migrate`.

use estorno_engine::files;
use serde_json::json;

use crate::{Options, failure::Outcome, output::print};

#[derive(clap::Args)]
pub struct Args {
    /// Print the SQL for your own migration tool, and connect to nothing
    #[arg(long)]
    print: bool,
}

pub async fn run(options: &Options, args: Args) -> Outcome {
    let environment = files::environment();
    let store = super::open(&files::load_basics(&options.config, &environment)?.database, &environment)?;
    if args.print {
        return print(&store.schema());
    }
    let changed = store.migrate().await?;
    let summary = if changed { "Installed the tables." } else { "The tables are up to date." };
    options.report(&json!({"changed": changed}), || summary.to_owned())
}
