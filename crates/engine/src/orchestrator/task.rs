//! One live saga: decide, commit, act. On any doubt about a commit the task ends, and the saga is reloaded.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use estorno_core::{
    error::Kind,
    leases::{saga_work, shard_lease},
    retry::until,
    saga::{Content, Definition, NEVER, Outcome, Place, Saga, StepProgress, Wakeup},
};
use estorno_store::{MAIL_BATCH, Result, SagaKey, SagaWrite, StoredSaga};
use jiff::Timestamp;
use opentelemetry::trace::SpanKind;
use tokio::{sync::oneshot, task::JoinSet, time::sleep};

use super::{Orchestrator, caller::has_failed, live::Slot, participants::Permit, start::now_in_millis};
use crate::{context::DATABASE_PAUSE, leases::Hold, telemetry::Span, troubles::Subject};

pub(super) struct Task<'a> {
    pub orchestrator: &'a Arc<Orchestrator>,
    pub slot: &'a Slot,
    pub hold: &'a Hold,
    pub saga: Saga,
    pub stored: Arc<StoredSaga>,
    pub next_version: i64,
    pub jobs: JoinSet<Finished>,
    pub calls_in_flight: usize,
    /// The participants in whose waiting rooms it is.
    pub waiting_at: Vec<i64>,
    pub permits: Vec<Permit>,
    pub has_loop: bool,
    /// The last call that failed and will be made again, since the last commit.
    failure: Option<String>,
    pub has_queued: bool,
    pub taken_mail: Vec<i64>,
}

pub(super) enum Finished {
    Call(Place, Option<Outcome>),
    Permit(Permit),
}

/// What follows a commit.
pub(super) enum Then {
    /// With the time of its next timer.
    Stay(Option<Timestamp>),
    Leave,
}

impl<'a> Task<'a> {
    fn new(
        orchestrator: &'a Arc<Orchestrator>,
        slot: &'a Slot,
        hold: &'a Hold,
        stored: StoredSaga,
        definition: Arc<Definition>,
    ) -> Self {
        let mut saga = Saga::new(stored.run.clone(), definition, stored.progress.clone());
        if saga.progress.traceparent.is_none() {
            // A root, so that the calls of a saga that came with no trace still share one.
            let root = Span::begin(SpanKind::Internal, None, || {
                (format!("start {}", saga.run.name), [("estorno.saga.id", saga.run.id.clone())])
            });
            saga.progress.traceparent = root.and_then(|root| root.traceparent());
        }
        Self {
            has_loop: saga.definition.has_loop(),
            failure: None,
            saga,
            next_version: stored.version + 1,
            stored: stored.into(),
            jobs: JoinSet::new(),
            calls_in_flight: 0,
            waiting_at: Vec::new(),
            permits: Vec::new(),
            has_queued: false,
            taken_mail: Vec::new(),
            orchestrator,
            slot,
            hold,
        }
    }

    /// Inserts a saga and runs it. Reports `None` if the insert did not apply.
    pub async fn begin(
        orchestrator: Arc<Orchestrator>,
        slot: Slot,
        hold: Hold,
        (new, definition): (StoredSaga, Arc<Definition>),
        report: oneshot::Sender<Result<Option<Arc<StoredSaga>>>>,
    ) {
        let mut task = Task { next_version: 0, ..Task::new(&orchestrator, &slot, &hold, new, definition) };
        match task.advance().await {
            Ok(then) => {
                let _ = report.send(Ok(Some(task.stored.clone())));
                finish(&orchestrator, &slot, task.stored.shard, task.drive(then).await).await;
            }
            Err(error) if error.is(Kind::Stale) => _ = report.send(Ok(None)),
            Err(error) => _ = report.send(Err(error)),
        }
    }

    pub async fn resume(
        orchestrator: Arc<Orchestrator>,
        slot: Slot,
        (shard, hold): (i64, Hold),
        reason: Wakeup,
    ) {
        let resumed = async {
            let context = &orchestrator.context;
            let catalog = &orchestrator.catalog;
            let loading = orchestrator.loading.acquire().await;
            let Some((mut stored, has_mail)) = context.store.saga_with_mail(&slot.key).await? else {
                return Ok(());
            };
            let is_ours = context.leases.token(&shard_lease(stored.shard)) == Some(hold.token);
            let has_turn = reason.ends_queueing(stored.waits_for);
            if !(is_ours && reason.resumes(stored.wake_at, stored.waits_for, has_mail, Timestamp::now())) {
                return Ok(());
            }
            // An application may be deployed before the file of a saga that it starts.
            if stored.definition.is_empty()
                && stored.ended_at.is_none()
                && let Some(definition) = catalog.named(&stored.run.name).await?
            {
                stored.definition.clone_from(&definition.hash);
            }
            let definition = catalog.pinned(&stored.definition).await?;
            if let Some(shard) = orchestrator.better_shard(&stored, &definition) {
                let version = stored.version + 1;
                let wake_at = Some(now_in_millis());
                let moved = StoredSaga { shard, version, wake_at, waits_for: None, ..stored };
                return orchestrator.committer.write(SagaWrite::new(moved, Some(hold.token))).await.map(drop);
            }
            let mut task =
                Task { has_queued: has_turn, ..Task::new(&orchestrator, &slot, &hold, stored, definition) };
            // One that does not fit leaves memory with its next commit.
            let loading = (!slot.weigh(task.saga.size())).then_some(loading);
            task.change(|orchestrator, saga| {
                saga.resume(&orchestrator.context.environment, Timestamp::now())
            })
            .await;
            if has_mail {
                task.read_mail().await?;
            }
            let then = task.advance().await?;
            drop(loading);
            task.drive(then).await
        };
        finish(&orchestrator, &slot, shard, resumed.await).await;
    }

