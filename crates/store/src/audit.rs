//! What an audit reads. Each statement covers one stretch of the outbox, so that memory does not grow with it.

use std::ops::Range;

use estorno_core::limits;
use jiff::Timestamp;

use crate::{
    DeliveryState, Result, SagaKey, Store,
    backend::IS_REPLAYING,
    sql::{Param, Row, Rows, Statement, sql},
};

/// Some of the outbox: a range of `seq`, and within it the events written in a range of time.
#[derive(Debug, Clone)]
pub struct Stretch {
    pub seqs: Range<i64>,
    pub since: Option<Timestamp>,
    pub until: Timestamp,
}

/// An event that a route is meant to deliver.
#[derive(Debug, Clone)]
pub struct Owed {
    pub id: String,
    pub topic: String,
    pub created_at: Timestamp,
    pub state: DeliveryState,
}

const IN_STRETCH: &str =
    "o.seq >= $1 AND o.seq < $2 AND ($3 IS NULL OR o.created_at >= $3) AND o.created_at < $4";

impl Stretch {
    fn statement(&self) -> Statement {
        sql!("", self.seqs.start, self.seqs.end, self.since, self.until)
    }
}

impl Store {
    /// From the first event at or after `first` to the end of the outbox. Empty if there is none.
    pub async fn seqs_from(&self, first: i64) -> Result<Range<i64>> {
        let select = sql!(
            "SELECT coalesce((SELECT min(seq) FROM estorno.outbox WHERE seq >= $1), $1), coalesce((SELECT max(seq) FROM estorno.outbox) + 1, $1)",
            first
        );
        let mut row = self.0.read(select).await?.one()?;
        Ok(row.take()?..row.take()?)
    }

    /// How many events there are, and the ids of those that match no route.
    pub async fn tally(&self, stretch: &Stretch) -> Result<(u64, Vec<String>)> {
        let (routed, id) = (self.routed(), self.0.start_of("o.id", limits::ATTRIBUTE_BYTES));
        let sql = format!(
            "SELECT CASE WHEN NOT {routed} THEN {id} END, count(*) FROM estorno.outbox o WHERE {IN_STRETCH} GROUP BY 1"
        );
        let rows = self.0.read(Statement { sql, ..stretch.statement() }).await?;
        let groups = rows.decode(|row| Ok((row.take::<Option<String>>()?, row.take::<u64>()?)))?;
        Ok((
            groups.iter().map(|(_, count)| count).sum(),
            groups.into_iter().filter_map(|(id, _)| id).collect(),
        ))
    }

    pub async fn owed_by(&self, route: &str, stretch: &Stretch) -> Result<Vec<Owed>> {
        let mut select = stretch.statement();
        let (route, owed, passed) = (select.bind(route), self.owed(), self.0.passed());
        let [id, topic] = ["o.id", "o.topic"].map(|column| self.0.start_of(column, limits::ATTRIBUTE_BYTES));
        select.sql = format!(
            "SELECT {id}, {topic}, o.created_at, coalesce(
                 (SELECT min(h.state) FROM estorno.held h WHERE h.seq = o.seq AND h.route + 0 = r.id),
                 CASE WHEN NOT {passed} OR {IS_REPLAYING} THEN 'pending' END)
             FROM estorno.routes r, estorno.outbox o WHERE r.name = {route} AND {IN_STRETCH} AND {owed}"
        );
        self.0.read(select).await?.decode(|row| {
            let (id, topic, created_at) = (row.take()?, row.take()?, row.take().unwrap_or_default());
            Ok(Owed { id, topic, created_at, state: take_state(row)? })
        })
    }

    /// When the consumer handled each of these events that it has.
    pub async fn handled_by(&self, consumer: &str, events: Vec<&str>) -> Result<Vec<(String, Timestamp)>> {
        let (events, rows) = (Param::texts(events), self.0.inbox_rows("$1", "$2"));
        let select = sql!("SELECT i.message_id, i.processed_at FROM {rows}", consumer, events);
        self.0.read(select).await?.decode(|row| Ok((row.take()?, row.take().unwrap_or_default())))
    }

    /// Those of these events that came from a broker and have been set aside here.
    pub async fn set_aside_copies(&self, events: Vec<&str>) -> Result<Vec<(String, DeliveryState)>> {
        let is_wanted = self.0.is_in("c.id", "$1");
        let select = sql!(
            "SELECT c.id, h.state FROM estorno.copies c JOIN estorno.held h ON h.route = c.route AND h.position = c.position WHERE {is_wanted}",
            Param::texts(events)
        );
        self.0.read(select).await?.decode(|row| Ok((row.take()?, take_state(row)?)))
    }

    /// The topics that routes here read from brokers, where messages may be waiting.
    pub async fn topics_behind(&self) -> Result<Vec<String>> {
        let select = sql!(
            "SELECT topics FROM estorno.routes WHERE broker_group IS NOT NULL AND ($1 OR backlog > 0 OR paused OR error IS NOT NULL)",
            self.live_nodes().await? == 0
        );
        Ok(self.0.read(select).await?.decode(Row::take_json::<Vec<String>>)?.concat())
    }

    /// Those that are stuck, and those that should have ended or moved before `time`.
    pub async fn overdue_sagas(&self, time: Timestamp, limit: usize) -> Result<Vec<SagaKey>> {
        let in_use = sql!("SELECT DISTINCT definition FROM estorno.sagas WHERE wake_at IS NOT NULL");
        let mut select = sql!("", limit, time, self.live_nodes().await? == 0);
        let mut reasons = vec!["stuck IS NOT NULL".to_owned(), "($3 AND wake_at < $2)".to_owned()];
        for hash in self.0.read(in_use).await?.decode(Row::take::<String>)? {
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
        self.0.read(select).await?.decode(|row| Ok(SagaKey { name: row.take()?, id: row.take()? }))
    }
}

fn take_state(row: &mut Row) -> Result<DeliveryState> {
    Ok(match row.take::<Option<String>>()?.as_deref() {
        None => DeliveryState::Delivered,
        Some("pending") => DeliveryState::Pending,
        Some("parked") => DeliveryState::Parked,
        Some("discarded") => DeliveryState::Discarded,
        Some("held") => DeliveryState::Held,
        Some(_) => DeliveryState::Waiting,
    })
}
