//! Reading the outbox by snapshots. `docs/architecture.md` explains why.

use std::sync::Arc;

use estorno_core::relay::Checkpoint;

use super::{
    Postgres,
    dialect::{AT_COMMIT, IS_NO_COPY},
};
use crate::{
    Cursor, Error, Result,
    backend::{Backend, Dialect, HELD_COLUMNS, HELD_UPSERT, Owner, Polled},
    copies::{COPY_COLUMNS, attributes_of, id_of},
    outbox::{Snapshots, Window},
    sql::{Param, Statement, sql},
};

pub(super) fn snapshots(cursor: &Cursor) -> &Snapshots {
    cursor.snapshots.as_deref().expect("a Postgres cursor has snapshots")
}

pub(super) async fn reopen(postgres: &Postgres, cursor: &Cursor) -> Result<Window> {
    super::origin::check(postgres).await?;
    complete(postgres, cursor.clone(), Vec::new(), Some((0, 0))).await
}

/// Finds the rest of a window's blocks, beyond a transaction and a `seq`. Its snapshots are fixed, so that can be
/// done in pieces.
async fn complete(
    postgres: &Postgres,
    cursor: Cursor,
    mut blocks: Vec<(i64, i64)>,
    mut rest: Option<(i64, i64)>,
) -> Result<Window> {
    let Snapshots { done, open } = snapshots(&cursor);
    while let Some((transaction, seq)) = rest.take() {
        let piece = sql!(
            "SELECT first_seq, last_seq, events IS NULL FROM estorno.window_blocks($1::pg_snapshot, $2::pg_snapshot, $3, $4)",
            done.as_str(),
            open.as_str(),
            transaction,
            seq
        );
        for mut row in postgres.read(piece).await? {
            let pair = (row.take()?, row.take()?);
            if row.take()? { rest = Some(pair) } else { blocks.push(pair) }
        }
    }
    Ok(Window::new(cursor, blocks))
}

/// After a crash, Postgres reuses transaction ids that left no trace in the WAL, and a snapshot that counts
/// them as ended would hide their events. So a snapshot is kept only if this same statement then commits a
/// write: its id is higher than all of them, and no lower one can be reused. An idle poll writes nothing.
pub(super) async fn poll(postgres: &Postgres, owner: Owner, cursor: &Cursor) -> Result<Polled> {
    let done = snapshots(cursor).open.clone();
    let fence = postgres.fence("$3");
    let poll = sql!(
        "WITH blocks AS MATERIALIZED (SELECT * FROM estorno.window_blocks($4::pg_snapshot, pg_current_snapshot(), 0, 0)),
         barrier AS (
             UPDATE estorno.routes SET version = version + 1
             WHERE id = $1 AND version = $2 AND CASE WHEN EXISTS (SELECT FROM blocks) THEN {fence} ELSE false END
             RETURNING version
         )
         SELECT first_seq, last_seq, events, NULL FROM blocks
         UNION ALL
         SELECT NULL, (SELECT version FROM barrier), revision, pg_current_snapshot()::text
         FROM estorno.routes WHERE id = $1 AND version = $2 AND {IS_NO_COPY}",
        owner.route,
        owner.version,
        owner.token.0,
        done.as_str()
    );
    let (mut blocks, mut rest, mut route) = (Vec::new(), None, None);
    for mut row in postgres.write(poll).await? {
        match row.take()? {
            Some(first) => match ((first, row.take()?), row.take::<Option<i64>>()?) {
                (block, Some(_)) => blocks.push(block),
                (place, None) => rest = Some(place),
            },
            None => route = Some((row.take::<Option<i64>>()?, row.take()?, row.take()?)),
        }
    }
    let (version, revision, open) = route.ok_or(Error::Stale)?;
    if blocks.is_empty() {
        return Ok(Polled { version: owner.version, revision, window: Window::new(cursor.clone(), blocks) });
    }
    let cursor = Cursor { snapshots: Some(Arc::new(Snapshots { done, open })), last_seq: 0 };
    let version = version.ok_or(Error::Stale)?;
    Ok(Polled { version, revision, window: complete(postgres, cursor, blocks, rest).await? })
}

pub(super) fn checkpoint(owner: Owner, checkpoint: Checkpoint<Cursor>, error: Option<&str>) -> Statement {
    let snapshots = checkpoint.mark.as_ref().map(snapshots);
    let rows = || checkpoint.held.values().flatten();
    let delivered = checkpoint.held.iter().filter(|(_, row)| row.is_none()).map(|(position, _)| *position);
    let mut statement = sql!(
        "WITH owned AS (
             UPDATE estorno.routes SET version = version + 1, error = $4, last_seq = coalesce($7, last_seq),
                 delivered = delivered + $18, moved_at = CASE WHEN $19 THEN estorno.clock(0) ELSE moved_at END,
                 done_snapshot = coalesce($5::pg_snapshot, done_snapshot),
                 open_snapshot = coalesce($6::pg_snapshot, open_snapshot), (seq_at_commit, time_at_commit) = ({AT_COMMIT})
             WHERE id = $1 AND version = $2 AND (SELECT $3 = ANY (estorno.fence(ARRAY[$3])))
             RETURNING id, revision
         ), set_aside AS (
             INSERT INTO estorno.held AS h ({HELD_COLUMNS})
             SELECT owned.id, new.* FROM owned, unnest($8, $9, $10, $11, $12, $13, $14, $15) new {HELD_UPSERT}
         )",
        owner.route,
        owner.version,
        owner.token.0,
        error,
        snapshots.map(|snapshots| snapshots.done.as_str()),
        snapshots.map(|snapshots| snapshots.open.as_str()),
        checkpoint.mark.as_ref().map(|cursor| cursor.last_seq),
        Param::ints(rows().map(|row| row.position)),
        Param::ints(rows().map(|row| row.lane)),
        Param::ints(rows().map(|row| row.seq)),
        Param::texts(rows().map(|row| row.state.as_str())),
        Param::ints(rows().map(|row| i64::from(row.attempts))),
        Param::Times(rows().map(|row| row.retry_at).collect()),
        Param::Texts(rows().map(|row| row.error.clone()).collect()),
        Param::Bools(rows().map(|row| row.replayed).collect()),
        Param::ints(delivered),
        Param::ints(checkpoint.finished_replays.iter().copied()),
        checkpoint.delivered,
        checkpoint.has_progress(),
    );
    if !checkpoint.copies.is_empty() {
        let events = || checkpoint.copies.values();
        let [positions, ids, topics, keys, attributes, payloads] = [
            Param::ints(checkpoint.copies.keys().copied()),
            Param::Texts(events().map(|event| id_of(event).map(Into::into)).collect()),
            Param::texts(events().map(|event| &event.topic)),
            Param::Texts(events().map(|event| event.key.clone()).collect()),
            Param::texts(events().map(|event| attributes_of(event))),
            Param::Blobs(events().map(|event| event.payload.as_deref().map(Vec::from)).collect()),
        ]
        .map(|list| statement.bind(list));
        statement.sql += &format!(
            ", copied AS (
                 INSERT INTO estorno.copies ({COPY_COLUMNS})
                 SELECT owned.id, position, estorno.clock(0), new.id, topic, key, attributes, payload
                 FROM owned, unnest({positions}, {ids}, {topics}, {keys}, {attributes}, {payloads})
                     new (position, id, topic, key, attributes, payload)
             )"
        );
    }
    statement.sql += " SELECT revision, CASE WHEN cardinality($16) + cardinality($17) > 0 THEN estorno.settle(id, $16, $17) END FROM owned";
    statement
}
