//! Listing and counting sagas, in a time that does not grow with those that have ended.

use std::cmp::Ordering;

use async_trait::async_trait;
use estorno_core::{error::Result, leases::SHARD_PREFIX, saga::SagaState};
use jiff::Timestamp;
use serde::Serialize;

use crate::{
    cluster::HOLDER_IS_ALIVE,
    page_token::{Listed, PageToken},
    sagas::{SHARDS, SagaKey},
    sql::{Connection, Row, Statement, from_row, sql},
};

#[derive(Debug, Default)]
pub struct SagaFilter {
    pub name: Option<String>,
    /// Its id, or its correlation id.
    pub id: Option<String>,
    pub state: Option<SagaState>,
    pub stuck: bool,
    /// Only those that have not ended.
    pub open: bool,
    pub after: Option<PageToken>,
}

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct SagaSummary {
    pub name: String,
    pub id: String,
    #[schema(value_type = SagaState)]
    pub state: String,
    pub stuck: bool,
    pub stuck_reason: Option<String>,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
}

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct SagaCounts {
    pub running: u64,
    pub compensating: u64,
    pub stuck: u64,
    /// Waiting for room at a participant.
    pub queued: u64,
    /// Defined in Rust, with no running process that has their code.
    pub unowned: u64,
}

impl SagaSummary {
    pub fn key(self) -> SagaKey {
        SagaKey { name: self.name, id: self.id }
    }
}

impl Listed for SagaSummary {
    fn page_token(&self) -> PageToken {
        PageToken::at(self.started_at, [&self.name, &self.id])
    }
}

from_row!(SagaCounts { running, compensating, stuck, queued, unowned });

const WALKED_AT_ONCE: usize = 1000;

#[async_trait]
pub trait SagaReports: Connection {
    /// Shows `visit` every saga, in pages that each fit a short statement. A row has the `columns`, whose parameters come first.
    async fn walk_sagas(
        &self,
        columns: Statement,
        visit: &mut (dyn for<'r> FnMut(SagaKey, &'r mut Row) -> Result<()> + Send),
    ) -> Result<()> {
        for name in self.saga_names().await? {
            let mut after = Some(String::new());
            while let Some(last) = after.take() {
                let mut page = Statement { params: columns.params.clone(), ..sql!("") };
                let (own_name, last) = (page.bind(name.as_str()), page.bind(last));
                page.sql = format!(
                    "SELECT id, {} FROM estorno.sagas WHERE name = {own_name} AND id > {last} ORDER BY id LIMIT {WALKED_AT_ONCE}",
                    columns.sql
                );
                for mut row in self.read(page).await?.into_rows() {
                    let id = after.insert(row.get("id")?).clone();
                    visit(SagaKey { name: name.clone(), id }, &mut row)?;
                }
            }
        }
        Ok(())
    }

    /// The values of a column that leads an index. It hops through the index, however many rows there are.
    async fn distinct_values(&self, table: &str, column: &str) -> Result<Vec<String>> {
        let select = sql!(
            "WITH RECURSIVE names (name) AS (
                 SELECT min({column}) FROM estorno.{table}
                 UNION ALL SELECT (SELECT min(t.{column}) FROM estorno.{table} t WHERE t.{column} > names.name) FROM names WHERE name IS NOT NULL)
             SELECT name FROM names WHERE name IS NOT NULL"
        );
        self.read(select).await?.values()
    }

    async fn saga_names(&self) -> Result<Vec<String>> {
        self.distinct_values("sagas", "name").await
    }

    /// The newest first.
    async fn sagas(&self, filter: &SagaFilter, limit: usize) -> Result<Vec<SagaSummary>> {
        let names = match &filter.name {
            Some(name) => vec![name.clone()],
            None => self.saga_names().await?,
        };
        let mut found = Vec::new();
        for name in names {
            found.extend(self.sagas_named(&name, filter, limit).await?);
            // It is stable, so that ids stay in the order of the database's collation.
            found.sort_by(|one, other| (other.started_at, &other.name).cmp(&(one.started_at, &one.name)));
            found.truncate(limit);
        }
        Ok(found)
    }

    /// It merges a few ranges, each of which one index has in order.
    async fn sagas_named(&self, name: &str, filter: &SagaFilter, limit: usize) -> Result<Vec<SagaSummary>> {
        let is_wanted = |state: &SagaState| {
            filter.state.is_none_or(|wanted| wanted == *state)
                && !((filter.open || filter.stuck) && state.has_ended())
        };
        let states = Vec::from_iter(SagaState::ALL.into_iter().filter(is_wanted).map(SagaState::as_str));
        if states.is_empty() {
            return Ok(Vec::new());
        }
        let mut select = sql!("", name, limit);
        // `|| ''` keeps the plan off the index of states, where a narrower one serves.
        let rest = format!(
            "state || '' IN ('{}') AND {}",
            states.join("', '"),
            if filter.stuck { "stuck IS NOT NULL" } else { "true" }
        );
        let ranges = match filter.id.as_deref().map(|id| select.bind(id)) {
            Some(id) => vec![
                format!("name = $1 AND id = {id} AND {rest}"),
                format!("name || '' = $1 AND correlation_id = {id} AND correlation_id <> id AND {rest}"),
            ],
            None if filter.stuck => vec![format!("name = $1 AND {rest}")],
            None => states.iter().map(|state| format!("name = $1 AND state = '{state}'")).collect(),
        };
        let is_later = filter.after.as_ref().map_or(
            "true".to_owned(),
            |PageToken { time, names: [last, id], .. }| {
                let time = select.bind(*time);
                match name.cmp(last) {
                    Ordering::Less => format!("started_at <= {time}"),
                    Ordering::Equal => format!(
                        "started_at <= {time} AND (started_at < {time} OR id < {})",
                        select.bind(id.as_str())
                    ),
                    Ordering::Greater => format!("started_at < {time}"),
                }
            },
        );
        let order = "ORDER BY started_at DESC, id DESC LIMIT $2";
        let ranges = ranges.iter().map(|range| {
            format!("SELECT * FROM (SELECT id, state, stuck, started_at, ended_at FROM estorno.sagas WHERE {range} AND {is_later} {order}) part")
        });
        select.sql = format!("SELECT * FROM ({}) merged {order}", Vec::from_iter(ranges).join(" UNION ALL "));
        self.read(select).await?.decode(|row| {
            let stuck_reason: Option<String> = row.get("stuck")?;
            Ok(SagaSummary {
                name: name.to_owned(),
                id: row.get("id")?,
                state: row.get("state")?,
                stuck: stuck_reason.is_some(),
                stuck_reason,
                started_at: row.get("started_at")?,
                ended_at: row.get("ended_at")?,
            })
        })
    }

    async fn count_sagas(&self) -> Result<SagaCounts> {
        let count = "SELECT count(*) FROM estorno.sagas WHERE";
        let select = sql!(
            "SELECT ({count} state = 'running') AS running, ({count} state = 'compensating') AS compensating,
                 ({count} stuck IS NOT NULL AND ended_at IS NULL) AS stuck, ({count} waits_for IS NOT NULL) AS queued,
                 ({count} shard >= {SHARDS} AND wake_at IS NOT NULL
                     AND '{SHARD_PREFIX}' || shard NOT IN (SELECT name FROM estorno.leases l WHERE {HOLDER_IS_ALIVE})) AS unowned"
        );
        self.read(select).await?.only()
    }
}
