//! A second client, since the member's requests queue behind its long polls. Its calls block.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use estorno_core::error::{Kind, Result};
use jiff::Timestamp;
use rdkafka::{
    Offset, TopicPartitionList,
    consumer::{BaseConsumer, CommitMode, Consumer as _},
    error::RDKafkaErrorCode as Code,
};

use super::client::{Apart, LastError, describe, reach};

const DRAIN: Duration = Duration::from_millis(20);

/// A topic and a number.
pub(super) type Partition = (String, i32);

#[derive(Clone, Copy)]
pub struct Extent {
    /// The oldest offset that is kept.
    pub first: i64,
    pub end: i64,
    pub committed: Option<i64>,
}

pub(super) struct Observer {
    pub client: Apart<BaseConsumer<LastError>>,
    pub topics: Vec<String>,
    pub timeout: Duration,
}

impl Extent {
    pub fn next(&self) -> i64 {
        self.committed.filter(|committed| (self.first..=self.end).contains(committed)).unwrap_or(self.first)
    }
}

impl Observer {
    pub fn reach(&self) -> Result<()> {
        reach(self.client.client(), self.timeout, || self.last_error())
            .map_err(|error| error.context("cannot connect"))
    }

    /// The group first, since it can be ahead of an end that was read earlier.
    pub fn extents(&self) -> Result<BTreeMap<Partition, Extent>> {
        self.last_error();
        let partitions = self.partitions()?;
        let committed =
            self.client.committed_offsets(partitions.clone(), self.timeout).map(offsets).map_err(describe)?;
        let firsts = self.offsets_at(&partitions, Offset::Beginning)?;
        let ends = self.offsets_at(&partitions, Offset::End)?;
        let extent = |(partition, end): (Partition, i64)| {
            let first = firsts.get(&partition).copied().unwrap_or(0);
            let committed = committed.get(&partition).copied();
            (partition, Extent { first, end, committed })
        };
        Ok(ends.into_iter().map(extent).collect())
    }

    /// Gives the group an offset that exists in every partition, so that the loss of one shows later.
    pub fn settle(&self, extents: &mut BTreeMap<Partition, Extent>, start: Option<Timestamp>) -> Result<()> {
        let start = start.filter(|_| extents.values().all(|extent| extent.committed.is_none()));
        // The ends came first: a message that came since must not fall before them.
        let found = start.map(|time| {
            self.offsets_at(
                &list(extents.keys().map(|key| (key, 0)))?,
                Offset::Offset(time.as_millisecond().max(0)),
            )
        });
        let found = found.transpose()?;
        let offset = |key, extent: &Extent| {
            found.as_ref().map_or(extent.next(), |found| found.get(key).copied().unwrap_or(extent.end))
        };
        let changes = extents.iter().map(|(key, extent)| (key.clone(), offset(key, extent)));
        let changes =
            BTreeMap::from_iter(changes.filter(|(key, offset)| extents[key].committed != Some(*offset)));
        if changes.is_empty() {
            return Ok(());
        }
        match self.client.commit(&list(changes.iter().map(|(key, offset)| (key, *offset)))?, CommitMode::Sync)
        {
            Ok(()) => extents
                .iter_mut()
                .for_each(|(key, extent)| extent.committed = changes.get(key).copied().or(extent.committed)),
            Err(error) if start.is_some() => return Err(describe(error)),
            // The group has members. This one will commit them once it has joined.
            Err(_) => {}
        }
        Ok(())
    }

    /// `time` is in milliseconds, or is either end.
    pub fn offsets_at(
        &self,
        partitions: &TopicPartitionList,
        time: Offset,
    ) -> Result<BTreeMap<Partition, i64>> {
        let mut asked = partitions.clone();
        asked.set_all_offsets(time).map_err(describe)?;
        self.client.offsets_for_times(asked, self.timeout).map(offsets).map_err(describe)
    }

    /// Also empties the client's queue of errors, which nothing else reads.
    fn last_error(&self) -> Option<String> {
        // A poll that finds a log line returns nothing, as one of an empty queue does.
        let end = Instant::now() + DRAIN;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            self.client.poll(left);
        }
        self.client.context().take()
    }

    fn partitions(&self) -> Result<TopicPartitionList> {
        let mut partitions = TopicPartitionList::new();
        for name in &self.topics {
            for topic in self.client.fetch_metadata(Some(name), self.timeout).map_err(describe)?.topics() {
                if let Some(error) = topic.error() {
                    return Err(Kind::Unavailable.error(format!("the topic `{name}`: {}", Code::from(error))));
                }
                topic
                    .partitions()
                    .iter()
                    .for_each(|partition| _ = partitions.add_partition(name, partition.id()));
            }
        }
        Ok(partitions)
    }
}

pub(super) fn list<'a>(
    offsets: impl IntoIterator<Item = (&'a Partition, i64)>,
) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for ((topic, number), offset) in offsets {
        list.add_partition_offset(topic, *number, Offset::Offset(offset)).map_err(describe)?;
    }
    Ok(list)
}

/// Of the partitions that have one.
pub(super) fn offsets(list: TopicPartitionList) -> BTreeMap<Partition, i64> {
    let known = list.elements().into_iter().filter_map(|partition| {
        let offset = partition.offset().to_raw().filter(|offset| *offset >= 0)?;
        Some(((partition.topic().to_owned(), partition.partition()), offset))
    });
    known.collect()
}
