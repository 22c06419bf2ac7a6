//! A saga as the API and the commands show it.

use estorno_core::saga::{SagaState, StepProgress, StepState};
use estorno_store::StoredSaga;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::value::RawValue;

#[derive(Serialize, utoipa::ToSchema)]
#[schema(as = Saga)]
pub struct SagaView<'a> {
    pub name: &'a str,
    pub id: &'a str,
    pub state: SagaState,
    pub stuck: bool,
    pub stuck_reason: Option<&'a str>,
    /// Why it is being undone.
    pub cause: Option<&'a str>,
    pub correlation_id: &'a str,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    /// A participant has no room for its next call yet.
    pub queued: bool,
    #[schema(value_type = Value)]
    pub input: &'a RawValue,
    #[schema(value_type = Option<Value>)]
    pub output: Option<&'a RawValue>,
    pub steps: Vec<StepView<'a>>,
}

#[derive(Serialize, utoipa::ToSchema)]
#[schema(as = Step)]
pub struct StepView<'a> {
    pub name: &'a str,
    pub state: StepState,
    pub attempts: u32,
    pub compensation_attempts: u32,
    pub in_doubt: bool,
    pub retry_at: Option<Timestamp>,
    /// When the wait for a reply, a signal or the end of a sleep is over.
    pub waits_until: Option<Timestamp>,
    /// Why a wait for a signal has not timed out, though its time is over.
    pub timeout_held: Option<&'a str>,
    #[schema(value_type = Option<Value>)]
    pub output: Option<&'a RawValue>,
    pub error: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Value>)]
    pub item: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(no_recursion)]
    pub items: Vec<StepView<'a>>,
}

impl<'a> From<&'a StepProgress> for StepView<'a> {
    fn from(step: &'a StepProgress) -> Self {
        let with_items = || step.with_items();
        Self {
            name: &step.name,
            state: step.state,
            attempts: with_items().map(|each| each.action.count).fold(0, u32::saturating_add),
            compensation_attempts: with_items()
                .map(|each| each.compensation.count)
                .fold(0, u32::saturating_add),
            in_doubt: with_items().any(|each| each.doubt),
            retry_at: step.retry_at,
            waits_until: step.until,
            timeout_held: step.held_timeout.as_ref().map(|held| held.reason.as_str()),
            output: step.output.as_deref(),
            error: with_items().find_map(|each| each.error.as_deref()),
            item: step.item.as_deref(),
            items: step.items.iter().map(|item| Self::from(&**item)).collect(),
        }
    }
}

impl<'a> From<&'a StoredSaga> for SagaView<'a> {
    fn from(StoredSaga { run, progress, ended_at, waits_for, .. }: &'a StoredSaga) -> Self {
        Self {
            name: &run.name,
            id: &run.id,
            state: progress.state,
            stuck: progress.stuck.is_some(),
            stuck_reason: progress.stuck.as_deref(),
            cause: progress.cause.as_deref(),
            correlation_id: &run.correlation_id,
            started_at: run.started_at,
            ended_at: *ended_at,
            input: &run.input,
            output: progress.output.as_deref(),
            queued: waits_for.is_some(),
            steps: progress.steps.iter().map(StepView::from).collect(),
        }
    }
}
