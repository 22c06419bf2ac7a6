//! Drives a route's dispatcher: many deliveries at once, beside one database job at a time.

use std::{pin::pin, time::Duration};

use estorno_core::{
    config::Route,
    leases::route_lease,
    relay::{Attempt, Dispatcher, Failure, Unread},
    retry::until,
};
use estorno_store::{Changes, Result};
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

use super::{
    REFRESH_GAP,
    courier::Courier,
    feed::{Ahead, Feed},
    job::{Found, Job},
};
use crate::{
    Context, GRACE,
    throttle::Throttle,
    troubles::{Subject, Troubles},
};

const BUSY_POLL: Duration = Duration::from_millis(5);
const IDLE_POLL: Duration = Duration::from_millis(100);
const LOOK_AHEAD_GAP: Duration = Duration::from_millis(500);
/// Keeps the scans of a large backlog to a small share of the time.
const REST_PER_LOOK: u32 = 10;
/// An attempt that takes this long is told to `status`, which reports it once it counts as a stall.
const LONG_ATTEMPT: Duration = Duration::from_secs(1);
/// With nothing to commit for this long, the error that caused a reload is taken to have passed.
const RECOVERY: Duration = Duration::from_secs(2);

pub(super) struct Pump<'a, F: Feed> {
    route: &'a Route,
    throttle: &'a Throttle,
    troubles: &'a Troubles,
    /// For its reloads, and for an attempt that hangs.
    subject: Subject,
    attempts: Subject,
    /// Until the first sign that the route works.
    opened_at: Option<Instant>,
    dispatcher: Dispatcher<F::Mark>,
    /// It begins nothing, and ends once its attempts have.
    is_halting: bool,
    was_down: bool,
    poll_gap: Duration,
    next_poll: Instant,
    next_commit: Instant,
    next_refresh: Instant,
    next_look_ahead: Instant,
    next_look_at_newest: Instant,
    next_report: Instant,
    /// For the next job.
    early: Vec<Unread>,
}

