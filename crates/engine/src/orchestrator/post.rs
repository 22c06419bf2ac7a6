//! Taking replies and signals. Each is durable before its sender is told, and is applied afterwards.

use std::sync::Arc;

use estorno_core::saga::{Content, Mail, Reply, Saga, Unfit};
use estorno_store::{Error, Letter, Owned, SagaKey};
use jiff::Timestamp;

use super::{Orchestrator, picker::Reason};

/// An answer to a command, or a callback.
pub struct Replied<'a> {
    /// The key of the call.
    pub to: Option<&'a str>,
    pub event_id: Option<&'a str>,
    pub status: Option<&'a str>,
    pub kind: Option<&'a str>,
    pub body: &'a [u8],
}

#[derive(Debug, thiserror::Error)]
pub enum PostError {
    #[error("there is no saga with this name and id")]
    NoSaga,
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Store(#[from] Error),
}

pub(super) fn new_mail(content: Content, note: Option<String>) -> Mail {
    Mail { id: format!("{:016x}", rand::random::<u64>()), sent_at: Timestamp::now(), note, content }
}

impl Orchestrator {
    /// Says whether it names a saga. One that does not is kept as a stray.
    pub async fn reply(self: &Arc<Self>, reply: Replied<'_>) -> Result<bool, PostError> {
        let store = &self.context.store;
        let found = match Reply::parse(reply.to.unwrap_or_default(), reply.status, reply.kind, reply.body) {
            Ok((nonce, parsed)) => store.saga_for_reply(nonce).await?.map(|saga| (saga, parsed)),
            Err(Unfit::Late(_)) => None,
            Err(Unfit::Invalid(cause)) => return Err(PostError::Invalid(cause)),
        };
        let Some((saga, parsed)) = found else {
            store.keep_stray(reply.event_id, reply.to, reply.body).await?;
            self.throttle.warn(format_args!("a reply names no saga's call: see `estorno sagas strays`"));
            return Ok(false);
        };
        self.post(saga, new_mail(Content::Reply(parsed), None)).await.map(|()| true)
    }

    /// One that comes too late is taken too, and shows in the saga's history.
    pub async fn signal(self: &Arc<Self>, key: SagaKey, name: &str, body: &[u8]) -> Result<(), PostError> {
        let mail = new_mail(Content::signal(name, body).map_err(PostError::Invalid)?, None);
        let stored = self.context.store.saga(&key).await?.ok_or(PostError::NoSaga)?;
        let definition = self.catalog.pinned(&stored.definition).await?;
        match (Saga { run: stored.run, definition, progress: stored.progress }).check(&mail) {
            Err(Unfit::Invalid(cause)) => Err(PostError::Invalid(cause)),
            _ => self.post((key, stored.shard), mail).await,
        }
    }

    async fn post(self: &Arc<Self>, saga: Owned, mail: Mail) -> Result<(), PostError> {
        self.mailer.write(Letter { to: saga.0.clone(), mail }).await?;
        self.wake(saga, Reason::Mail);
        Ok(())
    }
}
