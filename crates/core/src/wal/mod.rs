//! What Postgres's logical replication sends, and how it joins the snapshots that are routes' cursors.

pub mod pgoutput;
mod snapshot;
mod tail;

pub use snapshot::Snapshot;
pub use tail::{Gatherer, Next, Slice, Tail};
