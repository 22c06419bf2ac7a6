//! Registering a route, and how far it has come.

use async_trait::async_trait;
use estorno_core::error::Result;
use jiff::Timestamp;

use crate::{
    relay::{HAS_NO_HELD_ROW, NewRoute, RouteStore, SignalRouteStore},
    sql::{Connection, sql, to_json},
    sqlite::{
        conditions::{AHEAD, owed, patterns},
        database::Sqlite,
    },
};

#[async_trait]
impl RouteStore for Sqlite {
    async fn insert_route(&self, route: NewRoute<'_>) -> Result<()> {
        let insert = sql!(
            "INSERT INTO estorno.routes (name, topics, patterns, start_at, broker_group, moved_at, last_seq, start_mark)
             SELECT $1, $2, $3, $4, $5, estorno.clock(0), seq, seq
             FROM (SELECT iif($6, coalesce(max(seq), 0), 0) AS seq FROM estorno.outbox) WHERE true ON CONFLICT DO NOTHING",
            route.name,
            to_json(&route.topics),
            patterns(route.patterns),
            route.start_at,
            route.broker_group.as_deref(),
            route.starts_now
        );
        self.write(insert).await.map(drop)
    }
}

#[async_trait]
impl SignalRouteStore for Sqlite {
    async fn oldest_unread(&self, route: &str) -> Result<Option<Timestamp>> {
        let owed = owed();
        let select = sql!(
            "SELECT min(created_at) FROM (
                 SELECT o.created_at FROM estorno.routes r, estorno.outbox o WHERE r.name = $1 AND {AHEAD} AND {owed} AND {HAS_NO_HELD_ROW}
                 UNION ALL
                 SELECT o.created_at FROM estorno.routes r JOIN estorno.replays p ON p.route = r.id
                     JOIN estorno.outbox o ON o.seq = p.seq WHERE r.name = $1)",
            route
        );
        // The column may hold any text. Such an event is parked when the route reaches it, and holds all until then.
        Ok(self.read(select).await?.value().unwrap_or(Some(Timestamp::UNIX_EPOCH)))
    }
}
