//! Reading topics as a member of a consumer group. Only the offsets of settled messages are ever committed, so a
//! rebalance can repeat messages, and cannot skip any.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    panic::AssertUnwindSafe,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use bytes::Bytes;
use estorno_core::{
    config::Broker,
    error::{Kind, Result},
    received::Received,
};
use jiff::Timestamp;
use rdkafka::{
    ClientConfig, Message, Offset,
    consumer::{Consumer as _, StreamConsumer},
    error::{KafkaError, RDKafkaErrorCode as Code},
    message::{BorrowedMessage, Headers},
};

use super::{
    client::{Apart, LastError, blocking, configure, describe},
    gaps::{Trail, lost_position, remember, removed},
    observer::{Extent, Observer, Partition, list, offsets},
};
use crate::broker::{
    Interest, Places,
    subscription::{Sink, Subscriber},
};

pub struct Consumer {
    member: Apart<StreamConsumer<LastError>>,
    observer: Arc<Observer>,
    places: Arc<Places>,
    trail: Mutex<Trail>,
    /// Held while jumps are judged.
    judging: tokio::sync::Mutex<()>,
}

impl Subscriber for Consumer {
    type Address = (ClientConfig, Duration);
    type Receipt = (Partition, i64);
    type End = BTreeMap<Partition, Extent>;

    fn parse(broker: &Broker, timeout: Duration) -> Result<Self::Address> {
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

    async fn subscribe((config, timeout): &Self::Address, interest: &Interest) -> Result<Self> {
        let mut config = config.clone();
        let timeout = *timeout;
        let topics = interest.topics.clone();
        let start = interest.start;
        config.set("group.id", &interest.group);
        let client = Apart::new(config.create_with_context(LastError::default()).map_err(describe)?);
        let observer = Arc::new(Observer { client, topics, timeout });
        let places = interest.places.clone();
        let mut extents =
            observe(&observer, |observer| observer.reach().and_then(|()| observer.extents())).await?;
        let passed = extents.iter().find_map(|(partition, Extent { first, committed, .. })| {
            committed.filter(|committed| committed < first).map(|from| removed(partition, from, *first))
        });
        if let Some(gap) = lost_position(&extents, &places).or(passed) {
            places.report_gap(gap).await;
        }
        let extents =
            observe(&observer, move |observer| observer.settle(&mut extents, start).map(|()| extents))
                .await?;
        remember(&extents, &places);
        let mut trail = Trail::default();
        trail.catch_up(&extents, &BTreeSet::new());
        let member: Apart<StreamConsumer<_>> =
            Apart::new(config.create_with_context(LastError::default()).map_err(describe)?);
        member.subscribe(&Vec::from_iter(interest.topics.iter().map(String::as_str))).map_err(describe)?;
        Ok(Self { member, observer, places, trail: trail.into(), judging: Default::default() })
    }

    async fn read(&self, sink: &Sink<Self::Receipt>) -> Result<Infallible> {
        loop {
            match self.member.recv().await.map(|message| received(&message)) {
                Ok((message, (partition, offset))) => {
                    self.trail().pass(&partition, offset);
                    sink.put(message, (partition, offset)).await;
                }
                // The client reconnects by itself, and the observer tells of a cluster that stays down.
                Err(KafkaError::MessageConsumption(Code::BrokerTransportFailure | Code::Resolve)) => {}
                Err(error) => {
                    return Err(self
                        .member
                        .context()
                        .take()
                        .map_or_else(|| describe(error), |cause| Kind::Unavailable.error(cause)));
                }
            }
        }
    }

    async fn acknowledge(&self, receipts: Vec<Self::Receipt>) -> Result<()> {
        self.judge_jumps().await?;
        self.trail().open -= receipts.len();
        self.store(BTreeMap::from_iter(receipts).iter().map(|(partition, offset)| (partition, offset + 1)))
    }

    async fn backlog(&self, _: u64) -> Result<u64> {
        self.judge_jumps().await?;
        let extents = self.end().await?;
        let assigned = self.member.assignment().map_err(describe)?;
        let assigned = BTreeSet::from_iter(
            assigned.elements().iter().map(|each| (each.topic().to_owned(), each.partition())),
        );
        let lost = lost_position(&extents, &self.places);
        if lost.is_some() {
            self.trail().next.clear();
        }
        let skipped = self.trail().catch_up(&extents, &assigned);
        if let Some(gap) = lost.or(skipped) {
            self.places.report_gap(gap).await;
        }
        remember(&extents, &self.places);
        self.commit_idle_positions(&extents, &assigned)?;
        Ok(extents.values().map(|extent| (extent.end - extent.next()).unsigned_abs()).sum())
    }

    async fn end(&self) -> Result<Self::End> {
        observe(&self.observer, Observer::extents).await
    }

    async fn has_passed(&self, ends: &Self::End) -> Result<bool> {
        let now = self.end().await?;
        Ok(ends.iter().all(|(partition, then)| now.get(partition).is_none_or(|now| now.next() >= then.end)))
    }

    async fn close(self) {
        self.member.destroy().await;
    }
}

impl Consumer {
    fn trail(&self) -> MutexGuard<'_, Trail> {
        self.trail.lock().expect("no panic holds this lock")
    }

