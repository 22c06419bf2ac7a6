//! Taking replies and signals. Each is durable before its sender is told, and is applied afterwards.

use std::sync::Arc;

use estorno_core::{
    encoding::Declared,
    error::Kind,
    event::Event,
    saga::{Content, Inputs, Mail, Reply, Saga, Unfit, Wakeup},
};
use estorno_store::{CrashPoint, Error, Letter, SagaAddress, SagaKey};
use jiff::Timestamp;

use super::Orchestrator;
use crate::effort;

/// An answer to a command, or a callback.
pub struct Replied<'a> {
    /// The key of the call.
    pub to: Option<&'a str>,
    pub event_id: Option<&'a str>,
    pub status: Option<&'a str>,
    pub kind: Option<&'a str>,
    pub body: &'a [u8],
    pub declared: Declared<'a>,
}

#[derive(Debug, thiserror::Error)]
pub enum PostError {
    #[error("there is no saga with this name and id")]
    NoSaga,
    #[error(transparent)]
    Invalid(Error),
    #[error(transparent)]
    Store(#[from] Error),
}

pub(super) fn new_mail(content: Content, note: Option<String>) -> Mail {
    Mail { note, ..Mail::new(format!("{:016x}", rand::random::<u64>()), content, Timestamp::now()) }
}

impl Orchestrator {
    /// Says whether it names a saga. One that does not is kept as a stray.
    pub async fn reply(self: &Arc<Self>, reply: Replied<'_>) -> Result<bool, PostError> {
        let store = &self.context.store;
        let found = match Reply::parse(
            reply.to.unwrap_or_default(),
            reply.status,
            reply.kind,
            (reply.body, reply.declared),
        ) {
            Ok((nonce, parsed)) => store.saga_for_reply(nonce).await?.map(|saga| (saga, parsed)),
            Err(Unfit::Late(_)) => None,
            Err(Unfit::Invalid(cause)) => return Err(PostError::Invalid(Kind::Invalid.error(cause))),
        };
        let Some((saga, parsed)) = found else {
            store.keep_stray(reply.event_id, reply.to, reply.body).await?;
            self.throttle.warn(format_args!("a reply names no saga's call: see `estorno sagas strays`"));
            return Ok(false);
        };
        self.post(saga, new_mail(Content::Reply(parsed), None)).await.map(|()| true)
    }

    /// It counts as sent when the event was written. One that is too late is taken too, and becomes a stray.
    pub async fn signal(self: &Arc<Self>, key: SagaKey, name: &str, event: &Event) -> Result<(), PostError> {
        // A source's row that has no time of its own gets the time of its copy, which nothing tells from a true one.
        let may_be_a_copy = self
            .context
            .config()
            .capture
            .sources
            .iter()
            .any(|source| !source.columns.contains_key("created_at"));
        let mail = new_mail(Content::signal(name, &event.body()).map_err(PostError::Invalid)?, None);
        let mail = Mail {
            sent_at: event.time.min(mail.sent_at),
            event_id: Some(event.id.clone()),
            key_hash: event.key.as_deref().map(Inputs::hash_of),
            is_undated: event.is_undated || may_be_a_copy,
            ..mail
        };
        let stored = self.context.store.saga(&key).await?.ok_or(PostError::NoSaga)?;
        let definition = self.catalog.pinned(&stored.definition).await?;
        let saga = Saga::new(stored.run, definition, stored.progress);
        let checked = mail.clone();
        match effort::evaluate(move || saga.clone().check(&checked)).await {
            Err(Unfit::Invalid(cause)) => Err(PostError::Invalid(Kind::Invalid.error(cause))),
            _ => self.post(SagaAddress { key, shard: stored.shard }, mail).await,
        }
    }

    async fn post(self: &Arc<Self>, saga: SagaAddress, mail: Mail) -> Result<(), PostError> {
        self.mailer.write(Letter { to: saga.key.clone(), mail }).await?;
        CrashPoint::SagaMailPosted.reach();
        self.wake(saga, Wakeup::Mail);
        Ok(())
    }
}
