//! What `status` counts.

use async_trait::async_trait;
use estorno_core::error::Result;

use crate::{
    postgres::{
        conditions::{IS_ROUTED, ahead, owed},
        database::Postgres,
    },
    relay::HAS_NO_HELD_ROW,
    reports::{
        ALL_PATTERNS, MOST_UNROUTED, RouteReports, RouteStatus, SagaReports, UnroutedReports, UnroutedScan,
    },
    sql::{Connection, Statement, sql},
};

/// SQL: the mark of a scan. It is the id of a transaction that has a row, since a crash may let later ids be used again.
const MARK: &str = "(SELECT o.txid::text::bigint FROM estorno.outbox o
    WHERE o.txid < pg_snapshot_xmin(pg_current_snapshot()) ORDER BY o.txid DESC LIMIT 1)";

/// SQL for after a `FROM`: the events `o` that no route matches.
pub(super) fn unrouted(last: &UnroutedScan, statement: &mut Statement) -> String {
    let known = statement.bind(&last.unrouted[..]);
    let mark = statement.bind(last.mark);
    format!(
        "estorno.outbox o WHERE (o.seq = ANY ({known}) OR o.txid > {mark}::text::xid8) AND NOT {IS_ROUTED}"
    )
}

impl SagaReports for Postgres {}

#[async_trait]
impl RouteReports for Postgres {
    async fn route_status(&self, name: &str) -> Result<Option<RouteStatus>> {
        let is_pending =
            format!("r.broker_group IS NULL AND {} AND {} AND {HAS_NO_HELD_ROW}", ahead(), owed());
        let aside = RouteStatus::ASIDE;
        let columns = RouteStatus::COLUMNS;
        let cap = RouteStatus::PENDING_CAP;
        let select = sql!(
            "WITH {aside}, pending AS (
                 SELECT count(*) AS events, min(created_at) AS oldest FROM (
                     SELECT o.created_at FROM estorno.routes r, estorno.outbox o WHERE r.name = $1 AND {is_pending} LIMIT {cap}) events
             )
             SELECT {columns}, CASE WHEN pending.events < {cap} THEN pending.oldest
                 ELSE (SELECT o.created_at FROM estorno.outbox o WHERE {is_pending} ORDER BY o.txid LIMIT 1) END AS oldest_pending
             FROM estorno.routes r, pending, aside WHERE r.name = $1",
            name
        );
        self.read(select).await?.optional()
    }
}

#[async_trait]
impl UnroutedReports for Postgres {
    async fn count_unrouted_since(&self, last: &UnroutedScan) -> Result<u64> {
        let mut count = sql!("");
        count.sql = format!(
            "SELECT count(*) FROM (SELECT FROM {} LIMIT {MOST_UNROUTED}) unrouted",
            unrouted(last, &mut count)
        );
        self.read(count).await?.value()
    }

    async fn has_events_beyond(&self, mark: i64, events: usize) -> Result<bool> {
        let select = sql!(
            "SELECT {MARK} > $1 AND EXISTS (SELECT FROM estorno.outbox WHERE txid > $1::text::xid8 LIMIT 1 OFFSET {events})",
            mark
        );
        Ok(self.read(select).await?.value::<Option<bool>>()? == Some(true))
    }

    async fn scan_unrouted(&self, last: &UnroutedScan) -> Result<Option<UnroutedScan>> {
        let mut select = sql!("", last.patterns.as_str());
        select.sql = format!(
            "SELECT {MARK} AS mark, NULL AS seq WHERE {ALL_PATTERNS} = $1
             UNION ALL (SELECT NULL, o.seq FROM {} LIMIT {MOST_UNROUTED})",
            unrouted(last, &mut select)
        );
        last.next(self.read(select).await?)
    }
}
