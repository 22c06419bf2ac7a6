//! Where everything stands, and what needs attention.

use std::time::Duration;

use estorno_core::{
    leases::{Offer, Roster, is_shard},
    retry::until,
};
use estorno_engine::files;
use estorno_store::{FlowStatus, SagaCounts};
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
    pub nodes: usize,
    pub members: Vec<Member>,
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
    /// Each needs an operator, and says what to do.
    #[schema(value_type = Vec<String>)]
    pub problems: Vec<Concern>,
    pub warnings: Vec<&'static str>,
}

#[derive(Serialize, ToSchema)]
pub struct Member {
    pub name: String,
    pub started_at: Timestamp,
    pub shards: usize,
    /// Its other leases, such as `route:NAME`.
    pub work: Vec<String>,
}

pub fn members(roster: &Roster) -> Vec<Member> {
    let member = |(id, offer): (&String, &Offer)| {
        let (shards, work): (Vec<_>, _) = roster.leases_of(id).cloned().partition(|lease| is_shard(lease));
        Member { name: offer.name.clone(), started_at: offer.started_at, shards: shards.len(), work }
    };
    let mut members: Vec<_> = roster.nodes.iter().map(member).collect();
    members.sort_by_key(|member| member.started_at);
    members
}

impl Operator {
    pub async fn status(&self) -> Outcome<Status> {
        let (store, basics) = (self.store(), &self.basics);
        let counts = async { Ok((store.count_unrouted().await?, store.count_sagas().await?)) };
        let (routes, (unrouted, sagas)) = tokio::try_join!(self.routes(), counts)?;
        let is_new = |name: &&String| routes.iter().all(|route| route.status.name != **name);
        let new_routes: Vec<_> = basics.route_names.iter().filter(is_new).cloned().collect();
        let members = members(&store.live_roster().await?);

        let mut problems: Vec<_> = routes.iter().flat_map(route_problems).collect();
        if members.is_empty() && self.has_waited_long(&routes).await? {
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
        let last_stray = store.strays(None, 1).await?.pop();
        if last_stray.is_some_and(|stray| until(Timestamp::now(), stray.received_at) < RECENT) {
            warnings
                .push("replies that name no saga's call came in the last hour: see `estorno sagas strays`.");
        }

        let names = match files::load_flows(&basics.flows, &basics.others) {
            Ok(declared) => Vec::from_iter(declared.into_keys()),
            // Running nodes still watch their flows, so those must not drop out of the metrics.
            Err(invalid) => {
                problems.extend(
                    invalid
                        .iter()
                        .map(|problem| Subject::Files.concern(format!("No node can start: {problem}"))),
                );
                store.flow_names().await?
            }
        };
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
        let nodes = members.len();
        Ok(Status {
            nodes,
            members,
            routes,
            new_routes,
            capture,
            unrouted,
            sagas,
            flows,
            unknown_keys,
            problems,
            warnings,
        })
    }

    async fn has_waited_long(&self, routes: &[RouteReport]) -> Outcome<bool> {
        let long_ago = Timestamp::now() - LONG_HELD;
        let is_late =
            |route: &RouteReport| route.status.oldest_undelivered.is_some_and(|time| time < long_ago);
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
    let parked = (status.parked > 0)
        .then(|| about(Subject::EventsOf, format!("has {}", count(status.parked, "parked event"))));
    // Such an event may never be parked, as when nothing takes its topic.
    let is_late = status.oldest_undelivered.is_some_and(|time| until(Timestamp::now(), time) > LONG_HELD);
    let held = (status.held > 0 && is_late && status.error.is_none())
        .then(|| about(Subject::EventsOf, format!("is late, with {}", count(status.held, "held event"))));
    let orphaned = (!configured).then(|| {
        about(Subject::Orphan, "has left the configuration, and keeps events from being purged".to_owned())
    });
    [down, parked, held, orphaned].into_iter().flatten()
}
