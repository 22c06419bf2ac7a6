//! The flags that every command takes.

use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    /// The configuration file
    #[arg(short, long, global = true, value_name = "FILE", default_value = "estorno.toml")]
    pub config: PathBuf,
    /// Report in JSON; `run` logs in it
    #[arg(long, global = true)]
    pub json: bool,
}
