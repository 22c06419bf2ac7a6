//! Where everything stands, and what needs attention.

use std::time::Duration;

use estorno_core::leases::{Offer, Roster, flow_lease, is_shard};
use estorno_engine::files;
use estorno_store::{FlowStatus, SagaCounts, StrayCounts};
use jiff::Timestamp;
use serde::Serialize;
use utoipa::ToSchema;

use super::{
    Operator,
    capture::CaptureReport,
    concern::{Concern, Subject},
    routes::RouteReport,
};
use crate::{failure::Outcome, output::count};

const LONG_HELD: Duration = Duration::from_secs(60);
const RECENT: Duration = Duration::from_secs(3600);

#[derive(Serialize, ToSchema)]
pub struct Status {
    /// Those that are running.
    pub nodes: Vec<NodeReport>,
    pub routes: Vec<RouteReport>,
    /// In the configuration, and not run yet.
    pub new_routes: Vec<String>,
    /// On Postgres.
    pub capture: Option<CaptureReport>,
    /// Counted up to 100,000.
    pub unrouted: u64,
    pub sagas: SagaCounts,
    pub flows: Vec<FlowStatus>,
    pub unknown_keys: u64,
    /// Of the last hour.
    pub strays: StrayCounts,
    /// Each needs an operator, and says what to do.
    #[schema(value_type = Vec<String>)]
    pub problems: Vec<Concern>,
    pub warnings: Vec<&'static str>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Node)]
pub struct NodeReport {
    pub name: String,
    pub started_at: Timestamp,
    pub shards: usize,
    /// Its other leases, such as `route:NAME`.
    pub work: Vec<String>,
}

pub fn nodes(roster: &Roster) -> Vec<NodeReport> {
    let node = |(id, offer): (&String, &Offer)| {
        let (shards, work): (Vec<_>, _) = roster.leases_of(id).cloned().partition(|lease| is_shard(lease));
        NodeReport { name: offer.name.clone(), started_at: offer.started_at, shards: shards.len(), work }
    };
    let mut nodes: Vec<_> = roster.nodes.iter().map(node).collect();
    nodes.sort_by_key(|node| node.started_at);
    nodes
}

impl Operator {
    pub async fn status(&self) -> Outcome<Status> {
        let (store, basics) = (self.store(), &self.basics);
        let counts = async { Ok((store.count_unrouted().await?, store.count_sagas().await?)) };
        let (routes, (unrouted, sagas)) = tokio::try_join!(self.routes(), counts)?;
        let new_routes = self.new_routes(&routes);
        let roster = store.live_roster().await?;
        let nodes = nodes(&roster);

        let mut problems: Vec<_> = routes.iter().flat_map(route_problems).collect();
        if nodes.is_empty() && self.has_waited_long(&routes).await? {
            problems
                .push(Subject::Nodes.concern("Work has waited for over a minute, and no node is running."));
        }
        let capture = self.capture().await?;
        problems.extend(
            capture.iter().flat_map(CaptureReport::problems).map(|what| Subject::Capture.concern(what)),
        );
        let mut warnings: Vec<_> = capture.iter().filter_map(|capture| capture.status.warning()).collect();
        // A route that has yet to start may match them.
        if unrouted > 0 && new_routes.is_empty() {
            problems
                .push(Subject::Unrouted.concern(format!("No route matches {}", count(unrouted, "event"))));
        }
        if sagas.stuck > 0 {
            problems.push(Subject::StuckSagas.concern(format!("{} stuck", count(sagas.stuck, "saga"))));
        }
        if sagas.unowned > 0 {
            let what = format!("No running process has the Rust code of {}.", count(sagas.unowned, "saga"));
            problems.push(Subject::Nodes.concern(what));
        }
        problems.extend(files::load_sagas(&basics.sagas, None).err().into_iter().flatten().map(|problem| {
            Subject::Files.concern(format!(
                "A running node keeps its last valid version of this saga, and no node can start: {problem}"
            ))
        }));
        let strays = store.count_strays(RECENT).await?;
        if strays.replies > 0 {
            warnings
                .push("replies that name no saga's call came in the last hour: see `estorno sagas strays`.");
        }
        if strays.signals > 0 {
            warnings.push(
                "signals came too late, or fitted no step, in the last hour, and any of them may be a payment: see \
                 `estorno sagas strays`.",
            );
        }

        let names = store.flow_names().await?;
        match files::load_flows(&basics.flows, &basics.others) {
            Ok(declared) => problems.extend(
                names
                    .iter()
                    .filter(|name| !declared.contains_key(*name) && !roster.is_offered(&flow_lease(name)))
                    .map(|name| {
                        Subject::OrphanFlow(name.clone()).concern(format!(
                            "The flow `{name}` has no file, so nothing watches its instances"
                        ))
                    }),
            ),
            Err(invalid) => problems.extend(
                invalid.iter().map(|problem| Subject::Files.concern(format!("No node can start: {problem}"))),
            ),
        }
        let mut flows = Vec::new();
        for name in &names {
            flows.extend(store.flow_status(name).await?);
        }
        problems.extend(flows.iter().flat_map(flow_problems));

        let unknown_keys = store.count_unknown_keys().await?;
        if unknown_keys > 0 {
            let what = format!("The outcome of {} is unknown", count(unknown_keys, "idempotency key"));
            problems.push(Subject::Keys.concern(what));
        }
        Ok(Status {
            nodes,
            routes,
            new_routes,
            capture,
            unrouted,
            sagas,
            flows,
            unknown_keys,
            strays,
            problems,
            warnings,
        })
    }

    async fn has_waited_long(&self, routes: &[RouteReport]) -> Outcome<bool> {
        let long_ago = Timestamp::now() - LONG_HELD;
        let is_late = |route: &RouteReport| route.status.lag() > LONG_HELD;
        Ok(routes.iter().any(is_late) || self.store().count_backlog(long_ago, 1).await? > 0)
    }
}

fn flow_problems(FlowStatus { name, overdue, error, .. }: &FlowStatus) -> impl Iterator<Item = Concern> {
    let blind = error.as_ref().map(|error| {
        Subject::BlindFlow.concern(format!("The flow `{name}` judges no instance, since it {error}"))
    });
    let overdue = (*overdue > 0).then(|| {
        Subject::Overdue(name.clone())
            .concern(format!("The flow `{name}` has {}", count(*overdue, "overdue instance")))
    });
    blind.into_iter().chain(overdue)
}

fn route_problems(RouteReport { status, configured, .. }: &RouteReport) -> impl Iterator<Item = Concern> {
    let name = &status.name;
    let about = |subject: fn(String) -> Subject, what: String| {
        subject(name.clone()).concern(format!("The route `{name}` {what}"))
    };
    let down = status.error.as_ref().map(|error| about(Subject::Route, format!("is down: {error}")));
    let gap = status.gap.as_ref().map(|cause| {
        about(Subject::GapOf, format!("has a gap, and may have missed messages, because {cause}"))
    });
    let parked = (status.parked > 0)
        .then(|| about(Subject::EventsOf, format!("has {}", count(status.parked, "parked event"))));
    // Such an event may never be parked, as when nothing takes its topic.
    let held = (status.held > 0 && status.lag() > LONG_HELD && status.error.is_none())
        .then(|| about(Subject::EventsOf, format!("is late, with {}", count(status.held, "held event"))));
    let orphaned = (!configured).then(|| {
        about(
            Subject::OrphanRoute,
            "has left the configuration, and keeps events from being purged".to_owned(),
        )
    });
    [down, gap, parked, held, orphaned].into_iter().flatten()
}
