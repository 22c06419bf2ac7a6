//! The SQL that gives a source's events their final ids, and stores them.
//!
//! A row's own id may be in the outbox already. If that event came from this very row, the row has been read twice.
//! If it came from another table, or from an earlier row with that id, the row gets an id of its own.

use super::{catalog::Table, event::EVENT_COLUMNS, mapping::sha256};
use crate::relay::is_erased;

const CONTENT: &str = "topic, key, type, content_type, headers, correlation_id, causation_id, created_at, payload, payload_bytes";

/// What else may be true of a row whose id is in the outbox.
#[derive(Default)]
pub(super) struct Doubts {
    /// It may have changed since its event was stored, and is still that event's row.
    pub may_be_updated: bool,
    /// A source that was forgotten may have read it, even if this one has not.
    pub may_be_forgotten: bool,
}

impl Table {
    /// Those of `found`, but for `id` and `is_repeat`.
    fn found_columns(&self) -> String {
        let digest = if self.mapping.marks_rows() { "digest" } else { "NULL::text AS digest" };
        format!("{CONTENT}, place, row_id, {digest}")
    }

    /// What [`Self::identified`] gives if no row has been read before and no id is taken. It looks up no id, so the
    /// copy fails on the outbox's unique index if one is.
    pub fn presumed_new(&self, events: &str) -> String {
        format!("SELECT id, {}, false AS is_repeat FROM ({events}) e", self.found_columns())
    }

    /// [`Self::events`] with each `id` settled, and `is_repeat`.
    pub fn identified(&self, events: &str, Doubts { may_be_updated, may_be_forgotten }: Doubts) -> String {
        // A digest takes several hashes, so where no link stores it, it is made only for an id that is taken.
        let digest = self.digest(|role, _| format!("e.cell_{role}"));
        let rest = self.found_columns();
        if !self.columns.contains_key("id") {
            return format!(
                "SELECT id, {rest}, EXISTS (SELECT FROM estorno.outbox o WHERE o.id = e.id OFFSET 0) AS is_repeat FROM ({events}) e"
            );
        }
        let own_id = |parts: &str| {
            format!("e.id || '-' || left({}, 12)", sha256(&format!("concat_ws(' ', $3, {parts})")))
        };
        let second_id = own_id(&digest);
        let last_id = own_id(&format!("{digest}, e.xid, e.number, e.place"));
        // Format 1 read a time with no zone in the server's.
        let has_another_time = format!(
            "o.created_at NOT IN (e.own_time, (e.own_time AT TIME ZONE {})::timestamptz)",
            self.time_zone
        );
        // Of an erased event, only the time is left to compare.
        let has_its_content = format!(
            "((o.topic, o.key, o.type, o.payload, o.payload_bytes) IS NOT DISTINCT FROM (e.topic, e.key, e.type, e.payload, e.payload_bytes)
                 OR {} AND e.own_time IS NOT NULL)",
            is_erased()
        );
        format!(
            "SELECT CASE WHEN first.is_own OR (first.is_own IS NULL AND turn = 1 AND second.id IS NULL) THEN e.id
                     WHEN NOT is_unread AND second.id IS NOT NULL THEN second.id
                     WHEN turn = 1 AND second.id IS NULL THEN {second_id} ELSE {last_id} END AS id,
                 {rest}, coalesce(first.is_own, false) OR (NOT is_unread AND second.id IS NOT NULL) AS is_repeat
             FROM (SELECT *, row_number() OVER (PARTITION BY id COLLATE \"C\" ORDER BY place) AS turn FROM ({events}) e) e
             LEFT JOIN LATERAL (
                 SELECT CASE (SELECT b.source = $1 FROM estorno.batches b WHERE b.txid = o.txid)
                     WHEN true THEN NOT is_unread AND (o.created_at <> e.own_time) IS NOT TRUE AND ({may_be_updated} OR {has_its_content})
                     WHEN false THEN false
                     ELSE ({may_be_forgotten} OR NOT is_unread) AND ({has_another_time}) IS NOT TRUE AND {has_its_content} END AS is_own
                 FROM estorno.outbox o WHERE o.id = e.id OFFSET 0
             ) first ON true
             LEFT JOIN LATERAL (
                 SELECT o.id FROM estorno.outbox o WHERE (first.is_own IS NOT NULL OR NOT is_unread) AND o.id = {second_id} OFFSET 0
             ) second ON true"
        )
    }

    /// The end of a `WITH` that has `found` and `owned`. If someone else takes an id meanwhile, the statement fails.
    pub fn copy(&self) -> String {
        format!(
            "events AS (
                 INSERT INTO estorno.outbox ({EVENT_COLUMNS})
                 SELECT {EVENT_COLUMNS} FROM found WHERE NOT is_repeat AND EXISTS (SELECT FROM owned) ORDER BY place
             ), batch AS (
                 INSERT INTO estorno.batches (source) SELECT $1
                 WHERE {} AND EXISTS (SELECT FROM owned) AND EXISTS (SELECT FROM found WHERE NOT is_repeat)
             ), links AS (
                 INSERT INTO estorno.imports (source, row_id, event_id, digest)
                 SELECT DISTINCT ON (row_id) $1, row_id, id, digest FROM found WHERE {} AND EXISTS (SELECT FROM owned)
                 ORDER BY row_id, place DESC
                 ON CONFLICT (source, row_id) DO UPDATE SET event_id = excluded.event_id, digest = excluded.digest, xid = NULL
             )",
            self.columns.contains_key("id"),
            self.mapping.marks_rows()
        )
    }
}
