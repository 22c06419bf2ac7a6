//! The saga's state machine. Live runs and recovery go through the same transitions.
//!
//! The caller loops: [`Saga::next`], commit the progress, act, and [`Saga::record`] the outcome.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value as Json;

use super::{
    answer::{Outcome, Verdict},
    call::Call,
    definition::Definition,
    progress::{Phase, Progress, Run, SagaState, StepProgress, StepState, to_value},
};
use crate::{
    environment::Environment,
    expression::Scope,
    retry::after,
    text::{one_line, stable_hash},
};

#[derive(Debug, Clone)]
pub struct Saga {
    pub run: Run,
    pub definition: Arc<Definition>,
    pub progress: Progress,
}

/// What to do once the progress is durable.
#[derive(Debug)]
pub enum Next {
    Call(Call),
    WaitUntil(Timestamp),
    /// Only an operator can move it.
    Halted,
    Ended,
}

impl Saga {
    pub fn begin(run: Run, definition: Arc<Definition>) -> Self {
        let steps = definition
            .steps
            .iter()
            .map(|step| StepProgress { name: step.name.clone(), ..Default::default() });
        Self { run, progress: Progress { steps: steps.collect(), ..Progress::default() }, definition }
    }

    /// Takes over stored progress. A call that was in flight ended unknown.
    pub fn resume(run: Run, definition: Arc<Definition>, progress: Progress, now: Timestamp) -> Self {
        let mut saga = Self { run, definition, progress };
        for index in 0..saga.progress.steps.len() {
            let lost = Outcome::Unanswered("Estorno stopped before it recorded the answer".to_owned());
            saga.record(index, &lost, &Environment::default(), now);
        }
        saga
    }

    pub fn next(&mut self, now: Timestamp) -> Next {
        loop {
            let next = match self.progress.state {
                SagaState::Completed | SagaState::Compensated => Some(Next::Ended),
                _ if self.progress.halted => Some(Next::Halted),
                SagaState::Running => self.go_forward(now),
                SagaState::Compensating => self.go_backward(now),
            };
            if let Some(next) = next {
                return next;
            }
        }
    }

    /// `None` means that the progress changed and the question must be asked again.
    fn go_forward(&mut self, now: Timestamp) -> Option<Next> {
        let deadline = self.definition.deadline.filter(|_| !self.is_past_pivot());
        let deadline = deadline.map(|deadline| after(self.run.started_at, deadline));
        if deadline.is_some_and(|deadline| now >= deadline) {
            return self.undo("the deadline passed".to_owned());
        }
        let is_open = |step: &StepProgress| !matches!(step.state, StepState::Done | StepState::Skipped);
        let Some(index) = self.progress.steps.iter().position(is_open) else {
            self.progress.state = SagaState::Completed;
            return None;
        };
        if let Some(retry_at) = self.progress.steps[index].retry_at.filter(|&retry_at| retry_at > now) {
            return Some(Next::WaitUntil(deadline.map_or(retry_at, |deadline| deadline.min(retry_at))));
        }
        let is_new = self.progress.steps[index].state == StepState::Pending;
        let when = self.definition.steps[index].when.as_ref().filter(|_| is_new);
        let wanted = when.map_or(Ok(true), |when| when.boolean(&self.scope(None)));
        match wanted.and_then(|wanted| wanted.then(|| self.prepare(index, Phase::Action)).transpose()) {
            Ok(Some(call)) => self.intend(call, now),
            Ok(None) => {
                self.progress.steps[index].state = StepState::Skipped;
                None
            }
            Err(failed) => {
                let reason = self.blame(index, &failed.message);
                self.progress.steps[index].state = StepState::Failed;
                if self.is_past_pivot() { self.halt(reason) } else { self.undo(reason) }
            }
        }
    }

