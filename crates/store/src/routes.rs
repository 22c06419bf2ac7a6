//! The routes that the database knows, and what an operator does to them.

use std::time::Duration;

use estorno_core::{
    config::{Route, Start},
    leases::route_lease,
    retry::until,
    text,
};
use jiff::Timestamp;
use serde::Serialize;

use crate::{
    Error, Result, Store,
    flows::IS_A_ROUTE,
    sql::{Param, Row, Rows, sql},
};

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct RouteStatus {
    pub name: String,
    pub topics: Vec<String>,
    pub paused: bool,
    /// Why the whole route is not moving.
    pub error: Option<String>,
    /// Why it may have missed messages of its broker, until an operator accepts that.
    pub gap: Option<String>,
    /// Events that it has yet to reach, counted up to 100,000; or a broker's last count.
    pub pending: u64,
    pub waiting: u64,
    pub held: u64,
    pub parked: u64,
    /// Since the route was registered, repeats included.
    pub delivered: u64,
    pub oldest_undelivered: Option<Timestamp>,
    /// Since when it has owed events that it could deliver, and has not moved.
    #[serde(skip)]
    pub still_since: Option<Timestamp>,
    #[serde(skip)]
    pub reads_a_broker: bool,
}

impl RouteStatus {
    const PENDING_CAP: u64 = 100_000;

    /// Whether more may be pending than were counted.
    pub fn is_capped(&self) -> bool {
        self.pending >= Self::PENDING_CAP
    }

    /// The age of the oldest undelivered event.
    pub fn lag(&self) -> Duration {
        self.oldest_undelivered.map(|time| until(Timestamp::now(), time)).unwrap_or_default()
    }
}

pub(crate) fn topics_json(route: &Route) -> String {
    serde_json::json!(route.topics).to_string()
}

impl Store {
    /// What the route matches in the outbox.
    pub(crate) fn patterns(&self, route: &Route) -> Vec<String> {
        route.topics.iter().filter(|_| route.from.is_none()).map(|topic| self.0.pattern(topic)).collect()
    }

    /// Gives each new route a cursor, unless one of them looks like a rename.
    pub async fn register_routes(&self, routes: &[Route]) -> Result<()> {
        let backend = &*self.0;
        let known = self.route_names().await?;
        let new: Vec<_> = routes.iter().filter(|route| !known.contains(&route.name)).collect();
        let gone = known.iter().find(|name| routes.iter().all(|route| route.name != **name));
        if let (Some(Route { name: new, .. }), Some(gone)) =
            (new.iter().find(|route| route.start.is_none()), gone)
        {
            return Err(Error::Refused(format!(
                "the route `{new}` is new and `{gone}` has left the configuration, which looks like a rename. \
                 If it is one, run `estorno routes rename {gone} {new}`. If not, give `{new}` a `start`, or run \
                 `estorno routes forget {gone}`. If other nodes run `{gone}`, this configuration may be out of date"
            )));
        }
        let reading_brokers = sql!("SELECT name FROM estorno.routes WHERE broker_group IS NOT NULL");
        let reading_brokers: Vec<String> = backend.read(reading_brokers).await?.decode(Row::take)?;
        let has_moved = |route: &&Route| {
            known.contains(&route.name) && route.from.is_some() != reading_brokers.contains(&route.name)
        };
        if let Some(Route { name, .. }) = routes.iter().find(has_moved) {
            return Err(Error::Refused(format!(
                "the route `{name}` cannot change between reading the outbox and reading a broker, since it would \
                 drop what it owes. Give it a new name and a `start`, and run `estorno routes forget {name}` once \
                 the old one owes nothing"
            )));
        }
        for route in new {
            let (columns, values) = if route.start == Some(Start::Now) {
                backend.cursor_at_end()
            } else {
                ("last_seq", "0".into())
            };
            let start_at = match route.start {
                Some(Start::At(time)) => Some(time),
                Some(Start::Now) if route.from.is_some() => Some(Timestamp::now()),
                _ => None,
            };
            // Another service may have the same name, and a route of the same name.
            let group = route
                .from
                .as_ref()
                .map(|from| format!("{}-{:08x}", from.default_group, rand::random::<u32>()));
            // One statement for each: a snapshot may be stored only by a transaction that began after it.
            let insert = sql!(
                "INSERT INTO estorno.routes (name, topics, patterns, start_at, broker_group, moved_at, {columns})
                 VALUES ($1, $2, $3, $4, $5, estorno.clock(0), {values}) ON CONFLICT DO NOTHING",
                route.name.as_str(),
                topics_json(route),
                Param::texts(self.patterns(route)),
                start_at,
                group.as_deref()
            );
            backend.write(insert).await?;
        }
        for route in routes {
            self.register_signal(route).await?;
        }
        Ok(())
    }

