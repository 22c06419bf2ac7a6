use std::{marker::PhantomData, sync::Arc, time::Duration};

use estorno_core::saga::{Outcome, Response};
use estorno_engine::orchestrator::Function;
use serde::{Serialize, de::DeserializeOwned};
use toml::{Table, Value};

use super::{Context, StepError, duration_text};
use crate::Error;

/// A step of a saga with the input `I`, whose output is `O`. Each setting means what its key does in a saga file.
#[must_use = "a step does nothing until a saga has it"]
pub struct Step<I, O> {
    pub(super) settings: Table,
    pub(super) functions: Vec<(String, Function)>,
    types: PhantomData<fn(I) -> O>,
}

fn erase<I, T, F>(function: impl Fn(Context<I>) -> Result<F, StepError> + Send + Sync + 'static) -> Function
where
    I: DeserializeOwned,
    T: Serialize,
    F: Future<Output = Result<T, StepError>> + Send + 'static,
{
    Arc::new(move |invocation| {
        let called = Context::new(invocation).and_then(&function);
        Box::pin(async move {
            let body = async { Ok::<_, StepError>(serde_json::to_vec(&called?.await?)?) };
            match body.await {
                Ok(body) => Outcome::Answered(Response::done(body)),
                Err(error) if error.is_refusal => Outcome::Refused(error.message),
                Err(error) => Outcome::Unanswered(error.message),
            }
        })
    })
}

impl<I> Step<I, serde_json::Value> {
    /// Any other kind of step: HTTP, a message, a signal or a sleep. `text` is what follows `[[step]]` in a file.
    pub fn from_toml(text: &str) -> Result<Self, Error> {
        let settings = text.parse().map_err(|error: toml::de::Error| {
            Error::Invalid(format!("a step is not TOML: {}", error.message()))
        })?;
        Ok(Self { settings, functions: Vec::new(), types: PhantomData })
    }
}

impl<I: DeserializeOwned + 'static, O: Serialize + DeserializeOwned + 'static> Step<I, O> {
    /// An input that is not an `I` refuses the step. If an earlier attempt is in doubt, it fails this one instead.
    pub fn new<F>(name: &str, action: impl Fn(Context<I>) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<O, StepError>> + Send + 'static,
    {
        let step = Self { settings: Table::new(), functions: Vec::new(), types: PhantomData };
        step.set("name", name).call("action", erase(move |context| Ok(action(context))))
    }

    /// It gets the action's output, or `None` if the action is in doubt: it may have taken effect, or may yet.
    pub fn compensate<F>(self, undo: impl Fn(Context<I>, Option<O>) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), StepError>> + Send + 'static,
    {
        self.call(
            "compensate",
            erase(move |context| context.own_output().map(|output| undo(context, output))),
        )
    }

    fn call(mut self, phase: &str, function: Function) -> Self {
        let name =
            format!("{}/{phase}", self.settings.get("name").and_then(Value::as_str).unwrap_or_default());
        self.functions.push((name.clone(), function));
        self.set(phase, Table::from_iter([("function".into(), name.into())]))
    }
}

impl<I, O> Step<I, O> {
    fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.settings.insert(key.into(), value.into());
        self
    }

    fn set_retry(mut self, key: &str, value: impl Into<Value>) -> Self {
        if let Value::Table(retry) = self.settings.entry("retry").or_insert(Table::new().into()) {
            retry.insert(key.into(), value.into());
        }
        self
    }

    /// The steps that it comes after. With none, it starts with the saga.
    pub fn after(self, steps: &[&str]) -> Self {
        self.set("after", steps.to_vec())
    }

    /// An expression. If it is false, the step is skipped.
    pub fn when(self, expression: &str) -> Self {
        self.set("when", expression)
    }

    /// An expression that gives a list. Each [item](Context::item) is called, and undone, on its own.
    pub fn for_each(self, expression: &str) -> Self {
        self.set("for_each", expression)
    }

    /// It changes nothing, so it needs no compensation.
    pub fn read_only(self) -> Self {
        self.set("read_only", true)
    }

    /// The point of no return.
    pub fn pivot(self) -> Self {
        self.set("pivot", true)
    }

    /// The action remembers a refusal, as the step guard does.
    pub fn refusal_is_final(self) -> Self {
        self.set("refusal_is_final", true)
    }

    /// For one attempt, whose future is then dropped. The default is 10 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.set("timeout", duration_text(timeout))
    }

    /// The default is 10.
    pub fn attempts(self, attempts: u32) -> Self {
        self.set_retry("attempts", attempts)
    }

    /// The wait after the first failure, and the most that it doubles to. The defaults are 200 ms and 30 s.
    pub fn backoff(self, first: Duration, most: Duration) -> Self {
        self.set_retry("backoff", duration_text(first)).set_retry("max_backoff", duration_text(most))
    }

    /// No call is made later than this after the first.
    pub fn within(self, within: Duration) -> Self {
        self.set_retry("within", duration_text(within))
    }
}
