//! A handle on one SQLite file.

use std::{
    fs::File,
    path::Path,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use estorno_core::error::Result;

use super::driver::{Connections, query};
use crate::{
    error::stale,
    sql::{Connection, Rows, Statement},
};

#[derive(Clone)]
pub(super) struct Sqlite {
    pub connections: Connections,
    /// Held by the one process that runs on this file. It replaces lease renewals, so an idle node writes nothing.
    pub run_lock: Arc<Mutex<Option<File>>>,
}

impl Sqlite {
    pub fn open(path: &Path, is_read_only: bool) -> Self {
        Self { connections: Connections::new(path, is_read_only), run_lock: Arc::default() }
    }

    pub fn path(&self) -> &Path {
        &self.connections.file.path
    }
}

#[async_trait]
impl Connection for Sqlite {
    async fn read(&self, statement: Statement) -> Result<Rows> {
        self.connections.read(move |connection| query(connection, &statement)).await
    }

    async fn transact(&self, statements: Vec<Statement>) -> Result<Vec<Rows>> {
        let run =
            |connection: &rusqlite::Connection, statement: &Statement| match query(connection, statement)? {
                rows if statement.required && rows.is_empty() => Err(stale()),
                rows => Ok(rows),
            };
        self.connections
            .write(move |connection| statements.iter().map(|each| run(connection, each)).collect())
            .await
    }

    /// Estorno's connections flush every commit.
    async fn write_flushed(&self, statement: Statement) -> Result<Rows> {
        self.write(statement).await
    }
}
