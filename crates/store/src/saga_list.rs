//! Listing and counting sagas, in a time that does not grow with those that have ended.

use std::cmp::Ordering;

use estorno_core::saga::SagaState;
use jiff::Timestamp;
use serde::Serialize;

use crate::{
    Bookmark, Listed, Result, SHARDS, SagaKey, Store,
    leases::HOLDER_IS_ALIVE,
    sql::{Rows, sql},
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
    pub after: Option<Bookmark>,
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
    fn bookmark(&self) -> Bookmark {
        Bookmark::at(self.started_at, [&self.name, &self.id])
    }
}

impl Store {
    pub async fn saga_names(&self) -> Result<Vec<String>> {
        self.distinct("sagas", "name").await
    }

    /// The newest first.
    pub async fn sagas(&self, filter: &SagaFilter, limit: usize) -> Result<Vec<SagaSummary>> {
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
            |Bookmark { time, names: [last, id], .. }| {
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
        self.0.read(select).await?.decode(|row| {
            let (id, state, stuck_reason) = (row.take()?, row.take()?, row.take::<Option<_>>()?);
            let (name, stuck) = (name.to_owned(), stuck_reason.is_some());
            Ok(SagaSummary {
                name,
                id,
                state,
                stuck,
                stuck_reason,
                started_at: row.take()?,
                ended_at: row.take()?,
            })
        })
    }

    pub async fn count_sagas(&self) -> Result<SagaCounts> {
        let unowned = format!(
            "shard >= {SHARDS} AND wake_at IS NOT NULL AND 'sagas:' || shard NOT IN (SELECT name FROM estorno.leases l WHERE {HOLDER_IS_ALIVE})"
        );
        let kinds = [
            "state = 'running'",
            "state = 'compensating'",
            "stuck IS NOT NULL AND ended_at IS NULL",
            "waits_for IS NOT NULL",
            &unowned,
        ];
        let counts =
            kinds.map(|kind| format!("(SELECT count(*) FROM estorno.sagas WHERE {kind})")).join(", ");
        let mut row = self.0.read(sql!("SELECT {counts}")).await?.one()?;
        Ok(SagaCounts {
            running: row.take()?,
            compensating: row.take()?,
            stuck: row.take()?,
            queued: row.take()?,
            unowned: row.take()?,
        })
    }
}
