//! One live saga: decide, commit, act. On any doubt about a commit the task ends, and the saga is reloaded.

use std::{mem::take, sync::Arc, time::Duration};

use estorno_core::{
    leases::shard_lease,
    retry::{after, until},
    saga::{Content, Definition, Outcome, Outgoing, Place, Saga},
    text::one_line,
};
use estorno_store::{Error, MAIL_BATCH, Result, SHARDS, SagaWrite, StoredSaga};
use jiff::Timestamp;
use opentelemetry::trace::SpanKind;
use tokio::{sync::oneshot, task::JoinSet, time::sleep};

use super::{
    Orchestrator, live::Slot, participants::Seat, picker::Reason, placement::Elsewhere, start::now_in_millis,
};
use crate::{
    DATABASE_PAUSE,
    leases::Hold,
    telemetry::{Span, note_end},
};

/// A saga that must wait longer gives up its place in memory.
const LONGEST_LIVE_WAIT: Duration = Duration::from_secs(1);
const VARIABLE_POLL: Duration = Duration::from_secs(5);
/// The year 9000: a saga that has not ended, and has no timer, is never due.
const NEVER: Timestamp = Timestamp::constant(221_845_392_000, 0);
/// A longer timeline leaves the saga's row, which every transition rewrites.
const HISTORY_IN_ROW: usize = 32;

pub(super) struct Task<'a> {
    orchestrator: &'a Arc<Orchestrator>,
    slot: &'a Slot,
    hold: &'a Hold,
    saga: Saga,
    stored: Arc<StoredSaga>,
    next_version: i64,
    jobs: JoinSet<Finished>,
    calls_in_flight: usize,
    /// The participants in whose waiting rooms it is.
    waiting_at: Vec<i64>,
    seats: Vec<Seat>,
    has_queued: bool,
    taken_mail: Vec<i64>,
}

enum Finished {
    Call(Place, Option<Outcome>),
    Seat(Seat),
}

