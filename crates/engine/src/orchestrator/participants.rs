//! The limit on calls in flight to each participant.
//!
//! A saga takes a permit before it commits the intent to call, so waiting for one uses no attempt and raises no
//! doubt. A few sagas wait in memory, and the rest in the database.
//!
//! The retries of each step pass a gate of their own first. However many there are, they then take at most half of
//! the permits and a small part of the node's time, and no first attempt queues behind them.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use estorno_core::{config::Capacity, text::stable_hash};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const WAITING_ROOM: usize = 256;
/// On average, between two retries of one step that fail.
const FAILED_RETRY_GAP: Duration = Duration::from_millis(4);

/// With how long a retry that fails keeps its place there.
type Gate = (Arc<Semaphore>, Duration);

pub(super) struct Participants {
    capacity: Capacity,
    known: Mutex<HashMap<i64, Arc<Participant>>>,
    at_participants: Arc<AtomicUsize>,
}

pub(super) struct Participant {
    /// A hash, since its URL may come from a variable, which is never stored. It is below zero for retries.
    pub id: i64,
    calls: Arc<Semaphore>,
    gate: Option<Gate>,
    waiting: Arc<AtomicUsize>,
    has_queue: AtomicBool,
    at_participants: Arc<AtomicUsize>,
}

/// The right to one call.
pub(super) struct Permit {
    pub participant: i64,
    at_gate: Option<(OwnedSemaphorePermit, Duration)>,
    _held: (OwnedSemaphorePermit, Counted),
}

impl Permit {
    pub fn leave_after_failure(self) {
        if let Some((place, rest)) = self.at_gate {
            tokio::spawn(async move {
                tokio::time::sleep(rest).await;
                drop(place);
            });
        }
    }
}

struct Counted(Arc<AtomicUsize>);

impl Counted {
    fn new(count: &Arc<AtomicUsize>) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Participants {
    pub fn new(capacity: Capacity) -> Self {
        Self { capacity, known: Mutex::default(), at_participants: Arc::default() }
    }

    fn known(&self) -> MutexGuard<'_, HashMap<i64, Arc<Participant>>> {
        self.known.lock().expect("no panic holds this lock")
    }

    /// Counts the calls in flight and the sagas in waiting rooms.
    pub fn at_participants(&self) -> Arc<AtomicUsize> {
        self.at_participants.clone()
    }

    pub fn named(&self, name: &str) -> Arc<Participant> {
        let calls = || Semaphore::new(self.capacity.concurrency(name)).into();
        self.find(id_of(name), || (calls(), None))
    }

    /// The same participant, for the retries of one step.
    pub fn for_retries(&self, name: &str, step: &str) -> Arc<Participant> {
        let calls = self.named(name).calls.clone();
        let places = self.capacity.concurrency(name).div_ceil(2);
        let gate = || (Semaphore::new(places).into(), FAILED_RETRY_GAP * places as u32);
        self.find(!id_of(&format!("{name} {step}")), || (calls, Some(gate())))
    }

    fn find(&self, id: i64, limits: impl FnOnce() -> (Arc<Semaphore>, Option<Gate>)) -> Arc<Participant> {
        let new = || {
            let (calls, gate) = limits();
            let (waiting, has_queue) = Default::default();
            Participant { id, calls, gate, waiting, has_queue, at_participants: self.at_participants() }
                .into()
        };
        self.known().entry(id).or_insert_with(new).clone()
    }

    /// How many more sagas it can take into memory.
    pub fn room(&self, id: i64) -> usize {
        self.known().get(&id).map_or(WAITING_ROOM, |participant| {
            let free = if participant.gate.is_some() { 0 } else { participant.calls.available_permits() };
            (WAITING_ROOM + free).saturating_sub(participant.waiting.load(Relaxed))
        })
    }

    /// Names those whose queues in the database are longer than their room.
    pub fn set_queues(&self, ids: &[i64]) {
        self.known()
            .values()
            .for_each(|participant| participant.has_queue.store(ids.contains(&participant.id), Relaxed));
    }
}

fn id_of(name: &str) -> i64 {
    (stable_hash(name.as_bytes()) >> 1) as i64
}

impl Participant {
    pub fn try_permit(&self) -> Option<Permit> {
        let at_gate = match &self.gate {
            Some((gate, rest)) => Some((gate.clone().try_acquire_owned().ok()?, *rest)),
            None => None,
        };
        let permit = self.calls.clone().try_acquire_owned().ok()?;
        Some(Permit { participant: self.id, at_gate, _held: (permit, Counted::new(&self.at_participants)) })
    }

    /// Only a saga that has had its turn in the database's queue may wait ahead of that queue.
    pub fn has_room(&self, has_queued: bool) -> bool {
        self.waiting.load(Relaxed) < WAITING_ROOM && (has_queued || !self.has_queue.load(Relaxed))
    }

    /// The saga counts as waiting from this call on.
    pub fn permit(&self) -> impl Future<Output = Permit> + use<> {
        let participant = self.id;
        let calls = self.calls.clone();
        let gate = self.gate.clone();
        let waiting = Counted::new(&self.waiting);
        let at_participants = Counted::new(&self.at_participants);
        let enter = async |room: Arc<Semaphore>| room.acquire_owned().await.expect("it is never closed");
        async move {
            let at_gate = match gate {
                Some((gate, rest)) => Some((enter(gate).await, rest)),
                None => None,
            };
            let permit = enter(calls).await;
            drop(waiting);
            Permit { participant, at_gate, _held: (permit, at_participants) }
        }
    }
}
