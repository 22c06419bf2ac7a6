//! Opening a SQLite file, and running statements on it.

mod connection;
mod file;
mod statements;

pub(super) use connection::{Connections, blocking};
pub(super) use statements::{execute, failure, query, query_as_text};
