//! Reading streams through durable pull consumers.
//!
//! JetStream gives new messages while older ones wait for their redelivery. So a reader first gathers all that
//! are unacknowledged and sorts them, and starts again if it ever misses a delivery.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use async_nats::{
    StatusCode, Subject,
    jetstream::{
        self,
        consumer::{self, DeliverPolicy, PullConsumer, pull},
    },
};
use bytes::Bytes;
use estorno_core::{
    config::Broker,
    error::{Kind, Result},
    limits,
    received::Received,
    text::stable_hash,
};
use futures_util::{StreamExt, future::try_join_all};
use jiff::Timestamp;
use percent_encoding::percent_decode;
use serde_json::{Value as Json, json};

use super::{Address, Publisher, gaps::Trail, stored::Stored};
use crate::broker::{
    Interest,
    errors::unavailable,
    link::Connection,
    subscription::{Sink, Subscriber},
};

/// How long the next owner waits for what a dead one held. A live one ignores the redeliveries.
const ACK_WAIT: Duration = Duration::from_secs(5);
const PULL: usize = 256;
const PULL_EXPIRY: Duration = Duration::from_secs(1);
const SILENCE: Duration = Duration::from_secs(5);

pub struct Consumer {
    connection: Publisher,
    subjects: Vec<Durable>,
    /// An earlier connection has ended, perhaps at a message that the client cannot parse.
    is_a_retry: bool,
}

struct Durable {
    stream: jetstream::stream::Stream,
    consumer: PullConsumer,
    trail: Trail,
    /// The stream sequence of the last message that was acknowledged on this connection.
    acknowledged: AtomicU64,
}

pub struct Receipt {
    subject: usize,
    sequence: u64,
    reply: Subject,
}

struct Delivery {
    /// It counts redeliveries too.
    count: u64,
    message: Received,
    receipt: Receipt,
}

impl Subscriber for Consumer {
    /// With whether it has been connected to.
    type Address = (Address, AtomicBool);
    type Receipt = Receipt;
    /// The last sequence of each subject's stream.
    type End = Vec<u64>;

    fn parse(broker: &Broker, timeout: Duration) -> Result<Self::Address> {
        Ok((Publisher::parse(broker, timeout)?, AtomicBool::new(false)))
    }

    async fn subscribe((address, was_used): &Self::Address, interest: &Interest) -> Result<Self> {
        let mut connection =
            Publisher::connect(address).await.map_err(|error| error.context("cannot connect"))?;
        connection.jetstream.set_timeout(SILENCE);
        let mut subjects = Vec::new();
        for topic in &interest.topics {
            subjects.push(durable(&connection.jetstream, &topic.replace('*', ">"), interest).await?);
        }
        Ok(Self { connection, subjects, is_a_retry: was_used.swap(true, Relaxed) })
    }

    async fn read(&self, sink: &Sink<Receipt>) -> Result<Infallible> {
        Ok(try_join_all((0..self.subjects.len()).map(|subject| self.read_subject(subject, sink)))
            .await?
            .remove(0))
    }

    async fn acknowledge(&self, receipts: Vec<Receipt>) -> Result<()> {
        for (subject, sequence) in
            BTreeMap::from_iter(receipts.iter().map(|receipt| (receipt.subject, receipt.sequence)))
        {
            self.subjects[subject].trail.acknowledge(sequence);
        }
        for Receipt { subject, sequence, reply } in receipts {
            self.subjects[subject].acknowledged.fetch_max(sequence, Relaxed);
            self.connection.client.publish(reply, "".into()).await.map_err(unavailable)?;
        }
        Ok(())
    }

    async fn backlog(&self, _: u64) -> Result<u64> {
        let mut total = 0;
        for Durable { stream, consumer, trail, .. } in &self.subjects {
            let jump = trail.take_jump();
            let extent = stream.get_info().await.map_err(unavailable)?;
            let info = consumer.get_info().await.map_err(unavailable)?;
            trail.look(jump, &extent, &info).await;
            total += info.num_pending + info.num_ack_pending as u64;
        }
        Ok(total)
    }

    async fn end(&self) -> Result<Vec<u64>> {
        let mut ends = Vec::new();
        for Durable { stream, .. } in &self.subjects {
            ends.push(stream.get_info().await.map_err(unavailable)?.state.last_sequence);
        }
        Ok(ends)
    }

