//! Postgres's pieces of the shared SQL.

use estorno_core::relay::Load;

use super::{Postgres, relay::snapshots};
use crate::{
    Cursor,
    backend::Dialect,
    sql::{Param, Statement},
};

pub(super) const CURSOR_SEES: &str = "(pg_visible_in_snapshot(o.txid, r.done_snapshot)
    OR (o.seq <= r.last_seq AND pg_visible_in_snapshot(o.txid, r.open_snapshot)))";
/// SQL: true, or else the statement fails as [`crate::Error::Copied`].
pub(crate) const IS_NO_COPY: &str = "(SELECT estorno.check_origin())";
/// The values of a route's `seq_at_commit` and `time_at_commit`.
pub(super) const AT_COMMIT: &str = "(SELECT max(seq) FROM estorno.outbox), clock_timestamp()";

impl Dialect for Postgres {
    fn passed(&self) -> String {
        format!("({IS_NO_COPY} AND {CURSOR_SEES})")
    }

    fn ahead(&self) -> String {
        format!("(o.txid >= pg_snapshot_xmin(r.done_snapshot) AND NOT {})", self.passed())
    }

    fn order_ahead(&self) -> &'static str {
        "o.txid"
    }

    fn cursor_columns(&self) -> &'static str {
        "done_snapshot::text, open_snapshot::text, last_seq"
    }

    fn cursor_at_end(&self) -> (&'static str, String) {
        (
            "done_snapshot, open_snapshot, start_mark, seq_at_commit, time_at_commit",
            format!("pg_current_snapshot(), pg_current_snapshot(), pg_current_snapshot(), {AT_COMMIT}"),
        )
    }

    fn settled_mark(&self) -> &'static str {
        "done_snapshot"
    }

    fn is_before(&self, mark: &str) -> String {
        format!("pg_visible_in_snapshot(o.txid, r.{mark})")
    }

    fn in_window(&self, cursor: &Cursor, statement: &mut Statement) -> String {
        let snapshots = snapshots(cursor);
        let (done, open) = (statement.bind(snapshots.done.as_str()), statement.bind(snapshots.open.as_str()));
        // The subqueries parse each snapshot once, rather than once a row.
        format!(
            "pg_visible_in_snapshot(o.txid, (SELECT {open}::pg_snapshot))
             AND NOT pg_visible_in_snapshot(o.txid, (SELECT {done}::pg_snapshot))"
        )
    }

    fn is_read(&self, cursor: &Cursor, statement: &mut Statement) -> String {
        let [done, open] = [&snapshots(cursor).done, &snapshots(cursor).open].map(|snapshot| {
            format!(
                "pg_visible_in_snapshot(o.txid, (SELECT {}::pg_snapshot))",
                statement.bind(snapshot.as_str())
            )
        });
        format!("({done} OR (o.seq <= {} AND {open}))", statement.bind(cursor.last_seq))
    }

    fn first_ahead(&self, chosen: &str) -> String {
        format!(
            "(SELECT min(seq + 0) FROM estorno.outbox WHERE txid >= (
                 SELECT min(pg_snapshot_xmin(r.done_snapshot)::text::bigint) FROM estorno.routes r WHERE {chosen})::text::xid8)"
        )
    }

    /// The id of a transaction that has a row, since a crash may let later ids be used again.
    fn settled_end(&self) -> &'static str {
        "(SELECT o.txid::text::bigint FROM estorno.outbox o
          WHERE o.txid < pg_snapshot_xmin(pg_current_snapshot()) ORDER BY o.txid DESC LIMIT 1)"
    }

    fn is_after(&self, end: &str) -> String {
        format!("o.txid > {end}::text::xid8")
    }

    fn pattern(&self, topic: &str) -> String {
        topic.replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_").replace('*', "%")
    }

    fn topic_matches(&self, patterns: &str) -> String {
        format!("(o.topic LIKE ANY ({patterns}))")
    }

    fn is_in(&self, value: &str, list: &str) -> String {
        format!("{value} = ANY ({list})")
    }

    fn is_in_hashed(&self, column: &str, list: &str) -> String {
        format!(
            "(hashtext({column}) = ANY (ARRAY(SELECT hashtext(unnest({list})))) AND {column} = ANY ({list}))"
        )
    }

    /// `OFFSET 0` keeps the plan from scanning the whole inbox for each list.
    fn inbox_rows(&self, consumer: &str, list: &str) -> String {
        format!(
            "(SELECT * FROM unnest({list}) id ORDER BY 1) wanted, LATERAL (
            SELECT * FROM estorno.inbox WHERE consumer = {consumer} AND message_id = wanted.id OFFSET 0) i"
        )
    }

    fn first_held(&self, loads: &[Load], statement: &mut Statement) -> String {
        let columns: [fn(&Load) -> i64; 3] = [|load| load.lane, |load| load.after, |load| load.rows as i64];
        let lists = columns.map(|column| statement.bind(Param::ints(loads.iter().map(column))));
        format!("estorno.first_held($1, {})", lists.join(", "))
    }

    fn fence(&self, token: &str) -> String {
        format!("(SELECT {token} = ANY (estorno.fence(ARRAY[{token}])))")
    }

    fn flushed(&self) -> &'static str {
        "(current_setting('synchronous_commit') <> 'off' OR set_config('synchronous_commit', 'on', true) = 'on')"
    }

    fn limit_lock_wait(&self) -> &'static str {
        "(SELECT set_config('lock_timeout', '200ms', true) IS NOT NULL)"
    }

    fn start_of(&self, column: &str, length: usize) -> String {
        format!(
            "CASE WHEN octet_length({column}) > {length} THEN substr({column}, 1, {length}) ELSE {column} END"
        )
    }
}
