//! A saga as the API and the commands show it.

use estorno_core::saga::{SagaState, StepState};
use estorno_store::StoredSaga;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::value::RawValue;

#[derive(Serialize)]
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
    pub input: &'a RawValue,
    pub steps: Vec<StepView<'a>>,
}

#[derive(Serialize)]
pub struct StepView<'a> {
    pub name: &'a str,
    pub state: StepState,
    pub attempts: u32,
    pub compensation_attempts: u32,
    pub in_doubt: bool,
    pub retry_at: Option<Timestamp>,
    pub output: Option<&'a RawValue>,
    pub error: Option<&'a str>,
}

impl<'a> From<&'a StoredSaga> for SagaView<'a> {
    fn from(StoredSaga { run, progress, ended_at, .. }: &'a StoredSaga) -> Self {
        let steps = progress.steps.iter().map(|step| StepView {
            name: &step.name,
            state: step.state,
            attempts: step.action.count,
            compensation_attempts: step.compensation.count,
            in_doubt: step.doubt,
            retry_at: step.retry_at,
            output: step.output.as_deref(),
            error: step.error.as_deref(),
        });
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
            steps: steps.collect(),
        }
    }
}