    fn go_backward(&mut self, now: Timestamp) -> Option<Next> {
        let Some(index) = (0..self.progress.steps.len()).rfind(|&index| self.owes_compensation(index)) else {
            self.progress.state = SagaState::Compensated;
            return None;
        };
        let step = &self.progress.steps[index];
        if let Some(retry_at) = step.retry_at.filter(|&retry_at| retry_at > now) {
            return Some(Next::WaitUntil(retry_at));
        }
        let call = self.prepare(index, Phase::Compensate).or_else(|failed| {
            // Only the action's answer can supply what the compensation needs.
            let lacks_own_output = step.doubt && failed.missing_key.as_ref() == Some(&step.name);
            if lacks_own_output && step.compensation.count == 0 {
                self.prepare(index, Phase::Action)
            } else {
                Err(failed)
            }
        });
        match call {
            Ok(call) => self.intend(call, now),
            Err(failed) => {
                let reason = self.blame(index, &format!("it cannot be undone: {failed}"));
                self.halt(reason)
            }
        }
    }

    fn intend(&mut self, call: Call, now: Timestamp) -> Option<Next> {
        let within = self.definition.steps[call.step].within;
        let step = &mut self.progress.steps[call.step];
        if let Some(within) = within {
            let first_at = *step.attempts(call.phase).first_at.get_or_insert(now);
            if now > after(first_at, within) {
                let doubt = step.doubt && !self.definition.steps[call.step].read_only;
                let last = step.error.clone().unwrap_or_default();
                let reason =
                    self.blame(call.step, &format!("`retry.within` has passed; the last error was: {last}"));
                let can_undo = self.progress.state == SagaState::Running && !doubt && !self.is_past_pivot();
                return if can_undo { self.undo(reason) } else { self.halt(reason) };
            }
        }
        let attempts = step.attempts(call.phase);
        attempts.count = attempts.count.saturating_add(1);
        attempts.body.clone_from(&call.body);
        step.calling = Some(call.phase);
        step.retry_at = None;
        step.state = if call.phase == Phase::Action { StepState::Running } else { StepState::Compensating };
        Some(Next::Call(call))
    }

    /// Records how the call that step `index` has in flight ended, if it has one.
    pub fn record(&mut self, index: usize, outcome: &Outcome, environment: &Environment, now: Timestamp) {
        let Some(phase) = self.progress.steps[index].calling.take() else { return };
        let verdict = self.judge(index, phase, outcome);
        let error = match &verdict {
            Verdict::Done { note, .. } => note.as_deref(),
            Verdict::Refused(error)
            | Verdict::Unknown(error)
            | Verdict::NotSent(error)
            | Verdict::Unreadable(error) => Some(error.as_str()),
        };
        let error = error.map(|error| one_line(&self.scrub(index, phase, error, environment)));
        let definition = &self.definition.steps[index];
        let reason = format!("step `{}`: {}", definition.name, error.as_deref().unwrap_or_default());
        let step = &mut self.progress.steps[index];
        if phase == Phase::Action {
            step.doubt = match verdict {
                Verdict::Done { .. } => false,
                Verdict::Unknown(_) | Verdict::Unreadable(_) => true,
                Verdict::Refused(_) => step.doubt && !definition.refusal_is_final,
                Verdict::NotSent(_) => step.doubt,
            };
        }
        // A compensated step keeps the error that explains why its action did not finish.
        if error.is_some() || phase == Phase::Action {
            step.error = error;
        }
        match verdict {
            Verdict::Done { output, .. } => {
                step.attempts(phase).body = None;
                match phase {
                    Phase::Action => (step.state, step.output) = (StepState::Done, output),
                    Phase::Compensate => (step.state, step.doubt) = (StepState::Compensated, false),
                }
                self.progress.stuck = None;
            }
            Verdict::Unreadable(_) => _ = self.halt(reason),
            Verdict::Refused(_) if phase == Phase::Action => self.on_refusal(index, reason, now),
            _ => self.on_failure(index, phase, reason, outcome, now),
        }
    }

