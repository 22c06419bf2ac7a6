//! Checks, from the databases alone, that every event arrived and was handled, and that no saga or flow is overdue.

mod consumer;
mod report;

use std::{ops::Range, time::Duration};

use estorno_core::{
    config::{BUDGET, Basics},
    error::Kind,
    flow::{Flow, FlowState},
    limits,
    retry::until,
};
use estorno_store::{DeliveryState, FlowFilter, OutboxRange, OwedEvent, Result, Store, Tally};
use futures_util::future::join_all;
use jiff::Timestamp;

use self::consumer::ConsumerCount;
use crate::{files::Flows, services::Services};

pub use report::{ConsumerReport, FlowReport, Ids, Report, RouteReport};

const RANGE_EVENTS: i64 = 10_000;
/// Between two looks at an event that seems missing. One that had just been delivered is handled by then.
const SECOND_LOOK: Duration = Duration::from_secs(2);

pub struct Audit<'a> {
    pub services: &'a Services,
    pub basics: &'a Basics,
    pub flows: &'a Flows,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

/// One range of the outbox: how many events it has, those with no route, and those that each route owes.
struct Batch {
    seqs: Range<i64>,
    tally: Tally,
    owed: Vec<Vec<OwedEvent>>,
}

impl Audit<'_> {
    /// `progress` is told how far it has come, and out of how much.
    pub async fn run(&self, progress: impl Fn(u64, u64)) -> Result<Report> {
        let store = &self.services.store;
        let consumers = &self.basics.consumers;
        // Ages count from here, so an event does not grow late while the audit runs.
        let now = store.clock().await?;
        let mut report =
            Report { since: self.since, until: self.until.unwrap_or(now).min(now), ..Report::default() };
        let routes = store.routes().await?;
        for name in
            self.basics.route_names.iter().filter(|name| routes.iter().all(|route| route.name != **name))
        {
            report.unknown.push(format!("the route `{name}` has not run yet"));
        }
        // The slack lets `--since 7d` pass where that is the retention.
        let retained_from = now - self.basics.retention.outbox - BUDGET;
        if self.since.or(self.until).is_some_and(|time| time < retained_from) {
            report.unknown.push(format!(
                "delivered events from before {retained_from:.0} may have been purged: narrow the range"
            ));
        }
        report.nodes = store.live_nodes().await?;
        let budget = |route: &String| {
            consumers.iter().filter(|each| each.route == *route).map(|each| each.budget).max()
        };
        report.routes.extend(
            routes.into_iter().map(|route| RouteReport::new(budget(&route.name).unwrap_or(BUDGET), route)),
        );
        let remembered_from = now - self.basics.retention.inbox;
        let mut tallies = Vec::from_iter(
            consumers.iter().map(|each| ConsumerCount::new(each, self.services, now, remembered_from)),
        );
        let names = Vec::from_iter(report.routes.iter().map(|route| route.name.clone()));

        let whole = store.seqs_from(0).await?;
        let read = |first| {
            self.read(OutboxRange { seqs: first..whole.end, since: self.since, until: report.until }, &names)
        };
        let mut next = read(whole.start).await?;
        while let Some(Batch { seqs, tally: Tally { events, unrouted }, owed }) = next {
            report.events += events;
            report.unrouted.extend(unrouted);
            report.routes.iter_mut().zip(&owed).for_each(|(route, owed)| route.count(owed, now));
            // A consumer is asked after its route, so it cannot seem to lack an event that it got in between.
            let lookups = tallies.iter_mut().filter_map(|tally| {
                let route = names.iter().position(|name| *name == tally.consumer.route)?;
                Some(tally.count(&owed[route]))
            });
            next = tokio::join!(read(seqs.end), join_all(lookups)).0?;
            progress((seqs.end - whole.start) as u64, (whole.end - whole.start) as u64);
        }
        if tallies.iter().any(ConsumerCount::has_suspects) {
            tokio::time::sleep(SECOND_LOOK).await;
        }
        for tally in tallies {
            let has_run = names.contains(&tally.consumer.route);
            let (consumer, unknown) = tally.finish().await;
            report.unknown.extend(unknown);
            report.consumers.extend(has_run.then_some(consumer));
        }
        self.check_the_rest(store, &mut report, now).await?;
        Ok(report)
    }

    /// The first range of `rest`, if there is one.
    async fn read(&self, rest: OutboxRange, routes: &[String]) -> Result<Option<Batch>> {
        let store = &self.services.store;
        let first = store.seqs_from(rest.seqs.start).await?.start;
        // The more routes, the fewer events, since each route's are in memory together.
        let length = RANGE_EVENTS * 4 / routes.len().max(4) as i64;
        let range = OutboxRange { seqs: first..rest.seqs.end.min(first + length), ..rest };
        if range.seqs.is_empty() {
            return Ok(None);
        }
        let tally = store.tally(&range).await?;
        let mut owed = Vec::new();
        for route in routes {
            owed.push(if tally.events > 0 { store.owed_by(route, &range).await? } else { Vec::new() });
        }
        Ok(Some(Batch { seqs: range.seqs, tally, owed }))
    }

    /// These are about now, whatever the range: one that began before it may have become overdue since.
    async fn check_the_rest(&self, store: &Store, report: &mut Report, now: Timestamp) -> Result<()> {
        let sagas = store.overdue_sagas(now - BUDGET, limits::LISTED).await?;
        report.overdue_sagas.extend(sagas.into_iter().map(|saga| format!("{} {}", saga.name, saga.id)));
        for flow in self.flows.values() {
            let overdue = self.overdue_instances(flow, now).await?;
            let unknown = overdue.as_ref().err().map(|cause| format!("the flow `{}`: {cause}", flow.name));
            report.unknown.extend(unknown);
            report.flows.push(FlowReport { name: flow.name.clone(), overdue: overdue.unwrap_or_default() });
        }
        if let Some(capture) = store.capture().filter(|_| !self.basics.capture.sources.is_empty()) {
            let gaps = capture.sources(&self.basics.capture).await?.into_iter();
            let gaps = gaps.filter_map(|source| {
                Some(format!("rows of {} may be missing from the outbox: {}", source.table, source.gap?))
            });
            report.unknown.extend(gaps);
            let is_stopped = (report.nodes == 0).then(|| "no node is running".to_owned());
            let trouble = capture.capture_status().await?.error.or(is_stopped);
            report.unknown.extend(
                trouble.map(|cause| format!("the sources may have rows that the outbox lacks: {cause}")),
            );
        }
        Ok(())
    }

    /// The inner error says why that cannot be told.
    async fn overdue_instances(&self, flow: &Flow, now: Timestamp) -> Result<Result<Ids>> {
        let store = &self.services.store;
        if store.flow_status(&flow.name).await?.is_none() || store.is_flow_neglected(flow).await? {
            return Ok(Err(Kind::Blocked.error("no node is watching it")));
        }
        for service in self.services.with(flow.peers.as_deref()) {
            if let Err(unknown) = service.ask(|store| async move { store.seqs_from(0).await }).await {
                return Ok(Err(Kind::Unavailable.wrap(unknown)));
            }
        }
        let filter =
            FlowFilter { flow: Some(flow.name.clone()), due_before: Some(now), ..FlowFilter::default() };
        let mut instances = store.instances(&filter, limits::OBSERVED_INSTANCES).await?;
        let mut overdue = Ids::default();
        let is_cut = instances.len() == limits::OBSERVED_INSTANCES;
        if let Err(unknown) = self.services.judge(flow, &mut instances, now).await {
            return Ok(Err(Kind::Unavailable.wrap(unknown)));
        }
        instances.retain(|instance| instance.state == FlowState::Overdue);
        overdue.extend(instances.into_iter().map(|instance| instance.correlation_id));
        Ok(if is_cut && overdue.count == 0 {
            Err(Kind::Blocked.error("its watcher is far behind"))
        } else {
            Ok(overdue)
        })
    }
}

impl RouteReport {
    fn count(&mut self, owed: &[OwedEvent], now: Timestamp) {
        self.events += owed.len() as u64;
        for event in owed {
            match event.state {
                DeliveryState::Delivered => self.delivered += 1,
                DeliveryState::Discarded => self.discarded += 1,
                DeliveryState::Parked => self.parked.extend([event.id.clone()]),
                _ if until(now, event.created_at) <= self.budget => self.on_its_way += 1,
                _ => self.late.extend([event.id.clone()]),
            }
        }
    }
}
