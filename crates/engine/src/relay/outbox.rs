//! The outbox as a route's feed.

use std::time::Duration;

use estorno_core::{
    config::Route,
    event::Event,
    leases::{Token, route_lease},
    relay::{Ahead, Changes, Checkpoint, Feed, FeedState, Load, Loaded, Origin, Room, Unread},
};
use estorno_store::{CrashPoint, Cursor, Page, Result, RouteSession, stale};
use tokio::time::Instant;

use super::pace::REFRESH_GAP;
use crate::context::Context;

pub(super) struct OutboxFeed<'a> {
    context: &'a Context,
    lease: (String, Token),
    session: RouteSession,
    opened: Instant,
    refreshed: Instant,
}

impl<'a> OutboxFeed<'a> {
    pub fn new(context: &'a Context, route: &Route, session: RouteSession, token: Token) -> Self {
        let now = Instant::now();
        Self { context, lease: (route_lease(&route.name), token), session, opened: now, refreshed: now }
    }
}

impl Feed for OutboxFeed<'_> {
    type Mark = Cursor;

    fn state(&self) -> FeedState<'_> {
        self.session.state()
    }

    fn now(&self) -> Duration {
        self.opened.elapsed()
    }

    async fn take_changes(&mut self) -> Result<Changes> {
        self.session.take_changes().await
    }

    async fn read_replays(&mut self, room: Room) -> Result<Vec<(Event, Origin<Self::Mark>)>> {
        self.session.read_replays(room).await
    }

    async fn read_early(&mut self, chosen: Vec<Unread>) -> Result<Vec<Unread>> {
        self.session.read_early(chosen).await
    }

    async fn read(&mut self, room: Room) -> Result<Page> {
        let Some(page) = self.session.read_recent(room) else { return self.session.read(room).await };
        // A node that was frozen knows nothing of what the next owner has set aside, and could overtake it.
        if !self.context.leases.confirm(&self.lease.0, self.lease.1).await {
            return Err(stale());
        }
        if page.events.is_empty() && self.refreshed.elapsed() >= REFRESH_GAP {
            self.refresh().await?;
        }
        Ok(page)
    }

    async fn load(&mut self, loads: Vec<Load>, bytes: usize) -> Result<Vec<Loaded>> {
        self.session.load(&loads, bytes).await
    }

    async fn commit(&mut self, checkpoint: Checkpoint<Cursor>, error: Option<String>) -> Result<()> {
        self.refreshed = Instant::now();
        self.session.commit(checkpoint, error).await?;
        CrashPoint::CheckpointCommitted.reach();
        Ok(())
    }

    async fn refresh(&mut self) -> Result<()> {
        self.refreshed = Instant::now();
        self.session.refresh().await
    }

    async fn look_ahead(&mut self) -> Result<Ahead> {
        Ok(self.session.look_further().await?.map_or(Ahead::Nothing, Ahead::Keys))
    }

    async fn look_at_newest(&mut self) -> Result<Vec<Unread>> {
        self.session.look_at_newest().await
    }
}
