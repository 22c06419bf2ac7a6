//! The orchestrator's loops around the real saga machine.

use std::{rc::Rc, time::Duration};

use estorno_core::{
    environment::Environment,
    leases::shard_lease,
    retry::until,
    saga::{
        Call, Mail, NEVER, Outcome, Place, Response, Run, Saga, Schedule, SignalProgress, Situation, Wakeup,
    },
};
use jiff::Timestamp;

use crate::{
    executor::Tray,
    network::Lost,
    node::Node,
    store::{Fence, SagaRow},
    world::{SHARDS, SIGNAL},
};

const POLL_GAP: Duration = Duration::from_millis(200);

struct Task<'a> {
    node: &'a Rc<Node>,
    number: usize,
    saga: Saga,
    /// What its next commit is made from.
    row: SagaRow,
    fence: &'a Fence,
    in_flight: usize,
    /// How much of its stored mail it has delivered since its last commit.
    taken_mail: usize,
    /// `None` for a call that was not made, since the lease was lost.
    outcomes: Rc<Tray<Option<(Place, Outcome)>>>,
}

impl Node {
    fn begin(&self, number: usize, started_at: Timestamp) -> Saga {
        let id = number.to_string();
        let input = Run::parse_input(b"").expect("no input is valid");
        let run = Run {
            name: "order".into(),
            nonce: id.clone(),
            correlation_id: id.clone(),
            id,
            input,
            started_at,
        };
        Saga::begin(run, self.world.plan.definition.clone())
    }

    /// Where it has the shard, the insert carries the first intent.
    pub async fn start_saga(self: Rc<Self>, number: usize) {
        let shard = self.world.roll(0..SHARDS as u64) as i64;
        let started_at = self.clock();
        let progress = self.begin(number, started_at).progress;
        let row = SagaRow { version: 0, shard, started_at, progress, wake_at: Some(started_at) };
        let Some(fence) =
            self.try_hold(&shard_lease(shard)).filter(|_| self.live.borrow_mut().insert(number))
        else {
            self.world.ask(move |store, world| store.write_saga(number, &row, None, 0, world)).await;
            return;
        };
        Task::new(&self, number, row, &fence).run().await;
        self.live.borrow_mut().remove(&number);
    }

    pub async fn keep_picking(self: Rc<Self>) {
        loop {
            self.world.executor.sleep(POLL_GAP).await;
            let now = self.clock();
            let due = self.world.ask(move |store, _| {
                let is_due = |(number, row): &(_, &SagaRow)| {
                    row.wake_at.is_some_and(|at| at <= now)
                        || store.mail.get(*number).is_some_and(|mail| !mail.is_empty())
                };
                Some(Vec::from_iter(
                    store.sagas.iter().filter(is_due).map(|(number, row)| (*number, row.shard)),
                ))
            });
            for (number, shard) in due.await.unwrap_or_default() {
                if let Some(fence) =
                    self.try_hold(&shard_lease(shard)).filter(|_| self.live.borrow_mut().insert(number))
                {
                    self.spawn(self.clone().resume(number, fence));
                }
            }
        }
    }

    async fn resume(self: Rc<Self>, number: usize, fence: Rc<Fence>) {
        let stored = self.world.ask(move |store, _| {
            Some((store.sagas[&number].clone(), store.mail.get(&number).cloned().unwrap_or_default()))
        });
        if let Some((row, mail)) = stored.await
            && self.is_held(&fence)
            && Wakeup::Time.resumes(row.wake_at, None, !mail.is_empty(), self.clock())
        {
            let mut task = Task::new(&self, number, SagaRow { version: row.version + 1, ..row }, &fence);
            task.saga.resume(&Environment::default(), self.clock());
            task.take_mail(mail);
            task.run().await;
        }
        self.live.borrow_mut().remove(&number);
    }
}

impl<'a> Task<'a> {
    fn new(node: &'a Rc<Node>, number: usize, row: SagaRow, fence: &'a Fence) -> Self {
        let mut saga = node.begin(number, row.started_at);
        saga.progress = row.progress.clone();
        Self { node, number, saga, row, fence, in_flight: 0, taken_mail: 0, outcomes: Tray::new() }
    }

