//! What an audit makes of an event that a consumer has not handled, and of the times of those that it has.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;

use crate::{
    retry::{after, until},
    text::matches_pattern,
};

/// What a consumer's own database says of it.
#[derive(Debug)]
pub struct Standing {
    pub budget: Duration,
    /// The topics of its routes from brokers that have a backlog, or are not running.
    pub behind: Vec<String>,
    /// When the newest event that it has handled was written.
    pub reached: Option<Timestamp>,
}

impl Standing {
    pub fn is_within_budget(&self, created_at: Timestamp, now: Timestamp) -> bool {
        until(now, created_at) <= self.budget
    }

    /// For an event that was delivered, and is past its budget: whether it may still wait in a broker.
    ///
    /// Keys overtake each other. So the event counts as passed over only if the consumer has handled one that is a whole budget newer.
    pub fn may_be_queued(&self, topic: &str, created_at: Timestamp) -> bool {
        self.behind.iter().any(|pattern| matches_pattern(pattern, topic))
            && self.reached.is_none_or(|reached| reached <= after(created_at, self.budget))
    }
}

/// Durations, to three significant digits of milliseconds, so its size does not grow with their number.
#[derive(Debug, Default)]
pub struct Histogram {
    counts: BTreeMap<u64, u64>,
    pub longest: Option<Duration>,
}

impl Histogram {
    pub fn add(&mut self, duration: Duration) {
        let millis = duration.as_millis() as u64;
        let step = 10_u64.pow(millis.max(1).ilog10().saturating_sub(2));
        *self.counts.entry(millis / step * step).or_default() += 1;
        self.longest = self.longest.max(Some(Duration::from_millis(millis)));
    }

    pub fn percentile(&self, percent: u64) -> Option<Duration> {
        let rank = (self.counts.values().sum::<u64>() * percent).div_ceil(100);
        let mut below = 0;
        let found = self.counts.iter().find(|(_, count)| {
            below += **count;
            below >= rank
        });
        found.map(|(millis, _)| Duration::from_millis(*millis))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_keep_three_digits_in_little_memory() {
        let mut times = Histogram::default();
        assert_eq!(times.percentile(50), None);
        (1..=123_456).for_each(|millis| times.add(Duration::from_millis(millis)));
        let found =
            [times.percentile(50), times.percentile(99), times.longest].map(|time| time.unwrap().as_millis());
        assert_eq!(found, [61_700, 122_000, 123_456]);
        assert!(times.counts.len() < 3000);
    }

    #[test]
    fn only_a_consumer_that_is_behind_and_has_not_passed_an_event_may_still_get_it() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let may_be_queued = |topic, reached: Option<i64>| {
            Standing {
                budget: Duration::from_secs(5),
                behind: vec!["orders".into()],
                reached: reached.map(at),
            }
            .may_be_queued(topic, at(100))
        };
        assert!(may_be_queued("orders", None) && may_be_queued("orders", Some(105)));
        assert!(!may_be_queued("orders", Some(106)) && !may_be_queued("other", Some(50)));
    }
}