    async fn has_passed(&self, ends: &Vec<u64>) -> Result<bool> {
        for (Durable { consumer, .. }, &end) in self.subjects.iter().zip(ends) {
            let info = consumer.get_info().await.map_err(unavailable)?;
            if info.ack_floor.stream_sequence < end && (info.num_pending > 0 || info.num_ack_pending > 0) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn close(self) {
        let _ = self.connection.client.flush().await;
        let _ = self.backlog(0).await;
        self.subjects.iter().for_each(|durable| durable.trail.close());
    }
}

async fn durable(jetstream: &jetstream::Context, subject: &str, interest: &Interest) -> Result<Durable> {
    let found: Json =
        jetstream.request("STREAM.NAMES", &json!({"subject": subject})).await.map_err(unavailable)?;
    let stream = match found["streams"].as_array().map(Vec::as_slice) {
        Some([Json::String(stream)]) => jetstream.get_stream(stream).await.map_err(unavailable)?,
        Some([_, _, ..]) => {
            return Err(Kind::Unavailable
                .error(format!("several streams take `{subject}`: give `topics` a subject for each")));
        }
        _ => {
            return Err(Kind::Unavailable.error(format!("no JetStream stream takes the subject `{subject}`")));
        }
    };
    // A name can have no dot, space or wildcard. The hash keeps apart what that would confuse.
    let plain = interest.group.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let name =
        format!("{plain}-{:08x}", stable_hash(format!("{} {subject}", interest.group).as_bytes()) as u32);
    let from_time = |time: Timestamp| DeliverPolicy::ByStartTime {
        start_time: (SystemTime::UNIX_EPOCH + Duration::try_from(time.as_duration()).unwrap_or_default())
            .into(),
    };
    let config = pull::Config {
        durable_name: Some(name.clone()),
        filter_subject: subject.into(),
        deliver_policy: interest.start.map_or(DeliverPolicy::All, from_time),
        ack_wait: ACK_WAIT,
        max_ack_pending: limits::UNACKNOWLEDGED as i64,
        max_deliver: -1,
        ..Default::default()
    };
    let earlier = stream.consumer_info(&name).await.ok();
    let trail = Trail::resume(subject, &interest.places, stream.cached_info(), earlier.as_ref()).await;
    let consumer: PullConsumer = stream.get_or_create_consumer(&name, config).await.map_err(unavailable)?;
    trail.begin(stream.cached_info(), consumer.cached_info());
    Ok(Durable { stream, consumer, trail, acknowledged: AtomicU64::new(0) })
}

impl Consumer {
    /// If an unacknowledged message is one that the client cannot parse, this reads up to it through the API. It
    /// then waits for their acknowledgement, since a pull would bring them again.
    async fn pass_unreadable(&self, subject: usize, sink: &Sink<Receipt>) -> Result<()> {
        let Durable { consumer, trail, .. } = &self.subjects[subject];
        let info = consumer.cached_info();
        let jetstream = &self.connection.jetstream;
        let source = (&*info.stream_name, &*info.config.filter_subject);
        let first = info.ack_floor.stream_sequence + 1;
        let mut next = first;
        let mut last_unreadable = None;
        // A user who may not use that API can still read all other messages.
        while let Ok(Some(stored)) = Stored::next(jetstream, source, next).await
            && stored.sequence <= info.delivered.stream_sequence
        {
            last_unreadable = (!stored.is_readable()).then_some(stored.sequence).or(last_unreadable);
            next = stored.sequence + 1;
        }
        let Some(last) = last_unreadable else { return Ok(()) };
        let mut next = first;
        while let Some(stored) =
            Stored::next(jetstream, source, next).await?.filter(|stored| stored.sequence <= last)
        {
            let Stored { sequence, time, subject: topic, payload, .. } = &stored;
            let message =
                received((&info.stream_name, *sequence, *time), topic, stored.headers(), payload.clone());
            let reply = format!("$JS.ACK.{}.{}.1.{sequence}.1.0.0", info.stream_name, info.name).into();
            trail.give(*sequence);
            sink.put(message, Receipt { subject, sequence: *sequence, reply }).await;
            next = sequence + 1;
        }
        let is_pending =
            |info: consumer::Info| info.num_ack_pending > 0 && info.ack_floor.stream_sequence < last;
        while is_pending(consumer.get_info().await.map_err(unavailable)?) {
            tokio::time::sleep(PULL_EXPIRY / 10).await;
        }
        Ok(())
    }

    async fn read_subject(&self, subject: usize, sink: &Sink<Receipt>) -> Result<Infallible> {
        if self.is_a_retry && self.subjects[subject].consumer.cached_info().num_ack_pending > 0 {
            self.pass_unreadable(subject, sink).await?;
        }
        let inbox = Subject::from(self.connection.client.new_inbox());
        let answers = self.connection.client.subscribe(inbox.clone()).await.map_err(unavailable)?;
        let Durable { consumer, acknowledged, trail, .. } = &self.subjects[subject];
        let mut pulls =
            Pulls { connection: &self.connection, consumer, subject, inbox, answers, expected: 0 };

        let mut gathered = BTreeMap::new();
        let mut count = loop {
            let info = consumer.get_info().await.map_err(unavailable)?;
            if info.num_ack_pending <= gathered.len() {
                break info.delivered.consumer_sequence;
            }
            while let Some(delivery) = pulls.next().await? {
                gathered.insert(delivery.receipt.sequence, delivery);
            }
        };
        let mut newest = gathered.keys().last().copied().unwrap_or(0);
        let known = Vec::from_iter(gathered.keys().copied());
        let known_up_to = newest;
        for Delivery { message, receipt, .. } in gathered.into_values() {
            trail.give(receipt.sequence);
            sink.put(message, receipt).await;
        }
        loop {
            let Some(delivery) = pulls.next().await? else { continue };
            count += 1;
            if delivery.count != count {
                return Err(Kind::Unavailable.error(format!(
                    "a message of the consumer `{}` went to another client, or was lost on its way",
                    consumer.cached_info().name
                )));
            }
            // Gathering ends on a count, which another client's late acknowledgements can upset.
            if delivery.receipt.sequence < known_up_to
                && known.binary_search(&delivery.receipt.sequence).is_err()
            {
                return Err(Kind::Unavailable.error("an older message came late, so reading starts again"));
            }
            if delivery.receipt.sequence > newest {
                newest = delivery.receipt.sequence;
                trail.give(newest);
                sink.put(delivery.message, delivery.receipt).await;
            } else if delivery.receipt.sequence <= acknowledged.load(Relaxed) {
                // The server lost the acknowledgement, as it can when a cluster elects a leader.
                self.acknowledge(vec![delivery.receipt]).await?;
            }
        }
    }
}

/// The client's own batches drop what they hold after a while, and a route that is waiting may take longer.
struct Pulls<'a> {
    connection: &'a Publisher,
    consumer: &'a PullConsumer,
    subject: usize,
    inbox: Subject,
    answers: async_nats::Subscriber,
    /// What the open request may yet bring, and one more for telling of its end.
    expected: usize,
}

impl Pulls<'_> {
    /// `None` ends each request.
    async fn next(&mut self) -> Result<Option<Delivery>> {
        if self.expected == 0 {
            let request = pull::BatchConfig { batch: PULL, expires: Some(PULL_EXPIRY), ..Default::default() };
            self.consumer.request_batch(request, self.inbox.clone()).await.map_err(unavailable)?;
            self.expected = PULL + 1;
        }
        self.expected -= 1;
        if self.expected == 0 {
            return Ok(None);
        }
        let answer = tokio::time::timeout(PULL_EXPIRY * 2, self.answers.next()).await;
        if answer.is_err() {
            // Older servers may drop a request just as it expires, and so may a new leader. To connect again would
            // repeat every message in work, so this only checks that the server still answers.
            self.consumer.get_info().await.map_err(unavailable)?;
        }
        // The client reconnects by itself, and the server may have restarted with less than it had.
        let is_same_connection = self.connection.client.statistics().connects.load(Relaxed) == 1;
        let message = match answer {
            Ok(Some(message)) if is_same_connection => message,
            Err(_) if is_same_connection => {
                self.expected = 0;
                return Ok(None);
            }
            _ => return Err(Kind::Unavailable.error("the connection was lost")),
        };
        match message.status.unwrap_or(StatusCode::OK) {
            StatusCode::OK => self.delivery(message).map(Some),
            StatusCode::TIMEOUT => {
                self.expected = 0;
                Ok(None)
            }
            status => Err(Kind::Unavailable
                .error(format!("the server answered {status} {}", message.description.unwrap_or_default()))),
        }
    }

