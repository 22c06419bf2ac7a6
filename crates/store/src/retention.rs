//! Deleting what is old and no longer owed, in batches small enough not to hold up other writers.

use std::time::Duration;

use estorno_core::config::Retention;

use crate::{
    Result, Store,
    backend::is_released,
    flows::IS_A_ROUTE,
    sql::{Rows, Statement, millis, sql},
};

const BATCH: usize = 1000;

impl Store {
    /// One pass over every table. Returns how many rows it deleted.
    pub async fn purge(&self, retention: Retention) -> Result<usize> {
        let mut deleted = self.purge_outbox(retention.outbox).await?;
        let copies = "seq < 0 AND state = 'discarded' AND EXISTS (SELECT 1 FROM estorno.copies c
            WHERE c.route = t.route AND c.position = t.position AND c.created_at < estorno.clock($1))";
        deleted += self.purge_table("held", "route, position", copies, retention.outbox).await?;
        deleted +=
            self.purge_table("strays", "seq", "received_at < estorno.clock($1)", retention.outbox).await?;
        let inbox = "processed_at < estorno.clock($1)";
        deleted += self.purge_table("inbox", "consumer, message_id", inbox, retention.inbox).await?;
        let (producers, kept) = ("seen_at < estorno.clock($1)", retention.inbox.max(retention.sagas));
        self.purge_table("producers", "destination, event_id", producers, kept).await?;
        if self.0.sources_caught_up().await?.is_some() {
            let spent = "copied_at < estorno.clock($1) AND NOT EXISTS (SELECT FROM estorno.outbox o WHERE o.txid = t.txid)";
            self.purge_table("batches", "txid", spent, retention.outbox).await?;
        }
        let ended = "started_at < estorno.clock($1) AND ended_at < estorno.clock($1)";
        for name in self.saga_names().await? {
            let is_expired = format!("state IN ('completed', 'compensated') AND name = $2 AND {ended}");
            let expired = sql!("{is_expired}", -millis(retention.sagas), name);
            deleted += self.purge_rows("sagas", "name, id", expired).await?;
        }
        deleted += self.purge_table("flows", "correlation_id, flow", ended, retention.sagas).await?;
        // A key whose outcome is unknown waits for an operator, however long.
        let keys = "created_at < estorno.clock($1) AND status IS NOT NULL";
        deleted += self.purge_table("idempotency", "key, scope", keys, retention.idempotency).await?;
        if let Some(kept) = retention.steps {
            deleted += self.purge_table("steps", "step_id", "created_at < estorno.clock($1)", kept).await?;
        }
        Ok(deleted)
    }

    /// Age alone is not enough: an old event may have committed a moment ago.
    async fn purge_outbox(&self, kept: Duration) -> Result<usize> {
        let (passed, routed) = (self.0.passed(), self.routed());
        let released = is_released(&format!("r.broker_group IS NULL AND {IS_A_ROUTE} AND NOT {passed}"));
        let is_spent = format!("o.created_at < estorno.clock($1) AND {routed} AND {released}");
        let (mut after, mut deleted) = (0, 0);
        loop {
            let survey = sql!(
                "SELECT max(seq) FILTER (WHERE is_old), count(*) FILTER (WHERE is_spent) FROM (
                     SELECT o.seq, o.created_at < estorno.clock($1) AS is_old, {is_spent} AS is_spent
                     FROM estorno.outbox o WHERE o.seq > $2 ORDER BY o.seq LIMIT {BATCH}) batch",
                -millis(kept),
                after
            );
            let mut row = self.0.read(survey).await?.one()?;
            let Some(last) = row.take::<Option<i64>>()? else { return Ok(deleted) };
            if row.take::<u64>()? > 0 {
                let events = sql!(
                    "DELETE FROM estorno.outbox AS o WHERE o.seq > $2 AND o.seq <= $3 AND {is_spent} RETURNING 1",
                    -millis(kept),
                    after,
                    last
                );
                let discards = sql!(
                    "DELETE FROM estorno.held AS h WHERE h.seq <= $2 AND h.seq > $1 AND h.state = 'discarded'
                     AND NOT EXISTS (SELECT 1 FROM estorno.outbox o WHERE o.seq = h.seq)",
                    after,
                    last
                );
                deleted += self.0.transact(vec![events, discards]).await?[0].len();
            }
            after = last;
        }
    }

    async fn purge_table(&self, table: &str, key: &str, is_expired: &str, kept: Duration) -> Result<usize> {
        self.purge_rows(table, key, sql!("{is_expired}", -millis(kept))).await
    }

    async fn purge_rows(&self, table: &str, key: &str, condition: Statement) -> Result<usize> {
        let (is_expired, with_params) =
            (&condition.sql, |text| Statement { params: condition.params.clone(), ..text });
        let expired = format!("SELECT {key} FROM estorno.{table} AS t WHERE {is_expired}");
        let mut deleted = 0;
        // Reading first spares SQLite's writers the lock when there is nothing to do.
        while !self.0.read(with_params(sql!("{expired} LIMIT 1"))).await?.is_empty() {
            let delete = with_params(sql!(
                "DELETE FROM estorno.{table} AS t WHERE ({key}) IN ({expired} LIMIT {BATCH}) AND {is_expired} RETURNING 1"
            ));
            deleted += self.0.write(delete).await?.len();
        }
        Ok(deleted)
    }
}
