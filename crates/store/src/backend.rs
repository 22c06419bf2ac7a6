//! What Postgres and SQLite each do their own way.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use estorno_core::{
    checkup::Finding,
    relay::{Checkpoint, Load},
};
use jiff::Timestamp;

use crate::{
    Cursor, KeyWrite, Result, SagaWrite, Token,
    access::Access,
    outbox::Window,
    sql::{Row, Statement},
};

/// A route's owner, and the version of the route's row that it last wrote.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Owner {
    pub route: i64,
    pub token: Token,
    pub version: i64,
}

pub(crate) struct Polled {
    pub version: i64,
    pub revision: i64,
    pub window: Window,
}

/// Pieces of shared SQL. In them `o` is a row of the outbox, and `r` a route.
pub(crate) trait Dialect {
    /// The route's cursor has passed the event.
    fn passed(&self) -> String;
    /// The opposite, in a form that an index can serve.
    fn ahead(&self) -> String;
    /// The column of that index, which puts the oldest first.
    fn order_ahead(&self) -> &'static str;
    /// The columns of a route's cursor, in the order of [`Cursor`]'s fields.
    fn cursor_columns(&self) -> &'static str;
    /// The event had committed when this column of the route, `start_mark` or `former_mark`, was set.
    fn is_before(&self, mark: &str) -> String;
    /// A value for such a column: the part of the cursor that has passed all before it.
    fn settled_mark(&self) -> &'static str;
    /// Columns of a cursor and of the start, and values that put them after every committed event.
    fn cursor_at_end(&self) -> (&'static str, String);
    /// The event belongs to the window that `cursor` is in.
    fn in_window(&self, cursor: &Cursor, statement: &mut Statement) -> String;
    /// `cursor` has passed the event.
    fn is_read(&self, cursor: &Cursor, statement: &mut Statement) -> String;
    /// No more than the lowest `seq` that is ahead of any route `r` for which `chosen` holds.
    fn first_ahead(&self, chosen: &str) -> String;
    /// A number such that every event which commits from now on [`Self::is_after`] it.
    fn settled_end(&self) -> &'static str;
    fn is_after(&self, end: &str) -> String;

    /// Turns a route's topic into what [`Self::topic_matches`] takes a list of.
    fn pattern(&self, topic: &str) -> String;
    fn topic_matches(&self, patterns: &str) -> String;
    fn is_in(&self, value: &str, list: &str) -> String;
    /// The same, for a column of the outbox that has an index for finding what belongs together.
    fn is_in_hashed(&self, column: &str, list: &str) -> String;
    /// For a `FROM`: the rows `i` of the inbox that a consumer has for a list of ids, each found by its key.
    fn inbox_rows(&self, consumer: &str, list: &str) -> String;
    /// For a `FROM`: the rows of `held` that answer these loads, for the route `$1`.
    fn first_held(&self, loads: &[Load], statement: &mut Statement) -> String;
    /// True while `token` holds its lease, which it then does until the commit.
    fn fence(&self, token: &str) -> String;
    /// Always true. The commit is then flushed, whatever the database's default. A fence does that too.
    fn flushed(&self) -> &'static str;
    /// Always true. The statement then fails as [`crate::Error::Waiting`] rather than wait long for a lock.
    fn limit_lock_wait(&self) -> &'static str;
    /// At least `length` bytes of a text column, if it has them.
    fn start_of(&self, column: &str, length: usize) -> String;
}

#[async_trait]
pub(crate) trait Backend: Dialect + Send + Sync {
    fn migrations(&self) -> &'static [&'static str];
    fn access(&self) -> Access;
    /// Another handle on the same connections.
    fn with_access(&self, access: Access) -> Arc<dyn Backend>;
    /// The names of Estorno's tables, views, indexes, functions and enabled triggers, without their schema.
    async fn objects(&self) -> Result<Vec<String>>;
    /// Zero if there are no tables.
    async fn schema_version(&self) -> Result<usize>;
    /// Applies the missing migrations in one transaction, and returns the version that it found.
    async fn migrate(&self) -> Result<usize>;

