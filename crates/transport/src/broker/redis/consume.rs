//! Reading streams in a consumer group.
//!
//! Every owner of a route has the same consumer name, and takes messages only from that name's pending list. So
//! what a dead owner held, or a frozen one took, still comes in order.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use estorno_core::{
    config::Broker,
    error::{Error, Kind, Result},
};
use redis::{Client, Cmd, FromRedisValue, RedisError, Value, aio::MultiplexedConnection, cmd};

use super::{
    Publisher,
    entries::{EntryId, bytes, entries, list, parse_id, received, text},
    gaps::Extent,
};
use crate::broker::{
    Interest, Places,
    errors::{unavailable, within},
    link::Connection,
    subscription::{Sink, Subscriber},
};

const NAME: &str = "estorno";
const COUNT: usize = 256;
const BLOCK_MILLIS: usize = 1000;
const SILENCE: Duration = Duration::from_secs(30);
/// Another consumer of the group is taken for dead once it has held a message this long.
const ABANDONED: Duration = Duration::from_secs(10);

pub struct Consumer {
    /// A blocking read holds up all else on its connection.
    reading: MultiplexedConnection,
    other: MultiplexedConnection,
    streams: Vec<String>,
    group: String,
    places: Arc<Places>,
}

async fn ask<T: FromRedisValue>(connection: &MultiplexedConnection, command: &Cmd) -> Result<T> {
    within(SILENCE, async { command.query_async(&mut connection.clone()).await.map_err(unavailable) }).await
}

/// The first word of the server's error, if the server sent one.
fn code_of(error: &Error) -> Option<&str> {
    std::error::Error::source(error)?.downcast_ref::<RedisError>()?.code()
}

impl Subscriber for Consumer {
    type Address = Client;
    /// The stream's index, and the entry.
    type Receipt = (usize, EntryId);
    /// The last entry of each stream, if it has any.
    type End = Vec<Option<EntryId>>;

    fn parse(broker: &Broker, timeout: Duration) -> Result<Client> {
        Publisher::parse(broker, timeout)
    }

    async fn subscribe(
        client: &Client,
        Interest { topics, group, start, places, .. }: &Interest,
    ) -> Result<Self> {
        let connect =
            || async { Publisher::connect(client).await.map_err(|error| error.context("cannot connect")) };
        let (Publisher(reading), Publisher(other)) = (connect().await?, connect().await?);
        let before = start.and_then(|time| u64::try_from(time.as_millisecond() - 1).ok());
        let after = before.map_or((0, 0), |millis| (millis, u64::MAX));
        let consumer =
            Self { reading, other, streams: topics.clone(), group: group.clone(), places: places.clone() };
        for index in 0..topics.len() {
            consumer.join(index, after).await?;
        }
        Ok(consumer)
    }

    async fn read(&self, sink: &Sink<Self::Receipt>) -> Result<Infallible> {
        let mut cursors = vec![(0, 0); self.streams.len()];
        // What another consumer holds is older than all that is unread, so it gets one chance to go first.
        if self.reclaim(&cursors, sink).await? {
            tokio::time::sleep(ABANDONED).await;
            self.reclaim(&cursors, sink).await?;
        }
        let mut reclaimed = Instant::now();
        let mut taken = Vec::new();
        for index in 0..self.streams.len() {
            taken.push(self.take_from(index, None).await?.0);
        }
        loop {
            if reclaimed.elapsed() > ABANDONED / 2 {
                self.reclaim(&cursors, sink).await?;
                reclaimed = Instant::now();
            }
            let pending = ask(
                &self.reading,
                &self.read_group(&self.streams, cursors.iter().copied().map(text).collect()),
            )
            .await?;
            let mut is_idle = true;
            for (index, stream) in list(pending).enumerate() {
                for (id, fields) in entries(list(stream).nth(1).unwrap_or(Value::Nil)) {
                    (cursors[index], taken[index], is_idle) = (id, id.max(taken[index]), false);
                    self.give(index, id, fields, sink).await?;
                }
            }
            if is_idle {
                self.take_more(&mut taken).await?;
            }
        }
    }