    async fn drive(mut self, mut then: Then) -> Result<()> {
        let stop = &self.hold.closing;
        let slot = self.slot;
        while let Then::Stay(wake_at) = then {
            let timer = async { sleep(until(wake_at.unwrap_or(NEVER), Timestamp::now())).await };
            tokio::select! {
                Some(first) = self.jobs.join_next() => {
                    let finished: Vec<_> = std::iter::once(first).chain(std::iter::from_fn(|| self.jobs.try_join_next())).collect();
                    let Ok(finished) = finished.into_iter().collect() else { return Ok(()) };
                    if !self.take_in(finished).await {
                        return Ok(());
                    }
                }
                () = slot.mail() => if !self.read_mail().await? { continue },
                () = timer, if wake_at.is_some() => {}
                // With no call in flight, the last commit has left it due.
                () = stop.cancelled(), if self.calls_in_flight == 0 => return Ok(()),
            }
            then = self.advance().await?;
        }
        if self.stored.ended_at.is_some() {
            slot.announce_end(self.stored);
        }
        Ok(())
    }

    /// False if a call was given up, and the saga with it.
    async fn take_in(&mut self, finished: Vec<Finished>) -> bool {
        let mut outcomes = Vec::new();
        for job in finished {
            match job {
                Finished::Call(_, None) => return false,
                Finished::Call(place, Some(outcome)) => outcomes.push((place, outcome)),
                Finished::Permit(permit) => {
                    self.waiting_at.retain(|&participant| participant != permit.participant);
                    self.permits.push(permit);
                }
            }
        }
        self.calls_in_flight -= outcomes.len();
        let failed = Vec::from_iter(
            outcomes.iter().filter(|(_, outcome)| has_failed(outcome)).map(|(place, _)| *place),
        );
        self.change(move |orchestrator, saga| {
            for (place, outcome) in &outcomes {
                saga.record(*place, outcome, &orchestrator.context.environment, Timestamp::now());
            }
        })
        .await;
        let steps = failed.into_iter().filter_map(|place| self.saga.progress.get(place));
        for step in steps.filter(|step| step.retry_at.is_some()) {
            let (SagaKey { name, id }, error) = (&self.slot.key, step.error.as_deref().unwrap_or_default());
            self.orchestrator
                .throttle
                .warn(format_args!("saga {name} {id} will retry `{}`: {error}", step.name));
            self.failure = Some(format!("for the id {id}, the step `{}` keeps failing: {error}", step.name));
        }
        true
    }

    /// Call it after each commit, with the shard that the saga had before.
    pub(super) fn report_health(&mut self, shard: i64) {
        let troubles = &self.orchestrator.context.troubles;
        let progress = &self.saga.progress;
        if self.failure.is_none() && troubles.is_empty() {
            return;
        }
        let is_retrying =
            |step: &StepProgress| step.error.is_some() && (step.retry_at.is_some() || step.calling.is_some());
        // One that is stuck is reported as that.
        let is_failing = progress.stuck.is_none()
            && self.stored.shard == shard
            && progress.all().any(|(_, step)| is_retrying(step));
        match (self.failure.take(), is_failing) {
            (Some(failure), true) => troubles.fail(&subject(&self.slot.key, shard), failure),
            (None, true) => {}
            (_, false) => troubles.mend(&subject(&self.slot.key, shard)),
        }
    }

    /// Says whether there was any.
    async fn read_mail(&mut self) -> Result<bool> {
        let context = &self.orchestrator.context;
        for (number, mut mail) in context.store.mail(&self.slot.key).await? {
            if self.taken_mail.contains(&number) {
                continue;
            }
            if let Content::Upgrade { hash, definition } = &mut mail.content {
                *definition = Some(self.orchestrator.catalog.pinned(hash).await?);
            }
            self.change(move |orchestrator, saga| {
                saga.deliver(mail.clone(), &orchestrator.context.environment, Timestamp::now())
            })
            .await;
            self.has_loop = self.saga.definition.has_loop();
            self.taken_mail.push(number);
        }
        Ok(!self.taken_mail.is_empty())
    }

    /// Lets each wait whose time is over end, unless a signal that was sent in time may still come.
    pub(super) async fn check_expired_waits(&mut self) -> Result<()> {
        let orchestrator = self.orchestrator;
        let saga = &self.slot.key;
        let now = Timestamp::now();
        let mut checked = Vec::new();
        for expired in self.saga.expired_waits(now) {
            let obstacle = orchestrator.signal_routes.obstacle(&orchestrator.outbox, saga, &expired).await?;
            checked.push((expired, obstacle));
        }
        if checked.is_empty() {
            return Ok(());
        }
        self.read_mail().await?;
        self.saga.settle_expired(&checked, self.taken_mail.len() < MAIL_BATCH, now);
        Ok(())
    }
}

fn subject(key: &SagaKey, shard: i64) -> Subject {
    Subject::new(&saga_work(&key.name), &key.id, Some(&shard_lease(shard)))
}

async fn finish(orchestrator: &Orchestrator, slot: &Slot, shard: i64, result: Result<()>) {
    if let Err(error) = result {
        let key = &slot.key;
        orchestrator.throttle.warn(format_args!("saga {} {} will be reloaded: {error}", key.name, key.id));
        // A stale saga may have ended under another owner, and would then never be seen here again.
        if !error.is(Kind::Stale) {
            orchestrator
                .context
                .troubles
                .fail_for_now(&subject(key, shard), format_args!("for the id {}, {error}", key.id));
        }
        // Holding the slot keeps the picker from spinning on it.
        sleep(DATABASE_PAUSE).await;
        orchestrator.activity.needs_whole_look.store(true, Relaxed);
    }
}
