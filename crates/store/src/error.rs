//! The errors that every database words alike.

use std::fmt::Display;

use estorno_core::error::{Error, Kind};

pub fn unavailable(cause: impl Display) -> Error {
    Kind::Unavailable.error(format!("the database is unavailable: {cause}"))
}

pub(crate) fn rejected(cause: impl Display) -> Error {
    Kind::Rejected.error(format!("the database refused a statement: {cause}"))
}

pub(crate) fn corrupt(cause: impl Display) -> Error {
    Kind::Corrupt.error(format!("the database holds a value that Estorno did not write: {cause}"))
}

pub fn stale() -> Error {
    Kind::Stale.error("another node, an operator or a failover has changed it in the database")
}
