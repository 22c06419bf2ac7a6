//! Writing and reading sagas.

use std::{collections::HashSet, sync::Arc};

use estorno_core::saga::{Entry, Mail, Outgoing, Part, Parts, Place, Progress, Run, UnusedSignal};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::value::RawValue;

use crate::{
    Error, Result, Store, Token,
    sql::{Row, Rows, sql, to_json},
};

/// Sagas are owned in this many groups, each under one lease. The schema knows it too.
/// A saga defined in Rust has a shard above these, which only the processes with its code take.
pub const SHARDS: i64 = 16;
/// How many of the older parts of a timeline are shown.
const HISTORY_PARTS: usize = 300;
/// Applied in one transition.
pub const MAIL_BATCH: usize = 64;
const SAGA_COLUMNS: &str = "name, id, nonce, shard, definition, correlation_id, input, started_at, progress,
    (SELECT '[' || string_agg('[' || step || ',' || item || ',' || body || ']', ',') || ']' FROM estorno.parts WHERE name = $1 AND id = $2),
    state, stuck, wake_at, ended_at, takes_replies, waits_for";

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, utoipa::ToSchema)]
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
    /// Those that the table `parts` has.
    pub parts: Parts,
    /// When it next needs its owner. `None` once it has ended.
    pub wake_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    /// The queue in which it waits for room for its next call. One for retries has a number below zero.
    pub waits_for: Option<i64>,
    pub version: i64,
}

/// Version 0 inserts the saga unless it exists. A later one applies only on top of the version before it.
#[derive(Debug, Clone)]
pub struct SagaWrite {
    pub saga: Arc<StoredSaga>,
    /// The shard's lease. Only an insert with no call in flight may go without.
    pub fence: Option<Token>,
    pub changed_parts: Vec<(Place, Option<Part>)>,
    pub events: Vec<Outgoing>,
    pub taken_mail: Vec<i64>,
    /// What this transition moves out of the progress.
    pub history: Vec<Entry>,
    pub strays: Vec<UnusedSignal>,
}

impl SagaWrite {
    /// `saga` comes with the parts of the version before.
    pub fn new(saga: StoredSaga, fence: Option<Token>) -> Self {
        let parts = saga.progress.parts();
        Self {
            changed_parts: parts.changes_from(&saga.parts),
            saga: StoredSaga { parts, ..saga }.into(),
            fence,
            events: Vec::new(),
            taken_mail: Vec::new(),
            history: Vec::new(),
            strays: Vec::new(),
        }
    }

    /// About how many bytes it sends.
    pub fn size(&self) -> usize {
        let StoredSaga { run, progress, version, .. } = &*self.saga;
        let parts = self.changed_parts.iter().filter_map(|(_, part)| part.as_ref().map(Part::size));
        let events = self.events.iter().map(|event| event.payload.len());
        let strays = self.strays.iter().map(|signal| signal.body.get().len());
        let input = if *version == 0 { run.input.get().len() } else { 0 };
        input + progress.without_parts().size() + parts.chain(events).chain(strays).sum::<usize>()
    }

    /// Each as its step, its item and its JSON, which is `None` for one to delete.
    pub(crate) fn part_rows(&self) -> impl Iterator<Item = (i64, i64, Option<String>)> {
        self.changed_parts.iter().map(|(Place { step, item }, part)| {
            (*step as i64, item.map_or(-1, |item| item as i64), part.as_ref().map(Part::to_json))
        })
    }

    pub(crate) fn history_json(&self) -> Option<String> {
        (!self.history.is_empty()).then(|| to_json(&self.history))
    }
}

impl StoredSaga {
    pub fn key(&self) -> SagaKey {
        SagaKey { name: self.run.name.clone(), id: self.run.id.clone() }
    }

    pub(crate) fn progress_json(&self) -> String {
        to_json(&self.progress.without_parts())
    }

