//! Notices the messages that a stream removed before they were read. The server moves its consumer past them.

use std::sync::{Arc, Mutex, MutexGuard};

use async_nats::jetstream::{
    consumer,
    stream::{self, RetentionPolicy},
};

use crate::broker::Places;

/// One subject's way through its stream, in the stream's sequences.
pub(super) struct Trail {
    subject: String,
    places: Arc<Places>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    given: u64,
    acknowledged: u64,
    /// The last message that the route got. The server forgets that it is owed, if the stream removes it.
    newest: u64,
    /// The start of the first stretch that was not given, since the last look. It may be other subjects'.
    jump: Option<u64>,
    /// No message has come since a look that found none owed.
    is_idle: bool,
}

fn settled(consumer: &consumer::Info) -> u64 {
    if consumer.num_ack_pending == 0 {
        consumer.delivered.stream_sequence
    } else {
        consumer.ack_floor.stream_sequence
    }
}

fn birth(stream: &stream::Info) -> i128 {
    stream.created.unix_timestamp_nanos()
}

/// Where acknowledgements remove messages, a stream's start says nothing about one subject among several.
fn removed(stream: &stream::Info, subject: &str, from: u64) -> Option<String> {
    let config = &stream.config;
    let first = stream.state.first_sequence;
    let can_tell =
        config.retention == RetentionPolicy::Limits || subject == ">" || config.subjects == [subject];
    (can_tell && from < first).then(|| {
        format!(
            "the stream `{}` removed its messages {from} to {} before they were read",
            config.name,
            first - 1
        )
    })
}

impl Trail {
    /// Reports what was lost since the route last ran. Call it before a missing consumer is made.
    pub async fn resume(
        subject: &str,
        places: &Arc<Places>,
        stream: &stream::Info,
        consumer: Option<&consumer::Info>,
    ) -> Self {
        let trail = Self { subject: subject.to_owned(), places: places.clone(), state: Mutex::default() };
        let stored = places.get::<u64>(subject);
        let of_server = consumer.map(settled);
        // After a crash the stored place is behind, and here the route's own acknowledgements have removed messages since.
        let is_behind = stream.config.retention != RetentionPolicy::Limits
            && places.get::<bool>(&trail.key("open")).is_some();
        if let Some(passed) = if is_behind { stored.max(of_server) } else { stored.or(of_server) } {
            let is_another = consumer.is_none() && places.get(&trail.key("created")) != Some(birth(stream));
            let gap = match is_another || stream.state.last_sequence < passed {
                true => Some(format!(
                    "the stream `{}` was deleted and made again, or has lost its end",
                    stream.config.name
                )),
                false => removed(stream, subject, passed + 1),
            };
            if let Some(gap) = gap {
                places.report_gap(gap).await;
                places.remove(subject);
            }
        }
        places.set(&trail.key("created"), birth(stream));
        places.set(&trail.key("open"), true);
        trail
    }

    pub fn begin(&self, stream: &stream::Info, consumer: &consumer::Info) {
        self.pass(settled(consumer).max(stream.state.first_sequence.saturating_sub(1)));
    }

    pub fn close(&self) {
        self.places.remove(&self.key("open"));
    }

    pub fn give(&self, sequence: u64) {
        let mut state = self.state();
        state.jump = state.jump.or((sequence > state.given + 1).then_some(state.given + 1));
        state.newest = state.newest.max(sequence);
        (state.given, state.is_idle) = (state.given.max(sequence), false);
    }

    /// The stored place stays before a jump that no look has judged yet, so that a crash does not hide it.
    pub fn acknowledge(&self, sequence: u64) {
        let before_jump = {
            let mut state = self.state();
            state.acknowledged = state.acknowledged.max(sequence);
            state.jump.map_or(sequence, |jump| sequence.min(jump - 1))
        };
        self.pass(before_jump);
    }

    /// Nothing up to here is owed.
    fn pass(&self, sequence: u64) {
        let passed = self.places.get(&self.subject).unwrap_or(0).max(sequence);
        self.places.set(&self.subject, passed);
        let mut state = self.state();
        state.given = state.given.max(passed);
    }

    /// It must be taken before the stream is asked, and given to [`Self::look`].
    pub fn take_jump(&self) -> Option<u64> {
        self.state().jump.take()
    }

    /// The consumer must be asked after the stream.
    pub async fn look(&self, jump: Option<u64>, stream: &stream::Info, consumer: &consumer::Info) {
        let is_settled = |state: &State| state.acknowledged >= state.newest;
        let owes_none =
            consumer.num_pending == 0 && consumer.num_ack_pending == 0 && is_settled(&self.state());
        let gap = {
            let mut state = self.state();
            // A reader that waits is given each message at once.
            let was_waiting = std::mem::replace(&mut state.is_idle, owes_none) && owes_none;
            removed(stream, &self.subject, jump.unwrap_or(state.given + 1)).filter(|_| !was_waiting)
        };
        if let Some(gap) = gap {
            self.places.report_gap(gap).await;
            self.pass(stream.state.first_sequence - 1);
        }
        let acknowledged = self.state().acknowledged;
        self.acknowledge(if owes_none { stream.state.last_sequence } else { acknowledged });
    }

    fn key(&self, what: &str) -> String {
        format!("{} {what}", self.subject)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no panic holds this lock")
    }
}
