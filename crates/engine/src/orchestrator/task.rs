//! One live saga: decide, commit, act. On any doubt about a commit the task ends, and the saga is reloaded.

use std::{sync::Arc, time::Duration};

use estorno_core::{
    limits,
    retry::until,
    saga::{Call, Definition, Next, Outcome, Saga},
};
use estorno_store::{Error, Result, SagaWrite, StoredSaga, Token};
use jiff::Timestamp;
use tokio::{sync::oneshot, time::sleep};

use super::{Orchestrator, lease_name, live::Slot, start::now_in_millis};
use crate::{DATABASE_PAUSE, GRACE};

/// A saga that must wait longer gives up its place in memory.
const LONGEST_LIVE_WAIT: Duration = Duration::from_secs(1);
const DEFINITION_POLL: Duration = Duration::from_secs(5);
/// The year 9000: a halted saga has not ended, but is never due.
const NEVER: Timestamp = Timestamp::constant(221_845_392_000, 0);

pub(super) struct Task {
    orchestrator: Arc<Orchestrator>,
    slot: Slot,
    token: Token,
}

/// What a committed transition allows. `None` for `next` means that the task is done with the saga.
struct Committed {
    stored: Arc<StoredSaga>,
    next: Option<Next>,
}

impl Task {
    pub fn new(orchestrator: Arc<Orchestrator>, slot: Slot, token: Token) -> Self {
        Self { orchestrator, slot, token }
    }

    /// Inserts a saga and runs it. Reports `None` if the insert did not apply.
    pub async fn begin(
        self,
        new: StoredSaga,
        definition: Arc<Definition>,
        report: oneshot::Sender<Result<Option<Arc<StoredSaga>>>>,
    ) {
        let mut saga = Saga { run: new.run.clone(), definition, progress: new.progress.clone() };
        match self.advance(&mut saga, &new, 0).await {
            Ok(committed) => {
                let _ = report.send(Ok(Some(committed.stored.clone())));
                self.finish(self.drive(saga, committed).await).await;
            }
            Err(Error::Stale) => _ = report.send(Ok(None)),
            Err(error) => _ = report.send(Err(error)),
        }
    }

    pub async fn resume(self) {
        let resumed = async {
            let stored = self.orchestrator.context.store.saga(&self.slot.key).await?;
            // The poll that found it due may be older than its last task's last commit.
            let is_due =
                |stored: &StoredSaga| stored.wake_at.is_some_and(|wake_at| wake_at <= Timestamp::now());
            let Some(mut stored) = stored.filter(is_due) else { return Ok(()) };
            if stored.definition.is_empty() {
                let Some(definition) = self.orchestrator.current.get(&stored.run.name) else {
                    return self.await_definition(stored).await;
                };
                stored.progress = Saga::begin(stored.run.clone(), definition.clone()).progress;
                stored.definition.clone_from(&definition.hash);
            }
            let definition = self.orchestrator.pinned_definition(&stored.definition).await?;
            let mut saga =
                Saga::resume(stored.run.clone(), definition, stored.progress.clone(), Timestamp::now());
            let committed = self.advance(&mut saga, &stored, stored.version + 1).await?;
            self.drive(saga, committed).await
        };
        self.finish(resumed.await).await;
    }

    /// An application may be deployed before the file of a saga that it starts.
    async fn await_definition(&self, mut stored: StoredSaga) -> Result<()> {
        stored.progress.stuck =
            Some(format!("no saga is named `{}`; it begins once a node has that file", stored.run.name));
        stored.wake_at = Some(Timestamp::now() + DEFINITION_POLL);
        stored.version += 1;
        self.orchestrator
            .committer
            .write(SagaWrite { saga: stored.into(), fence: Some(self.token) })
            .await
            .map(drop)
    }

    async fn drive(&self, mut saga: Saga, mut committed: Committed) -> Result<()> {
        let context = &self.orchestrator.context;
        loop {
            let Committed { stored, next } = committed;
            match next {
                Some(Next::Call(call)) => {
                    let Some(outcome) = self.call(&saga, &call, stored.shard).await else { return Ok(()) };
                    saga.record(call.step, &outcome, &context.environment, Timestamp::now());
                }
                Some(Next::WaitUntil(time)) => sleep(until(time, Timestamp::now())).await,
                Some(Next::Ended) => {
                    self.slot.announce_end(stored);
                    return Ok(());
                }
                Some(Next::Halted) | None => return Ok(()),
            }
            committed = self.advance(&mut saga, &stored, stored.version + 1).await?;
        }
    }

    /// Decides what comes next, and makes that durable as `version`.
    async fn advance(&self, saga: &mut Saga, last: &StoredSaga, version: i64) -> Result<Committed> {
        let now = Timestamp::now();
        let without_intent = self.orchestrator.context.stop.is_cancelled().then(|| saga.progress.clone());
        let (next, wake_at) = match (saga.next(now), without_intent) {
            (Next::Ended, _) => (Some(Next::Ended), None),
            (Next::Halted, _) => (None, Some(NEVER)),
            (Next::WaitUntil(time), _) if until(time, now) > LONGEST_LIVE_WAIT => (None, Some(time)),
            (_, Some(progress)) => {
                saga.progress = progress;
                (None, last.wake_at)
            }
            (next, None) => (Some(next), last.wake_at),
        };
        let stored = Arc::new(StoredSaga {
            run: saga.run.clone(),
            shard: last.shard,
            definition: last.definition.clone(),
            progress: saga.progress.clone(),
            wake_at,
            ended_at: wake_at.is_none().then(now_in_millis),
            version,
        });
        if !self
            .orchestrator
            .committer
            .write(SagaWrite { saga: stored.clone(), fence: Some(self.token) })
            .await?
        {
            return Err(Error::Stale);
        }
        if let (None, Some(reason)) = (&last.progress.stuck, &saga.progress.stuck) {
            self.orchestrator
                .throttle
                .warn(format_args!("saga {} {} is stuck: {reason}", saga.run.name, saga.run.id));
        }
        Ok(Committed { stored, next })
    }

    /// `None` if the node lost the saga or ran out of time to stop. The next owner then finds the step in doubt.
    async fn call(&self, saga: &Saga, call: &Call, shard: i64) -> Option<Outcome> {
        let context = &self.orchestrator.context;
        let send = async {
            if !context.leases.confirm(lease_name(shard), self.token).await {
                return None;
            }
            Some(match saga.request(call, &context.environment, Timestamp::now()) {
                Ok(request) => context.client.send(request, limits::RESPONSE_BYTES).await,
                Err(cause) => Outcome::NotSent(cause),
            })
        };
        tokio::select! {
            outcome = send => outcome,
            () = async { context.stop.cancelled().await; sleep(GRACE).await } => None,
        }
    }

    async fn finish(&self, result: Result<()>) {
        if let Err(error) = result {
            let key = &self.slot.key;
            self.orchestrator
                .throttle
                .warn(format_args!("saga {} {} will be reloaded: {error}", key.name, key.id));
            // Holding the slot keeps the poller from spinning on it.
            sleep(DATABASE_PAUSE).await;
        }
    }
}
