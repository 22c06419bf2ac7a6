//! Routes, as they stand and as an operator changes them.

use estorno_core::leases::route_lease;
use estorno_store::RouteStatus;
use serde::Serialize;
use utoipa::ToSchema;

use super::Operator;
use crate::{
    failure::{Failure, Outcome},
    output::count,
};

#[derive(Serialize, ToSchema)]
#[schema(as = Route)]
pub struct RouteReport {
    #[serde(flatten)]
    pub status: RouteStatus,
    pub configured: bool,
    /// `ok`, `failing`, `gap`, `down`, `paused` or `orphaned`.
    pub state: &'static str,
}

pub enum RouteChange {
    Pause,
    Resume,
    Rename(String),
    AcceptGap,
    Forget {
        /// Messages whose only copy the route has may be deleted.
        is_confirmed: bool,
    },
}

#[derive(Serialize, ToSchema)]
pub struct RouteChanged {
    pub route: String,
    pub result: &'static str,
    /// Undelivered messages of which it had the only copy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deleted: Option<u64>,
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
                RouteStatus { gap: Some(_), .. } => "gap",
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
        let mut deleted = 0;
        let result = match change {
            RouteChange::Pause => store.set_route_paused(&name, true).await.map(|()| "paused")?,
            RouteChange::Resume => store.set_route_paused(&name, false).await.map(|()| "resumed")?,
            RouteChange::Rename(new) => store.rename_route(&name, &new).await.map(|()| "renamed")?,
            RouteChange::AcceptGap => store.accept_route_gap(&name).await.map(|()| "cleared")?,
            RouteChange::Forget { .. } if self.basics.route_names.contains(&name) => {
                let why = "remove it first, or the next `estorno run` would send every retained event again";
                return Err(Failure::Failed(format!(
                    "the route `{name}` is still in the configuration: {why}"
                )));
            }
            RouteChange::Forget { is_confirmed } => {
                deleted = store.count_only_copies(&name).await?;
                if deleted > 0 && !is_confirmed {
                    return Err(Failure::Failed(format!(
                        "the route `{name}` has the only copy of {}: see `estorno events list --route {name}`. Put the route \
                         back to deliver them, or add `--yes` (over HTTP, `?yes=true`) to delete them",
                        count(deleted, "undelivered message")
                    )));
                }
                store.forget_route(&name).await.map(|()| "forgotten")?
            }
        };
        Ok(RouteChanged { route: name, result, deleted: (deleted > 0).then_some(deleted) })
    }
}
