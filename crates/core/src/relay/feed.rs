//! Where a route's events come from, and where it records that they are settled.

use std::time::Duration;

use super::{Checkpoint, Load, Loaded, Origin, Repairs, Room, Unread};
use crate::{error::Result, event::Event};

/// Events in the order of their source. `M` marks a place in that source.
pub struct Page<M> {
    /// Replays that must be set aside before any further event of their key is taken.
    pub replays_ahead: Vec<Unread>,
    pub events: Vec<(Event, Origin<M>)>,
    /// The source has nothing else for the route up to here. `None` if the cursor did not move.
    pub passed: Option<M>,
    /// More can be read at once.
    pub has_more: bool,
}

impl<M> Default for Page<M> {
    fn default() -> Self {
        Self { replays_ahead: Vec::new(), events: Vec::new(), passed: None, has_more: false }
    }
}

/// What operators have done since the owner last asked.
pub struct Changes {
    pub repairs: Repairs,
    /// The route is paused or renamed.
    pub must_halt: bool,
}

/// What a route has yet to read.
pub enum Ahead {
    /// One event for each key in the next range.
    Keys(Vec<Unread>),
    /// It cannot be seen without being read, and is worth that.
    Unseen,
    /// A pass over it has ended.
    Nothing,
}

/// What a feed knows without asking the database.
#[derive(Clone, Copy)]
pub struct FeedState<'a> {
    /// An operator has changed the route, and [`Feed::take_changes`] has yet to say how.
    pub is_outdated: bool,
    pub has_unread_replays: bool,
    /// The destination's error, as the last commit stored it.
    pub error: Option<&'a str>,
}

/// After any error, the route drops its feed and all that it read from it, and starts again from the database.
#[expect(async_fn_in_trait, reason = "the simulator's futures are not `Send`, and the engine's are")]
pub trait Feed {
    type Mark;

    fn state(&self) -> FeedState<'_>;
    /// A monotonic clock. The [`Planner`](super::Planner) must get its times from the same one.
    fn now(&self) -> Duration;

    /// Stores the checkpoint and the error together, and only while this node owns the route.
    async fn commit(&mut self, checkpoint: Checkpoint<Self::Mark>, error: Option<String>) -> Result<()>;
    /// Notices a takeover or an operator's change, when nothing else asks the database.
    async fn refresh(&mut self) -> Result<()>;
    async fn take_changes(&mut self) -> Result<Changes>;
    /// One answer for each load. Together they have about `bytes` of events at most.
    async fn load(&mut self, loads: Vec<Load>, bytes: usize) -> Result<Vec<Loaded>>;
    async fn read_replays(&mut self, room: Room) -> Result<Vec<(Event, Origin<Self::Mark>)>>;
    async fn read(&mut self, room: Room) -> Result<Page<Self::Mark>>;

    async fn look_ahead(&mut self) -> Result<Ahead>;
    /// One event for each key that has been written since the last call.
    async fn look_at_newest(&mut self) -> Result<Vec<Unread>>;
    /// The first unread events of these events' keys, in order. No later page has them.
    async fn read_early(&mut self, chosen: Vec<Unread>) -> Result<Vec<Unread>>;
}
