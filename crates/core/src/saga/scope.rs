//! What a saga's expressions can name.

use serde_json::{Map, Value as Json, json};

use super::{
    endpoint::Endpoint,
    machine::Saga,
    progress::{Phase, Place, StepProgress, StepState, to_value},
};
use crate::expression::Scope;

/// `None` unless the action has been answered as done. An answer that is not JSON is null.
fn output_of(step: &StepProgress) -> Option<Json> {
    let was_done = step.state == StepState::Done || (step.state == StepState::Compensating && !step.doubt);
    step.output.as_deref().map(to_value).or(was_done.then_some(Json::Null))
}

impl Saga {
    pub(super) fn scope(&self) -> Scope {
        self.scope_of(|_| true)
    }

    /// Leaves out what no call of the step can name, since the input and the outputs may be large.
    pub(super) fn scope_for_calls(&self, step: usize) -> Scope {
        let endpoints =
            [Phase::Action, Phase::Compensate].map(|phase| self.definition.steps[step].endpoint(phase));
        let expressions = || endpoints.into_iter().flatten().flat_map(Endpoint::expressions);
        self.scope_of(|name| expressions().any(|expression| expression.source().contains(name)))
    }

    fn scope_of(&self, is_wanted: impl Fn(&str) -> bool) -> Scope {
        let values: [(_, &dyn Fn() -> Json); 3] = [
            ("input", &|| to_value(&self.run.input)),
            ("steps", &|| self.outputs(None).into()),
            ("saga", &|| json!({"name": self.run.name, "id": self.run.id})),
        ];
        Scope::new(
            values.into_iter().filter(|(name, _)| is_wanted(name)).map(|(name, value)| (name, value())),
        )
    }

    /// Adds the names of one call.
    pub(super) fn focus(&self, scope: &mut Scope, place: Place, phase: Phase) {
        scope.set("call", json!({"key": self.call_key(place, phase)}));
        if let Some(item) = &self.progress[place].item {
            scope.set("item", to_value(item));
            scope.set("index", json!(place.item));
            if phase == Phase::Compensate {
                scope.set("steps", self.outputs(Some(place)).into());
            }
        }
    }

    /// By name. A step with `for_each` has the list of its items' outputs, but to one of them only that item's.
    pub(super) fn outputs(&self, seen_from: Option<Place>) -> Map<String, Json> {
        let outputs = self.progress.steps.iter().enumerate().filter_map(|(index, step)| {
            let output = match seen_from.filter(|place| place.step == index) {
                Some(place) => output_of(&self.progress[place]),
                None if self.definition.steps[index].for_each.is_none() => output_of(step),
                None if step.items.is_empty() && step.state != StepState::Done => None,
                None => step.items.iter().map(output_of).collect(),
            };
            Some((step.name.clone(), output?))
        });
        outputs.collect()
    }
}
