//! The SQL that turns a source's rows into events. It is the same for rows from the table and from the WAL, so a
//! row gets the same id either way.
//!
//! Its parameters are those of `Source::statement`. Names in it come from the catalog, already quoted.

use estorno_core::config::Converter;

use super::catalog::{Column, Kind, Table};

pub(super) const EVENT_COLUMNS: &str = "id, topic, key, type, content_type, headers, correlation_id, causation_id, created_at, payload, payload_bytes";

impl Table {
    /// SQL over the table `t`: Estorno has not marked the row.
    pub fn is_unsent(&self) -> String {
        self.columns
            .get("published")
            .map_or("true".into(), |column| unsent(&format!("t.{}", column.quoted), column))
    }

    /// SQL over the table `t`: the snapshot `done` may not see the row.
    ///
    /// A row's `xmin` may be a savepoint's, which snapshots do not list. So it errs towards "new" for all that
    /// began after the oldest transaction then running, and the event's id catches the repeats.
    pub fn is_new(&self, done: &str, is_stamped: bool) -> String {
        let (oldest, end) = (
            format!("(SELECT pg_snapshot_xmin({done})::text::bigint)"),
            "(SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint)",
        );
        let by_xmin = format!("((t.xmin::text::bigint - {oldest}) & 4294967295) < {end} - {oldest}");
        let by_stamp = format!(
            "(t.estorno_txid >= pg_snapshot_xmax({done}) OR t.estorno_txid = ANY (ARRAY(SELECT pg_snapshot_xip({done}))))"
        );
        match (self.has_txid, is_stamped) {
            (false, _) => by_xmin,
            (true, false) => format!("CASE WHEN t.estorno_txid IS NULL THEN {by_xmin} ELSE {by_stamp} END"),
            (true, true) => by_stamp,
        }
    }

    /// The table's rows that meet `condition`, as [`Self::events`] takes them.
    pub fn rows(&self, condition: &str) -> String {
        let xid = match self.has_txid {
            true => "coalesce(t.estorno_txid::text::bigint & 4294967295, t.xmin::text::bigint)",
            false => "t.xmin::text::bigint",
        };
        let time = self.columns.get("created_at").map_or(xid.into(), |column| format!("t.{}", column.quoted));
        let order = [
            self.counter().map(|column| format!("t.{}", column.quoted)),
            self.has_seq.then(|| "t.estorno_seq NULLS FIRST".into()),
            Some(format!("{time}, t.cmin::text::bigint, t.ctid")),
        ];
        let order = Vec::from_iter(order.into_iter().flatten()).join(", ");
        let columns = self.list(|role, quoted, _| format!("t.{quoted} AS \"{role}\""));
        let (number, unlinked) = match self.columns.get("id") {
            Some(id) => ("0".into(), is_unlinked(&format!("t.{}::text", id.quoted))),
            None => (format!("row_number() OVER (PARTITION BY {xid} ORDER BY {order})"), "true".into()),
        };
        format!(
            "SELECT {columns}, {xid} AS xid, {number} AS number, row_number() OVER (ORDER BY {order}) AS place
             FROM {} t WHERE {condition} AND {unlinked}",
            self.name
        )
    }

    /// The same, from arrays: the text of each column, then each row's transaction and its number within it.
    pub fn unnested(&self, arrays: &str) -> String {
        let (names, columns) = (
            self.list(|role, _, _| format!("\"{role}\"")),
            self.list(|role, _, cast| format!("u.\"{role}\"::{cast} AS \"{role}\"")),
        );
        format!(
            "SELECT {columns}, xid & 4294967295 AS xid, number, place
             FROM unnest({arrays}) WITH ORDINALITY u ({names}, xid, number, place)"
        )
    }

    fn list(&self, item: impl Fn(&str, &str, &str) -> String) -> String {
        Vec::from_iter(self.columns.iter().map(|(role, column)| item(role, &column.quoted, &column.cast)))
            .join(", ")
    }

