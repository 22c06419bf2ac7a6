//! The outbox's newest events in memory, as the WAL brought them.

mod shared;
mod slices;
mod snapshot;

pub(super) use shared::SharedTail;
pub(super) use slices::Gatherer;
pub(super) use snapshot::Snapshot;
