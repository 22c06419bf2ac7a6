//! What a saga file says. Nothing here knows of a running saga.

mod endpoint;
mod file;
mod lint;
mod model;

pub(super) use endpoint::{Body, Endpoint, Target};
pub use lint::missing_variables;
pub use model::Definition;
pub(super) use model::{Step, Timeout, Work, end_of_wait};
