//! What an operator can do to a saga that has not ended.

use jiff::Timestamp;
use serde_json::value::RawValue;

use super::saga::Saga;
use crate::{
    saga::{
        place::{Phase, Place},
        state::{Resolution, SagaState, StepProgress, StepState, Unfit},
    },
    text::{hint, normalized, one_line},
};

impl Saga {
    pub(super) fn retry(&mut self, now: Timestamp) {
        for place in self.progress.places(|step| step.calling.is_some() && !step.is_in_flight()) {
            // A retry gets a fresh allowance. Without one, a retry of the last attempt would undo the saga.
            if self.progress.state == SagaState::Running {
                let action = &mut self.progress[place].action;
                action.allowed_from = action.count;
            }
            self.give_up_on_reply(place, "an operator ended the wait for the reply", now);
        }
        self.release_halts(|_| true);
        for place in self.progress.places(|step| step.retry_at.is_some()) {
            self.progress[place].retry_at = None;
        }
    }

    /// A retry would repeat a call that may have taken effect, and whose key its participant may have forgotten.
    pub fn may_act_twice_on_retry(&self, now: Timestamp) -> bool {
        let halted = self.progress.all().filter(|(_, step)| step.halted);
        halted.flat_map(|unit| [(unit, Phase::Action), (unit, Phase::Compensate)]).any(
            |((place, step), phase)| {
                let is_current = (phase == Phase::Compensate) == (step.compensation.count > 0);
                let made = step.made(phase);
                let may_have_acted =
                    made.count > made.turned_down && !self.definition.steps[place.step].read_only;
                is_current && may_have_acted && self.is_past_within(place, phase, now)
            },
        )
    }

    /// What the saga does next, in a sentence.
    pub(super) fn outlook(mut self, now: Timestamp) -> String {
        self.next(now, |_| false);
        let calls = self.upcoming_calls(now).into_iter().map(|call| match call.phase {
            Phase::Action => format!("the action of `{}`", call.step),
            Phase::Compensate => format!("the compensation of `{}`", call.step),
        });
        let calls = Vec::from_iter(calls).join(", ");
        match (self.progress.state, &self.progress.stuck) {
            (state, _) if state.has_ended() => {
                format!("The saga ends as {}, with no more calls.", state.as_str())
            }
            (_, Some(reason)) if self.progress.is_halted() => format!("The saga stays stuck: {reason}"),
            _ if calls.is_empty() => "The saga goes on waiting.".to_owned(),
            _ => format!("Next it calls {calls}."),
        }
    }

    pub(super) fn release_halts(&mut self, chosen: impl Fn(&StepProgress) -> bool) {
        self.progress.output_error = None;
        for place in self.progress.places(|step| step.halted && chosen(step)) {
            let step = &mut self.progress[place];
            step.clear_trouble();
            (step.action.first_at, step.compensation.first_at) = (None, None);
            if step.state == StepState::Failed && step.action.count == 0 {
                step.state = StepState::Pending;
            }
        }
    }

    pub(super) fn abort(&mut self, note: Option<&str>, now: Timestamp) -> Result<(), Unfit> {
        let is_running = self.progress.state == SagaState::Running;
        if is_running && !self.can_undo() {
            return Err(Unfit::Late("the saga is past its pivot, so it can only go forward".to_owned()));
        }
        // A compensation has a key and a `retry.within` of its own, so what halted the action does not bar it.
        for place in self.progress.places(|step| step.halted) {
            self.progress[place].clear_trouble();
        }
        if is_running {
            self.undo(note.map_or("aborted".to_owned(), |note| format!("aborted: {note}")), now);
        }
        Ok(())
    }

    /// A step or an item by its name. The name of a step with items means those of them that are stuck.
    pub(super) fn named(&self, name: &str) -> Result<Vec<Place>, Unfit> {
        let name = &normalized(name);
        let Some((place, step)) = self.progress.all().find(|(_, step)| step.name == *name) else {
            let hint = hint(name, self.progress.steps.iter().map(|step| step.name.as_str()));
            return Err(Unfit::Invalid(format!("the saga has no step `{}`; {hint}", one_line(name))));
        };
        if step.items.is_empty() {
            return Ok(vec![place]);
        }
        let stuck: Vec<_> =
            self.units(place.step).filter(|&item| self.progress[item].stuck.is_some()).collect();
        let none = || Unfit::Late(format!("no item of `{name}` is stuck; name one, as in `{name}[0]`"));
        if stuck.is_empty() { Err(none()) } else { Ok(stuck) }
    }

