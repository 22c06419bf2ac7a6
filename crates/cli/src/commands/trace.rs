//! `estorno trace`.

use std::collections::HashMap;

use estorno_core::{error::Result, invalid, limits, retry::until, text::one_line};
use estorno_engine::trace::{By, Moment, RouteState, Trace, What};

use crate::{
    failure::{Failure, Outcome},
    operator::Operator,
    operator::saga_words::entry_row,
    options::Options,
    output::{duration, table, word},
};

#[derive(clap::Args)]
pub struct Args {
    /// An event's id or key, a correlation id, or a saga's id
    id: String,
    /// What the id is, if it could be several of those
    #[arg(long, value_name = "event|key|correlation|saga", value_parser = parse_by)]
    by: Option<By>,
    /// The most events and sagas to follow
    #[arg(long, default_value_t = Operator::USUAL_TRACE, value_parser = super::up_to(limits::TRACED))]
    limit: usize,
}

fn parse_by(text: &str) -> Result<By> {
    serde_json::from_value(text.into()).map_err(|_| invalid!("use event, key, correlation or saga"))
}

pub async fn run(options: &Options, Args { id, by, limit }: Args) -> Outcome {
    let trace = super::operator(options).await?.trace(&id, by, limit).await;
    options.report(&trace, || describe(&id, &trace))?;
    if trace.timeline.is_empty() || !trace.unknown.is_empty() { Err(Failure::Found) } else { Ok(()) }
}

pub(super) fn describe(id: &str, trace: &Trace) -> String {
    let events: HashMap<_, _> =
        trace.timeline.iter().filter_map(Moment::written).map(|event| (&event.id, event)).collect();
    let name = |id: &String| events.get(id).map_or_else(|| id.clone(), |event| event.kind.clone());
    let mut rows = Vec::new();
    for Moment { at, service, what } in &trace.timeline {
        let row = |what: String, detail: String| [format!("{at:.3}"), service.clone(), what, detail];
        match what {
            What::Written { event, routes, unhandled_by } => {
                let key = event.key.iter().map(|key| format!(", key {key}"));
                let cause = event.causation_id.iter().map(|cause| format!(", caused by {}", name(cause)));
                let more: String = key.chain(cause).collect();
                rows.push(row(format!("wrote {}", event.kind), format!("id {}{more}", event.id)));
                rows.extend(routes.iter().map(route_row));
                rows.extend(unhandled_by.iter().map(|name| {
                    [String::new(), String::new(), format!("└ NOT handled by {name}"), String::new()]
                }));
            }
            What::Handled { event_id: event, consumer } => {
                let took = events
                    .get(event)
                    .map(|event| format!(", after {}", duration(until(*at, event.created_at))));
                rows.push(row(
                    format!("handled {}", name(event)),
                    format!("id {event}, by {consumer}{}", took.unwrap_or_default()),
                ));
            }
            What::SagaStarted { saga } => {
                rows.push(row(format!("saga {} {} started", saga.name, saga.id), String::new()))
            }
            What::SagaStep { saga, entry } => {
                let [_, step, what, _, detail] = entry_row(entry);
                let step = if step.is_empty() { step } else { step + " " };
                rows.push(row(format!("saga {} {}: {step}{what}", saga.name, saga.id), detail));
            }
            What::SagaIs { saga, state, reason } => {
                rows.push(row(
                    format!("saga {} {} is {state}", saga.name, saga.id),
                    reason.clone().unwrap_or_default(),
                ));
            }
        }
    }
    let timeline = match rows.is_empty() {
        true => format!("Nothing that is retained has the id or key `{}`.", one_line(id)),
        false => table(["TIME", "SERVICE", "WHAT", "DETAIL"], rows),
    };
    let flows = trace.flows.iter().map(|flow| {
        format!("The flow `{}` is {} for {}.", flow.flow, flow.state.as_str(), one_line(&flow.correlation_id))
    });
    let unknown = trace.unknown.iter().map(|unknown| format!("Unknown: {unknown}"));
    let cut =
        trace.truncated.then(|| "There is more: raise --limit, or narrow the search with --by.".to_owned());
    format!("{timeline}\n\n{}", Vec::from_iter(flows.chain(unknown).chain(cut)).join("\n"))
}

/// The outbox keeps no time of delivery, so it stands under its event.
fn route_row(RouteState { service, delivery }: &RouteState) -> [String; 4] {
    let route = delivery.route.as_ref().map(|route| format!(" on the route {route}")).unwrap_or_default();
    [
        String::new(),
        service.clone(),
        format!("└ {}{route}", word(delivery.state)),
        delivery.error.clone().unwrap_or_default(),
    ]
}
