//! How a URL leads to one kind of broker.

use std::time::Duration;

use estorno_core::{
    config::{Broker, BrokerKind},
    error::Result,
};

use super::subscription::Subscribe;
use crate::Transport;

/// Takes the route's `timeout`, and connects to nothing yet. An error says what is wrong with the URL, and never
/// quotes it.
type Prepare<T> = fn(&Broker, Duration) -> Result<T>;

pub(super) struct Driver {
    pub kind: BrokerKind,
    pub publisher: Prepare<Box<dyn Transport>>,
    /// `None` for a broker that Estorno only sends to.
    pub subscriber: Option<Prepare<Subscribe>>,
}
