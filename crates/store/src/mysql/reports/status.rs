//! What `status` counts.

use async_trait::async_trait;
use estorno_core::error::Result;

use crate::{
    mysql::{
        conditions::{HAS_NO_HELD_ROW, IS_ROUTED, beyond, owed},
        database::MySql,
        positions::is_up_to,
    },
    reports::{MOST_UNROUTED, RouteReports, RouteStatus, SagaReports, UnroutedReports, UnroutedScan},
    sql::{Connection, Statement, sql},
};

/// SQL: a text that changes with any route's topics.
const ALL_PATTERNS: &str = "(SELECT coalesce(group_concat(pattern ORDER BY id SEPARATOR '|'), '') FROM estorno.patterns WHERE NOT is_former)";

impl MySql {
    /// SQL: selects the `seq` of the events that no route matches. The mark of a scan is a position.
    pub(super) async fn unrouted(&self, last: &UnroutedScan, statement: &mut Statement) -> Result<String> {
        let is_unrouted = format!("NOT {IS_ROUTED}");
        let mark = last.mark.to_string();
        Ok(format!(
            "(SELECT o.seq FROM estorno.outbox o WHERE o.seq = ANY ({}) AND {} AND {is_unrouted}) UNION ALL {}",
            statement.bind(&last.unrouted[..]),
            is_up_to(&mark),
            beyond("o.seq", "", &mark, &self.sequencer().await?.unseen, &is_unrouted, MOST_UNROUTED)
        ))
    }
}

#[async_trait]
impl SagaReports for MySql {
    /// The server skips from one value to the next by itself.
    async fn distinct_values(&self, table: &str, column: &str) -> Result<Vec<String>> {
        self.read(sql!("SELECT DISTINCT {column} FROM estorno.{table} ORDER BY {column}")).await?.values()
    }
}

#[async_trait]
impl RouteReports for MySql {
    async fn route_status(&self, name: &str) -> Result<Option<RouteStatus>> {
        let is_pending =
            format!("r.name = $1 AND r.broker_group IS NULL AND {} AND {HAS_NO_HELD_ROW}", owed());
        let cap = RouteStatus::PENDING_CAP;
        let pending = beyond(
            "o.created_at",
            "routes",
            "r.last_position",
            &self.sequencer().await?.unseen,
            &is_pending,
            cap as usize,
        );
        let aside = RouteStatus::ASIDE;
        let columns = RouteStatus::COLUMNS;
        let select = sql!(
            "WITH {aside}, pending AS (SELECT least(count(*), {cap}) AS events, min(created_at) AS oldest FROM ({pending}) unread)
             SELECT {columns}, pending.oldest AS oldest_pending FROM estorno.routes r, pending, aside WHERE r.name = $1",
            name
        );
        self.read(select).await?.optional()
    }
}

#[async_trait]
impl UnroutedReports for MySql {
    async fn last_unrouted_scan(&self) -> Result<UnroutedScan> {
        UnroutedScan::stored(self, ALL_PATTERNS).await
    }

    async fn count_unrouted_since(&self, last: &UnroutedScan) -> Result<u64> {
        let mut count = sql!("");
        count.sql = format!(
            "SELECT least(count(*), {MOST_UNROUTED}) FROM ({}) unrouted",
            self.unrouted(last, &mut count).await?
        );
        self.read(count).await?.value()
    }

    /// No route may be polling, so it numbers the events itself.
    async fn has_events_beyond(&self, mark: i64, events: usize) -> Result<bool> {
        self.number_all().await?;
        Ok(self.sequencer().await?.last_position - mark > events as i64)
    }

    async fn scan_unrouted(&self, last: &UnroutedScan) -> Result<Option<UnroutedScan>> {
        let mut select = sql!("", last.patterns.as_str());
        select.sql = format!(
            "SELECT last_position AS mark, NULL AS seq FROM estorno.sequencer WHERE {ALL_PATTERNS} = $1
             UNION ALL SELECT NULL, seq FROM ({}) unrouted",
            self.unrouted(last, &mut select).await?
        );
        last.next(self.read(select).await?)
    }
}
