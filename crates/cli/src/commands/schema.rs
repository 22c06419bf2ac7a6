//! `estorno schema`.

use estorno_core::{config::Config, flow::Flow, saga::Definition};

use crate::{failure::Outcome, output::print};

#[derive(clap::Args)]
pub struct Args {
    /// Which kind of file
    #[arg(value_name = "config|saga|flow")]
    file: File,
}

#[derive(Clone, clap::ValueEnum)]
enum File {
    /// estorno.toml
    Config,
    /// A file in the folder of sagas
    Saga,
    /// A file in the folder of flows
    Flow,
}

pub fn run(args: Args) -> Outcome {
    let schema = match args.file {
        File::Config => Config::json_schema(),
        File::Saga => Definition::json_schema(),
        File::Flow => Flow::json_schema(),
    };
    print(&format!("{schema:#}"))
}
