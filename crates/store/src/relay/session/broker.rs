//! What a route from a broker stores beside its held messages.

use std::collections::BTreeMap;

use estorno_core::{error::Result, event::Event, text::stable_hash};
use jiff::Timestamp;

use super::state::RouteSession;

/// Within every database's limit on parameters.
const IDS_AT_ONCE: usize = 2000;

impl RouteSession {
    /// The `seq` for the next message that the broker gives.
    pub async fn next_message_number(&self) -> Result<i64> {
        self.store.next_message_number(self.owner.id).await
    }

    /// Whether the route has set aside fewer events than this.
    pub async fn holds_fewer_than(&self, events: usize) -> Result<bool> {
        self.store.holds_fewer_than(self.owner.id, events).await
    }

    pub async fn note_backlog(&self, messages: u64) -> Result<()> {
        self.store.set_backlog(self.owner, messages as usize).await
    }

    pub async fn note_places(&mut self, places: BTreeMap<String, String>, gap: Option<&str>) -> Result<()> {
        self.store.set_places(self.owner, &places, gap).await?;
        self.places = places;
        Ok(())
    }

    pub async fn note_caught_up(&self, time: Timestamp) -> Result<()> {
        self.store.set_caught_up(self.owner, time).await
    }

    /// CloudEvents makes an id unique only within its source. So the first producer to send an id to a destination
    /// keeps it, and another producer's event gets a suffix. A repeat gets the same suffix.
    pub async fn keep_ids_apart(&self, destination: &str, events: &mut [&mut Event]) -> Result<()> {
        for events in events.chunks_mut(IDS_AT_ONCE) {
            let producers =
                events.iter().rev().filter_map(|event| Some((&*event.id, event.source.as_deref()?)));
            let firsts = self.store.claim_ids(destination, &producers.collect()).await?;
            for event in events {
                let Some(source) = &event.source else { continue };
                if firsts.get(&event.id).is_some_and(|first| first != source) {
                    let id = format!("{}-{:016x}", event.id, stable_hash(source.as_bytes()));
                    if event.correlation_id == event.id {
                        event.correlation_id.clone_from(&id);
                    }
                    event.id = id;
                }
            }
        }
        Ok(())
    }
}
