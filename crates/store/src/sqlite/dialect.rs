//! SQLite's pieces of the shared SQL.

use estorno_core::relay::Load;

use super::Sqlite;
use crate::{Cursor, backend::Dialect, sql::Statement};

impl Dialect for Sqlite {
    fn passed(&self) -> String {
        "(o.seq <= r.last_seq)".into()
    }

    fn ahead(&self) -> String {
        "(o.seq > r.last_seq)".into()
    }

    fn order_ahead(&self) -> &'static str {
        "o.seq"
    }

    fn cursor_columns(&self) -> &'static str {
        "NULL, NULL, last_seq"
    }

    fn cursor_at_end(&self) -> (&'static str, String) {
        (
            "last_seq, start_mark",
            "(SELECT coalesce(max(seq), 0) FROM estorno.outbox), (SELECT coalesce(max(seq), 0) FROM estorno.outbox)".into(),
        )
    }

    fn settled_mark(&self) -> &'static str {
        "last_seq"
    }

    fn is_before(&self, mark: &str) -> String {
        format!("(o.seq <= r.{mark})")
    }

    fn in_window(&self, _: &Cursor, _: &mut Statement) -> String {
        "1".into()
    }

    fn is_read(&self, cursor: &Cursor, statement: &mut Statement) -> String {
        format!("(o.seq <= {})", statement.bind(cursor.last_seq))
    }

    fn first_ahead(&self, chosen: &str) -> String {
        format!("(SELECT min(r.last_seq) FROM estorno.routes r WHERE {chosen})")
    }

    fn settled_end(&self) -> &'static str {
        "(SELECT max(seq) FROM estorno.outbox)"
    }

    fn is_after(&self, end: &str) -> String {
        format!("o.seq > {end}")
    }

    /// For GLOB, since LIKE ignores case.
    fn pattern(&self, topic: &str) -> String {
        topic.replace('[', "[[]").replace('?', "[?]")
    }

    fn topic_matches(&self, patterns: &str) -> String {
        format!(
            "EXISTS (SELECT 1 FROM json_each({patterns}) pattern WHERE CAST(o.topic AS TEXT) GLOB pattern.value)"
        )
    }

    fn is_in(&self, value: &str, list: &str) -> String {
        format!("{value} IN (SELECT value FROM json_each({list}))")
    }

    fn is_in_hashed(&self, column: &str, list: &str) -> String {
        self.is_in(column, list)
    }

    fn inbox_rows(&self, consumer: &str, list: &str) -> String {
        format!("estorno.inbox i WHERE consumer = {consumer} AND {}", self.is_in("message_id", list))
    }

    fn first_held(&self, loads: &[Load], statement: &mut Statement) -> String {
        let lanes = loads.iter().map(|load| {
            let [lane, after, rows] = [load.lane, load.after, load.rows as i64].map(|value| statement.bind(value));
            format!(
                "SELECT * FROM (SELECT * FROM estorno.held INDEXED BY estorno_held_lane
                 WHERE route = $1 AND lane = {lane} AND position > {after} AND state <> 'discarded' ORDER BY position LIMIT {rows})"
            )
        });
        format!("({})", Vec::from_iter(lanes).join(" UNION ALL "))
    }

    /// Writers take turns, so a check inside the transaction holds until its end.
    fn fence(&self, token: &str) -> String {
        format!("EXISTS (SELECT 1 FROM estorno.leases WHERE token = {token})")
    }

    fn flushed(&self) -> &'static str {
        "true"
    }

    fn limit_lock_wait(&self) -> &'static str {
        "1"
    }

    /// As a blob, because text functions stop at a NUL.
    fn start_of(&self, column: &str, length: usize) -> String {
        format!(
            "iif(octet_length({column}) > {length}, substr(CAST({column} AS BLOB), 1, {length}), {column})"
        )
    }
}
