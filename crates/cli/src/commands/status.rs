//! `estorno status`.

use estorno_store::SagaCounts;

use super::{routes, sources};
use crate::{
    failure::{Failure, Outcome},
    operator::status::{NodeReport, Status},
    options::Options,
    output::{age, count, table},
};

pub async fn run(options: &Options) -> Outcome {
    let status = super::operator(options).await?.status().await?;
    options.report_advice(&status, || describe(&status))?;
    if status.problems.is_empty() { Ok(()) } else { Err(Failure::Found) }
}

fn describe(status: &Status) -> String {
    let mut parts = vec![match status.nodes.len() {
        0 => "No node is running: nothing moves until `estorno run` starts.".to_owned(),
        nodes => format!("{} running.", count(nodes, "node")),
    }];
    let row = |node: &NodeReport| {
        [node.name.clone(), age(Some(node.started_at)), node.shards.to_string(), node.work.join(" ")]
    };
    parts.extend(
        (status.nodes.len() > 1)
            .then(|| table(["NODE", "UP", "SAGA SHARDS", "OTHER WORK"], status.nodes.iter().map(row))),
    );
    parts.extend((!status.routes.is_empty()).then(|| routes::describe(&status.routes)));
    parts.extend(
        status
            .new_routes
            .iter()
            .map(|name| format!("The route `{name}` is in the configuration, and has not run yet.")),
    );
    parts.extend(
        status
            .routes
            .iter()
            .filter_map(|route| Some(format!("The route `{}` {}.", route.status.name, route.at_its_rate()?))),
    );
    parts.extend(status.scheduled.next_at.map(|next| {
        format!("Delayed events: {} waiting, the first for {next:.0}.", status.scheduled.waiting)
    }));
    parts.extend(status.capture.iter().flat_map(sources::describe_capture));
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
    parts.push(match (status.problems.len(), status.warnings.len()) {
        (0, 0) if !status.nodes.is_empty() => "Nothing needs attention.".to_owned(),
        (0, 0) => "No problems.".to_owned(),
        (0, warnings) => format!("No problems, {}.", count(warnings, "warning")),
        _ => Vec::from_iter(status.problems.iter().map(ToString::to_string)).join("\n"),
    });
    parts.join("\n\n")
}
