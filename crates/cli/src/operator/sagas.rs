//! What a saga that has not ended will do.

use std::sync::Arc;

use estorno_core::{
    config::Basics,
    saga::{Definition, Saga, UpcomingCall},
};
use estorno_engine::{files::Files, orchestrator::StartError};
use estorno_store::{Store, StoredSaga};
use jiff::Timestamp;
use serde::Serialize;
use utoipa::ToSchema;

use crate::failure::{Failure, Outcome};

#[derive(Default, Serialize, ToSchema)]
pub struct Outlook {
    /// At most ten, with secrets hidden.
    pub next_calls: Vec<UpcomingCall>,
    /// Its file has changed since it began.
    pub has_newer_file: bool,
    /// Why `upgrade` would not move it to that file. Null if it would.
    pub upgrade_refusal: Option<String>,
}

impl Outlook {
    pub async fn of(stored: &StoredSaga, store: &Store, basics: &Basics) -> Outcome<Self> {
        if stored.progress.state.has_ended() || stored.definition.is_empty() {
            return Ok(Self::default());
        }
        let definition = Arc::new(store.definition(&stored.definition).await?);
        let saga = Saga::new(stored.run.clone(), definition, stored.progress.clone());
        // `status` reports a file that is invalid.
        let present = present_definition(basics, &stored.run.name, async || {
            Ok(store.published_definition(&stored.run.name).await?)
        })
        .await;
        let newer = present.ok().filter(|present| present.hash != stored.definition).map(Arc::new);
        let refusal = newer.as_ref().and_then(|newer| saga.check_upgrade(newer, Timestamp::now()).err());
        Ok(Self {
            next_calls: estorno_engine::effort::evaluate(move || saga.upcoming_calls(Timestamp::now())).await,
            has_newer_file: newer.is_some(),
            upgrade_refusal: refusal.map(|why| why.to_string()),
        })
    }
}

/// From its file, or else from `published`, which has those that a process defines in Rust.
pub async fn present_definition(
    basics: &Basics,
    name: &str,
    published: impl AsyncFnOnce() -> Outcome<Option<Definition>>,
) -> Outcome<Definition> {
    let mut files = Files::read(&basics.sagas)?.sagas(None);
    if let Some(at) = files.iter().position(|(known, _)| known == name) {
        return Ok(files.swap_remove(at).1?);
    }
    let unknown = || StartError::unknown_name(name, files.iter().map(|(known, _)| known.as_str()));
    published().await?.ok_or_else(|| Failure::usage(unknown().to_string()))
}
