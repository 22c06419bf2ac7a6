//! Routes, as they stand and as an operator changes them.

use estorno_core::leases::route_lease;
use estorno_store::RouteStatus;
use serde::Serialize;
use utoipa::ToSchema;

use super::Operator;
use crate::failure::{Failure, Outcome};

#[derive(Serialize, ToSchema)]
#[schema(as = Route)]
pub struct RouteReport {
    #[serde(flatten)]
    pub status: RouteStatus,
    pub configured: bool,
    /// `ok`, `failing`, `down`, `paused` or `orphaned`.
    pub state: &'static str,
}

pub enum RouteChange {
    Pause,
    Resume,
    Rename(String),
    Forget,
}

#[derive(Serialize, ToSchema)]
pub struct RouteChanged {
    pub route: String,
    pub result: &'static str,
}

impl Operator {
    pub async fn routes(&self) -> Outcome<Vec<RouteReport>> {
        let roster = self.store().live_roster().await?;
        let report = |status: RouteStatus| {
            let configured = self.basics.route_names.contains(&status.name)
                || roster.is_offered(&route_lease(&status.name));
            let state = match status {
                _ if !configured => "orphaned",
                RouteStatus { paused: true, .. } => "paused",
                RouteStatus { error: Some(_), .. } => "down",
                _ if status.held + status.parked > 0 => "failing",
                _ => "ok",
            };
            RouteReport { status, configured, state }
        };
        Ok(self.store().routes().await?.into_iter().map(report).collect())
    }

    /// Those in the configuration that have not run yet.
    pub fn new_routes(&self, known: &[RouteReport]) -> Vec<String> {
        let is_new = |name: &&String| known.iter().all(|route| route.status.name != **name);
        self.basics.route_names.iter().filter(is_new).cloned().collect()
    }

    pub async fn change_route(&self, name: String, change: RouteChange) -> Outcome<RouteChanged> {
        let store = self.store();
        let result = match change {
            RouteChange::Pause => store.set_route_paused(&name, true).await.map(|()| "paused")?,
            RouteChange::Resume => store.set_route_paused(&name, false).await.map(|()| "resumed")?,
            RouteChange::Rename(new) => store.rename_route(&name, &new).await.map(|()| "renamed")?,
            RouteChange::Forget if self.basics.route_names.contains(&name) => {
                let why = "remove it first, or the next `estorno run` would send every retained event again";
                return Err(Failure::Failed(format!(
                    "the route `{name}` is still in the configuration: {why}"
                )));
            }
            RouteChange::Forget => store.forget_route(&name).await.map(|()| "forgotten")?,
        };
        Ok(RouteChanged { route: name, result })
    }
}
