//! What an audit found. These field names are part of `--json`.

use std::time::Duration;

use estorno_core::limits;
use estorno_store::RouteStatus;
use jiff::Timestamp;
use serde::Serialize;

/// All are counted, and the first are kept.
#[derive(Debug, Default, Serialize)]
pub struct Ids {
    pub count: u64,
    pub ids: Vec<String>,
}

impl Ids {
    pub(super) fn extend(&mut self, ids: impl IntoIterator<Item = String>) {
        self.extend_up_to(limits::AUDIT_EXAMPLES, ids);
    }

    pub(super) fn extend_up_to(&mut self, most: usize, ids: impl IntoIterator<Item = String>) {
        for id in ids {
            self.count += 1;
            self.ids.extend((self.ids.len() < most).then_some(id));
        }
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub since: Option<Timestamp>,
    pub until: Timestamp,
    pub nodes: u64,
    pub events: u64,
    pub unrouted: Ids,
    pub routes: Vec<RouteReport>,
    pub consumers: Vec<ConsumerReport>,
    /// Each is a name, a space and an id.
    pub overdue_sagas: Ids,
    pub flows: Vec<FlowReport>,
    /// What could not be checked, and why.
    pub unknown: Vec<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct RouteReport {
    pub name: String,
    pub events: u64,
    pub delivered: u64,
    pub on_its_way: u64,
    pub discarded: u64,
    /// Still owed, and past the budget.
    pub late: Ids,
    pub parked: Ids,
    pub paused: bool,
    /// Why the whole route is not moving.
    pub error: Option<String>,
    #[serde(skip)]
    pub budget: Duration,
}

impl RouteReport {
    pub(super) fn new(budget: Duration, status: RouteStatus) -> Self {
        Self { name: status.name, paused: status.paused, error: status.error, budget, ..Self::default() }
    }
}

#[derive(Debug, Default, Serialize)]
pub struct ConsumerReport {
    pub name: String,
    pub service: String,
    pub route: String,
    pub expected: u64,
    pub handled: u64,
    pub on_its_way: u64,
    /// By an operator, here or at the consumer.
    pub discarded: u64,
    /// Past the budget, and still on the route.
    pub undelivered: u64,
    /// Past the budget, and waiting in a broker or set aside at the consumer's service.
    pub late: Ids,
    /// Delivered, and nowhere to be found.
    pub missing: Ids,
    /// Its inbox could not be read, or may have forgotten them.
    pub unknown: u64,
    pub budget_ms: u64,
    pub p50_ms: Option<u64>,
    pub p99_ms: Option<u64>,
    pub max_ms: Option<u64>,
    /// Handled, but later than the budget.
    pub over_budget: u64,
}

#[derive(Debug, Serialize)]
pub struct FlowReport {
    pub name: String,
    pub overdue: Ids,
}
