//! The simulated outbox as a route's feed. A cursor is the count of events that it has passed.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    rc::Rc,
    time::Duration,
};

use estorno_core::{
    error::{Kind, Result},
    event::Event,
    relay::{
        Ahead, Changes, Checkpoint, Feed, FeedState, HeldLane, Load, Loaded, Origin, Page, Replays, Room,
        Unread,
    },
};

use crate::{
    store::{Fence, RouteRow, Store},
    world::World,
};

pub struct OutboxFeed {
    world: Rc<World>,
    route: usize,
    fence: Fence,
    version: u64,
    revision: u64,
    is_outdated: bool,
    error: Option<String>,
    read: usize,
    /// Events that were set aside before the cursor reached them.
    already_held: BTreeSet<i64>,
    replays: Replays<usize>,
}

impl OutboxFeed {
    /// Also returns the lanes that have held rows, and the first free position.
    pub async fn open(world: &Rc<World>, route: usize, fence: &Fence) -> Result<(Self, Vec<HeldLane>, i64)> {
        let claim = fence.clone();
        let row = world.ask(move |store, world| store.open_route(route, &claim, world).cloned()).await;
        let row = row
            .filter(|row| !row.is_paused)
            .ok_or_else(|| Kind::Stale.error("the route is paused, or was not opened"))?;
        let feed = Self {
            world: world.clone(),
            route,
            fence: fence.clone(),
            version: row.version,
            revision: row.revision,
            is_outdated: true,
            error: None,
            read: row.cursor,
            already_held: row.held.values().map(|held| held.seq).collect(),
            replays: Replays::default(),
        };
        Ok((feed, row.held_lanes(), row.held.keys().last().map_or(1, |last| last + 1)))
    }

    /// One read, which fails unless the route's row is as this feed left it.
    async fn ask<T: 'static>(&self, question: impl Fn(&Store, &RouteRow) -> T + 'static) -> Result<T> {
        let route = self.route;
        let version = self.version;
        let answer = self.world.ask(move |store, _| {
            let row = &store.routes[route];
            (row.version == version).then(|| question(store, row))
        });
        answer.await.ok_or_else(|| Kind::Stale.error("the route's row has changed, or there was no answer"))
    }

    fn note_revision(&mut self, revision: u64) {
        if std::mem::replace(&mut self.revision, revision) != revision {
            self.is_outdated = true;
            self.replays.restart();
        }
    }

    /// The route's events among the next `most` of the outbox, and the range that those are.
    async fn unread(&mut self, most: usize) -> Result<(Vec<Event>, Range<usize>)> {
        let route = self.route;
        let first = self.read;
        let (mut events, range, revision) = self
            .ask(move |store, row| {
                let range = first..store.outbox.len().min(first.saturating_add(most));
                (Vec::from_iter(store.events_for(route, range.clone()).cloned()), range, row.revision)
            })
            .await?;
        self.note_revision(revision);
        events.retain(|event| !self.already_held.contains(&event.seq));
        Ok((events, range))
    }
}

impl Feed for OutboxFeed {
    type Mark = usize;

