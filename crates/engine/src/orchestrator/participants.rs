//! The limit on calls in flight to each participant.
//!
//! A saga takes a seat before it commits the intent to call, so waiting for one uses no attempt and raises no
//! doubt. A few sagas wait in memory, and the rest in the database.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use estorno_core::{config::Capacity, text::stable_hash};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const WAITING_ROOM: usize = 256;

pub(super) struct Participants {
    capacity: Capacity,
    known: Mutex<HashMap<i64, Arc<Participant>>>,
    seated: Arc<AtomicUsize>,
}

pub(super) struct Participant {
    /// A hash, since its URL may come from a variable, which is never stored.
    pub id: i64,
    calls: Arc<Semaphore>,
    waiting: Arc<AtomicUsize>,
    has_queue: AtomicBool,
    seated: Arc<AtomicUsize>,
}

/// The right to one call.
pub(super) struct Seat {
    pub participant: i64,
    _held: (OwnedSemaphorePermit, Counted),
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
        Self { capacity, known: Mutex::default(), seated: Arc::default() }
    }

    fn known(&self) -> MutexGuard<'_, HashMap<i64, Arc<Participant>>> {
        self.known.lock().expect("no panic holds this lock")
    }

    /// Counts the calls in flight and the sagas in waiting rooms.
    pub fn seated(&self) -> Arc<AtomicUsize> {
        self.seated.clone()
    }

    pub fn named(&self, name: &str) -> Arc<Participant> {
        let id = stable_hash(name.as_bytes()) as i64;
        let new = || Participant {
            id,
            calls: Semaphore::new(self.capacity.concurrency(name)).into(),
            waiting: Arc::default(),
            has_queue: AtomicBool::new(false),
            seated: self.seated(),
        };
        self.known().entry(id).or_insert_with(|| new().into()).clone()
    }

    /// How many more sagas it can take into memory.
    pub fn room(&self, id: i64) -> usize {
        self.known().get(&id).map_or(WAITING_ROOM, |participant| {
            (WAITING_ROOM + participant.calls.available_permits())
                .saturating_sub(participant.waiting.load(Relaxed))
        })
    }

    /// Names those whose queues in the database are longer than their room.
    pub fn set_queues(&self, ids: &[i64]) {
        self.known()
            .values()
            .for_each(|participant| participant.has_queue.store(ids.contains(&participant.id), Relaxed));
    }
}

impl Participant {
    pub fn try_seat(&self) -> Option<Seat> {
        let permit = self.calls.clone().try_acquire_owned().ok()?;
        Some(Seat { participant: self.id, _held: (permit, Counted::new(&self.seated)) })
    }

    /// Only a saga that has had its turn in the database's queue may wait ahead of that queue.
    pub fn has_room(&self, has_queued: bool) -> bool {
        self.waiting.load(Relaxed) < WAITING_ROOM && (has_queued || !self.has_queue.load(Relaxed))
    }

    /// The saga counts as waiting from this call on.
    pub fn seat(&self) -> impl Future<Output = Seat> + use<> {
        let (participant, calls) = (self.id, self.calls.clone());
        let (waiting, seated) = (Counted::new(&self.waiting), Counted::new(&self.seated));
        async move {
            let permit = calls.acquire_owned().await.expect("the semaphore is never closed");
            drop(waiting);
            Seat { participant, _held: (permit, seated) }
        }
    }
}
