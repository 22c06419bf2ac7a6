//! Which events and sagas hold one person's data.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;

use crate::{
    error::Result,
    invalid,
    saga::{Inputs, NONCE_LENGTH, Phase, Place, check_id},
    text::{normalized, one_line},
};

/// What stands for erased JSON. It is stored, and the SQL of `saga_start` knows it.
pub const ERASED_JSON: &str = r#"{"estorno_erased":true}"#;
/// The content type of an erased event. It is stored.
pub const ERASED_TYPE: &str = "application/x-estorno-erased";

/// What names the person.
#[derive(Debug, Clone, PartialEq)]
pub enum Subject {
    Key(String),
    Correlation(String),
    Saga { name: String, id: String },
}

impl Subject {
    /// `saga` is `NAME/ID`.
    pub fn one_of(key: Option<&str>, correlation_id: Option<&str>, saga: Option<&str>) -> Result<Self> {
        let subject = match (key, correlation_id, saga) {
            (Some(key), None, None) => Self::Key(key.to_owned()),
            (None, Some(id), None) => Self::Correlation(id.to_owned()),
            (None, None, Some(saga)) => {
                let unfit =
                    || invalid!("write a saga as NAME/ID, such as `order/42`, and not `{}`", one_line(saga));
                let (name, id) = saga.split_once('/').ok_or_else(unfit)?;
                check_id(id)?;
                Self::Saga { name: normalized(name), id: id.to_owned() }
            }
            _ => return Err(invalid!("give exactly one of a key, a correlation id and a saga")),
        };
        if subject.id().is_empty() {
            Err(invalid!("the key or correlation id is empty"))
        } else {
            Ok(subject)
        }
    }

    pub fn id(&self) -> &str {
        let (Self::Key(id) | Self::Correlation(id) | Self::Saga { id, .. }) = self;
        id
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Key(_) => "key",
            Self::Correlation(_) => "correlation_id",
            Self::Saga { .. } => "saga",
        }
    }
}

/// Where an event is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Stored {
    Outbox {
        seq: i64,
    },
    Scheduled {
        seq: i64,
    },
    /// A broker's message that a route has set aside.
    Held {
        route: i64,
        position: i64,
    },
}

#[derive(Debug, Clone)]
pub struct LinkedEvent {
    pub stored: Stored,
    pub id: String,
    pub key: Option<String>,
    pub correlation_id: String,
    pub causation_id: Option<String>,
    pub created_at: Timestamp,
}

#[derive(Debug, Clone)]
pub struct LinkedSaga {
    pub name: String,
    pub id: String,
    pub nonce: String,
    pub correlation_id: String,
    pub started_at: Timestamp,
    pub steps: usize,
    pub inputs: Inputs,
    pub has_ended: bool,
    pub is_erased: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Linked {
    pub events: Vec<LinkedEvent>,
    pub sagas: Vec<LinkedSaga>,
    /// More than these share their correlation ids.
    pub is_partial: bool,
}

/// The nonce of the saga that made this id, if one did.
fn nonce_in(id: &str) -> &str {
    id.get(..NONCE_LENGTH).unwrap_or_default()
}

impl LinkedEvent {
    /// Those of the sagas that may have written it, or the event that it answers.
    fn nonces(&self) -> impl Iterator<Item = &str> {
        [&self.id].into_iter().chain(&self.causation_id).map(|id| nonce_in(id))
    }

    fn is_from(&self, nonces: &HashSet<&str>) -> bool {
        self.nonces().any(|nonce| nonces.contains(nonce))
    }
}

/// What some sagas have written and copied.
#[derive(Default)]
struct Traces<'a> {
    nonces: HashSet<&'a str>,
    inputs: HashSet<&'a String>,
}

impl<'a> Traces<'a> {
    fn of(sagas: impl IntoIterator<Item = &'a LinkedSaga>) -> Self {
        let mut traces = Self::default();
        sagas.into_iter().for_each(|saga| traces.add(saga));
        traces
    }

    fn add(&mut self, saga: &'a LinkedSaga) {
        self.nonces.insert(&saga.nonce);
        self.inputs.extend(saga.inputs.events());
    }

    fn cover(&self, event: &LinkedEvent) -> bool {
        self.inputs.contains(&event.id) || event.is_from(&self.nonces)
    }
}

impl LinkedSaga {
    /// The ids that its steps' commands have or had, which their replies name. Those of items are left out.
    pub fn command_ids(&self) -> impl Iterator<Item = String> {
        (0..self.steps).flat_map(|step| {
            [Phase::Action, Phase::Compensate].map(|phase| Place::from(step).call_key(&self.nonce, phase))
        })
    }
}

