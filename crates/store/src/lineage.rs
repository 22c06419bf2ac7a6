//! Finding what belongs together: events by their ids and keys, who handled them, and sagas. It only reads, so it serves
//! for a peer too.

use estorno_core::{event::Mention, limits};
use jiff::Timestamp;

use crate::{
    Result, SagaKey, Store,
    outbox::KIND,
    sql::{Param, Row, Rows, sql},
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

impl Store {
    /// The values of a column that leads an index. It hops through the index, however many rows there are.
    pub(crate) async fn distinct(&self, table: &str, column: &str) -> Result<Vec<String>> {
        let select = sql!(
            "WITH RECURSIVE names (name) AS (
                 SELECT min({column}) FROM estorno.{table}
                 UNION ALL SELECT (SELECT min(t.{column}) FROM estorno.{table} t WHERE t.{column} > names.name) FROM names WHERE name IS NOT NULL)
             SELECT name FROM names WHERE name IS NOT NULL"
        );
        self.0.read(select).await?.decode(Row::take)
    }

    /// SQL: the event `o` has one of the values in `$1`.
    fn is_linked(&self, link: Link) -> String {
        match link {
            Link::Id => self.0.is_in("o.id", "$1"),
            Link::Key => self.0.is_in_hashed("o.key", "$1"),
            Link::Causation => self.0.is_in_hashed("o.causation_id", "$1"),
            Link::Correlation => {
                let (named, own) = (self.0.is_in_hashed("o.correlation_id", "$1"), self.is_linked(Link::Id));
                format!("({named} OR (o.correlation_id IS NULL AND {own}))")
            }
        }
    }

    /// The newest first.
    pub async fn mentions(&self, link: Link, values: &[String], limit: usize) -> Result<Vec<Mention>> {
        let columns =
            ["o.id", "o.topic", KIND, "o.key", "coalesce(o.correlation_id, o.id)", "o.causation_id"];
        let (columns, is_linked) = (
            columns.map(|column| self.0.start_of(column, limits::ATTRIBUTE_BYTES)).join(", "),
            self.is_linked(link),
        );
        // `+ 0` keeps the plan off the primary key, which would scan the whole table.
        let select = sql!(
            "SELECT {columns}, o.created_at FROM estorno.outbox o WHERE {is_linked} ORDER BY o.seq + 0 DESC LIMIT $2",
            Param::texts(values),
            limit
        );
        self.0.read(select).await?.decode(|row| {
            Ok(Mention {
                id: row.take()?,
                topic: row.take()?,
                kind: row.take()?,
                key: row.take()?,
                correlation_id: row.take()?,
                causation_id: row.take()?,
                created_at: row.take().unwrap_or_default(),
            })
        })
    }

    /// For each of these correlation ids and each type of its events, when the first was written.
    pub async fn first_of_each_kind(
        &self,
        correlation_ids: &[String],
    ) -> Result<Vec<(String, String, Timestamp)>> {
        let (kind, is_linked) =
            (self.0.start_of(KIND, limits::ATTRIBUTE_BYTES), self.is_linked(Link::Correlation));
        let select = sql!(
            "SELECT coalesce(o.correlation_id, o.id), {kind}, min(o.created_at) FROM estorno.outbox o WHERE {is_linked} GROUP BY 1, 2",
            Param::texts(correlation_ids)
        );
        self.0
            .read(select)
            .await?
            .decode(|row| Ok((row.take()?, row.take()?, row.take().unwrap_or_default())))
    }

    /// By any consumer.
    pub async fn handlings(&self, events: &[String]) -> Result<Vec<Handled>> {
        let consumers = self.distinct("inbox", "consumer").await?;
        let (is_wanted, is_known) = (self.0.is_in("message_id", "$1"), self.0.is_in("consumer", "$2"));
        let select = sql!(
            "SELECT message_id, consumer, processed_at FROM estorno.inbox WHERE {is_wanted} AND {is_known}",
            Param::texts(events),
            Param::texts(consumers)
        );
        self.0.read(select).await?.decode(|row| {
            Ok(Handled { event: row.take()?, consumer: row.take()?, at: row.take().unwrap_or_default() })
        })
    }

    /// The sagas that have one of `ids`, or one of `correlation_ids`. Each comes with its correlation id.
    pub async fn linked_sagas(
        &self,
        ids: &[String],
        correlation_ids: &[String],
        limit: usize,
    ) -> Result<Vec<(SagaKey, String)>> {
        let names = self.saga_names().await?;
        let [is_known, has_id, has_correlation] = [("name", "$1"), ("id", "$2"), ("correlation_id", "$3")]
            .map(|(column, list)| self.0.is_in(column, list));
        let (is_own, columns) = (self.0.is_in("id", "$3"), "name, id, correlation_id");
        let select = sql!(
            "SELECT {columns} FROM estorno.sagas WHERE {is_known} AND {has_id}
             UNION SELECT {columns} FROM estorno.sagas WHERE {is_known} AND {is_own} AND correlation_id = id
             UNION SELECT {columns} FROM estorno.sagas WHERE {has_correlation} AND correlation_id <> id LIMIT $4",
            Param::texts(names),
            Param::texts(ids),
            Param::texts(correlation_ids),
            limit
        );
        self.0
            .read(select)
            .await?
            .decode(|row| Ok((SagaKey { name: row.take()?, id: row.take()? }, row.take()?)))
    }
}
