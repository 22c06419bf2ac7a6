//! Reading an application's own outbox tables, and the database's log. Only some databases offer this.

use std::{convert::Infallible, fmt::Arguments, sync::Arc, time::Duration};

use async_trait::async_trait;
use estorno_core::{
    config::Capture,
    environment::Environment,
    error::{Error, Kind, Result},
    tables::Sample,
};
use jiff::Timestamp;
use serde::Serialize;

/// A sample has no more of a value than this.
pub(crate) const SAMPLED_BYTES: usize = 1 << 20;

#[derive(Debug, Default, Serialize, utoipa::ToSchema)]
pub struct CaptureStatus {
    pub slot: Option<SlotStatus>,
    /// In bytes. `None` is no limit.
    pub max_slot_wal_keep_size: Option<u64>,
    pub error: Option<String>,
    /// Why the last slot was lost or given up, and when.
    pub loss: Option<String>,
    pub lost_at: Option<Timestamp>,
    /// Names what the slot was made to read. `None` while there should be no slot.
    #[serde(skip)]
    pub(crate) publication: Option<i64>,
    /// Some rows are only in the WAL, so the slot is never given up.
    pub keeps_slot: bool,
}

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct SlotStatus {
    pub name: String,
    pub active: bool,
    /// In bytes, as is `safe_wal_size`.
    pub retained_wal: u64,
    pub wal_status: Option<String>,
    pub safe_wal_size: Option<i64>,
    #[serde(skip)]
    pub(crate) confirmed: u64,
}

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct SourceStatus {
    pub table: String,
    pub configured: bool,
    /// Why rows may be missing. One whose rows the application deletes is stopped until an operator accepts that.
    pub gap: Option<String>,
    /// Rows that have been copied, and wait to be marked or deleted.
    pub unsent: u64,
}

impl CaptureStatus {
    pub fn has_lost_its_slot(&self) -> bool {
        self.publication.is_some() && self.slot.is_none()
    }

    pub fn has_had_a_slot(&self) -> bool {
        self.publication.is_some() || self.loss.is_some()
    }

    /// Set if a slot could fill the disk while Estorno is stopped.
    pub fn warning(&self) -> Option<Error> {
        (self.slot.is_some() && self.max_slot_wal_keep_size.is_none()).then(|| {
            Kind::Setup
                .error("`max_slot_wal_keep_size` is unlimited, so while Estorno is stopped its slot can fill the disk")
                .with_fix("run `ALTER SYSTEM SET max_slot_wal_keep_size = '8GB';` and `SELECT pg_reload_conf();`")
        })
    }
}

/// The mapping does not fit its table.
pub(crate) fn misfit(table: &str, cause: impl std::fmt::Display) -> Error {
    Kind::Refused.error(format!("the source `{table}`: {cause}"))
}

/// Names the source in an error that its table may have caused.
pub(crate) fn blame(table: &str, error: Error) -> Error {
    if error.is(Kind::Rejected) { error.context(format_args!("for the source {table}")) } else { error }
}

/// Whether a source or an earlier one had work, or the first error. So one that fails stops no other.
pub(crate) fn add_outcome(earlier: Result<bool>, own: Result<bool>) -> Result<bool> {
    Ok(earlier? | own?)
}

pub(crate) fn no_source(table: &str) -> Error {
    Kind::NotFound.error(format!("no source reads the table `{table}`: see `estorno sources list`"))
}

pub(crate) fn no_gap(table: &str) -> Error {
    Kind::Refused.error(format!("the source `{table}` has no gap"))
}

pub(crate) fn read_twice(table: &str) -> Error {
    Kind::Refused.error(format!("two sources read the table {table}"))
}

pub(crate) fn maybe_renamed(new: &str, left: &str) -> Error {
    Kind::Refused.error(format!(
        "the source {new} is new and {left} has left the configuration. If that is one table under a new name, mind that its \
         `start` applies again. To go on, run `estorno sources forget '{left}'`"
    ))
}

