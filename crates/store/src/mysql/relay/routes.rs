//! Registering a route, and how far it has come.

use async_trait::async_trait;
use estorno_core::error::{Kind, Result};
use jiff::Timestamp;

use crate::{
    mysql::{
        conditions::{HAS_NO_HELD_ROW, beyond, owed, pattern},
        database::MySql,
    },
    relay::{NewRoute, RouteStore, SignalRouteStore, SourceProgress},
    sql::{Connection, Statement, sql, to_json},
};

/// `route` is the SQL for the route's id.
pub(super) fn insert_patterns(route: &str, topics: &[String]) -> impl Iterator<Item = Statement> {
    topics.iter().map(move |topic| {
        sql!("INSERT INTO estorno.patterns (route, pattern) VALUES ({route}, $1)", pattern(topic))
    })
}

#[async_trait]
impl RouteStore for MySql {
    async fn insert_route(&self, route: NewRoute<'_>) -> Result<()> {
        let mut mark = 0;
        if route.starts_now && route.broker_group.is_none() {
            self.number_all().await?;
            mark = self.sequencer().await?.last_position;
        }
        let insert = sql!(
            "INSERT INTO estorno.routes (name, topics, start_at, broker_group, moved_at, last_position, start_mark)
             VALUES ($1, $2, $3, $4, estorno.clock(0), $5, $5) ON CONFLICT DO NOTHING",
            route.name, to_json(&route.topics), route.start_at, route.broker_group.as_deref(), mark
        );
        let mut statements = vec![insert.required(), sql!("SET @route = last_insert_id()")];
        statements.extend(insert_patterns("@route", route.patterns));
        match self.transact(statements).await {
            Err(error) if error.is(Kind::Stale) => Ok(()),
            inserted => inserted.map(drop),
        }
    }
}

#[async_trait]
impl SignalRouteStore for MySql {
    async fn source_progress(&self) -> Result<Option<SourceProgress>> {
        self.read(sql!(
            "SELECT caught_up_at, copied_at FROM estorno.capture WHERE EXISTS (SELECT 1 FROM estorno.sources)"
        ))
        .await?
        .optional()
    }

    async fn oldest_unread(&self, route: &str) -> Result<Option<Timestamp>> {
        let is_owed = format!("r.name = $1 AND {} AND {HAS_NO_HELD_ROW}", owed());
        let unread = beyond(
            "o.created_at",
            "routes",
            "r.last_position",
            &self.sequencer().await?.unseen,
            &is_owed,
            usize::MAX,
        );
        let select = sql!(
            "SELECT min(created_at) FROM ({unread} UNION ALL
                 (SELECT o.created_at FROM estorno.routes r JOIN estorno.replays p ON p.route = r.id
                      JOIN estorno.outbox o ON o.seq = p.seq WHERE r.name = $1)) unread",
            route
        );
        // An event with the zero date is parked when the route reaches it, and holds all until then.
        Ok(self.read(select).await?.value().unwrap_or(Some(Timestamp::UNIX_EPOCH)))
    }
}