impl<'a, F: Feed> Pump<'a, F> {
    pub async fn new(
        context: &'a Context,
        route: &'a Route,
        feed: &F,
        throttle: &'a Throttle,
    ) -> Result<Self> {
        let (held, next_position) = feed.session().held_lanes().await?;
        let dispatcher =
            Dispatcher::new(route.retry, route.concurrency, held, next_position).with_window(F::WINDOW);
        let (now, lease) = (Instant::now(), route_lease(&route.name));
        let next_commit = now + F::COMMIT_GAP;
        Ok(Self {
            route,
            throttle,
            troubles: &context.troubles,
            subject: Subject::leased(&lease),
            attempts: Subject::new(&lease, "attempts", Some(&lease)),
            opened_at: Some(now),
            dispatcher,
            is_halting: false,
            was_down: false,
            poll_gap: BUSY_POLL,
            next_poll: now,
            next_commit,
            next_refresh: now,
            next_look_ahead: now,
            next_look_at_newest: now,
            next_report: now,
            early: Vec::new(),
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
            let has_halted = self.is_halting && deliveries.is_empty();
            if let Some(feed) = idle.take_if(|_| has_halted || stopped.is_terminated()) {
                break feed;
            }
            let now = Timestamp::now();
            self.dispatcher.tick(now);
            while !self.is_halting
                && let Some(attempt) = self.dispatcher.next_attempt(now)
            {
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
        let _ = timeout(GRACE, drained).await;
        self.dispatcher.prepare_handover();
        feed.commit(self.dispatcher.take_checkpoint(), self.dispatcher.trouble().map(str::to_owned)).await?;
        feed.close().await;
        self.troubles.mend(&self.attempts);
        Ok(())
    }

    fn is_dirty(&self, feed: &F) -> bool {
        self.dispatcher.has_changes() || self.dispatcher.trouble() != feed.error()
    }

    fn plan(&mut self, feed: &F) -> Option<Job<F::Mark>> {
        let now = Instant::now();
        let loads = self.dispatcher.take_loads();
        let takes_changes = feed.session().outdated;
        let is_urgent =
            now >= self.next_commit || !loads.is_empty() || takes_changes || self.dispatcher.must_commit();
        let commit = (self.is_dirty(feed) && is_urgent).then(|| {
            self.next_commit = now + F::COMMIT_GAP;
            let trouble = self.dispatcher.trouble().map(str::to_owned);
            if std::mem::replace(&mut self.was_down, trouble.is_some()) && trouble.is_none() {
                tracing::info!("route `{}` has no outage any more", self.route.name);
            }
            (self.dispatcher.take_checkpoint(), trouble)
        });
        let looks_at_newest = now >= self.next_look_at_newest && self.dispatcher.is_hiding_new_keys();
        if looks_at_newest {
            self.next_look_at_newest = now + REFRESH_GAP;
        }
        let job = Job {
            early: std::mem::take(&mut self.early),
            looks_at_newest,
            commit,
            takes_changes,
            loads,
            replays: self.dispatcher.room_for_replays().filter(|_| feed.session().has_unread_replays()),
            read: self.dispatcher.room().filter(|_| now >= self.next_poll),
            looks_ahead: now >= self.next_look_ahead && self.dispatcher.is_crowded(),
        };
        if job.is_empty() && now < self.next_refresh {
            return None;
        }
        self.next_refresh = now + REFRESH_GAP;
        Some(job)
    }

    fn wake_at(&self, idle: Option<&F>, now: Timestamp) -> Instant {
        let dispatcher = self.dispatcher.wake_at().filter(|_| !self.is_halting);
        let dispatcher = dispatcher.map_or(REFRESH_GAP, |time| until(time, now));
        let jobs = idle.into_iter().flat_map(|feed| {
            let poll = self.dispatcher.room().map(|_| self.next_poll);
            [poll, self.is_dirty(feed).then_some(self.next_commit), Some(self.next_refresh)]
        });
        jobs.flatten().fold(Instant::now() + dispatcher, Instant::min)
    }

    fn absorb(
        &mut self,
        Found { has_committed, changes, loaded, replays, early, page, newest, ahead }: Found<F::Mark>,
    ) {
        self.report_health(has_committed);
        loaded.into_iter().for_each(|loaded| self.dispatcher.load(loaded));
        if let Some(Changes { repairs, must_halt }) = changes {
            self.dispatcher.repair(repairs);
            self.is_halting = must_halt;
        }
        replays.into_iter().for_each(|(event, origin)| self.dispatcher.accept(event, origin));
        early.iter().for_each(|event| self.dispatcher.take_early(event));
        if let Some(page) = page {
            let found_some = page.passed.is_some() || page.has_more;
            self.poll_gap = if found_some { BUSY_POLL } else { IDLE_POLL.min(self.poll_gap * 3 / 2) };
            self.next_poll = Instant::now() + if page.has_more { Duration::ZERO } else { self.poll_gap };
            page.replays_ahead.iter().for_each(|replay| self.dispatcher.set_replay_aside(replay));
            page.events.into_iter().for_each(|(event, origin)| self.dispatcher.accept(event, origin));
            page.passed.into_iter().for_each(|cursor| self.dispatcher.pass(cursor));
        }
        self.early = self.dispatcher.choose_early(newest);
        let Some((ahead, took)) = ahead else { return };
        let rest = match ahead {
            Ahead::Keys(keys) => {
                self.dispatcher.consider(&keys);
                took * REST_PER_LOOK
            }
            Ahead::Unseen => {
                self.dispatcher.make_room();
                Duration::ZERO
            }
            Ahead::Nothing => LOOK_AHEAD_GAP,
        };
        self.next_look_ahead = Instant::now() + rest;
    }

    fn report_health(&mut self, has_committed: bool) {
        if self.opened_at.take_if(|opened_at| has_committed || opened_at.elapsed() >= RECOVERY).is_some() {
            self.troubles.mend(&self.subject);
        }
        if Instant::now() < self.next_report {
            return;
        }
        self.next_report = Instant::now() + REFRESH_GAP;
        match self
            .dispatcher
            .oldest_attempt()
            .filter(|(_, since)| until(Timestamp::now(), *since) >= LONG_ATTEMPT)
        {
            Some((event, since)) => {
                let cause = format!("the destination has yet to answer for event {}", event.id);
                self.troubles.fail_since(&self.attempts, since, cause);
            }
            None => self.troubles.mend(&self.attempts),
        }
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
