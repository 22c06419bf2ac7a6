//! The sources that this node has loaded.

use std::time::Duration;

use estorno_core::{
    config::Capture,
    environment::Environment,
    error::{Kind, Result},
};
use jiff::Timestamp;

use super::{
    catalog::Table,
    source::Source,
    status::{configured, is_configured},
};
use crate::{
    capture::read_twice,
    postgres::{database::Postgres, driver::Address},
    relay::SignalRouteStore,
    sql::{Connection, sql},
};

/// How long one try waits for other sessions' transactions. Sources are not read meanwhile.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct PostgresCapturer<'a> {
    pub store: Postgres,
    pub config: &'a Capture,
    /// `wal_database`, whose role may replicate.
    pub direct: Postgres,
    pub address: Address,
    pub sources: Vec<Source>,
    /// Where the stream was last given up as silent, and after how many checks.
    pub silenced_at: Option<(u64, u64)>,
}

impl<'a> PostgresCapturer<'a> {
    /// Makes no connection yet.
    pub fn new(store: &Postgres, config: &'a Capture, environment: &Environment) -> Result<Self> {
        let url = &config.wal_database.as_ref().map_err(|problem| Kind::Refused.wrap(problem.clone()))?.url;
        let direct = Postgres::open(url, environment)?.for_work(store.client.access);
        let address = Address::parse(url, environment)?;
        Ok(Self { store: store.clone(), config, direct, address, sources: Vec::new(), silenced_at: None })
    }

    /// Reads the sources afresh, and registers the new ones. If some fail, it keeps the others.
    pub async fn load(&mut self) -> Result<()> {
        self.sources.clear();
        let left = self.left_sources().await?;
        let mut outcome = Ok(());
        for mapping in &self.config.sources {
            let loaded = async {
                let table = Table::find(&self.store, mapping, self.config.reads_wal).await?;
                if self.sources.iter().any(|source| source.table.name == table.name) {
                    return Err(read_twice(&table.name));
                }
                Source::load(&self.store, table, left.first().map(|(name, _)| name.as_str())).await
            };
            match loaded.await {
                Ok(source) => self.sources.push(source),
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    }

    pub async fn time_if_signals_need_it(&self) -> Result<Option<Timestamp>> {
        let is_needed = !self.config.sources.is_empty() && !self.store.signal_routes().await?.is_empty();
        Ok(is_needed.then(Timestamp::now))
    }

    /// The sources that have left the configuration, and whether the application deletes their rows.
    pub async fn left_sources(&self) -> Result<Vec<(String, bool)>> {
        let is_configured = is_configured();
        let left = sql!(
            "SELECT name, deleted_by_application FROM estorno.sources s WHERE NOT {is_configured} ORDER BY name",
            configured(self.config)
        );
        self.store.read(left).await?.decode(|row| Ok((row.get("name")?, row.get("deleted_by_application")?)))
    }
}