    async fn acknowledge(&self, receipts: Vec<Self::Receipt>) -> Result<()> {
        let mut by_stream = BTreeMap::<_, Vec<_>>::new();
        for (index, id) in receipts {
            by_stream.entry(index).or_default().push(text(id));
        }
        for (index, ids) in by_stream {
            ask::<()>(&self.other, self.on_group("XACK", index).arg(ids)).await?;
        }
        Ok(())
    }

    async fn backlog(&self, _: u64) -> Result<u64> {
        let mut total = 0;
        for stream in &self.streams {
            let group = self.group_info(stream).await?;
            let counts = ["pending", "lag"].map(|name| group.get(name)?.as_ref()?.parse::<u64>().ok());
            total += counts.into_iter().flatten().sum::<u64>();
        }
        Ok(total)
    }

    async fn end(&self) -> Result<Self::End> {
        let mut ends = Vec::new();
        for stream in &self.streams {
            let last = ask(&self.other, cmd("XREVRANGE").arg(stream).arg(&["+", "-", "COUNT", "1"])).await?;
            ends.push(entries(last).pop().map(|(id, _)| id));
        }
        Ok(ends)
    }

    /// An entry goes from unread to pending, so asking in that order misses none.
    async fn has_passed(&self, ends: &Self::End) -> Result<bool> {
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
    async fn group_info(&self, stream: &str) -> Result<BTreeMap<String, Option<String>>> {
        let groups: Vec<BTreeMap<String, Option<String>>> =
            ask(&self.other, cmd("XINFO").arg("GROUPS").arg(stream)).await?;
        let is_own = |group: &BTreeMap<_, Option<String>>| {
            group.get("name").is_some_and(|name| name.as_ref() == Some(&self.group))
        };
        Ok(groups.into_iter().find(is_own).unwrap_or_default())
    }

    fn read_group(&self, streams: &[String], after: Vec<String>) -> Cmd {
        cmd("XREADGROUP")
            .arg("GROUP")
            .arg(&self.group)
            .arg(NAME)
            .arg("COUNT")
            .arg(COUNT)
            .arg("STREAMS")
            .arg(streams)
            .arg(after)
            .clone()
    }

    async fn extent(&self, index: usize) -> Result<Extent> {
        Ok(self.extent_before(index, None).await?.0)
    }

    /// Redis runs the commands of one write in a row, so the extent is what the command met.
    async fn extent_before(&self, index: usize, command: Option<Cmd>) -> Result<(Extent, Value)> {
        let stream = &self.streams[index];
        let mut commands = redis::pipe();
        commands.cmd("XINFO").arg("STREAM").arg(stream).cmd("XINFO").arg("GROUPS").arg(stream);
        commands.add_command(command.unwrap_or_else(|| cmd("XLEN").arg(stream).clone()));
        let answers = async { commands.query_async(&mut self.reading.clone()).await.map_err(unavailable) };
        match within(SILENCE, answers).await {
            Ok((info, groups, answer)) => Ok((Extent::new(info, groups, &self.group), answer)),
            // Redis has no code for a missing stream.
            Err(_) if ask(&self.reading, cmd("EXISTS").arg(stream)).await == Ok(false) => {
                Err(Kind::Unavailable.error(format!("there is no stream named `{stream}` yet")))
            }
            Err(cause) => Err(cause),
        }
    }

    /// Makes the group if it is missing. A stream's place is the last entry whose deletion needs no more reports.
    async fn join(&self, index: usize, after: EntryId) -> Result<()> {
        let stream = &self.streams[index];
        let extent = self.extent(index).await?;
        let is_known = self.places.get::<String>(stream).is_some();
        if extent.last_given().is_none() {
            if is_known {
                self.places
                    .report_gap(format!("the stream `{stream}`, or its group, was deleted and made again"))
                    .await;
            }
            let count = extent.count_up_to(after).map(|count| ("ENTRIESREAD", count));
            match ask::<()>(
                &self.other,
                cmd("XGROUP").arg("CREATE").arg(stream).arg(&self.group).arg(text(after)).arg(count),
            )
            .await
            {
                Err(cause) if code_of(&cause) != Some("BUSYGROUP") => return Err(cause),
                _ => self.places.set(stream, text(extent.last_deleted())),
            }
        } else if !is_known {
            self.places.set(stream, text((0, 0)));
        }
        Ok(())
    }

    /// Moves new entries to the pending list, or waits for some. `taken` is the last that each stream's group gave.
    async fn take_more(&self, taken: &mut [EntryId]) -> Result<()> {
        let mut found = false;
        for (index, taken) in taken.iter_mut().enumerate() {
            let has_more;
            (*taken, has_more) = self.take_from(index, Some(*taken)).await?;
            found |= has_more;
        }
        if !found {
            let mut wait = cmd("XREAD");
            wait.arg("COUNT").arg(1).arg("BLOCK").arg(BLOCK_MILLIS).arg("STREAMS").arg(&self.streams);
            ask::<Value>(&self.reading, wait.arg(Vec::from_iter(taken.iter().copied().map(text)))).await?;
        }
        Ok(())
    }

    /// Reports what the group skips, and returns its new place and whether that moved. With no `taken`, it only looks.
    async fn take_from(&self, index: usize, taken: Option<EntryId>) -> Result<(EntryId, bool)> {
        let stream = &self.streams[index];
        let read = taken.map(|_| self.read_group(std::slice::from_ref(stream), vec![">".into()]));
        let (extent, answer) = self.extent_before(index, read).await?;
        let new = list(answer)
            .next()
            .filter(|_| taken.is_some())
            .and_then(|found| list(found).nth(1))
            .map(entries)
            .unwrap_or_default();
        let given = extent.last_given().ok_or_else(|| Kind::Unavailable.error("the group was deleted"))?;
        let last = new.last().map_or(given, |(id, _)| *id);
        let reported = self.places.get::<String>(stream).as_deref().and_then(parse_id).unwrap_or_default();
        if extent.trimmed().is_some() || extent.last_deleted() > given.max(reported) {
            self.places
                .report_gap(format!(
                    "entries of `{stream}` after {} were removed before they were read",
                    text(given)
                ))
                .await;
            self.places.set(stream, text(extent.last_deleted().max(reported)));
        }
        if let Some(gone) = extent.trimmed().or(extent.uncounted()) {
            let mut correct = cmd("XGROUP");
            correct
                .arg("SETID")
                .arg(stream)
                .arg(&self.group)
                .arg(text(last))
                .arg("ENTRIESREAD")
                .arg(gone + new.len() as u64);
            ask::<()>(&self.other, &correct).await?;
        }
        if let Some(taken) = taken.filter(|taken| *taken < given) {
            self.check_none_was_taken(index, taken).await?;
        }
        Ok((last, Some(last) != taken))
    }

    /// Another consumer has moved the group on. What it has not acknowledged still comes here.
    async fn check_none_was_taken(&self, index: usize, after: EntryId) -> Result<()> {
        let stream = &self.streams[index];
        let next = ask(
            &self.other,
            cmd("XRANGE").arg(stream).arg(format!("({}", text(after))).arg(&["+", "COUNT", "1"]),
        )
        .await?;
        let Some(next) = entries(next).pop().map(|(id, _)| text(id)) else { return Ok(()) };
        if list(ask(&self.other, self.on_group("XPENDING", index).arg(&next).arg(&next).arg(1)).await?).len()
            == 0
        {
            self.places
                .report_gap(format!("another consumer of the group has taken the entry {next} of `{stream}`"))
                .await;
        }
        Ok(())
    }

    /// Takes what other consumers have abandoned, and says whether they held anything.
    async fn reclaim(&self, cursors: &[EntryId], sink: &Sink<(usize, EntryId)>) -> Result<bool> {
        let idle = ABANDONED.as_millis() as u64;
        let mut found = false;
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
    ) -> Result<()> {
        let stream = &self.streams[index];
        if fields.is_empty() {
            if self.places.get::<String>(stream).as_deref().and_then(parse_id) < Some(id) {
                self.places
                    .report_gap(format!(
                        "the entry {} of `{stream}` was removed before it was delivered",
                        text(id)
                    ))
                    .await;
                self.places.set(stream, text(self.extent(index).await?.last_trimmed().max(id)));
            }
            return self.acknowledge(vec![(index, id)]).await;
        }
        sink.put(received(stream, id, fields), (index, id)).await;
        Ok(())
    }
}
