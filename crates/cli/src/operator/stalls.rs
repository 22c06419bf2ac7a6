//! Work that is owed and has not moved, whatever the cause.

use std::collections::BTreeMap;

use estorno_core::{
    leases::{Roster, route_lease, saga_work},
    retry::until,
};
use jiff::Timestamp;
use serde::Serialize;
use utoipa::ToSchema;

use super::{
    Operator,
    concern::{Concern, Subject},
    routes::RouteReport,
};
use crate::{failure::Outcome, output::age};

#[derive(Serialize, ToSchema)]
pub struct Stall {
    /// `route:NAME`, `saga:NAME`, `flow:NAME`, `sagas`, `sources`, `scheduled`, `rates`, `definitions`, `retention` or `survey`.
    pub work: String,
    pub since: Timestamp,
    /// The last one, or else all that is known.
    pub error: String,
}

impl Stall {
    pub fn concern(&self) -> Concern {
        let (what, subject) = match self.work.split_once(':') {
            Some(("route", name)) => (format!("The route `{name}`"), Subject::Route(name.to_owned())),
            Some(("saga", name)) => (format!("A saga `{name}`"), Subject::Nodes),
            Some((kind, name)) => (format!("The {kind} `{name}`"), Subject::Nodes),
            None => (format!("The work on `{}`", self.work), Subject::Nodes),
        };
        subject.concern(format!("{what} has been stalled for {}: {}", age(Some(self.since)), self.error))
    }
}

impl Operator {
    /// The tables show what has not moved, even where no node knows it. The nodes know the errors.
    pub async fn stalls(&self, routes: &[RouteReport], roster: &Roster) -> Outcome<Vec<Stall>> {
        let patience = self.basics.stalled_after;
        let now = Timestamp::now();
        let troubles = || roster.nodes.values().flat_map(|offer| &offer.troubles);
        let error_of = |work: &str| Some(troubles().find(|trouble| trouble.work == work)?.error.clone());
        let unexplained = |is_run: bool| match is_run {
            true => "its node reports no error, so see that node's log".to_owned(),
            false => "no node is running it".to_owned(),
        };
        let mut stalls = BTreeMap::new();
        for trouble in troubles() {
            stalls.insert(trouble.work.clone(), (trouble.since, trouble.error.clone()));
        }
        stalls.retain(|_, (since, _)| until(now, *since) > patience);
        for RouteReport { status, .. } in routes.iter().filter(|route| route.configured) {
            if let Some(since) = status.still_since.filter(|since| until(now, *since) > patience) {
                let work = route_lease(&status.name);
                let error = error_of(&work).or_else(|| status.error.clone());
                let error = error.unwrap_or_else(|| unexplained(roster.holders.contains_key(&work)));
                stalls.insert(work, (since, error));
            }
        }
        if let Some((saga, since)) = self.store().longest_due(now - patience).await? {
            let work = saga_work(&saga.name);
            let error =
                error_of(&work).or_else(|| error_of("sagas")).unwrap_or_else(|| match roster.nodes.len() {
                    0 => unexplained(false),
                    _ => format!("the id {} has yet to get its turn, or the answer to a call", saga.id),
                });
            stalls.entry(work).or_insert((since, error));
        }
        Ok(stalls.into_iter().map(|(work, (since, error))| Stall { work, since, error }).collect())
    }
}
