//! Redis Streams: one `XADD` for each event, pipelined on one connection.

mod consume;
mod entries;
mod gaps;

use std::time::Duration;

use estorno_core::{
    checkup::Finding,
    config::{Broker, BrokerKind},
    error::{Kind, Result},
    relay::{Failure, Fault},
};
use redis::{AsyncConnectionConfig, Client, aio::MultiplexedConnection};

use super::{
    driver::Driver,
    link::{Connection, Link, weakness},
    subscription,
};
use crate::{Envelope, broker::errors::unavailable};

pub(super) const DRIVER: Driver = Driver {
    kind: BrokerKind::Redis,
    publisher: Link::<Publisher>::open,
    subscriber: Some(subscription::prepare::<consume::Consumer>),
};

pub(super) struct Publisher(MultiplexedConnection);

impl Connection for Publisher {
    type Address = Client;

    fn parse(broker: &Broker, _: Duration) -> Result<Client> {
        Client::open(broker.url.as_str()).map_err(|_| {
            Kind::Invalid.error("a Redis URL is redis://user:password@host:port/database-number")
        })
    }

    async fn connect(client: &Client) -> Result<Self> {
        // The route's own timeout applies.
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let connection = client.get_multiplexed_async_connection_with_config(&config).await;
        let mut connection = connection.map_err(unavailable)?;
        // A longer command with no password gets an error that does not name the cause. An ACL may forbid this one.
        match redis::cmd("PING").exec_async(&mut connection).await {
            Err(error) if error.code() != Some("NOPERM") => Err(unavailable(error)),
            _ => Ok(Self(connection)),
        }
    }

    async fn examine(&self, _: &Client, _: &[String]) -> Result<Vec<Finding>> {
        let rules = [
            ("appendonly", &["no"][..], "yes", "a restart loses entries"),
            ("appendfsync", &["no", "everysec"], "always", "a power cut loses the last entries"),
            ("maxmemory-policy", &["allkeys"], "noeviction", "a stream can be evicted"),
        ];
        let mut findings = Vec::new();
        for (name, risky, safe, risk) in rules {
            let read = redis::cmd("CONFIG").arg("GET").arg(name).query_async(&mut self.0.clone()).await;
            let (_, value): (String, String) = read.map_err(unavailable)?;
            findings.extend(risky.iter().any(|start| value.starts_with(start)).then(|| {
                weakness(
                    format!("`{name}` is {value}, so {risk}"),
                    format!("`CONFIG SET {name} {safe}`, and the same in redis.conf"),
                )
            }));
        }
        Ok(findings)
    }

    async fn publish(&self, envelope: &Envelope<'_>) -> Result<(), Failure> {
        let event = envelope.event;
        let mut add = redis::cmd("XADD");
        add.arg(&event.topic)
            .arg("*")
            .arg("data")
            .arg(&event.body()[..])
            .arg("datacontenttype")
            .arg(&event.content_type);
        for (name, value) in envelope.broker_headers("", |name| name == "data")? {
            add.arg(name).arg(&*value);
        }
        add.exec_async(&mut self.0.clone()).await.map_err(|error| {
            let fault = match error.code() {
                // These concern one stream, and an operator can mend them.
                Some("WRONGTYPE" | "NOPERM") => Fault::NoPlace,
                // No password, a replica, no memory, a failing disk, or still loading.
                Some(_) => Fault::Unreachable,
                None => Fault::Unavailable,
            };
            Failure::new(fault, error.to_string())
        })
    }
}
