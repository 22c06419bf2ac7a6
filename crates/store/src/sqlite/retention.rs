//! Which of the outbox's events retention deletes.

use std::time::Duration;

use async_trait::async_trait;
use estorno_core::error::Result;

use super::{
    conditions::{IS_ROUTED, is_passed_by_all},
    database::Sqlite,
};
use crate::{
    retention::{BATCH, OldEvents, RetentionStore, delete_discards},
    sql::{Connection, millis, sql},
};

/// `$1` is the offset for `estorno.clock`.
fn is_deletable() -> String {
    format!(
        "o.created_at < estorno.clock($1) AND {IS_ROUTED} AND {}",
        is_passed_by_all("r.broker_group IS NULL")
    )
}

#[async_trait]
impl RetentionStore for Sqlite {
    async fn old_events(&self, after: i64, kept: Duration) -> Result<OldEvents> {
        let is_deletable = is_deletable();
        let select = sql!(
            "SELECT max(seq) FILTER (WHERE is_old) AS last, count(*) FILTER (WHERE is_deletable) AS deletable FROM (
                 SELECT o.seq, o.created_at < estorno.clock($1) AS is_old, {is_deletable} AS is_deletable
                 FROM estorno.outbox o WHERE o.seq > $2 ORDER BY o.seq LIMIT {BATCH}) batch",
            -millis(kept),
            after
        );
        self.read(select).await?.only()
    }

    async fn delete_old_events(&self, after: i64, last: i64, kept: Duration) -> Result<usize> {
        let is_deletable = is_deletable();
        let events = sql!(
            "DELETE FROM estorno.outbox AS o WHERE o.seq > $2 AND o.seq <= $3 AND {is_deletable}",
            -millis(kept),
            after,
            last
        );
        Ok(self.transact(vec![events, delete_discards(after, last)]).await?[0].count())
    }
}
