//! The `estorno` binary.

mod api;
mod commands;
mod console;
mod demo;
mod failure;
mod operator;
mod options;
mod output;
mod telemetry;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::{commands::*, failure::Outcome, options::Options};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A transactional outbox, idempotent consumers and sagas, beside your own database.
#[derive(Parser)]
#[command(
    name = "estorno",
    version,
    after_help = "New here? Try `estorno demo --serve`, and then `estorno init`. `estorno COMMAND --help` has examples.\n\n\
                  Exit status: 0 fine, 1 failed or found a problem, 2 wrong usage or configuration."
)]
struct Cli {
    #[command(flatten)]
    options: Options,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a small shop under faults, with no set-up
    Demo(demo::Args),
    /// Write a configuration and an example saga, and install the tables
    Init(init::Args),
    /// Install or upgrade the tables, and set up the replication slot and the sources
    Migrate(migrate::Args),
    /// Validate the configuration and the files of sagas and flows, and try each source on its table
    Check,
    /// Run saga tests, and explore what else can go wrong, with no database or network
    Test(test::Args),
    /// Print the JSON Schema of the configuration, a saga, its tests or a flow, for an editor
    Schema(schema::Args),
    /// Run the relay, the orchestrator, the proxies, the API and the console
    Run,
    /// Show where routes, sagas and flows stand
    Status,
    /// Check the database, the brokers and the configuration, and say how to fix what is wrong
    Doctor,
    /// Manage routes' stored progress
    #[command(subcommand)]
    Routes(routes::Command),
    /// Manage the application's own outbox tables
    #[command(subcommand)]
    Sources(sources::Command),
    /// Inspect and repair deliveries
    #[command(subcommand)]
    Events(events::Command),
    /// List and cancel delayed events, or send them early
    #[command(subcommand)]
    Scheduled(scheduled::Command),
    /// Start, inspect and repair sagas
    #[command(subcommand)]
    Sagas(sagas::Command),
    /// Inspect and repair flows
    #[command(subcommand)]
    Flows(flows::Command),
    /// Show one timeline of an event, an order or a saga, across services
    Trace(trace::Args),
    /// Check that every event was delivered and handled, and that no saga or flow is overdue
    Audit(audit::Args),
    /// Test your own services against repeats, races and compensations, with real calls
    Rehearse(rehearse::Args),
    /// Inspect and repair idempotency keys
    #[command(subcommand)]
    Idempotency(idempotency::Command),
    /// Remove one person's data wherever Estorno stored it
    Erase(erase::Args),
    /// Apply retention once, for a database with no running node
    Purge,
    /// Print the script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
}

fn command() -> clap::Command {
    examples::add_to_subcommands(Cli::command(), "")
}

async fn dispatch(options: &Options, command: Command) -> Outcome {
    match command {
        Command::Demo(args) => demo::run(options, args).await,
        Command::Init(args) => init::run(options, args).await,
        Command::Migrate(args) => migrate::run(options, args).await,
        Command::Check => check::run(options).await,
        Command::Test(args) => test::run(options, args),
        Command::Schema(args) => schema::run(args),
        Command::Run => run::run(options).await,
        Command::Status => status::run(options).await,
        Command::Doctor => doctor::run(options).await,
        Command::Routes(command) => routes::run(options, command).await,
        Command::Sources(command) => sources::run(options, command).await,
        Command::Events(command) => events::run(options, command).await,
        Command::Scheduled(command) => scheduled::run(options, command).await,
        Command::Sagas(command) => sagas::run(options, command).await,
        Command::Idempotency(command) => idempotency::run(options, command).await,
        Command::Flows(command) => flows::run(options, command).await,
        Command::Trace(args) => trace::run(options, args).await,
        Command::Audit(args) => audit::run(options, args).await,
        Command::Rehearse(args) => rehearse::run(options, args).await,
        Command::Erase(args) => erase::run(options, args).await,
        Command::Purge => purge::run(options).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "estorno", &mut script);
            output::print(&String::from_utf8_lossy(&script))
        }
    }
}

fn runtime() -> tokio::runtime::Runtime {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    if std::env::var_os("TOKIO_WORKER_THREADS").is_none() {
        // One core is left for the threads of Kafka's client and of SQLite, and for a database on the same host.
        builder
            .worker_threads(std::thread::available_parallelism().map_or(1, |cores| (cores.get() - 1).max(1)));
    }
    builder.enable_all().build().expect("the system should allow a few threads")
}

fn main() -> ExitCode {
    // In milliseconds. With the default of 1,000, a busy route keeps a fifth more memory.
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 25);
    let Cli { options, command } =
        Cli::from_arg_matches(&command().get_matches()).unwrap_or_else(|error| error.exit());
    let runtime = runtime();
    let outcome = runtime.block_on(dispatch(&options, command));
    // A write to a full pipe must not keep the process alive.
    runtime.shutdown_timeout(std::time::Duration::from_secs(1));
    outcome
        .map_or_else(|failure| failure.report(|message| options.with_config(message)), |()| ExitCode::SUCCESS)
}
