//! Finding events and repairing their deliveries, for operators.

use estorno_core::{event::Event, limits};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Error, Result, Store,
    outbox::{event_columns, take_event},
    sql::{Param, Rows, Statement, sql},
};

/// Where an event stands on one route.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeliveryState {
    Pending,
    Waiting,
    Held,
    Parked,
    Discarded,
    Delivered,
    /// No route matches it.
    Unrouted,
}

#[derive(Debug, Serialize)]
pub struct Delivery {
    pub route: Option<String>,
    pub state: DeliveryState,
    pub attempts: u32,
    pub retry_at: Option<Timestamp>,
    pub error: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct EventSummary {
    pub id: String,
    pub topic: String,
    pub key: Option<String>,
    pub created_at: Option<Timestamp>,
    #[serde(flatten)]
    pub delivery: Delivery,
}

/// Every condition that is set must hold.
#[derive(Debug, Default)]
pub struct EventFilter {
    pub ids: Vec<String>,
    pub route: Option<String>,
    pub topic: Option<String>,
    pub key: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

/// Names a held event whose outbox row was deleted, so that it can still be discarded.
const HELD_ID: &str = "coalesce(o.id, 'deleted-' || h.seq)";
const ASIDE: &str =
    "estorno.held h JOIN estorno.routes r ON r.id = h.route LEFT JOIN estorno.outbox o ON o.seq = h.seq";
const HAS_NO_ROW_ASIDE: &str =
    "NOT EXISTS (SELECT 1 FROM estorno.held h WHERE h.route = r.id AND h.seq = o.seq)";
const IS_REPLAYING: &str = "EXISTS (SELECT 1 FROM estorno.replays p WHERE p.route = r.id AND p.seq = o.seq)";

impl Store {
    /// The filter as SQL over `o` and, if it names a route, `r`.
    async fn conditions(&self, filter: &EventFilter, id: &str, statement: &mut Statement) -> Result<String> {
        let mut conditions = vec!["1 = 1".to_owned()];
        if !filter.ids.is_empty() {
            conditions.push(self.0.is_in(id, &statement.bind(Param::texts(&filter.ids))));
        }
        if let Some(route) = &filter.route {
            self.check_route_exists(route).await?;
            conditions.push(format!("r.name = {}", statement.bind(route.as_str())));
        }
        if let Some(topic) = &filter.topic {
            conditions.push(self.0.topic_matches(&statement.bind(Param::texts([self.0.pattern(topic)]))));
        }
        conditions.extend(filter.key.as_deref().map(|key| format!("o.key = {}", statement.bind(key))));
        conditions.extend(filter.since.map(|time| format!("o.created_at >= {}", statement.bind(time))));
        conditions.extend(filter.until.map(|time| format!("o.created_at < {}", statement.bind(time))));
        Ok(conditions.join(" AND "))
    }

    /// Up to `limit` deliveries, state by state: the newest if delivered, and otherwise the oldest.
    pub async fn deliveries(
        &self,
        filter: &EventFilter,
        states: &[DeliveryState],
        limit: usize,
    ) -> Result<Vec<EventSummary>> {
        let mut found = Vec::new();
        for &state in
            states.iter().filter(|&&state| state != DeliveryState::Unrouted || filter.route.is_none())
        {
            found.extend(self.deliveries_in(state, filter, limit - found.len()).await?);
        }
        Ok(found)
    }

    async fn deliveries_in(
        &self,
        state: DeliveryState,
        filter: &EventFilter,
        limit: usize,
    ) -> Result<Vec<EventSummary>> {
        let (passed, owed) = (self.0.passed(), self.owed());
        let on_route = format!(
            "r.name, 0, NULL, NULL FROM estorno.outbox o, estorno.routes r WHERE {owed} AND {HAS_NO_ROW_ASIDE}"
        );
        let (id, rest, order) = match state {
            DeliveryState::Pending => {
                ("o.id", format!("{on_route} AND (NOT {passed} OR {IS_REPLAYING})"), "o.seq")
            }
            DeliveryState::Delivered => {
                ("o.id", format!("{on_route} AND {passed} AND NOT {IS_REPLAYING}"), "o.seq DESC")
            }
            DeliveryState::Unrouted => (
                "o.id",
                format!("NULL, 0, NULL, NULL FROM estorno.outbox o WHERE NOT {}", self.routed()),
                "o.seq",
            ),
            aside => {
                let name = format!("{aside:?}").to_lowercase();
                (
                    HELD_ID,
                    format!("r.name, h.attempts, h.retry_at, h.error FROM {ASIDE} WHERE h.state = '{name}'"),
                    "h.seq",
                )
            }
        };
        let mut statement = sql!("", limit);
        let conditions = self.conditions(filter, id, &mut statement).await?;
        let columns = [id, "coalesce(o.topic, '')", "o.key"]
            .map(|column| self.0.start_of(column, limits::ATTRIBUTE_BYTES))
            .join(", ");
        statement.sql =
            format!("SELECT {columns}, o.created_at, {rest} AND {conditions} ORDER BY {order} LIMIT $1");
        self.0.read(statement).await?.decode(|row| {
            Ok(EventSummary {
                id: row.take::<Option<_>>()?.unwrap_or_default(),
                topic: row.take::<Option<_>>()?.unwrap_or_default(),
                key: row.take()?,
                created_at: row.take().ok(),
                delivery: Delivery {
                    route: row.take()?,
                    state,
                    attempts: row.take()?,
                    retry_at: row.take()?,
                    error: row.take()?,
                },
            })
        })
    }