    fn state(&self) -> FeedState<'_> {
        FeedState {
            is_outdated: self.is_outdated,
            has_unread_replays: self.replays.unread_after().is_some(),
            error: self.error.as_deref(),
        }
    }

    fn now(&self) -> Duration {
        self.world.now()
    }

    async fn commit(&mut self, checkpoint: Checkpoint<usize>, error: Option<String>) -> Result<()> {
        self.replays.finish(&checkpoint.finished_replays);
        let row = (self.route, self.version);
        let fence = self.fence.clone();
        let revision =
            self.world.ask(move |store, world| store.checkpoint(row, &fence, &checkpoint, world)).await;
        self.note_revision(
            revision.ok_or_else(|| Kind::Stale.error("the checkpoint may not have committed"))?,
        );
        self.version += 1;
        self.error = error;
        Ok(())
    }

    async fn refresh(&mut self) -> Result<()> {
        self.ask(|_, row| row.revision).await.map(|revision| self.note_revision(revision))
    }

    async fn take_changes(&mut self) -> Result<Changes> {
        let row = (self.route, self.version);
        let taken = self.world.ask(move |store, _| store.take_repairs(row)).await;
        let (changes, revision) =
            taken.ok_or_else(|| Kind::Stale.error("the repairs may have been taken"))?;
        self.note_revision(revision);
        self.is_outdated = false;
        Ok(changes)
    }

    async fn load(&mut self, loads: Vec<Load>, _bytes: usize) -> Result<Vec<Loaded>> {
        if loads.is_empty() {
            return Ok(Vec::new());
        }
        self.ask(move |store, row| {
            let load = |&Load { lane, after, rows }| {
                let held = row.held.range(after + 1..).filter(|(_, held)| held.lane == lane).take(rows);
                let held =
                    Vec::from_iter(held.map(|(_, held)| (store.event(held.seq).clone(), held.clone())));
                Loaded { lane, has_more: held.len() == rows, rows: held }
            };
            loads.iter().map(load).collect()
        })
        .await
    }

    async fn read_replays(&mut self, _room: Room) -> Result<Vec<(Event, Origin<usize>)>> {
        let Some(after) = self.replays.unread_after() else { return Ok(Vec::new()) };
        let most = self.world.roll(1..3) as usize;
        let seqs =
            self.ask(move |_, row| row.replays.range(after + 1..).take(most).copied().collect()).await?;
        let store = self.world.store.borrow();
        Ok(self
            .replays
            .take(seqs)
            .into_iter()
            .map(|seq| (store.event(seq).clone(), Origin::Replay(seq)))
            .collect())
    }

    async fn read(&mut self, _room: Room) -> Result<Page<usize>> {
        if !self.replays.is_withholding() {
            let (events, range) = self.unread(self.world.roll(1..12) as usize).await?;
            self.read = range.end;
            let origin = |event: Event| {
                let mark = Origin::Source(event.seq as usize);
                (event, mark)
            };
            let passed = (!range.is_empty()).then_some(range.end);
            self.replays.withhold(Page {
                events: events.into_iter().map(origin).collect(),
                passed,
                ..Page::default()
            });
        }
        let Some(search) = self.replays.search() else { return Ok(self.replays.release()) };
        let keys = search.keys.clone();
        let after = search.after;
        let found = self
            .ask(move |store, row| {
                let replays = row.replays.range(after + 1..).map(|&seq| (store.event(seq).key.clone(), seq));
                replays
                    .filter(|(key, _)| key.as_ref().is_some_and(|key| keys.contains(key)))
                    .take(2)
                    .collect()
            })
            .await?;
        Ok(self.replays.release_after(search, found))
    }

    async fn look_ahead(&mut self) -> Result<Ahead> {
        let keys = self.look_at_newest().await?;
        Ok(if keys.is_empty() { Ahead::Nothing } else { Ahead::Keys(keys) })
    }

    async fn look_at_newest(&mut self) -> Result<Vec<Unread>> {
        let (events, _) = self.unread(usize::MAX).await?;
        Ok(BTreeMap::from_iter(events.into_iter().map(|event| (event.key, event.seq))).into_iter().collect())
    }

    async fn read_early(&mut self, chosen: Vec<Unread>) -> Result<Vec<Unread>> {
        if chosen.is_empty() {
            return Ok(Vec::new());
        }
        let (mut events, _) = self.unread(usize::MAX).await?;
        events.retain(|event| !self.replays.is_active() && chosen.iter().any(|(key, _)| *key == event.key));
        self.already_held.extend(events.iter().map(|event| event.seq));
        Ok(events.into_iter().map(|event| (event.key, event.seq)).collect())
    }
}
