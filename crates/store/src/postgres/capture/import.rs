//! Copying the rows that the WAL has brought.

use std::sync::Arc;

use estorno_core::error::Result;
use tokio_postgres::error::SqlState;

use super::{copy::Doubts, layout::Layout, source::Source};
use crate::{
    postgres::{database::Postgres, driver::sql_state},
    sql::{Connection, Param},
};

/// A smaller batch is no backlog, and is not worth the error that a taken id would leave in the server's log.
const BACKLOG_ROWS: usize = 512;

/// Rows from the WAL, column by column.
pub(super) struct Batch {
    pub layout: Arc<Layout>,
    pub last_row: (u64, i64),
    pub columns: Vec<Vec<Option<Vec<u8>>>>,
    pub transactions: Vec<i64>,
    /// Each row's number among this table's in its transaction.
    pub numbers: Vec<i64>,
}

impl Source {
    /// It does nothing, and says so, while a commit among the rows is not yet visible, as when it waits for a standby.
    pub async fn import(&mut self, store: &Postgres, batch: &Batch) -> Result<bool> {
        if batch.numbers.len() >= BACKLOG_ROWS && !self.reuses_ids {
            match self.try_import(store, batch, true).await {
                Ok(true) => return Ok(true),
                Ok(false) => {}
                Err(error) if sql_state(&error) == Some(&SqlState::UNIQUE_VIOLATION) => {
                    self.reuses_ids = true
                }
                Err(error) => return Err(self.blame(error)),
            }
        }
        self.try_import(store, batch, false).await.map_err(|error| self.blame(error))
    }

    /// With `presumes_new`, it also does nothing if a scan may have read one of the rows.
    async fn try_import(&mut self, store: &Postgres, batch: &Batch, presumes_new: bool) -> Result<bool> {
        let mut statement = self.statement();
        let mut arrays =
            Vec::from_iter(batch.columns.iter().map(|column| statement.bind(Param::Blobs(column.clone()))));
        let transactions = statement.bind(Param::ints(batch.transactions.iter().copied()));
        arrays.extend([transactions.clone(), statement.bind(Param::ints(batch.numbers.iter().copied()))]);
        let (table, (commit, number)) = (&batch.layout.table, batch.last_row);
        let events = table.events(&table.unnested(&arrays.join(", ")));
        let events = if presumes_new {
            table.presumed_new(&events)
        } else {
            table.identified(&events, Doubts::default())
        };
        let kept =
            if presumes_new && !table.mapping.marks_rows() { "NOT MATERIALIZED" } else { "MATERIALIZED" };
        let copy = table.copy();
        let [commit, number] = [commit as i64, number].map(|value| statement.bind(value));
        statement.sql = format!(
            "WITH found AS {kept} ({events}), commits AS (
                 SELECT bool_and(pg_visible_in_snapshot(x, (SELECT pg_current_snapshot())) AND NOT ({presumes_new}
                     AND pg_visible_in_snapshot(x, (SELECT scanned FROM estorno.sources WHERE id = $1)) IS TRUE)) AS are_ready
                 FROM (SELECT x::text::xid8 FROM unnest({transactions}) x) xids (x)
             ), owned AS (
                 UPDATE estorno.sources SET version = version + 1, last_commit = {commit}, last_number = {number}
                 WHERE id = $1 AND version = $2 AND (SELECT are_ready FROM commits) RETURNING 1
             ), {copy}
             SELECT are_ready FROM commits WHERE NOT are_ready OR EXISTS (SELECT FROM owned)"
        );
        let imported = store.write(statement).await?.value()?;
        if imported {
            (self.version, self.last_row) = (self.version + 1, batch.last_row);
        }
        Ok(imported)
    }
}
