//! Following the links from a key, a correlation id or a saga to all that is stored about it.

use std::collections::{BTreeSet, HashSet};

use estorno_core::{
    erasure::{Linked, LinkedEvent, LinkedSaga, Stored, Subject},
    error::Kind,
    limits,
    text::{hint, one_line},
};
use estorno_store::{Amounts, DeliveryState, EventFilter, Link, LinkedRows, Result, SagaKey, Store};
use jiff::Timestamp;
use serde::Serialize;

pub(super) const AT_ONCE: usize = 500;
pub(super) const OWED: [DeliveryState; 5] = [
    DeliveryState::Pending,
    DeliveryState::Waiting,
    DeliveryState::Held,
    DeliveryState::Parked,
    DeliveryState::Unrouted,
];

#[derive(Debug, Clone, Serialize, utoipa::ToSchema)]
pub struct OwedEvent {
    pub id: String,
    pub route: Option<String>,
    /// That of its delivery, or `delayed`.
    pub state: &'static str,
    #[serde(skip)]
    pub(super) created_at: Option<Timestamp>,
}

#[derive(Default)]
pub(super) struct Found {
    pub own: Linked,
    pub rows: LinkedRows,
    pub owed: Vec<OwedEvent>,
    pub left_sagas: Vec<SagaKey>,
    pub shared_correlation_ids: BTreeSet<String>,
    pub has_more: bool,
    /// A correlation id has more than a search reads.
    pub is_crowded: bool,
    correlation_ids: BTreeSet<String>,
}

/// What a search has met so far, whether or not it is the subject's.
struct Search<'a> {
    store: &'a Store,
    all: Linked,
    sagas: BTreeSet<SagaKey>,
    correlation_ids: BTreeSet<String>,
    /// The nonces of the sagas whose own events have been read.
    followed: HashSet<String>,
    has_more: bool,
    /// It left unread something that has one of the correlation ids, and is not erased.
    has_more_correlated: bool,
}

impl Search<'_> {
    /// Says whether there were more than it read.
    async fn add_events(&mut self, link: Link, values: &[String]) -> Result<bool> {
        let events = self.store.linked_events(link, values, limits::ERASED).await?;
        let has_more = events.len() >= limits::ERASED;
        let mut known = HashSet::<_>::from_iter(self.all.events.iter().map(|event| event.stored));
        self.all.events.extend(events.into_iter().filter(|event| known.insert(event.stored)));
        Ok(has_more)
    }

    /// With the events that they copied. Says whether there may be more.
    async fn add_sagas(&mut self, keys: Vec<SagaKey>) -> Result<bool> {
        let mut inputs = Vec::new();
        for key in &keys {
            if self.sagas.insert(key.clone())
                && let Some(saga) = self.store.linked_saga(key).await?
            {
                inputs.extend(saga.inputs.events().cloned());
                self.all.sagas.push(saga);
            }
        }
        for ids in inputs.chunks(limits::ERASED) {
            self.add_events(Link::Id, ids).await?;
        }
        Ok(keys.len() >= limits::ERASED)
    }

    /// Says whether any id was new.
    async fn follow_correlation_ids(&mut self, ids: impl IntoIterator<Item = String>) -> Result<bool> {
        let new = Vec::from_iter(ids.into_iter().filter(|id| self.correlation_ids.insert(id.clone())));
        let mut sagas = Vec::new();
        for ids in new.chunks(AT_ONCE) {
            let room = limits::ERASED.saturating_sub(sagas.len());
            sagas.extend(self.store.linked_sagas(&[], ids, room).await?.into_iter().map(|(key, _)| key));
        }
        if sagas.len() >= limits::ERASED {
            // Erased sagas keep their correlation id, so they would crowd out the rest in every later run.
            self.all.is_partial = true;
            sagas = self.store.unerased_sagas(&new, limits::ERASED).await?;
        }
        self.has_more_correlated |=
            self.add_sagas(sagas).await? | self.add_events(Link::Correlation, &new).await?;
        self.all.is_partial |= self.has_more_correlated;
        Ok(!new.is_empty())
    }

    /// Adds what these sagas wrote, and the replies, which need no correlation id. Says whether any saga was new.
    async fn follow_sagas(&mut self, sagas: &[LinkedSaga]) -> Result<bool> {
        let new = Vec::from_iter(sagas.iter().filter(|saga| self.followed.insert(saga.nonce.clone())));
        let mut ids = BTreeSet::new();
        for saga in &new {
            ids.extend(self.store.ids_made_by(&saga.nonce).await?.into_iter().chain(saga.command_ids()));
        }
        for ids in Vec::from_iter(ids).chunks(limits::ERASED) {
            self.has_more |=
                self.add_events(Link::Id, ids).await? | self.add_events(Link::Causation, ids).await?;
        }
        Ok(!new.is_empty())
    }
}

impl Found {
    pub async fn search(store: &Store, subject: &Subject) -> Result<Self> {
        Self::default().search_again(store, subject).await
    }

