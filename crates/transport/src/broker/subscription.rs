//! A route's reading of a broker: numbered messages in, and "settled up to this number" back.
//!
//! It outlives any one connection. What a lost one left unacknowledged comes again, in order, under new numbers.

use std::{
    collections::VecDeque,
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use estorno_core::{
    config::Broker,
    error::{Error, Result},
    limits,
    received::Received,
    relay::Room,
};
use jiff::Timestamp;
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, watch},
    time::sleep,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{Places, errors::no_answer};
use crate::broker::errors::within;

/// Of messages that the route has yet to take.
const QUEUE_BYTES: usize = 4 << 20;
const BACKLOG_GAP: Duration = Duration::from_secs(1);
const PROGRESS_GAP: Duration = Duration::from_millis(500);
const RECONNECT_GAP: Duration = Duration::from_secs(1);
const LAST_ACKNOWLEDGEMENT: Duration = Duration::from_secs(2);

pub struct Interest {
    pub topics: Vec<String>,
    pub group: String,
    /// Where a group that the broker does not know begins. `None` is the oldest message.
    pub start: Option<Timestamp>,
    /// Whether to keep [`Subscription::caught_up_at`] up to date.
    pub reports_progress: bool,
    pub places: Arc<Places>,
}

pub(super) trait Subscriber: Sized + Send + Sync + 'static {
    type Address: Send + Sync + 'static;
    type Receipt: Send;
    /// Where the topics ended at some moment.
    type End: Send + Sync;
    /// The broker may drop a message that has been given back too often.
    const COUNTS_RETURNS: bool = false;

    fn parse(broker: &Broker, timeout: Duration) -> Result<Self::Address>;
    fn subscribe(address: &Self::Address, interest: &Interest) -> impl Future<Output = Result<Self>> + Send;
    /// Gives each topic's messages in the broker's order, from the oldest that is unacknowledged.
    fn read(&self, sink: &Sink<Self::Receipt>) -> impl Future<Output = Result<Infallible>> + Send;
    /// Takes the receipts in the order in which they were given, with none left out.
    fn acknowledge(&self, receipts: Vec<Self::Receipt>) -> impl Future<Output = Result<()>> + Send;
    /// How many messages are unacknowledged, of which `taken` have been given to the sink. It also looks for gaps.
    fn backlog(&self, taken: u64) -> impl Future<Output = Result<u64>> + Send;
    fn end(&self) -> impl Future<Output = Result<Self::End>> + Send;
    /// Whether every message before `end` has been acknowledged.
    fn has_passed(&self, end: &Self::End) -> impl Future<Output = Result<bool>> + Send;
    /// Sees the acknowledgements out, and makes way for the next owner.
    fn close(self) -> impl Future<Output = ()> + Send;
}

type Queued = (Received, u64, OwnedSemaphorePermit);

pub(super) struct Sink<R> {
    queue: mpsc::UnboundedSender<Queued>,
    arrived: Arc<Notify>,
    bytes: Arc<Semaphore>,
    window: Semaphore,
    receipts: Mutex<Receipts<R>>,
}

struct Receipts<R> {
    /// The number of the last message that was given.
    last: u64,
    open: VecDeque<R>,
}

impl<R> Sink<R> {
    /// Waits for room.
    pub async fn put(&self, message: Received, receipt: R) {
        let size = message.size().min(QUEUE_BYTES) as u32;
        let bytes = self.bytes.clone().acquire_many_owned(size).await.expect("it is never closed");
        self.window.acquire().await.expect("it is never closed").forget();
        let mut receipts = self.receipts();
        receipts.last += 1;
        receipts.open.push_back(receipt);
        let _ = self.queue.send((message, receipts.last, bytes));
        self.arrived.notify_one();
    }

    fn take_receipts(&self, up_to: u64) -> Vec<R> {
        let mut receipts = self.receipts();
        let count = receipts.open.len().saturating_sub(receipts.last.saturating_sub(up_to) as usize);
        self.window.add_permits(count);
        receipts.open.drain(..count).collect()
    }

    fn receipts(&self) -> std::sync::MutexGuard<'_, Receipts<R>> {
        self.receipts.lock().expect("no panic holds this lock")
    }
}

#[derive(Clone, Default)]
struct Condition {
    trouble: Option<Error>,
    backlog: Option<u64>,
    caught_up_at: Option<Timestamp>,
}

/// Starts a subscription, which wakes the `Notify` when it has messages.
pub type Subscribe = Box<dyn Fn(Interest, Arc<Notify>) -> Subscription + Send + Sync>;

/// Dropping it drops the connection, and the broker then gives what was unacknowledged to the next owner.
pub struct Subscription {
    queue: mpsc::UnboundedReceiver<Queued>,
    settled: watch::Sender<u64>,
    condition: watch::Receiver<Condition>,
    closing: CancellationToken,
    task: AbortOnDropHandle<()>,
}

pub(super) fn prepare<S: Subscriber>(broker: &Broker, timeout: Duration) -> Result<Subscribe> {
    let address = Arc::new(S::parse(broker, timeout)?);
    Ok(Box::new(move |interest, arrived| {
        let ((sender, queue), (report, condition)) =
            (mpsc::unbounded_channel(), watch::channel(Condition::default()));
        let settled = watch::Sender::new(0);
        let closing = CancellationToken::new();
        let sink = Sink {
            queue: sender,
            arrived,
            bytes: Semaphore::new(QUEUE_BYTES).into(),
            window: Semaphore::new(limits::UNACKNOWLEDGED),
            receipts: Mutex::new(Receipts { last: 0, open: VecDeque::new() }),
        };
        let reader =
            Reader::<S> { sink, timeout, report, settled: settled.subscribe(), closing: closing.clone() };
        let task = AbortOnDropHandle::new(tokio::spawn(reader.run(address.clone(), interest)));
        Subscription { queue, settled, condition, closing, task }
    }))
}

