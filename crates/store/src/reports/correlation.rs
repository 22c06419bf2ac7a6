//! Finding what belongs together: events by their ids and keys, who handled them, and sagas. It only reads, so it serves
//! for a peer too.

use async_trait::async_trait;
use estorno_core::{error::Result, event::Mention, limits};
use jiff::Timestamp;

use super::sagas::SagaReports;
use crate::{
    relay::KIND,
    sagas::SagaKey,
    sql::{FromRow, Row, sql},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Link {
    Id,
    Key,
    Correlation,
    Causation,
}

#[derive(Debug)]
pub struct Handled {
    pub event: String,
    pub consumer: String,
    pub at: Timestamp,
}

impl FromRow for Handled {
    fn from_row(row: &mut Row) -> Result<Self> {
        Ok(Self {
            event: row.get("message_id")?,
            consumer: row.get("consumer")?,
            at: row.get("processed_at").unwrap_or_default(),
        })
    }
}

/// When the first event of one type was written under one correlation id.
pub struct FirstOfKind {
    pub correlation_id: String,
    pub kind: String,
    pub at: Timestamp,
}

impl FromRow for FirstOfKind {
    fn from_row(row: &mut Row) -> Result<Self> {
        Ok(Self {
            correlation_id: row.get("correlation_id")?,
            kind: row.get("kind")?,
            at: row.get("created_at").unwrap_or_default(),
        })
    }
}

/// SQL: what a [`Mention`] is read from. `cut` is the database's SQL for the start of a text.
pub(crate) fn mention_columns(cut: fn(&str, usize) -> String) -> String {
    let texts = [
        ("o.id", "id"),
        ("o.topic", "topic"),
        (KIND, "kind"),
        ("o.key", "key"),
        ("coalesce(o.correlation_id, o.id)", "correlation_id"),
        ("o.causation_id", "causation_id"),
    ];
    texts.map(|(text, name)| format!("{} AS {name}, ", cut(text, limits::ATTRIBUTE_BYTES))).concat()
        + "o.created_at"
}

impl FromRow for Mention {
    fn from_row(row: &mut Row) -> Result<Self> {
        Ok(Self {
            id: row.get("id")?,
            topic: row.get("topic")?,
            kind: row.get("kind")?,
            key: row.get("key")?,
            correlation_id: row.get("correlation_id")?,
            causation_id: row.get("causation_id")?,
            created_at: row.get("created_at").unwrap_or_default(),
        })
    }
}

/// An event with no correlation id counts as having its own id for one.
#[async_trait]
pub trait CorrelationReports: SagaReports {
    /// The events that have one of `values` in this column, the newest first.
    async fn mentions(&self, link: Link, values: &[String], limit: usize) -> Result<Vec<Mention>>;

    async fn first_of_each_kind(&self, correlation_ids: &[String]) -> Result<Vec<FirstOfKind>>;

    /// By any consumer.
    async fn handlings(&self, events: &[String]) -> Result<Vec<Handled>> {
        let consumers = self.distinct_values("inbox", "consumer").await?;
        let select = sql!(
            "SELECT message_id, consumer, processed_at FROM estorno.inbox WHERE message_id = ANY ($1) AND consumer = ANY ($2)",
            events,
            &consumers[..]
        );
        self.read(select).await?.all()
    }

    /// The sagas that have one of `ids`, or one of `correlation_ids`. Each comes with its correlation id.
    async fn linked_sagas(
        &self,
        ids: &[String],
        correlation_ids: &[String],
        limit: usize,
    ) -> Result<Vec<(SagaKey, String)>> {
        let names = self.saga_names().await?;
        let sagas = "SELECT name, id, correlation_id FROM estorno.sagas WHERE";
        let select = sql!(
            "{sagas} name = ANY ($1) AND id = ANY ($2)
             UNION {sagas} name = ANY ($1) AND id = ANY ($3) AND correlation_id = id
             UNION {sagas} correlation_id = ANY ($3) AND correlation_id <> id LIMIT $4",
            &names[..],
            ids,
            correlation_ids,
            limit
        );
        self.read(select).await?.decode(|row| Ok((SagaKey::from_row(row)?, row.get("correlation_id")?)))
    }
}
