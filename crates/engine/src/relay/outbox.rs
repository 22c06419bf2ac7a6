//! The outbox as a route's feed: from the WAL's tail where that has what comes next, and otherwise from the table.

use std::{sync::Arc, time::Duration};

use estorno_core::{
    config::Route,
    leases::{Token, route_lease},
    relay::{Checkpoint, Load, Loaded, Room, Unread},
    wal::{Next, Snapshot},
};
use estorno_store::{Cursor, Error, Page, Result, RouteSession};
use tokio::time::Instant;

use super::{
    REFRESH_GAP,
    feed::{Ahead, Feed},
};
use crate::Context;

/// A silent WAL may be far behind, or cut off, so the table is still asked this often.
const LONGEST_SILENCE: Duration = Duration::from_secs(1);

pub(super) struct OutboxFeed<'a> {
    context: &'a Context,
    route: &'a Route,
    lease: (String, Token),
    session: RouteSession,
    /// A run of the WAL's stream, and a snapshot whose events have all been read.
    read: Option<(u64, Arc<Snapshot>)>,
    heard: Instant,
    refreshed: Instant,
}

impl<'a> OutboxFeed<'a> {
    pub fn new(context: &'a Context, route: &'a Route, (session, token): (RouteSession, Token)) -> Self {
        let (lease, now) = ((route_lease(&route.name), token), Instant::now());
        Self { context, route, lease, session, read: None, heard: now, refreshed: now }
    }

    fn read_tail(&mut self, mut room: Room) -> Option<Page> {
        self.read.take_if(|_| self.session.is_replaying());
        let (run, read) = self.read.as_mut()?;
        let mut page = Page::default();
        loop {
            match self.context.tail.after(*run, read) {
                Next::Slice(slice) if slice.events.is_empty() => *read = slice.to.clone(),
                Next::Slice(slice) if slice.events.len() <= room.events && room.bytes > 0 => {
                    self.session.read_slice(read, &slice, &self.route.topics, &mut page);
                    room = Room {
                        events: room.events - slice.events.len(),
                        bytes: room.bytes.saturating_sub(slice.bytes),
                    };
                    (*read, self.heard) = (slice.to.clone(), Instant::now());
                }
                Next::CaughtUp => return Some(page).filter(|_| self.heard.elapsed() < LONGEST_SILENCE),
                _ => return page.passed.is_some().then_some(Page { has_more: true, ..page }),
            }
        }
    }

    async fn read_table(&mut self, room: Room) -> Result<Page> {
        let newest = self.context.tail.newest();
        let polls = newest.is_some() && self.session.read_so_far().is_some();
        let page = self.session.read(room).await?;
        self.heard = Instant::now();
        // A poll that finds nothing keeps its old snapshot, and shows that any from before the poll is as good.
        self.read = newest.and_then(|(run, newest)| {
            let own = self.session.read_so_far()?;
            Some((
                run,
                if polls && page.passed.is_none() && newest.covers(&own) { newest } else { own.into() },
            ))
        });
        Ok(page)
    }
}

impl Feed for OutboxFeed<'_> {
    type Mark = Cursor;
    const COMMIT_GAP: Duration = Duration::from_millis(100);
    const WINDOW: usize = usize::MAX;

    fn session(&self) -> &RouteSession {
        &self.session
    }

    fn session_mut(&mut self) -> &mut RouteSession {
        &mut self.session
    }

    fn error(&self) -> Option<&str> {
        self.session.error.as_deref()
    }

    async fn read(&mut self, room: Room) -> Result<Page> {
        let Some(page) = self.read_tail(room) else { return self.read_table(room).await };
        // A node that was frozen knows nothing of what the next owner has set aside, and could overtake it.
        if !self.context.leases.confirm(&self.lease.0, self.lease.1).await {
            return Err(Error::Stale);
        }
        if page.events.is_empty() && self.refreshed.elapsed() >= REFRESH_GAP {
            self.refresh().await?;
        }
        Ok(page)
    }

    async fn load(&self, loads: &[Load], bytes: usize) -> Result<Vec<Loaded>> {
        self.session.load(loads, bytes).await
    }

    async fn commit(&mut self, checkpoint: Checkpoint<Cursor>, error: Option<String>) -> Result<()> {
        self.refreshed = Instant::now();
        self.session.commit(checkpoint, error).await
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

    async fn close(self) {}
}
