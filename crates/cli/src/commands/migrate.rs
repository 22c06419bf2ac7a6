//! `estorno migrate`.

use estorno_engine::{capture, files};
use estorno_store::{Kind, Migrated};
use serde_json::json;

use crate::{
    failure::{Failure, Outcome},
    options::Options,
    output::print,
};

#[derive(clap::Args)]
pub struct Args {
    /// Print the SQL for your own migration tool, and connect to nothing
    #[arg(long)]
    print: bool,
    /// Print only the SQL that upgrades tables of this format
    #[arg(long, value_name = "N", requires = "print")]
    from: Option<usize>,
}

pub async fn run(options: &Options, args: Args) -> Outcome {
    let environment = files::environment();
    let basics = files::load_basics(&options.config, &environment)?;
    let store = super::open(&basics.database, &environment)?;
    let format = store.format();
    if args.print {
        return match args.from.unwrap_or(0) {
            from if from < format => print(&store.upgrade_sql(from)),
            from if from == format => {
                print(&format!("-- Format {format} is the newest: there is nothing to upgrade."))
            }
            from => Err(Failure::usage(format!(
                "there is no format {from}: the newest that this binary knows is {format}"
            ))),
        };
    }
    let Migrated { from, changed } = store.migrate().await?;
    let warning = match capture::set_up(&store, &basics.capture, &environment).await {
        Err(error) if error.is(Kind::Refused) => return Err(Failure::usage(error)),
        set_up => set_up?.map(|warning| warning.to_string()),
    };
    options.report_advice(&json!({"changed": changed, "warnings": Vec::from_iter(&warning)}), || {
        let summary = match from {
            _ if !changed => "The tables are up to date.".to_owned(),
            1.. if from < format => format!("Upgraded the tables from format {from} to {format}."),
            1.. => "This database is a copy, such as a restored dump. The routes have found their places in it, and some events may be sent again.".to_owned(),
            0 => "Installed the tables.".to_owned(),
        };
        warning.as_ref().map_or(summary.clone(), |warning| format!("{summary}\nWarning: {warning}"))
    })
}
