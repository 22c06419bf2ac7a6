//! Stream queues. The broker keeps no position in one, so the route does.

use std::time::Duration;

use estorno_core::{
    error::{Kind, Result},
    text::stable_hash,
};
use futures_util::StreamExt;
use lapin::{
    Channel, Connection,
    message::Delivery,
    options::BasicConsumeOptions,
    types::{AMQPValue, FieldTable, ShortString},
};

use super::{consume::NORMAL_CLOSE, describe};
use crate::broker::Places;

const OFFSET: &str = "x-stream-offset";
/// How long a stream has to give a message that it should have.
const PATIENCE: Duration = Duration::from_secs(3);

/// A message's offset, and a hash that tells it from one at that offset in a stream that was made again.
#[derive(Clone, Copy, PartialEq)]
pub struct Mark {
    pub offset: i64,
    hash: u64,
}

impl Mark {
    pub fn of(delivery: &Delivery) -> Option<Self> {
        let offset = delivery.properties.headers().as_ref()?.inner().get(OFFSET)?.as_long_long_int()?;
        Some(Self { offset, hash: stable_hash(&delivery.data) })
    }

    fn stored(places: &Places, queue: &ShortString) -> Option<Self> {
        let text: String = places.get(queue.as_str())?;
        let (offset, hash) = text.split_once(':')?;
        Some(Self { offset: offset.parse().ok()?, hash: hash.parse().ok()? })
    }

    pub fn store(self, places: &Places, queue: &ShortString) {
        places.set(queue.as_str(), self);
    }
}

impl std::fmt::Display for Mark {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}:{}", self.offset, self.hash)
    }
}

/// A stream begins at its oldest message if it no longer has `offset`.
pub(super) async fn consume_from(
    connection: &Connection,
    queue: &ShortString,
    offset: i64,
    prefetch: u16,
) -> lapin::Result<(Channel, lapin::Consumer)> {
    let channel = connection.create_channel().await?;
    let mut arguments = FieldTable::default();
    arguments.insert(OFFSET.into(), AMQPValue::LongLongInt(offset));
    channel.basic_qos(prefetch, Default::default()).await?;
    let consumer = channel
        .basic_consume(queue.clone(), "estorno".into(), BasicConsumeOptions::default(), arguments)
        .await?;
    Ok((channel, consumer))
}

/// The other kinds of queue refuse an offset.
pub(super) async fn is_stream(connection: &Connection, queue: &ShortString) -> Result<bool> {
    match consume_from(connection, queue, 0, 1).await.map_err(describe) {
        Ok((channel, _)) => channel.close(NORMAL_CLOSE, "".into()).await.map(|()| true).map_err(describe),
        Err(error) if error.is(Kind::Rejected) => Ok(false),
        Err(error) => Err(error),
    }
}

pub(super) async fn peek(connection: &Connection, queue: &ShortString, offset: i64) -> Result<Option<Mark>> {
    let (channel, mut consumer) = consume_from(connection, queue, offset, 1).await.map_err(describe)?;
    let first =
        tokio::time::timeout(PATIENCE, consumer.next()).await.ok().flatten().transpose().map_err(describe)?;
    channel.close(NORMAL_CLOSE, "".into()).await.map_err(describe)?;
    Ok(first.as_ref().and_then(Mark::of))
}

/// The offset to read next, if the route has read any.
pub(super) async fn resume(
    connection: &Connection,
    queue: &ShortString,
    places: &Places,
) -> Result<Option<i64>> {
    let Some(last) = Mark::stored(places, queue) else { return Ok(None) };
    if peek(connection, queue, last.offset)
        .await?
        .is_some_and(|found| found == last || found.offset > last.offset)
    {
        return Ok(Some(last.offset + 1));
    }
    places
        .report_gap(format!(
            "the stream `{queue}` lacks the last message that was read, as when it is deleted and made again"
        ))
        .await;
    places.set(queue.as_str(), "");
    Ok(None)
}
