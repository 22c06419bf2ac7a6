//! `estorno schema`.

use crate::{failure::Outcome, output::print};

#[derive(clap::Args)]
pub struct Args {
    /// Which kind of file
    #[arg(value_name = "config|saga")]
    file: File,
}

#[derive(Clone, clap::ValueEnum)]
enum File {
    /// estorno.toml
    Config,
    /// A file in the folder of sagas
    Saga,
}

pub fn run(args: Args) -> Outcome {
    print(match args.file {
        File::Config => include_str!("schema/config.json"),
        File::Saga => include_str!("schema/saga.json"),
    })
}
