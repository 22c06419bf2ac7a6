//! Where everything stands, and what needs attention.

use std::time::Duration;

use estorno_core::{
    error::Kind,
    leases::{Offer, Reload, Roster, flow_lease, is_shard, route_lease},
    retry::until,
};
use estorno_engine::files::{self, Flows};
use estorno_store::{FlowStatus, SagaCounts, ScheduledCounts, StrayCounts};
use jiff::Timestamp;
use serde::Serialize;
use utoipa::ToSchema;

use super::{
    Operator,
    capture::CaptureReport,
    concern::{Concern, Subject},
    routes::RouteReport,
    scheduled::refusals,
    stalls::Stall,
};
use crate::{
    failure::{Failure, Outcome},
    output::{age, count},
};

const PATIENCE: Duration = Duration::from_secs(20);
const RECENT: Duration = Duration::from_secs(3600);

#[derive(Serialize, ToSchema)]
pub struct Status {
    /// Those that are running.
    pub nodes: Vec<NodeReport>,
    pub routes: Vec<RouteReport>,
    /// In the configuration, and not run yet.
    pub new_routes: Vec<String>,
    /// On Postgres and MySQL.
    pub capture: Option<CaptureReport>,
    /// Counted up to 100,000.
    pub unrouted: u64,
    /// Delayed events.
    pub scheduled: ScheduledCounts,
    pub sagas: SagaCounts,
    pub flows: Vec<FlowStatus>,
    pub unknown_keys: u64,
    /// Of the last hour.
    pub strays: StrayCounts,
    /// Work that is owed, and has not moved for `stalled_after`.
    pub stalls: Vec<Stall>,
    /// Each needs an operator, and says what to do.
    #[schema(value_type = Vec<String>)]
    pub problems: Vec<Concern>,
    #[schema(value_type = Vec<String>)]
    pub warnings: Vec<Concern>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Node)]
pub struct NodeReport {
    pub name: String,
    pub started_at: Timestamp,
    pub shards: usize,
    /// Its other leases, such as `route:NAME`.
    pub work: Vec<String>,
    pub reload: Reload,
}

pub fn nodes(roster: &Roster) -> Vec<NodeReport> {
    let node = |(id, offer): (&String, &Offer)| {
        let (shards, work): (Vec<_>, _) = roster.leases_of(id).cloned().partition(|lease| is_shard(lease));
        NodeReport {
            name: offer.name.clone(),
            started_at: offer.started_at,
            shards: shards.len(),
            work,
            reload: offer.reload.clone(),
        }
    };
    let mut nodes: Vec<_> = roster.nodes.iter().map(node).collect();
    nodes.sort_by_key(|node| node.started_at);
    nodes
}

impl Operator {
    /// It fails rather than wait long, since a table that is locked stops the nodes too.
    pub async fn status(&self) -> Outcome<Status> {
        let late = || {
            Failure::Unavailable(format!(
                "the status is unknown, since the database did not answer within {PATIENCE:?}: look for a lock on Estorno's tables"
            ))
        };
        tokio::time::timeout(PATIENCE, self.look()).await.map_err(|_| late())?
    }

    async fn look(&self) -> Outcome<Status> {
        let store = self.store();
        let basics = &self.basics;
        let counts = async { Ok((store.count_unrouted().await?, store.count_sagas().await?)) };
        let (routes, (unrouted, sagas)) = tokio::try_join!(self.routes(), counts)?;
        let new_routes = self.new_routes(&routes);
        let roster = store.live_roster().await?;
        let nodes = nodes(&roster);

        let mut problems =
            Vec::from_iter(routes.iter().flat_map(|route| route_problems(route, basics.stalled_after)));
        let stalls = self.stalls(&routes, &roster).await?;
        let scheduled = store.count_scheduled().await?;
        let overdue = self.overdue(&scheduled);
        if nodes.is_empty()
            && (!stalls.is_empty() || overdue.is_some() || self.has_waited_long(&routes).await?)
        {
            let patience = age(Some(Timestamp::now() - basics.stalled_after));
            problems.push(
                Subject::Nodes
                    .concern(format!("Work has waited for over {patience}, and no node is running.")),
            );
        }
        let is_news = |stall: &Concern| {
            !problems.iter().any(|known| known.subject == stall.subject && known.subject != Subject::Nodes)
        };
        problems.extend(Vec::from_iter(stalls.iter().map(Stall::concern).filter(is_news)));
        problems.extend(refusals(&scheduled).into_iter().chain(nodes.iter().flat_map(reload_problems)));
        problems.extend(store.missing_objects().await?.iter().map(|missing| Concern::of_lost(missing)));
        let capture = self.capture().await?;
        problems.extend(
            capture.iter().flat_map(CaptureReport::problems).map(|what| Subject::Capture.concern(what)),
        );
        let mut warnings: Vec<_> = capture
            .iter()
            .filter_map(|capture| capture.status.warning())
            .map(|warning| Subject::Capture.concern(warning.to_string()))
            .collect();
        warnings.extend(overdue.filter(|_| !nodes.is_empty()).map(|age| {
            Subject::Scheduled.concern(format!(
                "a delayed event has been due for {age}: it waits for a busy route, or for a transaction that has locked its row"
            ))
        }));
        warnings.extend(routes.iter().filter_map(pause_warning));
        match files::check_config(&self.config_path, &files::environment()) {
            Ok(()) => {}
            Err(problem) if problem.kind == Kind::UnsetVariable => {
                let what = format!("the configuration was not checked in full, since {}.", problem.message);
                warnings.push(Subject::Files.concern(what));
            }
            Err(problem) => problems.push(Subject::Files.concern(format!("No node can start: {problem}"))),
        }
        let is_unread = |route: &&RouteReport| {
            route.status.reads_a_broker
                && !route.status.paused
                && !roster.holders.contains_key(&route_lease(&route.status.name))
        };
        warnings.extend(routes.iter().filter(is_unread).map(|route| {
            let name = &route.status.name;
            Subject::Route(name.clone())
                .concern(format!("no node runs the route `{name}`, so what waits in its broker is unknown."))
        }));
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
            warnings.push(Subject::Strays.concern("replies that name no saga's call came in the last hour"));
        }
        if strays.signals > 0 {
            warnings.push(Subject::Strays.concern(
                "signals came too late, or fitted no step, in the last hour, and any of them may be a payment",
            ));
        }

