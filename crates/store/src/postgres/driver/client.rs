//! Running statements: within a deadline, and again if the server undid them for a passing reason.

use std::sync::Arc;

use estorno_core::{environment::Environment, error::Result};
use tokio_postgres::error::{Severity, SqlState};

use super::{
    address::Address,
    connect::{Connector, Session},
    errors::failure,
    wire::query,
};
use crate::{
    access::{Access, Deadlines},
    error::stale,
    pool::Pool,
    sql::{Rows, Statement, millis},
};

/// Frees the locks of a process that freezes in mid-transaction.
pub(crate) const BEGIN: &str =
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '5s'";
const TRIES: usize = 5;
/// A statement that the server's `statement_timeout` has cut this often gets Estorno's deadline in its place.
const CUTS: usize = 2;

#[derive(Clone)]
pub(crate) struct Client {
    pool: Arc<Pool<Connector>>,
    deadlines: Arc<Deadlines>,
    pub access: Access,
}

impl Client {
    /// Makes no connection yet.
    pub fn open(url: &str, environment: &Environment) -> Result<Self> {
        let pool = Pool::new(Connector(Address::parse(url, environment)?));
        Ok(Self { pool, deadlines: Arc::default(), access: Access::default() })
    }

    pub fn with_access(&self, access: Access) -> Self {
        self.pool.reserve_for(access.share);
        Self { access, ..self.clone() }
    }

    /// `job` must leave no transaction open if it succeeds.
    pub async fn with_session<T>(
        &self,
        sql: &str,
        job: impl AsyncFnOnce(&Session) -> Result<T>,
    ) -> Result<T> {
        let connection = self.pool.take(self.access.share).await?;
        let in_time = self.deadlines.limit(sql, self.access.deadline, job(&connection)).await;
        let result = in_time.inspect_err(|_| self.pool.close_idle())?;
        result.inspect(|_| connection.put_back())
    }

    pub async fn run(&self, statements: &[Statement]) -> Result<Vec<Rows>> {
        let sql = statements.last().map_or("", |last| &last.sql);
        let run = async |session: &Session| {
            let mut tries = 0;
            let mut cuts = 0;
            loop {
                let begin = match cuts {
                    CUTS.. => {
                        let deadline = millis(self.deadlines.of(sql, self.access.deadline));
                        Some(format!("{BEGIN}; SET LOCAL statement_timeout = {}", 2 * deadline))
                    }
                    _ => (statements.len() > 1 || tries > cuts || !session.is_read_committed)
                        .then(|| BEGIN.into()),
                };
                let refusal = match try_once(session, statements, begin.as_deref()).await {
                    Ok(Some(results)) => return Ok(Ok(results)),
                    Ok(None) => None,
                    Err(error) if was_undone(&error) => Some(error),
                    Err(error) => return Err(failure(error)),
                };
                if begin.is_some() {
                    session.client.batch_execute("ROLLBACK").await.map_err(failure)?;
                }
                let Some(error) = refusal else { return Ok(Err(stale())) };
                let is_cut = error.code() == Some(&SqlState::QUERY_CANCELED);
                let is_conflict = error.code().is_some_and(|code| code.code().starts_with("40"));
                (tries, cuts) = (tries + 1, cuts + usize::from(is_cut));
                if tries == TRIES || !(is_cut || is_conflict) {
                    return Ok(Err(failure(error)));
                }
            }
        };
        self.with_session(sql, run).await?
    }
}

/// The transaction did not commit, and the connection is still of use. One that is read-only leads to a former primary.
fn was_undone(error: &tokio_postgres::Error) -> bool {
    error.as_db_error().is_some_and(|refusal| {
        refusal.parsed_severity() == Some(Severity::Error)
            && !["08", "25", "58"].contains(&&refusal.code().code()[..2])
    })
}

/// `None` if a required statement returned or changed no row.
async fn try_once(
    session: &Session,
    statements: &[Statement],
    begin: Option<&str>,
) -> Result<Option<Vec<Rows>>, tokio_postgres::Error> {
    if let Some(begin) = begin {
        session.client.batch_execute(begin).await?;
    }
    let mut results = Vec::new();
    for statement in statements {
        let rows = query(session, statement).await?;
        if statement.required && rows.is_empty() {
            return Ok(None);
        }
        results.push(rows);
    }
    if begin.is_some() {
        session.client.batch_execute("COMMIT").await?;
    }
    Ok(Some(results))
}
