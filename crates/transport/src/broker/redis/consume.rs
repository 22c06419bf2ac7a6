//! Reading streams in a consumer group.
//!
//! Every owner of a route has the same consumer name, and takes messages only from that name's pending list. So
//! what a dead owner held, or a frozen one took, still comes in order.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    time::{Duration, Instant},
};

use estorno_core::{
    config::Broker,
    received::{Received, plain_text},
};
use jiff::Timestamp;
use redis::{Client, Cmd, FromRedisValue, Value, aio::MultiplexedConnection, cmd};

use super::Publisher;
use crate::broker::{
    Interest,
    link::Connection,
    subscription::{Sink, Subscriber},
    within,
};

const NAME: &str = "estorno";
const COUNT: usize = 256;
const BLOCK_MILLIS: usize = 1000;
const SILENCE: Duration = Duration::from_secs(30);
/// Another consumer of the group is taken for dead once it has held a message this long.
const ABANDONED: Duration = Duration::from_secs(10);

/// Milliseconds, and a count within them.
type EntryId = (u64, u64);

pub struct Consumer {
    /// A blocking read holds up all else on its connection.
    reading: MultiplexedConnection,
    other: MultiplexedConnection,
    streams: Vec<String>,
    group: String,
}

async fn ask<T: FromRedisValue>(connection: &MultiplexedConnection, command: &Cmd) -> Result<T, String> {
    within(SILENCE, async {
        command.query_async(&mut connection.clone()).await.map_err(|error| error.to_string())
    })
    .await
}

impl Subscriber for Consumer {
    type Address = Client;
    /// The stream's index, and the entry.
    type Receipt = (usize, EntryId);
    /// The last entry of each stream, if it has any.
    type End = Vec<Option<EntryId>>;

    fn parse(broker: &Broker, timeout: Duration) -> Result<Client, String> {
        Publisher::parse(broker, timeout)
    }

    async fn subscribe(
        client: &Client,
        Interest { topics, group, start, .. }: &Interest,
    ) -> Result<Self, String> {
        let connect =
            || async { Publisher::connect(client).await.map_err(|cause| format!("cannot connect: {cause}")) };
        let (Publisher(reading), Publisher(other)) = (connect().await?, connect().await?);
        let before = start.and_then(|time| u64::try_from(time.as_millisecond() - 1).ok());
        let after = text(before.map_or((0, 0), |millis| (millis, u64::MAX)));
        for stream in topics {
            match ask::<()>(&other, cmd("XGROUP").arg("CREATE").arg(stream).arg(group).arg(&after)).await {
                Err(cause) if cause.contains("requires the key to exist") => {
                    return Err(format!("there is no stream named `{stream}` yet"));
                }
                Err(cause) if !cause.contains("BUSYGROUP") => return Err(cause),
                _ => {}
            }
        }
        Ok(Self { reading, other, streams: topics.clone(), group: group.clone() })
    }

    async fn read(&self, sink: &Sink<Self::Receipt>) -> Result<Infallible, String> {
        let mut cursors = vec![(0, 0); self.streams.len()];
        // What another consumer holds is older than all that is unread, so it gets one chance to go first.
        if self.reclaim(&cursors, sink).await? {
            tokio::time::sleep(ABANDONED).await;
            self.reclaim(&cursors, sink).await?;
        }
        let mut reclaimed = Instant::now();
        loop {
            if reclaimed.elapsed() > ABANDONED / 2 {
                self.reclaim(&cursors, sink).await?;
                reclaimed = Instant::now();
            }
            let pending = self.read_group(&[], cursors.iter().copied().map(text).collect()).await?;
            let mut is_idle = true;
            for (index, stream) in list(pending).enumerate() {
                for (id, fields) in entries(list(stream).nth(1).unwrap_or(Value::Nil)) {
                    (cursors[index], is_idle) = (id, false);
                    self.give(index, id, fields, sink).await?;
                }
            }
            if is_idle {
                self.read_group(&[("BLOCK", BLOCK_MILLIS)], vec![">".into(); self.streams.len()]).await?;
            }
        }
    }

    async fn acknowledge(&self, receipts: Vec<Self::Receipt>) -> Result<(), String> {
        let mut by_stream = BTreeMap::<_, Vec<_>>::new();
        for (index, id) in receipts {
            by_stream.entry(index).or_default().push(text(id));
        }
        for (index, ids) in by_stream {
            ask::<()>(&self.other, self.on_group("XACK", index).arg(ids)).await?;
        }
        Ok(())
    }

    async fn backlog(&self, _: u64) -> Result<u64, String> {
        let mut total = 0;
        for stream in &self.streams {
            let group = self.group_info(stream).await?;
            let counts = ["pending", "lag"].map(|name| group.get(name)?.as_ref()?.parse::<u64>().ok());
            total += counts.into_iter().flatten().sum::<u64>();
        }
        Ok(total)
    }

    async fn end(&self) -> Result<Self::End, String> {
        let mut ends = Vec::new();
        for stream in &self.streams {
            let last = ask(&self.other, cmd("XREVRANGE").arg(stream).arg(&["+", "-", "COUNT", "1"])).await?;
            ends.push(entries(last).pop().map(|(id, _)| id));
        }
        Ok(ends)
    }

