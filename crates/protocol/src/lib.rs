//! What the engine and the library must agree on over HTTP. It stands apart from the core, so that a user of
//! the library compiles no engine.
//!
//! This crate is internal and its API changes between releases.

pub mod body;
pub mod idempotency;
mod problem;
pub mod signature;

pub use problem::Problem;