/// What follows a commit.
enum Then {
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
        let mut saga = Saga { run: stored.run.clone(), definition, progress: stored.progress.clone() };
        if saga.progress.traceparent.is_none() {
            // A root, so that the calls of a saga that came with no trace still share one.
            let root = Span::begin(SpanKind::Internal, None, || {
                (format!("start {}", saga.run.name), [("estorno.saga.id", saga.run.id.clone())])
            });
            saga.progress.traceparent = root.and_then(|root| root.traceparent());
        }
        Self {
            saga,
            next_version: stored.version + 1,
            stored: stored.into(),
            jobs: JoinSet::new(),
            calls_in_flight: 0,
            waiting_at: Vec::new(),
            seats: Vec::new(),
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
                finish(&orchestrator, &slot, task.drive(then).await).await;
            }
            Err(Error::Stale) => _ = report.send(Ok(None)),
            Err(error) => _ = report.send(Err(error)),
        }
    }

    pub async fn resume(orchestrator: Arc<Orchestrator>, slot: Slot, hold: Hold, reason: Reason) {
        let resumed = async {
            let (context, catalog) = (&orchestrator.context, &orchestrator.catalog);
            let Some((mut stored, has_mail)) = context.store.saga_with_mail(&slot.key).await? else {
                return Ok(());
            };
            // The poll that found it may be older than its last task's last commit.
            let has_turn = reason == Reason::Turn && stored.waits_for.is_some();
            let is_due = stored.wake_at.is_some_and(|wake_at| wake_at <= Timestamp::now());
            let is_ours = context.leases.token(&shard_lease(stored.shard)) == Some(hold.token);
            if !(is_ours && (is_due || has_mail || has_turn)) {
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
                let (version, wake_at) = (stored.version + 1, Some(now_in_millis()));
                let moved = StoredSaga { shard, version, wake_at, waits_for: None, ..stored };
                return orchestrator
                    .committer
                    .write(SagaWrite::new(moved.into(), Some(hold.token)))
                    .await
                    .map(drop);
            }
            let mut task =
                Task { has_queued: has_turn, ..Task::new(&orchestrator, &slot, &hold, stored, definition) };
            task.saga.resume(&context.environment, Timestamp::now());
            if has_mail {
                task.read_mail().await?;
            }
            let then = task.advance().await?;
            task.drive(then).await
        };
        finish(&orchestrator, &slot, resumed.await).await;
    }

    async fn drive(mut self, mut then: Then) -> Result<()> {
        let (stop, slot) = (&self.hold.closing, self.slot);
        while let Then::Stay(wake_at) = then {
            let timer = async { sleep(until(wake_at.unwrap_or(NEVER), Timestamp::now())).await };
            tokio::select! {
                Some(first) = self.jobs.join_next() => {
                    let finished: Vec<_> = std::iter::once(first).chain(std::iter::from_fn(|| self.jobs.try_join_next())).collect();
                    if !finished.into_iter().all(|job| job.is_ok_and(|job| self.take_in(job))) {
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

    /// False if the call was given up, and the saga with it.
    fn take_in(&mut self, job: Finished) -> bool {
        match job {
            Finished::Call(_, None) => return false,
            Finished::Call(place, Some(outcome)) => {
                self.calls_in_flight -= 1;
                self.saga.record(place, &outcome, &self.orchestrator.context.environment, Timestamp::now());
            }
            Finished::Seat(seat) => {
                self.waiting_at.retain(|&participant| participant != seat.participant);
                self.seats.push(seat);
            }
        }
        true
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
            self.saga.deliver(mail, &context.environment, Timestamp::now());
            self.taken_mail.push(number);
        }
        Ok(!self.taken_mail.is_empty())
    }

    /// Lets each wait whose time is over end, unless a signal that was sent in time may still come.
    async fn check_expired_waits(&mut self) -> Result<()> {
        let (orchestrator, saga, now) = (self.orchestrator, &self.slot.key, Timestamp::now());
        let mut checked = Vec::new();
        for expired in self.saga.expired_waits(now) {
            let obstacle =
                orchestrator.signal_routes.obstacle(&orchestrator.context.store, saga, &expired).await?;
            checked.push((expired, obstacle));
        }
        if checked.is_empty() {
            return Ok(());
        }
        // After the routes, since a route posts a signal before it moves on.
        self.read_mail().await?;
        let still_expired = self.saga.expired_waits(now);
        for (expired, obstacle) in checked.iter().filter(|(expired, _)| still_expired.contains(expired)) {
            match obstacle {
                Some(cause) => self.saga.hold_timeout(expired, cause, now),
                None if self.taken_mail.len() < MAIL_BATCH => self.saga.confirm_expired(expired),
                None => {}
            }
        }
        Ok(())
    }

    /// Decides what comes next, makes that durable, and starts its calls.
    async fn advance(&mut self) -> Result<Then> {
        // Before its insert, mail under this name and id would be another saga's.
        if self.next_version > 0 {
            self.check_expired_waits().await?;
        }
        let (orchestrator, now) = (self.orchestrator, now_in_millis());
        let is_stopping = self.hold.closing.is_cancelled();
        let (mut spare, mut seats, mut full) = (take(&mut self.seats), Vec::new(), Vec::new());
        let (definition, mut lacking) = (self.saga.definition.clone(), None);
        let next = self.saga.next(Timestamp::now(), |call| {
            if let Some(cause) = definition
                .variables_of(call)
                .find_map(|name| orchestrator.context.environment.get(name).err())
            {
                lacking = Some((cause, Vec::from_iter(definition.variables_of(call).map(str::to_owned))));
                return false;
            }
            let participant = orchestrator.participant(&self.slot.key.name, call);
            let own = spare
                .iter()
                .position(|seat| seat.participant == participant.id)
                .map(|at| spare.swap_remove(at));
            let seat = own.or_else(|| participant.try_seat()).filter(|_| !is_stopping);
            full.extend(seat.is_none().then_some(participant));
            seat.map(|seat| seats.push(seat)).is_some()
        });
        drop(spare);

        let has_ended = self.saga.progress.state.has_ended();
        let is_calling = self.calls_in_flight + next.calls.len() > 0;
        let is_free = !has_ended && !is_calling && !is_stopping;
        if let Some((cause, variables)) = lacking.filter(|_| !has_ended && !is_calling) {
            return self.pass_on(cause, &variables, next.commands).await;
        }
        // With no room, a saga that has a call in flight asks again when that ends.
        let (with_room, no_room): (Vec<_>, Vec<_>) = full
            .iter()
            .partition(|full| self.waiting_at.contains(&full.id) || full.has_room(self.has_queued));
        let waits_for = no_room.first().filter(|_| is_free).map(|participant| participant.id);
        let is_soon = next.wake_at.is_some_and(|time| until(time, now) <= LONGEST_LIVE_WAIT);
        let stays = is_calling
            || (is_free
                && waits_for.is_none()
                && (!full.is_empty() || (is_soon && orchestrator.live.is_half_empty())));
        for participant in with_room.iter().filter(|_| stays && !is_stopping) {
            if !self.waiting_at.contains(&participant.id) {
                self.waiting_at.push(participant.id);
                let seat = participant.seat();
                self.jobs.spawn(async { Finished::Seat(seat.await) });
            }
        }
        // A live saga stays due, so that the next owner finds it after a crash.
        let wake_at = match stays || (is_stopping && !full.is_empty()) {
            true => self.stored.wake_at.map_or(now, |wake_at| wake_at.min(now)),
            false => next.wake_at.unwrap_or(NEVER),
        };
        self.commit(self.stored.shard, (!has_ended).then_some(wake_at), waits_for, next.commands).await?;

        for (call, seat) in next.calls.into_iter().zip(seats) {
            let outcome = orchestrator.call(&self.saga, &call, self.stored.shard, self.hold.token);
            self.calls_in_flight += 1;
            self.jobs.spawn(async move {
                let _seat = seat;
                Finished::Call(call.place, outcome.await)
            });
        }
        Ok(if stays { Then::Stay(next.wake_at) } else { Then::Leave })
    }

    /// A variable that this node lacks says nothing of the participant, so it must not use up the step's attempts.
    async fn pass_on(
        &mut self,
        cause: String,
        variables: &[String],
        commands: Vec<Outgoing>,
    ) -> Result<Then> {
        let (here, now) = (self.stored.shard, now_in_millis());
        let (shard, wake_at) = match self.orchestrator.find_node(variables) {
            Elsewhere::Shard(shard) if here < SHARDS => (shard, now),
            Elsewhere::Shard(_) | Elsewhere::Soon => (here, after(now, LONGEST_LIVE_WAIT)),
            Elsewhere::Nowhere => {
                self.saga.progress.stuck.get_or_insert(format!("{cause}; it goes on once a node has it"));
                (here, after(now, VARIABLE_POLL))
            }
        };
        self.commit(shard, Some(wake_at), None, commands).await.map(|()| Then::Leave)
    }

    async fn commit(
        &mut self,
        shard: i64,
        wake_at: Option<Timestamp>,
        waits_for: Option<i64>,
        mut events: Vec<Outgoing>,
    ) -> Result<()> {
        let (orchestrator, last, version) = (self.orchestrator, &self.stored, self.next_version);
        let Saga { run, progress, definition } = &mut self.saga;
        let strays = take(&mut progress.unused_signals);
        let first_stray =
            strays.first().map(|signal| format!("`{}`: {}", one_line(&signal.name), signal.reason));
        events.extend(Outgoing::news(run, &last.progress, progress, version, |topic| {
            orchestrator.is_asked_for(topic)
        }));
        let is_long = version > 0 && progress.history.len() > HISTORY_IN_ROW;
        let history = if is_long { take(&mut progress.history) } else { Vec::new() };
        let stored = Arc::new(StoredSaga {
            run: run.clone(),
            shard,
            definition: definition.hash.clone(),
            progress: progress.clone(),
            ended_at: last.ended_at.or(wake_at.is_none().then(now_in_millis)),
            wake_at,
            waits_for,
            version,
        });
        let taken_mail = take(&mut self.taken_mail);
        let write = SagaWrite {
            saga: stored.clone(),
            fence: Some(self.hold.token),
            events,
            taken_mail,
            history,
            strays,
        };
        if !orchestrator.committer.write(write).await? {
            return Err(Error::Stale);
        }
        if let Some(stray) = first_stray {
            orchestrator.throttle.warn(format_args!(
                "saga {} {} could not use the signal {stray}; see `estorno sagas strays`",
                run.name, run.id
            ));
        }
        if let (None, Some(reason)) = (&last.progress.stuck, &progress.stuck) {
            orchestrator.throttle.warn(format_args!("saga {} {} is stuck: {reason}", run.name, run.id));
        }
        // With no definition, its name could be anything.
        if let (None, Some(end), false) = (last.ended_at, stored.ended_at, stored.definition.is_empty()) {
            note_end(&run.name, progress.state, until(end, run.started_at));
        }
        (self.stored, self.next_version) = (stored, version + 1);
        Ok(())
    }
}

async fn finish(orchestrator: &Orchestrator, slot: &Slot, result: Result<()>) {
    if let Err(error) = result {
        let key = &slot.key;
        orchestrator.throttle.warn(format_args!("saga {} {} will be reloaded: {error}", key.name, key.id));
        // Holding the slot keeps the picker from spinning on it.
        sleep(DATABASE_PAUSE).await;
    }
}
