//! When a route commits, reads and looks ahead, and what it does with the results.

use std::time::Duration;

use super::{Ahead, Changes, Checkpoint, Dispatcher, FeedState, Found, Job, Unread};

const LOOK_AHEAD_GAP: Duration = Duration::from_millis(500);
/// Keeps the scans of a large backlog to a small share of the time.
const REST_PER_LOOK: u32 = 10;

/// The time between two of each.
#[derive(Clone, Copy)]
pub struct Pace {
    /// A crash repeats about this much of a route's work.
    pub commit: Duration,
    /// After a poll that found something. Each that finds nothing lengthens it, up to `idle_poll`.
    pub busy_poll: Duration,
    pub idle_poll: Duration,
    /// How soon a route that is not polling notices an operator's command.
    pub refresh: Duration,
}

/// Its times are readings of [`Feed::now`](super::Feed::now).
pub struct Planner<M> {
    pub dispatcher: Dispatcher<M>,
    pace: Pace,
    is_halting: bool,
    poll_gap: Duration,
    next_poll: Duration,
    next_commit: Duration,
    next_refresh: Duration,
    next_look_ahead: Duration,
    next_look_at_newest: Duration,
    /// For the next job.
    early: Vec<Unread>,
}

impl<M> Planner<M> {
    pub fn new(dispatcher: Dispatcher<M>, pace: Pace, now: Duration) -> Self {
        Self {
            dispatcher,
            pace,
            is_halting: false,
            poll_gap: pace.busy_poll,
            next_poll: now,
            next_commit: now + pace.commit,
            next_refresh: now,
            next_look_ahead: now,
            next_look_at_newest: now,
            early: Vec::new(),
        }
    }

    /// The route is paused or renamed. Its loop must begin no attempt, and end once those in flight have.
    pub fn is_halting(&self) -> bool {
        self.is_halting
    }

    /// For a feed that has been told of new events.
    pub fn poll_at_once(&mut self) {
        self.next_poll = Duration::ZERO;
    }

    fn is_dirty(&self, feed: FeedState) -> bool {
        self.dispatcher.has_changes() || self.dispatcher.trouble() != feed.error
    }

    fn take_commit(&mut self) -> (Checkpoint<M>, Option<String>) {
        (self.dispatcher.take_checkpoint(), self.dispatcher.trouble().map(str::to_owned))
    }

    /// What to commit before another node takes the route.
    pub fn take_last_commit(&mut self) -> (Checkpoint<M>, Option<String>) {
        self.dispatcher.prepare_handover();
        self.take_commit()
    }

    /// Call it only while no job is running. Give the job's result to [`Self::absorb`].
    pub fn plan(&mut self, feed: FeedState, now: Duration) -> Option<Job<M>> {
        let loads = self.dispatcher.take_loads();
        let is_urgent =
            now >= self.next_commit || !loads.is_empty() || feed.is_outdated || self.dispatcher.must_commit();
        let commit = (self.is_dirty(feed) && is_urgent).then(|| {
            self.next_commit = now + self.pace.commit;
            self.take_commit()
        });
        let looks_at_newest = now >= self.next_look_at_newest && self.dispatcher.is_hiding_new_keys();
        if looks_at_newest {
            self.next_look_at_newest = now + self.pace.refresh;
        }
        let job = Job {
            early: std::mem::take(&mut self.early),
            looks_at_newest,
            commit,
            takes_changes: feed.is_outdated,
            loads,
            replays: self.dispatcher.room_for_replays().filter(|_| feed.has_unread_replays),
            read: self.dispatcher.room().filter(|_| now >= self.next_poll),
            looks_ahead: now >= self.next_look_ahead && self.dispatcher.is_crowded(),
        };
        if job.is_empty() && now < self.next_refresh {
            return None;
        }
        self.next_refresh = now + self.pace.refresh;
        Some(job)
    }

    /// When [`Self::plan`] will have a job, if nothing else happens first.
    pub fn next_job_at(&self, feed: FeedState) -> Duration {
        let poll = self.dispatcher.room().map(|_| self.next_poll);
        let commit = self.is_dirty(feed).then_some(self.next_commit);
        poll.into_iter().chain(commit).fold(self.next_refresh, Duration::min)
    }

    pub fn absorb(&mut self, found: Found<M>, now: Duration) {
        let Found { changes, loaded, replays, early, page, newest, ahead, .. } = found;
        loaded.into_iter().for_each(|loaded| self.dispatcher.load(loaded));
        if let Some(Changes { repairs, must_halt }) = changes {
            self.dispatcher.repair(repairs);
            self.is_halting = must_halt;
        }
        replays.into_iter().for_each(|(event, origin)| self.dispatcher.accept(event, origin));
        early.iter().for_each(|event| self.dispatcher.take_early(event));
        if let Some(page) = page {
            let found_some = page.passed.is_some() || page.has_more;
            self.poll_gap =
                if found_some { self.pace.busy_poll } else { self.pace.idle_poll.min(self.poll_gap * 3 / 2) };
            self.next_poll = now + if page.has_more { Duration::ZERO } else { self.poll_gap };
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
        self.next_look_ahead = now + rest;
    }
}
