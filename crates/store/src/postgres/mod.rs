//! Postgres 14 and later.
//!
//! Every fenced write is one statement, so a node that freezes holds no lock. No statement is named and no
//! setting outlasts its transaction, so a pooler in transaction mode works.

mod address;
mod certificates;
mod charset;
mod checkup;
mod connect;
mod dialect;
mod keys;
mod origin;
mod parameters;
mod pool;
mod relay;
mod sagas;
mod tls;
mod transaction;
mod wire;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use estorno_core::{checkup::Finding, environment::Environment, relay::Checkpoint};
use jiff::Timestamp;
use tokio_postgres::SimpleQueryMessage;

pub(crate) use self::{address::Address, certificates::end_point, charset::unescaped, dialect::IS_NO_COPY};
use self::{
    connect::{Connector, Session},
    pool::Pool,
    transaction::BEGIN,
    wire::query,
};
use crate::{
    Cursor, KeyWrite, Result, SagaWrite,
    access::{Access, Deadlines},
    backend::{Backend, Owner, Polled},
    outbox::Window,
    sql::{Row, Rows, Statement, millis, sql},
};

/// "estorno" in ASCII.
const MIGRATION_LOCK: i64 = 0x65_73_74_6f_72_6e_6f;

#[derive(Clone)]
pub(crate) struct Postgres {
    pool: Arc<Pool>,
    deadlines: Arc<Deadlines>,
    access: Access,
}

impl Postgres {
    pub fn open(url: &str, environment: &Environment) -> Result<Self> {
        let pool = Pool::new(Connector(Address::parse(url, environment)?));
        Ok(Self { pool, deadlines: Arc::default(), access: Access::default() })
    }
}

async fn schema_version(session: &Session) -> Result<usize> {
    let exists =
        sql!("SELECT 1 FROM pg_catalog.pg_tables WHERE schemaname = 'estorno' AND tablename = 'migrations'");
    if query(session, &exists).await?.is_empty() {
        return Ok(0);
    }
    query(session, &sql!("SELECT coalesce(max(version), 0) FROM estorno.migrations")).await?.one()?.take()
}

#[async_trait]
impl Backend for Postgres {
    fn migrations(&self) -> &'static [&'static str] {
        &[include_str!("0001.sql"), include_str!("0002.sql")]
    }

    fn access(&self) -> Access {
        self.access
    }

    fn with_access(&self, access: Access) -> Arc<dyn Backend> {
        self.pool.reserve_for(access.share);
        Arc::new(Self { access, ..self.clone() })
    }

    async fn schema_version(&self) -> Result<usize> {
        self.with_session("the version", schema_version).await
    }

    async fn objects(&self) -> Result<Vec<String>> {
        let select = sql!(
            "WITH own AS (SELECT oid FROM pg_namespace WHERE nspname = 'estorno')
             SELECT relname::text FROM pg_class WHERE relnamespace = (TABLE own)
             UNION ALL SELECT proname::text FROM pg_proc WHERE pronamespace = (TABLE own)
             UNION ALL SELECT tgname::text FROM pg_trigger t JOIN pg_class c ON c.oid = t.tgrelid
                 WHERE c.relnamespace = (TABLE own) AND tgenabled <> 'D'"
        );
        self.read(select).await?.decode(Row::take)
    }

    /// It changes only the catalog, which cannot be done in pieces, so no `statement_timeout` applies.
    async fn migrate(&self) -> Result<usize> {
        let migrate = async |session: &Session| {
            let begin = format!(
                "{BEGIN}; SET LOCAL statement_timeout = 0; SELECT pg_advisory_xact_lock({MIGRATION_LOCK})"
            );
            session.client.batch_execute(&begin).await?;
            let found = schema_version(session).await?;
            for migration in self.migrations().iter().skip(found) {
                session.client.batch_execute(migration).await?;
            }
            session.client.batch_execute("COMMIT").await?;
            Ok(found)
        };
        let found = self.with_session("the migration", migrate).await?;
        if found <= self.migrations().len() {
            origin::settle(self).await?;
        }
        Ok(found)
    }

    async fn check_origin(&self) -> Result<()> {
        origin::check(self).await
    }

    async fn adopt_copy(&self) -> Result<bool> {
        origin::adopt_copy(self).await
    }

    async fn sources_caught_up(&self) -> Result<Option<(Timestamp, Timestamp)>> {
        let select = sql!(
            "SELECT coalesce(caught_up_at, 'epoch'), coalesce(copied_at, 'epoch') FROM estorno.capture
             WHERE EXISTS (SELECT FROM estorno.sources)"
        );
        Ok(self.read(select).await?.decode(|row| Ok((row.take()?, row.take()?)))?.pop())
    }

    async fn examine(&self) -> Result<Vec<Finding>> {
        checkup::examine(self).await
    }

    async fn read(&self, statement: Statement) -> Result<Vec<Row>> {
        self.write(statement).await
    }

    async fn probe(&self, query: &str) -> Result<Vec<Vec<String>>> {
        let sql = format!("BEGIN READ ONLY; {query}\n; ROLLBACK");
        let messages =
            self.with_session(&sql, async |session| Ok(session.client.simple_query(&sql).await?)).await?;
        let rows = messages.iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|index| row.get(index).unwrap_or("null").to_owned()).collect())
            }
            _ => None,
        });
        Ok(rows.collect())
    }

    async fn transact(&self, statements: Vec<Statement>) -> Result<Vec<Vec<Row>>> {
        self.run(&statements).await
    }

    async fn join(&self, node: &str, offer: &str, term: Duration) -> Result<()> {
        let join = sql!(
            "WITH expired AS (DELETE FROM estorno.nodes WHERE expires_at <= estorno.clock(0))
             INSERT INTO estorno.nodes (id, offer, expires_at, format) VALUES ($1, $2, estorno.clock($3), $4)",
            node,
            offer,
            millis(term),
            self.migrations().len()
        );
        self.write(join).await?;
        origin::settle(self).await
    }

    async fn renew(&self, node: &str, term: Duration) -> Result<bool> {
        let renew = sql!(
            "UPDATE estorno.nodes SET expires_at = estorno.clock($2) WHERE id = $1 AND expires_at > clock_timestamp() RETURNING 1",
            node,
            millis(term)
        );
        Ok(!self.write(renew).await?.is_empty())
    }

    async fn live_nodes(&self) -> Result<u64> {
        self.read(sql!("SELECT count(*) FROM estorno.nodes WHERE expires_at > estorno.clock(0)"))
            .await?
            .one()?
            .take()
    }

    async fn reopen(&self, cursor: &Cursor) -> Result<Window> {
        relay::reopen(self, cursor).await
    }

    async fn poll(&self, owner: Owner, cursor: &Cursor) -> Result<Polled> {
        relay::poll(self, owner, cursor).await
    }

    async fn checkpoint(
        &self,
        owner: Owner,
        checkpoint: Checkpoint<Cursor>,
        error: Option<&str>,
    ) -> Result<i64> {
        self.write(relay::checkpoint(owner, checkpoint, error)).await?.one()?.take()
    }

    async fn write_keys(&self, writes: &[KeyWrite]) -> Result<Vec<i64>> {
        self.transact(keys::statements(writes))
            .await?
            .into_iter()
            .flatten()
            .map(|mut row| row.take())
            .collect()
    }

    async fn write_sagas(&self, writes: &[SagaWrite]) -> Result<Vec<String>> {
        self.write(sagas::write(self, writes)).await?.decode(Row::take)
    }
}
