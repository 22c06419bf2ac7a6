//! What MySQL offers of `crate::capture`.

use std::{convert::Infallible, fmt::Arguments, sync::Arc};

use async_trait::async_trait;
use estorno_core::{
    config::Capture,
    environment::Environment,
    error::{Error, Kind, Result},
    tables::Sample,
};
use jiff::Timestamp;

use super::{
    cleanup::Cleanup,
    source::Source,
    table::{Table, bare_name},
};
use crate::{
    capture::{
        CaptureStatus, CaptureStore, Capturer, SourceCleanup, SourceStatus, maybe_renamed, no_gap, no_source,
        read_twice, still_configured,
    },
    crash_point::CrashPoint,
    mysql::database::MySql,
    relay::SignalRouteStore,
    sql::{Connection, sql},
};

/// The configuration refuses all that would lead here.
fn no_wal() -> Error {
    Kind::Refused.error("only Postgres's WAL can be read")
}

impl MySql {
    /// The source that an operator means by `table`, even if that table is gone.
    async fn source_named(&self, table: &str) -> Result<String> {
        let find = sql!("SELECT name FROM estorno.sources WHERE name = $1", bare_name(table));
        let unknown = || no_source(table);
        self.read(find).await?.values()?.pop().ok_or_else(unknown)
    }
}

fn is_configured(config: &Capture, name: &str) -> bool {
    config.sources.iter().any(|mapping| bare_name(&mapping.table) == name)
}

#[async_trait]
impl CaptureStore for MySql {
    fn capturer<'a>(&self, config: &'a Capture, _: &Environment) -> Result<Box<dyn Capturer + 'a>> {
        Ok(Box::new(Poller { database: self.clone(), config, sources: Vec::new() }))
    }

    async fn capture_status(&self) -> Result<CaptureStatus> {
        let error = self.read(sql!("SELECT error FROM estorno.capture")).await?.value()?;
        Ok(CaptureStatus { error, ..CaptureStatus::default() })
    }

    async fn sources(&self, config: &Capture) -> Result<Vec<SourceStatus>> {
        let list = sql!(
            "SELECT name, (SELECT count(*) FROM estorno.imports WHERE source = s.id AND event_id IS NOT NULL) AS unsent
             FROM estorno.sources s ORDER BY name"
        );
        self.read(list).await?.decode(|row| {
            let table: String = row.get("name")?;
            Ok(SourceStatus {
                configured: is_configured(config, &table),
                table,
                gap: None,
                unsent: row.get("unsent")?,
            })
        })
    }

    async fn check_tables(&self, config: &Capture) -> Result<()> {
        for mapping in &config.sources {
            Table::find(self, mapping).await?.check_constraints(self).await?;
        }
        Ok(())
    }

    async fn sample(&self, table: &str, rows: usize) -> Result<Sample> {
        super::mapping::sample(self, table, rows).await
    }

    async fn check_wal_settings(&self, _: bool) -> Result<()> {
        Err(no_wal())
    }

    async fn accept_gap(&self, table: &str) -> Result<()> {
        Err(no_gap(&self.source_named(table).await?))
    }

    async fn forget_source(&self, table: &str, config: &Capture) -> Result<()> {
        let name = self.source_named(table).await?;
        if is_configured(config, &name) {
            return Err(still_configured(table));
        }
        self.write(sql!("DELETE FROM estorno.sources WHERE name = $1", name)).await.map(drop)
    }
}

struct Poller<'a> {
    database: MySql,
    config: &'a Capture,
    sources: Vec<Source>,
}

#[async_trait]
impl Capturer for Poller<'_> {
    async fn prepare(&mut self) -> Result<()> {
        self.sources.clear();
        let stored = self.database.sources(self.config).await?;
        let left = stored.iter().find(|source| !source.configured);
        let mut outcome = Ok(());
        for mapping in &self.config.sources {
            let loaded = async {
                let table = Table::find(&self.database, mapping).await?;
                if self.sources.iter().any(|source| source.table.name == table.name) {
                    return Err(read_twice(&table.name));
                }
                match left.filter(|_| stored.iter().all(|source| source.table != table.name)) {
                    Some(left) => Err(maybe_renamed(&table.name, &left.table)),
                    None => Source::load(&self.database, table).await,
                }
            };
            match loaded.await {
                Ok(source) => self.sources.push(source),
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    }

    async fn try_wal(&mut self) -> Result<()> {
        Err(no_wal())
    }

    async fn follow_wal(&mut self, _: &(dyn for<'m> Fn(Arguments<'m>) + Sync)) -> Result<Infallible> {
        Err(no_wal())
    }

    async fn leave_wal(&self) -> Result<()> {
        Ok(())
    }

    async fn scan(&mut self) -> Result<bool> {
        let mut outcome = Ok(false);
        for source in &mut self.sources {
            let scanned = source.scan(&self.database).await;
            if scanned == Ok(true) {
                CrashPoint::SourceRowsCopied.reach();
            }
            outcome = source.add_outcome(outcome, scanned);
        }
        outcome
    }

    fn scans_all(&self) -> bool {
        self.sources.len() == self.config.sources.len()
    }

    fn cleanup(&self) -> Arc<dyn SourceCleanup> {
        Arc::new(Cleanup { database: self.database.clone(), sources: self.sources.clone() })
    }

    async fn time_to_report(&self) -> Result<Option<Timestamp>> {
        Ok((!self.database.signal_routes().await?.is_empty()).then(Timestamp::now))
    }

    async fn note_caught_up(&self, time: Timestamp) -> Result<()> {
        self.database
            .write(sql!("UPDATE estorno.capture SET caught_up_at = $1, copied_at = estorno.clock(0)", time))
            .await
            .map(drop)
    }

    async fn note_error(&self, error: Option<&str>) -> Result<()> {
        self.database
            .write(sql!("UPDATE estorno.capture SET error = $1 WHERE NOT (error <=> $1)", error))
            .await
            .map(drop)
    }

    /// Every row that is owed is still in its table.
    async fn count_unread(&self, table: &str) -> Result<u64> {
        self.database.source_named(table).await.map(|_| 0)
    }
}
