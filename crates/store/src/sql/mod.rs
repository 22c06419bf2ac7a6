//! Statements and rows, in the form that every database's driver takes.
//!
//! SQL that databases share keeps to this notation, which each driver translates:
//!
//! - `estorno.NAME` is one of Estorno's tables;
//! - `$1` is a parameter, and `= ANY ($1)` looks a value up in a list;
//! - `estorno.clock($1)` is the database's time, plus that many milliseconds;
//! - `||` joins texts, and an insert that ends in `ON CONFLICT DO NOTHING` skips the rows that exist.
//!
//! A few of the operations that a trait provides need more, such as `RETURNING` or `string_agg`. A database that lacks
//! these overrides those operations, as `mysql/` does.

mod row;
mod statement;

use async_trait::async_trait;
use estorno_core::error::Result;
pub(crate) use row::{Cell, FromCell, FromRow, Row, Rows, from_row};
pub(crate) use statement::{Param, Statement, millis, sql, to_json};

/// Runs statements, each within its deadline.
#[async_trait]
pub trait Connection: Send + Sync {
    async fn read(&self, statement: Statement) -> Result<Rows>;

    /// Runs the statements in one transaction, and returns the rows of each.
    async fn transact(&self, statements: Vec<Statement>) -> Result<Vec<Rows>>;

    async fn write(&self, statement: Statement) -> Result<Rows> {
        Ok(self.transact(vec![statement]).await?.remove(0))
    }

    /// Returns only once the change is on disk, whatever the database's default. The statement returns no rows.
    async fn write_flushed(&self, statement: Statement) -> Result<Rows>;
}
