//! Reading queues. The consumer is exclusive, so that the next owner starts only once the broker has put back
//! what the last one held.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use estorno_core::{
    config::Broker,
    error::{Kind, Result},
    limits,
    received::Received,
};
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

use super::{
    ATTRIBUTE_PREFIX, Publisher, describe, named, short, socket,
    streams::{self, Mark},
};
use crate::broker::{
    Interest, Places,
    link::Connection,
    subscription::{Sink, Subscriber},
};

/// After two of these with no word, the broker frees a dead node's queue. Its own default is a minute.
const HEARTBEAT_SECONDS: u16 = 10;
pub(super) const NORMAL_CLOSE: u16 = 200;

pub struct Consumer {
    connection: lapin::Connection,
    queues: Vec<Queue>,
    places: Arc<Places>,
}

struct Queue {
    name: ShortString,
    /// Its own, since delivery tags are in order only within one consumer.
    channel: Channel,
    consumer: lapin::Consumer,
    tags: LastTags,
    is_stream: bool,
    /// In a stream that the route has read before.
    next_offset: Option<i64>,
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

async fn inspect(channel: &Channel, name: &ShortString) -> Result<lapin::Queue> {
    let options = QueueDeclareOptions { passive: true, ..Default::default() };
    channel.queue_declare(name.clone(), options, Default::default()).await.map_err(describe)
}

impl Subscriber for Consumer {
    type Address = AMQPUri;
    /// The queue's index, the delivery tag, and the place in a stream.
    type Receipt = (usize, (u64, Option<Mark>));
    type End = Vec<QueueEnd>;
    const COUNTS_RETURNS: bool = true;

    fn parse(broker: &Broker, timeout: Duration) -> Result<AMQPUri> {
        let mut address = Publisher::parse(broker, timeout)?;
        address.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
        Ok(address)
    }

    async fn subscribe(address: &AMQPUri, interest: &Interest) -> Result<Self> {
        let connection = socket::connect(address, named()).await;
        let connection = connection.map_err(|error| describe(error).context("cannot connect"))?;
        let mut queues = Vec::new();
        for name in &interest.topics {
            let name =
                short("a queue's name", name).map_err(|failure| Kind::Invalid.error(failure.message))?;
            queues.push(Queue::open(&connection, name, &interest.places).await?);
        }
        Ok(Self { connection, queues, places: interest.places.clone() })
    }

    async fn read(&self, sink: &Sink<Self::Receipt>) -> Result<Infallible> {
        Ok(try_join_all((0..self.queues.len()).map(|index| self.read_queue(index, sink))).await?.remove(0))
    }

    async fn acknowledge(&self, receipts: Vec<Self::Receipt>) -> Result<()> {
        for (index, (last, mark)) in std::collections::BTreeMap::from_iter(receipts) {
            let Queue { name, channel, tags, .. } = &self.queues[index];
            tags.acknowledged.store(last, Relaxed);
            mark.inspect(|mark| mark.store(&self.places, name));
            channel.basic_ack(last, BasicAckOptions { multiple: true }).await.map_err(describe)?;
        }
        Ok(())
    }

    /// A stream counts what has been read too.
    async fn backlog(&self, taken: u64) -> Result<u64> {
        let mut total = taken;
        for Queue { name, channel, is_stream, .. } in &self.queues {
            let ready = u64::from(inspect(channel, name).await?.message_count());
            total += if *is_stream { 0 } else { ready };
        }
        Ok(total)
    }

    async fn end(&self) -> Result<Self::End> {
        let mut ends = Vec::new();
        for Queue { name, channel, tags, is_stream, .. } in &self.queues {
            let ready = u64::from(inspect(channel, name).await?.message_count());
            let highest_tag = tags.acknowledged.load(Relaxed) + limits::UNACKNOWLEDGED as u64 + ready;
            ends.push(QueueEnd { was_drained: ready == 0 || *is_stream, highest_tag });
        }
        Ok(ends)
    }

