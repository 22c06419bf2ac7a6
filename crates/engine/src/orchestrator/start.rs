//! Accepting a new saga.

use std::sync::{Arc, atomic::Ordering};

use estorno_core::{
    event::Event,
    invalid,
    leases::shard_lease,
    limits,
    saga::{Definition, Inputs, Parts, Run, Saga, check_id},
    text,
};
use estorno_store::{CrashPoint, Error, SHARDS, SagaKey, SagaWrite, Store, StoredSaga, stale, unavailable};
use jiff::Timestamp;
use tokio::sync::oneshot;

use super::{
    Orchestrator,
    catalog::{SHORTEST_PIN, home_shard},
    task::Task,
};
use crate::{context::Context, telemetry::sound_traceparent};

pub struct NewSaga<'a> {
    pub name: &'a str,
    pub id: &'a str,
    pub input: &'a [u8],
    pub correlation_id: Option<&'a str>,
    pub traceparent: Option<&'a str>,
    /// Set if a route starts it.
    pub event: Option<&'a Event>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0}")]
    UnknownName(String),
    #[error(transparent)]
    Invalid(Error),
    #[error("a saga with this name and id exists, with another input")]
    OtherInput,
    #[error("{0} sagas are waiting for their turn, which is the limit `orchestrator.backlog`")]
    Overloaded(usize),
    #[error(transparent)]
    Store(#[from] Error),
}

impl StartError {
    pub fn unknown_name<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        let known = Vec::from_iter(known);
        let hint =
            if known.is_empty() { "the folder of sagas is empty".into() } else { text::hint(name, known) };
        Self::UnknownName(format!("no saga is named `{}`; {hint}", text::one_line(name)))
    }
}

impl Orchestrator {
    /// Makes a saga durable, or finds it there already.
    pub async fn start(self: &Arc<Self>, new: NewSaga<'_>) -> Result<Arc<StoredSaga>, StartError> {
        let Context { store, leases, .. } = &self.context;
        if !leases.has_started() {
            return Err(unavailable("this node has not reached it yet").into());
        }
        // A repeated start must find its saga even after the file is gone, or when there is no room for another.
        let Some(definition) = self.catalog.named(new.name).await? else {
            let unknown =
                || StartError::unknown_name(new.name, self.catalog.current().keys().map(String::as_str));
            return new.find(store).await?.ok_or_else(unknown);
        };
        let mut stored = new.prepare(&definition)?;
        if self.is_overloaded.load(Ordering::Relaxed) {
            return new
                .find(store)
                .await?
                .ok_or(StartError::Overloaded(self.context.config().capacity.backlog));
        }
        let first = stored.shard;
        let mut shards =
            (0..SHARDS).map(|offset| if first < SHARDS { (first + offset) % SHARDS } else { first });
        let owned = shards.find_map(|shard| Some((shard, leases.try_hold(&shard_lease(shard))?)));
        if let Some((shard, hold)) = owned
            && let Some(slot) = self.live.admit_new(stored.key())
        {
            // The insert carries the first intent, which saves a commit. It runs in the saga's own task, so
            // a caller that hangs up cannot leave an intent with no call.
            stored.shard = shard;
            let (report, inserted) = oneshot::channel();
            self.tasks.spawn(Task::begin(self.clone(), slot, hold, (stored.clone(), definition), report));
            if let Some(saga) = inserted.await.unwrap_or(Ok(None))? {
                return Ok(saga);
            }
            if let Some(saga) = new.find(store).await? {
                return Ok(saga);
            }
        }
        let write = SagaWrite::new(stored, None);
        let stored = write.saga.clone();
        if self.committer.write(write).await? {
            CrashPoint::SagaStarted.reach();
            Ok(stored)
        } else {
            new.find(store).await?.ok_or_else(|| stale().into())
        }
    }
}

impl NewSaga<'_> {
    async fn find(&self, store: &Store) -> Result<Option<Arc<StoredSaga>>, StartError> {
        let key = SagaKey { name: self.name.to_owned(), id: self.id.to_owned() };
        let Some(found) = store.saga(&key).await? else { return Ok(None) };
        let input = Run::parse_input(self.input).map_err(StartError::Invalid)?;
        if found.run.has_input(&input) { Ok(Some(found.into())) } else { Err(StartError::OtherInput) }
    }

    fn prepare(&self, definition: &Arc<Definition>) -> Result<StoredSaga, StartError> {
        check_id(self.id).map_err(StartError::Invalid)?;
        let correlation_id = self.correlation_id.filter(|id| !id.is_empty()).unwrap_or(self.id);
        if correlation_id.len() > limits::ATTRIBUTE_BYTES || correlation_id.contains(char::is_control) {
            let limit = limits::ATTRIBUTE_BYTES;
            return Err(StartError::Invalid(invalid!(
                "a correlation id has at most {limit} bytes and no control characters"
            )));
        }
        let run = Run {
            name: self.name.to_owned(),
            id: self.id.to_owned(),
            nonce: uuid::Builder::from_random_bytes(rand::random()).as_uuid().simple().to_string(),
            correlation_id: correlation_id.to_owned(),
            input: Run::parse_input(self.input).map_err(StartError::Invalid)?,
            started_at: now_in_millis(),
        };
        let Saga { run, mut progress, .. } = Saga::begin(run, definition.clone());
        progress.traceparent = self.traceparent.and_then(sound_traceparent);
        progress.inputs = self.event.map(Inputs::started_by).unwrap_or_default();
        Ok(StoredSaga {
            shard: home_shard(self.name, definition).unwrap_or_else(|| rand::random_range(0..SHARDS)),
            definition: definition.hash.clone(),
            wake_at: Some(run.started_at),
            ended_at: None,
            waits_for: None,
            version: 0,
            run,
            progress,
            parts: Parts::default(),
        })
    }
}

/// At the precision that every database keeps, so that a saga reads the same from memory and from disk.
pub(super) fn now_in_millis() -> Timestamp {
    Timestamp::from_millisecond(Timestamp::now().as_millisecond()).expect("the present is in range")
}

/// Makes a saga durable for a running node to pick up.
pub async fn enqueue(
    store: &Store,
    definition: &Arc<Definition>,
    new: NewSaga<'_>,
) -> Result<Arc<StoredSaga>, StartError> {
    let write = SagaWrite::new(new.prepare(definition)?, None);
    let stored = write.saga.clone();
    store.pin_definition(definition, SHORTEST_PIN).await?;
    let inserted = store.write_sagas(&[write]).await?;
    if inserted[0] { Ok(stored) } else { new.find(store).await?.ok_or_else(|| stale().into()) }
}
