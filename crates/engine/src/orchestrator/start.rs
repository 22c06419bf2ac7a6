//! Accepting a new saga.

use std::sync::Arc;

use estorno_core::{
    limits,
    saga::{Definition, Run, Saga, check_id},
    text,
};
use estorno_store::{Error, SHARDS, SagaKey, SagaWrite, Store, StoredSaga};
use jiff::Timestamp;

use crate::files::Definitions;

pub struct NewSaga<'a> {
    pub name: &'a str,
    pub id: &'a str,
    pub input: &'a [u8],
    pub correlation_id: Option<&'a str>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0}")]
    UnknownName(String),
    #[error("{0}")]
    Invalid(String),
    #[error("a saga with this name and id exists, with another input")]
    OtherInput,
    #[error(transparent)]
    Store(#[from] Error),
}

impl NewSaga<'_> {
    fn unknown_name(&self, definitions: &Definitions) -> StartError {
        let nearest = text::nearest(self.name, definitions.keys().map(String::as_str));
        let hint = nearest
            .map_or("the folder of sagas is empty".into(), |nearest| format!("did you mean `{nearest}`?"));
        StartError::UnknownName(format!("no saga is named `{}`; {hint}", text::one_line(self.name)))
    }

    /// A repeated start must find its saga even after the file is gone.
    pub(super) async fn find_without_definition(
        &self,
        store: &Store,
        definitions: &Definitions,
    ) -> Result<Arc<StoredSaga>, StartError> {
        let found = store.saga(&SagaKey { name: self.name.to_owned(), id: self.id.to_owned() }).await?;
        let found = found.ok_or_else(|| self.unknown_name(definitions))?;
        let input = Run::parse_input(self.input).map_err(StartError::Invalid)?;
        if found.run.has_input(&input) { Ok(found.into()) } else { Err(StartError::OtherInput) }
    }

    pub(super) fn prepare(
        &self,
        definitions: &Definitions,
    ) -> Result<(StoredSaga, Arc<Definition>), StartError> {
        let definition = definitions.get(self.name).ok_or_else(|| self.unknown_name(definitions))?;
        check_id(self.id).map_err(StartError::Invalid)?;
        let correlation_id = self.correlation_id.filter(|id| !id.is_empty()).unwrap_or(self.id);
        if correlation_id.len() > limits::ATTRIBUTE_BYTES || correlation_id.contains(char::is_control) {
            let limit = limits::ATTRIBUTE_BYTES;
            return Err(StartError::Invalid(format!(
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
        let Saga { run, progress, .. } = Saga::begin(run, definition.clone());
        let (shard, wake_at) = (rand::random_range(0..SHARDS), Some(run.started_at));
        let stored = StoredSaga {
            run,
            shard,
            definition: definition.hash.clone(),
            progress,
            wake_at,
            ended_at: None,
            version: 0,
        };
        Ok((stored, definition.clone()))
    }
}

/// At the precision that both databases keep, so that a saga reads the same from memory and from disk.
pub(super) fn now_in_millis() -> Timestamp {
    Timestamp::from_millisecond(Timestamp::now().as_millisecond()).expect("the present is in range")
}

/// Makes a saga durable for a running node to pick up.
pub async fn enqueue(
    store: &Store,
    definitions: &Definitions,
    new: NewSaga<'_>,
) -> Result<Arc<StoredSaga>, StartError> {
    let (stored, definition) = new.prepare(definitions)?;
    store.pin_definition(&definition).await?;
    let stored = Arc::new(stored);
    let inserted = store.write_sagas(&[SagaWrite { saga: stored.clone(), fence: None }]).await?;
    settle(store, stored, inserted[0]).await
}

/// An insert that did not apply met a saga with the same name and id.
pub(super) async fn settle(
    store: &Store,
    stored: Arc<StoredSaga>,
    inserted: bool,
) -> Result<Arc<StoredSaga>, StartError> {
    if inserted { Ok(stored) } else { find_same(store, &stored).await?.ok_or(Error::Stale.into()) }
}

pub(super) async fn find_same(
    store: &Store,
    new: &StoredSaga,
) -> Result<Option<Arc<StoredSaga>>, StartError> {
    match store.saga(&new.key()).await? {
        Some(found) if !found.run.has_input(&new.run.input) => Err(StartError::OtherInput),
        found => Ok(found.map(Arc::new)),
    }
}
