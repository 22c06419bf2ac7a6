//! Where a route's events come from, and where it records that they are settled.

use std::time::Duration;

use estorno_core::relay::{Checkpoint, Load, Loaded, Room, Unread};
use estorno_store::{Page, Result, RouteSession};

/// What a route has yet to read.
pub(super) enum Ahead {
    /// One event for each key in the next stretch.
    Keys(Vec<Unread>),
    /// It cannot be seen without being read, and is worth that.
    Unseen,
    /// A pass over it has ended.
    Nothing,
}

pub(super) trait Feed: Send + Sync {
    type Mark: Send;
    /// A crash repeats about this much of a route's work.
    const COMMIT_GAP: Duration;
    /// With this many events unsettled, few more will come.
    const WINDOW: usize;

    fn session(&self) -> &RouteSession;
    fn session_mut(&mut self) -> &mut RouteSession;
    /// What the last commit was told.
    fn error(&self) -> Option<&str>;
    fn read(&mut self, room: Room) -> impl Future<Output = Result<Page<Self::Mark>>> + Send;
    fn load(&self, loads: &[Load], bytes: usize) -> impl Future<Output = Result<Vec<Loaded>>> + Send;
    fn commit(
        &mut self,
        checkpoint: Checkpoint<Self::Mark>,
        error: Option<String>,
    ) -> impl Future<Output = Result<()>> + Send;
    fn refresh(&mut self) -> impl Future<Output = Result<()>> + Send;
    fn look_ahead(&mut self) -> impl Future<Output = Result<Ahead>> + Send;
    /// One event for each key that has been written since the last call.
    fn look_at_newest(&mut self) -> impl Future<Output = Result<Vec<Unread>>> + Send;
    fn close(self) -> impl Future<Output = ()> + Send;
}