    fn take(row: &mut Row) -> Result<Self> {
        let (name, id, nonce, shard, definition) =
            (row.take()?, row.take()?, row.take()?, row.take()?, row.take()?);
        let (correlation_id, input) = (row.take()?, row.take_json::<Box<RawValue>>()?.into());
        let run = Run { name, id, nonce, correlation_id, input, started_at: row.take()? };
        let mut progress: Progress = row.take_json()?;
        let parts = take_parts(row, &mut progress)?;
        let _copies_of_progress: (String, Option<String>) = (row.take()?, row.take()?);
        let (wake_at, ended_at, _takes_replies) = (row.take()?, row.take()?, row.take::<bool>()?);
        Ok(Self {
            run,
            shard,
            definition,
            progress,
            parts,
            wake_at,
            ended_at,
            waits_for: row.take()?,
            version: row.take()?,
        })
    }
}

fn take_parts(row: &mut Row, progress: &mut Progress) -> Result<Parts> {
    let Some(rows) = row.take::<Option<String>>()? else { return Ok(Parts::default()) };
    let parse = |(step, item, json): (usize, i64, &RawValue)| {
        let place = Place { step, item: item.try_into().ok() };
        Some((place, Part::parse(place, json.get()).ok()?))
    };
    let parts =
        serde_json::from_str::<Vec<_>>(&rows).ok().and_then(|rows| rows.into_iter().map(parse).collect());
    parts
        .and_then(|parts| progress.join(parts))
        .ok_or_else(|| Error::Corrupt("a saga's parts do not fit it".into()))
}

impl Store {
    /// Commits the writes together, and says of each whether it applied.
    pub async fn write_sagas(&self, writes: &[SagaWrite]) -> Result<Vec<bool>> {
        let applied: HashSet<_> = self.0.write_sagas(writes).await?.into_iter().collect();
        Ok(writes.iter().map(|write| applied.contains(&write.saga.run.nonce)).collect())
    }

    pub async fn saga(&self, key: &SagaKey) -> Result<Option<StoredSaga>> {
        Ok(self.saga_with_mail(key).await?.map(|(saga, _)| saga))
    }

    /// Also says whether mail waits for it.
    pub async fn saga_with_mail(&self, key: &SagaKey) -> Result<Option<(StoredSaga, bool)>> {
        let select = sql!(
            "SELECT {SAGA_COLUMNS}, version, EXISTS (SELECT 1 FROM estorno.mail WHERE name = $1 AND id = $2)
             FROM estorno.sagas WHERE name = $1 AND id = $2",
            key.name.as_str(),
            key.id.as_str()
        );
        Ok(self.0.read(select).await?.decode(|row| Ok((StoredSaga::take(row)?, row.take()?)))?.pop())
    }

    /// The oldest that the saga has yet to apply, each with its number for [`SagaWrite::taken_mail`].
    pub async fn mail(&self, key: &SagaKey) -> Result<Vec<(i64, Mail)>> {
        let select = sql!(
            "SELECT seq, body FROM estorno.mail WHERE name = $1 AND id = $2 ORDER BY seq LIMIT {MAIL_BATCH}",
            key.name.as_str(),
            key.id.as_str()
        );
        self.0.read(select).await?.decode(|row| Ok((row.take()?, row.take_json()?)))
    }

    /// The oldest first.
    pub async fn history(&self, saga: &StoredSaga) -> Result<Vec<Entry>> {
        let select = sql!(
            "SELECT entries FROM estorno.history WHERE name = $1 AND id = $2 AND version <= $3
             ORDER BY version DESC LIMIT {HISTORY_PARTS}",
            saga.run.name.as_str(),
            saga.run.id.as_str(),
            saga.version
        );
        let parts: Vec<Vec<Entry>> = self.0.read(select).await?.decode(Row::take_json)?;
        Ok(parts.into_iter().rev().flatten().chain(saga.progress.history.iter().cloned()).collect())
    }
}
