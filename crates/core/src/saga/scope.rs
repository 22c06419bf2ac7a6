//! What a saga's expressions can name.

use std::collections::BTreeMap;

use super::{
    endpoint::Endpoint,
    machine::Saga,
    progress::{Phase, Place, StepProgress, StepState},
};
use crate::{expression::Scope, json::Json};

/// `None` unless the action has been answered as done. An answer that is not JSON is null.
fn output_of(step: &StepProgress) -> Option<Json> {
    let was_done = step.state == StepState::Done || (step.state == StepState::Compensating && !step.doubt);
    let none = if step.is_output_lost { Json::Lost } else { Json::Null };
    step.output.as_deref().map(Json::from_raw).or(was_done.then_some(none))
}

/// Why an expression may not find what it expects in the output of the step, or of one of its items.
fn what_is_lacking(whole: &StepProgress) -> Option<String> {
    let reason = |step: &StepProgress| match &step.output_note {
        Some(note) => Some(format!("in the step `{}` {note}", step.name)),
        None => (step.state == StepState::Done && step.items.is_empty() && step.output.is_none())
            .then(|| format!("the step `{}` has no output", step.name)),
    };
    whole.items.iter().chain([whole]).find_map(reason)
}

impl Saga {
    pub(super) fn scope(&self) -> Scope {
        self.scope_of(|_| true)
    }

    /// Leaves out what no call of the step can name, since the input and the outputs may be large.
    pub(super) fn scope_for_calls(&self, step: usize) -> Scope {
        let endpoints =
            [Phase::Action, Phase::Compensate].map(|phase| self.definition.steps[step].endpoint(phase));
        let expressions = || {
            endpoints
                .into_iter()
                .flatten()
                .flat_map(Endpoint::expressions)
                .chain(self.definition.steps[step].timeout.expressions())
        };
        self.scope_of(|name| expressions().any(|expression| expression.source().contains(name)))
    }

    fn scope_of(&self, is_wanted: impl Fn(&str) -> bool) -> Scope {
        let values: [(_, &dyn Fn() -> Json); 3] = [
            ("input", &|| Json::from_raw(&self.run.input)),
            ("steps", &|| Json::Object(self.outputs(None))),
            ("saga", &|| {
                Json::object([("name", self.run.name.as_str().into()), ("id", self.run.id.as_str().into())])
            }),
        ];
        let wanted = values.into_iter().filter(|(name, _)| is_wanted(name));
        let mut scope = Scope::new(wanted.map(|(name, value)| (name, value())));
        if is_wanted("steps") {
            scope.lacking = self.lacking_outputs();
        }
        scope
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
                scope.set("steps", Json::Object(self.outputs(Some(place))));
            }
        }
    }

    /// By name. A step with `for_each` has the list of its items' outputs, but to one of them only that item's.
    pub(super) fn outputs(&self, seen_from: Option<Place>) -> BTreeMap<String, Json> {
        let outputs = self.progress.steps.iter().enumerate().filter_map(|(index, step)| {
            let output = match seen_from.filter(|place| place.step == index) {
                Some(place) => output_of(&self.progress[place]),
                None if self.definition.steps[index].for_each.is_none() => output_of(step),
                None if step.items.is_empty() && step.state != StepState::Done => None,
                None => step.items.iter().map(output_of).collect::<Option<_>>().map(Json::Array),
            };
            Some((step.name.clone(), output?))
        });
        outputs.collect()
    }
}