impl Linked {
    pub fn correlation_ids(&self) -> Vec<String> {
        let of_sagas = self.sagas.iter().map(|saga| &saga.correlation_id);
        self.events.iter().map(|event| &event.correlation_id).chain(of_sagas).cloned().collect()
    }

    /// Splits what is linked to the subject into what is the subject's, and the rest. One correlation id may cover many
    /// people, as that of an import does, so in doubt a thing belongs to the rest. The sagas with a nonce in `taken` are
    /// known to be the subject's.
    pub fn split(&self, subject: &Subject, taken: &HashSet<String>) -> (Self, Self) {
        let key = match subject {
            Subject::Correlation(_) => return (self.clone(), Self::default()),
            Subject::Key(key) => Some(key),
            Subject::Saga { .. } => None,
        };
        let key_hash = key.map(|key| Inputs::hash_of(key));
        // Order 7 need not be customer 7's. Its events have that key all the same.
        let is_namesake = |saga: &LinkedSaga| {
            Some(&saga.id) == key && saga.inputs.key_hash.is_some() && saga.inputs.key_hash != key_hash
        };
        let namesakes = Traces::of(self.sagas.iter().filter(|saga| is_namesake(saga)));
        let has_the_key =
            |event: &LinkedEvent| key.is_some() && event.key.as_ref() == key && !namesakes.cover(event);
        let all = Traces::of(&self.sagas);
        let private = self.private_correlation_ids(has_the_key);
        let by_id = HashMap::<_, _>::from_iter(self.events.iter().map(|event| (&event.id, event)));

        // So that a saga comes after the one whose event started it.
        let mut sagas = Vec::from_iter(&self.sagas);
        sagas.sort_by_key(|saga| saga.started_at);
        let (mut own, mut about) = (Traces::default(), HashSet::new());
        for saga in sagas {
            let is_named = match subject {
                Subject::Saga { name, id } => (&saga.name, &saga.id) == (name, id),
                _ => saga.inputs.key_hash == key_hash || (Some(&saga.id) == key && !is_namesake(saga)),
            };
            let start_event = saga.inputs.start_event.as_ref();
            let follows = match start_event {
                Some(id) => {
                    own.nonces.contains(nonce_in(id))
                        || by_id.get(id).is_some_and(|event| has_the_key(event) || event.is_from(&own.nonces))
                }
                None => private.contains(&*saga.correlation_id),
            };
            // Its start event has the key because a namesake wrote or took it.
            let is_a_namesakes = start_event.is_some_and(|id| {
                namesakes.nonces.contains(nonce_in(id))
                    || by_id.get(id).is_some_and(|event| namesakes.cover(event))
            });
            if follows || (is_named && !is_a_namesakes) || taken.contains(&saga.nonce) {
                own.add(saga);
                about.insert((&saga.correlation_id, Some(&saga.id)));
            }
        }
        let is_own = |event: &LinkedEvent| {
            has_the_key(event)
                || own.cover(event)
                || (about.contains(&(&event.correlation_id, event.key.as_ref())) && !all.cover(event))
        };
        let (events, other_events) = self.events.iter().cloned().partition(is_own);
        let (sagas, other_sagas) =
            self.sagas.iter().cloned().partition(|saga| own.nonces.contains(&*saga.nonce));
        (Self { events, sagas, ..*self }, Self { events: other_events, sagas: other_sagas, ..*self })
    }

