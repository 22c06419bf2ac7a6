//! What Postgres offers of `crate::capture`.

use std::{convert::Infallible, fmt::Arguments, sync::Arc};

use async_trait::async_trait;
use estorno_core::{config::Capture, environment::Environment, error::Result, tables::Sample};
use jiff::Timestamp;

use super::{
    capturer::PostgresCapturer,
    catalog::Table,
    cleanup::Cleanup,
    follow::follow,
    sample,
    status::{self, configured, is_configured},
};
use crate::{
    capture::{
        CaptureStatus, CaptureStore, Capturer, SourceCleanup, SourceStatus, add_outcome, no_gap,
        still_configured,
    },
    crash_point::CrashPoint,
    postgres::database::Postgres,
    sql::{Connection, sql},
};

#[async_trait]
impl CaptureStore for Postgres {
    fn capturer<'a>(&self, config: &'a Capture, environment: &Environment) -> Result<Box<dyn Capturer + 'a>> {
        Ok(Box::new(PostgresCapturer::new(self, config, environment)?))
    }

    async fn capture_status(&self) -> Result<CaptureStatus> {
        status::read(self).await
    }

    async fn sources(&self, config: &Capture) -> Result<Vec<SourceStatus>> {
        let is_configured = is_configured();
        let list = sql!(
            "SELECT name AS table, {is_configured} AS configured, gap,
                 (SELECT count(*) FROM estorno.imports WHERE source = s.id AND event_id IS NOT NULL) AS unsent
             FROM estorno.sources s ORDER BY name",
            configured(config)
        );
        self.read(list).await?.all()
    }

    async fn check_wal_settings(&self, has_slot: bool) -> Result<()> {
        self.version_if_it_can_stream(has_slot).await.map(drop)
    }

    async fn check_tables(&self, config: &Capture) -> Result<()> {
        for mapping in &config.sources {
            Table::find(self, mapping, config.reads_wal).await?;
        }
        Ok(())
    }

    async fn sample(&self, table: &str, rows: usize) -> Result<Sample> {
        sample::read(self, table, rows).await
    }

    async fn accept_gap(&self, table: &str) -> Result<()> {
        let accept = sql!(
            "UPDATE estorno.sources SET gap = NULL, version = version + 1 WHERE id = $1 AND gap IS NOT NULL",
            self.source_id(table).await?
        );
        self.write(accept).await?.changed_one().map_err(|_| no_gap(table))
    }

    async fn forget_source(&self, table: &str, config: &Capture) -> Result<()> {
        let is_configured = is_configured();
        let forget = sql!(
            "WITH gone AS (DELETE FROM estorno.sources s WHERE id = $2 AND NOT {is_configured} RETURNING id),
             links AS (DELETE FROM estorno.imports WHERE source IN (SELECT id FROM gone)),
             batches AS (DELETE FROM estorno.batches WHERE source IN (SELECT id FROM gone))
             SELECT 1 FROM gone",
            configured(config),
            self.source_id(table).await?
        );
        self.write(forget).await?.first().map(drop).ok_or_else(|| still_configured(table))
    }
}

#[async_trait]
impl Capturer for PostgresCapturer<'_> {
    async fn prepare(&mut self) -> Result<()> {
        let guarded = if self.config.reads_wal { self.guard_slot().await } else { self.leave_wal().await };
        self.load().await.and(guarded)?;
        if self.config.reads_wal { self.prepare_wal().await } else { Ok(()) }
    }

    async fn try_wal(&mut self) -> Result<()> {
        self.stream().await.map(drop)
    }

    async fn follow_wal(&mut self, warn: &(dyn for<'m> Fn(Arguments<'m>) + Sync)) -> Result<Infallible> {
        let mut is_resumed = false;
        loop {
            follow(self.stream().await?, is_resumed, warn).await?;
            self.prepare().await?;
            is_resumed = true;
        }
    }

    async fn leave_wal(&self) -> Result<()> {
        self.remove_slot_and_publication().await
    }

    async fn scan(&mut self) -> Result<bool> {
        let mut outcome = Ok(false);
        for source in self.sources.iter_mut().filter(|source| !source.table.mapping.deleted_by_application) {
            let scanned = source.scan(&self.store, None).await;
            if scanned == Ok(true) {
                CrashPoint::SourceRowsCopied.reach();
            }
            outcome = add_outcome(outcome, scanned);
        }
        outcome
    }

    fn scans_all(&self) -> bool {
        let scanned = self.sources.iter().filter(|source| !source.table.mapping.deleted_by_application);
        scanned.count() == self.config.sources.len()
    }

    fn cleanup(&self) -> Arc<dyn SourceCleanup> {
        Arc::new(Cleanup { store: self.store.clone(), sources: self.sources.clone() })
    }

    async fn time_to_report(&self) -> Result<Option<Timestamp>> {
        self.time_if_signals_need_it().await
    }

    async fn note_caught_up(&self, time: Timestamp) -> Result<()> {
        status::set_caught_up(&self.store, time).await
    }

    async fn note_error(&self, error: Option<&str>) -> Result<()> {
        status::set_error(&self.store, error).await
    }

    async fn count_unread(&self, table: &str) -> Result<u64> {
        self.count_rows_in_slot(table).await
    }
}
