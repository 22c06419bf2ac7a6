//! `estorno schema`.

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
    print(match args.file {
        File::Config => include_str!("schema/config.json"),
        File::Saga => include_str!("schema/saga.json"),
        File::Flow => include_str!("schema/flow.json"),
    })
}
