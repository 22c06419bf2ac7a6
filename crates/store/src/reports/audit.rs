//! What an audit reads. Each statement covers one range of the outbox, so that memory does not grow with it.

use std::ops::Range;

use async_trait::async_trait;
use estorno_core::error::Result;
use jiff::Timestamp;

use super::correlation::Handled;
use crate::{
    cluster::ClusterStore,
    relay::{DeliveryState, WITH_MESSAGE},
    sagas::{DefinitionStore, SagaKey},
    sql::{FromRow, Param, Row, Rows, Statement, sql},
};

/// Some of the outbox: a range of `seq`, and within it the events written in a range of time.
#[derive(Debug, Clone)]
pub struct OutboxRange {
    pub seqs: Range<i64>,
    pub since: Option<Timestamp>,
    pub until: Timestamp,
}

/// SQL: the event `o` is in the range whose [`OutboxRange::statement`] this is.
pub(crate) const IN_RANGE: &str =
    "o.seq >= $1 AND o.seq < $2 AND ($3 IS NULL OR o.created_at >= $3) AND o.created_at < $4";

impl OutboxRange {
    pub(crate) fn statement(&self) -> Statement {
        sql!("", self.seqs.start, self.seqs.end, self.since, self.until)
    }
}

#[derive(Default)]
pub struct Tally {
    pub events: u64,
    /// The ids of those that match no route.
    pub unrouted: Vec<String>,
}

impl Tally {
    /// From a count of `events` for each `unrouted_id`, which is null for all that are routed.
    pub(crate) fn of(rows: Rows) -> Result<Self> {
        let mut tally = Self::default();
        for mut row in rows.into_rows() {
            tally.unrouted.extend(row.get::<Option<String>>("unrouted_id")?);
            tally.events += row.get::<u64>("events")?;
        }
        Ok(tally)
    }
}

/// An event that a route is meant to deliver.
#[derive(Debug, Clone)]
pub struct OwedEvent {
    pub id: String,
    pub topic: String,
    pub created_at: Timestamp,
    pub state: DeliveryState,
}

impl FromRow for OwedEvent {
    fn from_row(row: &mut Row) -> Result<Self> {
        Ok(Self {
            id: row.get("id")?,
            topic: row.get("topic")?,
            created_at: row.get("created_at").unwrap_or_default(),
            state: row.get("state")?,
        })
    }
}

#[async_trait]
pub trait AuditReports: ClusterStore + DefinitionStore {
    async fn tally(&self, range: &OutboxRange) -> Result<Tally>;

    async fn owed_by(&self, route: &str, range: &OutboxRange) -> Result<Vec<OwedEvent>>;

    /// Those of these events that the consumer has handled. Each is found by the inbox's key, however large the inbox.
    async fn handled_by(&self, consumer: &str, events: Vec<&str>) -> Result<Vec<Handled>>;

    /// From the first event at or after `first` to the end of the outbox. Empty if there is none.
    async fn seqs_from(&self, first: i64) -> Result<Range<i64>> {
        let select = sql!(
            "SELECT coalesce((SELECT min(seq) FROM estorno.outbox WHERE seq >= $1), $1) AS first_seq,
                 coalesce((SELECT max(seq) FROM estorno.outbox) + 1, $1) AS next_seq",
            first
        );
        let mut row = self.read(select).await?.one()?;
        Ok(row.get("first_seq")?..row.get("next_seq")?)
    }

    /// Those of these events that came from a broker and have been set aside here.
    async fn held_messages(&self, events: Vec<&str>) -> Result<Vec<(String, DeliveryState)>> {
        let select = sql!(
            "SELECT o.id, h.state FROM estorno.held h {WITH_MESSAGE} WHERE o.id = ANY ($1)",
            Param::texts(events)
        );
        self.read(select).await?.decode(|row| Ok((row.get("id")?, row.get("state")?)))
    }

    /// The topics that routes here read from brokers, where messages may be waiting.
    async fn topics_behind(&self) -> Result<Vec<String>> {
        let select = sql!(
            "SELECT topics FROM estorno.routes WHERE broker_group IS NOT NULL AND ($1 OR backlog > 0 OR paused OR error IS NOT NULL)",
            self.live_nodes().await? == 0
        );
        Ok(self.read(select).await?.decode(|row| row.json::<Vec<String>>("topics"))?.concat())
    }

    /// Those that are stuck, and those that should have ended or moved before `time`.
    async fn overdue_sagas(&self, time: Timestamp, limit: usize) -> Result<Vec<SagaKey>> {
        let in_use = sql!("SELECT DISTINCT definition FROM estorno.sagas WHERE wake_at IS NOT NULL");
        let mut select = sql!("", limit, time, self.live_nodes().await? == 0);
        let mut reasons = vec!["stuck IS NOT NULL".to_owned(), "($3 AND wake_at < $2)".to_owned()];
        for hash in self.read(in_use).await?.values::<String>()? {
            if let Some(deadline) = self.definition(&hash).await?.deadline {
                let started_before = time - deadline;
                reasons.push(format!(
                    "(definition = {} AND started_at < {})",
                    select.bind(hash),
                    select.bind(started_before)
                ));
            }
        }
        let reasons = reasons.join(" OR ");
        select.sql =
            format!("SELECT name, id FROM estorno.sagas WHERE wake_at IS NOT NULL AND ({reasons}) LIMIT $1");
        self.read(select).await?.all()
    }
}
