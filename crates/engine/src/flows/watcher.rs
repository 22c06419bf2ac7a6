//! One flow's loop: it notices each start, looks at each instance until it ends, and emits the event of an overdue one.

use std::{
    collections::{BTreeMap, HashSet},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use estorno_core::{
    event::{Defect, Event, Flaw},
    flow::{Flow, FlowState, Instance},
    leases::{Token, flow_lease},
    relay::Room,
    retry::after,
};
use estorno_store::{CrashPoint, FlowClock, FlowFilter, Listed, PageToken, Result, Store};
use tokio::time::{Instant, sleep};

use super::BATCH;
use crate::{
    context::{Context, DATABASE_PAUSE},
    services::Services,
    throttle::Throttle,
    troubles::Subject,
};

const POLL_GAP: Duration = Duration::from_millis(250);
const SWEEP_GAP: Duration = Duration::from_secs(2);
const PAGE: Room = Room { events: BATCH, bytes: 4 << 20 };

pub(crate) async fn run(context: Context, services: Arc<Services>, flow: Arc<Flow>, retention: Duration) {
    let lease = flow_lease(&flow.name);
    let throttle = Throttle::default();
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
    let mut reader = store.open_flow(flow, token).await?;
    let mut sweep = Sweep { after: None, next: Instant::now() };
    loop {
        let page = reader.read(PAGE).await?;
        let now = store.clock().await?;
        let clock = FlowClock { now, retention };
        let started =
            Vec::from_iter(page.events.into_iter().filter_map(|(event, _)| begin(flow, event, throttle)));
        if !started.is_empty() {
            store.add_instances(&started, clock).await?;
            CrashPoint::FlowInstancesAdded.reach();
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
            None => store.store_instances(flow, &due, clock, token).await?,
        }
        let has_more = page.has_more || (due_count == BATCH && error.is_none());
        if page.passed.is_some() || error != reader.error {
            reader.commit(page.passed, error).await?;
        }
        troubles.mend(&subject);
        if !has_more {
            sleep(POLL_GAP).await;
        }
    }
}

/// Goes round the overdue instances, out of turn. An operator is looking at those, and their turn may be an hour away.
struct Sweep {
    after: Option<PageToken>,
    next: Instant,
}

impl Sweep {
    async fn next_batch(&mut self, store: &Store, flow: &Flow) -> Result<Vec<Instance>> {
        if Instant::now() < self.next {
            return Ok(Vec::new());
        }
        let flow = Some(flow.name.clone());
        let state = Some(FlowState::Overdue);
        let filter = FlowFilter { flow, state, after: self.after.take(), ..FlowFilter::default() };
        let batch = store.instances(&filter, BATCH).await?;
        self.after = batch.get(BATCH - 1).map(Listed::page_token);
        self.next = Instant::now() + if self.after.is_some() { POLL_GAP } else { SWEEP_GAP };
        Ok(batch)
    }
}

/// `None` if the event has no usable id or time. Its routes park it, so an operator hears of it.
fn begin(flow: &Flow, event: Event, throttle: &Throttle) -> Option<Instance> {
    if let Some(Defect { flaw: Flaw::NoIdentity, message }) = &event.defect {
        throttle.warn(format_args!("flow `{}` cannot watch an event, since its {message}", flow.name));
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
