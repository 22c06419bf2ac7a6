//! The text of `/metrics`: this node's counters, and gauges that are read from the database at each scrape.

use std::time::Duration;

use estorno_core::retry::until;
use jiff::Timestamp;
use metrics::{describe_gauge, gauge};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

use crate::operator::{Operator, concern::Subject, status::Status};

/// In seconds.
const BUCKETS: [f64; 16] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 10., 60., 300., 3600., 86400.];
/// Samples pile up in memory between these.
const UPKEEP_GAP: Duration = Duration::from_millis(250);
/// Below Prometheus's own default, so that a silent database shows as down.
const PATIENCE: Duration = Duration::from_secs(8);

#[derive(Clone)]
pub struct Meters(PrometheusHandle);

impl Meters {
    pub fn install() -> Self {
        let recorder =
            PrometheusBuilder::new().set_buckets(&BUCKETS).and_then(PrometheusBuilder::install_recorder);
        let handle = recorder.expect("there are buckets, and no other recorder");
        estorno_engine::telemetry::describe_metrics();
        let kept = handle.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(UPKEEP_GAP).await;
                kept.run_upkeep();
            }
        });
        Self(handle)
    }

    pub async fn render(&self, operator: &Operator) -> String {
        let status = tokio::time::timeout(PATIENCE, operator.status()).await.ok().and_then(Result::ok);
        // A recorder of their own, so that a route which is forgotten leaves no gauge behind.
        let gauges = PrometheusBuilder::new().build_recorder();
        metrics::with_local_recorder(&gauges, || {
            set("build_info", "The version of this node.", &[("version", env!("CARGO_PKG_VERSION"))], 1.);
            set("database_up", "Whether this node could read its database.", &[], status.is_some().into());
            status.iter().for_each(set_all);
        });
        gauges.handle().render() + &self.0.render()
    }
}

fn set(name: &str, help: &'static str, labels: &[(&'static str, &str)], value: f64) {
    let (name, labels) = (
        format!("estorno_{name}"),
        Vec::from_iter(labels.iter().map(|&(name, value)| (name, value.to_owned()))),
    );
    describe_gauge!(name.clone(), help);
    gauge!(name, &labels).set(value);
}

fn set_all(status: &Status) {
    set("nodes", "Nodes that are running.", &[], status.nodes.len() as f64);
    set("problems", "What `estorno status` says needs an operator.", &[], status.problems.len() as f64);
    for stall in &status.stalls {
        let work = ("work", &*stall.work);
        let age = until(Timestamp::now(), stall.since).as_secs_f64();
        set(
            "stalled_seconds",
            "How long work that is owed has not moved. It is absent otherwise.",
            &[work],
            age,
        );
        set("stall_info", "The last error of such work.", &[work, ("error", &stall.error)], 1.);
    }
    for report in &status.routes {
        let (route, label) = (&report.status, ("route", report.status.name.as_str()));
        let age = route.lag().as_secs_f64();
        set(
            "route_oldest_undelivered_age_seconds",
            "The age of the oldest event that a route owes.",
            &[label],
            age,
        );
        for (state, events) in [
            ("pending", route.pending),
            ("waiting", route.waiting),
            ("held", route.held),
            ("parked", route.parked),
        ] {
            set("route_events", "Events that a route owes.", &[label, ("state", state)], events as f64);
        }
        set(
            "route_down",
            "Whether a route's whole destination is failing.",
            &[label],
            route.error.is_some().into(),
        );
        set(
            "route_gap",
            "Whether a route may have missed messages of its broker.",
            &[label],
            route.gap.is_some().into(),
        );
        set("route_paused", "Whether an operator has paused a route.", &[label], route.paused.into());
        set(
            "route_orphaned",
            "Whether a route has left the configuration.",
            &[label],
            (!report.configured).into(),
        );
    }
    set("unrouted_events", "Events that no route matches.", &[], status.unrouted as f64);
    let sagas = &status.sagas;
    for (state, open) in [("running", sagas.running), ("compensating", sagas.compensating)] {
        set("sagas", "Sagas that have not ended.", &[("state", state)], open as f64);
    }
    set("sagas_stuck", "Sagas that need an operator.", &[], sagas.stuck as f64);
    set("sagas_queued", "Sagas that wait for room at a participant.", &[], sagas.queued as f64);
    set(
        "sagas_unowned",
        "Sagas defined in Rust that no process has the code for.",
        &[],
        sagas.unowned as f64,
    );
    for (kind, count) in [("reply", status.strays.replies), ("signal", status.strays.signals)] {
        set(
            "saga_strays",
            "Replies and signals of the last hour that no saga could use.",
            &[("kind", kind)],
            count as f64,
        );
    }
    for flow in &status.flows {
        let label = ("flow", flow.name.as_str());
        for (state, instances) in [("open", flow.open), ("overdue", flow.overdue)] {
            set(
                "flow_instances",
                "A flow's instances that have not ended.",
                &[label, ("state", state)],
                instances as f64,
            );
        }
        set(
            "flow_blind",
            "Whether a flow cannot read one of its services.",
            &[label],
            flow.error.is_some().into(),
        );
    }
    set(
        "idempotency_unknown_keys",
        "Keys whose request has an unknown outcome.",
        &[],
        status.unknown_keys as f64,
    );
    if let Some(capture) = &status.capture {
        let problems = status.problems.iter().filter(|concern| concern.subject == Subject::Capture).count();
        set("capture_problems", "Problems with the replication slot or a source.", &[], problems as f64);
        if let Some(slot) = &capture.status.slot {
            set("wal_retained_bytes", "WAL that the replication slot holds.", &[], slot.retained_wal as f64);
            set(
                "wal_retained_limit_bytes",
                "The setting `max_retained_wal`.",
                &[],
                capture.max_retained_wal as f64,
            );
        }
    }
}
