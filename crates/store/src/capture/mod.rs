//! Capture on Postgres, beyond each route's own polling: the replication slot, and the application's own tables.
//!
//! One node does this at a time. Each write for a source checks that source's version, so a node that was frozen
//! changes nothing.

mod catalog;
mod chores;
mod copy;
mod layout;
mod login;
mod mapping;
mod publication;
mod replication;
mod slot;
mod source;
mod status;
mod stream;

use std::time::Duration;

use estorno_core::{
    config::{Capture, Database},
    environment::Environment,
};
use jiff::Timestamp;

pub(crate) use self::status::SLOT;
use self::{catalog::Table, publication::PUBLICATION, source::Source};
pub use self::{
    chores::Chores,
    status::{CaptureStatus, SlotStatus, SourceStatus},
    stream::{Barrier, Change, Stream},
};
use crate::{
    Error, Result, Store,
    postgres::Address,
    sql::{Param, Row, Rows, sql},
};

/// How long one try waits for other sessions' transactions. Sources are not read meanwhile.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Capturer<'a> {
    store: Store,
    config: &'a Capture,
    /// `wal_database`, whose role may replicate.
    direct: Store,
    address: Address,
    sources: Vec<Source>,
    /// Where the stream was last given up as silent, and after how many checks.
    silenced_at: Option<(u64, u64)>,
}

impl<'a> Capturer<'a> {
    /// Makes no connection yet.
    pub fn new(store: &Store, config: &'a Capture, environment: &Environment) -> Result<Self> {
        let database = config.wal_database.as_ref().map_err(|problem| Error::Refused(problem.to_string()))?;
        let Database::Postgres { url } = database else {
            return Err(Error::Refused("capture needs Postgres".into()));
        };
        let direct = Store(Store::open(database, environment)?.0.with_access(store.0.access()));
        let address = Address::parse(url, environment)?;
        Ok(Self { store: store.clone(), config, direct, address, sources: Vec::new(), silenced_at: None })
    }

