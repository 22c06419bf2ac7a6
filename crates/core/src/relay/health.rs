//! Tells a failing event from a failing destination, and paces the probes of one that is down.

use std::time::Duration;

use jiff::Timestamp;

use super::{Failure, Fault, LaneId, lane::Record};
use crate::retry::{Retry, after};

/// This many lanes failing, with no success among them, mean that the destination is down.
const LANES_FOR_OUTAGE: usize = 3;
/// An untried lane may well succeed, and then the "outage" was only a few bad events. So try one this often.
const UNTRIED_PROBE_GAP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Health {
    attempts_started: u64,
    /// The serial of the latest-started attempt that succeeded.
    last_success: u64,
    suspects: Vec<LaneId>,
    pub outage: Option<Outage>,
}

pub(super) struct Outage {
    pub error: String,
    pub unreachable: bool,

    untried: Pace,
    tried: Pace,
}

#[derive(Clone, Copy)]
struct Pace {
    probes: u32,
    next_at: Timestamp,
}

/// Which queue the next attempt comes from.
pub(super) enum Pick {
    OldestUntried,
    /// Bad events come in runs, so every other probe is taken from the far end.
    NewestUntried,
    Tried,
}

pub(super) enum Blame {
    Event,
    /// Hold the event, but count no attempt.
    Unsure,
    Destination,
}

impl Health {
    pub fn start_attempt(&mut self) -> u64 {
        self.attempts_started += 1;
        self.attempts_started
    }

    pub fn succeed(&mut self, serial: u64) {
        self.last_success = self.last_success.max(serial);
        self.suspects.clear();
        self.outage = None;
    }

    pub fn has_succeeded_since(&self, serial: u64) -> bool {
        self.last_success > serial
    }

    /// A probe's failure says nothing about its event, so it leaves no mark on `record`.
    pub fn note_failure(&self, record: &mut Record, was_probe: bool) {
        if !was_probe {
            record.first_failure.get_or_insert(self.attempts_started);
        }
    }

    pub fn blame(
        &mut self,
        lane: LaneId,
        record: &Record,
        failure: &Failure,
        retry: &Retry,
        now: Timestamp,
    ) -> Blame {
        if matches!(failure.fault, Fault::Rejected | Fault::Unsendable) {
            return Blame::Event;
        }
        let singled_out = record.first_failure.is_some_and(|serial| self.has_succeeded_since(serial));
        if !singled_out && self.suspects.len() < LANES_FOR_OUTAGE && !self.suspects.contains(&lane) {
            self.suspects.push(lane);
        }
        let unreachable = failure.fault == Fault::Unreachable;
        if !unreachable && self.outage.is_none() && self.suspects.len() < LANES_FOR_OUTAGE {
            return match failure.fault {
                Fault::Failed => Blame::Event,
                Fault::Unavailable if singled_out => Blame::Event,
                _ => Blame::Unsure,
            };
        }
        let pace = Pace { probes: 1, next_at: after(now, retry.delay(1, 0, None)) };
        let outage = self.outage.get_or_insert(Outage {
            error: String::new(),
            unreachable,

            untried: pace,
            tried: pace,
        });
        outage.error.clone_from(&failure.message);
        outage.unreachable = unreachable;
        if failure.retry_after.is_some() {
            // Its own lane waits in full. The limit may be one tenant's, so the others wait less.
            let asked = after(now, retry.delay(1, 0, failure.retry_after).min(retry.max_backoff));
            for pace in [&mut outage.untried, &mut outage.tried] {
                pace.next_at = pace.next_at.max(asked);
            }
        }
        Blame::Destination
    }
}

impl Outage {
    pub fn probe(
        &mut self,
        has_untried: bool,
        has_tried: bool,
        retry: &Retry,
        now: Timestamp,
    ) -> Option<Pick> {
        let take = |pace: &mut Pace, longest: Duration| {
            pace.probes = pace.probes.saturating_add(1);
            pace.next_at = after(now, retry.delay(pace.probes, 0, None).min(longest));
            pace.probes
        };
        if has_untried && self.untried.next_at <= now {
            let probes = take(&mut self.untried, UNTRIED_PROBE_GAP);
            Some(if probes % 2 == 0 { Pick::NewestUntried } else { Pick::OldestUntried })
        } else if has_tried && self.tried.next_at <= now {
            take(&mut self.tried, Duration::MAX);
            Some(Pick::Tried)
        } else {
            None
        }
    }

    pub fn next_probe(&self, has_untried: bool, has_tried: bool) -> Option<Timestamp> {
        has_untried
            .then_some(self.untried.next_at)
            .into_iter()
            .chain(has_tried.then_some(self.tried.next_at))
            .min()
    }
}
