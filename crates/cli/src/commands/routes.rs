//! `estorno routes`.

use estorno_core::{config::Basics, leases::route_lease};
use estorno_store::{RouteStatus, Store};
use serde::Serialize;
use serde_json::json;

use crate::{
    Options,
    failure::{Failure, Outcome},
    output::{age, table},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show every route that the database knows, and how far behind it is
    List,
    /// Stop delivering on a route, and keep its events
    Pause { name: String },
    /// Deliver on a paused route again
    Resume { name: String },
    /// Keep a route's progress under a new name
    Rename { old: String, new: String },
    /// Drop the progress of a route that has left the configuration, and give up what it still owes
    Forget { name: String },
}

#[derive(Serialize)]
pub(super) struct RouteReport {
    #[serde(flatten)]
    pub status: RouteStatus,
    pub configured: bool,
    state: &'static str,
}

pub async fn run(options: &Options, command: Command) -> Outcome {
    let (store, basics) = super::connect(options).await?;
    let (name, done) = match &command {
        Command::List => {
            let routes = list(&store, &basics).await?;
            let none = || "This database has no routes yet: `estorno run` registers them.".to_owned();
            return options.report(&routes, || if routes.is_empty() { none() } else { describe(&routes) });
        }
        Command::Pause { name } => (name, store.set_route_paused(name, true).await.map(|()| "paused")?),
        Command::Resume { name } => (name, store.set_route_paused(name, false).await.map(|()| "resumed")?),
        Command::Rename { old, new } => (old, store.rename_route(old, new).await.map(|()| "renamed")?),
        Command::Forget { name } if basics.route_names.contains(name) => {
            let why = "remove it first, or the next `estorno run` would send every retained event again";
            return Err(Failure::Failed(format!("the route `{name}` is still in the configuration: {why}")));
        }
        Command::Forget { name } => (name, store.forget_route(name).await.map(|()| "forgotten")?),
    };
    options.report(&json!({"route": name, "result": done}), || format!("The route `{name}` is {done}."))
}

pub(super) async fn list(store: &Store, basics: &Basics) -> Outcome<Vec<RouteReport>> {
    let roster = store.live_roster().await?;
    let report = |status: RouteStatus| {
        let configured =
            basics.route_names.contains(&status.name) || roster.is_offered(&route_lease(&status.name));
        let state = match status {
            _ if !configured => "unconfigured",
            RouteStatus { paused: true, .. } => "paused",
            RouteStatus { error: Some(_), .. } => "down",
            _ if status.held + status.parked > 0 => "failing",
            _ => "ok",
        };
        RouteReport { status, configured, state }
    };
    Ok(store.routes().await?.into_iter().map(report).collect())
}

pub(super) fn describe(routes: &[RouteReport]) -> String {
    let rows = routes.iter().map(|RouteReport { status, state, .. }| {
        let more = if status.pending == RouteStatus::PENDING_CAP { "+" } else { "" };
        let [held, parked, waiting] =
            [status.held, status.parked, status.waiting].map(|count| count.to_string());
        [
            status.name.clone(),
            state.to_string(),
            format!("{}{more}", status.pending),
            held,
            parked,
            waiting,
            age(status.oldest_undelivered),
        ]
    });
    table(["ROUTE", "STATE", "PENDING", "HELD", "PARKED", "WAITING", "OLDEST"], rows)
}
