//! Registering a route, and how far it has come.

use async_trait::async_trait;
use estorno_core::error::Result;
use jiff::Timestamp;

use crate::{
    postgres::{
        conditions::{ahead, owed, patterns},
        cursor::AT_COMMIT,
        database::Postgres,
    },
    relay::{HAS_NO_HELD_ROW, NewRoute, RouteStore, SignalRouteStore, SourceProgress},
    sql::{Connection, sql, to_json},
};

#[async_trait]
impl RouteStore for Postgres {
    /// It is one statement, since a snapshot may be stored only by a transaction that began after it.
    async fn insert_route(&self, route: NewRoute<'_>) -> Result<()> {
        let snapshot = if route.starts_now { "pg_current_snapshot()" } else { "DEFAULT" };
        let at_commit = if route.starts_now { AT_COMMIT } else { "NULL, NULL" };
        let insert = sql!(
            "INSERT INTO estorno.routes (
                 name, topics, patterns, start_at, broker_group, done_snapshot, open_snapshot, start_mark, seq_at_commit, time_at_commit
             ) VALUES ($1, $2, $3, $4, $5, {snapshot}, {snapshot}, {snapshot}, {at_commit}) ON CONFLICT DO NOTHING",
            route.name,
            to_json(&route.topics),
            patterns(route.patterns),
            route.start_at,
            route.broker_group.as_deref()
        );
        self.write(insert).await.map(drop)
    }
}

#[async_trait]
impl SignalRouteStore for Postgres {
    async fn oldest_unread(&self, route: &str) -> Result<Option<Timestamp>> {
        let is_unread = format!("{} AND {} AND {HAS_NO_HELD_ROW}", ahead(), owed());
        let select = sql!(
            "SELECT greatest(oldest, 'epoch') FROM least(
                 (SELECT min(o.created_at) FROM estorno.routes r, estorno.outbox o WHERE r.name = $1 AND {is_unread}),
                 (SELECT min(o.created_at) FROM estorno.routes r JOIN estorno.replays p ON p.route = r.id
                  JOIN estorno.outbox o ON o.seq = p.seq WHERE r.name = $1)) oldest WHERE oldest IS NOT NULL",
            route
        );
        Ok(self.read(select).await?.values::<Option<_>>()?.pop().flatten())
    }

    async fn source_progress(&self) -> Result<Option<SourceProgress>> {
        let select = sql!(
            "SELECT coalesce(caught_up_at, 'epoch') AS caught_up_at, coalesce(copied_at, 'epoch') AS copied_at FROM estorno.capture
             WHERE EXISTS (SELECT FROM estorno.sources)"
        );
        self.read(select).await?.optional()
    }
}
