//! How long to wait after a failure.

use std::time::Duration;

use jiff::Timestamp;

use crate::{limits, text::stable_hash};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Retry {
    pub attempts: u32,
    pub backoff: Duration,
    pub max_backoff: Duration,
}

impl Retry {
    pub const ROUTE: Self =
        Self { attempts: 20, backoff: Duration::from_millis(200), max_backoff: Duration::from_secs(30) };
    pub const STEP: Self = Self { attempts: 10, ..Self::ROUTE };

    /// The wait after the `failures`-th failure in a row: doubling, capped, less up to a quarter of jitter.
    ///
    /// The jitter is a hash of `seed`, so that a run can be replayed.
    pub fn delay(&self, failures: u32, seed: u64, retry_after: Option<Duration>) -> Duration {
        let doubled = self.backoff.saturating_mul(1 << failures.saturating_sub(1).min(31));
        let draw = stable_hash(&seed.wrapping_add(failures.into()).to_le_bytes()) % 1000;
        let jittered = doubled.min(self.max_backoff).mul_f64(1.0 - draw as f64 / 4000.0);
        jittered.max(retry_after.unwrap_or_default().min(limits::RETRY_AFTER))
    }
}

pub fn after(time: Timestamp, wait: Duration) -> Timestamp {
    time.checked_add(wait).unwrap_or(Timestamp::MAX)
}

/// Zero if `time` has passed.
pub fn until(time: Timestamp, now: Timestamp) -> Duration {
    time.duration_since(now).try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_doubles_up_to_the_cap() {
        for (failures, millis) in [(1, 200), (2, 400), (5, 3200), (9, 30_000), (u32::MAX, 30_000)] {
            let delay = Retry::ROUTE.delay(failures, 7, None).as_millis();
            assert!((millis * 3 / 4..=millis).contains(&delay), "{failures} failures gave {delay} ms");
        }
    }

    #[test]
    fn retry_after_is_honoured_up_to_its_limit() {
        let asked = |seconds| Retry::ROUTE.delay(1, 7, Some(Duration::from_secs(seconds)));
        assert_eq!(asked(90), Duration::from_secs(90));
        assert_eq!(asked(u64::MAX), limits::RETRY_AFTER);
    }
}
