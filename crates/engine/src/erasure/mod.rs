//! Removing one person's data from this service's database.

mod search;

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use estorno_core::{
    erasure::{Stored, Subject},
    error::Kind,
    invalid,
    leases::saga_work,
    limits,
    text::one_line,
};
use estorno_store::{Amounts, DeliveryState, Erasure, EventFilter, Result, SagaKey, Store};
use jiff::Timestamp;
use serde::Serialize;

pub use self::search::OwedEvent;
use self::search::{AT_ONCE, Found, key_of};

/// How many of each kind a report names.
const NAMED: usize = 20;
/// A saga may commit, or start, while it is being given up.
const TRIES: usize = 20;
/// Another saga of that name may go on failing, and a route may have no node.
const NODES_PATIENCE: Duration = Duration::from_secs(15);
const LOOK_GAP: Duration = Duration::from_millis(250);
const NAME_CHARS: usize = 100;

/// An operator's word to go ahead.
pub struct Consent {
    by: String,
    note: Option<String>,
    gives_up: bool,
}

#[derive(Debug, Serialize, utoipa::ToSchema)]
#[schema(as = ErasureReport)]
pub struct Report {
    /// Null unless it erased.
    pub erasure: Option<Erasure>,
    pub found: Amounts,
    /// Deliveries and delayed events that are still owed.
    pub owed: Named<OwedEvent>,
    pub running: Named<SagaKey>,
    /// Those that it erases.
    pub sagas: Named<SagaKey>,
    /// Those that share a correlation id with the person's data, and may be another's.
    pub left_sagas: Named<SagaKey>,
    /// Those under which it leaves other events alone, for the same reason.
    pub shared_correlation_ids: Named<String>,
    /// There is more than one erasure takes.
    pub has_more: bool,
    /// Where the data may remain.
    pub out_of_reach: Vec<String>,
}

/// A count, and the first few.
#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct Named<T> {
    pub count: usize,
    pub first: Vec<T>,
}

impl<T> FromIterator<T> for Named<T> {
    fn from_iter<I: IntoIterator<Item = T>>(all: I) -> Self {
        let mut all = all.into_iter().fuse();
        let first = Vec::from_iter(all.by_ref().take(NAMED));
        Self { count: first.len() + all.count(), first }
    }
}

impl Consent {
    pub fn new(subject: &Subject, by: &str, note: Option<&str>, gives_up: bool) -> Result<Self> {
        if !(1..=NAME_CHARS).contains(&by.trim().chars().count()) {
            return Err(invalid!(
                "say who erases, in 1 to {NAME_CHARS} characters: `--by`, or `by` over HTTP"
            ));
        }
        let note = limits::checked_note(note)?;
        let names_the_person = |note: &str| {
            note.match_indices(subject.id()).any(|(at, id)| {
                !note[..at].ends_with(char::is_alphanumeric)
                    && !note[at + id.len()..].starts_with(char::is_alphanumeric)
            })
        };
        if note.is_some_and(names_the_person) {
            return Err(invalid!("the note is kept for good, so it must not name whom you erase"));
        }
        Ok(Self { by: one_line(by), note: note.map(one_line), gives_up })
    }
}

impl Report {
    pub fn is_blocked(&self) -> bool {
        self.owed.count + self.running.count > 0
    }

    fn of(store: &Store, found: &Found) -> Self {
        let out_of_reach = [
            "brokers, and the services that were sent the data; run this in each one that has Estorno",
            "your own tables, including a source; Estorno still sends a source's rows that it has yet to read",
            "backups, replicas' archives, logs and traces",
            store.leftovers(),
            "stored answers, signals and sagas that no id links to this person; retention removes them in time",
            "ids, which stay so that a repeat takes effect once: those of events, sagas and correlations, and idempotency keys",
        ];
        let crowded = found.is_crowded.then(|| {
            format!(
                "what only a correlation id links to this person, since over {} events or sagas have that id",
                limits::ERASED
            )
        });
        Self {
            erasure: None,
            found: found.amounts(),
            owed: found.owed.iter().cloned().collect(),
            running: found.running().collect(),
            sagas: found.own.sagas.iter().filter(|saga| !saga.is_erased).map(key_of).collect(),
            left_sagas: found.left_sagas.iter().cloned().collect(),
            shared_correlation_ids: found.shared_correlation_ids.iter().cloned().collect(),
            has_more: found.has_more,
            out_of_reach: crowded.into_iter().chain(out_of_reach.map(str::to_owned)).collect(),
        }
    }
}

/// Says what an erasure would do, and changes nothing.
pub async fn preview(store: &Store, subject: &Subject) -> Result<Report> {
    Ok(Report::of(store, &Found::search(store, subject).await?))
}

