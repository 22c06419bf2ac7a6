//! Drives a route's dispatcher: many deliveries at once, beside one database job at a time.

use std::{pin::pin, time::Duration};

use estorno_core::{
    config::Route,
    relay::{Attempt, Checkpoint, Dispatcher, Failure, Load, Loaded, Room},
    retry::until,
};
use estorno_store::{Page, Result};
use futures_util::{
    FutureExt, StreamExt,
    future::{Fuse, FusedFuture},
    stream::FuturesUnordered,
};
use jiff::Timestamp;
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{REFRESH_GAP, courier::Courier, feed::Feed};
use crate::{GRACE, throttle::Throttle};

const BUSY_POLL: Duration = Duration::from_millis(5);
const IDLE_POLL: Duration = Duration::from_millis(100);
const LOOK_AHEAD_GAP: Duration = Duration::from_secs(1);
/// Keeps the scans of a large backlog to a small share of the time.
const REST_PER_LOOK: u32 = 20;
/// How long an operator's command waits for deliveries in flight.
const HANDOVER: Duration = Duration::from_secs(2);

pub(super) struct Pump<'a, F: Feed> {
    route: &'a Route,
    throttle: &'a Throttle,
    dispatcher: Dispatcher<F::Mark>,
    was_down: bool,
    poll_gap: Duration,
    next_poll: Instant,
    next_commit: Instant,
    next_refresh: Instant,
    next_look_ahead: Instant,
}

/// Done in this order, so that a load sees the rows that the checkpoint wrote.
struct Job<M> {
    commit: Option<(Checkpoint<M>, Option<String>)>,
    loads: Vec<Load>,
    read: Option<Room>,
    /// Look ahead for a key that is not one of these.
    crowding: Option<Vec<String>>,
}

struct Found<M> {
    loaded: Vec<Loaded>,
    page: Option<Page<M>>,
    /// Whether there is another key, and how long it took to tell.
    looked_ahead: Option<(bool, Duration)>,
}

impl<M> Job<M> {
    async fn run<F: Feed<Mark = M>>(self, mut feed: F) -> Result<(F, Found<M>)> {
        match self.commit {
            Some((checkpoint, error)) => feed.commit(checkpoint, error).await?,
            None if self.read.is_none() => feed.refresh().await?,
            None => {}
        }
        let loaded = feed.load(&self.loads, Dispatcher::<M>::LOAD_BYTES).await?;
        let page = match self.read {
            Some(room) => Some(feed.read(room).await?),
            None => None,
        };
        let started = Instant::now();
        let looked_ahead = match self.crowding {
            Some(keys) => Some((feed.may_have_keys_besides(&keys).await?, started.elapsed())),
            None => None,
        };
        Ok((feed, Found { loaded, page, looked_ahead }))
    }
}

impl<'a, F: Feed> Pump<'a, F> {
    pub async fn new(route: &'a Route, feed: &F, throttle: &'a Throttle) -> Result<Self> {
        let (held, next_position) = feed.session().held_lanes().await?;
        let dispatcher =
            Dispatcher::new(route.retry, route.concurrency, held, next_position).with_window(F::WINDOW);
        let now = Instant::now();
        let next_commit = now + F::COMMIT_GAP;
        Ok(Self {
            route,
            throttle,
            dispatcher,
            was_down: false,
            poll_gap: BUSY_POLL,
            next_poll: now,
            next_commit,
            next_refresh: now,
            next_look_ahead: now,
        })
    }

    /// `arrived` tells of new events, if the feed can.
    pub async fn run(
        mut self,
        feed: F,
        arrived: &Notify,
        courier: &Courier<'_>,
        stop: &CancellationToken,
    ) -> Result<()> {
        let mut deliveries = FuturesUnordered::new();
        let mut idle = Some(feed);
        let mut job = pin!(Fuse::terminated());
        let mut stopped = pin!(stop.cancelled().fuse());
        let mut feed = loop {
            if let Some(feed) = idle.take_if(|feed| feed.session().outdated || stopped.is_terminated()) {
                break feed;
            }
            let now = Timestamp::now();
            self.dispatcher.tick(now);
            while let Some(attempt) = self.dispatcher.next_attempt(now) {
                deliveries
                    .push(async move { (courier.deliver(&attempt.event, attempt.is_replay).await, attempt) });
            }
            if let Some(planned) = idle.as_ref().and_then(|feed| self.plan(feed)) {
                job.set(planned.run(idle.take().expect("a job is planned for an idle feed")).fuse());
            }
            tokio::select! {
                Some(delivery) = deliveries.next() => {
                    self.finish(delivery);
                    while let Some(Some(delivery)) = deliveries.next().now_or_never() {
                        self.finish(delivery);
                    }
                }
                done = &mut job => {
                    let (feed, found) = done?;
                    self.absorb(found);
                    idle = Some(feed);
                }
                () = sleep_until(self.wake_at(idle.as_ref(), now)) => {}
                () = arrived.notified(), if idle.is_some() => self.next_poll = Instant::now(),
                () = &mut stopped => {}
            }
        };
        let drained = async {
            while let Some(delivery) = deliveries.next().await {
                self.finish(delivery);
            }
        };
        let _ = timeout(if stop.is_cancelled() { GRACE } else { HANDOVER }, drained).await;
        self.dispatcher.prepare_handover();
        feed.commit(self.dispatcher.take_checkpoint(), self.dispatcher.trouble().map(str::to_owned)).await?;
        feed.close().await;
        Ok(())
    }

