//! Brokers, both ways. Each module speaks to one on a single connection; `link` and `subscription` keep it.

#![cfg_attr(
    not(any(feature = "amqp", feature = "kafka", feature = "nats", feature = "redis")),
    allow(unused, reason = "there is no broker to use it")
)]

#[cfg(feature = "amqp")]
mod amqp;
#[cfg(feature = "kafka")]
mod kafka;
mod link;
#[cfg(feature = "nats")]
mod nats;
mod places;
#[cfg(feature = "redis")]
mod redis;
mod subscription;

use std::time::Duration;

use estorno_core::config::{Broker, BrokerKind};
pub use places::Places;
pub use subscription::{Interest, Subscribe, Subscription};

use crate::Transport;

/// Runs `$body` with `$module` as the module of that kind of broker.
macro_rules! with_broker {
    ($kind:expr, $module:ident => $body:expr) => {
        match $kind {
            #[cfg(feature = "amqp")]
            BrokerKind::Amqp => {
                use amqp as $module;
                $body
            }
            #[cfg(feature = "kafka")]
            BrokerKind::Kafka => {
                use kafka as $module;
                $body
            }
            #[cfg(feature = "nats")]
            BrokerKind::Nats => {
                use nats as $module;
                $body
            }
            #[cfg(feature = "redis")]
            BrokerKind::Redis => {
                use self::redis as $module;
                $body
            }
            #[allow(unreachable_patterns, reason = "it depends on the features")]
            kind => {
                Err(format!("this build of Estorno lacks the cargo feature `{}`", BrokerKind::feature(kind)))
            }
        }
    };
}

/// Connects to nothing yet. An error says what is wrong with the URL, and never quotes it.
pub fn publisher(broker: &Broker, timeout: Duration) -> Result<Box<dyn Transport>, String> {
    with_broker!(broker.kind, module => link::Link::<module::Publisher>::open(broker, timeout))
}

/// The same, for reading.
pub fn subscriber(broker: &Broker, timeout: Duration) -> Result<Subscribe, String> {
    with_broker!(broker.kind, module => subscription::prepare::<module::Consumer>(broker, timeout))
}

async fn within<T>(timeout: Duration, work: impl Future<Output = Result<T, String>>) -> Result<T, String> {
    tokio::time::timeout(timeout, work).await.unwrap_or_else(|_| Err(format!("no answer within {timeout:?}")))
}
