//! What a saga does next: go forward, wait or undo.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{call::Call, saga::Saga};
use crate::{
    environment::Environment,
    expression::{Expression, Failed, Scope},
    json::Json,
    limits,
    retry::after,
    saga::{
        definition::{Target, Work},
        outgoing::Outgoing,
        place::{Phase, Place},
        response::Outcome,
        run::{Run, parse_given},
        state::{Entry, Happening, SagaState, StepProgress, StepState},
    },
    text::one_line,
};

/// How often a saga with no definition looks for one.
const DEFINITION_POLL: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub struct Next {
    /// To make once the progress is durable.
    pub calls: Vec<Call>,
    /// To commit with the progress.
    pub commands: Vec<Outgoing>,
    /// When to ask again, if nothing else happens first.
    pub wake_at: Option<Timestamp>,
    /// The same, leaving out the times of retries.
    pub other_timer: Option<Timestamp>,
}

/// One run of [`Saga::next`].
struct Turn<'a> {
    now: Timestamp,
    may_call: &'a mut dyn FnMut(&Call) -> bool,
    next: Next,
}

impl Saga {
    /// Takes over stored progress. A call that was in flight ended unknown.
    pub fn resume(&mut self, environment: &Environment, now: Timestamp) {
        if self.progress.steps.is_empty() && !self.definition.steps.is_empty() {
            let begun = Self::begin(self.run.clone(), self.definition.clone()).progress;
            let earlier = std::mem::replace(&mut self.progress, begun);
            (self.progress.history, self.progress.traceparent) = (earlier.history, earlier.traceparent);
            // A start in SQL passes only the database's idea of JSON, which allows more.
            if let Err(cause) = Run::parse_input(self.run.input.get().as_bytes()) {
                self.undo(cause.to_string(), now);
            }
            earlier.deferred.into_iter().for_each(|mail| self.deliver(mail, environment, now));
        }
        for place in self.progress.places(StepProgress::is_in_flight) {
            let lost = Outcome::Unanswered("Estorno stopped before it recorded the answer".to_owned());
            self.record(place, &lost, environment, now);
        }
    }

    /// Goes as far as it can. A call for which `may_call` says no leaves no trace, and is offered again next time.
    pub fn next(&mut self, now: Timestamp, mut may_call: impl FnMut(&Call) -> bool) -> Next {
        let mut turn = Turn { now, may_call: &mut may_call, next: Next::default() };
        for place in
            self.progress.places(|step| step.calling.is_some() && step.until.is_some_and(|at| at <= now))
        {
            self.give_up_on_reply(place, "no reply came in time", now);
        }
        // The deadline applies to a halted saga too, so that an operator sees which way a repair will take it.
        let is_overdue = self.deadline().is_some_and(|deadline| now >= deadline);
        let may_be_saved = is_overdue && self.unsure_steps(now).next().is_some();
        if is_overdue && !may_be_saved {
            self.undo("the deadline passed".to_owned(), now);
        }
        while !self.progress.is_halted() && !may_be_saved {
            self.sum_up_items();
            let has_changed = match self.progress.state {
                SagaState::Running if self.definition.steps.is_empty() => false,
                SagaState::Running => self.go_forward(&mut turn),
                SagaState::Compensating => self.go_backward(&mut turn),
                SagaState::Completed | SagaState::Compensated | SagaState::Abandoned => false,
            };
            if !has_changed {
                break;
            }
        }
        self.sum_up_items();
        self.update_stuck(now);
        Next { wake_at: self.wake_at(now, true), other_timer: self.wake_at(now, false), ..turn.next }
    }

    /// Says whether the progress changed in a way that may allow more.
    fn go_forward(&mut self, turn: &mut Turn) -> bool {
        let definition = self.definition.clone();
        if self.progress.steps.iter().all(StepProgress::is_finished) {
            let output = definition.output.as_ref().filter(|_| self.progress.output.is_none());
            match output.map(|output| self.evaluate_output(output)).transpose() {
                Ok(output) => {
                    self.progress.output = output.or(self.progress.output.take());
                    self.progress.state = SagaState::Completed;
                }
                Err(failed) => self.progress.output_error = Some(format!("`output`: {failed}")),
            }
            return true;
        }
        definition.steps.iter().enumerate().any(|(index, step)| {
            if !self.is_ready(index) {
                return false;
            }
            let opened = match self.progress.steps[index].state {
                StepState::Pending => self.open(index, turn.now),
                _ => Ok(false),
            };
            match (opened, &step.work) {
                (Err(failed), _) => {
                    self.fail(index.into(), &failed.message, turn.now);
                    true
                }
                (Ok(true), _) => true,
                (Ok(false), Work::Call(_)) => self.call_step(index, turn),
                (Ok(false), _) => self.end_wait(index, turn.now),
            }
        })
    }

