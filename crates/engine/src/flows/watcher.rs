//! One flow's loop: it notices each start, looks at each instance until it ends, and emits the event of an overdue one.

use std::{
    collections::{BTreeMap, HashSet},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use estorno_core::{
    event::Event,
    flow::{Flow, FlowState, Instance},
    leases::{Token, flow_lease},
    relay::{Checkpoint, Room},
    retry::after,
};
use estorno_store::{Bookmark, FlowFilter, Listed, Look, Result, Store};
use tokio::time::{Instant, sleep};

use super::BATCH;
use crate::{Context, DATABASE_PAUSE, services::Services, throttle::Throttle, troubles::Subject};

const POLL_GAP: Duration = Duration::from_millis(250);
const SWEEP_GAP: Duration = Duration::from_secs(2);
const PAGE: Room = Room { events: BATCH, bytes: 4 << 20 };

pub(crate) async fn run(context: Context, services: Arc<Services>, flow: Arc<Flow>, retention: Duration) {
    let (lease, throttle) = (flow_lease(&flow.name), Throttle::default());
    // Every write is safe to repeat, so there is nothing to finish before a handover.
    while let Some(hold) = context.stop.run_until_cancelled(context.leases.hold(&lease)).await {
        if let Some(Err(error)) = hold
            .closing
            .run_until_cancelled(watch(&context, &services, &flow, retention, hold.token, &throttle))
            .await
        {
            throttle.warn(format_args!("flow `{}` is reloading: {error}", flow.name));
            context.troubles.fail(&Subject::leased(&lease), error);
            hold.closing.run_until_cancelled(sleep(DATABASE_PAUSE)).await;
        }
    }
}

async fn watch(
    Context { store, troubles, .. }: &Context,
    services: &Services,
    flow: &Flow,
    retention: Duration,
    token: Token,
    throttle: &Throttle,
) -> Result<Infallible> {
    let subject = Subject::leased(&flow_lease(&flow.name));
    let mut session = store.open_flow(flow, token).await?;
    let mut sweep = Sweep { after: None, next: Instant::now() };
    loop {
        let (page, now) = (session.read(PAGE).await?, store.clock().await?);
        let (started, look) = (
            page.events.into_iter().filter_map(|(event, _)| begin(flow, event, throttle)),
            Look { now, retention },
        );
        let started = Vec::from_iter(started);
        if !started.is_empty() {
            store.add_instances(&started, look).await?;
        }
        let mut due = store.instances_to_look_at(&flow.name, now, BATCH).await?;
        let due_count = due.len();
        let overdue = sweep.next_batch(store, flow).await?;
        let ids = HashSet::<String>::from_iter(due.iter().map(|instance| instance.correlation_id.clone()));
        due.extend(overdue.into_iter().filter(|instance| !ids.contains(&instance.correlation_id)));
        let error = services.judge(flow, &mut due, now).await.err().map(|unknown| unknown.to_string());
        due.retain(|instance| ids.contains(&instance.correlation_id) || instance.state != FlowState::Overdue);
        match &error {
            Some(cause) => {
                throttle.warn(format_args!("flow `{}` judges no instance, since it {cause}", flow.name))
            }
            None if due.is_empty() => {}
            None => store.store_instances(flow, &due, look, token).await?,
        }
        let has_more = page.has_more || (due_count == BATCH && error.is_none());
        if page.passed.is_some() || error != session.error {
            session.commit(Checkpoint { mark: page.passed, ..Checkpoint::default() }, error).await?;
        }
        troubles.mend(&subject);
        if !has_more {
            sleep(POLL_GAP).await;
        }
    }
}

/// Goes round the overdue instances, out of turn. An operator is looking at those, and their turn may be an hour away.
struct Sweep {
    after: Option<Bookmark>,
    next: Instant,
}

impl Sweep {
    async fn next_batch(&mut self, store: &Store, flow: &Flow) -> Result<Vec<Instance>> {
        if Instant::now() < self.next {
            return Ok(Vec::new());
        }
        let (flow, state) = (Some(flow.name.clone()), Some(FlowState::Overdue));
        let filter = FlowFilter { flow, state, after: self.after.take(), ..FlowFilter::default() };
        let batch = store.instances(&filter, BATCH).await?;
        self.after = batch.get(BATCH - 1).map(Listed::bookmark);
        self.next = Instant::now() + if self.after.is_some() { POLL_GAP } else { SWEEP_GAP };
        Ok(batch)
    }
}

/// `None` if the event has no usable id or time. Its routes park it, so an operator hears of it.
fn begin(flow: &Flow, event: Event, throttle: &Throttle) -> Option<Instance> {
    let is_vital = |defect: &&String| {
        ["`id`", "`correlation_id`", "`created_at`"].iter().any(|column| defect.contains(column))
    };
    if let Some(defect) = event.defect.as_ref().filter(is_vital) {
        throttle.warn(format_args!("flow `{}` cannot watch an event, since its {defect}", flow.name));
        return None;
    }
    Some(Instance {
        flow: flow.name.clone(),
        correlation_id: event.correlation_id,
        state: FlowState::Open,
        start_event: event.id,
        key: event.key,
        started_at: event.time,
        deadline_at: after(event.time, flow.deadline),
        ended_at: None,
        seen: BTreeMap::from([(flow.start.clone(), event.time)]),
        note: None,
    })
}