    async fn route_names(&self) -> Result<Vec<String>> {
        self.0
            .read(sql!("SELECT name FROM estorno.routes r WHERE {IS_A_ROUTE} ORDER BY name"))
            .await?
            .decode(Row::take)
    }

    pub(crate) async fn check_route_exists(&self, name: &str) -> Result<()> {
        let names = self.route_names().await?;
        match text::nearest(name, names.iter().map(String::as_str)) {
            _ if names.iter().any(|known| known == name) => Ok(()),
            Some(nearest) => {
                Err(Error::Missing(format!("no route is named `{name}`; did you mean `{nearest}`?")))
            }
            None => {
                Err(Error::Missing("this database has no routes yet: `estorno run` registers them".into()))
            }
        }
    }

    /// The topics of every route that reads the outbox, other processes' included.
    pub async fn outbox_topics(&self) -> Result<Vec<String>> {
        let select = sql!("SELECT topics FROM estorno.routes WHERE broker_group IS NULL");
        Ok(self.0.read(select).await?.decode(Row::take_json::<Vec<String>>)?.concat())
    }

    /// Some of the topics that were written last.
    pub async fn recent_topics(&self) -> Result<Vec<String>> {
        let select = sql!(
            "SELECT DISTINCT topic FROM (SELECT topic FROM estorno.outbox ORDER BY seq DESC LIMIT 10000) recent LIMIT 100"
        );
        self.0.read(select).await?.decode(Row::take)
    }

    pub async fn routes(&self) -> Result<Vec<RouteStatus>> {
        let mut routes = Vec::new();
        for name in self.route_names().await? {
            routes.extend(self.route_status(name).await?);
        }
        Ok(routes)
    }