    /// The step has not finished, and all that it comes after has.
    pub(super) fn is_ready(&self, index: usize) -> bool {
        let is_finished = |index: &usize| self.progress.steps[*index].is_finished();
        !is_finished(&index) && self.definition.steps[index].after.iter().all(is_finished)
    }

    fn evaluate_output(&self, output: &Expression) -> Result<Box<serde_json::value::RawValue>, Failed> {
        parse_given("value", output.json(&self.scope())?.to_string().as_bytes())
            .map_err(|cause| output.failed(&cause))
    }

    /// Evaluates what a step needs before it can begin. Says whether that changed it.
    pub(super) fn open(&mut self, index: usize, now: Timestamp) -> Result<bool, Failed> {
        let definition = self.definition.clone();
        let step = &definition.steps[index];
        if !step.when.as_ref().map_or(Ok(true), |when| when.boolean(&self.scope()))? {
            self.progress.steps[index].state = StepState::Skipped;
            self.log(index.into(), Entry::new(Happening::Skipped, None, now));
            self.report_kept_signal(index, "its `when` is false", now);
            return Ok(true);
        }
        let Some(for_each) = &step.for_each else { return self.begin_wait(index, now) };
        let scope = self.scope();
        let Json::Array(items) = for_each.json(&scope)? else {
            return Err(for_each.failed_in(&scope, "its value is not a list"));
        };
        let items: Vec<_> = items.iter().map(Json::to_raw).collect();
        let most = limits::ITEMS;
        let bytes = limits::SAGA_INPUT_BYTES;
        if items.len() > most || items.iter().map(|item| item.get().len()).sum::<usize>() > bytes {
            return Err(
                for_each.failed(format!("the list is over the limit of {most} items or {bytes} bytes"))
            );
        }
        let whole = &mut self.progress.steps[index];
        whole.state = if items.is_empty() { StepState::Done } else { StepState::Running };
        whole.items.extend((0..).zip(items).map(|(number, item)| {
            Arc::new(StepProgress {
                name: format!("{}[{number}]", step.name),
                item: Some(item),
                ..Default::default()
            })
        }));
        Ok(true)
    }

    fn go_backward(&mut self, turn: &mut Turn) -> bool {
        if self.progress.draining && self.progress.all().any(|(_, step)| step.calling.is_some()) {
            return false;
        }
        self.progress.draining = false;
        let due = self.steps_to_undo();
        if due.is_empty() {
            self.progress.state = SagaState::Compensated;
        }
        due.into_iter().any(|index| self.call_step(index, turn))
    }

    /// Those that owe a compensation, and wait for no later step's.
    pub(super) fn steps_to_undo(&self) -> Vec<usize> {
        let steps = &self.definition.steps;
        let owes = |index: &usize| self.units(*index).any(|place| self.owes_compensation(place));
        let owing = Vec::from_iter((0..steps.len()).rev().filter(owes));
        owing
            .iter()
            .copied()
            .filter(|&index| !owing.iter().any(|&other| steps[other].follows(index)))
            .collect()
    }

    /// Starts what is due of a step's calls. Says whether one could not be made, which stops the others.
    fn call_step(&mut self, index: usize, turn: &mut Turn) -> bool {
        let mut scope = self.take_scope(index);
        let has_failed = self.call_units(index, turn, &mut scope);
        self.keep_scope(index, scope);
        has_failed
    }

    fn call_units(&mut self, index: usize, turn: &mut Turn, scope: &mut Option<Scope>) -> bool {
        let is_undoing = self.progress.state == SagaState::Compensating;
        for place in self.units(index) {
            let step = &self.progress[place];
            if !self.needs_a_call(place)
                || step.calling.is_some()
                || step.retry_at.is_some_and(|retry_at| retry_at > turn.now)
            {
                continue;
            }
            match self.prepare_next(place, scope) {
                Ok(call) if self.is_past_within(place, call.phase, turn.now) => {
                    self.run_out_of_time(place, turn.now)
                }
                Ok(call) => match self.intend(call, turn) {
                    true => continue,
                    false => return false,
                },
                Err(failed) if is_undoing => {
                    let reason = self.blame(place, &format!("it cannot be undone: {failed}"));
                    self.halt(place, reason);
                }
                Err(failed) => self.fail(place, &failed.message, turn.now),
            }
            return true;
        }
        false
    }

