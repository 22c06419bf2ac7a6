//! Estorno's tables, and every statement that touches them.
//!
//! The modules at this level hold SQL that both databases share. What differs is behind `Backend`, in
//! `postgres/` and `sqlite/`. This crate is internal and its API changes between releases.

mod access;
mod agenda;
mod audit;
mod backend;
mod bookmark;
mod capture;
mod copies;
mod definitions;
mod error;
mod events;
mod flows;
mod keys;
mod leases;
mod lineage;
mod mail;
mod outbox;
mod pieces;
mod postgres;
mod producers;
mod repair;
mod retention;
mod routes;
mod saga_list;
mod sagas;
mod session;
mod signal_routes;
mod sql;
mod sqlite;
mod survey;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use access::Access;
pub use access::{DEADLINE, Share};
pub use agenda::{Agenda, Floor, Owned};
pub use audit::{Owed, Stretch};
use backend::Backend;
pub use bookmark::{Bookmark, Listed};
pub use capture::{Barrier, CaptureStatus, Capturer, Change, Chores, SlotStatus, SourceStatus, Stream};
pub use error::{Error, Result};
use estorno_core::{checkup::Finding, config::Database, environment::Environment, leases::Token};
pub use events::{Delivery, DeliveryState, EventFilter, EventSummary};
pub use flows::{FlowFilter, FlowStatus, Look};
use jiff::Timestamp;
pub use keys::{Claim, KeyChange, KeyFilter, KeyState, KeySummary, KeyWrite};
pub use lineage::{Handled, Link};
pub use mail::{Letter, Stray, StrayCounts, StraySignal};
pub use outbox::Cursor;
pub use routes::RouteStatus;
pub use saga_list::{SagaCounts, SagaFilter, SagaSummary};
pub use sagas::{MAIL_BATCH, SHARDS, SagaKey, SagaWrite, StoredSaga};
pub use session::{Changes, Page, RouteSession};
pub use signal_routes::{HeldEvent, Horizon, SignalRoute, SignalTarget};
use sql::{Rows, sql};

/// A handle on one database. Clones share its connections.
#[derive(Clone)]
pub struct Store(Arc<dyn Backend>);

#[derive(Debug)]
pub struct Migrated {
    /// The format that it found.
    pub from: usize,
    pub changed: bool,
}

impl Store {
    /// Makes no connection yet.
    pub fn open(database: &Database, environment: &Environment) -> Result<Self> {
        Ok(Self(match database {
            Database::Postgres { url } => Arc::new(postgres::Postgres::open(url, environment)?),
            Database::Sqlite { path } => Arc::new(sqlite::Sqlite::open(path, false)),
        }))
    }

    /// For another service's database. A SQLite file is neither created nor changed.
    pub fn open_to_read(database: &Database, environment: &Environment) -> Result<Self> {
        match database {
            Database::Sqlite { path } => Ok(Self(Arc::new(sqlite::Sqlite::open(path, true)))),
            Database::Postgres { .. } => Self::open(database, environment),
        }
    }

    /// A handle for one kind of a node's work, whose statements each get `deadline`.
    pub fn for_work(&self, share: Share, deadline: Duration) -> Self {
        Self(self.0.with_access(Access { share, deadline }))
    }

    /// The database's time.
    pub async fn clock(&self) -> Result<Timestamp> {
        self.0.read(sql!("SELECT estorno.clock(0)")).await?.one()?.take()
    }

    /// The rows of a user's own query, as text. It cannot write.
    pub async fn probe(&self, query: &str) -> Result<Vec<Vec<String>>> {
        self.0.probe(query).await
    }

    /// The server's settings and sessions, as far as they bear on Estorno. It needs no tables.
    pub async fn examine(&self) -> Result<Vec<Finding>> {
        self.0.examine().await
    }

    /// The format of the tables that this version uses.
    pub fn format(&self) -> usize {
        self.0.migrations().len()
    }

    /// The SQL that upgrades tables of that format. Format 0 is an empty database.
    pub fn upgrade_sql(&self, from: usize) -> String {
        self.0.migrations().get(from..).unwrap_or_default().join("\n")
    }

    /// Installs or upgrades the tables.
    pub async fn migrate(&self) -> Result<Migrated> {
        let from = self.0.migrate().await?;
        if from > self.format() {
            self.check_version(from)?;
        }
        Ok(Migrated { from, changed: self.adopt_copy().await? || from < self.format() })
    }

    /// Ends [`Error::Copied`], and says whether there was anything to do. It may rewrite the whole outbox.
    pub async fn adopt_copy(&self) -> Result<bool> {
        match self.0.check_origin().await {
            Err(Error::Copied) => self.0.adopt_copy().await,
            checked => checked.map(|()| false),
        }
    }

    /// Fails unless the tables are the ones that this version expects.
    pub async fn check_schema(&self) -> Result<()> {
        self.check_version(self.0.schema_version().await?)?;
        self.0.check_origin().await
    }

    /// What the migrations made and the database no longer has, each as in "the table `steps`".
    pub async fn missing_objects(&self) -> Result<Vec<String>> {
        let (present, sql) = (self.0.objects().await?, self.upgrade_sql(0));
        let made = sql.lines().filter_map(|line| {
            let rest = line.strip_prefix("CREATE ")?;
            let mut words = rest.split([' ', '(']).filter(|word| !["CONSTRAINT", "UNIQUE"].contains(word));
            let kind = words
                .next()
                .filter(|kind| ["TABLE", "VIEW", "INDEX", "FUNCTION", "TRIGGER"].contains(kind))?;
            Some((kind.to_lowercase(), words.next()?))
        });
        let missing =
            made.filter(|(_, name)| !present.iter().any(|own| own == name.trim_start_matches("estorno.")));
        let missing = BTreeSet::from_iter(missing.map(|(kind, name)| format!("the {kind} `{name}`")));
        Ok(missing.into_iter().collect())
    }

    fn check_version(&self, found: usize) -> Result<()> {
        let known = self.0.migrations().len();
        let message = match found {
            _ if found == known => return Ok(()),
            0 => "this database has no Estorno tables yet: run `estorno migrate`".to_owned(),
            _ if found < known => {
                format!("the tables are at version {found}, not {known}: run `estorno migrate`")
            }
            _ => {
                return Err(Error::Superseded(format!(
                    "the tables are at version {found}, newer than this binary's {known}: upgrade Estorno"
                )));
            }
        };
        Err(Error::Setup(message))
    }
}
