//! Finding events and repairing their deliveries, for operators.

use estorno_core::{event::Event, limits};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Error, Result, Store,
    copies::{COPIED_EVENT, WITH_COPY, take_copy},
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

impl DeliveryState {
    /// Those that need attention first.
    pub const ALL: [Self; 7] = [
        Self::Parked,
        Self::Held,
        Self::Waiting,
        Self::Unrouted,
        Self::Pending,
        Self::Discarded,
        Self::Delivered,
    ];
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

/// Names a held event whose outbox row was deleted, or that came with no id, so that it can still be repaired.
const HELD_ID: &str =
    "coalesce(o.id, CASE WHEN h.seq > 0 THEN 'deleted-' || h.seq ELSE 'no-id-' || h.route || h.seq END)";
const HELD: &str = "estorno.held h JOIN estorno.routes r ON r.id = h.route";
const WITH_OUTBOX: &str = "AND h.seq > 0 LEFT JOIN estorno.outbox o ON o.seq = h.seq";
const AFRESH: &str = "state = 'waiting', attempts = 0, retry_at = NULL";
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
            let is_aside =
                !matches!(state, DeliveryState::Pending | DeliveryState::Delivered | DeliveryState::Unrouted);
            for with_event in [WITH_OUTBOX].into_iter().chain(is_aside.then_some(WITH_COPY)) {
                found.extend(self.deliveries_in(state, with_event, filter, limit - found.len()).await?);
            }
        }
        Ok(found)
    }

    async fn deliveries_in(
        &self,
        state: DeliveryState,
        with_event: &str,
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
                    format!(
                        "r.name, h.attempts, h.retry_at, h.error FROM {HELD} {with_event} WHERE h.state = '{name}'"
                    ),
                    "abs(h.seq)",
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
        if let Some(mut row) =
            self.0.read(sql!("SELECT {columns} FROM estorno.outbox o WHERE o.id = $1", id)).await?.pop()
        {
            return take_event(&mut row).map(Some);
        }
        let copy =
            sql!("SELECT {COPIED_EVENT} FROM estorno.held h {WITH_COPY} WHERE {HELD_ID} = $1 LIMIT 1", id);
        Ok(self.0.read(copy).await?.decode(take_copy)?.pop())
    }

    pub async fn count_unrouted(&self) -> Result<u64> {
        let routed = self.routed();
        self.0.read(sql!("SELECT count(*) FROM estorno.outbox o WHERE NOT {routed}")).await?.one()?.take()
    }

    /// Gives held and parked events a fresh allowance of attempts, starting now. Returns how many.
    pub async fn retry_events(&self, filter: &EventFilter) -> Result<usize> {
        self.change_held(filter, &[WITH_OUTBOX, WITH_COPY], AFRESH, "'held', 'parked'").await
    }

    /// Gives up on parked events, or on any set aside that are named by id. Returns how many.
    pub async fn discard_events(&self, filter: &EventFilter) -> Result<usize> {
        let states = if filter.ids.is_empty() { "'parked'" } else { "'waiting', 'held', 'parked'" };
        self.change_held(filter, &[WITH_OUTBOX, WITH_COPY], "state = 'discarded', retry_at = NULL", states)
            .await
    }

    async fn change_held(
        &self,
        filter: &EventFilter,
        kinds: &[&str],
        change: &str,
        states: &str,
    ) -> Result<usize> {
        let mut update = sql!("");
        let conditions = self.conditions(filter, HELD_ID, &mut update).await?;
        let of_kind = |with_event| {
            format!(
                "SELECT h.route, h.position FROM {HELD} {with_event} WHERE h.state IN ({states}) AND {conditions}"
            )
        };
        let rows = kinds.iter().map(of_kind).collect::<Vec<_>>().join(" UNION ALL ");
        let tell_owners = self.tell_owners(&format!("SELECT route FROM ({rows}) chosen"), &update);
        update.sql = format!(
            "UPDATE estorno.held SET {change} WHERE (route, position) IN (SELECT * FROM ({rows}) chosen) RETURNING 1"
        );
        Ok(self.0.transact(vec![tell_owners, update]).await?[1].len())
    }

    /// Goes first in its transaction: owners too lock the route before its rows, so there is no deadlock.
    fn tell_owners(&self, routes: &str, change: &Statement) -> Statement {
        let tell = sql!("UPDATE estorno.routes SET revision = revision + 1 WHERE id IN ({routes})");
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
        let tell_owners = self.tell_owners(&format!("SELECT r.id {rows}"), &insert);
        let count = Statement { params: insert.params.clone(), ..sql!("SELECT count(*) {rows}") };
        insert.sql = format!(
            "INSERT INTO estorno.replays (route, seq) SELECT r.id, o.seq {rows} ON CONFLICT DO NOTHING"
        );
        let undiscard = sql!(
            "DELETE FROM estorno.held AS h WHERE h.state = 'discarded'
             AND EXISTS (SELECT 1 FROM estorno.replays p WHERE p.route = h.route AND p.seq = h.seq)"
        );
        let mut results = self.0.transact(vec![tell_owners, count, insert, undiscard]).await?;
        let from_outbox: usize = results.swap_remove(1).one()?.take()?;
        let afresh = format!("{AFRESH}, error = NULL, replayed = true");
        Ok(from_outbox + self.change_held(filter, &[WITH_COPY], &afresh, "'discarded'").await?)
    }
}
