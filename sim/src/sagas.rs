//! The orchestrator's loops around the real saga machine.

use std::{rc::Rc, time::Duration};

use estorno_core::{
    environment::Environment,
    leases::shard_lease,
    retry::until,
    saga::{Call, Content, Mail, Outcome, Place, Response, Run, Saga},
};
use jiff::Timestamp;

use crate::{
    executor::Tray,
    network::Lost,
    node::Node,
    store::{Fence, SagaRow},
    world::SHARDS,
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
    /// `None` for a call that was not made, since the lease was lost.
    outcomes: Rc<Tray<Option<(Place, Outcome)>>>,
}

impl Node {
    fn begin(&self, number: usize, started_at: Timestamp) -> Saga {
        let (id, input) = (number.to_string(), Run::parse_input(b"").expect("no input is valid"));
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
        let (shard, started_at) = (self.world.roll(0..SHARDS as u64) as i64, self.clock());
        let progress = self.begin(number, started_at).progress;
        let row = SagaRow { version: 0, shard, started_at, progress, wake_at: Some(started_at) };
        let Some(fence) =
            self.try_hold(&shard_lease(shard)).filter(|_| self.live.borrow_mut().insert(number))
        else {
            self.world.ask(move |store, world| store.write_saga(number, &row, None, false, world)).await;
            return;
        };
        Task::new(&self, number, row, &fence).run(false).await;
        self.live.borrow_mut().remove(&number);
    }

    pub async fn keep_picking(self: Rc<Self>) {
        loop {
            self.world.executor.sleep(POLL_GAP).await;
            let now = self.clock();
            let agenda = self.world.ask(move |store, _| {
                let is_due = |(number, row): &(_, &SagaRow)| {
                    row.wake_at.is_some_and(|at| at <= now) || store.aborts.contains(*number)
                };
                Some(Vec::from_iter(
                    store.sagas.iter().filter(is_due).map(|(number, row)| (*number, row.shard)),
                ))
            });
            for (number, shard) in agenda.await.unwrap_or_default() {
                if let Some(fence) =
                    self.try_hold(&shard_lease(shard)).filter(|_| self.live.borrow_mut().insert(number))
                {
                    self.spawn(self.clone().resume(number, fence));
                }
            }
        }
    }

    async fn resume(self: Rc<Self>, number: usize, fence: Rc<Fence>) {
        let stored = self
            .world
            .ask(move |store, _| Some((store.sagas[&number].clone(), store.aborts.contains(&number))));
        if let Some((row, has_mail)) = stored.await.filter(|_| self.is_held(&fence)) {
            let mut task = Task::new(&self, number, SagaRow { version: row.version + 1, ..row }, &fence);
            task.saga.resume(&Environment::default(), self.clock());
            if has_mail {
                let abort = Mail::new("abort".into(), Content::Abort, self.clock());
                task.saga.deliver(abort, &Environment::default(), self.clock());
            }
            task.run(has_mail).await;
        }
        self.live.borrow_mut().remove(&number);
    }
}

impl<'a> Task<'a> {
    fn new(node: &'a Rc<Node>, number: usize, row: SagaRow, fence: &'a Fence) -> Self {
        let mut saga = node.begin(number, row.started_at);
        saga.progress = row.progress.clone();
        Self { node, number, saga, row, fence, in_flight: 0, outcomes: Tray::new() }
    }

    /// Decide, commit, act. It ends when it has no call in flight, or on any doubt about a commit.
    async fn run(mut self, mut takes_mail: bool) -> Option<()> {
        let (node, number) = (self.node, self.number);
        loop {
            let (now, is_open) = (node.clock(), node.is_open(self.fence));
            let next = self.saga.next(now, |_| is_open);
            self.in_flight += next.calls.len();
            // The history would only make each copy slower.
            self.saga.progress.history.clear();
            let wake_at = if self.in_flight > 0 || !is_open { Some(Timestamp::MIN) } else { next.wake_at };
            let wake_at = wake_at.filter(|_| !self.saga.progress.state.has_ended());
            let (row, fence) =
                (SagaRow { progress: self.saga.progress.clone(), wake_at, ..self.row }, self.fence.clone());
            let mail = std::mem::take(&mut takes_mail);
            node.world
                .ask(move |store, world| store.write_saga(number, &row, Some(&fence), mail, world))
                .await?;
            self.row.version += 1;
            next.calls.into_iter().for_each(|call| self.call(call));
            if self.in_flight == 0 {
                return Some(());
            }
            let patience = next.wake_at.map_or(Duration::from_secs(3600), |at| until(at, node.clock()));
            for ended in self.outcomes.take(&node.world.executor, patience).await {
                let (place, outcome) = ended?;
                self.in_flight -= 1;
                self.saga.record(place, &outcome, &Environment::default(), node.clock());
            }
        }
    }

    fn call(&self, Call { place, phase, .. }: Call) {
        let (node, fence, outcomes, number) =
            (self.node.clone(), self.fence.clone(), self.outcomes.clone(), self.number);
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
