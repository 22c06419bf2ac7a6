//! `estorno sources`, and capture's part of `status`.

use estorno_core::text::size;
use estorno_store::{CaptureStatus, SourceStatus};

use crate::{
    failure::Outcome,
    operator::capture::{CaptureReport, SourceChange, state_of},
    options::Options,
    output::{age, fields, table},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the application's own outbox tables that the database knows
    List,
    /// Print a [[source]] for a table, and what its newest rows would become. It changes nothing
    Suggest { table: String },
    /// Go on without the deleted rows that only a lost replication slot had
    AcceptGap { table: String },
    /// Drop the progress of a source that has left the configuration
    Forget {
        table: String,
        /// Also give up the deleted rows that only the replication slot has
        #[arg(long)]
        yes: bool,
    },
}

pub async fn run(options: &Options, command: Command) -> Outcome {
    let (table, change, is_confirmed) = match command {
        Command::Suggest { table } => return super::suggest::run(options, &table).await,
        Command::List => {
            let sources = super::operator(options).await?.sources().await?;
            let none = || {
                options.with_config(
                    "This database has no sources yet: `estorno migrate` or `estorno run` registers them.",
                )
            };
            return options.report(&sources, || describe(&sources).unwrap_or_else(none));
        }
        Command::AcceptGap { table } => (table, SourceChange::AcceptGap, false),
        Command::Forget { table, yes } => (table, SourceChange::Forget, yes),
    };
    let changed = super::operator(options).await?.change_source(table, change, is_confirmed).await?;
    options.report(&changed, || format!("The source `{}` is {}.", changed.source, changed.result))
}

pub(super) fn describe_capture(capture: &CaptureReport) -> impl Iterator<Item = String> {
    let CaptureStatus { slot, loss, lost_at, .. } = &capture.status;
    let safe =
        |bytes: Option<i64>| bytes.map_or("unlimited".into(), |bytes| size(bytes.max(0).unsigned_abs()));
    let wal = fields([
        ("Reading", Some(format!("the {}", capture.reading.replace("wal", "WAL")))),
        ("Slot", Some(slot.as_ref().map_or("none".into(), |slot| slot.name.clone()))),
        (
            "Retained WAL",
            slot.as_ref()
                .map(|slot| format!("{} of {}", size(slot.retained_wal), size(capture.max_retained_wal))),
        ),
        ("wal_status", slot.as_ref().and_then(|slot| slot.wal_status.clone())),
        ("safe_wal_size", slot.as_ref().map(|slot| safe(slot.safe_wal_size))),
        ("Last loss", loss.as_ref().map(|cause| format!("{} ago: {cause}", age(*lost_at)))),
    ]);
    capture.has_to_do_with_wal().then_some(wal).into_iter().chain(describe(&capture.sources))
}

fn describe(sources: &[SourceStatus]) -> Option<String> {
    let rows = sources
        .iter()
        .map(|source| [source.table.clone(), state_of(source).to_owned(), source.unsent.to_string()]);
    (!sources.is_empty()).then(|| table(["SOURCE", "STATE", "UNSENT"], rows))
}
