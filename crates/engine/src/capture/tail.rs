//! The tail of the outbox, as this node's routes share it.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use estorno_core::wal::{Next, Slice, Snapshot, Tail};
use tokio::sync::Notify;

#[derive(Clone, Default)]
pub(crate) struct SharedTail(Arc<Mutex<Shared>>);

#[derive(Default)]
struct Shared {
    tail: Tail,
    /// Counts the streams that have ended.
    run: u64,
    readers: Vec<Weak<Notify>>,
}

/// Empties the tail when its stream ends, however that happens.
pub(super) struct Writer<'a>(&'a SharedTail);

impl SharedTail {
    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.0.lock().expect("no panic holds this lock")
    }

    pub fn subscribe(&self, arrived: &Arc<Notify>) {
        let readers = &mut self.lock().readers;
        readers.retain(|reader| reader.strong_count() > 0);
        readers.push(Arc::downgrade(arrived));
    }

    /// Which stream is running, and how far it has come.
    pub fn newest(&self) -> Option<(u64, Arc<Snapshot>)> {
        let shared = self.lock();
        Some((shared.run, shared.tail.newest()?))
    }

    pub fn after(&self, run: u64, read: &Snapshot) -> Next {
        let shared = self.lock();
        if shared.run == run { shared.tail.after(read) } else { Next::InTheTable }
    }

    pub(super) fn writer(&self) -> Writer<'_> {
        Writer(self)
    }
}

impl Writer<'_> {
    pub fn extend(&self, to: Arc<Snapshot>, slice: Option<Slice>) {
        let mut shared = self.0.lock();
        shared.tail.extend(to, slice);
        shared.readers.iter().filter_map(Weak::upgrade).for_each(|reader| reader.notify_one());
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        let mut shared = self.0.lock();
        (shared.tail, shared.run) = (Tail::default(), shared.run + 1);
    }
}
