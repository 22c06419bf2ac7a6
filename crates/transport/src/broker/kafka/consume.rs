//! Reading topics as a member of a consumer group. Only the offsets of settled messages are ever committed, so a
//! rebalance can repeat messages, and cannot skip any.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    panic::AssertUnwindSafe,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use estorno_core::{config::Broker, received::Received};
use jiff::Timestamp;
use rdkafka::{
    ClientConfig, Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, CommitMode, Consumer as _, StreamConsumer},
    error::{KafkaError, RDKafkaErrorCode as Code},
    message::{BorrowedMessage, Headers},
};

use super::client::{Apart, LastError, blocking, configure, describe, reach};
use crate::broker::{
    Interest,
    subscription::{Sink, Subscriber},
};

const DRAIN: Duration = Duration::from_millis(20);

pub struct Consumer {
    member: Apart<StreamConsumer<LastError>>,
    observer: Arc<Observer>,
}

/// A second client, since the member's requests queue behind its long polls. Its calls block.
struct Observer {
    client: Apart<BaseConsumer<LastError>>,
    topics: Vec<String>,
    timeout: Duration,
}

impl Subscriber for Consumer {
    type Address = (ClientConfig, Duration);
    /// Topic, partition and offset.
    type Receipt = ((String, i32), i64);
    type End = TopicPartitionList;

    fn parse(broker: &Broker, timeout: Duration) -> Result<Self::Address, String> {
        let own = [
            ("enable.auto.offset.store", "false"),
            ("auto.commit.interval.ms", "100"),
            ("auto.offset.reset", "earliest"),
            // How soon a dead member's partitions are given to another.
            ("session.timeout.ms", "10000"),
            ("queued.max.messages.kbytes", "8192"),
            // By default a full queue stops fetching for a second, in which it runs dry.
            ("fetch.queue.backoff.ms", "20"),
        ];
        Ok((configure(broker, &own)?, timeout))
    }

    async fn subscribe((config, timeout): &Self::Address, interest: &Interest) -> Result<Self, String> {
        let (mut config, timeout, topics, start) =
            (config.clone(), *timeout, interest.topics.clone(), interest.start);
        config.set("group.id", &interest.group);
        let client = Apart::new(config.create_with_context(LastError::default()).map_err(describe)?);
        let observer = Observer { client, topics, timeout };
        let observer = blocking(move || observer.prepare(start).map(|()| Arc::new(observer))).await?;
        let member: Apart<StreamConsumer<_>> =
            Apart::new(config.create_with_context(LastError::default()).map_err(describe)?);
        member.subscribe(&Vec::from_iter(interest.topics.iter().map(String::as_str))).map_err(describe)?;
        Ok(Self { member, observer })
    }

    async fn read(&self, sink: &Sink<Self::Receipt>) -> Result<Infallible, String> {
        loop {
            match self.member.recv().await.map(|message| received(&message)) {
                Ok((message, receipt)) => sink.put(message, receipt).await,
                // The client reconnects by itself, and the observer tells of a cluster that stays down.
                Err(KafkaError::MessageConsumption(Code::BrokerTransportFailure | Code::Resolve)) => {}
                Err(error) => return Err(self.member.context().take().unwrap_or_else(|| describe(error))),
            }
        }
    }

    async fn acknowledge(&self, receipts: Vec<Self::Receipt>) -> Result<(), String> {
        let mut next = TopicPartitionList::new();
        for ((topic, partition), offset) in BTreeMap::from_iter(receipts) {
            next.add_partition_offset(&topic, partition, Offset::Offset(offset + 1)).map_err(describe)?;
        }
        // It fails only for partitions that a rebalance has taken, whose new owner reads those messages again.
        let _ = self.member.store_offsets(&next);
        Ok(())
    }

    async fn backlog(&self, _: u64) -> Result<u64, String> {
        let observer = self.observer.clone();
        blocking(move || observer.lag()).await
    }

    async fn end(&self) -> Result<TopicPartitionList, String> {
        let observer = self.observer.clone();
        blocking(move || observer.with_offsets_at(&observer.partitions()?, Offset::End)).await
    }

    /// A transaction's marker is never given, so no commit passes one that ends a partition. The position does.
    async fn has_passed(&self, end: &TopicPartitionList, is_idle: bool) -> Result<bool, String> {
        let positions =
            if is_idle { self.member.position().map_err(describe)? } else { TopicPartitionList::new() };
        let (observer, end) = (self.observer.clone(), end.clone());
        blocking(move || {
            let unacknowledged = observer.first_unacknowledged(&end)?;
            Ok(end.elements().iter().zip(unacknowledged).all(|(end, first)| {
                let position = positions.find_partition(end.topic(), end.partition());
                let position = position.and_then(|position| position.offset().to_raw());
                first.max(position).unwrap_or(0) >= end.offset().to_raw().unwrap_or(0)
            }))
        })
        .await
    }