    pub(super) fn needs_a_call(&self, place: Place) -> bool {
        match self.progress.state {
            SagaState::Compensating => self.owes_compensation(place),
            _ => !self.progress[place].is_finished(),
        }
    }

    pub(super) fn prepare_next(&self, place: Place, scope: &mut Option<Scope>) -> Result<Call, Failed> {
        if self.progress.state == SagaState::Running {
            return self.prepare(place, Phase::Action, scope);
        }
        self.prepare(place, Phase::Compensate, scope).or_else(|failed| {
            // Only the action's answer can supply what the compensation needs.
            let step = &self.progress[place];
            let name = &self.definition.steps[place.step].name;
            if step.doubt && failed.missing_key.as_ref() == Some(name) && step.compensation.count == 0 {
                self.prepare(place, Phase::Action, scope)
            } else {
                Err(failed)
            }
        })
    }

    pub(super) fn is_past_within(&self, place: Place, phase: Phase, now: Timestamp) -> bool {
        let first_at = self.progress[place].made(phase).first_at;
        let limit = first_at.zip(self.definition.steps[place.step].within);
        limit.is_some_and(|(first_at, within)| now > after(first_at, within))
    }

    fn run_out_of_time(&mut self, place: Place, now: Timestamp) {
        let step = &self.progress[place];
        let doubt = step.doubt && !self.definition.steps[place.step].read_only;
        let last = step.error.clone().unwrap_or_default();
        let reason = self.blame(place, &format!("`retry.within` has passed; the last error was: {last}"));
        if self.can_undo() && !doubt { self.undo(reason, now) } else { self.halt(place, reason) }
    }

    fn intend(&mut self, call: Call, turn: &mut Turn) -> bool {
        let is_command = self.endpoint(call.place, call.phase).is_command();
        if !is_command && !(turn.may_call)(&call) {
            return false;
        }
        let definition = &self.definition.steps[call.place.step];
        let step = &mut self.progress[call.place];
        if definition.refusal_is_final && call.phase == Phase::Action {
            let has_computed_url = matches!(
                definition.endpoint(call.phase).map(|endpoint| &endpoint.target),
                Some(Target::Http { url, .. }) if url.expressions().next().is_some()
            );
            step.has_changed_in_doubt |= has_computed_url && step.doubt && !step.action.are_exact;
            step.action.are_exact = has_computed_url;
        }
        let attempts = step.attempts(call.phase);
        attempts.count = attempts.count.saturating_add(1);
        attempts.first_at = definition.within.and(attempts.first_at.or(Some(turn.now)));
        attempts.body.clone_from(&call.body);
        (step.calling, step.called_at, step.retry_at) = (Some(call.phase), Some(turn.now), None);
        step.state = if call.phase == Phase::Action { StepState::Running } else { StepState::Compensating };
        if is_command {
            step.until = Some(after(turn.now, call.timeout));
            turn.next.commands.push(self.command(&call));
            let detail = format!("for the reply to {}", self.call_key(call.place, call.phase));
            self.log(call.place, Entry::new(Happening::Waiting, detail, turn.now));
        } else {
            turn.next.calls.push(call);
        }
        true
    }

    /// For a step that cannot go forward, and made no call in trying.
    fn fail(&mut self, place: Place, error: &str, now: Timestamp) {
        let reason = self.blame(place, error);
        self.progress[place].state = StepState::Failed;
        self.log(place, Entry::new(Happening::Failed, one_line(error), now));
        if self.can_undo() { self.undo(reason, now) } else { self.halt(place, reason) }
    }

    pub(super) fn undo(&mut self, cause: String, now: Timestamp) {
        self.progress.history.push(Entry::new(Happening::Undoing, cause.clone(), now));
        (0..self.progress.steps.len())
            .for_each(|index| self.report_kept_signal(index, "the saga was undone", now));
        let progress = &mut self.progress;
        (progress.state, progress.cause, progress.draining) = (SagaState::Compensating, Some(cause), true);
        progress.output_error = None;
        for place in progress.places(|step| step.items.is_empty()) {
            let step = &mut progress[place];
            (step.retry_at, step.action.allowed_from) = (None, step.action.count);
            step.stuck.take_if(|_| !step.halted);
            step.held_timeout = None;
            if step.state == StepState::Running && step.calling.is_none() {
                let is_wait = step.action.count == 0;
                (step.state, step.until) =
                    (if is_wait { StepState::Skipped } else { StepState::Failed }, None);
            }
        }
    }

