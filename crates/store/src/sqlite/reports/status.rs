//! What `status` counts.

use async_trait::async_trait;
use estorno_core::error::Result;

use crate::{
    relay::HAS_NO_HELD_ROW,
    reports::{
        ALL_PATTERNS, MOST_UNROUTED, RouteReports, RouteStatus, SagaReports, UnroutedReports, UnroutedScan,
    },
    sql::{Connection, Statement, sql},
    sqlite::{
        conditions::{AHEAD, IS_ROUTED, owed},
        database::Sqlite,
    },
};

/// SQL for after a `FROM`: the events `o` that no route matches. The mark of a scan is a `seq`.
pub(super) fn unrouted(last: &UnroutedScan, statement: &mut Statement) -> String {
    let known = statement.bind(&last.unrouted[..]);
    let mark = statement.bind(last.mark);
    format!("estorno.outbox o WHERE (o.seq = ANY ({known}) OR o.seq > {mark}) AND NOT {IS_ROUTED}")
}

impl SagaReports for Sqlite {}

#[async_trait]
impl RouteReports for Sqlite {
    async fn route_status(&self, name: &str) -> Result<Option<RouteStatus>> {
        let is_pending = format!("r.broker_group IS NULL AND {AHEAD} AND {} AND {HAS_NO_HELD_ROW}", owed());
        let aside = RouteStatus::ASIDE;
        let columns = RouteStatus::COLUMNS;
        let cap = RouteStatus::PENDING_CAP;
        let select = sql!(
            "WITH {aside}, pending AS (
                 SELECT count(*) AS events, min(created_at) AS oldest FROM (
                     SELECT o.created_at FROM estorno.routes r, estorno.outbox o WHERE r.name = $1 AND {is_pending} LIMIT {cap})
             )
             SELECT {columns}, iif(pending.events < {cap}, pending.oldest,
                 (SELECT o.created_at FROM estorno.outbox o WHERE {is_pending} ORDER BY o.seq LIMIT 1)) AS oldest_pending
             FROM estorno.routes r, pending, aside WHERE r.name = $1",
            name
        );
        self.read(select).await?.optional()
    }
}

#[async_trait]
impl UnroutedReports for Sqlite {
    async fn count_unrouted_since(&self, last: &UnroutedScan) -> Result<u64> {
        let mut count = sql!("");
        count.sql = format!(
            "SELECT count(*) FROM (SELECT 1 FROM {} LIMIT {MOST_UNROUTED})",
            unrouted(last, &mut count)
        );
        self.read(count).await?.value()
    }

    async fn has_events_beyond(&self, mark: i64, events: usize) -> Result<bool> {
        Ok(!self
            .read(sql!("SELECT 1 FROM estorno.outbox WHERE seq > $1 LIMIT 1 OFFSET {events}", mark))
            .await?
            .is_empty())
    }

    async fn scan_unrouted(&self, last: &UnroutedScan) -> Result<Option<UnroutedScan>> {
        let mut select = sql!("", last.patterns.as_str());
        select.sql = format!(
            "SELECT (SELECT max(seq) FROM estorno.outbox) AS mark, NULL AS seq WHERE {ALL_PATTERNS} = $1
             UNION ALL SELECT NULL, seq FROM (SELECT o.seq FROM {} LIMIT {MOST_UNROUTED})",
            unrouted(last, &mut select)
        );
        last.next(self.read(select).await?)
    }
}
