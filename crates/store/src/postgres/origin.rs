//! Carrying on in a database that was copied row by row, where the stored transaction ids are another cluster's.

use estorno_core::error::Result;

use super::{conditions::CURSOR_SEES, database::Postgres, driver::copied};
use crate::{
    error::unavailable,
    sql::{Connection, sql},
};

/// SQL. Unlike `estorno.check_origin`, which every commit pays for, it also finds cursors that were copied without `origin`.
const IS_A_COPY: &str = "((SELECT count(*) <> 2 OR bool_or(CASE WHEN writer <> xmin THEN (home = estorno.home()) IS NOT TRUE END) FROM estorno.origin)
    OR EXISTS (SELECT FROM estorno.routes WHERE era IS DISTINCT FROM estorno.era())
    OR EXISTS (SELECT FROM estorno.flow_cursors WHERE era IS DISTINCT FROM estorno.era())
    OR EXISTS (SELECT FROM estorno.sources WHERE era IS DISTINCT FROM estorno.era()))";

pub(super) async fn check(postgres: &Postgres) -> Result<()> {
    if postgres.read(sql!("SELECT {IS_A_COPY} IS TRUE")).await?.value()? { Err(copied()) } else { Ok(()) }
}

/// Marks the tables again if they were rewritten where they are, as by pg_repack, or have moved with their transaction ids.
pub(super) async fn settle(postgres: &Postgres) -> Result<()> {
    let settle = sql!(
        "WITH claimed AS (
             UPDATE estorno.capture SET flushes = flushes + 1
             WHERE flushes = (SELECT min(flushes) FROM estorno.capture) AND {IS_A_COPY} IS NOT TRUE
                 AND EXISTS (SELECT FROM estorno.origin WHERE writer <> xmin OR home IS DISTINCT FROM estorno.home())
             RETURNING estorno.era()
         ), unmarked AS (DELETE FROM estorno.origin WHERE EXISTS (TABLE claimed))
         SELECT estorno.mark_origin(era) FROM claimed"
    );
    postgres.write(settle).await.map(drop)
}

/// One statement, so that its snapshot is older than its own transaction id, as a poll's is.
///
/// A stored cursor can still judge the rows that were there when it was stored. It goes back to just before the first
/// row that it had not passed or never met. A row whose id this cluster has not ended gets the lowest there is.
pub(super) async fn adopt_copy(postgres: &Postgres) -> Result<bool> {
    // A restore gives each table its primary key after its rows.
    let unloaded = sql!(
        "SELECT 1 FROM pg_class t WHERE relnamespace = 'estorno'::regnamespace AND relkind = 'r'
             AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = t.oid AND indisprimary)"
    );
    if !postgres.read(unloaded).await?.is_empty() {
        return Err(unavailable(
            "it is still being restored: a table in the schema `estorno` has no primary key",
        ));
    }
    let rewound = format!(
        "version = version + 1, era = $1, done_snapshot = '1:1:', open_snapshot = present.snapshot,
         seq_at_commit = present.seq, time_at_commit = clock_timestamp(),
         last_seq = coalesce((
             SELECT min(o.seq) - 1 FROM estorno.outbox o
             WHERE ({CURSOR_SEES} AND o.seq <= r.seq_at_commit AND o.created_at <= r.time_at_commit) IS NOT TRUE
         ), present.seq)"
    );
    let adopt = sql!(
        "WITH claimed AS (
             UPDATE estorno.capture SET flushes = flushes + 1
             WHERE flushes = (SELECT min(flushes) FROM estorno.capture) AND {IS_A_COPY} RETURNING 1
         ), unmarked AS (DELETE FROM estorno.origin WHERE EXISTS (TABLE claimed)),
         unsurveyed AS (DELETE FROM estorno.survey WHERE EXISTS (TABLE claimed)),
         unbatched AS (DELETE FROM estorno.batches WHERE EXISTS (TABLE claimed)),
         present AS (SELECT pg_current_snapshot() AS snapshot, coalesce(max(seq), 0) AS seq FROM estorno.outbox),
         events AS (
             UPDATE estorno.outbox SET txid = '1'
             WHERE EXISTS (TABLE claimed) AND NOT pg_visible_in_snapshot(txid, (SELECT snapshot FROM present))
         ), routes AS (
             UPDATE estorno.routes r SET {rewound}, start_mark = '1:1:', former_mark = '1:1:' FROM present WHERE EXISTS (TABLE claimed)
         ), flows AS (
             UPDATE estorno.flow_cursors r SET {rewound} FROM present WHERE EXISTS (TABLE claimed)
         ), sources AS (
             UPDATE estorno.sources SET version = version + 1, era = $1, done = '1:1:', stamped = false, is_from_a_copy = true,
                 began = pg_current_snapshot(), scanned = pg_current_snapshot(), last_commit = 0, last_number = 0
             WHERE EXISTS (TABLE claimed)
         )
         SELECT estorno.mark_origin($1) WHERE EXISTS (TABLE claimed)",
        format!("{:032x}", rand::random::<u128>())
    );
    Ok(!postgres.write(adopt).await?.is_empty())
}