    /// Reads the sources afresh, and registers the new ones. After an error, it has those that had none.
    pub async fn load(&mut self) -> Result<()> {
        self.sources.clear();
        let (left, mut outcome) = (self.left_sources().await?, Ok(()));
        for mapping in &self.config.sources {
            let loaded = async {
                let table = Table::find(&self.store, mapping, self.config.reads_wal).await?;
                if self.sources.iter().any(|source| source.table.name == table.name) {
                    return Err(Error::Refused(format!("two sources read the table {}", table.name)));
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

    /// Those that have left the configuration, and whether the application deletes their rows.
    async fn left_sources(&self) -> Result<Vec<(String, bool)>> {
        let left = sql!(
            "SELECT name, deleted_by_application FROM estorno.sources s WHERE NOT {IS_CONFIGURED} ORDER BY name",
            configured(self.config)
        );
        self.store.0.read(left).await?.decode(|row| Ok((row.take()?, row.take()?)))
    }

    /// Copies what is new in each table that keeps its rows, and says whether there was any.
    pub async fn scan(&mut self) -> Result<bool> {
        let mut outcome = Ok(false);
        for source in self.sources.iter_mut().filter(|source| !source.table.mapping.deleted_by_application) {
            let scanned = source.scan(&self.store, None).await;
            outcome = outcome.and_then(|found| Ok(found | scanned?));
        }
        outcome
    }

    pub fn chores(&self) -> Chores {
        Chores::new(&self.store, &self.sources)
    }

    /// The present time, if a saga may need to know that the sources have been read up to it.
    pub async fn time_to_report(&self) -> Result<Option<Timestamp>> {
        if self.config.sources.is_empty() || self.store.signal_routes().await?.is_empty() {
            return Ok(None);
        }
        Ok(Some(Timestamp::now()))
    }

    /// Whether [`Self::scan`] finds every source's rows.
    pub fn scans_all(&self) -> bool {
        let scanned = self.sources.iter().filter(|source| !source.table.mapping.deleted_by_application);
        scanned.count() == self.config.sources.len()
    }

    /// Records that all rows which committed before `time` are in the outbox.
    pub async fn note_caught_up(&self, time: Timestamp) -> Result<()> {
        let note = sql!("UPDATE estorno.capture SET caught_up_at = $1, copied_at = clock_timestamp()", time);
        self.store.0.write(note).await.map(drop)
    }

    /// How many deleted rows of a source that has left are in the slot, and nowhere else.
    pub async fn count_unread(&self, table: &str) -> Result<u64> {
        let find = sql!(
            "SELECT table_oid, done::text, last_commit, last_number FROM estorno.sources s WHERE id = $2 AND deleted_by_application AND NOT {IS_CONFIGURED}
                 AND EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = {SLOT})",
            configured(self.config),
            self.store.source_id(table).await?
        );
        let Some(mut row) = self.store.0.read(find).await?.pop() else { return Ok(0) };
        // A transaction begins with a `B` and its commit's position. An insert is an `I` and its table's oid.
        let count = sql!(
            "SELECT coalesce(sum(CASE WHEN commit > $3 THEN rows WHEN commit = $3 THEN rows - $4 END), 0)::bigint FROM (
                 SELECT c.xid::text::bigint AS id,
                     max(('x' || encode(substring(data FROM 2 FOR 8), 'hex'))::bit(64)::bigint) FILTER (WHERE substring(data FOR 1) = 'B') AS commit,
                     count(*) FILTER (WHERE substring(data FOR 5) = 'I'::bytea || substring(int8send($1) FROM 5)) AS rows
                 FROM pg_logical_slot_peek_binary_changes({SLOT}, NULL, NULL, 'proto_version', '1', 'publication_names', '{PUBLICATION}') c
                 GROUP BY 1
             ) transactions, (SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint AS next) ids
             WHERE NOT pg_visible_in_snapshot((next - ((next - id) & 4294967295))::text::xid8, $2::pg_snapshot)",
            row.take::<i64>()?,
            row.take::<String>()?,
            row.take::<i64>()?,
            row.take::<i64>()?
        );
        self.direct.0.read(count).await?.one()?.take()
    }

    /// Records what is wrong, for `status`.
    pub async fn note(&self, error: Option<&str>) -> Result<()> {
        let note = sql!("UPDATE estorno.capture SET error = $1 WHERE error IS DISTINCT FROM $1", error);
        self.store.0.write(note).await.map(drop)
    }
}

/// SQL: the source `s` is one of [`configured`], which is `$1`.
const IS_CONFIGURED: &str = "EXISTS (SELECT FROM unnest($1) c WHERE to_regclass(c) = to_regclass(s.name))";

fn configured(config: &Capture) -> Param {
    Param::texts(config.sources.iter().map(|mapping| &mapping.table))
}

impl Store {
    /// Fails unless each source's table fits its mapping.
    pub async fn check_tables(&self, config: &Capture) -> Result<()> {
        for mapping in &config.sources {
            Table::find(self, mapping, config.reads_wal).await?;
        }
        Ok(())
    }

    /// The source that an operator means by `table`, even if that table is gone.
    async fn source_id(&self, table: &str) -> Result<i64> {
        let find = sql!(
            "SELECT id FROM estorno.sources WHERE $1 IN (name, split_part(name, '.', 2)) OR to_regclass(name) = to_regclass($1)
             ORDER BY to_regclass(name) = to_regclass($1) DESC NULLS LAST LIMIT 1",
            table
        );
        let unknown =
            || Error::Missing(format!("no source reads the table `{table}`: see `estorno sources list`"));
        match self.0.read(find).await {
            // It is not a name that SQL allows.
            Err(Error::Rejected(_)) => Err(unknown()),
            found => found?.decode(Row::take)?.pop().ok_or_else(unknown),
        }
    }

    /// Lets a source go on, without the rows that were only in a slot that was lost.
    pub async fn accept_gap(&self, table: &str) -> Result<()> {
        let accept = sql!(
            "UPDATE estorno.sources SET gap = NULL, version = version + 1 WHERE id = $1 AND gap IS NOT NULL RETURNING 1",
            self.source_id(table).await?
        );
        let none = || Error::Refused(format!("the source `{table}` has no gap"));
        self.0.write(accept).await?.pop().map(drop).ok_or_else(none)
    }

    /// Drops a source's progress. The events that were copied from it stay.
    pub async fn forget_source(&self, table: &str, config: &Capture) -> Result<()> {
        let forget = sql!(
            "WITH gone AS (DELETE FROM estorno.sources s WHERE id = $2 AND NOT {IS_CONFIGURED} RETURNING id),
             links AS (DELETE FROM estorno.imports WHERE source IN (SELECT id FROM gone)),
             batches AS (DELETE FROM estorno.batches WHERE source IN (SELECT id FROM gone))
             SELECT 1 FROM gone",
            configured(config),
            self.source_id(table).await?
        );
        let why = "remove it first, or the next `estorno run` would begin again at its `start`";
        let kept = || Error::Refused(format!("the source `{table}` is still in the configuration: {why}"));
        self.0.write(forget).await?.pop().map(drop).ok_or_else(kept)
    }
}
