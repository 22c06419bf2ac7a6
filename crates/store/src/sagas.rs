//! Sagas and their pinned definitions.

use std::{collections::HashSet, sync::Arc};

use estorno_core::saga::{Definition, Progress, Run, SagaState};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::value::RawValue;

use crate::{
    Error, Result, Store, Token,
    backend::SAGA_COLUMNS,
    sql::{Param, Row, Rows, sql},
};

/// Sagas are owned in this many groups, each under one lease. `saga_start` in the schema knows it too.
pub const SHARDS: i64 = 16;

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SagaKey {
    pub name: String,
    pub id: String,
}

#[derive(Debug, Clone)]
pub struct StoredSaga {
    pub run: Run,
    pub shard: i64,
    /// The hash of its definition. It is empty from `saga_start` until a node first runs the saga.
    pub definition: String,
    pub progress: Progress,
    /// When it next needs its owner. `None` once it has ended.
    pub wake_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    pub version: i64,
}

/// Version 0 inserts the saga unless it exists. A later one applies only on top of the version before it.
#[derive(Debug, Clone)]
pub struct SagaWrite {
    pub saga: Arc<StoredSaga>,
    /// The shard's lease. Only an insert with no call in flight may go without.
    pub fence: Option<Token>,
}

#[derive(Debug, Default)]
pub struct SagaFilter {
    pub name: Option<String>,
    pub state: Option<SagaState>,
    pub stuck: bool,
}

#[derive(Debug, Serialize)]
pub struct SagaSummary {
    pub name: String,
    pub id: String,
    pub state: String,
    pub stuck: bool,
    pub stuck_reason: Option<String>,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
}

#[derive(Debug, Serialize)]
pub struct SagaCounts {
    pub running: u64,
    pub compensating: u64,
    pub stuck: u64,
}

impl StoredSaga {
    pub fn key(&self) -> SagaKey {
        SagaKey { name: self.run.name.clone(), id: self.run.id.clone() }
    }

    pub(crate) fn progress_json(&self) -> String {
        serde_json::to_string(&self.progress).expect("progress has only string keys")
    }

    fn take(row: &mut Row) -> Result<Self> {
        let corrupt = |error: serde_json::Error| Error::Corrupt(format!("a saga's JSON is invalid: {error}"));
        let (name, id, nonce, shard, definition) =
            (row.take()?, row.take()?, row.take()?, row.take()?, row.take()?);
        let (correlation_id, input) =
            (row.take()?, RawValue::from_string(row.take()?).map_err(corrupt)?.into());
        let run = Run { name, id, nonce, correlation_id, input, started_at: row.take()? };
        let progress = serde_json::from_str(&row.take::<String>()?).map_err(corrupt)?;
        let _copies_of_progress: (String, Option<String>) = (row.take()?, row.take()?);
        Ok(Self {
            run,
            shard,
            definition,
            progress,
            wake_at: row.take()?,
            ended_at: row.take()?,
            version: row.take()?,
        })
    }
}

impl Store {
    pub async fn pin_definition(&self, definition: &Definition) -> Result<()> {
        let (hash, text) = (definition.hash.as_str(), definition.text.as_str());
        let insert = sql!(
            "INSERT INTO estorno.definitions (hash, toml) VALUES ($1, $2) ON CONFLICT DO NOTHING",
            hash,
            text
        );
        self.0.write(insert).await.map(drop)
    }

    pub async fn definition_text(&self, hash: &str) -> Result<String> {
        let mut texts = self
            .0
            .read(sql!("SELECT toml FROM estorno.definitions WHERE hash = $1", hash))
            .await?
            .decode(Row::take)?;
        texts.pop().ok_or_else(|| Error::Corrupt(format!("the saga definition {hash} is missing")))
    }

    /// Commits the writes together, and says of each whether it applied.
    pub async fn write_sagas(&self, writes: &[SagaWrite]) -> Result<Vec<bool>> {
        let applied: HashSet<_> = self.0.write_sagas(writes).await?.into_iter().collect();
        Ok(writes.iter().map(|write| applied.contains(&write.saga.run.nonce)).collect())
    }

    pub async fn saga(&self, key: &SagaKey) -> Result<Option<StoredSaga>> {
        let (name, id) = (key.name.as_str(), key.id.as_str());
        let select =
            sql!("SELECT {SAGA_COLUMNS}, version FROM estorno.sagas WHERE name = $1 AND id = $2", name, id);
        Ok(self.0.read(select).await?.decode(StoredSaga::take)?.pop())
    }

    /// The sagas of these shards that need their owner, longest waiting first, each with its shard.
    pub async fn due_sagas(
        &self,
        shards: &[i64],
        now: Timestamp,
        limit: usize,
    ) -> Result<Vec<(SagaKey, i64)>> {
        let owned = self.0.is_in("shard", "$1");
        let select = sql!(
            "SELECT name, id, shard FROM estorno.sagas WHERE wake_at <= $2 AND {owned} ORDER BY wake_at LIMIT $3",
            Param::ints(shards.iter().copied()),
            now,
            limit
        );
        self.0
            .read(select)
            .await?
            .decode(|row| Ok((SagaKey { name: row.take()?, id: row.take()? }, row.take()?)))
    }

    /// The newest first.
    pub async fn sagas(&self, filter: &SagaFilter, limit: usize) -> Result<Vec<SagaSummary>> {
        let is_open = filter.stuck || filter.state.is_some_and(|state| !state.has_ended());
        let open = if is_open { "AND wake_at IS NOT NULL" } else { "" };
        let select = sql!(
            "SELECT name, id, state, stuck, started_at, ended_at FROM estorno.sagas
             WHERE ($1 IS NULL OR name = $1) AND ($2 IS NULL OR state = $2) AND (NOT $3 OR stuck IS NOT NULL) {open}
             ORDER BY started_at DESC LIMIT $4",
            filter.name.as_deref(),
            filter.state.map(SagaState::as_str),
            filter.stuck,
            limit
        );
        self.0.read(select).await?.decode(|row| {
            let (name, id, state, stuck_reason) =
                (row.take()?, row.take()?, row.take()?, row.take::<Option<_>>()?);
            let stuck = stuck_reason.is_some();
            Ok(SagaSummary {
                name,
                id,
                state,
                stuck,
                stuck_reason,
                started_at: row.take()?,
                ended_at: row.take()?,
            })
        })
    }

    pub async fn count_sagas(&self) -> Result<SagaCounts> {
        let select = sql!(
            "SELECT count(*) FILTER (WHERE state = 'running'), count(*) FILTER (WHERE state = 'compensating'), count(stuck)
             FROM estorno.sagas WHERE wake_at IS NOT NULL"
        );
        let mut row = self.0.read(select).await?.one()?;
        Ok(SagaCounts { running: row.take()?, compensating: row.take()?, stuck: row.take()? })
    }
}
