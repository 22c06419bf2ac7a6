//! Finding events and their deliveries, for operators.

use estorno_core::{event::Event, limits};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Bookmark, Listed, Result, Store,
    backend::IS_REPLAYING,
    copies::{COPIED_EVENT, WITH_COPY, take_copy},
    flows::IS_A_ROUTE,
    outbox::{event_columns, take_event},
    sql::{Param, Rows, Statement, sql},
};

/// Where an event stands on one route.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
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

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Waiting => "waiting",
            Self::Held => "held",
            Self::Parked => "parked",
            Self::Discarded => "discarded",
            Self::Delivered => "delivered",
            Self::Unrouted => "unrouted",
        }
    }
}

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct Delivery {
    pub route: Option<String>,
    pub state: DeliveryState,
    pub attempts: u32,
    pub retry_at: Option<Timestamp>,
    pub error: Option<String>,
}

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct EventSummary {
    pub id: String,
    pub topic: String,
    pub key: Option<String>,
    pub created_at: Option<Timestamp>,
    #[serde(flatten)]
    pub delivery: Delivery,
    /// Which part of the list it is in, and its place there.
    #[serde(skip)]
    place: [i64; 2],
}

impl Listed for EventSummary {
    fn bookmark(&self) -> Bookmark {
        let route = self.delivery.route.as_deref().unwrap_or_default();
        Bookmark { numbers: self.place, ..Bookmark::at(Timestamp::UNIX_EPOCH, [route, ""]) }
    }
}

/// Every condition that is set must hold.
#[derive(Debug, Clone, Default)]
pub struct EventFilter {
    pub ids: Vec<String>,
    pub route: Option<String>,
    pub topic: Option<String>,
    pub key: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// For a list.
    pub after: Option<Bookmark>,
}

/// Names a held event whose outbox row was deleted, or that came with no id, so that it can still be repaired.
pub(crate) const HELD_ID: &str =
    "coalesce(o.id, CASE WHEN h.seq > 0 THEN 'deleted-' || h.seq ELSE 'no-id-' || h.route || h.seq END)";
pub(crate) const HELD: &str = "estorno.held h JOIN estorno.routes r ON r.id = h.route";
pub(crate) const WITH_OUTBOX: &str = "AND h.seq > 0 LEFT JOIN estorno.outbox o ON o.seq = h.seq";
pub(crate) const HAS_NO_ROW_ASIDE: &str =
    "NOT EXISTS (SELECT 1 FROM estorno.held h WHERE h.route = r.id AND h.seq = o.seq)";

impl Store {
    /// The filter as SQL over `o` and, if it names a route, `r`.
    pub(crate) async fn conditions(
        &self,
        filter: &EventFilter,
        id: &str,
        statement: &mut Statement,
    ) -> Result<String> {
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
        conditions.extend(
            filter.key.iter().map(|key| self.0.is_in_hashed("o.key", &statement.bind(Param::texts([key])))),
        );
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
        let parts =
            DeliveryState::ALL.into_iter().flat_map(|state| [(state, WITH_OUTBOX), (state, WITH_COPY)]);
        let (mut found, first) = (Vec::new(), filter.after.as_ref().map_or(0, |after| after.numbers[0]));
        for (part, (state, with_event)) in (0..).zip(parts) {
            let is_possible = match state {
                DeliveryState::Unrouted => with_event == WITH_OUTBOX && filter.route.is_none(),
                DeliveryState::Pending | DeliveryState::Delivered => with_event == WITH_OUTBOX,
                _ => true,
            };
            if part >= first && is_possible && states.contains(&state) && found.len() < limit {
                found.extend(
                    self.deliveries_in((part, state, with_event), filter, limit - found.len()).await?,
                );
            }
        }
        Ok(found)
    }

    /// No pending event has a lower `seq`. It spares a list the walk over all that has been delivered.
    async fn first_pending(&self, route: Option<&str>) -> Result<i64> {
        let ahead = self.0.first_ahead(&format!(
            "r.broker_group IS NULL AND {IS_A_ROUTE} AND r.name = coalesce($1, r.name)"
        ));
        let select = sql!("SELECT {ahead}, (SELECT min(seq) FROM estorno.replays)", route);
        let mut row = self.0.read(select).await?.one()?;
        Ok([row.take::<Option<i64>>()?, row.take()?].into_iter().flatten().min().unwrap_or(i64::MAX))
    }

    async fn deliveries_in(
        &self,
        (part, state, with_event): (i64, DeliveryState, &str),
        filter: &EventFilter,
        limit: usize,
    ) -> Result<Vec<EventSummary>> {
        let (passed, owed, mut statement) = (self.0.passed(), self.owed(), sql!("", limit));
        let on_route = format!(
            "0, NULL, NULL FROM estorno.outbox o CROSS JOIN estorno.routes r WHERE {owed} AND {HAS_NO_ROW_ASIDE}"
        );
        let (id, place, rest) = match state {
            DeliveryState::Pending => {
                let first = if filter.ids.is_empty() {
                    self.first_pending(filter.route.as_deref()).await?
                } else {
                    0
                };
                let first = statement.bind(first);
                (
                    "o.id",
                    "o.seq",
                    format!("{on_route} AND o.seq >= {first} AND (NOT {passed} OR {IS_REPLAYING})"),
                )
            }
            DeliveryState::Delivered => {
                // Asked once, so that a route from a broker does not walk the outbox for nothing.
                let reads_outbox = format!(
                    "EXISTS (SELECT 1 FROM estorno.routes WHERE broker_group IS NULL AND name = coalesce({}, name))",
                    statement.bind(filter.route.as_deref())
                );
                (
                    "o.id",
                    "o.seq",
                    format!("{on_route} AND {reads_outbox} AND {passed} AND NOT {IS_REPLAYING}"),
                )
            }
            DeliveryState::Unrouted => {
                let is_unrouted = self.is_unrouted(&self.last_survey().await?, &mut statement);
                // `+ 0` keeps the plan off the primary key, which would scan the whole table.
                ("o.id", "o.seq + 0", format!("0, NULL, NULL FROM estorno.outbox o WHERE {is_unrouted}"))
            }
            aside => {
                let name = aside.as_str();
                (
                    HELD_ID,
                    "abs(h.seq)",
                    format!(
                        "h.attempts, h.retry_at, h.error FROM {HELD} {with_event} WHERE h.state = '{name}'"
                    ),
                )
            }
        };
        let route = if state == DeliveryState::Unrouted { "CAST(NULL AS text)" } else { "r.name" };
        let (direction, beyond) =
            if state == DeliveryState::Delivered { ("DESC", "<") } else { ("ASC", ">") };
        let mut conditions = self.conditions(filter, id, &mut statement).await?;
        if let Some(after) = filter.after.as_ref().filter(|after| after.numbers[0] == part) {
            let (last, name) = (statement.bind(after.numbers[1]), statement.bind(after.names[0].as_str()));
            conditions +=
                &format!(" AND {place} {beyond}= {last} AND ({place} {beyond} {last} OR {route} > {name})");
        }
        let columns = [id, "coalesce(o.topic, '')", "o.key"]
            .map(|column| self.0.start_of(column, limits::ATTRIBUTE_BYTES))
            .join(", ");
        statement.sql = format!(
            "SELECT {place}, {columns}, o.created_at, {route}, {rest} AND {conditions} ORDER BY 1 {direction}, 6 LIMIT $1"
        );
        self.0.read(statement).await?.decode(|row| {
            Ok(EventSummary {
                place: [part, row.take()?],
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
}