    pub(super) fn halt(&mut self, place: Place, reason: String) {
        let step = &mut self.progress[place];
        (step.stuck, step.halted, step.retry_at) = (Some(reason), true, None);
    }

    /// Keeps `error` on the step, and returns it as a reason for the saga.
    pub(super) fn blame(&mut self, place: Place, error: &str) -> String {
        let step = &mut self.progress[place];
        format!("step `{}`: {}", step.name, step.error.insert(one_line(error)))
    }

    pub(super) fn log(&mut self, place: Place, entry: Entry) {
        let step = Some(self.progress[place].name.clone());
        self.progress.history.push(Entry { step, ..entry });
    }

    /// A skipped pivot counts as passed, because the steps after it have no compensation.
    pub fn can_undo(&self) -> bool {
        let pivot = self.definition.pivot().map(|pivot| &self.progress.steps[pivot]);
        let is_past_pivot = pivot.is_some_and(|pivot| pivot.action.count > 0 || pivot.is_finished());
        self.progress.state == SagaState::Running && !is_past_pivot
    }

    pub(crate) fn deadline(&self) -> Option<Timestamp> {
        self.definition
            .deadline
            .filter(|_| self.can_undo())
            .map(|deadline| after(self.run.started_at, deadline + self.progress.deadline_moved_by))
    }

    /// What makes a step's calls: its items, or else the step itself.
    pub(super) fn units(&self, step: usize) -> impl Iterator<Item = Place> + use<> {
        let itself = self.definition.steps[step].for_each.is_none().then_some(step.into());
        (0..self.progress.steps[step].items.len())
            .map(move |item| Place { step, item: Some(item) })
            .chain(itself)
    }

    pub(super) fn owes_compensation(&self, place: Place) -> bool {
        self.progress[place].may_have_effect() && self.definition.steps[place.step].compensate.is_some()
    }

    fn sum_up_items(&mut self) {
        use StepState::*;
        let is_undoing = self.progress.state != SagaState::Running;
        for step in self.progress.steps.iter_mut().filter(|step| !step.items.is_empty()) {
            let any = |state| step.items.iter().any(|item| item.state == state);
            step.state = match () {
                _ if step.items.iter().all(|item| item.is_finished()) => Done,
                _ if any(Compensating)
                    || (any(Compensated) && step.items.iter().any(|item| item.may_have_effect())) =>
                {
                    Compensating
                }
                _ if any(Compensated) => Compensated,
                _ if any(Running) => Running,
                _ if any(Refused) => Refused,
                _ if any(Failed) || is_undoing => Failed,
                _ => Running,
            };
        }
    }

    fn update_stuck(&mut self, now: Timestamp) {
        let progress = &self.progress;
        let worst =
            progress.all().filter(|(_, step)| step.stuck.is_some()).min_by_key(|(_, step)| !step.halted);
        let stuck = match progress.state {
            state if state.has_ended() => None,
            _ if progress.steps.is_empty() => {
                Some(format!("no saga is named `{}`; it begins once a node has that file", self.run.name))
            }
            _ => progress.output_error.clone().or_else(|| worst?.1.stuck.clone()),
        };
        if progress.stuck.is_none() && stuck.is_some() {
            self.progress.history.push(Entry::new(Happening::Stuck, stuck.clone(), now));
        }
        self.progress.stuck = stuck;
    }

    fn wake_at(&self, now: Timestamp, with_retries: bool) -> Option<Timestamp> {
        let is_moving = !self.progress.is_halted();
        let timers = self.progress.all().flat_map(|(_, step)| {
            [
                step.until.filter(|_| is_moving || step.calling.is_some()),
                step.retry_at.filter(|_| is_moving && with_retries),
            ]
        });
        let look_again = self.progress.steps.is_empty().then(|| after(now, DEFINITION_POLL));
        let times = timers.chain([self.deadline(), look_again, self.next_confirmation(now)]).flatten();
        times.filter(|&time| time > now && !self.progress.state.has_ended()).min()
    }
}
