//! `estorno status`.

use std::time::Duration;

use estorno_core::{
    leases::{Offer, Roster, is_shard},
    retry::until,
};
use estorno_engine::files;
use estorno_store::{FlowStatus, SagaCounts, Store};
use jiff::Timestamp;
use serde::Serialize;

use super::{
    routes::{self, RouteReport},
    sources::CaptureReport,
};
use crate::{
    Options,
    failure::{Failure, Outcome},
    output::{age, count, table},
};

const LONG_HELD: Duration = Duration::from_secs(60);
const RECENT: Duration = Duration::from_secs(3600);

#[derive(Serialize)]
struct Status {
    nodes: usize,
    members: Vec<Member>,
    routes: Vec<RouteReport>,
    /// On Postgres.
    capture: Option<CaptureReport>,
    unrouted: u64,
    sagas: SagaCounts,
    flows: Vec<FlowStatus>,
    unknown_keys: u64,
    /// Each needs an operator, and says what to do.
    problems: Vec<String>,
    warnings: Vec<&'static str>,
}

#[derive(Serialize)]
struct Member {
    name: String,
    started_at: Timestamp,
    shards: usize,
    /// Its other leases, such as `route:NAME`.
    work: Vec<String>,
}

fn members(roster: &Roster) -> Vec<Member> {
    let member = |(id, offer): (&String, &Offer)| {
        let (shards, work): (Vec<_>, _) = roster.leases_of(id).cloned().partition(|lease| is_shard(lease));
        Member { name: offer.name.clone(), started_at: offer.started_at, shards: shards.len(), work }
    };
    let mut members: Vec<_> = roster.nodes.iter().map(member).collect();
    members.sort_by_key(|member| member.started_at);
    members
}

pub async fn run(options: &Options) -> Outcome {
    let (store, basics) = super::connect(options).await?;
    let routes = routes::list(&store, &basics).await?;
    let is_new = |name: &&String| routes.iter().all(|route| route.status.name != **name);
    let new_routes: Vec<_> = basics.route_names.iter().filter(is_new).collect();
    let members = members(&store.live_roster().await?);
    let (nodes, unrouted, sagas) = (members.len(), store.count_unrouted().await?, store.count_sagas().await?);

    let mut problems: Vec<_> = routes.iter().flat_map(route_problems).collect();
    if nodes == 0 && has_waited_long(&store, &routes).await? {
        problems.push("Work has waited for over a minute, and no node is running.".to_owned());
    }
    let capture = CaptureReport::read(&store, &basics).await?;
    problems.extend(capture.iter().flat_map(CaptureReport::problems));
    let mut warnings: Vec<_> = capture.iter().filter_map(|capture| capture.status.warning()).collect();
    // A route that has yet to start may match them.
    if unrouted > 0 && new_routes.is_empty() {
        problems.push(format!(
            "No route matches {}: see `estorno events list --state unrouted`.",
            count(unrouted, "event")
        ));
    }
    if sagas.stuck > 0 {
        problems.push(format!("{} stuck: see `estorno sagas list --stuck`.", count(sagas.stuck, "saga")));
    }
    if sagas.unowned > 0 {
        problems.push(format!("No running process has the Rust code of {}.", count(sagas.unowned, "saga")));
    }
    problems.extend(files::load_sagas(&basics.sagas, None).err().into_iter().flatten().map(|problem| {
        format!("A running node keeps its last valid version of this saga, and no node can start: {problem}")
    }));
    if store.strays(1).await?.pop().is_some_and(|stray| until(Timestamp::now(), stray.received_at) < RECENT) {
        warnings.push("replies that name no saga's call came in the last hour: see `estorno sagas strays`.");
    }

    let mut flows = Vec::new();
    match files::load_flows(&basics.flows, &basics.others) {
        Ok(declared) => {
            for name in declared.keys() {
                flows.extend(store.flow_status(name).await?);
            }
        }
        Err(invalid) => {
            problems.extend(invalid.iter().map(|problem| format!("No node can start: {problem}")))
        }
    }
    problems.extend(flows.iter().flat_map(flow_problems));

    let unknown_keys = store.count_unknown_keys().await?;
    if unknown_keys > 0 {
        problems.push(format!(
            "The outcome of {} is unknown: see `estorno idempotency show`.",
            count(unknown_keys, "idempotency key")
        ));
    }

    let status =
        Status { nodes, members, routes, capture, unrouted, sagas, flows, unknown_keys, problems, warnings };
    options.report(&status, || describe(&status, &new_routes))?;
    if status.problems.is_empty() { Ok(()) } else { Err(Failure::Found) }
}

