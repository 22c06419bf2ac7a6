//! `estorno migrate`.

use estorno_engine::{capture, files};
use estorno_store::Error;
use serde_json::json;

use crate::{
    Options,
    failure::{Failure, Outcome},
    output::print,
};

#[derive(clap::Args)]
pub struct Args {
    /// Print the SQL for your own migration tool, and connect to nothing
    #[arg(long)]
    print: bool,
}

pub async fn run(options: &Options, args: Args) -> Outcome {
    let environment = files::environment();
    let basics = files::load_basics(&options.config, &environment)?;
    let store = super::open(&basics.database, &environment)?;
    if args.print {
        return print(&store.schema());
    }
    let changed = store.migrate().await?;
    let warning = match capture::set_up(&store, &basics.capture, &environment).await {
        Err(Error::Refused(message)) => return Err(Failure::usage(message)),
        set_up => set_up?,
    };
    options.report(&json!({"changed": changed, "warnings": Vec::from_iter(warning)}), || {
        let summary = if changed { "Installed the tables." } else { "The tables are up to date." };
        warning.map_or(summary.to_owned(), |warning| format!("{summary}\nWarning: {warning}"))
    })
}
