//! Whether a route may still bring a signal that was sent in time.

use std::collections::HashSet;

use jiff::Timestamp;

use super::machine::Expired;

/// The time before which every event has been delivered or set aside.
#[derive(Debug, Clone, Copy)]
pub struct Horizon {
    pub at: Timestamp,
    pub is_held_by_sources: bool,
}

/// How far one route that sends a signal has come.
///
/// An event goes from unread, to held, to the saga's mail. So read the horizon first, then the held events, and then
/// the mail, and none is missed.
pub struct SignalProgress {
    pub route: String,
    pub saga: String,
    pub signal: String,
    pub horizon: Horizon,
    /// The ids of the sagas for which the route has set an event aside.
    pub held_for: HashSet<String>,
}

impl SignalProgress {
    /// Why this route may still bring the signal of the saga with this name and id. `None` if it cannot.
    pub fn obstacle(&self, saga: &str, id: &str, expired: &Expired) -> Option<String> {
        let Self { route, horizon, .. } = self;
        if self.saga != saga || self.signal != expired.signal {
            None
        } else if self.held_for.contains(id) {
            Some(format!(
                "the route `{route}` holds an event for this saga; see `estorno events list --route {route}`"
            ))
        } else if horizon.at >= expired.at {
            None
        } else if horizon.is_held_by_sources {
            Some(format!("the sources of the route `{route}` have not caught up; see `estorno sources list`"))
        } else {
            Some(format!("the route `{route}` has not caught up; see `estorno routes list`"))
        }
    }
}