        let names = store.flow_names().await?;
        match files::load_flows(&basics.flows, &basics.peers) {
            Ok(declared) => problems.extend(unwatched_flows(&names, &declared, &roster)),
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
            scheduled,
            sagas,
            flows,
            unknown_keys,
            strays,
            stalls,
            problems,
            warnings,
        })
    }

    async fn has_waited_long(&self, routes: &[RouteReport]) -> Outcome<bool> {
        let long_ago = Timestamp::now() - self.basics.stalled_after;
        let is_late = |route: &RouteReport| route.status.lag() > self.basics.stalled_after;
        Ok(routes.iter().any(is_late) || self.store().count_backlog(long_ago, 1).await? > 0)
    }
}

fn reload_problems(NodeReport { name, reload, .. }: &NodeReport) -> impl Iterator<Item = Concern> {
    let refused = reload
        .error
        .as_ref()
        .map(|error| format!("The node {name} keeps its last valid configuration: {error}"));
    let keys = reload.needs_restart.join("`, `");
    let behind = (!keys.is_empty())
        .then(|| format!("The node {name} needs a restart, to take the change of `{keys}`."));
    refused.into_iter().chain(behind).map(|what| Subject::Nodes.concern(what))
}

fn unwatched_flows(stored: &[String], declared: &Flows, roster: &Roster) -> Vec<Concern> {
    let is_unwatched = |name: &&String| !roster.is_offered(&flow_lease(name));
    let orphans =
        stored.iter().filter(|name| !declared.contains_key(*name)).filter(is_unwatched).map(|name| {
            Subject::OrphanFlow(name.clone())
                .concern(format!("The flow `{name}` has no file, so nothing watches its instances"))
        });
    let new = declared.keys().filter(|_| !roster.nodes.is_empty()).filter(is_unwatched).map(|name| {
        Subject::Nodes.concern(format!(
            "No node watches the flow `{name}`: restart one, since a node reads flows when it starts."
        ))
    });
    orphans.chain(new).collect()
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

/// A pause is deliberate, so it is no problem. But it is easily forgotten.
fn pause_warning(RouteReport { status, configured, .. }: &RouteReport) -> Option<Concern> {
    (status.paused && *configured).then(|| {
        let name = &status.name;
        let at_least = if status.is_capped() || status.reads_a_broker { "at least " } else { "" };
        let owed = count(status.owed(), "event");
        Subject::PausedRoute(name.clone())
            .concern(format!("the route `{name}` is paused, and owes {at_least}{owed}"))
    })
}

fn route_problems(
    RouteReport { status, configured, .. }: &RouteReport,
    stalled_after: Duration,
) -> impl Iterator<Item = Concern> {
    let name = &status.name;
    let about = |subject: fn(String) -> Subject, what: String| {
        subject(name.clone()).concern(format!("The route `{name}` {what}"))
    };
    let down = status.error.as_ref().map(|error| about(Subject::Route, format!("is down: {error}")));
    let gap = status.gap.as_ref().map(|cause| {
        about(Subject::GapOf, format!("has a gap, and may have missed messages, because {cause}"))
    });
    let parked = (status.parked > 0)
        .then(|| about(Subject::ParkedOf, format!("has {}", count(status.parked, "parked event"))));
    // Such an event may never be parked, as when nothing takes its topic.
    let is_late = status.oldest_held.is_some_and(|written| until(Timestamp::now(), written) > stalled_after);
    let held = (is_late && status.error.is_none())
        .then(|| about(Subject::HeldOf, format!("is late, with {}", count(status.held, "held event"))));
    let orphaned = (!configured).then(|| {
        about(
            Subject::OrphanRoute,
            "has left the configuration, and keeps events from being purged".to_owned(),
        )
    });
    [down, gap, parked, held, orphaned].into_iter().flatten()
}
