//! Installing, upgrading and checking the tables.

use std::collections::BTreeSet;

use async_trait::async_trait;
use estorno_core::{
    checkup::Finding,
    error::{Kind, Result},
};
use jiff::Timestamp;

use crate::sql::{Connection, sql};

#[derive(Debug)]
pub struct Migrated {
    /// The format that it found.
    pub from: usize,
    pub changed: bool,
}

#[async_trait]
pub trait SchemaStore: Connection {
    /// The SQL for each format, from the first.
    fn migrations(&self) -> &'static [&'static str];

    /// The format of the stored tables, or zero if there are none.
    async fn schema_version(&self) -> Result<usize>;

    /// Applies the missing migrations, and returns the format that it found. If it is killed halfway, the next call
    /// must finish the job. Two calls at once must not both apply a migration.
    async fn apply_migrations(&self) -> Result<usize>;

    /// The names of Estorno's tables, views, indexes, functions and enabled triggers, without their schema.
    async fn objects(&self) -> Result<Vec<String>>;

    /// Fails as [`Kind::Copied`] if the tables were copied here in a way that makes the stored cursors wrong.
    async fn check_origin(&self) -> Result<()> {
        Ok(())
    }

    /// Ends [`Kind::Copied`] by moving each cursor back to a safe place, and says whether it had to. Events may then
    /// repeat, and none is skipped. It may rewrite the whole outbox.
    async fn adopt_copy(&self) -> Result<bool> {
        Ok(false)
    }

    /// The server's settings and sessions, as far as they bear on Estorno. It needs no tables.
    async fn examine(&self) -> Result<Vec<Finding>>;

    /// The rows of a user's own query, as text. The query must be unable to write.
    async fn probe(&self, query: &str) -> Result<Vec<Vec<String>>>;

    /// The database's time.
    async fn clock(&self) -> Result<Timestamp> {
        self.read(sql!("SELECT estorno.clock(0)")).await?.value()
    }

    /// The format of the tables that this version uses.
    fn format(&self) -> usize {
        self.migrations().len()
    }

    /// The SQL that upgrades tables of that format. Format 0 is an empty database.
    fn upgrade_sql(&self, from: usize) -> String {
        self.migrations().get(from..).unwrap_or_default().join("\n")
    }

    /// Installs or upgrades the tables.
    async fn migrate(&self) -> Result<Migrated> {
        let from = self.apply_migrations().await?;
        if from > self.format() {
            check_format(from, self.format())?;
        }
        Ok(Migrated { from, changed: self.adopt_copy().await? || from < self.format() })
    }

    /// Fails unless the tables are the ones that this version expects.
    async fn check_schema(&self) -> Result<()> {
        check_format(self.schema_version().await?, self.format())?;
        self.check_origin().await
    }

    /// What the migrations made and the database no longer has, each as in "the table `steps`".
    async fn missing_objects(&self) -> Result<Vec<String>> {
        let present = self.objects().await?;
        let sql = self.upgrade_sql(0);
        let made = sql.lines().filter_map(|line| {
            let rest = line.strip_prefix("CREATE ")?;
            let mut words = rest
                .split([' ', '('])
                .filter(|word| !["CONSTRAINT", "UNIQUE", "IF", "NOT", "EXISTS"].contains(word));
            let kind = words.next().filter(|kind| {
                ["TABLE", "VIEW", "INDEX", "FUNCTION", "PROCEDURE", "TRIGGER"].contains(kind)
            })?;
            Some((kind.to_lowercase(), words.next()?))
        });
        let missing =
            made.filter(|(_, name)| !present.iter().any(|own| own == name.trim_start_matches("estorno.")));
        let missing = BTreeSet::from_iter(missing.map(|(kind, name)| format!("the {kind} `{name}`")));
        Ok(missing.into_iter().collect())
    }
}

fn check_format(found: usize, known: usize) -> Result<()> {
    let migrate = "run `estorno migrate`";
    Err(match found {
        _ if found == known => return Ok(()),
        0 => Kind::Setup.error("this database has no Estorno tables yet").with_fix(migrate),
        _ if found < known => {
            Kind::Setup.error(format!("the tables are of format {found}, not {known}")).with_fix(migrate)
        }
        _ => Kind::Superseded
            .error(format!("the tables are of format {found}, newer than this binary's {known}"))
            .with_fix("upgrade Estorno"),
    })
}
