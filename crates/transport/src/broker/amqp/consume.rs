//! Reading queues. The consumer is exclusive, so that the next owner starts only once the broker has put back
//! what the last one held.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use estorno_core::{config::Broker, limits, received::Received};
use futures_util::{StreamExt, future::try_join_all};
use jiff::Timestamp;
use lapin::{
    Channel,
    message::Delivery,
    options::{BasicAckOptions, BasicConsumeOptions, QueueDeclareOptions},
    types::{AMQPValue, ShortString},
    uri::AMQPUri,
};
use serde_json::{Value as Json, json};

use super::{ATTRIBUTE_PREFIX, Publisher, failure, short};
use crate::broker::{
    Interest,
    link::Connection,
    subscription::{Sink, Subscriber},
};

/// After two of these with no word, the broker frees a dead node's queue. Its own default is a minute.
const HEARTBEAT_SECONDS: u16 = 10;
const NORMAL_CLOSE: u16 = 200;

pub struct Consumer {
    connection: lapin::Connection,
    /// A channel for each, since delivery tags are in order only within one consumer.
    queues: Vec<(ShortString, Channel, lapin::Consumer)>,
    /// For each queue.
    tags: Vec<LastTags>,
}

/// Delivery tags count a channel's messages from 1.
#[derive(Default)]
struct LastTags {
    read: AtomicU64,
    acknowledged: AtomicU64,
}

/// A queue has no positions, so its end is a count.
pub struct QueueEnd {
    was_drained: bool,
    /// No message that the queue had can get a higher tag.
    highest_tag: u64,
}

fn describe(error: lapin::Error) -> String {
    failure(error).message
}

async fn inspect(channel: &Channel, name: &ShortString) -> Result<lapin::Queue, String> {
    let options = QueueDeclareOptions { passive: true, ..Default::default() };
    channel.queue_declare(name.clone(), options, Default::default()).await.map_err(describe)
}

impl Subscriber for Consumer {
    type Address = AMQPUri;
    /// The queue's index, and the delivery tag.
    type Receipt = (usize, u64);
    type End = Vec<QueueEnd>;

    fn parse(broker: &Broker, timeout: Duration) -> Result<AMQPUri, String> {
        let mut address = Publisher::parse(broker, timeout)?;
        address.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
        Ok(address)
    }

    async fn subscribe(address: &AMQPUri, interest: &Interest) -> Result<Self, String> {
        let connection =
            Publisher::connect(address).await.map_err(|cause| format!("cannot connect: {cause}"))?.connection;
        let mut queues = Vec::new();
        for name in &interest.topics {
            let name = short("a queue's name", name).map_err(|failure| failure.message)?;
            let channel = connection.create_channel().await.map_err(describe)?;
            // A quorum queue ignores `exclusive`.
            if inspect(&channel, &name).await?.consumer_count() > 0 {
                return Err(format!(
                    "the queue `{name}` has another consumer, and order by key needs it alone"
                ));
            }
            channel.basic_qos(limits::UNACKNOWLEDGED as u16, Default::default()).await.map_err(describe)?;
            let options = BasicConsumeOptions { exclusive: true, ..Default::default() };
            let consumer =
                channel.basic_consume(name.clone(), "estorno".into(), options, Default::default()).await;
            queues.push((name, channel, consumer.map_err(describe)?));
        }
        Ok(Self { connection, tags: queues.iter().map(|_| LastTags::default()).collect(), queues })
    }

    async fn read(&self, sink: &Sink<Self::Receipt>) -> Result<Infallible, String> {
        let read_one = |index: usize| async move {
            let (name, _, consumer) = &self.queues[index];
            let mut deliveries = consumer.clone();
            while let Some(delivery) = deliveries.next().await.transpose().map_err(describe)? {
                let receipt = (index, delivery.delivery_tag);
                self.tags[index].read.store(delivery.delivery_tag, Relaxed);
                sink.put(received(name, delivery), receipt).await;
            }
            Err::<Infallible, _>(format!("the broker ended the subscription to `{name}`"))
        };
        Ok(try_join_all((0..self.queues.len()).map(read_one)).await?.remove(0))
    }

