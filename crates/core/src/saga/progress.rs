//! What is stored about a saga. These field names are a storage format.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{environment::Unresolved, limits};

/// The facts of a saga that never change.
#[derive(Debug, Clone)]
pub struct Run {
    pub name: String,
    pub id: String,
    /// Random, so that a reused id never meets the step guard's memory of an earlier saga.
    pub nonce: String,
    pub correlation_id: String,
    pub input: Arc<RawValue>,
    pub started_at: Timestamp,
}

impl Run {
    /// Checks that `bytes` can be a saga's input. No input at all is the empty object.
    pub fn parse_input(bytes: &[u8]) -> Result<Arc<RawValue>, String> {
        if bytes.len() > limits::SAGA_INPUT_BYTES {
            return Err(format!("the input is over the limit of {} bytes", limits::SAGA_INPUT_BYTES));
        }
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let bytes = if bytes.is_empty() { b"{}" } else { bytes };
        parse_json(bytes).map(Arc::from).map_err(|error| format!("the input is not JSON: {error}"))
    }

    /// Spacing and the order of keys do not make another input.
    pub fn has_input(&self, other: &RawValue) -> bool {
        self.input.get() == other.get() || to_value(&self.input) == to_value(other)
    }
}

/// Accepts only JSON that expressions can read later, which is stricter than `RawValue` about depth and escapes.
pub(super) fn parse_json(bytes: &[u8]) -> serde_json::Result<Box<RawValue>> {
    serde_json::from_slice::<serde_json::Value>(bytes)?;
    serde_json::from_slice(bytes)
}

pub(super) fn to_value(raw: &RawValue) -> serde_json::Value {
    serde_json::from_str(raw.get()).unwrap_or_default()
}

pub fn check_id(id: &str) -> Result<(), String> {
    if (1..=limits::SAGA_ID_BYTES).contains(&id.len()) && !id.contains(char::is_control) {
        return Ok(());
    }
    Err(format!("a saga's id has 1 to {} bytes and no control characters", limits::SAGA_ID_BYTES))
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SagaState {
    #[default]
    Running,
    Compensating,
    Completed,
    Compensated,
}

impl SagaState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Compensating => "compensating",
            Self::Completed => "completed",
            Self::Compensated => "compensated",
        }
    }

    pub fn has_ended(self) -> bool {
        matches!(self, Self::Completed | Self::Compensated)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepState {
    #[default]
    Pending,
    Running,
    Done,
    Skipped,
    Refused,
    Failed,
    Compensating,
    Compensated,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Action,
    Compensate,
}

impl Phase {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Action => "action",
            Self::Compensate => "compensate",
        }
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub state: SagaState,
    /// Why it is being undone.
    #[serde(skip_serializing_if = "is_default")]
    pub cause: Option<String>,
    /// Why it needs an operator.
    #[serde(skip_serializing_if = "is_default")]
    pub stuck: Option<String>,
    /// A stuck saga keeps retrying, unless this is set.
    #[serde(skip_serializing_if = "is_default")]
    pub halted: bool,
    pub steps: Vec<StepProgress>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StepProgress {
    pub name: String,
    pub state: StepState,
    #[serde(skip_serializing_if = "is_default")]
    pub action: Attempts,
    #[serde(skip_serializing_if = "is_default")]
    pub compensation: Attempts,
    /// The intent: a call that may have left, and whose outcome is not recorded yet.
    #[serde(skip_serializing_if = "is_default")]
    pub calling: Option<Phase>,
    /// An action may have taken effect, or may yet.
    #[serde(skip_serializing_if = "is_default")]
    pub doubt: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub retry_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "is_default")]
    pub error: Option<String>,
}

/// The calls of one phase of a step.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Attempts {
    pub count: u32,
    /// The `count` at which the present allowance of attempts began.
    #[serde(skip_serializing_if = "is_default")]
    pub allowed_from: u32,
    /// Kept only where `retry.within` needs it.
    #[serde(skip_serializing_if = "is_default")]
    pub first_at: Option<Timestamp>,
    /// A computed body is kept while it may be sent again, since CEL walks a map in no fixed order.
    #[serde(skip_serializing_if = "is_default")]
    pub body: Option<Unresolved>,
}

impl StepProgress {
    pub(super) fn attempts(&mut self, phase: Phase) -> &mut Attempts {
        match phase {
            Phase::Action => &mut self.action,
            Phase::Compensate => &mut self.compensation,
        }
    }
}