    /// Those that an event of the key names, with no sign of another person: no event of another key, but for those
    /// that sagas wrote under their own ids, and one saga id among the sagas that no route started.
    fn private_correlation_ids(&self, has_the_key: impl Fn(&LinkedEvent) -> bool) -> HashSet<&str> {
        if self.is_partial {
            return HashSet::new();
        }
        let saga_ids = HashMap::<_, _>::from_iter(self.sagas.iter().map(|saga| (&*saga.nonce, &saga.id)));
        let is_anothers = |event: &&LinkedEvent| {
            let has_its_sagas_id =
                event.nonces().any(|nonce| saga_ids.get(nonce).copied() == event.key.as_ref());
            event.key.is_some() && !has_the_key(event) && !has_its_sagas_id
        };
        let named = self.events.iter().filter(|event| has_the_key(event) && event.correlation_id != event.id);
        let mut private = HashSet::from_iter(named.map(|event| &*event.correlation_id));
        for event in self.events.iter().filter(is_anothers) {
            private.remove(&*event.correlation_id);
        }
        let mut ids = HashMap::new();
        for saga in self.sagas.iter().filter(|saga| saga.inputs.start_event.is_none()) {
            if *ids.entry(&saga.correlation_id).or_insert(&saga.id) != &saga.id {
                private.remove(&*saga.correlation_id);
            }
        }
        private
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An id that starts with a capital stands for one that the saga of that letter made.
    fn id(short: &str) -> String {
        if short.starts_with(char::is_uppercase) {
            short[..1].repeat(NONCE_LENGTH - 1) + short
        } else {
            short.into()
        }
    }

    /// Each event is `id key` or `id key cause`. Each saga is `letter name/id`, and then its start event and its signals' events.
    fn taken(subject: &str, events: &[&str], sagas: &[&str]) -> String {
        let event = |text: &&str| {
            let words = Vec::from_iter(text.split(' '));
            LinkedEvent {
                stored: Stored::Outbox { seq: 0 },
                id: id(words[0]),
                key: Some(words[1].into()),
                correlation_id: "import".into(),
                causation_id: words.get(2).map(|cause| id(cause)),
                created_at: Timestamp::UNIX_EPOCH,
            }
        };
        let saga = |text: &&str| {
            let words = Vec::from_iter(text.split([' ', '/']));
            let mut inputs = words[3..].iter().map(|event| id(event));
            let start_key = words
                .get(3)
                .and_then(|id| events.iter().find_map(|event| event.strip_prefix(id)?.split(' ').nth(1)));
            LinkedSaga {
                name: words[1].into(),
                id: words[2].into(),
                nonce: id(words[0]),
                correlation_id: "import".into(),
                started_at: Timestamp::UNIX_EPOCH,
                steps: 0,
                inputs: Inputs {
                    start_event: inputs.next(),
                    key_hash: start_key.map(Inputs::hash_of),
                    signal_events: inputs.collect(),
                    ..Inputs::default()
                },
                has_ended: true,
                is_erased: false,
            }
        };
        let [key, name] = [false, true].map(|is_saga| (subject.contains('/') == is_saga).then_some(subject));
        let all = Linked {
            events: events.iter().map(event).collect(),
            sagas: sagas.iter().map(saga).collect(),
            is_partial: false,
        };
        let (Linked { events, sagas, .. }, _) =
            all.split(&Subject::one_of(key, None, name).unwrap(), &HashSet::new());
        let events =
            events.iter().map(|event| event.id.get(NONCE_LENGTH - 1..).unwrap_or(&event.id).to_owned());
        Vec::from_iter(sagas.iter().map(|saga| format!("{}/{}", saga.name, saga.id)).chain(events)).join(" ")
    }

    #[test]
    fn a_key_takes_the_sagas_that_its_events_started_and_all_that_follows_from_them() {
        let events = ["e1 ana", "e2 rui", "A-0 o1", "r1 x A-0", "B-0 o2", "A-end o1", "paid z", "shipped o1"];
        let sagas = ["A order/o1 e1 paid", "B order/o2 e2", "C mail/m A-end"];
        assert_eq!(taken("ana", &events, &sagas), "order/o1 mail/m e1 A-0 r1 A-end paid shipped");
        assert_eq!(taken("order/o2", &events, &sagas), "order/o2 e2 B-0");
    }

    #[test]
    fn a_saga_that_no_route_started_is_taken_only_if_nobody_else_shares_its_correlation_id() {
        assert_eq!(taken("ana", &["e1 ana", "A-0 o1"], &["A order/o1"]), "order/o1 e1 A-0");
        assert_eq!(taken("ana", &["e1 ana", "e2 rui"], &["A order/o1"]), "e1");
        assert_eq!(taken("ana", &["e1 ana"], &["A refund/ana", "B refund/rui"]), "refund/ana e1");
    }

    #[test]
    fn a_saga_that_serves_many_people_loses_only_the_command_of_the_key() {
        assert_eq!(taken("ana", &["A-0.0 ana", "A-0.1 rui"], &["A payroll/jan"]), "A-0.0");
        let sagas = ["A payroll/jan", "B payout/ana A-0.0", "C payout/rui A-0.1"];
        assert_eq!(taken("ana", &["A-0.0 ana", "A-0.1 rui"], &sagas), "payout/ana A-0.0");
    }

    #[test]
    fn a_customer_and_an_order_with_one_number_are_told_apart() {
        let events = ["e1 7", "e2 8", "e3 9", "C-0 7", "paid 7", "C-end 7"];
        let sagas = ["A order/8 e1", "B order/500 e2", "C order/7 e3 paid", "D mail/m C-end"];
        assert_eq!(taken("7", &events, &sagas), "order/8 e1");
    }

    #[test]
    fn a_saga_leaves_the_events_of_its_namesakes() {
        assert_eq!(taken("order/7", &["A-0 7", "B-0 7", "7 yan"], &["A order/7", "B gift/7"]), "order/7 A-0");
    }
}
