//! Retention. Each delete names its rows, so that it neither waits for the application's nor locks them.

use std::time::Duration;

use async_trait::async_trait;
use estorno_core::{config::Retention, error::Result};

use super::{
    conditions::{IS_ROUTED, is_passed_by_all},
    database::MySql,
};
use crate::{
    retention::{BATCH, OldEvents, RetentionStore, delete_discards},
    sql::{Connection, Param, Statement, millis, sql},
};

fn is_old(kept: Duration) -> String {
    format!("o.created_at < estorno.clock({})", -millis(kept))
}

fn is_deletable(kept: Duration) -> String {
    format!("{} AND {IS_ROUTED} AND {}", is_old(kept), is_passed_by_all("r.broker_group IS NULL"))
}

#[async_trait]
impl RetentionStore for MySql {
    async fn old_events(&self, after: i64, kept: Duration) -> Result<OldEvents> {
        let is_old = is_old(kept);
        let is_deletable = is_deletable(kept);
        let select = sql!(
            "SELECT max(CASE WHEN is_old THEN seq END) AS last, count(CASE WHEN is_deletable THEN 1 END) AS deletable FROM (
                 SELECT o.seq, {is_old} AS is_old, {is_deletable} AS is_deletable
                 FROM estorno.outbox o WHERE o.seq > $1 ORDER BY o.seq LIMIT {BATCH}) batch",
            after
        );
        self.read(select).await?.only()
    }

    async fn delete_old_events(&self, after: i64, last: i64, kept: Duration) -> Result<usize> {
        let is_deletable = is_deletable(kept);
        let select = sql!(
            "SELECT o.seq FROM estorno.outbox o WHERE o.seq > $1 AND o.seq <= $2 AND {is_deletable}",
            after,
            last
        );
        let seqs: Vec<i64> = self.read(select).await?.values()?;
        self.delete_events(&seqs, &is_deletable, Some(delete_discards(after, last))).await
    }

    /// Mail has no foreign key, which would keep a saga's row locked until a signal's transaction ends.
    async fn purge_own_tables(&self, _: Retention) -> Result<()> {
        self.purge_empty_runs().await?;
        let is_orphan =
            sql!("NOT EXISTS (SELECT 1 FROM estorno.sagas s WHERE s.name = t.name AND s.id = t.id)");
        self.purge_rows("mail", "seq", is_orphan).await.map(drop)
    }

    async fn purge_rows(&self, table: &str, key: &str, condition: Statement) -> Result<usize> {
        let is_expired = &condition.sql;
        let with_params = |text| Statement { params: condition.params.clone(), ..text };
        let mut deleted = 0;
        loop {
            let expired = self
                .read(with_params(sql!(
                    "SELECT {key} FROM estorno.{table} AS t WHERE {is_expired} LIMIT {BATCH}"
                )))
                .await?;
            if expired.is_empty() {
                return Ok(deleted);
            }
            let mut delete = with_params(sql!(""));
            let rows = expired.decode(|row| {
                let values = key
                    .split(", ")
                    .map(|column| Ok(format!("{column} = {}", delete.bind(row.get::<Param>(column)?))));
                Ok(format!("({})", values.collect::<Result<Vec<_>>>()?.join(" AND ")))
            })?;
            delete.sql = format!(
                "DELETE FROM estorno.{table} AS t FORCE INDEX (PRIMARY) WHERE ({}) AND {is_expired}",
                rows.join(" OR ")
            );
            deleted += self.write(delete).await?.count();
        }
    }
}
