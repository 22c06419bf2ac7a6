use std::{collections::BTreeMap, fmt};

use estorno_core::{
    saga::{self, Invocation},
    text::normalized,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, value::RawValue};

use crate::{Answer, Phase, SagaCall};

/// What a step's function is given.
#[derive(Debug)]
#[non_exhaustive]
pub struct Context<I> {
    /// The saga's.
    pub input: I,
    /// Which call this is. Its `step_id` and `phase` make a key that is the same for every retry.
    pub call: SagaCall<()>,
    item: Option<Box<RawValue>>,
    outputs: BTreeMap<String, estorno_core::error::Result<Box<RawValue>>>,
}

impl<I: DeserializeOwned> Context<I> {
    pub(super) fn new(
        Invocation { run, step, step_id, phase, in_doubt, item, outputs, .. }: Invocation,
    ) -> Result<Self, StepError> {
        let input = serde_json::from_str(run.input.get()).map_err(|error| {
            let cause = format!("the input is not what the function takes: {error}");
            // An earlier version of the function may have read it, and a refusal could clear that doubt.
            if in_doubt { StepError::failed(cause) } else { StepError::refused(cause) }
        })?;
        let phase = if phase == saga::Phase::Action { Phase::Action } else { Phase::Compensate };
        let call = SagaCall {
            step_id,
            phase,
            saga: run.name,
            saga_id: run.id,
            step,
            correlation_id: run.correlation_id,
            body: (),
        };
        Ok(Self { input, call, item, outputs })
    }
}

impl<I> Context<I> {
    /// The output of a step that this one comes after. One with `for_each` has a list. One that was skipped has
    /// none, so read it as an `Option`.
    pub fn output<T: DeserializeOwned>(&self, step: &str) -> Result<T, StepError> {
        let unreadable = |cause: &dyn fmt::Display| {
            StepError::failed(format!("cannot read the output of `{step}`: {cause}"))
        };
        let output = match self.outputs.get(&normalized(step)) {
            Some(kept) => kept.as_ref().map_err(|reason| unreadable(reason))?,
            None => RawValue::NULL,
        };
        serde_json::from_str(output.get()).map_err(|error| unreadable(&error))
    }

    /// This call's item, in a step with [`for_each`](super::Step::for_each).
    pub fn item<T: DeserializeOwned>(&self) -> Result<T, StepError> {
        let item = self.item.as_deref().ok_or_else(|| StepError::failed("this step has no `for_each`"))?;
        serde_json::from_str(item.get())
            .map_err(|error| StepError::failed(format!("cannot read the item: {error}")))
    }

    pub(super) fn own_output<T: DeserializeOwned>(&self) -> Result<Option<T>, StepError> {
        self.outputs.contains_key(&self.call.step).then(|| self.output(&self.call.step)).transpose()
    }
}

/// Why a function did not finish. `?` turns any error into a [failure](Self::failed).
#[derive(Debug)]
pub struct StepError {
    pub(super) is_refusal: bool,
    pub(super) message: String,
}

impl StepError {
    /// The action had no effect, and the saga is undone. A compensation cannot be refused, so it is retried.
    pub fn refused(reason: impl fmt::Display) -> Self {
        Self { is_refusal: true, message: reason.to_string() }
    }

    /// The call may have had an effect, and is retried. A panic and a timeout count as this.
    pub fn failed(cause: impl fmt::Display) -> Self {
        Self { is_refusal: false, message: format!("{cause:#}") }
    }
}

impl fmt::Display for StepError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl<E: std::error::Error> From<E> for StepError {
    fn from(error: E) -> Self {
        Self::failed(error)
    }
}

impl Answer {
    /// What a step's function returns for this answer of [`guard_step`](crate::guard_step).
    pub fn into_result<O: DeserializeOwned>(self) -> Result<O, StepError> {
        match self.status {
            // The guard's answer where there is nothing to undo, which must be readable as `()`.
            200..300 if self.body == "{}" => {
                Ok(serde_json::from_str("{}").or_else(|_| O::deserialize(Value::Null))?)
            }
            200..300 => Ok(serde_json::from_str(&self.body)?),
            _ => Err(StepError::refused(self.body)),
        }
    }
}
