//! One order's timeline, across services.

use std::sync::Arc;

use axum::extract::State;
use estorno_engine::trace::{By, Moment, RouteState, Trace, What};
use estorno_store::SagaKey;
use maud::{Markup, html};
use serde::Deserialize;

use super::{events::event_link, flows::resolve, saga::entry_tone};
use crate::{
    api::extract::Asked,
    commands::sagas::entry_row,
    console::{
        frame::{Shown, View},
        parts::{badge, empty, field, link, prose, saga_link, time_of_day, tone},
    },
    operator::Operator,
    output::word,
};

#[derive(Deserialize)]
pub struct Lead {
    id: Option<String>,
    by: Option<By>,
}

pub async fn show(State(operator): State<Arc<Operator>>, Asked(Lead { id, by }): Asked<Lead>) -> Shown {
    let found = match &id {
        Some(id) => describe(&operator.trace(id, by, Operator::USUAL_TRACE).await, &operator.basics.service),
        None => empty(
            "Where is order 42?",
            "Give an event's id or key, a correlation id or a saga's id, to see all that happened to it.",
        ),
    };
    let kinds =
        [(By::Key, "key"), (By::Correlation, "correlation"), (By::Event, "event"), (By::Saga, "saga")];
    let body = html! {
        h1 { "Trace" }
        form.filters action="trace" {
            (field("Id or key", "id", &id, "42"))
            label { "It is" select name="by" { option value="" { "anything" } @for (kind, name) in kinds { option selected[by == Some(kind)] { (name) } } } }
            button { "Trace" }
        }
        (found)
    };
    Ok(View::of("Trace", body).titled(format!("Trace {}", id.unwrap_or_default()).trim_end()))
}

fn describe(Trace { timeline, flows, unknown, truncated }: &Trace, own: &str) -> Markup {
    html! {
        @for unknown in unknown { .notice.bad { p { "A part may be missing: " (prose(&unknown.to_string())) } } }
        @for instance in flows {
            div class={ "notice spread " (tone(instance.state.as_str())) } {
                p {
                    "The flow " a href=(link("flows", [("name", &*instance.flow)])) { (instance.flow) } " is " b { (instance.state.as_str()) }
                    " for " code { (instance.correlation_id) } "." @if let Some(note) = &instance.note { " Note: " (note) }
                }
                @if instance.ended_at.is_none() { (resolve(instance)) }
            }
        }
        @if timeline.is_empty() { (empty("Nothing that is retained has this id or key", "It must match in full.")) } @else {
            ol.card.timeline {
                @for (index, moment) in timeline.iter().enumerate() {
                    @let (tone, what) = tell(moment, timeline, moment.service == own);
                    li class=(tone) {
                        (time_of_day(moment.at, index.checked_sub(1).map(|before| timeline[before].at)))
                        div { span.service { (moment.service) } " " (what) }
                    }
                }
            }
        }
        @if *truncated { p.muted { "There is more. Say what the id is, or use " code { "estorno trace --limit" } "." } }
    }
}

/// Only this service's events and sagas have pages here.
fn tell(moment: &Moment, timeline: &[Moment], is_own: bool) -> (&'static str, Markup) {
    let saga = |SagaKey { name, id }: &SagaKey| html! { @if is_own { a href=(saga_link(name, id)) { "saga " (name) } } @else { "saga " (name) " " (id) } };
    match &moment.what {
        What::Written { event, routes, unhandled_by } => (
            "busy",
            html! {
                "wrote " b { (event.kind) } " " @if is_own { (event_link(&event.id)) } @else { span.id { (event.id) } }
                @for RouteState { delivery, .. } in routes {
                    span.why {
                        (badge(&word(delivery.state))) @if let Some(route) = &delivery.route { " on the route " (route) }
                        @if let Some(error) = &delivery.error { ": " (error) }
                    }
                }
                @for consumer in unhandled_by { span.why { span.badge.bad { "not handled" } " by " (consumer) } }
            },
        ),
        What::Handled { event_id: event, consumer } => {
            let kind = timeline
                .iter()
                .filter_map(Moment::written)
                .find(|written| written.id == *event)
                .map_or(event, |written| &written.kind);
            ("good", html! { "handled " b { (kind) } " as " (consumer) })
        }
        What::SagaStarted { saga: key } => ("busy", html! { (saga(key)) " started" }),
        What::SagaStep { saga: key, entry } => {
            let [_, step, what, took, detail] = entry_row(entry);
            (
                entry_tone(entry),
                html! {
                    (saga(key)) " " b { (step) } " " (what) " " span.muted { (took) } @if !detail.is_empty() { span.why { (prose(&detail)) } }
                },
            )
        }
        What::SagaIs { saga: key, state, reason } => (
            tone(state),
            html! {
                (saga(key)) " is " (badge(state)) @if let Some(reason) = reason { span.why { (prose(reason)) } }
            },
        ),
    }
}
