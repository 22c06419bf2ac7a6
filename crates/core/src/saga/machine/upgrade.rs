//! Moving a running saga to another definition.

use std::sync::Arc;

use jiff::Timestamp;

use super::saga::Saga;
use crate::{
    error::Result,
    invalid,
    saga::{
        definition::{Definition, Endpoint, Step, Target, Work},
        place::Phase,
        state::{Happening, SagaState, StepProgress, StepState, Unfit},
    },
};

impl Saga {
    /// Says why `upgrade` would refuse this saga, if it would.
    pub fn check_upgrade(&self, new: &Arc<Definition>, now: Timestamp) -> Result<(), Unfit> {
        self.clone().upgrade(new, now).map(drop)
    }

    /// Steps that have not begun may change freely.
    pub(super) fn upgrade(&mut self, new: &Arc<Definition>, now: Timestamp) -> Result<Happening, Unfit> {
        // One that has no definition yet takes the present one when it begins.
        if new.hash == self.definition.hash || self.definition.steps.is_empty() {
            return Ok(Happening::Repeated);
        }
        let mut upgraded = self.clone();
        upgraded
            .take_definition(new)
            .map_err(|why| Unfit::Late(format!("it does not fit the new file: {why}")))?;
        let is_overdue = |saga: &Self| saga.deadline().is_some_and(|deadline| deadline <= now);
        if is_overdue(&upgraded) && !is_overdue(self) {
            return Err(Unfit::Late(
                "the new file's `deadline` has passed for it, so it would be undone".to_owned(),
            ));
        }
        *self = upgraded;
        let is_running = self.progress.state == SagaState::Running;
        self.release_halts(|step| step.has_failed_expression(is_running));
        for place in self.progress.places(|step| step.retry_at.is_some()) {
            self.progress[place].retry_at = None;
        }
        Ok(Happening::Done)
    }

    fn take_definition(&mut self, new: &Arc<Definition>) -> Result<()> {
        if new.functions().next().is_some() != self.definition.functions().next().is_some() {
            return Err(invalid!("only one of the two is defined in Rust"));
        }
        let mut steps = Self::begin(self.run.clone(), new.clone()).progress.steps;
        for (index, (old, mut progress)) in
            self.definition.steps.iter().zip(self.progress.steps.clone()).enumerate()
        {
            if has_begun(&progress) {
                self.check_fit(index, new)
                    .map_err(|why| invalid!("the step `{}` has begun, and {why}", old.name))?;
                adapt_calls(&mut progress, old, &new.steps[index]);
                steps[index] = progress;
            } else if let Some((kept, name)) = progress.signal.zip(old.awaited_signal()) {
                let is_alike = |step: &Step| {
                    step.signal()
                        .zip(old.signal())
                        .is_some_and(|(a, b)| (&a.name, &a.refused_when) == (&b.name, &b.refused_when))
                };
                let at = new.steps.iter().position(is_alike).ok_or_else(|| {
                    invalid!(
                        "the signal `{name}` has come, and no step waits for it with the same `refused_when`"
                    )
                })?;
                steps[at].signal = Some(kept);
            }
        }
        self.progress.steps = steps;
        self.progress.takes_replies |= new.takes_replies();
        self.definition = new.clone();
        Ok(())
    }

    /// For a step that has begun.
    fn check_fit(&self, index: usize, new: &Definition) -> Result<()> {
        let old = &self.definition.steps[index];
        let progress = &self.progress.steps[index];
        // A call's `Saga-Step-Id` holds the step's position, and the step guard knows the step by that.
        let step = match new.steps.iter().position(|step| step.name == old.name) {
            Some(at) if at == index => &new.steps[at],
            Some(at) => return Err(invalid!("it has moved from position {} to {}", index + 1, at + 1)),
            None => return Err(invalid!("it is gone")),
        };
        let has_finished =
            |name: &str| self.progress.steps.iter().any(|step| step.name == name && step.is_finished());
        let was_before = |name: &str| {
            self.definition
                .steps
                .iter()
                .enumerate()
                .any(|(other, step)| step.name == name && old.follows(other))
        };
        let mut earlier = new.steps.iter().enumerate().filter(|(other, _)| step.follows(*other));
        if let Some((_, missed)) =
            earlier.find(|(_, step)| !has_finished(&step.name) && !was_before(&step.name))
        {
            return Err(invalid!("it would come after `{}`, which has not run", missed.name));
        }
        let any_call = |holds: fn(&StepProgress) -> bool| progress.with_items().any(holds);
        let is_undoing = any_call(|call| call.compensation.count > 0);
        if kind_of(old) != kind_of(step)
            || (is_undoing && old.compensate.as_ref().map(reach) != step.compensate.as_ref().map(reach))
        {
            Err(invalid!("it is another kind of step"))
        } else if old.for_each != step.for_each
            && !progress.is_finished()
            && self.progress.state == SagaState::Running
        {
            Err(invalid!("its `for_each` has changed, though some of its items have been called"))
        } else if old.compensate.is_some()
            && step.compensate.is_none()
            && any_call(|call| call.may_have_effect() || call.calling.is_some())
        {
            Err(invalid!("it has lost its `compensate`"))
        } else {
            Ok(())
        }
    }
}

/// A step whose expression failed before its first call has left no trace.
fn has_begun(step: &StepProgress) -> bool {
    if !step.items.is_empty() {
        return step.items.iter().any(|item| has_begun(item));
    }
    let is_untried = step.state == StepState::Failed && step.halted && step.action.count == 0;
    step.state != StepState::Pending && !is_untried
}

/// What a step's stored progress takes for granted.
#[derive(PartialEq)]
enum Kind<'a> {
    Call { has_items: bool, reach: Reach },
    Signal(&'a str),
    Sleep,
}

/// How a call travels, and whether its answer comes by callback.
type Reach = (std::mem::Discriminant<Target>, bool);

fn reach(endpoint: &Endpoint) -> Reach {
    (std::mem::discriminant(&endpoint.target), endpoint.callback().is_some())
}

fn kind_of(step: &Step) -> Kind<'_> {
    match &step.work {
        Work::Call(action) => Kind::Call { has_items: step.for_each.is_some(), reach: reach(action) },
        Work::Signal(signal) => Kind::Signal(&signal.name),
        Work::Sleep(_) => Kind::Sleep,
    }
}

fn adapt_calls(progress: &mut StepProgress, old: &Step, new: &Step) {
    progress.items.iter_mut().for_each(|item| adapt_calls(Arc::make_mut(item), old, new));
    for phase in [Phase::Action, Phase::Compensate] {
        let Some((old, new)) = old.endpoint(phase).zip(new.endpoint(phase)) else { continue };
        if old.body != new.body {
            progress.attempts(phase).body = None;
        }
        let may_land = progress.doubt || progress.calling == Some(Phase::Action);
        if (&old.target, &old.body) == (&new.target, &new.body) {
            continue;
        }
        progress.has_changed_in_doubt |= phase == Phase::Action && may_land;
        // A participant that has stored its refusal under the old key would refuse another request with that key.
        let attempts = progress.attempts(phase);
        if attempts.turned_down == attempts.count && !new.is_command() && new.callback().is_none() {
            attempts.renewed_at = attempts.count;
        }
    }
}
