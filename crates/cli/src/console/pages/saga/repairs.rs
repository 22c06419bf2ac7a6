//! The repairs that can work on a saga as it stands.

use estorno_core::saga::{Progress, Run, Saga, SagaState, StepProgress, StepState};
use maud::{Markup, html};

use super::{super::sagas::RETRY_RISK, steps::value_of};
use crate::{
    console::{
        action::{Action, note_field},
        parts::link,
    },
    output::word,
};

/// The id goes in the query, since a browser would take an id such as `..` out of a path.
fn repair(run: &Run, label: impl Into<String>, path: &[&str], done: &'static str) -> Action {
    let saga = link("", [("name", &*run.name), ("id", &*run.id)]);
    Action::new(label, &[&["saga-repairs"], path].concat(), done).query(&saga[1..])
}

pub fn upgrade(run: &Run) -> Action {
    repair(run, "Upgrade", &["upgrade"], "Upgraded.").ask("Move this saga to the present file?", html! {
        p { "Its next calls follow the new file. Steps that are done are not run again. It is refused if those no longer fit." }
        (note_field(false))
    })
}

pub fn buttons(saga @ Saga { run, definition, progress, .. }: &Saga) -> Markup {
    let running =
        definition.steps.iter().zip(&progress.steps).filter(|(_, done)| done.state == StepState::Running);
    let choices = resolvable(progress);
    html! {
        @if can_retry(progress) { (retry(run, progress)) }
        @for signal in running.filter_map(|(step, _)| step.awaited_signal()) {
            (repair(run, format!("Signal {signal}"), &["signals", signal], "Sent.").ask(format!("Send the signal {signal}?"), html! {
                label { "Its body, in JSON" textarea data-json="body" rows="3" required { "{}" } }
            }))
        }
        @if !choices.is_empty() {
            (repair(run, "Resolve", &["resolve"], "Resolved.").ask("What became of the step?", resolution(progress, &choices)))
        }
        @if saga.can_undo() {
            (repair(run, "Abort", &["abort"], "Undoing.").warn(format!("Abort the saga {} {}?", run.name, run.id), html! {
                p { "Every step that may have taken effect is compensated. This cannot be taken back." } (note_field(false))
            }))
        }
    }
}

fn awaits_a_reply(step: &StepProgress) -> bool {
    step.calling.is_some() && step.until.is_some()
}

/// A retry ends neither a sleep nor the wait for a signal. A step that keeps failing counts during its attempts too,
/// so that the button does not come and go.
pub fn can_retry(progress: &Progress) -> bool {
    let is_failing =
        |step: &StepProgress| step.retry_at.is_some() || (step.calling.is_some() && step.error.is_some());
    progress.is_halted() || progress.all().any(|(_, step)| is_failing(step) || awaits_a_reply(step))
}

fn retry(run: &Run, progress: &Progress) -> Action {
    let retry = repair(run, "Retry", &["retry"], "Retrying.");
    let retry = if progress.stuck.is_some() { retry.primary() } else { retry };
    // One that takes replies may have begun to await one since the page was made.
    if !progress.is_halted() && !progress.takes_replies {
        return retry;
    }
    retry.ask("Call again now?", html! {
        @if progress.takes_replies {
            p { "If a call awaits its reply, the saga stops waiting for the reply and makes the call again, with the same idempotency key." }
        }
        p { (RETRY_RISK) }
        (note_field(false))
    })
}

/// What can be resolved, each as its name and its label. What is stuck comes first.
fn resolvable(progress: &Progress) -> Vec<(&str, String)> {
    let is_open = |step: &&StepProgress| {
        step.items.is_empty()
            && (step.is_stuck()
                || !matches!(step.state, StepState::Pending | StepState::Skipped | StepState::Compensated))
    };
    let mut steps = Vec::from_iter(progress.all().map(|(_, step)| step).filter(is_open));
    steps.sort_by_key(|step| (!step.is_stuck(), step.state == StepState::Done));
    let singly = steps.into_iter().map(|step| {
        let value = value_of(step).map(|value| format!(" {value}")).unwrap_or_default();
        (&*step.name, format!("{}{value} ({})", step.name, word(step.state)))
    });
    let lists = progress.steps.iter().filter_map(|step| {
        let stuck = step.items.iter().filter(|item| item.is_stuck()).count();
        (stuck > 1).then(|| (&*step.name, format!("all {stuck} stuck items of {}", step.name)))
    });
    let output = progress.output_error.as_ref().map(|_| ("", "none: the saga's output".to_owned()));
    output.into_iter().chain(lists).chain(singly).collect()
}

fn resolution(progress: &Progress, choices: &[(&str, String)]) -> Markup {
    let has_untried =
        progress.all().any(|(_, step)| step.state == StepState::Failed && step.action.count == 0);
    let answers = [
        Some(("done", "Done: its action took effect")),
        Some(("refused", "Refused: it had no effect, and never will")),
        (progress.state == SagaState::Compensating)
            .then_some(("compensated", "Compensated: its effect has been undone")),
    ];
    html! {
        p { "Estorno takes your word for it: it checks nothing, and does not make the call that you say has ended. So look at the participant first." }
        label { "Step" select name="step" { @for (name, label) in choices { option value=(name) { (label) } } } }
        fieldset { legend { "It is" } @for (value, meaning) in answers.into_iter().flatten() { label.check { input type="radio" name="as" value=(value) required; (meaning) } } }
        label { "Its output in JSON, if it is done (optional)" textarea name="output" rows="2" {} }
        @if has_untried {
            label.check { input type="checkbox" name="untried" value="true"; "Estorno never called this step. I did its work by hand, so skip it for good" }
        }
        (note_field(true))
    }
}