pub(crate) fn still_configured(table: &str) -> Error {
    let why = "remove it first, or the next `estorno run` would begin again at its `start`";
    Kind::Refused.error(format!("the source `{table}` is still in the configuration: {why}"))
}

#[async_trait]
pub trait CaptureStore: Send + Sync {
    /// Makes no connection yet.
    fn capturer<'a>(&self, config: &'a Capture, environment: &Environment) -> Result<Box<dyn Capturer + 'a>>;

    async fn capture_status(&self) -> Result<CaptureStatus>;

    async fn sources(&self, config: &Capture) -> Result<Vec<SourceStatus>>;

    /// Fails unless each source's table fits its mapping. It changes nothing.
    async fn check_tables(&self, config: &Capture) -> Result<()>;

    /// A table's columns, and its newest rows. It changes nothing, and needs none of Estorno's tables.
    async fn sample(&self, table: &str, rows: usize) -> Result<Sample>;

    /// Fails unless this server and role can stream the WAL.
    async fn check_wal_settings(&self, has_slot: bool) -> Result<()>;

    /// Lets a source go on, without the rows that were only in a slot that was lost.
    async fn accept_gap(&self, table: &str) -> Result<()>;

    /// Drops the progress of a source that has left the configuration. The events that were copied from it stay.
    async fn forget_source(&self, table: &str, config: &Capture) -> Result<()>;
}

/// One node runs it at a time. A source's rows enter the outbox in the same commit as the record of how far the source
/// has come, and that commit checks the source's version. So neither a crash nor a frozen node copies a row twice.
#[async_trait]
pub trait Capturer: Send + Sync {
    /// Brings the sources and the slot in line with the configuration. Whatever fails, the sound sources are loaded,
    /// and a slot that holds too much is dropped.
    async fn prepare(&mut self) -> Result<()>;

    /// Opens the WAL's stream and closes it again, to show that it can be read.
    async fn try_wal(&mut self) -> Result<()>;

    /// Reads the WAL until something goes wrong. It waits for the database, and never for a route.
    async fn follow_wal(&mut self, warn: &(dyn for<'m> Fn(Arguments<'m>) + Sync)) -> Result<Infallible>;

    /// Leaves no slot behind.
    async fn leave_wal(&self) -> Result<()>;

    /// Copies what is new in each table that keeps its rows, and says whether there was any.
    async fn scan(&mut self) -> Result<bool>;

    /// Whether [`Self::scan`] finds every source's rows.
    fn scans_all(&self) -> bool;

    /// For the sources that are loaded now.
    fn cleanup(&self) -> Arc<dyn SourceCleanup>;

    /// The present time, if a saga may need to know that the sources have been read up to it.
    async fn time_to_report(&self) -> Result<Option<Timestamp>>;

    /// Records that all rows which committed before `time` are in the outbox.
    async fn note_caught_up(&self, time: Timestamp) -> Result<()>;

    /// Records what is wrong, for `status`.
    async fn note_error(&self, error: Option<&str>) -> Result<()>;

    /// For a source that has left the configuration: how many of its deleted rows are in the slot and nowhere else.
    async fn count_unread(&self, table: &str) -> Result<u64>;
}

/// Estorno's only writes to an application's table. Each checks its own conditions, so it needs no lease.
#[async_trait]
pub trait SourceCleanup: Send + Sync {
    /// Marks or deletes a batch of the rows that every route is done with, and says whether there were any. A row is
    /// changed only if it is still the very row whose event was stored.
    async fn mark_sent(&self) -> Result<bool>;

    /// The shortest `retention`, if any source has one.
    fn retention(&self) -> Option<Duration>;

    /// Deletes a batch of the old rows that are no longer owed, and says whether there were any.
    async fn prune(&self) -> Result<bool>;
}