impl Subscription {
    /// The messages that have arrived, each with its number.
    pub fn take(&mut self, room: Room) -> Vec<(Received, u64)> {
        assert!(!self.task.is_finished(), "the reader of a broker has panicked");
        let mut taken = Vec::new();
        let mut bytes = 0;
        while taken.len() < room.events && bytes < room.bytes {
            let Ok((message, number, _)) = self.queue.try_recv() else { break };
            bytes += message.size();
            taken.push((message, number));
        }
        taken
    }

    pub fn has_more(&self) -> bool {
        !self.queue.is_empty()
    }

    /// The broker may forget every message up to this one.
    pub fn settle(&self, number: u64) {
        self.settled.send_replace(number);
    }

    /// Why the broker cannot be read. The text may quote a secret.
    pub fn trouble(&self) -> Option<Error> {
        self.condition.borrow().trouble.clone()
    }

    pub fn backlog(&self) -> Option<u64> {
        self.condition.borrow().backlog
    }

    /// Every message that the broker had at this time has been settled.
    pub fn caught_up_at(&self) -> Option<Timestamp> {
        self.condition.borrow().caught_up_at
    }

    /// If this takes too long, the last messages that were settled come again.
    pub async fn close(self) {
        self.closing.cancel();
        let _ = tokio::time::timeout(LAST_ACKNOWLEDGEMENT, self.task).await;
    }
}

struct Reader<S: Subscriber> {
    sink: Sink<S::Receipt>,
    timeout: Duration,
    report: watch::Sender<Condition>,
    settled: watch::Receiver<u64>,
    closing: CancellationToken,
}

impl<S: Subscriber> Reader<S> {
    async fn run(self, address: Arc<S::Address>, interest: Interest) {
        while let Err(cause) = self.serve(&address, &interest).await {
            self.sink.take_receipts(u64::MAX);
            self.report.send_modify(|condition| condition.trouble = Some(cause));
            self.closing.run_until_cancelled(sleep(RECONNECT_GAP)).await;
            // While the route cannot settle what it has, taking it again would only lead to giving it back again.
            let last = self.sink.receipts().last;
            let mut settled = self.settled.clone();
            if S::COUNTS_RETURNS && *settled.borrow() < last {
                self.report.send_modify(|condition| condition.trouble = None);
                self.closing
                    .run_until_cancelled(async { settled.wait_for(|settled| *settled >= last).await.is_ok() })
                    .await;
            }
        }
    }

    /// Works on one connection, until it fails or the subscription closes.
    async fn serve(&self, address: &S::Address, interest: &Interest) -> Result<()> {
        let subscribing = within(self.timeout, S::subscribe(address, interest));
        let Some(subscriber) = self.closing.run_until_cancelled(subscribing).await.transpose()? else {
            return Ok(());
        };
        tokio::select! {
            read = subscriber.read(&self.sink) => match read? {},
            silence = self.watch_backlog(&subscriber) => return Err(silence),
            never = self.follow_progress(&subscriber), if interest.reports_progress => match never {},
            acknowledged = self.acknowledge(&subscriber) => acknowledged?,
        }
        subscriber.close().await;
        Ok(())
    }

    async fn acknowledge(&self, subscriber: &S) -> Result<()> {
        let mut settled = self.settled.clone();
        loop {
            let is_last = self
                .closing
                .run_until_cancelled(settled.changed())
                .await
                .is_none_or(|changed| changed.is_err());
            let receipts = self.sink.take_receipts(*settled.borrow_and_update());
            if !receipts.is_empty() {
                within(self.timeout, subscriber.acknowledge(receipts)).await?;
            }
            if is_last {
                return Ok(());
            }
        }
    }

    /// It waits first, so that a subscription that fails at once never looks healthy. It returns if the broker stops
    /// answering, since a reader cannot tell a silent connection from an empty topic.
    async fn watch_backlog(&self, subscriber: &S) -> Error {
        loop {
            sleep(BACKLOG_GAP).await;
            let taken = self.sink.receipts().open.len() as u64;
            let Ok(counted) = tokio::time::timeout(self.timeout, subscriber.backlog(taken)).await else {
                return no_answer(self.timeout);
            };
            self.report.send_modify(|condition| {
                (condition.backlog, condition.trouble) = (counted.clone().ok(), counted.err())
            });
        }
    }

    /// It keeps the oldest end that is not passed, which a busy route reaches, and the newest, which an idle one has.
    /// [`Self::watch_backlog`] reports a broker that does not answer.
    async fn follow_progress(&self, subscriber: &S) -> Infallible {
        let mut ends = Vec::new();
        loop {
            let asked_at = Timestamp::now();
            ends.truncate(1);
            ends.extend(within(self.timeout, subscriber.end()).await.ok().map(|end| (asked_at, end)));
            sleep(PROGRESS_GAP).await;
            for (index, (time, end)) in ends.iter().enumerate().rev() {
                if within(self.timeout, subscriber.has_passed(end)).await == Ok(true) {
                    self.report.send_modify(|condition| condition.caught_up_at = Some(*time));
                    ends.drain(..=index);
                    break;
                }
            }
        }
    }
}