    /// [`EVENT_COLUMNS`], `place` and `row_id`, for each of `rows` that is owed.
    pub fn events(&self, rows: &str) -> String {
        let kind = |role| self.columns.get(role).map(|column| column.kind);
        let text = |role| kind(role).map_or("NULL::text".into(), |_| format!("m.\"{role}\"::text"));
        let time = kind("created_at").map_or("NULL::timestamptz", |_| "m.created_at");
        let (payload, bytes, content_type) = match kind("payload") {
            Some(Kind::Bytes) => ("NULL::text".into(), "m.payload", "application/octet-stream"),
            _ => (text("payload"), "NULL::bytea", "application/json"),
        };
        let hash = |parts: &str| {
            let content = format!(
                "jsonb_build_array($3, {parts}, {}, extract(epoch FROM {time}), {payload})",
                text("topic")
            );
            format!("encode(sha256(convert_to({content}::text, 'UTF8') || coalesce({bytes}, '')), 'hex')")
        };
        let id = match kind("id") {
            None => format!("left({}, 32)::uuid::text", hash("m.xid, m.number")),
            // Another service has the same numbers, and so has this table after a TRUNCATE.
            Some(Kind::Integer) => {
                format!("concat_ws('-', $8, m.id, left({}, 12))", hash("m.id"))
            }
            Some(_) => text("id"),
        };
        let key = match self.mapping.payload_key.is_empty() {
            true => self.convert("key", &text("key"), self.mapping.key_converter),
            false => format!("estorno.payload_field({payload}, $5)"),
        };
        let headers = match self.mapping.is_debezium && kind("headers").is_none() {
            true => "json_build_object('id', m.id::text)::text".into(),
            false => text("headers"),
        };
        let payload = self.convert("payload", &payload, self.mapping.value_converter);
        let [topic, event_type, own_type, correlation_id, causation_id] =
            ["topic", "type", "content_type", "correlation_id", "causation_id"].map(text);
        let topic = kind("topic").map_or("$4".into(), |_| format!("coalesce($4 || {topic}, '')"));
        let row_id = kind("id").map_or(id.clone(), |_| text("id"));
        let is_unsent =
            self.columns.get("published").map_or("true".into(), |column| unsent("m.published", column));
        // A row from before the start is listed by its event's id, since a number may be used again.
        let unlinked = if id == text("id") { "true".into() } else { is_unlinked(&id) };
        format!(
            "SELECT {id} AS id, {topic} AS topic, {key} AS key, {event_type} AS type,
                 coalesce({own_type}, '{content_type}') AS content_type, {headers} AS headers,
                 {correlation_id} AS correlation_id, {causation_id} AS causation_id,
                 coalesce({time}, statement_timestamp()) AS created_at, {payload} AS payload, {bytes} AS payload_bytes,
                 m.place, {row_id} AS row_id
             FROM ({rows}) m WHERE {is_unsent} AND {unlinked} AND ({time} < $6) IS NOT TRUE"
        )
    }

    /// What Kafka Connect's converter makes of the column.
    fn convert(&self, role: &str, value: &str, converter: Converter) -> String {
        let json = format!("coalesce(estorno.connect_json({value}), 'null')");
        match (converter, self.columns.get(role)) {
            (Converter::String, _) | (_, None) => value.into(),
            (Converter::Json, _) => json,
            (Converter::JsonWithSchema, Some(column)) => {
                let name = match column.kind {
                    Kind::Json => r#","name":"io.debezium.data.Json","version":1"#,
                    Kind::Uuid => r#","name":"io.debezium.data.Uuid","version":1"#,
                    _ => "",
                };
                let schema = format!(r#"{{"type":"string","optional":{}{name}}}"#, column.is_nullable);
                format!(r#"'{{"schema":{schema},"payload":' || {json} || '}}'"#)
            }
        }
    }
}

/// Each in the form that the application's own partial index is likely to have.
fn unsent(value: &str, column: &Column) -> String {
    match column.kind {
        Kind::Boolean if column.is_nullable => format!("(NOT {value} OR {value} IS NULL)"),
        Kind::Boolean => format!("NOT {value}"),
        _ => format!("{value} IS NULL"),
    }
}

fn is_unlinked(row_id: &str) -> String {
    format!("NOT EXISTS (SELECT FROM estorno.imports i WHERE i.source = $1 AND i.row_id = {row_id})")
}
