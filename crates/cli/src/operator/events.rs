//! One event in full, and the repair of deliveries.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use estorno_core::{error::Result, invalid, source::parse_duration, text::one_line};
use estorno_store::{Delivery, DeliveryState, EventFilter};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Operator;
use crate::{
    failure::{Failure, Outcome},
    output::{count, word},
};

/// What a list shows unless it is told otherwise.
pub const NEEDING_ATTENTION: &str = "parked,held,waiting,unrouted";

const UNDELIVERED: [DeliveryState; 4] =
    [DeliveryState::Pending, DeliveryState::Waiting, DeliveryState::Held, DeliveryState::Parked];

#[derive(Serialize, ToSchema)]
#[schema(as = Event)]
pub struct EventReport {
    pub id: String,
    pub topic: String,
    pub key: Option<String>,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub created_at: Timestamp,
    pub content_type: String,
    pub headers: BTreeMap<String, String>,
    pub correlation_id: String,
    pub causation_id: Option<String>,
    pub payload: Option<String>,
    /// In place of `payload`, where that is not UTF-8.
    pub payload_base64: Option<String>,
    /// Why it can never be sent.
    pub defect: Option<String>,
    pub deliveries: Vec<Delivery>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum EventRepair {
    Retry,
    Discard,
    DiscardUnrouted,
    Replay,
    ReplayFiltered,
}

fn states_to_discard<'a>(filter: &EventFilter, named: Option<&'a [DeliveryState]>) -> &'a [DeliveryState] {
    named.unwrap_or(if filter.ids.is_empty() { &[DeliveryState::Parked] } else { &UNDELIVERED })
}

impl Operator {
    pub async fn event(&self, id: &str) -> Outcome<EventReport> {
        let missing = || Failure::Missing(format!("no stored event has the id `{}`", one_line(id)));
        let event = self.store().event(id).await?.ok_or_else(missing)?;
        let filter = EventFilter { ids: vec![id.to_owned()], ..EventFilter::default() };
        let found = self.store().deliveries(&filter, &DeliveryState::ALL, usize::MAX).await?;
        let text = event.payload.as_deref().and_then(|payload| std::str::from_utf8(payload).ok());
        Ok(EventReport {
            payload_base64: event
                .payload
                .as_ref()
                .filter(|_| text.is_none())
                .map(|bytes| BASE64_STANDARD.encode(bytes)),
            payload: text.map(str::to_owned),
            deliveries: found.into_iter().map(|found| found.delivery).collect(),
            headers: event.headers.into_iter().collect(),
            id: event.id,
            topic: event.topic,
            key: event.key,
            kind: event.kind,
            created_at: event.time,
            content_type: event.content_type,
            correlation_id: event.correlation_id,
            causation_id: event.causation_id,
            defect: event.defect.map(|defect| defect.message),
        })
    }

    /// Refuses a discard that would take more events than its operator has seen.
    pub async fn check_discard_takes_at_most(
        &self,
        most: usize,
        filter: &EventFilter,
        states: Option<&[DeliveryState]>,
    ) -> Outcome {
        let states = states_to_discard(filter, states);
        match self.store().deliveries(filter, states, most.saturating_add(1)).await?.len() > most {
            true => Err(Failure::Failed(format!(
                "more than {} match, so none is discarded",
                count(most, "event")
            ))),
            false => Ok(()),
        }
    }

    /// Returns what was done, as a word, and to how many. It fails if that is none.
    pub async fn repair_events(
        &self,
        repair: EventRepair,
        filter: &EventFilter,
        states: Option<&[DeliveryState]>,
    ) -> Outcome<(&'static str, usize)> {
        let store = self.store();
        if states.is_some_and(|states| {
            !matches!(repair, EventRepair::Discard) || !states.iter().all(|state| UNDELIVERED.contains(state))
        }) {
            return Err(Failure::usage(
                "only a discard takes states: any of pending, waiting, held and parked",
            ));
        }
        let (done, wanted, changed) = match repair {
            EventRepair::Retry => ("retried", "held or parked", store.retry_events(filter).await?),
            EventRepair::Replay => ("replayed", "delivered or discarded", store.replay_events(filter).await?),
            EventRepair::ReplayFiltered => ("replayed", "filtered", store.replay_filtered(filter).await?),
            EventRepair::DiscardUnrouted => {
                if let Some(route) = self.new_routes(&self.routes().await?).first() {
                    return Err(Failure::Failed(format!(
                        "the route `{route}` has not run yet, and may match these events: run it first"
                    )));
                }
                ("deleted", "unrouted", store.discard_unrouted(filter).await?)
            }
            EventRepair::Discard => {
                let wanted = match states.is_none() && filter.ids.is_empty() {
                    true => "parked (`--state` chooses others, and `--unrouted` those that match no route)",
                    false => "in a state for that (one that matches no route needs `--unrouted`)",
                };
                ("discarded", wanted, store.discard_events(filter, states_to_discard(filter, states)).await?)
            }
        };
        match changed {
            0 => Err(Failure::Failed(format!(
                "no matching event is {wanted}; `estorno events show ID` tells where one stands"
            ))),
            _ => Ok((done, changed)),
        }
    }
}

/// Any of the states, or `all`, with commas between them.
pub fn parse_states(text: &str) -> Result<Vec<DeliveryState>> {
    let words = DeliveryState::ALL.map(word);
    match text.split(',').all(|name| name == "all" || words.iter().any(|known| known == name)) {
        true => {
            let is_named =
                |state: &DeliveryState| text.split(',').any(|name| name == "all" || name == word(state));
            Ok(DeliveryState::ALL.into_iter().filter(is_named).collect())
        }
        false => Err(invalid!("use all, {}", words.join(", "))),
    }
}

/// It also takes what the console prints, such as `2026-01-31 09:30:00.123 UTC` and `3m 2s ago`.
pub fn parse_time(text: &str) -> Result<Timestamp> {
    let ago = parse_duration(text.trim_end_matches(" ago")).map(|age| Timestamp::now() - age);
    let in_utc = Vec::from_iter(text.split_whitespace().filter(|word| *word != "UTC")).join(" ");
    let time = ago
        .or_else(|_| text.parse())
        .or_else(|_| format!("{in_utc}Z").parse())
        .or_else(|_| format!("{in_utc}T00:00:00Z").parse());
    // Postgres does not go as far back as a `Timestamp`.
    time.map(|time: Timestamp| time.max(Timestamp::UNIX_EPOCH))
        .map_err(|_| invalid!("use a time such as 2026-01-31T00:00:00Z, a day in UTC, or an age such as 2h"))
}
