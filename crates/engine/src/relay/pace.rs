//! How often a route asks its database.

use std::time::Duration;

use estorno_core::relay::Pace;

pub(super) const REFRESH_GAP: Duration = Duration::from_millis(250);

pub(super) const OUTBOX: Pace = Pace {
    commit: Duration::from_millis(100),
    busy_poll: Duration::from_millis(5),
    idle_poll: Duration::from_millis(100),
    refresh: REFRESH_GAP,
};

/// A broker gives more messages only as it gets acknowledgements, and each commit sends those.
pub(super) const BROKER: Pace = Pace { commit: Duration::from_millis(10), ..OUTBOX };
