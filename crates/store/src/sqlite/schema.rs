//! The tables whose names start with `estorno_`.

use async_trait::async_trait;
use estorno_core::{
    checkup::{Finding, Grade},
    error::{Kind, Result},
};

use super::{
    database::Sqlite,
    driver::{failure, query, query_as_text},
};
use crate::{
    schema::SchemaStore,
    sql::{Connection, sql},
};

fn schema_version(connection: &rusqlite::Connection) -> Result<usize> {
    if query(connection, &sql!("SELECT 1 FROM sqlite_master WHERE name = 'estorno_migrations'"))?.is_empty() {
        return Ok(0);
    }
    query(connection, &sql!("SELECT coalesce(max(version), 0) FROM estorno.migrations"))?.value()
}

#[async_trait]
impl SchemaStore for Sqlite {
    fn migrations(&self) -> &'static [&'static str] {
        &[include_str!("migrations/0001.sql"), include_str!("migrations/0002.sql")]
    }

    async fn objects(&self) -> Result<Vec<String>> {
        self.read(sql!("SELECT name FROM sqlite_master")).await?.values()
    }

    async fn schema_version(&self) -> Result<usize> {
        if self.connections.has_file() { self.connections.read(schema_version).await } else { Ok(0) }
    }

    async fn apply_migrations(&self) -> Result<usize> {
        let migrations = self.migrations();
        let migrate = move |connection: &rusqlite::Connection| {
            let found = schema_version(connection)?;
            migrations
                .iter()
                .skip(found)
                .try_for_each(|migration| connection.execute_batch(migration))
                .map_err(failure)?;
            Ok(found)
        };
        self.connections.write(migrate).await
    }

    async fn examine(&self) -> Result<Vec<Finding>> {
        let path = self.path().display();
        if !self.path().exists() {
            return Err(Kind::Setup
                .error(format!("there is no file {path}"))
                .with_fix("`estorno migrate` creates it"));
        }
        self.read(sql!("SELECT count(*) FROM sqlite_master")).await?;
        let writing = match self.transact(Vec::new()).await {
            Ok(_) => Grade::Ok.of("transactions", "the write lock is free"),
            Err(cause) if cause.is(Kind::Unavailable) => Grade::Problem
                .of("transactions", format!("cannot take the write lock: {cause}"))
                .fix("find the process that has a transaction open on the file, and end that transaction"),
            Err(error) => Grade::Problem
                .of("grants", error.to_string())
                .fix("let this user write the file and its folder"),
        };
        Ok(vec![Grade::Ok.of("database", format!("SQLite {}, {path}", rusqlite::version())), writing])
    }

    async fn probe(&self, query: &str) -> Result<Vec<Vec<String>>> {
        let query = query.to_owned();
        self.connections.read(move |connection| query_as_text(connection, &query)).await
    }
}