async fn has_waited_long(store: &Store, routes: &[RouteReport]) -> Outcome<bool> {
    let long_ago = Timestamp::now() - LONG_HELD;
    let is_late = |route: &RouteReport| route.status.oldest_undelivered.is_some_and(|time| time < long_ago);
    Ok(routes.iter().any(is_late) || store.count_backlog(long_ago, 1).await? > 0)
}

fn flow_problems(FlowStatus { name, overdue, error, .. }: &FlowStatus) -> impl Iterator<Item = String> {
    let blind = error.as_ref().map(|error| format!("The flow `{name}` judges no instance, since it {error}"));
    let list = format!("estorno flows list --name {name} --state overdue");
    blind.into_iter().chain(
        (*overdue > 0)
            .then(|| format!("The flow `{name}` has {}: see `{list}`.", count(*overdue, "overdue instance"))),
    )
}

fn route_problems(RouteReport { status, configured, .. }: &RouteReport) -> impl Iterator<Item = String> {
    let name = &status.name;
    let waiting = status.error.as_ref().map(|error| format!("The route `{name}` is down: {error}"));
    let parked = (status.parked > 0).then(|| {
        format!(
            "The route `{name}` has {}: see `estorno events list --route {name}`.",
            count(status.parked, "parked event")
        )
    });
    // Such an event may never be parked, as when nothing takes its topic.
    let is_late = status.oldest_undelivered.is_some_and(|time| until(Timestamp::now(), time) > LONG_HELD);
    let held = (status.held > 0 && is_late && status.error.is_none()).then(|| {
        format!(
            "The route `{name}` is late, with {}: see `estorno events list --route {name}`.",
            count(status.held, "held event")
        )
    });
    let orphaned = (!configured).then(|| {
        format!("The route `{name}` has left the configuration, and keeps events from being purged: put it back, or run `estorno routes rename {name} NEW` or `estorno routes forget {name}`.")
    });
    [waiting, parked, held, orphaned].into_iter().flatten()
}

fn describe(status: &Status, new_routes: &[&String]) -> String {
    let mut parts = vec![match status.nodes {
        0 => "No node is running: nothing moves until `estorno run` starts.".to_owned(),
        nodes => format!("{} running.", count(nodes, "node")),
    }];
    let row = |node: &Member| {
        [node.name.clone(), age(Some(node.started_at)), node.shards.to_string(), node.work.join(" ")]
    };
    parts.extend(
        (status.nodes > 1)
            .then(|| table(["NODE", "UP", "SAGA SHARDS", "OTHER WORK"], status.members.iter().map(row))),
    );
    parts.extend((!status.routes.is_empty()).then(|| routes::describe(&status.routes)));
    parts.extend(
        new_routes
            .iter()
            .map(|name| format!("The route `{name}` is in the configuration, and has not run yet.")),
    );
    parts.extend(status.capture.iter().flat_map(CaptureReport::describe));
    let SagaCounts { running, compensating, stuck, queued, .. } = status.sagas;
    let queued =
        if queued > 0 { format!(" Waiting for room at a participant: {queued}.") } else { String::new() };
    parts.push(format!("Sagas: {running} running, {compensating} compensating, {stuck} stuck.{queued}"));
    parts.extend(
        status
            .flows
            .iter()
            .map(|flow| format!("Flow `{}`: {} open, {} overdue.", flow.name, flow.open, flow.overdue)),
    );
    parts.extend(status.warnings.iter().map(|warning| format!("Warning: {warning}")));
    parts.push(if status.problems.is_empty() {
        "Nothing needs attention.".to_owned()
    } else {
        status.problems.join("\n")
    });
    parts.join("\n\n")
}