    /// Fails as [`crate::Error::Copied`] if the stored cursors mean nothing here.
    async fn check_origin(&self) -> Result<()> {
        Ok(())
    }

    async fn adopt_copy(&self) -> Result<bool> {
        Ok(false)
    }

    /// Every source's rows from before the first time had been copied to the outbox by the second. `None` with no source.
    async fn sources_caught_up(&self) -> Result<Option<(Timestamp, Timestamp)>> {
        Ok(None)
    }

    /// The server's settings and sessions, as far as they bear on Estorno.
    async fn examine(&self) -> Result<Vec<Finding>>;

    async fn read(&self, statement: Statement) -> Result<Vec<Row>>;
    async fn probe(&self, query: &str) -> Result<Vec<Vec<String>>>;
    /// Runs the statements in one transaction, and returns the rows of each.
    async fn transact(&self, statements: Vec<Statement>) -> Result<Vec<Vec<Row>>>;

    async fn write(&self, statement: Statement) -> Result<Vec<Row>> {
        Ok(self.transact(vec![statement]).await?.pop().unwrap_or_default())
    }

    async fn join(&self, node: &str, offer: &str, term: Duration) -> Result<()>;
    /// False if the node had already expired.
    async fn renew(&self, node: &str, term: Duration) -> Result<bool>;
    async fn live_nodes(&self) -> Result<u64>;

    /// The rest of the window that a stored cursor stopped in.
    async fn reopen(&self, cursor: &Cursor) -> Result<Window>;
    /// The window of events that have committed since `cursor`, which is at the end of its own.
    async fn poll(&self, owner: Owner, cursor: &Cursor) -> Result<Polled>;
    /// Commits under the owner's fence, adds one to the version, and returns the route's revision.
    async fn checkpoint(
        &self,
        owner: Owner,
        checkpoint: Checkpoint<Cursor>,
        error: Option<&str>,
    ) -> Result<i64>;
    /// Commits the writes together, and returns the nonces of those that applied.
    async fn write_sagas(&self, writes: &[SagaWrite]) -> Result<Vec<String>>;
    /// Commits the writes together, and returns the tokens of those that applied.
    async fn write_keys(&self, writes: &[KeyWrite]) -> Result<Vec<i64>>;
}

/// Ends an insert into `held`. An operator's discard outranks what the owner last knew.
pub(crate) const HELD_UPSERT: &str = "ON CONFLICT (route, position) DO UPDATE
    SET state = excluded.state, attempts = excluded.attempts, retry_at = excluded.retry_at, error = excluded.error
    WHERE h.state <> 'discarded'";
pub(crate) const HELD_COLUMNS: &str =
    "route, position, lane, seq, state, attempts, retry_at, error, replayed";
pub(crate) const STRAY_SIGNAL_COLUMNS: &str = "saga_name, saga_id, signal, reason, event_id, body";
pub(crate) const OUTGOING_COLUMNS: &str = "id, topic, key, type, headers, correlation_id, payload";

/// SQL: the event `o` is due for a replay on the route `r`.
pub(crate) const IS_REPLAYING: &str =
    "EXISTS (SELECT 1 FROM estorno.replays p WHERE p.route = r.id AND p.seq = o.seq)";

/// SQL: no route has yet to deliver the event `o`.
pub(crate) fn is_delivered(dialect: &dyn Dialect) -> String {
    let (matches, passed) = (dialect.topic_matches("r.patterns"), dialect.passed());
    is_released(&format!("{matches} AND NOT {passed}"))
}

/// SQL: the event `o` is not held, not due for a replay, and needed by no route `r` for which `needs_it` holds.
pub(crate) fn is_released(needs_it: &str) -> String {
    format!(
        "NOT EXISTS (SELECT 1 FROM estorno.routes r WHERE ({needs_it}) OR {IS_REPLAYING})
         AND NOT EXISTS (SELECT 1 FROM estorno.held h WHERE h.seq = o.seq AND h.state <> 'discarded')"
    )
}