    /// An entry goes from unread to pending, so asking in that order misses none.
    async fn has_passed(&self, ends: &Self::End, _: bool) -> Result<bool, String> {
        for (index, end) in ends.iter().enumerate().filter_map(|(index, end)| Some((index, (*end)?))) {
            let given = self.group_info(&self.streams[index]).await?.remove("last-delivered-id").flatten();
            if given.as_deref().and_then(parse_id) < Some(end) {
                return Ok(false);
            }
            let pending =
                ask(&self.other, self.on_group("XPENDING", index).arg("-").arg(text(end)).arg(1)).await?;
            if list(pending).len() > 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn close(self) {}
}

impl Consumer {
    fn on_group(&self, command: &str, index: usize) -> Cmd {
        cmd(command).arg(&self.streams[index]).arg(&self.group).clone()
    }

    /// Empty if the stream has no such group.
    async fn group_info(&self, stream: &str) -> Result<BTreeMap<String, Option<String>>, String> {
        let groups: Vec<BTreeMap<String, Option<String>>> =
            ask(&self.other, cmd("XINFO").arg("GROUPS").arg(stream)).await?;
        let is_own = |group: &BTreeMap<_, Option<String>>| {
            group.get("name").is_some_and(|name| name.as_ref() == Some(&self.group))
        };
        Ok(groups.into_iter().find(is_own).unwrap_or_default())
    }

    async fn read_group(&self, options: &[(&str, usize)], after: Vec<String>) -> Result<Value, String> {
        let mut read = cmd("XREADGROUP");
        read.arg("GROUP").arg(&self.group).arg(NAME).arg("COUNT").arg(COUNT).arg(options);
        ask(&self.reading, read.arg("STREAMS").arg(&self.streams).arg(after)).await
    }

    /// Takes what other consumers have abandoned, and says whether they held anything.
    async fn reclaim(&self, cursors: &[EntryId], sink: &Sink<(usize, EntryId)>) -> Result<bool, String> {
        let (idle, mut found) = (ABANDONED.as_millis() as u64, false);
        for (index, cursor) in cursors.iter().enumerate() {
            let summary = ask(&self.other, &self.on_group("XPENDING", index)).await?;
            let holders =
                list(summary).skip(3).flat_map(list).filter_map(|holder| list(holder).next().map(bytes));
            for holder in holders.filter(|holder| holder != NAME.as_bytes()).collect::<Vec<_>>() {
                found = true;
                loop {
                    let mut abandoned = self.on_group("XPENDING", index);
                    abandoned.arg("IDLE").arg(idle).arg("-").arg("+").arg(COUNT).arg(&holder);
                    let ids: Vec<_> = list(ask(&self.other, &abandoned).await?)
                        .filter_map(|entry| list(entry).next().map(bytes))
                        .collect();
                    if ids.is_empty() {
                        break;
                    }
                    let claimed =
                        ask(&self.other, self.on_group("XCLAIM", index).arg(NAME).arg(idle).arg(ids)).await?;
                    // Reading the pending list will come to those beyond the cursor.
                    for (id, fields) in entries(claimed).into_iter().filter(|(id, _)| id <= cursor) {
                        self.give(index, id, fields, sink).await?;
                    }
                }
            }
        }
        Ok(found)
    }

    async fn give(
        &self,
        index: usize,
        id: EntryId,
        fields: Vec<Vec<u8>>,
        sink: &Sink<(usize, EntryId)>,
    ) -> Result<(), String> {
        let stream = &self.streams[index];
        if fields.is_empty() {
            tracing::warn!(
                "the entry {} of the stream `{stream}` was deleted before it was acknowledged",
                text(id)
            );
            return self.acknowledge(vec![(index, id)]).await;
        }
        sink.put(received(stream, id, fields), (index, id)).await;
        Ok(())
    }
}

fn text((millis, count): EntryId) -> String {
    format!("{millis}-{count}")
}

fn parse_id(text: &str) -> Option<EntryId> {
    let (millis, count) = text.split_once('-')?;
    millis.parse().ok().zip(count.parse().ok())
}

fn list(value: Value) -> std::vec::IntoIter<Value> {
    match value {
        Value::Map(pairs) => pairs.into_iter().map(|(name, value)| Value::Array(vec![name, value])).collect(),
        other => other.into_sequence().unwrap_or_default(),
    }
    .into_iter()
}

fn bytes(value: Value) -> Vec<u8> {
    Vec::from_redis_value(value).unwrap_or_default()
}

/// Each entry's id, and its names and values in turn. The crate's own types refuse a name that is not UTF-8.
fn entries(value: Value) -> Vec<(EntryId, Vec<Vec<u8>>)> {
    let entry = |entry| {
        let mut parts = list(entry);
        let id = String::from_redis_value(parts.next()?).ok()?;
        Some((parse_id(&id)?, parts.flat_map(list).map(bytes).collect()))
    };
    list(value).filter_map(entry).collect()
}

fn received(stream: &str, id: EntryId, fields: Vec<Vec<u8>>) -> Received {
    let mut fields = fields.into_iter();
    let mut fields: BTreeMap<_, _> =
        std::iter::from_fn(|| Some((plain_text(fields.next()?), fields.next()?))).collect();
    let is_cloud_event = fields.contains_key("specversion");
    let payload = fields.remove("data").or_else(|| {
        let as_text = |(name, value)| {
            (name, String::from_utf8(value).unwrap_or_else(|error| plain_text(error.into_bytes())))
        };
        let object = (!is_cloud_event).then(|| std::mem::take(&mut fields))?;
        Some(serde_json::Value::from_iter(object.into_iter().map(as_text)).to_string().into())
    });
    Received {
        topic: stream.to_owned(),
        key: None,
        headers: fields.into_iter().collect(),
        // Another producer's `id` or `type` is likely to be its entity's.
        prefix: if is_cloud_event { "" } else { "ce_" },
        stable_id: Some(format!("{stream}:{}", text(id)).into()),
        time: id.0.try_into().ok().and_then(|millis| Timestamp::from_millisecond(millis).ok()),
        payload: payload.map(Into::into),
    }
}
