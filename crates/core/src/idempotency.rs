//! What the proxy does with a key, once it knows how the upstream behaved.

use estorno_protocol::idempotency::Earlier;

use crate::config::{OnUnknown, Proxy};

/// How forwarding a request ended.
#[derive(Debug, Clone, Copy)]
pub enum Forwarded {
    NotSent,
    Unanswered,
    Answered(u16),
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
            Forwarded::Answered(status) if self.release_on.contains(&status) => Fate::Release,
            Forwarded::Unanswered | Forwarded::Answered(502 | 504) => Fate::Unknown,
            Forwarded::Answered(_) => Fate::Store,
        }
    }

    /// Whether a repeat takes the key from the first request, and runs.
    pub fn takes_over(&self, earlier: &Earlier) -> bool {
        matches!(earlier, Earlier::Unknown) && self.on_unknown == OnUnknown::Retry
    }
}