    fn store<'a>(&self, next: impl Iterator<Item = (&'a Partition, i64)>) -> Result<()> {
        // It fails only for partitions that a rebalance has taken, whose new owner reads those messages again.
        let _ = self.member.store_offsets(&list(next)?);
        Ok(())
    }

    /// A jump is a gap if its partition no longer reaches back to it.
    async fn judge_jumps(&self) -> Result<()> {
        let _alone = self.judging.lock().await;
        let jumps = self.trail().jumps.clone();
        if jumps.is_empty() {
            return Ok(());
        }
        let partitions = list(BTreeMap::from_iter(jumps.iter().map(|(partition, _)| (partition, 0))))?;
        let firsts =
            observe(&self.observer, move |observer| observer.offsets_at(&partitions, Offset::Beginning))
                .await?;
        let gap = jumps.iter().find_map(|(partition, from)| {
            firsts.get(partition).filter(|first| *first > from).map(|first| removed(partition, *from, *first))
        });
        if let Some(gap) = gap {
            self.places.report_gap(gap).await;
        }
        self.trail().jumps.drain(..jumps.len());
        Ok(())
    }

    /// A transaction's marker is never given, so no acknowledgement passes one that ends a partition. The position does.
    fn commit_idle_positions(
        &self,
        extents: &BTreeMap<Partition, Extent>,
        assigned: &BTreeSet<Partition>,
    ) -> Result<()> {
        let positions = offsets(self.member.position().map_err(describe)?);
        let mut trail = self.trail();
        if trail.open > 0 {
            return Ok(());
        }
        for (partition, next) in &mut trail.next {
            let end = extents.get(partition).map_or(0, |extent| extent.end);
            *next = positions
                .get(partition)
                .filter(|position| **position <= end)
                .map_or(*next, |position| *position.max(next));
        }
        let is_behind = |(partition, next): &(&Partition, i64)| {
            assigned.contains(*partition)
                && extents.get(*partition).is_some_and(|extent| extent.committed != Some(*next))
        };
        self.store(trail.next.iter().map(|(partition, next)| (partition, *next)).filter(is_behind))
    }
}

async fn observe<T: Send + 'static>(
    observer: &Arc<Observer>,
    ask: impl FnOnce(&Observer) -> Result<T> + Send + 'static,
) -> Result<T> {
    let observer = observer.clone();
    blocking(move || ask(&observer)).await
}

fn received(message: &BorrowedMessage) -> (Received, <Consumer as Subscriber>::Receipt) {
    let topic = message.topic().to_owned();
    let partition = message.partition();
    let offset = message.offset();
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