    pub async fn event(&self, id: &str) -> Result<Option<Event>> {
        let columns = event_columns(&*self.0);
        Ok(self
            .0
            .read(sql!("SELECT {columns} FROM estorno.outbox o WHERE o.id = $1", id))
            .await?
            .decode(take_event)?
            .pop())
    }

    pub async fn count_unrouted(&self) -> Result<u64> {
        let routed = self.routed();
        self.0.read(sql!("SELECT count(*) FROM estorno.outbox o WHERE NOT {routed}")).await?.one()?.take()
    }

    /// Gives held and parked events a fresh allowance of attempts, starting now. Returns how many.
    pub async fn retry_events(&self, filter: &EventFilter) -> Result<usize> {
        self.change_held(filter, "state = 'waiting', attempts = 0, retry_at = NULL", "'held', 'parked'").await
    }

    /// Gives up on parked events, or on any set aside that are named by id. Returns how many.
    pub async fn discard_events(&self, filter: &EventFilter) -> Result<usize> {
        let states = if filter.ids.is_empty() { "'parked'" } else { "'waiting', 'held', 'parked'" };
        self.change_held(filter, "state = 'discarded', retry_at = NULL", states).await
    }

    async fn change_held(&self, filter: &EventFilter, change: &str, states: &str) -> Result<usize> {
        let mut update = sql!("");
        let conditions = self.conditions(filter, HELD_ID, &mut update).await?;
        let rows = format!("FROM {ASIDE} WHERE h.state IN ({states}) AND {conditions}");
        let tell_owners = self.tell_owners(&rows, &update);
        update.sql = format!(
            "UPDATE estorno.held SET {change} WHERE (route, position) IN (SELECT h.route, h.position {rows}) RETURNING 1"
        );
        Ok(self.0.transact(vec![tell_owners, update]).await?[1].len())
    }

    /// Goes first in its transaction: owners too lock the route before its rows, so there is no deadlock.
    fn tell_owners(&self, rows: &str, change: &Statement) -> Statement {
        let tell = sql!("UPDATE estorno.routes SET revision = revision + 1 WHERE id IN (SELECT r.id {rows})");
        Statement { params: change.params.clone(), ..tell }
    }

    /// Deletes events that match no route. Returns how many.
    pub async fn discard_unrouted(&self, filter: &EventFilter) -> Result<usize> {
        if filter.route.is_some() {
            return Err(Error::Refused("an unrouted event has no route to filter by".into()));
        }
        let mut delete = sql!("");
        let (conditions, routed) = (self.conditions(filter, "o.id", &mut delete).await?, self.routed());
        delete.sql = format!(
            "DELETE FROM estorno.outbox AS o WHERE NOT {routed} AND {conditions}
                 AND NOT EXISTS (SELECT 1 FROM estorno.held h WHERE h.seq = o.seq AND h.state <> 'discarded')
             RETURNING 1"
        );
        Ok(self.0.write(delete).await?.len())
    }

    /// Sends delivered or discarded events again. Returns how many deliveries that makes.
    pub async fn replay_events(&self, filter: &EventFilter) -> Result<usize> {
        let mut insert = sql!("");
        let conditions = self.conditions(filter, "o.id", &mut insert).await?;
        let (passed, matches) = (self.0.passed(), self.0.topic_matches("r.patterns"));
        let rows = format!(
            "FROM estorno.routes r, estorno.outbox o WHERE {passed} AND {matches} AND {conditions} AND NOT {IS_REPLAYING}
             AND NOT EXISTS (SELECT 1 FROM estorno.held h WHERE h.route = r.id AND h.seq = o.seq AND h.state <> 'discarded')"
        );
        let tell_owners = self.tell_owners(&rows, &insert);
        let count = Statement { params: insert.params.clone(), ..sql!("SELECT count(*) {rows}") };
        insert.sql = format!(
            "INSERT INTO estorno.replays (route, seq) SELECT r.id, o.seq {rows} ON CONFLICT DO NOTHING"
        );
        let undiscard = sql!(
            "DELETE FROM estorno.held AS h WHERE h.state = 'discarded'
             AND EXISTS (SELECT 1 FROM estorno.replays p WHERE p.route = h.route AND p.seq = h.seq)"
        );
        let mut results = self.0.transact(vec![tell_owners, count, insert, undiscard]).await?;
        results.swap_remove(1).one()?.take()
    }
}
