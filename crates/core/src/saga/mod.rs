//! Sagas: what a file defines, what a run has done so far, and what it does next.

mod answer;
mod call;
mod definition;
mod diagram;
mod endpoint;
mod file;
mod history;
mod lint;
mod machine;
mod mail;
mod outgoing;
mod parts;
mod progress;
mod record;
mod rehearsal;
mod repair;
mod scope;
mod signal;
mod upcoming;
mod upgrade;
mod wait;

pub use answer::{Outcome, Response};
pub use call::{Call, Invocation, Request};
pub use definition::Definition;
pub use history::{Entry, Happening};
pub use lint::missing_variables;
pub use machine::{Next, Saga};
pub use mail::{Content, Mail, Reply, Unfit};
pub use outgoing::{NEWS_PREFIX, Outgoing, asks_for, news_topics};
pub use parts::{Part, Parts};
pub use progress::{Phase, Place, Progress, Run, SagaState, StepProgress, StepState, check_id};
pub use rehearsal::Reading;
pub use repair::Resolution;
pub use signal::{Expired, UnusedSignal};
pub use upcoming::UpcomingCall;

#[cfg(test)]
mod tests;
