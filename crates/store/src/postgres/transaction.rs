//! Running statements: within a deadline, and again if the server undid them for a passing reason.

use std::time::Instant;

use tokio::time::timeout;
use tokio_postgres::error::{Severity, SqlState};

use super::{Postgres, connect::Session, wire::query};
use crate::{
    Error, Result,
    sql::{Row, Statement, millis},
};

/// Frees the locks of a process that freezes in mid-transaction.
pub(super) const BEGIN: &str =
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '5s'";
const TRIES: usize = 5;
/// A statement that the server's `statement_timeout` has cut this often gets Estorno's deadline in its place.
const CUTS: usize = 2;

impl Postgres {
    /// `job` must leave no transaction open if it succeeds.
    pub(super) async fn with_session<T>(
        &self,
        sql: &str,
        job: impl AsyncFnOnce(&Session) -> Result<T>,
    ) -> Result<T> {
        let (connection, usual) = (self.pool.take(self.access.share).await?, self.access.deadline);
        let (deadline, started) = (self.deadlines.of(sql, usual), Instant::now());
        let Ok(result) = timeout(deadline, job(&connection)).await else {
            self.deadlines.extend(sql, deadline);
            self.pool.close_idle();
            return Err(Error::Unavailable(format!(
                "no answer within {deadline:.0?}: a lock may be in the way, or the connection has gone silent"
            )));
        };
        if deadline > usual && started.elapsed() < usual / 2 {
            self.deadlines.reset(sql);
        }
        result.inspect(|_| connection.put_back())
    }

    pub(super) async fn run(&self, statements: &[Statement]) -> Result<Vec<Vec<Row>>> {
        let sql = statements.last().map_or("", |last| &last.sql);
        let run = async |session: &Session| {
            let (mut tries, mut cuts) = (0, 0);
            loop {
                let begin = match cuts {
                    CUTS.. => {
                        let deadline = millis(self.deadlines.of(sql, self.access.deadline));
                        Some(format!("{BEGIN}; SET LOCAL statement_timeout = {}", 2 * deadline))
                    }
                    _ => (statements.len() > 1 || tries > cuts || !session.is_read_committed)
                        .then(|| BEGIN.into()),
                };
                let failure = match try_once(session, statements, begin.as_deref()).await {
                    Ok(Some(results)) => return Ok(Ok(results)),
                    Ok(None) => None,
                    Err(error) if was_undone(&error) => Some(error),
                    Err(error) => return Err(error.into()),
                };
                if begin.is_some() {
                    session.client.batch_execute("ROLLBACK").await?;
                }
                let Some(error) = failure else { return Ok(Err(Error::Stale)) };
                let is_cut = error.code() == Some(&SqlState::QUERY_CANCELED);
                let is_conflict = error.code().is_some_and(|code| code.code().starts_with("40"));
                (tries, cuts) = (tries + 1, cuts + usize::from(is_cut));
                if tries == TRIES || !(is_cut || is_conflict) {
                    return Ok(Err(error.into()));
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

/// `None` if a required statement returned no row.
async fn try_once(
    session: &Session,
    statements: &[Statement],
    begin: Option<&str>,
) -> std::result::Result<Option<Vec<Vec<Row>>>, tokio_postgres::Error> {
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