    async fn route_status(&self, name: String) -> Result<Option<RouteStatus>> {
        let backend = &*self.0;
        let (ahead, owed, cap) = (backend.ahead(), self.owed(), RouteStatus::PENDING_CAP);
        let is_pending = format!(
            "r.broker_group IS NULL AND {ahead} AND {owed}
             AND NOT EXISTS (SELECT 1 FROM estorno.held h WHERE h.route = r.id AND h.seq = o.seq)"
        );
        let order = backend.order_ahead();
        let statement = sql!(
            "WITH pending AS (
                 SELECT count(*) AS events, min(created_at) AS oldest FROM (
                     SELECT o.created_at FROM estorno.routes r, estorno.outbox o
                     WHERE r.name = $1 AND {is_pending} LIMIT {cap}) events
             ), aside AS (
                 SELECT count(*) FILTER (WHERE h.state = 'waiting') AS waiting, count(*) FILTER (WHERE h.state = 'held') AS held,
                     count(*) FILTER (WHERE h.state = 'parked') AS parked, min(coalesce(o.created_at, c.created_at)) AS oldest
                 FROM estorno.routes r JOIN estorno.held h ON h.route = r.id LEFT JOIN estorno.outbox o ON o.seq = h.seq
                     LEFT JOIN estorno.copies c ON c.route = h.route AND c.position = h.position
                 WHERE r.name = $1 AND h.state <> 'discarded'
             )
             SELECT r.broker_group IS NOT NULL, r.topics, r.paused, r.error, r.gap,
                 r.backlog + pending.events + (SELECT count(*) FROM estorno.replays WHERE route = r.id),
                 aside.waiting, aside.held, aside.parked, r.delivered, aside.oldest,
                 CASE WHEN pending.events < {cap} THEN pending.oldest
                     ELSE (SELECT o.created_at FROM estorno.outbox o WHERE {is_pending} ORDER BY {order} LIMIT 1) END,
                 r.moved_at
             FROM estorno.routes r, pending, aside WHERE r.name = $1",
            name.as_str()
        );
        let Some(mut row) = backend.read(statement).await?.pop() else { return Ok(None) };
        let mut status = RouteStatus {
            name,
            reads_a_broker: row.take()?,
            topics: row.take_json()?,
            paused: row.take()?,
            error: row.take()?,
            gap: row.take()?,
            pending: row.take()?,
            waiting: row.take()?,
            held: row.take()?,
            parked: row.take()?,
            delivered: row.take()?,
            oldest_undelivered: None,
            still_since: None,
        };
        let [aside, pending, moved_at]: [Option<Timestamp>; 3] = [(); 3].map(|()| row.take().ok());
        status.oldest_undelivered = aside.into_iter().chain(pending).min();
        status.still_since = match status {
            RouteStatus { paused: true, .. } => None,
            RouteStatus { pending: 1.., .. } => pending.max(moved_at),
            RouteStatus { waiting: 1.., held: 0, parked: 0, .. } => aside.max(moved_at),
            _ => None,
        };
        Ok(Some(status))
    }

    /// SQL: the route `r` is meant to deliver the event `o`.
    pub(crate) fn owed(&self) -> String {
        format!("{} AND {}", self.0.topic_matches("r.patterns"), self.since_start())
    }

    /// SQL: the event `o` is not from before the start of the route `r`.
    pub(crate) fn since_start(&self) -> String {
        format!(
            "(r.start_at IS NULL OR o.created_at >= r.start_at) AND NOT {}",
            self.0.is_before("start_mark")
        )
    }

    /// SQL: some route's topics match the event `o`.
    pub(crate) fn routed(&self) -> String {
        format!("EXISTS (SELECT 1 FROM estorno.routes r WHERE {})", self.0.topic_matches("r.patterns"))
    }

    pub async fn set_route_paused(&self, name: &str, paused: bool) -> Result<()> {
        self.check_route_exists(name).await?;
        let update = sql!(
            "UPDATE estorno.routes SET paused = $2, revision = revision + 1, moved_at = estorno.clock(0) WHERE name = $1",
            name,
            paused
        );
        self.0.write(update).await.map(drop)
    }

    pub async fn rename_route(&self, old: &str, new: &str) -> Result<()> {
        let new = text::parse_name("route", new).map_err(Error::Refused)?;
        let new = new.as_str();
        self.check_route_exists(old).await?;
        if self.route_names().await?.iter().any(|name| name == new) {
            return Err(Error::Refused(format!("a route named `{new}` exists already")));
        }
        let update =
            sql!("UPDATE estorno.routes SET name = $2, revision = revision + 1 WHERE name = $1", old, new);
        self.0.write(update).await.map(drop)
    }

    pub async fn accept_route_gap(&self, name: &str) -> Result<()> {
        self.check_route_exists(name).await?;
        let accept = sql!(
            "UPDATE estorno.routes SET gap = NULL WHERE name = $1 AND gap IS NOT NULL RETURNING 1",
            name
        );
        self.0
            .write(accept)
            .await?
            .pop()
            .map(drop)
            .ok_or_else(|| Error::Refused(format!("the route `{name}` has no gap")))
    }

    /// The undelivered messages that the route has taken from its broker, and of which it has the only copy.
    pub async fn count_only_copies(&self, name: &str) -> Result<u64> {
        let count = sql!(
            "SELECT count(*) FROM estorno.held h JOIN estorno.routes r ON r.id = h.route
             WHERE r.name = $1 AND h.seq < 0 AND h.state <> 'discarded'",
            name
        );
        self.0.read(count).await?.one()?.take()
    }

    /// Drops a route's cursor and held rows. Its events stay in the outbox until retention takes them.
    pub async fn forget_route(&self, name: &str) -> Result<()> {
        self.check_route_exists(name).await?;
        self.check_not_running(&route_lease(name), &format!("route `{name}`")).await?;
        self.0.write(sql!("DELETE FROM estorno.routes WHERE name = $1", name)).await.map(drop)
    }
}
