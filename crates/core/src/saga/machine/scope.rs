//! What a saga's expressions can name.

use std::collections::BTreeMap;

use super::saga::{Saga, States};
use crate::{
    expression::{Scope, may_parse},
    json::Json,
    saga::{
        place::{Phase, Place},
        state::{StepProgress, StepState},
    },
};

/// `None` unless the action has been answered as done. An answer that is not JSON is null.
fn output_of(step: &StepProgress) -> Option<Json> {
    let was_done = step.state == StepState::Done || (step.state == StepState::Compensating && !step.doubt);
    let none = if step.is_output_lost { Json::Lost } else { Json::Null };
    step.output
        .as_deref()
        .filter(|output| may_parse(output.get().len()))
        .map(Json::from_raw)
        .or(was_done.then_some(none))
}

/// Why an expression may not find what it expects in the output of the step, or of one of its items.
fn what_is_lacking(whole: &StepProgress) -> Option<String> {
    let reason = |step: &StepProgress| match &step.output_note {
        Some(note) => Some(format!("in the step `{}` {note}", step.name)),
        None => (step.state == StepState::Done && step.items.is_empty() && step.output.is_none())
            .then(|| format!("the step `{}` has no output", step.name)),
    };
    whole.with_items().find_map(reason)
}

impl Saga {
    pub(super) fn scope(&self) -> Scope {
        self.scope_of(true, |_| true)
    }

    /// Leaves out what no call of the step can name, since the input and the outputs may be large.
    pub(super) fn scope_for_calls(&self, step: usize) -> Scope {
        let mut expressions = self.definition.steps[step].call_expressions();
        let reads_input = expressions.any(|expression| expression.source().contains("input"));
        self.scope_of(reads_input, |other| self.may_read(step, other))
    }

    fn may_read(&self, step: usize, other: &str) -> bool {
        self.definition.steps[step].call_expressions().any(|expression| expression.may_read_step(other))
    }

    fn scope_of(&self, reads_input: bool, reads_step: impl Fn(&str) -> bool) -> Scope {
        let saga =
            Json::object([("name", self.run.name.as_str().into()), ("id", self.run.id.as_str().into())]);
        let input = Some(&self.run.input).filter(|input| reads_input && may_parse(input.get().len()));
        let values = [("saga", saga), ("steps", Json::Object(self.outputs(None, reads_step)))];
        let mut scope =
            Scope::new(values.into_iter().chain(input.map(|input| ("input", Json::from_raw(input)))));
        scope.lacking = self.lacking_outputs();
        scope
    }

    fn states(&self) -> States {
        (self.progress.state, self.progress.steps.iter().map(|step| step.state).collect())
    }

    /// The one that was kept for the step's calls, if it still holds.
    pub(super) fn take_scope(&self, step: usize) -> Option<Scope> {
        let (states, mut scope) = self.scopes.all().remove(&step)?;
        scope.lacking = self.lacking_outputs();
        (states == self.states()).then_some(scope)
    }

    pub(super) fn keep_scope(&self, step: usize, scope: Option<Scope>) {
        if let Some(scope) = scope.filter(|_| self.definition.steps[step].for_each.is_some()) {
            let mut kept = self.scopes.all();
            let states = self.states();
            kept.retain(|_, (made_in, _)| *made_in == states);
            kept.insert(step, (states, scope));
        }
    }

    /// By the name of the step.
    pub(super) fn lacking_outputs(&self) -> Vec<(String, String)> {
        self.progress
            .steps
            .iter()
            .filter_map(|step| Some((step.name.clone(), what_is_lacking(step)?)))
            .collect()
    }

    /// Adds the names of one call.
    pub(super) fn focus(&self, scope: &mut Scope, place: Place, phase: Phase) {
        scope.set("call", Json::object([("key", Json::String(self.idempotency_key(place, phase)))]));
        if let Some(item) = &self.progress[place].item {
            scope.set("item", Json::from_raw(item));
            scope.set("index", (place.item.unwrap_or_default() as i64).into());
            if phase == Phase::Compensate {
                scope.set(
                    "steps",
                    Json::Object(self.outputs(Some(place), |other| self.may_read(place.step, other))),
                );
            }
        }
    }

    /// By name. A step with `for_each` has the list of its items' outputs, but to one of them only that item's.
    pub(super) fn outputs(
        &self,
        seen_from: Option<Place>,
        is_wanted: impl Fn(&str) -> bool,
    ) -> BTreeMap<String, Json> {
        let wanted = self.progress.steps.iter().enumerate().filter(|(_, step)| is_wanted(&step.name));
        let outputs = wanted.filter_map(|(index, step)| {
            let output = match seen_from.filter(|place| place.step == index) {
                Some(place) => output_of(&self.progress[place]),
                None if self.definition.steps[index].for_each.is_none() => output_of(step),
                None if step.items.is_empty() && step.state != StepState::Done => None,
                None => step.items.iter().map(|item| output_of(item)).collect::<Option<_>>().map(Json::Array),
            };
            Some((step.name.clone(), output?))
        });
        outputs.collect()
    }
}