    /// It remembers the sagas and correlation ids, since giving work up may remove what led to them.
    pub async fn search_again(self, store: &Store, subject: &Subject) -> Result<Self> {
        let mut search = Search {
            store,
            all: Linked::default(),
            sagas: BTreeSet::new(),
            correlation_ids: BTreeSet::new(),
            followed: HashSet::new(),
            has_more: false,
            has_more_correlated: false,
        };
        search.add_sagas(self.own.sagas.iter().map(key_of).collect()).await?;
        let id = [subject.id().to_owned()];
        let flows = match subject {
            Subject::Key(key) => {
                let with_the_id = store.linked_sagas(&id, &[], limits::ERASED).await?;
                search.add_sagas(with_the_id.into_iter().map(|(key, _)| key).collect()).await?;
                search.has_more = search.add_events(Link::Key, &id).await?
                    | search.add_sagas(store.sagas_that_copied(key, limits::ERASED).await?).await?;
                store.flows_of_key(key).await?
            }
            Subject::Correlation(_) => id.to_vec(),
            Subject::Saga { name, id } => {
                search.add_sagas(vec![existing_saga(store, name, id).await?]).await?;
                Vec::new()
            }
        };
        search.follow_correlation_ids(self.correlation_ids.into_iter().chain(flows.clone())).await?;

        // Each round follows what is the subject's so far.
        let taken = HashSet::from_iter(self.own.sagas.into_iter().map(|saga| saga.nonce));
        let (own, others) = loop {
            let (own, others) = search.all.split(subject, &taken);
            let has_new_ids = !matches!(subject, Subject::Correlation(_))
                && search.follow_correlation_ids(own.correlation_ids()).await?;
            // Who else shares those ids decides which sagas are the subject's.
            if !has_new_ids && !search.follow_sagas(&own.sagas).await? {
                break (own, others);
            }
        };
        let other_sagas = others.sagas.iter().filter(|saga| !saga.is_erased);
        let shared_correlation_ids =
            BTreeSet::from_iter(others.events.iter().map(|event| event.correlation_id.clone()));
        let of_others = HashSet::<_>::from_iter(other_sagas.clone().map(|saga| &saga.correlation_id));
        let unshared = search.correlation_ids.difference(&shared_correlation_ids);
        let unshared = unshared.filter(|id| !own.is_partial && !of_others.contains(id));
        let flows = Vec::from_iter(unshared.cloned().chain(flows));
        // All that has the subject's own correlation id is the subject's, so another erasure gets the rest.
        let is_correlation = matches!(subject, Subject::Correlation(_));
        Ok(Self {
            rows: store.linked_rows(&own, subject.id(), &flows).await?,
            owed: owed(store, &own.events).await?,
            left_sagas: other_sagas.map(key_of).collect(),
            shared_correlation_ids,
            has_more: search.has_more || (search.has_more_correlated && is_correlation),
            is_crowded: own.is_partial && !is_correlation,
            correlation_ids: search.correlation_ids,
            own,
        })
    }

    pub fn running(&self) -> impl Iterator<Item = SagaKey> {
        self.own.sagas.iter().filter(|saga| !saga.has_ended).map(key_of)
    }

    pub fn is_blocked(&self) -> bool {
        !self.owed.is_empty() || self.running().next().is_some()
    }

    pub fn amounts(&self) -> Amounts {
        let mut amounts = Amounts {
            sagas: self.own.sagas.iter().filter(|saga| !saga.is_erased).count(),
            strays: self.rows.strays.len(),
            stored_answers: self.rows.steps.len() + self.rows.keys.len(),
            flows: self.rows.flows.len(),
            ..Amounts::default()
        };
        for event in &self.own.events {
            *match event.stored {
                Stored::Outbox { .. } => &mut amounts.events,
                Stored::Scheduled { .. } => &mut amounts.delayed_events,
                Stored::Held { .. } => &mut amounts.held_messages,
            } += 1;
        }
        amounts
    }
}

pub(super) fn key_of(saga: &LinkedSaga) -> SagaKey {
    SagaKey { name: saga.name.clone(), id: saga.id.clone() }
}

/// A mistyped name must not pass for a person with no data.
async fn existing_saga(store: &Store, name: &str, id: &str) -> Result<SagaKey> {
    let key = SagaKey { name: name.to_owned(), id: id.to_owned() };
    if store.linked_saga(&key).await?.is_some() {
        return Ok(key);
    }
    let names = store.saga_names().await?;
    Err(Kind::NotFound.error(match names.contains(&key.name) {
        true => {
            format!("there is no saga `{name}` with the id `{}`; retention may have deleted it", one_line(id))
        }
        false => format!(
            "no stored saga is named `{}`; {}",
            one_line(name),
            hint(name, names.iter().map(String::as_str))
        ),
    }))
}

async fn owed(store: &Store, events: &[LinkedEvent]) -> Result<Vec<OwedEvent>> {
    let (delayed, written): (Vec<_>, Vec<_>) =
        events.iter().partition(|event| matches!(event.stored, Stored::Scheduled { .. }));
    let mut owed = Vec::new();
    let ids = Vec::from_iter(BTreeSet::from_iter(written.into_iter().map(|event| event.id.clone())));
    for ids in ids.chunks(AT_ONCE) {
        let filter = EventFilter { ids: ids.into(), ..EventFilter::default() };
        owed.extend(store.deliveries(&filter, &OWED, AT_ONCE * limits::ROUTES).await?.into_iter().map(
            |event| OwedEvent {
                id: event.id,
                route: event.delivery.route,
                state: event.delivery.state.as_str(),
                created_at: event.created_at,
            },
        ));
    }
    let delayed = delayed.into_iter().map(|event| OwedEvent {
        id: event.id.clone(),
        route: None,
        state: "delayed",
        created_at: None,
    });
    Ok(owed.into_iter().chain(delayed).collect())
}
