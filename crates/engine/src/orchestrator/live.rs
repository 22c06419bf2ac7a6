//! The sagas that this node has in memory. Each has one task at most.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering},
    },
};

use estorno_store::{SagaKey, StoredSaga};
use tokio::sync::{Notify, watch};

/// The rest wait in the database.
pub(super) const LIMIT: usize = 512;

type Ending = Option<Arc<StoredSaga>>;

#[derive(Default)]
pub(super) struct Live {
    sagas: Mutex<HashMap<SagaKey, watch::Receiver<Ending>>>,
    has_backlog: AtomicBool,
    half_empty: Notify,
}

/// A task's right to run one saga.
pub(super) struct Slot {
    live: Arc<Live>,
    pub key: SagaKey,
    ending: watch::Sender<Ending>,
}

impl Live {
    fn sagas(&self) -> MutexGuard<'_, HashMap<SagaKey, watch::Receiver<Ending>>> {
        self.sagas.lock().expect("no panic holds this lock")
    }

    /// `None` if the saga is live already, or there is no room.
    pub fn admit(self: &Arc<Self>, key: SagaKey) -> Option<Slot> {
        let mut sagas = self.sagas();
        let has_room = sagas.len() < LIMIT;
        let Entry::Vacant(entry) = sagas.entry(key.clone()) else { return None };
        has_room.then(|| {
            let (ending, waiters) = watch::channel(None);
            entry.insert(waiters);
            Slot { live: self.clone(), key, ending }
        })
    }

    /// A new saga does not overtake those that wait in the database.
    pub fn admit_new(self: &Arc<Self>, key: SagaKey) -> Option<Slot> {
        if self.has_backlog.load(Ordering::Relaxed) { None } else { self.admit(key) }
    }

    pub fn set_backlog(&self, has_backlog: bool) {
        self.has_backlog.store(has_backlog, Ordering::Relaxed);
    }

    pub async fn room_for_backlog(&self) {
        self.half_empty.notified().await;
    }

    /// `None` if the saga is not live, or leaves memory before it ends.
    pub async fn ended(&self, key: &SagaKey) -> Ending {
        let mut ending = self.sagas().get(key)?.clone();
        ending.wait_for(Option::is_some).await.ok()?.clone()
    }
}

impl Slot {
    pub fn announce_end(&self, saga: Arc<StoredSaga>) {
        self.ending.send_replace(Some(saga));
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut sagas = self.live.sagas();
        sagas.remove(&self.key);
        if sagas.len() == LIMIT / 2 && self.live.has_backlog.load(Ordering::Relaxed) {
            self.live.half_empty.notify_one();
        }
    }
}
