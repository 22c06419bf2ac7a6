//! Carrying on in a database that was copied row by row, where the stored transaction ids are another cluster's.

use super::{Postgres, dialect::CURSOR_SEES};
use crate::{
    Error, Result,
    backend::Backend,
    sql::{Rows, sql},
};

/// One statement, so that its snapshot is older than its own transaction id, as a poll's is.
///
/// A stored cursor can still judge the rows that were there when it was stored. It goes back to just before the first
/// row that it had not passed or never met. A row whose id this cluster has not ended gets the lowest there is.
pub(super) async fn adopt_copy(postgres: &Postgres) -> Result<bool> {
    let is_loaded = sql!(
        "SELECT to_regclass('estorno.outbox_txid') IS NOT NULL AND to_regclass('estorno.routes_pkey') IS NOT NULL"
    );
    // A restore makes a table's indexes after its rows.
    if !postgres.read(is_loaded).await?.one()?.take::<bool>()? {
        return Err(Error::Unavailable("it is still being restored".into()));
    }
    let adopt = sql!(
        "WITH claimed AS (DELETE FROM estorno.origin WHERE EXISTS (SELECT FROM estorno.origin WHERE writer <> xmin) RETURNING 1),
         present AS (SELECT pg_current_snapshot() AS snapshot, coalesce(max(seq), 0) AS seq FROM estorno.outbox),
         events AS (
             UPDATE estorno.outbox SET txid = '1'
             WHERE EXISTS (TABLE claimed) AND NOT pg_visible_in_snapshot(txid, (SELECT snapshot FROM present))
         ), routes AS (
             UPDATE estorno.routes r SET version = version + 1, start_mark = '1:1:', done_snapshot = '1:1:',
                 open_snapshot = present.snapshot, seq_at_commit = present.seq, time_at_commit = clock_timestamp(),
                 last_seq = coalesce((
                     SELECT min(o.seq) - 1 FROM estorno.outbox o
                     WHERE ({CURSOR_SEES} AND o.seq <= r.seq_at_commit AND o.created_at <= r.time_at_commit) IS NOT TRUE
                 ), present.seq)
             FROM present WHERE EXISTS (TABLE claimed) AND r.broker_group IS NULL
         ), sources AS (
             UPDATE estorno.sources SET version = version + 1, done = '1:1:', stamped = false, is_from_a_copy = true
             WHERE EXISTS (TABLE claimed)
         )
         SELECT estorno.mark_origin() WHERE (SELECT count(*) FROM claimed) > 0"
    );
    Ok(!postgres.write(adopt).await?.is_empty())
}