    async fn close(self) {
        self.member.destroy().await;
    }
}

impl Observer {
    /// Checks the topics, and puts a new group at its start.
    fn prepare(&self, start: Option<Timestamp>) -> Result<(), String> {
        reach(self.client.client(), self.timeout, || self.last_error())
            .map_err(|cause| format!("cannot connect: {cause}"))?;
        let partitions = self.partitions()?;
        let Some(start) = start else { return Ok(()) };
        if self.committed(&partitions)?.iter().any(Option::is_some) {
            return Ok(());
        }
        // The ends first: a message that comes between the two calls must not fall before them.
        let ends = self.offsets_at(&partitions, Offset::End)?;
        let found = self.offsets_at(&partitions, Offset::Offset(start.as_millisecond().max(0)))?;
        for ((mut partition, found), end) in partitions.elements().into_iter().zip(found).zip(ends) {
            partition.set_offset(Offset::Offset(found.or(end).unwrap_or(0))).map_err(describe)?;
        }
        self.client.commit(&partitions, CommitMode::Sync).map_err(describe)
    }

    fn lag(&self) -> Result<u64, String> {
        self.last_error();
        let partitions = self.partitions()?;
        let ends = self.offsets_at(&partitions, Offset::End)?;
        Ok(self
            .first_unacknowledged(&partitions)?
            .into_iter()
            .zip(ends)
            .map(|(next, end)| (end.unwrap_or(0) - next.unwrap_or(0)).max(0).unsigned_abs())
            .sum())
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

    fn partitions(&self) -> Result<TopicPartitionList, String> {
        let mut partitions = TopicPartitionList::new();
        for name in &self.topics {
            for topic in self.client.fetch_metadata(Some(name), self.timeout).map_err(describe)?.topics() {
                if let Some(error) = topic.error() {
                    return Err(format!("the topic `{name}`: {}", Code::from(error)));
                }
                topic
                    .partitions()
                    .iter()
                    .for_each(|partition| _ = partitions.add_partition(name, partition.id()));
            }
        }
        Ok(partitions)
    }

    fn committed(&self, partitions: &TopicPartitionList) -> Result<Vec<Option<i64>>, String> {
        self.client.committed_offsets(partitions.clone(), self.timeout).map(offsets).map_err(describe)
    }

    /// `time` is in milliseconds, or is either end.
    fn offsets_at(&self, partitions: &TopicPartitionList, time: Offset) -> Result<Vec<Option<i64>>, String> {
        self.with_offsets_at(partitions, time).map(offsets)
    }

    fn with_offsets_at(
        &self,
        partitions: &TopicPartitionList,
        time: Offset,
    ) -> Result<TopicPartitionList, String> {
        let mut asked = partitions.clone();
        asked.set_all_offsets(time).map_err(describe)?;
        self.client.offsets_for_times(asked, self.timeout).map_err(describe)
    }

    fn first_unacknowledged(&self, partitions: &TopicPartitionList) -> Result<Vec<Option<i64>>, String> {
        let firsts = self.offsets_at(partitions, Offset::Beginning)?;
        Ok(self
            .committed(partitions)?
            .into_iter()
            .zip(firsts)
            .map(|(committed, first)| committed.max(first))
            .collect())
    }
}

fn offsets(list: TopicPartitionList) -> Vec<Option<i64>> {
    list.elements()
        .iter()
        .map(|partition| partition.offset().to_raw().filter(|offset| *offset >= 0))
        .collect()
}

fn received(message: &BorrowedMessage) -> (Received, <Consumer as Subscriber>::Receipt) {
    let (topic, partition, offset) = (message.topic().to_owned(), message.partition(), message.offset());
    let headers = message.headers().into_iter().flat_map(|headers| {
        // rdkafka panics on a name that is not UTF-8.
        let get = move |index| std::panic::catch_unwind(AssertUnwindSafe(|| headers.get(index))).ok();
        (0..headers.count())
            .filter_map(get)
            .filter_map(|header| Some((header.key.to_owned(), header.value?.to_vec())))
    });
    let millis = message.timestamp().to_millis();
    let received = Received {
        key: message.key().map(Vec::from),
        headers: headers.collect(),
        prefix: "ce_",
        // The time tells it from the same offset in a topic that was deleted and made again.
        stable_id: Some(format!("{topic}:{partition}:{offset}:{}", millis.unwrap_or(0)).into()),
        time: millis.and_then(|millis| Timestamp::from_millisecond(millis).ok()),
        payload: message.payload().map(Bytes::copy_from_slice),
        topic: topic.clone(),
    };
    (received, ((topic, partition), offset))
}
