//! The schema `estorno`.

use async_trait::async_trait;
use estorno_core::{
    checkup::Finding,
    error::{Error, Kind, Result},
};
use tokio_postgres::{SimpleQueryMessage, error::SqlState};

use super::{
    checkup,
    database::Postgres,
    driver::{BEGIN, Session, failure, query, sql_state},
    origin,
};
use crate::{
    schema::SchemaStore,
    sql::{Connection, sql},
};

/// "estorno" in ASCII.
const MIGRATION_LOCK: i64 = 0x65_73_74_6f_72_6e_6f;
const GRANT_USE: &str = "connect as the role that installed the tables, or give this one `USAGE ON SCHEMA estorno` and \
    `SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA estorno`";

async fn schema_version(session: &Session) -> Result<usize> {
    let exists =
        sql!("SELECT 1 FROM pg_catalog.pg_tables WHERE schemaname = 'estorno' AND tablename = 'migrations'");
    if query(session, &exists).await.map_err(failure)?.is_empty() {
        return Ok(0);
    }
    let version = query(session, &sql!("SELECT coalesce(max(version), 0) FROM estorno.migrations")).await;
    version.map_err(|error| if_denied(failure(error), GRANT_USE))?.value()
}

fn if_denied(error: Error, fix: &str) -> Error {
    if sql_state(&error) == Some(&SqlState::INSUFFICIENT_PRIVILEGE) { error.with_fix(fix) } else { error }
}

#[async_trait]
impl SchemaStore for Postgres {
    fn migrations(&self) -> &'static [&'static str] {
        &[include_str!("migrations/0001.sql"), include_str!("migrations/0002.sql")]
    }

    async fn schema_version(&self) -> Result<usize> {
        self.client.with_session("the version", schema_version).await
    }

    /// It changes only the catalog, which cannot be done in pieces, so no `statement_timeout` applies.
    async fn apply_migrations(&self) -> Result<usize> {
        let migrate = async |session: &Session| {
            let begin = format!(
                "{BEGIN}; SET LOCAL statement_timeout = 0; SELECT pg_advisory_xact_lock({MIGRATION_LOCK})"
            );
            session.client.batch_execute(&begin).await.map_err(failure)?;
            let found = schema_version(session).await?;
            let fix = match found {
                0 => "installing the tables needs `GRANT CREATE ON DATABASE`",
                _ => "connect as the role that installed the tables",
            };
            for migration in self.migrations().iter().skip(found) {
                session
                    .client
                    .batch_execute(migration)
                    .await
                    .map_err(|error| if_denied(failure(error), fix))?;
            }
            session.client.batch_execute("COMMIT").await.map_err(failure)?;
            Ok(found)
        };
        let found = self.client.with_session("the migration", migrate).await?;
        if found <= self.format() {
            origin::settle(self).await?;
        }
        Ok(found)
    }

    async fn objects(&self) -> Result<Vec<String>> {
        let select = sql!(
            "WITH own AS (SELECT oid FROM pg_namespace WHERE nspname = 'estorno')
             SELECT relname::text FROM pg_class WHERE relnamespace = (TABLE own)
             UNION ALL SELECT proname::text FROM pg_proc WHERE pronamespace = (TABLE own)
             UNION ALL SELECT tgname::text FROM pg_trigger t JOIN pg_class c ON c.oid = t.tgrelid
                 WHERE c.relnamespace = (TABLE own) AND tgenabled <> 'D'"
        );
        self.read(select).await?.values()
    }

    async fn check_origin(&self) -> Result<()> {
        origin::check(self).await
    }

    async fn adopt_copy(&self) -> Result<bool> {
        match origin::check(self).await {
            Err(error) if error.is(Kind::Copied) => origin::adopt_copy(self).await,
            checked => checked.map(|()| false),
        }
    }

    async fn examine(&self) -> Result<Vec<Finding>> {
        checkup::examine(self).await
    }

    async fn probe(&self, query: &str) -> Result<Vec<Vec<String>>> {
        let sql = format!("BEGIN READ ONLY; {query}\n; ROLLBACK");
        let messages = self
            .client
            .with_session(&sql, async |session| {
                // Only one statement can be prepared, so the query cannot end the transaction and go on.
                session.client.prepare(query).await.map_err(failure)?;
                session.client.simple_query(&sql).await.map_err(failure)
            })
            .await?;
        let rows = messages.iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|index| row.get(index).unwrap_or("null").to_owned()).collect())
            }
            _ => None,
        });
        Ok(rows.collect())
    }
}
