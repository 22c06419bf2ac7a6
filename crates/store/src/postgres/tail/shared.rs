//! One node's tail: the WAL's reader writes it, and each route reads it at its own pace.

use std::{
    sync::{Arc, Mutex, MutexGuard, Weak},
    time::{Duration, Instant},
};

use estorno_core::{event::Event, relay::Room};
use tokio::sync::Notify;

use super::{
    slices::{Next, Slice, Slices},
    snapshot::Snapshot,
};
use crate::{
    postgres::cursor::{self, Snapshots, snapshots},
    relay::{Cursor, Recent, Tail},
};

/// A silent WAL may be far behind, or cut off, so a route still reads the table this often.
const LONGEST_SILENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub(crate) struct SharedTail(Arc<Mutex<Shared>>);

#[derive(Default)]
struct Shared {
    slices: Slices,
    /// Counts the streams that have ended.
    stream: u64,
    readers: Vec<Weak<Notify>>,
}

impl SharedTail {
    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.0.lock().expect("no panic holds this lock")
    }

    pub fn reader(&self) -> TailReader {
        TailReader { tail: self.clone(), read: None, newest: None, heard: Instant::now() }
    }

    pub fn writer(&self) -> TailWriter {
        TailWriter(self.clone())
    }
}

/// Empties the tail when its stream ends, however that happens.
pub(crate) struct TailWriter(SharedTail);

impl TailWriter {
    pub fn extend(&self, to: Arc<Snapshot>, slice: Option<Slice>) {
        let mut shared = self.0.lock();
        shared.slices.extend(to, slice);
        shared.readers.iter().filter_map(Weak::upgrade).for_each(|reader| reader.notify_one());
    }
}

impl Drop for TailWriter {
    fn drop(&mut self) {
        let mut shared = self.0.lock();
        (shared.slices, shared.stream) = (Slices::default(), shared.stream + 1);
    }
}

/// A stream's number, and a snapshot in it.
type Place = (u64, Arc<Snapshot>);

pub(crate) struct TailReader {
    tail: SharedTail,
    /// The route has read all that this sees. `None` while it reads the table.
    read: Option<Place>,
    /// How far the stream had come before the route's last read of the table.
    newest: Option<Place>,
    heard: Instant,
}

impl Tail for TailReader {
    fn subscribe(&self, arrived: &Arc<Notify>) {
        let readers = &mut self.tail.lock().readers;
        readers.retain(|reader| reader.strong_count() > 0);
        readers.push(Arc::downgrade(arrived));
    }

    fn read(&mut self, mut room: Room, is_owed: &mut dyn FnMut(&Event) -> bool) -> Option<Recent> {
        let (stream, read) = self.read.as_mut()?;
        let mut recent = Recent::default();
        loop {
            let next = match self.tail.lock() {
                shared if shared.stream == *stream => shared.slices.after(read),
                _ => Next::InTheTable,
            };
            match next {
                Next::Slice(slice) if slice.events.is_empty() => *read = slice.to.clone(),
                Next::Slice(slice) if slice.events.len() <= room.events && room.bytes > 0 => {
                    let window = Cursor::within(
                        Snapshots { done: read.text().into(), open: slice.to.text().into() },
                        0,
                    );
                    let owed = slice
                        .events
                        .iter()
                        .filter(|(transaction, event)| !read.sees(*transaction) && is_owed(event));
                    recent.events.extend(owed.map(|(_, event)| (event.clone(), window.at(event.seq))));
                    recent.end = Some(cursor::after(slice.to.text()));
                    room = Room {
                        events: room.events - slice.events.len(),
                        bytes: room.bytes.saturating_sub(slice.bytes),
                    };
                    (*read, self.heard) = (slice.to.clone(), Instant::now());
                }
                Next::CaughtUp => return Some(recent).filter(|_| self.heard.elapsed() < LONGEST_SILENCE),
                _ => return recent.end.is_some().then_some(Recent { has_more: true, ..recent }),
            }
        }
    }

    fn leave(&mut self) {
        let shared = self.tail.lock();
        (self.read, self.newest) = (None, shared.slices.newest().map(|newest| (shared.stream, newest)));
    }

    fn rejoin(&mut self, cursor: &Cursor, was_idle: bool) {
        self.heard = Instant::now();
        self.read = self.newest.take().and_then(|(stream, newest)| {
            let own = Snapshot::parse(&snapshots(cursor).open)?;
            // A poll that finds nothing keeps its old snapshot, and shows that any from before the poll is as good.
            Some((stream, if was_idle && newest.covers(&own) { newest } else { own.into() }))
        });
    }
}
