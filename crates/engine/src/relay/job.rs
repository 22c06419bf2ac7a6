//! One round of a route's work in the database. A route has one at a time.

use std::time::Duration;

use estorno_core::{
    event::Event,
    relay::{Checkpoint, Dispatcher, Load, Loaded, Origin, Room, Unread},
};
use estorno_store::{Changes, Page, Result};
use tokio::time::Instant;

use super::feed::{Ahead, Feed};

/// Done in this order, so that a load sees the rows that the checkpoint wrote, and a replay follows a discard.
pub(super) struct Job<M> {
    pub commit: Option<(Checkpoint<M>, Option<String>)>,
    pub takes_changes: bool,
    pub loads: Vec<Load>,
    pub replays: Option<Room>,
    /// Events whose keys to read ahead of the backlog.
    pub early: Vec<Unread>,
    pub read: Option<Room>,
    pub looks_at_newest: bool,
    pub looks_ahead: bool,
}

pub(super) struct Found<M> {
    pub has_committed: bool,
    pub changes: Option<Changes>,
    pub loaded: Vec<Loaded>,
    pub replays: Vec<(Event, Origin<M>)>,
    pub early: Vec<Unread>,
    pub page: Option<Page<M>>,
    pub newest: Vec<Unread>,
    /// With how long the look took.
    pub ahead: Option<(Ahead, Duration)>,
}

impl<M> Job<M> {
    pub fn is_empty(&self) -> bool {
        let reads = self.replays.is_some() || self.read.is_some() || self.looks_ahead || self.looks_at_newest;
        self.commit.is_none()
            && !self.takes_changes
            && self.loads.is_empty()
            && self.early.is_empty()
            && !reads
    }

    pub async fn run<F: Feed<Mark = M>>(self, mut feed: F) -> Result<(F, Found<M>)> {
        let has_committed = self.commit.is_some();
        match self.commit {
            Some((checkpoint, error)) => feed.commit(checkpoint, error).await?,
            None if self.read.is_none() => feed.refresh().await?,
            None => {}
        }
        let changes = if self.takes_changes { Some(feed.session_mut().take_changes().await?) } else { None };
        let loaded = feed.load(&self.loads, Dispatcher::<M>::LOAD_BYTES).await?;
        let replays = match self.replays.filter(|_| !feed.session().outdated) {
            Some(room) => feed.session_mut().read_replays(room).await?,
            None => Vec::new(),
        };
        let early = feed.session_mut().read_early(self.early).await?;
        let page = match self.read {
            Some(room) => Some(feed.read(room).await?),
            None => None,
        };
        let newest = if self.looks_at_newest { feed.look_at_newest().await? } else { Vec::new() };
        let started = Instant::now();
        let ahead = if self.looks_ahead { Some((feed.look_ahead().await?, started.elapsed())) } else { None };
        Ok((feed, Found { has_committed, changes, loaded, replays, early, page, newest, ahead }))
    }
}
