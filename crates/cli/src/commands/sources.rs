//! `estorno sources`, and capture's part of `status`.

use estorno_core::config::{Basics, Database};
use estorno_store::{CaptureStatus, SourceStatus, Store, size};
use serde::Serialize;
use serde_json::json;

use crate::{
    Options,
    failure::{Failure, Outcome},
    output::{age, fields, table},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the application's own outbox tables that the database knows
    List,
    /// Go on without the deleted rows that only a lost replication slot had
    AcceptGap { table: String },
    /// Drop the progress of a source that has left the configuration
    Forget { table: String },
}

#[derive(Serialize)]
pub(super) struct CaptureReport {
    /// As configured: `poll` or `wal`.
    mode: &'static str,
    /// Where events come from now: `wal` or `table`.
    reading: &'static str,
    max_retained_wal: u64,
    #[serde(flatten)]
    pub status: CaptureStatus,
    sources: Vec<SourceStatus>,
    /// Why a source's table cannot be used.
    #[serde(skip)]
    misfit: Option<String>,
}

pub async fn run(options: &Options, command: Command) -> Outcome {
    let (store, basics) = super::connect(options).await?;
    let report =
        CaptureReport::read(&store, &basics).await?.ok_or(Failure::usage("sources need Postgres"))?;
    let (name, done) = match &command {
        Command::List => {
            let none = || {
                "This database has no sources yet: `estorno migrate` or `estorno run` registers them."
                    .to_owned()
            };
            return options.report(&report.sources, || report.describe_sources().unwrap_or_else(none));
        }
        Command::AcceptGap { table } => (table, store.accept_gap(table).await.map(|()| "resumed")?),
        Command::Forget { table } => {
            (table, store.forget_source(table, &basics.capture).await.map(|()| "forgotten")?)
        }
    };
    options.report(&json!({"source": name, "result": done}), || format!("The source `{name}` is {done}."))
}

impl CaptureReport {
    pub async fn read(store: &Store, Basics { database, capture, .. }: &Basics) -> Outcome<Option<Self>> {
        let Database::Postgres { .. } = database else { return Ok(None) };
        let status = store.capture_status().await?;
        let is_streaming = status.error.is_none() && status.slot.as_ref().is_some_and(|slot| slot.active);
        Ok(Some(Self {
            mode: if capture.reads_wal { "wal" } else { "poll" },
            reading: if is_streaming { "wal" } else { "table" },
            max_retained_wal: capture.max_retained_wal,
            status,
            sources: store.sources(capture).await?,
            misfit: store.check_tables(capture).await.err().map(|error| error.to_string()),
        }))
    }

    pub fn problems(&self) -> Vec<String> {
        let what = if self.mode == "wal" { "The WAL is not being read" } else { "Capture is failing" };
        let mut problems = Vec::from_iter(self.status.error.as_ref().map(|error| format!("{what}: {error}")));
        let misfit = self.misfit.as_ref().filter(|_| self.status.error.is_none());
        problems.extend(misfit.map(|cause| format!("Capture cannot work: {cause}")));
        if self.status.has_lost_its_slot() && self.mode == "wal" {
            let risk = if self.status.keeps_slot {
                ", and rows that the application deletes are being lost"
            } else {
                ""
            };
            problems.push(format!("The replication slot is gone{risk}; `estorno run` makes another."));
        }
        problems.extend(self.status.slot.as_ref().and_then(|slot| {
            let trouble = match slot.wal_status.as_deref() {
                _ if self.mode == "poll" => "is left from `capture = \"wal\"`, and holds WAL until `estorno run` drops it".into(),
                Some("lost") => "has been invalidated by Postgres; `estorno run` makes another".into(),
                _ if slot.retained_wal <= self.max_retained_wal => return None,
                _ if self.status.keeps_slot => {
                    format!("holds {}, over `max_retained_wal`, and is kept for rows that the application deletes", size(slot.retained_wal))
                }
                _ => format!("holds {}, over `max_retained_wal`; `estorno run` drops it", size(slot.retained_wal)),
            };
            Some(format!("The replication slot `{}` {trouble}.", slot.name))
        }));
        for SourceStatus { table, configured, gap, .. } in &self.sources {
            problems.extend(gap.as_ref().map(|cause| {
                format!("The source {table} may have missed rows that are no longer in its table, because {cause}. If the application deletes its rows, it is stopped. To go on without them, run `estorno sources accept-gap '{table}'`.")
            }));
            problems.extend((!configured).then(|| {
                format!("The source {table} has left the configuration, and is not read: put it back, or run `estorno sources forget '{table}'`.")
            }));
        }
        problems
    }

    pub fn describe(&self) -> impl Iterator<Item = String> {
        let CaptureStatus { slot, loss, lost_at, .. } = &self.status;
        let safe =
            |bytes: Option<i64>| bytes.map_or("unlimited".into(), |bytes| size(bytes.max(0).unsigned_abs()));
        let wal = fields([
            ("Reading", Some(format!("the {}", self.reading.replace("wal", "WAL")))),
            ("Slot", Some(slot.as_ref().map_or("none".into(), |slot| slot.name.clone()))),
            (
                "Retained WAL",
                slot.as_ref()
                    .map(|slot| format!("{} of {}", size(slot.retained_wal), size(self.max_retained_wal))),
            ),
            ("wal_status", slot.as_ref().and_then(|slot| slot.wal_status.clone())),
            ("safe_wal_size", slot.as_ref().map(|slot| safe(slot.safe_wal_size))),
            ("Last loss", loss.as_ref().map(|cause| format!("{} ago: {cause}", age(*lost_at)))),
        ]);
        (self.mode == "wal" || slot.is_some()).then_some(wal).into_iter().chain(self.describe_sources())
    }

    fn describe_sources(&self) -> Option<String> {
        let rows = self.sources.iter().map(|source| {
            let state = match source {
                SourceStatus { configured: false, .. } => "unconfigured",
                SourceStatus { gap: Some(_), .. } => "gap",
                _ => "ok",
            };
            [source.table.clone(), state.to_owned(), source.unsent.to_string()]
        });
        (!self.sources.is_empty()).then(|| table(["SOURCE", "STATE", "UNSENT"], rows))
    }
}