    fn take_mail(&mut self, stored: Vec<Mail>) {
        for mail in stored.into_iter().skip(self.taken_mail) {
            self.saga.deliver(mail, &Environment::default(), self.node.clock());
            self.taken_mail += 1;
        }
    }

    async fn check_expired_waits(&mut self) -> Option<()> {
        let world = &self.node.world;
        let number = self.number;
        let now = self.node.clock();
        let expired = self.saga.expired_waits(now);
        if expired.is_empty() {
            return Some(());
        }
        let horizon = world.ask(move |store, _| Some(store.signal_horizon(now))).await?;
        let held_for = world.ask(|store, _| Some(store.held_signals())).await?;
        let route = SignalProgress {
            route: "signals".into(),
            saga: "order".into(),
            signal: SIGNAL.into(),
            horizon,
            held_for,
        };
        let checked = Vec::from_iter(expired.into_iter().map(|expired| {
            let obstacle = route.obstacle(&self.saga.run.name, &self.saga.run.id, &expired);
            obstacle
                .iter()
                .for_each(|cause| world.note("timeout held", format_args!("of saga {number}: {cause}")));
            (expired, obstacle)
        }));
        self.take_mail(world.ask(move |store, _| store.mail.get(&number).cloned()).await?);
        self.saga.settle_expired(&checked, true, now);
        Some(())
    }

    /// Decide, commit, act. It ends when the saga leaves memory, or on any doubt about a commit.
    async fn run(mut self) -> Option<()> {
        let node = self.node;
        let number = self.number;
        loop {
            if self.row.version > 0 {
                self.check_expired_waits().await?;
            }
            let now = node.clock();
            let is_stopping = !node.is_open(self.fence);
            let mut lacks_permit = false;
            let next = self.saga.next(now, |_| {
                let has_permit = !is_stopping && node.world.chance(0.95);
                lacks_permit |= !has_permit;
                has_permit
            });
            self.in_flight += next.calls.len();
            let situation = Situation {
                now,
                has_ended: self.saga.progress.state.has_ended(),
                is_calling: self.in_flight > 0,
                is_stopping,
                timer: next.wake_at,
                lacks_permit,
                stored_wake_at: self.row.wake_at,
                stalled_after: Duration::from_secs(10),
                ..Situation::default()
            };
            let Schedule { stays_in_memory, wake_at, .. } = situation.schedule(|| node.world.chance(0.5));
            // These would only make each copy slower.
            self.saga.progress.history.clear();
            self.saga.progress.unused_signals.clear();
            let row = SagaRow { progress: self.saga.progress.clone(), wake_at, ..self.row };
            let fence = self.fence.clone();
            let taken_mail = std::mem::take(&mut self.taken_mail);
            node.world
                .ask(move |store, world| store.write_saga(number, &row, Some(&fence), taken_mail, world))
                .await?;
            self.row.version += 1;
            self.row.wake_at = wake_at;
            next.calls.into_iter().for_each(|call| self.call(call));
            if !stays_in_memory {
                return Some(());
            }
            let patience =
                if lacks_permit { POLL_GAP } else { until(next.wake_at.unwrap_or(NEVER), node.clock()) };
            for ended in self.outcomes.take(&node.world.executor, patience).await {
                let (place, outcome) = ended?;
                self.in_flight -= 1;
                self.saga.record(place, &outcome, &Environment::default(), node.clock());
            }
        }
    }

    fn call(&self, Call { place, phase, .. }: Call) {
        let node = self.node.clone();
        let fence = self.fence.clone();
        let outcomes = self.outcomes.clone();
        let number = self.number;
        self.node.spawn(async move {
            let world = &node.world;
            if !node.confirm(&fence).await {
                return outcomes.put(&world.executor, None);
            }
            // A twin of a refused action could take effect, and HTTP makes no twins by itself.
            let may_repeat = world.plan.steps[place.step].remembers_refusals;
            let outcome =
                match world.send(may_repeat, move |world| world.participate(number, place.step, phase)).await
                {
                    Ok(status) => Outcome::Answered(Response {
                        status: status.try_into().expect("it is a status"),
                        ..Response::default()
                    }),
                    Err(Lost::NotSent) => Outcome::NotSent("no connection".into()),
                    Err(Lost::Unknown) => Outcome::Unanswered("timed out".into()),
                };
            outcomes.put(&world.executor, Some((place, outcome)));
        });
    }
}
