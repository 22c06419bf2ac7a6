//! Which events' data a saga has copied, so that an erasure can tell whose it is. These field names are a storage format.

use serde::{Deserialize, Serialize};

use crate::{event::Event, json::is_default, limits, text::stable_hash};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inputs {
    /// The id of the event from which a route started the saga.
    #[serde(skip_serializing_if = "is_default")]
    pub start_event: Option<String>,
    /// Of that event's key. It is plain, so SQL can search for it.
    #[serde(skip_serializing_if = "is_default")]
    pub key_hash: Option<String>,
    /// The ids of the events that routes made its signals from.
    #[serde(skip_serializing_if = "is_default")]
    pub signal_events: Vec<String>,
    /// Of those events' keys.
    #[serde(skip_serializing_if = "is_default")]
    pub signal_key_hashes: Vec<String>,
}

impl Inputs {
    pub fn started_by(event: &Event) -> Self {
        Self {
            start_event: Some(event.id.clone()),
            key_hash: event.key.as_deref().map(Self::hash_of),
            ..Self::default()
        }
    }

    pub fn hash_of(key: &str) -> String {
        format!("{:016x}", stable_hash(key.as_bytes()))
    }

    pub fn events(&self) -> impl Iterator<Item = &String> {
        self.start_event.iter().chain(&self.signal_events)
    }

    /// The limit leaves room for a signal to every step, and for repeats.
    pub(crate) fn note_signal(&mut self, event_id: Option<&String>, key_hash: Option<&String>) {
        for (noted, new) in [(&mut self.signal_events, event_id), (&mut self.signal_key_hashes, key_hash)] {
            let has_room = noted.len() < limits::STEPS + limits::DEFERRED;
            noted.extend(new.filter(|new| has_room && !noted.contains(new)).cloned());
        }
    }

    pub fn forget_keys(&mut self) {
        (self.key_hash, self.signal_key_hashes) = (None, Vec::new());
    }
}