    async fn acknowledge(&self, receipts: Vec<Self::Receipt>) -> Result<(), String> {
        for (index, last) in std::collections::BTreeMap::from_iter(receipts) {
            self.tags[index].acknowledged.store(last, Relaxed);
            self.queues[index]
                .1
                .basic_ack(last, BasicAckOptions { multiple: true })
                .await
                .map_err(describe)?;
        }
        Ok(())
    }

    async fn backlog(&self, taken: u64) -> Result<u64, String> {
        let mut total = taken;
        for (name, channel, _) in &self.queues {
            total += u64::from(inspect(channel, name).await?.message_count());
        }
        Ok(total)
    }

    async fn end(&self) -> Result<Self::End, String> {
        let mut ends = Vec::new();
        for ((name, channel, _), tags) in self.queues.iter().zip(&self.tags) {
            let ready = u64::from(inspect(channel, name).await?.message_count());
            let highest_tag = tags.acknowledged.load(Relaxed) + limits::UNACKNOWLEDGED as u64 + ready;
            ends.push(QueueEnd { was_drained: ready == 0, highest_tag });
        }
        Ok(ends)
    }

    async fn has_passed(&self, ends: &Self::End, _: bool) -> Result<bool, String> {
        Ok(ends.iter().zip(&self.tags).all(|(end, tags)| {
            let acknowledged = tags.acknowledged.load(Relaxed);
            acknowledged >= end.highest_tag || (end.was_drained && acknowledged == tags.read.load(Relaxed))
        }))
    }

    async fn close(self) {
        for (_, channel, _) in &self.queues {
            let _ = channel.close(NORMAL_CLOSE, "".into()).await;
        }
        let _ = self.connection.close(NORMAL_CLOSE, "".into()).await;
    }
}

fn received(queue: &ShortString, Delivery { routing_key, properties, data, .. }: Delivery) -> Received {
    let text = |value: &Option<ShortString>| value.as_ref().map(|text| Vec::from(text.as_str()));
    let standard = [
        ("content-type", properties.content_type()),
        ("cloudEvents_correlationid", properties.correlation_id()),
    ];
    let standard = standard.into_iter().filter_map(|(name, value)| Some((name.to_owned(), text(value)?)));
    let table = properties.headers().iter().flatten().filter_map(|(name, value)| {
        let value = match value {
            AMQPValue::Void => return None,
            AMQPValue::LongString(text) => text.as_bytes().into(),
            AMQPValue::ByteArray(bytes) => bytes.as_slice().into(),
            other => to_json(other).to_string().into(),
        };
        // The binding allows either separator.
        Some((name.as_str().replacen("cloudEvents:", ATTRIBUTE_PREFIX, 1), value))
    });
    Received {
        topic: if routing_key.as_str().is_empty() { queue } else { &routing_key }.to_string(),
        key: None,
        headers: standard.chain(table).collect(),
        prefix: ATTRIBUTE_PREFIX,
        stable_id: text(properties.message_id()),
        time: properties
            .timestamp()
            .and_then(|seconds| Timestamp::from_second(seconds.try_into().ok()?).ok()),
        payload: Some(data.into()),
    }
}

fn to_json(value: &AMQPValue) -> Json {
    match value {
        AMQPValue::LongString(text) => text.to_string().into(),
        AMQPValue::FieldArray(items) => items.as_slice().iter().map(to_json).collect(),
        AMQPValue::FieldTable(table) => {
            table.into_iter().map(|(name, value)| (name.as_str(), to_json(value))).collect()
        }
        // serde writes each of the others as an object whose one key is its type.
        other => {
            json!(other).as_object().and_then(|tagged| tagged.values().next().cloned()).unwrap_or_default()
        }
    }
}
