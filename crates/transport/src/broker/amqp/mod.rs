//! RabbitMQ: persistent, mandatory and confirmed.
//!
//! The broker refuses a message by closing its channel, and with it every other message on that channel. So
//! each message in flight has a channel to itself, and a refusal blames only its own event.

mod checkup;
mod consume;
mod frames;
mod socket;
mod streams;

use std::{sync::Mutex, time::Duration};

use estorno_core::{
    checkup::Finding,
    config::{Broker, BrokerKind},
    error::{Error, Kind, Result},
    relay::{Failure, Fault},
};
use lapin::{
    BasicProperties, Channel, Confirmation, ConnectionProperties, ErrorKind,
    options::BasicPublishOptions,
    types::{AMQPValue, FieldTable, ShortString},
    uri::AMQPUri,
};

use super::{
    driver::Driver,
    link::{Connection, Link},
    subscription,
};
use crate::Envelope;

pub(super) const DRIVER: Driver = Driver {
    kind: BrokerKind::Amqp,
    publisher: Link::<Publisher>::open,
    subscriber: Some(subscription::prepare::<consume::Consumer>),
};

const PERSISTENT: u8 = 2;
const ATTRIBUTE_PREFIX: &str = "cloudEvents_";

pub(super) struct Publisher {
    connection: lapin::Connection,
    idle: Mutex<Vec<Channel>>,
}

fn named() -> ConnectionProperties {
    ConnectionProperties::default().with_connection_name("estorno".into())
}

impl Connection for Publisher {
    type Address = AMQPUri;

    fn parse(broker: &Broker, _: Duration) -> Result<AMQPUri> {
        let mut address: AMQPUri = broker
            .url
            .as_str()
            .parse()
            .map_err(|_| Kind::Invalid.error("the AMQP URL or its query is invalid"))?;
        // People end a URL with a slash, and mean the default virtual host.
        if address.vhost.is_empty() {
            address.vhost = "/".into();
        }
        Ok(address)
    }

    async fn connect(address: &AMQPUri) -> Result<Self> {
        let connection = lapin::Connection::connect_uri(address.clone(), named()).await;
        Ok(Self { connection: connection.map_err(describe)?, idle: Mutex::default() })
    }

    async fn examine(&self, _: &AMQPUri, queues: &[String]) -> Result<Vec<Finding>> {
        checkup::examine(&self.connection, queues).await
    }

    fn obstacle(&self) -> Option<String> {
        let status = self.connection.status();
        (status.connected() && status.blocked()).then(|| {
            "RabbitMQ has a memory or disk alarm, and blocks every publisher: see `rabbitmq-diagnostics alarms`".into()
        })
    }

    async fn publish(&self, envelope: &Envelope<'_>) -> Result<(), Failure> {
        let exchange = short("the exchange", envelope.exchange.as_deref().unwrap_or_default())?;
        let routing_key =
            short("the routing key", envelope.routing_key.as_ref().unwrap_or(&envelope.event.topic))?;
        let properties = properties(envelope)?;
        let channel = self.channel().await.map_err(failure)?;
        let options = BasicPublishOptions { mandatory: true, ..Default::default() };
        let body = envelope.event.body();
        let sent =
            channel.basic_publish(exchange.clone(), routing_key.clone(), options, &body, properties).await;
        let confirmation = sent.map_err(failure)?.await.map_err(failure)?;
        self.idle.lock().expect("no panic holds this lock").push(channel);
        let cause = match confirmation {
            Confirmation::Ack(None) => return Ok(()),
            // RabbitMQ confirms a message that it has returned.
            Confirmation::Ack(Some(_)) if exchange.is_empty() => {
                format!("there is no queue named `{routing_key}`")
            }
            Confirmation::Ack(Some(_)) => {
                let unbound = format!("no queue is bound to `{exchange}` for `{routing_key}`");
                // The delayed-message exchange stores a message, and returns it as well.
                match envelope.header("x-delay").map(|_| checkup::is_delayed(&self.connection, &exchange)) {
                    None => unbound,
                    Some(is_delayed) => match is_delayed.await {
                        Some(true) => return Ok(()),
                        Some(false) => unbound,
                        None => {
                            let doubt = "or it is a delayed exchange and has the message. Let this user configure it, so that Estorno can ask";
                            return Err(Failure::new(Fault::Unsendable, format!("{unbound}, {doubt}")));
                        }
                    },
                }
            }
            _ => format!("a queue for `{routing_key}` did not take the message, as when it is full"),
        };
        Err(Failure::new(Fault::NoPlace, cause))
    }
}

impl Publisher {
    async fn channel(&self) -> lapin::Result<Channel> {
        if let Some(channel) = self.idle.lock().expect("no panic holds this lock").pop() {
            return Ok(channel);
        }
        let channel = self.connection.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        Ok(channel)
    }
}

fn short(what: &str, text: &str) -> Result<ShortString, Failure> {
    ShortString::try_new(text)
        .map_err(|_| Failure::new(Fault::Unsendable, format!("{what} is over AMQP's limit of 255 bytes")))
}

fn properties(envelope: &Envelope) -> Result<BasicProperties, Failure> {
    let mut table = FieldTable::default();
    for (name, value) in envelope.broker_headers(ATTRIBUTE_PREFIX, |_| false)? {
        table.insert(short("a header's name", &name)?, AMQPValue::LongString((*value).into()));
    }
    let event = envelope.event;
    Ok(BasicProperties::default()
        .with_delivery_mode(PERSISTENT)
        .with_headers(table)
        .with_message_id(short("the event's id", &event.id)?)
        .with_correlation_id(short("the correlation id", &event.correlation_id)?)
        .with_content_type(short("the content type", &event.content_type)?))
}

fn describe(error: lapin::Error) -> Error {
    let ErrorKind::ProtocolError(refusal) = error.kind() else { return Kind::Unavailable.wrap(error) };
    let kind = match refusal.get_id() {
        // A queue whose node is down gets a 404 too, and RabbitMQ tells the two apart only in the reply's text.
        404 if refusal.get_message().as_str().contains("no queue") => Kind::NotFound,
        406 => Kind::Rejected,
        _ => Kind::Unavailable,
    };
    kind.error(refusal.get_message().as_str()).caused_by(error)
}

fn failure(error: lapin::Error) -> Failure {
    let ErrorKind::ProtocolError(refusal) = error.kind() else {
        return Failure::new(Fault::Unavailable, error.to_string());
    };
    let fault = match refusal.get_id() {
        // No right to the exchange, or no such exchange.
        403 | 404 => Fault::NoPlace,
        // Too large, or a header that the broker reads itself.
        311 | 406 => Fault::Unsendable,
        _ => Fault::Unavailable,
    };
    Failure::new(fault, refusal.get_message().as_str())
}
