//! Estorno's only writes to an application's table: marking or deleting what is sent, and pruning if told to.

use std::time::Duration;

use async_trait::async_trait;
use estorno_core::error::{Kind, Result};

use super::source::Source;
use crate::{
    capture::{SourceCleanup, add_outcome},
    postgres::{
        conditions::{IS_NO_COPY, IS_ROUTED, owed, passed},
        database::Postgres,
    },
    relay::IS_HELD,
    sql::{Connection, millis, sql},
};

const BATCH: usize = 10_000;

pub(super) struct Cleanup {
    pub store: Postgres,
    pub sources: Vec<Source>,
}

#[async_trait]
impl SourceCleanup for Cleanup {
    async fn mark_sent(&self) -> Result<bool> {
        let mut outcome = Ok(false);
        for source in self.sources.iter().filter(|source| source.table.mapping.marks_rows()) {
            outcome = add_outcome(outcome, self.mark(source).await.map_err(|error| source.blame(error)));
        }
        outcome
    }

    fn retention(&self) -> Option<Duration> {
        self.sources.iter().filter_map(|source| source.table.mapping.retention).min()
    }

    async fn prune(&self) -> Result<bool> {
        let mut outcome = Ok(false);
        for source in &self.sources {
            let Some(retention) = source.table.mapping.retention else { continue };
            let pruned = self.delete_older(source, retention).await;
            outcome = add_outcome(outcome, pruned.map_err(|error| source.blame(error)));
        }
        outcome
    }
}

impl Cleanup {
    async fn mark(&self, source @ Source { table, .. }: &Source) -> Result<bool> {
        let is_owed = format!("{} AND NOT {}", owed(), passed());
        // An event that is gone was purged, which also waits for every route, or was discarded.
        let sent = format!(
            "SELECT i.row_id, i.event_id, i.digest FROM estorno.imports i LEFT JOIN estorno.outbox o ON o.id = i.event_id
             WHERE i.source = $1 AND i.event_id IS NOT NULL AND (o.seq IS NULL OR {IS_ROUTED}
                 AND NOT EXISTS (SELECT FROM estorno.routes r WHERE {is_owed}) AND NOT {IS_HELD})"
        );
        if self.store.read(sql!("{sent} LIMIT 1", source.id)).await?.is_empty() {
            return Ok(false);
        }
        let name = &table.name;
        let id = table.row_key().expect("a table that is marked has an id");
        let (is_unsent, change) = (table.is_unsent(), table.marking());
        let (id, cast) = (&id.quoted, &id.cast);
        let is_same = table.is_unchanged(&format!("((TABLE digests) ->> t.{id}::text)"));
        let is_as_loaded = table.is_as_loaded();
        let is_link = "source = $1 AND (TABLE events) ? event_id";
        // A row that has changed is not the one that was sent, so a scan must find it. One that a trigger has kept
        // stays listed, or it would be sent for ever.
        let mark = |value: &str, cast: &str| {
            sql!(
            "WITH sent AS MATERIALIZED ({sent} AND {is_as_loaded} LIMIT {BATCH}),
             digests AS MATERIALIZED (SELECT jsonb_object_agg(row_id, digest) FROM sent),
             events AS MATERIALIZED (SELECT jsonb_object_agg(event_id, true) FROM sent),
             marked AS (
                 {change} WHERE {value} = ANY (ARRAY(SELECT row_id::{cast} FROM sent)) AND {is_unsent} AND {is_same}
                 RETURNING t.{id}::text AS row_id
             ), unmarked AS MATERIALIZED (
                 SELECT t.{id}::text AS row_id, {is_same} AS is_same FROM {name} t WHERE {is_unsent}
                     AND {value} = ANY (ARRAY(SELECT row_id::{cast} FROM (SELECT row_id FROM sent EXCEPT TABLE marked) ids))
             ), kept AS (
                 UPDATE estorno.imports SET event_id = NULL
                 WHERE row_id = ANY (ARRAY(SELECT row_id FROM unmarked WHERE is_same)) AND {is_link}
             ), unlinked AS (
                 DELETE FROM estorno.imports
                 WHERE row_id = ANY (ARRAY(SELECT row_id FROM sent EXCEPT SELECT row_id FROM unmarked WHERE is_same)) AND {is_link}
             ), detached AS (
                 UPDATE estorno.sources SET version = version + 1, lsn = NULL
                 WHERE id = $1 AND lsn IS NOT NULL AND NOT deleted_by_application AND EXISTS (TABLE unmarked)
             )
             SELECT 1 FROM sent LIMIT 1",
            source.id
        )
        };
        let marked = match self.store.write(mark(&format!("t.{id}"), cast)).await {
            // The id's column may have a new type, which an older id does not fit. This way uses no index.
            Err(error) if error.is(Kind::Rejected) => {
                self.store.write(mark(&format!("t.{id}::text"), "text")).await
            }
            marked => marked,
        };
        Ok(!marked?.is_empty())
    }

    async fn delete_older(
        &self,
        source @ Source { table, .. }: &Source,
        retention: Duration,
    ) -> Result<bool> {
        let name = &table.name;
        let is_old = table.is_before("estorno.clock($2)");
        let is_done = match table.mapping.marks_rows() {
            true => table.is_marked(),
            false => format!("NOT {}", source.owed("(SELECT done FROM estorno.sources WHERE id = $1)")),
        };
        let prune = sql!(
            "WITH old AS MATERIALIZED (
                 SELECT t.tableoid, t.ctid FROM {name} t
                 WHERE {is_old} AND {is_done} AND {IS_NO_COPY}
                     AND EXISTS (SELECT FROM estorno.sources WHERE id = $1)
                 LIMIT {BATCH}
             )
             DELETE FROM {name} t WHERE t.ctid = ANY (ARRAY(SELECT ctid FROM old)) AND (t.tableoid, t.ctid) IN (TABLE old)
             RETURNING 1",
            source.id,
            -millis(retention)
        );
        Ok(!self.store.write(prune).await?.is_empty())
    }
}
