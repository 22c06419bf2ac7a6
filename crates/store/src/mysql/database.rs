//! A handle on one database of a server.

use std::{sync::Arc, time::Instant};

use async_trait::async_trait;
use estorno_core::error::Result;
use tokio::sync::Mutex;

use super::{driver::Client, url};
use crate::sql::{Connection, Rows, Statement};

#[derive(Clone)]
pub(super) struct MySql {
    pub client: Client,
    /// Held while this process numbers events. It has the time of the last search for numbers that will never be used.
    pub numbering: Arc<Mutex<Option<Instant>>>,
}

impl MySql {
    pub fn open(url: &str) -> Result<Self> {
        Ok(Self { client: Client::new(url::options(url)?), numbering: Arc::default() })
    }
}

#[async_trait]
impl Connection for MySql {
    async fn read(&self, statement: Statement) -> Result<Rows> {
        Ok(self.client.run(&[statement], false).await?.remove(0))
    }

    async fn transact(&self, statements: Vec<Statement>) -> Result<Vec<Rows>> {
        self.client.run(&statements, statements.len() > 1).await
    }

    /// No session can choose this. `doctor` reports a server that does not flush each commit.
    async fn write_flushed(&self, statement: Statement) -> Result<Rows> {
        self.write(statement).await
    }
}
