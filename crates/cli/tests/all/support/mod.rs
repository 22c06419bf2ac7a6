//! Real databases, the real binary, and an HTTP endpoint that tests can script.

mod broker;
mod broker_client;
mod cluster;
mod database;
mod endpoint;
mod project;

use std::time::Duration;

pub use broker::{Broker, BrokerKind, PASSWORD, WRONG_PASSWORD, assert_no_password};
pub use broker_client::Received;
pub use cluster::Cluster;
pub use database::{Database, Kind, Session};
pub use endpoint::{Answer, Call, Endpoint, Reply, request, reserve_port};
pub use project::{Node, Project};

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Makes a test for each database out of each `async fn(Database)`.
macro_rules! on_both_databases {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use $crate::support::{Database, Kind};

            #[tokio::test(flavor = "multi_thread")]
            async fn postgres() {
                super::$name(Database::new(Kind::Postgres).await).await;
            }

            #[tokio::test(flavor = "multi_thread")]
            async fn sqlite() {
                super::$name(Database::new(Kind::Sqlite).await).await;
            }
        }
    )*};
}

/// Makes a test for each broker out of each `async fn(BrokerKind)`.
macro_rules! on_every_broker {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use $crate::support::BrokerKind;

            #[tokio::test(flavor = "multi_thread")]
            async fn amqp() {
                super::$name(BrokerKind::Amqp).await;
            }

            #[tokio::test(flavor = "multi_thread")]
            async fn kafka() {
                super::$name(BrokerKind::Kafka).await;
            }

            #[tokio::test(flavor = "multi_thread")]
            async fn nats() {
                super::$name(BrokerKind::Nats).await;
            }

            #[tokio::test(flavor = "multi_thread")]
            async fn redis() {
                super::$name(BrokerKind::Redis).await;
            }
        }
    )*};
}

/// For state in another process, which sends no signal.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let polls = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
    };
    assert!(tokio::time::timeout(PATIENCE, polls).await.is_ok(), "gave up waiting until {what}");
}

#[track_caller]
pub fn assert_has(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "`{part}` is not in: {text}");
}