    async fn has_passed(&self, ends: &Self::End) -> Result<bool> {
        Ok(ends.iter().zip(&self.queues).all(|(end, Queue { tags, .. })| {
            let acknowledged = tags.acknowledged.load(Relaxed);
            acknowledged >= end.highest_tag || (end.was_drained && acknowledged == tags.read.load(Relaxed))
        }))
    }

    async fn close(self) {
        for queue in &self.queues {
            let _ = queue.channel.close(NORMAL_CLOSE, "".into()).await;
        }
        let _ = self.connection.close(NORMAL_CLOSE, "".into()).await;
    }
}

impl Consumer {
    async fn read_queue(
        &self,
        index: usize,
        sink: &Sink<<Self as Subscriber>::Receipt>,
    ) -> Result<Infallible> {
        let Queue { name, channel, consumer, tags, is_stream, next_offset } = &self.queues[index];
        let mut deliveries = consumer.clone();
        let mut next_offset = *next_offset;
        while let Some(delivery) = deliveries.next().await.transpose().map_err(describe)? {
            let mark = is_stream.then(|| Mark::of(&delivery)).flatten();
            // Other readers' bookmarks take offsets too.
            if let Some(from) = next_offset.filter(|next| mark.is_some_and(|mark| mark.offset > *next))
                && streams::peek(&self.connection, name, 0).await?.is_some_and(|first| first.offset > from)
            {
                self.places
                    .report_gap(format!(
                        "the stream `{name}` removed messages from the offset {from} on before they were read"
                    ))
                    .await;
            }
            next_offset = mark.map(|mark| mark.offset + 1);
            tags.read.store(delivery.delivery_tag, Relaxed);
            let receipt = (index, (delivery.delivery_tag, mark));
            sink.put(received(name, delivery, mark), receipt).await;
        }
        // A broker that is stopping ends it too, and then answers nothing.
        let answer = inspect(channel, name).await;
        if answer.is_ok() || answer.is_err_and(|cause| cause.is(Kind::NotFound)) {
            report_deletion(&self.places, name).await;
        }
        Err(Kind::Unavailable.error(format!("the broker ended the subscription to `{name}`")))
    }
}

impl Queue {
    async fn open(connection: &lapin::Connection, name: ShortString, places: &Places) -> Result<Self> {
        let channel = connection.create_channel().await.map_err(describe)?;
        let found = inspect(&channel, &name).await;
        if found.as_ref().is_err_and(|cause| cause.is(Kind::NotFound)) {
            report_deletion(places, &name).await;
        }
        let consumers = found?.consumer_count();
        let tags = LastTags::default();
        let window = limits::UNACKNOWLEDGED as u16;
        if places.get::<String>(name.as_str()).is_none() {
            places.set(name.as_str(), "");
        }
        if streams::is_stream(connection, &name).await? {
            let next_offset = streams::resume(connection, &name, places).await?;
            let (channel, consumer) =
                streams::consume_from(connection, &name, next_offset.unwrap_or(0), window)
                    .await
                    .map_err(describe)?;
            return Ok(Self { name, channel, consumer, tags, is_stream: true, next_offset });
        }
        // A quorum queue ignores `exclusive`.
        if consumers > 0 {
            return Err(Kind::Unavailable
                .error(format!("the queue `{name}` has another consumer, and order by key needs it alone")));
        }
        channel.basic_qos(window, Default::default()).await.map_err(describe)?;
        let options = BasicConsumeOptions { exclusive: true, ..Default::default() };
        let consumer = channel
            .basic_consume(name.clone(), "estorno".into(), options, Default::default())
            .await
            .map_err(describe)?;
        Ok(Self { name, channel, consumer, tags, is_stream: false, next_offset: None })
    }
}

async fn report_deletion(places: &Places, queue: &ShortString) {
    if places.get::<String>(queue.as_str()).is_some() {
        places.report_gap(format!("the queue `{queue}` was deleted, with any messages that it had")).await;
        places.remove(queue.as_str());
    }
}

fn received(
    queue: &ShortString,
    Delivery { routing_key, properties, data, .. }: Delivery,
    mark: Option<Mark>,
) -> Received {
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
        stable_id: text(properties.message_id()).or(mark.map(|mark| format!("{queue}:{mark}").into())),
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
