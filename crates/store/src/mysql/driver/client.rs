//! Running statements: in as few requests as the server allows, within a deadline, and again after a deadlock.

use std::sync::Arc;

use estorno_core::error::{Kind, Result};
use sqlx::{MySqlConnection, mysql::MySqlConnectOptions};
use tokio::time::timeout;

use super::{
    connect::{Connector, Session},
    errors::{DEADLOCK, error_number},
    text::{render, stale_unless},
    wire::query,
};
use crate::{
    access::{Access, Deadlines},
    error::{rejected, unavailable},
    pool::Pool,
    sql::{Rows, Statement},
};

const TRIES: usize = 5;
/// For the protocol's own bytes.
const REQUEST_OVERHEAD: usize = 16;

#[derive(Clone)]
pub(crate) struct Client {
    pool: Arc<Pool<Connector>>,
    deadlines: Arc<Deadlines>,
    pub access: Access,
}

impl Client {
    /// Makes no connection yet.
    pub fn new(options: MySqlConnectOptions) -> Self {
        Self { pool: Pool::new(Connector(options)), deadlines: Arc::default(), access: Access::default() }
    }

    pub fn with_access(&self, access: Access) -> Self {
        self.pool.reserve_for(access.share);
        Self { access, ..self.clone() }
    }

    /// For work that changes its session. The connection is closed afterwards.
    pub async fn with_own_connection<T>(
        &self,
        job: impl AsyncFnOnce(&mut MySqlConnection) -> Result<T>,
    ) -> Result<T> {
        let mut session = self.pool.take(self.access.share).await?;
        let late = |_| Err(unavailable(format_args!("no answer within {:.0?}", self.access.deadline)));
        timeout(self.access.deadline, job(&mut session.connection)).await.unwrap_or_else(late)
    }

    /// One result for each statement.
    pub async fn run(&self, statements: &[Statement], is_transaction: bool) -> Result<Vec<Rows>> {
        let Some(last) = statements.last() else { return Ok(Vec::new()) };
        let mut session = self.pool.take(self.access.share).await?;
        let script = Script::new(statements, is_transaction);
        let job = script.run_until_no_deadlock(&mut session);
        let in_time = self.deadlines.limit(&last.sql, self.access.deadline, job).await;
        let result = in_time.inspect_err(|_| self.pool.close_idle())?;
        match &result {
            // After a restart or a failover, the idle connections are of no use either.
            Err(error) if error.is(Kind::Unavailable) => self.pool.close_idle(),
            Err(error) if !error.is(Kind::Stale) => {}
            _ => session.put_back(),
        }
        result
    }
}

/// The texts to send, each with whether its result is wanted.
struct Script(Vec<(String, bool)>);

impl Script {
    fn new(statements: &[Statement], is_transaction: bool) -> Self {
        let mut texts = Vec::from_iter(is_transaction.then(|| ("START TRANSACTION".to_owned(), false)));
        for statement in statements {
            texts.push((render(statement), true));
            texts.extend(statement.required.then(|| (render(&stale_unless("row_count() > 0")), false)));
        }
        texts.extend(is_transaction.then(|| ("COMMIT".to_owned(), false)));
        Self(texts)
    }

    async fn run_until_no_deadlock(&self, session: &mut Session) -> Result<Vec<Rows>> {
        let mut tries = 0;
        loop {
            tries += 1;
            match self.run(session).await {
                Err(error) if error_number(&error) == Some(DEADLOCK) && tries < TRIES => {}
                Err(error) if error.is(Kind::Stale) => {
                    query(&mut session.connection, "ROLLBACK").await?;
                    return Err(error);
                }
                result => return result,
            }
        }
    }

    async fn run(&self, session: &mut Session) -> Result<Vec<Rows>> {
        let largest = session.largest_request - REQUEST_OVERHEAD;
        let mut results = Vec::with_capacity(self.0.len());
        let mut request = String::new();
        for (text, _) in &self.0 {
            if text.len() >= largest {
                let cause = format!(
                    "it has {} bytes, and `max_allowed_packet` is {}",
                    text.len(),
                    session.largest_request
                );
                return Err(rejected(cause).with_fix("raise that setting"));
            }
            if request.len() + text.len() >= largest {
                results.extend(query(&mut session.connection, &std::mem::take(&mut request)).await?);
            }
            request.extend([text, ";"]);
        }
        results.extend(query(&mut session.connection, &request).await?);
        Ok(results
            .into_iter()
            .zip(&self.0)
            .filter(|(_, (_, is_wanted))| *is_wanted)
            .map(|(rows, _)| rows)
            .collect())
    }
}
