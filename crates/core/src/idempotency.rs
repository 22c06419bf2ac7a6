//! What the proxy does with a key, once it knows how the upstream behaved.

use estorno_protocol::idempotency::{DEFAULT_RELEASE_ON, Earlier};

use crate::config::{OnUnknown, Proxy};

/// How forwarding a request ended.
#[derive(Debug, Clone, Copy)]
pub enum Forwarded {
    NotSent,
    Unanswered,
    Answered { status: u16, has_retry_after: bool },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Store,
    /// A repeat runs as if it were the first.
    Release,
    /// A repeat is refused until an operator decides.
    Unknown,
}

impl Proxy {
    pub fn fate(&self, forwarded: Forwarded) -> Fate {
        match forwarded {
            Forwarded::NotSent => Fate::Release,
            Forwarded::Answered { status, has_retry_after } if self.releases(status, has_retry_after) => {
                Fate::Release
            }
            Forwarded::Unanswered | Forwarded::Answered { status: 502..=504, .. } => Fate::Unknown,
            Forwarded::Answered { .. } => Fate::Store,
        }
    }

    /// A gateway also answers 503 when its upstream fails in mid-request. `Retry-After` marks a deliberate refusal.
    fn releases(&self, status: u16, has_retry_after: bool) -> bool {
        match &self.release_on {
            Some(statuses) => statuses.contains(&status),
            None => DEFAULT_RELEASE_ON.contains(&status) || (status == 503 && has_retry_after),
        }
    }

    /// Whether a repeat takes the key from the first request, and runs.
    pub fn takes_over(&self, earlier: &Earlier) -> bool {
        matches!(earlier, Earlier::Unknown) && self.on_unknown == OnUnknown::Retry
    }
}
