//! A saga as the database holds it, and one write to it.

use std::{collections::HashSet, sync::Arc};

use estorno_core::{
    error::Result,
    leases::Token,
    saga::{Entry, Outgoing, Part, Parts, Place, Progress, Run, UnusedSignal},
};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::value::RawValue;

use crate::{
    error::corrupt,
    sql::{FromRow, Row, from_row, to_json},
};

/// Sagas are owned in this many groups, each under one lease. The schema knows it too.
/// A saga defined in Rust has a shard above these, which only the processes with its code take.
pub const SHARDS: i64 = 16;
pub(crate) const OUTGOING_COLUMNS: &str = "id, topic, key, type, headers, correlation_id, payload";
pub(crate) const STRAY_SIGNAL_COLUMNS: &str = "saga_name, saga_id, signal, reason, event_id, body";

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, utoipa::ToSchema)]
pub struct SagaKey {
    pub name: String,
    pub id: String,
}

from_row!(SagaKey { name, id });

/// Where to reach a saga: its shard says which node owns it.
#[derive(Debug, Clone)]
pub struct SagaAddress {
    pub key: SagaKey,
    pub shard: i64,
}

impl FromRow for SagaAddress {
    fn from_row(row: &mut Row) -> Result<Self> {
        Ok(Self { key: SagaKey::from_row(row)?, shard: row.get("shard")? })
    }
}

#[derive(Debug, Clone)]
pub struct StoredSaga {
    pub run: Run,
    pub shard: i64,
    /// The hash of its definition. It is empty from `saga_start` until a node first runs the saga.
    pub definition: String,
    pub progress: Progress,
    /// The items and large outputs that are stored apart from the row.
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
    /// The older entries of the timeline, which this transition moves out of the saga's row.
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

    /// Each changed part's step, item and JSON. One with no JSON is to be deleted.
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
}

impl StoredSaga {
    pub(crate) const COLUMNS: &str = "name, id, nonce, correlation_id, input, started_at, progress, shard, definition, wake_at, ended_at, waits_for, version";

    /// `parts` is a JSON list of `[step, item, body]`, if the saga has any.
    pub(crate) fn read(row: &mut Row, parts: Option<String>) -> Result<Self> {
        let run = Run {
            name: row.get("name")?,
            id: row.get("id")?,
            nonce: row.get("nonce")?,
            correlation_id: row.get("correlation_id")?,
            input: row.json::<Box<RawValue>>("input")?.into(),
            started_at: row.get("started_at")?,
        };
        let mut progress: Progress = row.json("progress")?;
        let parts = match parts {
            Some(json) => {
                join_parts(&json, &mut progress).ok_or_else(|| corrupt("a saga's parts do not fit it"))?
            }
            None => Parts::default(),
        };
        Ok(Self {
            run,
            progress,
            parts,
            shard: row.get("shard")?,
            definition: row.get("definition")?,
            wake_at: row.get("wake_at")?,
            ended_at: row.get("ended_at")?,
            waits_for: row.get("waits_for")?,
            version: row.get("version")?,
        })
    }
}

fn join_parts(json: &str, progress: &mut Progress) -> Option<Parts> {
    let parse = |(step, item, json): (usize, i64, &RawValue)| {
        let place = Place { step, item: item.try_into().ok() };
        Some((place, Part::parse(place, json.get()).ok()?))
    };
    progress.join(serde_json::from_str::<Vec<_>>(json).ok()?.into_iter().map(parse).collect::<Option<_>>()?)
}

/// For each write, whether its saga's nonce is among those that applied.
pub(crate) fn which_applied(writes: &[SagaWrite], nonces: Vec<String>) -> Vec<bool> {
    let nonces = HashSet::<_>::from_iter(nonces);
    writes.iter().map(|write| nonces.contains(&write.saga.run.nonce)).collect()
}
