//! A cursor on Postgres: two snapshots and a `seq`. `docs/architecture.md` explains why.

use estorno_core::error::Result;

use crate::{
    relay::{Cursor, Window},
    sql::{Param, Row, Statement},
};

/// SQL: what [`read`] takes.
pub(super) const COLUMNS: &str = "done_snapshot::text, open_snapshot::text, last_seq";
/// SQL: the values of `seq_at_commit` and `time_at_commit`.
pub(super) const AT_COMMIT: &str = "(SELECT max(seq) FROM estorno.outbox), clock_timestamp()";

/// A window is the events that `open` sees and `done` does not.
pub(super) struct Snapshots {
    pub done: String,
    pub open: String,
}

pub(super) fn snapshots(cursor: &Cursor) -> &Snapshots {
    cursor.window()
}

pub(super) fn read(row: &mut Row) -> Result<Cursor> {
    let snapshots = Snapshots { done: row.get("done_snapshot")?, open: row.get("open_snapshot")? };
    Ok(Cursor::within(snapshots, row.get("last_seq")?))
}

/// The cursor that has passed all that the snapshot sees, and nothing else.
pub(super) fn after(snapshot: &str) -> Cursor {
    Cursor::within(Snapshots { done: snapshot.into(), open: snapshot.into() }, 0)
}

pub(super) fn window(cursor: Cursor, ranges: Vec<(i64, i64)>) -> Window {
    let end = after(&snapshots(&cursor).open);
    Window::new(cursor, ranges, Some(end))
}

/// SQL for a `SET`: stores the cursor, if there is one.
pub(super) fn store(cursor: Option<&Cursor>, statement: &mut Statement) -> String {
    let snapshots = cursor.map(snapshots);
    let done = statement.bind(snapshots.map(|snapshots| snapshots.done.as_str()));
    let open = statement.bind(snapshots.map(|snapshots| snapshots.open.as_str()));
    let seq = statement.bind(Param::Int(cursor.map(|cursor| cursor.position)));
    format!(
        "done_snapshot = coalesce({done}::pg_snapshot, done_snapshot), open_snapshot = coalesce({open}::pg_snapshot, open_snapshot),
         last_seq = coalesce({seq}, last_seq), (seq_at_commit, time_at_commit) = ({AT_COMMIT})"
    )
}

/// SQL: `done` sees the event `o`, and `open` does. The subqueries parse each snapshot once, rather than once a row.
fn sees(cursor: &Cursor, statement: &mut Statement) -> [String; 2] {
    let Snapshots { done, open } = snapshots(cursor);
    [done, open].map(|snapshot| {
        format!("pg_visible_in_snapshot(o.txid, (SELECT {}::pg_snapshot))", statement.bind(snapshot.as_str()))
    })
}

/// SQL: the event `o` belongs to the cursor's window.
pub(super) fn is_in_window(cursor: &Cursor, statement: &mut Statement) -> String {
    let [done, open] = sees(cursor, statement);
    format!("{open} AND NOT {done}")
}

/// SQL: the cursor has passed the event `o`.
pub(super) fn has_passed(cursor: &Cursor, statement: &mut Statement) -> String {
    let [done, open] = sees(cursor, statement);
    format!("({done} OR (o.seq <= {} AND {open}))", statement.bind(cursor.position))
}
