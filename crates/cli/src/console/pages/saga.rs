//! One saga: its diagram, steps, timeline and repairs.

use std::{collections::HashSet, sync::Arc};

use axum::extract::State;
use estorno_core::{
    retry::until,
    saga::{Definition, Entry, Happening, Progress, SagaState, StepProgress, StepState, UpcomingCall},
};
use estorno_engine::orchestrator::{PostError, SagaView, StepView};
use estorno_store::{SagaKey, StoredSaga};
use maud::{Markup, html};
use serde::Deserialize;

use super::sagas::RETRY_RISK;
use crate::{
    api::extract::Asked,
    commands::sagas::{call_title, entry_row},
    console::{
        action::{Action, note_field},
        diagram::{Line, Shape, draw},
        frame::{Shown, View},
        parts::{
            ago, badge, block, empty, facts, instant, link, prose, table, time_of_day, tone, trace_link,
        },
    },
    operator::{Operator, sagas::Outlook},
    output::{count, duration, word},
};

/// The API has the older ones.
const SHOWN_ENTRIES: usize = 500;

#[derive(Deserialize)]
pub struct Which {
    name: String,
    id: String,
}

pub async fn show(State(operator): State<Arc<Operator>>, Asked(Which { name, id }): Asked<Which>) -> Shown {
    let store = operator.store();
    let stored = store.saga(&SagaKey { name, id }).await?.ok_or(PostError::NoSaga)?;
    let definition = store.definition(&stored.definition).await?;
    let history = store.history(&stored).await?;
    let saga = SagaView::from(&stored);
    let outlook = Outlook::of(&stored, store, &operator.basics).await?;
    let stuck = stored.progress.all().filter(|(_, step)| step.is_stuck()).map(|(_, step)| step.name.as_str());
    let stuck: HashSet<_> = stuck.collect();
    let body = html! {
        .spread {
            h1 { span.muted { (saga.name) " " } (saga.id) " " (badge(saga.state.as_str())) @if saga.stuck { " " (badge("stuck")) } }
            .buttons {
                @if !saga.state.has_ended() { (repairs(&stored, &definition)) }
                a.button href=(link("trace", [("id", saga.id), ("by", "saga")])) { "Trace" }
            }
        }
        @if let Some(reason) = saga.stuck_reason {
            .notice.bad {
                p { b { "Stuck: " } (prose(reason)) }
                p.muted { "Mend the participant and retry; or find out what became of the step, and resolve it." }
            }
        }
        @if let Some(cause) = saga.cause { .notice.warn { p { b { "Why it is undone: " } (prose(cause)) } } }
        @for reason in saga.steps.iter().filter_map(|step| step.timeout_held).filter(|_| !saga.stuck) {
            .notice.busy { p { b { "Still waiting: " } (prose(reason)) } }
        }
        @if outlook.has_newer_file {
            .notice.warn { p { "It runs on an earlier version of its file." } (upgrade(&stored)) }
        }
        @if saga.queued { .notice.busy { p { "It is waiting for room at a participant." } } }
        @if saga.steps.is_empty() { (empty("No node has begun it yet", "It needs a running node that has its file.")) } @else {
            .card { (diagram(&definition, &stored.progress)) }
        }
        (facts([
            ("Started", Some(html! { (instant(saga.started_at)) " (" (ago(saga.started_at)) ")" })),
            ("Took", saga.ended_at.map(|end| html! { (duration(until(end, saga.started_at))) })),
            ("Correlation id", Some(trace_link(saga.correlation_id, "correlation"))),
            ("Traceparent", stored.progress.traceparent.as_ref().map(|parent| html! { code { (parent) } })),
        ]))
        @if !saga.steps.is_empty() {
            h2 { "Steps" }
            (table(["Step", "State", "Attempts", "Error or output"], html! {
                @for step in saga.steps.iter().flat_map(|step| std::iter::once(step).chain(&step.items)) { (step_row(step, stuck.contains(step.name))) }
            }))
        }
        @if !outlook.next_calls.is_empty() {
            h2 { "Next " (if outlook.next_calls.len() == 1 { "call" } else { "calls" }) }
            @for call in &outlook.next_calls { (next_call(call)) }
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

fn step_row(step: &StepView, is_stuck: bool) -> Markup {
    let state = word(step.state);
    html! {
        tr data-key=(step.name) {
            td { (step.name) }
            td {
                @if step.state == StepState::Pending { span.badge.idle { (state) } } @else { (badge(&state)) }
                @if is_stuck { " " (badge("stuck")) }
                @if step.in_doubt { " " span.badge.warn title="A call may have taken effect" { "in doubt" } }
            }
            td {
                (step.attempts) @if step.compensation_attempts > 0 { small.muted { "and " (step.compensation_attempts) " of its compensation" } }
                @if let Some(time) = step.retry_at { small.muted { "next at " (instant(time)) } }
                @if let Some(time) = step.waits_until { small.muted { "waits until " (instant(time)) } }
            }
            td {
                @if step.items.is_empty() {
                    @if let Some(error) = step.error { span.why { (prose(error)) } }
                    @match step.output.map(|output| output.get()) {
                        Some(output) if output.len() > 60 => details { summary { "Output" } (block(output)) },
                        Some(output) => { @if step.error.is_some() { span.muted { "Output: " } } code { (output) } },
                        None => {},
                    }
                }
            }
        }
    }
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

fn upgrade(StoredSaga { run, .. }: &StoredSaga) -> Action {
    Action::new("Upgrade", &["sagas", &run.name, &run.id, "upgrade"], "Upgraded.").ask("Move this saga to the present file?", html! {
        p { "Its next calls follow the new file. Steps that are done are not run again. It is refused if those no longer fit." }
        (note_field(false))
    })
}

pub fn entry_tone(entry: &Entry) -> &'static str {
    match entry.what {
        Happening::Done => "good",
        Happening::Refused | Happening::Failed | Happening::Stuck => "bad",
        Happening::Unknown | Happening::NotSent | Happening::Undoing => "warn",
        Happening::Signal | Happening::Retry | Happening::Abort | Happening::Resolve | Happening::Upgrade => {
            "busy"
        }
        _ => "idle",
    }
}

fn timeline(history: &[Entry]) -> Markup {
    let runs = Vec::from_iter(history.chunk_by(|one, next| {
        one.attempt.is_some()
            && (&one.step, one.phase, one.what, &one.detail)
                == (&next.step, next.phase, next.what, &next.detail)
    }));
    let (older, shown) = runs.split_at(runs.len().saturating_sub(SHOWN_ENTRIES));
    html! {
        @if !older.is_empty() { p.muted { (count(older.len(), "older line")) " left out. " code { "estorno sagas show" } " has them." } }
        ol.card.timeline {
            @for (index, run) in shown.iter().enumerate() {
                @let [_, step, what, took, detail] = entry_row(&run[0]);
                li class=(entry_tone(&run[0])) {
                    (time_of_day(run[0].at, index.checked_sub(1).map(|before| shown[before][0].at)))
                    div {
                        b { (step) } " " (what) " " span.muted { (took) }
                        @if !detail.is_empty() { span.why { (prose(&detail)) } }
                        @if let [_, .., last] = run { span.why { "The same for " (count(run.len() - 1, "more attempt")) ", the last " (ago(last.at)) "." } }
                    }
                }
            }
        }
    }
}

fn repairs(StoredSaga { run, progress, .. }: &StoredSaga, definition: &Definition) -> Markup {
    let repair = |label, verb, done| Action::new(label, &["sagas", &run.name, &run.id, verb], done);
    let awaited =
        definition.steps.iter().zip(&progress.steps).filter(|(_, done)| done.state == StepState::Running);
    let retry = repair("Retry", "retry", "Retrying.");
    let retry = if progress.is_halted() {
        retry.ask("Retry this halted saga?", html! { p { (RETRY_RISK) } (note_field(false)) })
    } else {
        retry
    };
    html! {
        (if progress.stuck.is_some() { retry.primary() } else { retry })
        @for signal in awaited.filter_map(|(step, _)| step.awaited_signal()) {
            (Action::new(format!("Signal {signal}"), &["sagas", &run.name, &run.id, "signals", signal], "Sent.").ask(format!("Send the signal {signal}?"), html! {
                label { "Its body, in JSON" textarea data-json="body" rows="3" { "{}" } }
            }))
        }
        (repair("Resolve", "resolve", "Resolved.").ask("What became of the step?", resolution(progress)))
        @if progress.state == SagaState::Running {
            (repair("Abort", "abort", "Undoing.").warn(format!("Abort the saga {} {}?", run.name, run.id), html! {
                p { "Every step that may have taken effect is compensated. This cannot be taken back." } (note_field(false))
            }))
        }
    }
}

fn resolution(progress: &Progress) -> Markup {
    let is_open = |step: &&StepProgress| {
        step.items.is_empty()
            && (step.is_stuck()
                || !matches!(step.state, StepState::Pending | StepState::Skipped | StepState::Compensated))
    };
    let mut steps = Vec::from_iter(progress.all().map(|(_, step)| step).filter(is_open));
    steps.sort_by_key(|step| (!step.is_stuck(), step.state == StepState::Done));
    let has_untried = steps.iter().any(|step| step.state == StepState::Failed && step.action.count == 0);
    let answers = [
        ("done", "Done: its action took effect"),
        ("refused", "Refused: it had no effect, and never will"),
        ("compensated", "Compensated: its effect has been undone"),
    ];
    html! {
        p { "Estorno takes your word for it: it checks nothing, and does not make the call that you say has ended. So look at the participant first." }
        label {
            "Step"
            select name="step" {
                @if progress.output_error.is_some() { option value="" { "none: the saga's output" } }
                @for step in steps { option value=(step.name) { (step.name) " (" (word(step.state)) ")" } }
            }
        }
        fieldset { legend { "It is" } @for (value, meaning) in answers { label.check { input type="radio" name="as" value=(value) required; (meaning) } } }
        label { "Its output in JSON, if it is done (optional)" textarea name="output" data-json="field" rows="2" {} }
        @if has_untried {
            label.check { input type="checkbox" name="untried" value="true"; "Estorno never called this step. I did its work by hand, so skip it for good" }
        }
        (note_field(true))
    }
}