    pub(super) fn resolve(
        &mut self,
        step: Option<&str>,
        resolution: Resolution,
        output: Option<Box<RawValue>>,
        untried: bool,
        now: Timestamp,
    ) -> Result<(), Unfit> {
        let Some(name) = step else {
            if self.progress.output_error.is_none() || resolution != Resolution::Done {
                return Err(Unfit::Invalid("name the step to resolve".to_owned()));
            }
            self.progress.output = Some(output.unwrap_or_else(|| RawValue::NULL.to_owned()));
            self.progress.output_error = None;
            return Ok(());
        };
        let places = self.named(name)?;
        let is_running = self.progress.state == SagaState::Running;
        for &place in &places {
            let objection = self.objection(place, resolution, output.is_some(), untried);
            objection
                .map_or(Ok(()), |why| Err(Unfit::Late(format!("`{}` {why}", self.progress[place].name))))?;
        }
        for place in places {
            let step = &mut self.progress[place];
            step.clear_trouble();
            (step.calling, step.called_at, step.until, step.doubt) = (None, None, None, false);
            match resolution {
                Resolution::Done => {
                    step.error = None;
                    step.finish_with(output.clone(), None, false);
                }
                Resolution::Refused => step.state = StepState::Refused,
                Resolution::Compensated => step.state = StepState::Compensated,
            }
        }
        if resolution == Resolution::Refused && self.progress.state == SagaState::Running {
            self.undo(format!("step `{name}`: resolved as refused"), now);
        }
        // Expressions that lacked this output get another try. One that still fails halts the saga again.
        self.release_halts(|step| step.has_failed_expression(is_running));
        Ok(())
    }

    /// Why the step cannot be so, if it cannot.
    fn objection(
        &self,
        place: Place,
        resolution: Resolution,
        has_output: bool,
        untried: bool,
    ) -> Option<&'static str> {
        let (step, definition): (&StepProgress, _) =
            (&self.progress[place], &self.definition.steps[place.step]);
        let is_running = self.progress.state == SagaState::Running;
        let is_open = step.doubt || step.calling == Some(Phase::Action);
        let is_waiting = step.state == StepState::Running && definition.endpoint(Phase::Action).is_none();
        Some(match resolution {
            _ if step.state == StepState::Pending => "has not begun",
            _ if matches!(step.state, StepState::Skipped | StepState::Compensated) => {
                "has no effect to settle"
            }
            Resolution::Done if step.compensation.count > 0 => {
                "is being undone: resolve it as compensated, once it is"
            }
            Resolution::Done
                if step.state == StepState::Done && !(has_output && self.progress.is_halted()) =>
            {
                "is done already"
            }
            Resolution::Done if !is_running && !is_open && step.state != StepState::Done => {
                "has no effect to settle"
            }
            Resolution::Done
                if !untried && step.state != StepState::Done && step.action.count == 0 && !is_waiting =>
            {
                "was never tried, and resolving it as done would skip it for good. To have it run, resolve the step \
                 whose output it lacks, with that output, or correct the file and upgrade. If you did its work by hand, \
                 tick the console's box, or add `--untried`, or `untried` over HTTP"
            }
            Resolution::Refused if !is_open && step.may_have_effect() => "is known to have taken effect",
            Resolution::Refused if is_running && !definition.pivot && !self.can_undo() => {
                "is past the pivot, so it can only be resolved as done"
            }
            Resolution::Compensated if is_running && !self.can_undo() => {
                "is not being undone, and the saga is past its pivot"
            }
            Resolution::Compensated if is_running => {
                "is not being undone: abort the saga first, or resolve it as refused"
            }
            Resolution::Compensated if !is_open && !step.may_have_effect() => "has no effect to settle",
            _ => return None,
        })
    }
}