    fn on_refusal(&mut self, index: usize, reason: String, now: Timestamp) {
        let pivot = self.definition.pivot();
        let step = &mut self.progress.steps[index];
        step.state = StepState::Refused;
        let must_go_on = match self.progress.state {
            SagaState::Running => pivot.is_some_and(|pivot| index > pivot || (index == pivot && step.doubt)),
            _ => step.doubt,
        };
        if must_go_on {
            let why = if step.doubt {
                "an earlier attempt may have taken effect"
            } else {
                "the saga is past its pivot"
            };
            self.progress.stuck = Some(format!("{reason} (refused, but {why})"));
            self.retry_later(index, Phase::Action, None, now);
        } else if self.progress.state == SagaState::Running {
            self.undo(reason);
        } else {
            self.progress.stuck = None;
        }
    }

    fn on_failure(&mut self, index: usize, phase: Phase, reason: String, outcome: &Outcome, now: Timestamp) {
        let attempts = self.progress.steps[index].attempts(phase);
        let count = attempts.count;
        if count - attempts.allowed_from >= self.definition.steps[index].retry.attempts {
            let reason = format!("{reason} ({} attempt {count})", phase.as_str());
            if self.progress.state == SagaState::Running && !self.is_past_pivot() {
                self.undo(reason);
                return;
            }
            self.progress.stuck = Some(reason);
        }
        let retry_after = match outcome {
            Outcome::Answered(response) => response.retry_after,
            _ => None,
        };
        self.retry_later(index, phase, retry_after, now);
    }

    fn retry_later(
        &mut self,
        index: usize,
        phase: Phase,
        retry_after: Option<std::time::Duration>,
        now: Timestamp,
    ) {
        let step = &mut self.progress.steps[index];
        let seed = stable_hash(self.run.nonce.as_bytes());
        let delay = self.definition.steps[index].retry.delay(step.attempts(phase).count, seed, retry_after);
        step.retry_at = Some(after(now, delay));
    }

    fn undo(&mut self, cause: String) -> Option<Next> {
        self.progress.state = SagaState::Compensating;
        self.progress.cause = Some(cause);
        self.progress.stuck = None;
        for step in &mut self.progress.steps {
            step.retry_at = None;
            if step.doubt {
                step.action.allowed_from = step.action.count;
            }
            if step.state == StepState::Running {
                step.state = StepState::Failed;
            }
        }
        None
    }

    fn halt(&mut self, reason: String) -> Option<Next> {
        self.progress.stuck = Some(reason);
        self.progress.halted = true;
        None
    }

    /// Keeps `error` on the step, and returns it as a reason for the saga.
    fn blame(&mut self, index: usize, error: &str) -> String {
        let step = &mut self.progress.steps[index];
        format!("step `{}`: {}", step.name, step.error.insert(one_line(error)))
    }

    /// A skipped pivot counts as passed, because the steps after it have no compensation.
    fn is_past_pivot(&self) -> bool {
        let pivot = self.definition.pivot().map(|pivot| &self.progress.steps[pivot]);
        pivot.is_some_and(|pivot| pivot.action.count > 0 || pivot.state == StepState::Skipped)
    }

    fn owes_compensation(&self, index: usize) -> bool {
        let step = &self.progress.steps[index];
        let may_have_effect = step.doubt || matches!(step.state, StepState::Done | StepState::Compensating);
        may_have_effect && self.definition.steps[index].compensate.is_some()
    }

    pub(super) fn scope(&self, response: Option<Json>) -> Scope {
        let was_done = |step: &StepProgress| {
            step.state == StepState::Done || (step.state == StepState::Compensating && !step.doubt)
        };
        let answered = self.progress.steps.iter().filter(|step| step.output.is_some() || was_done(step));
        let outputs =
            answered.map(|step| (step.name.clone(), step.output.as_deref().map_or(Json::Null, to_value)));
        let known = [("input", to_value(&self.run.input)), ("steps", Json::Object(outputs.collect()))];
        Scope::new(known.into_iter().chain(response.map(|response| ("response", response))))
    }
}
