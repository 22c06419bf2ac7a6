//! Sagas: what a file defines, what a run has done so far, and what it does next.

mod answer;
mod call;
mod definition;
mod lint;
mod machine;
mod progress;

pub use answer::{Outcome, Response};
pub use call::{Call, Request};
pub use definition::Definition;
pub use lint::missing_variables;
pub use machine::{Next, Saga};
pub use progress::{Phase, Progress, Run, SagaState, StepProgress, StepState, check_id};

#[cfg(test)]
mod tests;