    fn delivery(&self, message: async_nats::Message) -> Result<Delivery> {
        let message = jetstream::Message { message, context: self.connection.jetstream.clone() };
        let info = message.info().map_err(|error| Kind::Unavailable.error(error.to_string()))?;
        let sequence = info.stream_sequence;
        let count = info.consumer_sequence;
        let time = Timestamp::try_from(SystemTime::from(info.published)).unwrap_or_default();
        let all = message.headers.iter().flat_map(|headers| headers.iter());
        let headers = all.map(|(name, values)| {
            (name.to_string(), values.last().map_or("", |value| value.as_str()).as_bytes())
        });
        let received =
            received((info.stream, sequence, time), &message.subject, headers, message.payload.clone());
        let reply = message
            .reply
            .clone()
            .ok_or_else(|| Kind::Unavailable.error("a message came with no reply subject"))?;
        Ok(Delivery { count, message: received, receipt: Receipt { subject: self.subject, sequence, reply } })
    }
}

fn received<'a>(
    (stream, sequence, time): (&str, u64, Timestamp),
    subject: &str,
    headers: impl Iterator<Item = (String, &'a [u8])>,
    payload: Bytes,
) -> Received {
    let decode = |(name, value): (String, &[u8])| {
        let is_attribute = name.to_lowercase().starts_with("ce-");
        (name, if is_attribute { percent_decode(value).collect() } else { value.into() })
    };
    Received {
        topic: subject.to_owned(),
        key: None,
        headers: headers.map(decode).collect(),
        prefix: "ce-",
        // The time tells it from the same sequence in a stream that was deleted and made again.
        stable_id: Some(format!("{stream}:{sequence}:{}", time.as_millisecond()).into()),
        time: Some(time),
        payload: Some(payload),
    }
}
