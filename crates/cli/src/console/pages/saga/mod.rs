//! One saga: its diagram, steps, timeline and repairs.

mod repairs;
mod steps;

use std::sync::Arc;

use axum::extract::State;
use estorno_core::{
    retry::until,
    saga::{Definition, Entry, Progress, Saga, SagaState, StepState, UpcomingCall},
};
use estorno_engine::orchestrator::{PostError, SagaView};
use estorno_store::SagaKey;
use maud::{Markup, html};
use serde::Deserialize;

use crate::{
    api::extract::Asked,
    console::{
        diagram::{Line, Shape, draw},
        frame::{Shown, View},
        parts::{ago, badge, block, empty, facts, instant, link, prose, time_of_day, tone, trace_link},
        timeline::{describe, entry_tone, fold},
    },
    operator::saga_words::call_title,
    operator::{Operator, sagas::Outlook},
    output::{count, duration, word},
};

/// The API has the older ones.
const SHOWN_LINES: usize = 500;
const UNFOLDED_CALLS: usize = 2;

#[derive(Deserialize)]
pub struct Which {
    name: String,
    id: String,
}

pub async fn show(State(operator): State<Arc<Operator>>, Asked(Which { name, id }): Asked<Which>) -> Shown {
    let store = operator.store();
    let stored = store.saga(&SagaKey { name, id }).await?.ok_or(PostError::NoSaga)?;
    let definition = Arc::new(store.definition(&stored.definition).await?);
    let history = store.history(&stored).await?;
    let saga = SagaView::from(&stored);
    let outlook = Outlook::of(&stored, store, &operator.basics).await?;
    let machine = Saga::new(stored.run.clone(), definition.clone(), stored.progress.clone());
    let body = html! {
        .spread {
            h1 { span.muted { (saga.name) " " } (saga.id) " " (badge(saga.state.as_str())) @if saga.stuck { " " (badge("stuck")) } }
            .buttons {
                @if !saga.state.has_ended() { (repairs::buttons(&machine)) }
                a.button href=(link("trace", [("id", saga.id), ("by", "saga")])) { "Trace" }
            }
        }
        @if let Some(reason) = saga.stuck_reason {
            .notice.bad {
                p { b { "Stuck: " } (prose(reason)) }
                @if repairs::can_retry(&stored.progress) {
                    p.muted { "Fix the participant and retry. Or find out what became of the step, and resolve it." }
                }
            }
        }
        @if let Some(cause) = saga.cause { .notice.warn { p { b { "Why it is undone: " } (prose(cause)) } } }
        @for reason in saga.steps.iter().filter_map(|step| step.timeout_held).filter(|_| !saga.stuck) {
            .notice.busy { p { b { "Still waiting: " } (prose(reason)) } }
        }
        @if let Some(why) = &outlook.upgrade_refusal {
            .notice.warn { p { "It runs on an earlier version of its file, and cannot be upgraded: " (prose(why)) } }
        } @else if outlook.has_newer_file {
            .notice.warn.spread { p { "It runs on an earlier version of its file." } (repairs::upgrade(&stored.run)) }
        }
        @if saga.queued { .notice.busy { p { "It is waiting for room at a participant." } } }
        @if saga.steps.is_empty() { (empty("No node has begun it yet", "It needs a running node that has its file.")) } @else {
            .card { (diagram(&definition, &stored.progress)) }
        }
        (facts([
            ("Started", Some(html! { (instant(saga.started_at)) " (" (ago(saga.started_at)) ")" })),
            ("Took", saga.ended_at.map(|end| html! { (duration(until(end, saga.started_at))) })),
            ("Pivot", (saga.state == SagaState::Running && !machine.can_undo()).then(|| html! { "Reached, so it cannot be aborted" })),
            ("Correlation id", Some(trace_link(saga.correlation_id, "correlation"))),
            ("Traceparent", stored.progress.traceparent.as_ref().map(|parent| html! { code { (parent) } })),
        ]))
        @if !saga.steps.is_empty() { h2 { "Steps" } (steps::list(&stored.progress)) }
        @if !outlook.next_calls.is_empty() {
            h2 { "Next " (if outlook.next_calls.len() == 1 { "call" } else { "calls" }) }
            @let (first, others) = outlook.next_calls.split_at(outlook.next_calls.len().min(UNFOLDED_CALLS));
            @for call in first { (next_call(call)) }
            @if !others.is_empty() { details { summary { "More calls" } @for call in others { (next_call(call)) } } }
        }
        @if !history.is_empty() { h2 { "Timeline" } (timeline(&history)) }
        h2 { "Input" }
        (block(saga.input.get()))
        @if let Some(output) = saga.output { h2 { "Output" } (block(output.get())) }
    };
    Ok(View::of("Sagas", body).titled(format!("{} {}", saga.name, saga.id)))
}

fn diagram(definition: &Definition, progress: &Progress) -> Markup {
    let shapes = definition.steps.iter().zip(&progress.steps).map(|(step, done)| {
        let state = if done.is_stuck() { "stuck".to_owned() } else { word(done.state) };
        let tone = if done.state == StepState::Pending { "idle" } else { tone(&state) };
        let note = Vec::from_iter([state].into_iter().chain(step.traits())).join(", ");
        Shape { title: format!("{}: {note}", step.name), label: step.name.clone(), note, tone }
    });
    let lines =
        definition.steps.iter().enumerate().flat_map(|(to, step)| {
            step.after.iter().map(move |&from| Line { from, to, class: String::new() })
        });
    draw("The steps", &Vec::from_iter(shapes), &Vec::from_iter(lines))
}

fn next_call(call: &UpcomingCall) -> Markup {
    let headers = html! { @for (name, value) in &call.headers { div { code { (name) ": " (value) } } } };
    facts([
        ("Call", Some(html! { (call_title(call)) })),
        ("To", call.target.as_ref().map(|target| html! { code { (target) } })),
        ("Headers", Some(headers).filter(|_| !call.headers.is_empty())),
        ("Body", call.body.as_ref().map(|body| html! { code { (body) } })),
        ("It cannot be made", call.error.as_deref().map(prose)),
    ])
}

fn timeline(history: &[Entry]) -> Markup {
    let lines = fold(history, |entry| Some(((), entry)));
    let (older, shown) = lines.split_at(lines.len().saturating_sub(SHOWN_LINES));
    html! {
        @if !older.is_empty() { p.muted { (count(older.len(), "older line")) " left out. " code { "estorno sagas show" } " has them." } }
        ol.card.timeline {
            @for (index, line) in shown.iter().enumerate() {
                li class=(entry_tone(line[0])) {
                    (time_of_day(line[0].at, index.checked_sub(1).map(|before| shown[before][0].at)))
                    div { (describe(line)) }
                }
            }
        }
    }
}