    fn is_dirty(&self, feed: &F) -> bool {
        self.dispatcher.has_changes() || self.dispatcher.trouble() != feed.error()
    }

    fn plan(&mut self, feed: &F) -> Option<Job<F::Mark>> {
        let now = Instant::now();
        let loads = self.dispatcher.take_loads();
        let commit = (self.is_dirty(feed) && (now >= self.next_commit || !loads.is_empty())).then(|| {
            self.next_commit = now + F::COMMIT_GAP;
            let trouble = self.dispatcher.trouble().map(str::to_owned);
            if std::mem::replace(&mut self.was_down, trouble.is_some()) && trouble.is_none() {
                tracing::info!("route `{}` has no outage any more", self.route.name);
            }
            (self.dispatcher.take_checkpoint(), trouble)
        });
        let read = self.dispatcher.room().filter(|_| now >= self.next_poll);
        if commit.is_none() && loads.is_empty() && read.is_none() && now < self.next_refresh {
            return None;
        }
        self.next_refresh = now + REFRESH_GAP;
        let crowding =
            (now >= self.next_look_ahead).then(|| self.dispatcher.crowding_keys(Timestamp::now())).flatten();
        Some(Job { commit, loads, read, crowding })
    }

    fn wake_at(&self, idle: Option<&F>, now: Timestamp) -> Instant {
        let dispatcher = self.dispatcher.wake_at().map_or(REFRESH_GAP, |time| until(time, now));
        let jobs = idle.into_iter().flat_map(|feed| {
            let poll = self.dispatcher.room().map(|_| self.next_poll);
            [poll, self.is_dirty(feed).then_some(self.next_commit), Some(self.next_refresh)]
        });
        jobs.flatten().fold(Instant::now() + dispatcher, Instant::min)
    }

    fn absorb(&mut self, Found { loaded, page, looked_ahead }: Found<F::Mark>) {
        loaded.into_iter().for_each(|loaded| self.dispatcher.load(loaded));
        if let Some((has_other_keys, took)) = looked_ahead {
            self.next_look_ahead = Instant::now() + LOOK_AHEAD_GAP.max(took * REST_PER_LOOK);
            if has_other_keys {
                self.dispatcher.make_room();
            }
        }
        let Some(page) = page else { return };
        let found_some = page.passed.is_some() || page.has_more;
        self.poll_gap = if found_some { BUSY_POLL } else { IDLE_POLL.min(self.poll_gap * 3 / 2) };
        self.next_poll = Instant::now() + if page.has_more { Duration::ZERO } else { self.poll_gap };
        for (event, origin) in page.events {
            self.dispatcher.accept(event, origin);
        }
        page.passed.into_iter().for_each(|cursor| self.dispatcher.pass(cursor));
    }

    fn finish(&mut self, (result, attempt): (std::result::Result<(), Failure>, Attempt)) {
        let cause = result.as_ref().err().map(|failure| failure.message.clone());
        let parked = self.dispatcher.finish(attempt.lane, result, Timestamp::now());
        let id = if attempt.event.id.is_empty() { "(no id)" } else { &attempt.event.id };
        let (route, id) = (&self.route.name, id.escape_debug());
        match (cause, self.dispatcher.trouble()) {
            (None, _) => {}
            (Some(cause), _) if parked => {
                self.throttle.warn(format_args!("route `{route}` parked event {id}: {cause}"))
            }
            (Some(_), Some(trouble)) => {
                self.throttle.warn(format_args!("route `{route}` is down: {trouble}"))
            }
            (Some(cause), None) => {
                self.throttle.warn(format_args!("route `{route}` will retry event {id}: {cause}"))
            }
        }
    }
}
