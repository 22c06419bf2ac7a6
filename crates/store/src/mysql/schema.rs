//! The tables and procedures whose names start with `estorno_`.

use async_trait::async_trait;
use estorno_core::{
    checkup::Finding,
    error::{Kind, Result},
};

use super::{checkup, database::MySql, driver::query};
use crate::{
    error::unavailable,
    schema::SchemaStore,
    sql::{Connection, Param, sql},
};

/// No release had format 1 on MySQL.
const MIGRATIONS: [&str; 2] = ["", include_str!("migrations/0002.sql")];

/// A migration is written for the `mysql` program, which needs another delimiter around procedures.
fn statements(migration: &str) -> impl Iterator<Item = String> {
    let lines = migration
        .lines()
        .filter(|line| !line.trim_start().starts_with("--") && !line.starts_with("DELIMITER"));
    let text = String::from_iter(lines.flat_map(|line| [line, "\n"]));
    Vec::from_iter(text.split("//\n").map(|statement| statement.trim().to_owned()))
        .into_iter()
        .filter(|statement| !statement.is_empty())
}

#[async_trait]
impl SchemaStore for MySql {
    fn migrations(&self) -> &'static [&'static str] {
        &MIGRATIONS
    }

    async fn objects(&self) -> Result<Vec<String>> {
        let select = sql!(
            "SELECT CAST(table_name AS binary) FROM information_schema.tables WHERE table_schema = database()
             UNION ALL SELECT CAST(routine_name AS binary) FROM information_schema.routines WHERE routine_schema = database()"
        );
        self.read(select).await?.values()
    }

    async fn schema_version(&self) -> Result<usize> {
        let exists = sql!(
            "SELECT 1 FROM information_schema.tables WHERE table_schema = database() AND table_name = 'estorno_migrations'"
        );
        if self.read(exists).await?.is_empty() {
            return Ok(0);
        }
        self.read(sql!("SELECT coalesce(max(version), 0) FROM estorno.migrations")).await?.value()
    }

    /// Each statement commits by itself, so each is safe to repeat, and the version is written last. It also makes the
    /// procedures that are missing, since `mysqldump` leaves them out by default.
    async fn apply_migrations(&self) -> Result<usize> {
        self.client
            .with_own_connection(async |connection| {
                let lock = "SELECT get_lock(sha2(concat('estorno ', database()), 224), 300)";
                if query(connection, lock).await?.remove(0).value::<Option<i64>>()? != Some(1) {
                    return Err(unavailable("another `estorno migrate` has been running for five minutes"));
                }
                let found = self.schema_version().await?;
                let present = self.objects().await?;
                // A later format must choose its statements here too.
                let [_, only] = MIGRATIONS;
                for statement in statements(only).filter(|_| found <= self.format()) {
                    let is_due = match statement
                        .strip_prefix("CREATE PROCEDURE ")
                        .and_then(|rest| rest.split_once('('))
                    {
                        Some((name, _)) => !present.iter().any(|own| own == name),
                        None => found < self.format() && !statement.starts_with("DROP PROCEDURE"),
                    };
                    if is_due {
                        query(connection, &statement).await?;
                    }
                }
                Ok(found)
            })
            .await
    }

    /// Positions are rows like any other, so a copy needs no adoption. But it may have lost its engine on the way.
    async fn check_origin(&self) -> Result<()> {
        let select = sql!(
            "SELECT table_name AS name, engine AS engine FROM information_schema.tables
             WHERE table_schema = database() AND table_name LIKE 'estorno!_%' ESCAPE '!' AND engine <> 'InnoDB'"
        );
        let Some(mut row) = self.read(select).await?.first() else { return Ok(()) };
        let table: String = row.get("name")?;
        Err(Kind::Setup
            .error(format!(
                "the table {table} uses {}, which has no transactions",
                row.get::<String>("engine")?
            ))
            .with_fix(format!("run `ALTER TABLE {table} ENGINE = InnoDB`")))
    }

    async fn examine(&self) -> Result<Vec<Finding>> {
        checkup::examine(self).await
    }

    /// A prepared statement is one statement, and a read-only session also refuses DDL.
    async fn probe(&self, text: &str) -> Result<Vec<Vec<String>>> {
        let request = format!(
            "SET SESSION TRANSACTION READ ONLY; SET sql_mode = DEFAULT, time_zone = DEFAULT, @probe = convert(x'{}' USING utf8mb4);
             PREPARE probe FROM @probe; EXECUTE probe",
            hex::encode(text)
        );
        let rows = self
            .client
            .with_own_connection(async |connection| query(connection, &request).await)
            .await?
            .remove(3);
        let as_text = |value| match value {
            Param::Int(Some(value)) => value.to_string(),
            Param::Time(Some(time)) => time.to_string(),
            Param::Blob(Some(bytes)) => String::from_utf8_lossy(&bytes).into_owned(),
            _ => "null".to_owned(),
        };
        rows.decode(|row| Ok(row.all()?.into_iter().map(as_text).collect()))
    }
}