/// It changes nothing if something is owed or running, unless `consent` gives that up. After a failure, it can be run again.
pub async fn erase(store: &Store, subject: &Subject, consent: Consent) -> Result<Report> {
    let mut found = settled(store, subject, Found::search(store, subject).await?).await?;
    let report = Report::of(store, &found);
    if found.is_blocked() && !consent.gives_up {
        return Ok(report);
    }
    let mut erasure = Erasure {
        id: uuid::Builder::from_random_bytes(rand::random()).into_uuid().to_string(),
        at: Timestamp::now(),
        by: consent.by,
        note: consent.note,
        named_by: subject.kind().to_owned(),
        amounts: report.found,
        given_up: report.owed.count + report.running.count,
        is_finished: false,
    };
    store.begin_erasure(&erasure).await?;
    for _ in 0..TRIES {
        if found.is_blocked() {
            give_up(store, &found).await?;
            wait_for_nodes(store, &found).await?;
            found = settled(store, subject, found.search_again(store, subject).await?).await?;
        }
    }
    if found.is_blocked() {
        return Err(Kind::Refused.error(
            "new events or sagas keep coming for this person: stop what writes them, and erase again",
        ));
    }
    remove(store, subject, &found).await?;
    store.scrub_files().await.map_err(|error| error.context("the rows are erased, but run this again"))?;
    store.finish_erasure(&erasure.id).await?;
    erasure.is_finished = true;
    Ok(Report { erasure: Some(erasure), has_more: found.has_more, ..report })
}

/// An event that was delivered during a search may have started a saga that the search missed. So if nothing is owed, it looks again.
async fn settled(store: &Store, subject: &Subject, found: Found) -> Result<Found> {
    if found.is_blocked() { Ok(found) } else { found.search_again(store, subject).await }
}

/// What leads to the rest goes last, so that a second run finds all that an interrupted one left.
async fn remove(store: &Store, subject: &Subject, found: &Found) -> Result<()> {
    let (leading, other): (Vec<_>, Vec<_>) =
        found.own.events.iter().cloned().partition(|event| event.key.as_deref() == Some(subject.id()));
    store.erase_answers(&found.rows).await?;
    store.erase_events(&other).await?;
    for saga in found.own.sagas.iter().rev() {
        erase_saga(store, &key_of(saga), true).await?;
    }
    store.erase_events(&leading).await?;
    store.erase_flows(&found.rows).await
}

/// Sagas go first, or one might write its command again.
async fn give_up(store: &Store, found: &Found) -> Result<()> {
    for saga in found.running() {
        erase_saga(store, &saga, false).await?;
    }
    let is_delayed = |stored| matches!(stored, Stored::Scheduled { .. });
    let delayed = found.own.events.iter().filter(|event| is_delayed(event.stored));
    store.cancel_scheduled(&Vec::from_iter(delayed.map(|event| event.id.clone()))).await?;
    // The newest first, or a route would send those behind a parked event as soon as that one was discarded.
    let mut owed = Vec::from_iter(found.owed.iter());
    owed.sort_by_key(|event| std::cmp::Reverse(event.created_at));
    for events in owed.chunks(AT_ONCE) {
        let filter = EventFilter {
            ids: events.iter().map(|event| event.id.clone()).collect(),
            ..EventFilter::default()
        };
        store.discard_events(&filter, &search::OWED).await?;
        if events.iter().any(|event| event.state == DeliveryState::Unrouted.as_str()) {
            store.discard_unrouted(&filter).await?;
        }
    }
    Ok(())
}

/// Until a node learns what was given up, it goes on sending those events, and its row has the last error of those sagas.
async fn wait_for_nodes(store: &Store, given_up: &Found) -> Result<()> {
    let works = HashSet::<_>::from_iter(given_up.running().map(|saga| saga_work(&saga.name)));
    let started = Instant::now();
    let mut is_behind = true;
    while is_behind && started.elapsed() < NODES_PATIENCE {
        let nodes = store.live_roster().await?.nodes;
        let mut troubles = nodes.values().flat_map(|offer| &offer.troubles);
        is_behind = troubles.any(|trouble| works.contains(&trouble.work))
            || (!nodes.is_empty() && store.has_unread_repairs().await?);
        // Also after the last look, for the deliveries that were in flight.
        tokio::time::sleep(LOOK_GAP).await;
    }
    Ok(())
}

async fn erase_saga(store: &Store, key: &SagaKey, is_final: bool) -> Result<()> {
    for _ in 1..TRIES {
        match store.erase_saga(key, is_final).await {
            Err(error) if error.is(Kind::Stale) => {}
            erased => return erased,
        }
    }
    store.erase_saga(key, is_final).await
}
