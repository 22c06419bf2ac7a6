//! One route's loop: many deliveries at once, beside one database job at a time.

use std::{pin::pin, time::Duration};

use estorno_core::{
    config::Route,
    leases::route_lease,
    relay::{Attempt, Failure, Feed, Planner},
    retry::until,
};
use estorno_store::{CrashPoint, Result};
use futures_util::{
    FutureExt, StreamExt,
    future::{Fuse, FusedFuture},
    stream::FuturesUnordered,
};
use jiff::Timestamp;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{pace::REFRESH_GAP, sender::EventSender};
use crate::{
    context::{Context, GRACE},
    throttle::Throttle,
    troubles::{Subject, Troubles},
};

/// An attempt that takes this long is told to `status`, which reports it once it counts as a stall.
const LONG_ATTEMPT: Duration = Duration::from_secs(1);
/// With nothing to commit for this long, the error that caused a reload is taken to have passed.
const RECOVERY: Duration = Duration::from_secs(2);

pub(super) struct RouteLoop<'a, M> {
    route: &'a Route,
    throttle: &'a Throttle,
    troubles: &'a Troubles,
    /// For its reloads, and for an attempt that hangs.
    subject: Subject,
    attempts: Subject,
    /// Until the first sign that the route works.
    opened_at: Option<Instant>,
    planner: Planner<M>,
    was_down: bool,
    next_report: Instant,
}

impl<'a, M> RouteLoop<'a, M> {
    pub fn new(context: &'a Context, route: &'a Route, planner: Planner<M>, throttle: &'a Throttle) -> Self {
        let lease = route_lease(&route.name);
        Self {
            route,
            throttle,
            troubles: &context.troubles,
            subject: Subject::leased(&lease),
            attempts: Subject::new(&lease, "attempts", Some(&lease)),
            opened_at: Some(Instant::now()),
            planner,
            was_down: false,
            next_report: Instant::now(),
        }
    }

    /// Returns the feed after a last commit. `arrived` tells of new events, if the feed can.
    pub async fn run<F: Feed<Mark = M>>(
        mut self,
        feed: F,
        arrived: &Notify,
        sender: &EventSender<'_>,
        stop: &CancellationToken,
    ) -> Result<F> {
        let mut deliveries = FuturesUnordered::new();
        // The feed is here, or else in the job.
        let mut idle = Some(feed);
        let mut job = pin!(Fuse::terminated());
        let mut stopped = pin!(stop.cancelled().fuse());
        let mut feed = loop {
            let has_halted = self.planner.is_halting() && deliveries.is_empty();
            if let Some(feed) = idle.take_if(|_| has_halted || stopped.is_terminated()) {
                break feed;
            }
            let now = Timestamp::now();
            self.planner.dispatcher.tick(now);
            while !self.planner.is_halting()
                && let Some(attempt) = self.planner.dispatcher.next_attempt(now)
            {
                deliveries
                    .push(async move { (sender.deliver(&attempt.event, attempt.is_replay).await, attempt) });
            }
            if let Some(planned) = idle.as_ref().and_then(|feed| self.planner.plan(feed.state(), feed.now()))
            {
                job.set(planned.run(idle.take().expect("a job is planned for an idle feed")).fuse());
            }
            let pause = self.pause(idle.as_ref(), now);
            tokio::select! {
                Some(delivery) = deliveries.next() => {
                    self.finish(delivery);
                    while let Some(Some(delivery)) = deliveries.next().now_or_never() {
                        self.finish(delivery);
                    }
                }
                done = &mut job => {
                    let (feed, found) = done?;
                    self.report_health(found.has_committed, feed.state().error.is_some());
                    self.planner.absorb(found, feed.now());
                    idle = Some(feed);
                }
                () = sleep(pause) => {}
                () = arrived.notified(), if idle.is_some() => self.planner.poll_at_once(),
                () = &mut stopped => {}
            }
        };
        let drained = async {
            while let Some(delivery) = deliveries.next().await {
                self.finish(delivery);
            }
        };
        let _ = timeout(GRACE, drained).await;
        let (checkpoint, error) = self.planner.take_last_commit();
        feed.commit(checkpoint, error).await?;
        self.troubles.mend(&self.attempts);
        Ok(feed)
    }

    /// How long there is nothing to do, unless a delivery or the job ends.
    fn pause(&self, idle: Option<&impl Feed>, now: Timestamp) -> Duration {
        let next_attempt = self.planner.dispatcher.wake_at().filter(|_| !self.planner.is_halting());
        let pause = next_attempt.map_or(REFRESH_GAP, |time| until(time, now));
        idle.map_or(pause, |feed| {
            pause.min(self.planner.next_job_at(feed.state()).saturating_sub(feed.now()))
        })
    }

    fn report_health(&mut self, has_committed: bool, is_down: bool) {
        if has_committed && std::mem::replace(&mut self.was_down, is_down) && !is_down {
            tracing::info!("route `{}` has no outage any more", self.route.name);
        }
        if self.opened_at.take_if(|opened_at| has_committed || opened_at.elapsed() >= RECOVERY).is_some() {
            self.troubles.mend(&self.subject);
        }
        if Instant::now() < self.next_report {
            return;
        }
        self.next_report = Instant::now() + REFRESH_GAP;
        match self
            .planner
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
        if result.is_ok() {
            CrashPoint::EventDelivered.reach();
        }
        let cause = result.as_ref().err().map(|failure| failure.message.clone());
        let parked = self.planner.dispatcher.finish(attempt.lane, result, Timestamp::now());
        let id = if attempt.event.id.is_empty() { "(no id)" } else { &attempt.event.id };
        let route = &self.route.name;
        let id = id.escape_debug();
        match (cause, self.planner.dispatcher.trouble()) {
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
