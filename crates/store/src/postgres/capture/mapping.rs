//! The SQL that turns a source's rows into events. It is the same for rows from the table and from the WAL, so a
//! row gets the same id either way.
//!
//! Its parameters are those of `Source::statement`. Names in it come from the catalog, already quoted.

use estorno_core::{config::Converter, text::stable_hash};

use super::catalog::{Column, ColumnType, Table};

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
        let oldest = format!("(SELECT pg_snapshot_xmin({done})::text::bigint)");
        let end = "(SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint)";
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

    /// SQL: the columns still have the types that this SQL was made for.
    pub fn is_as_loaded(&self) -> String {
        let types = self
            .columns
            .values()
            .map(|column| format!("pg_typeof(t.{})::oid = {}", column.quoted, column.type_id));
        format!(
            "(SELECT {} FROM (SELECT) one LEFT JOIN {} t ON false)",
            Vec::from_iter(types).join(" AND "),
            self.name
        )
    }

    /// A time column's value as a moment, or a moment as the column's value.
    pub fn in_its_zone(&self, column: &Column, value: &str) -> String {
        if column.lacks_a_zone() {
            format!("({value} AT TIME ZONE {})", self.time_zone)
        } else {
            value.into()
        }
    }

    /// SQL over the table `t`: the row is from before the moment `time`.
    pub fn is_before(&self, time: &str) -> String {
        let compare = |column: &Column| format!("t.{} < {}", column.quoted, self.in_its_zone(column, time));
        self.columns.get("created_at").map_or("false".into(), compare)
    }

    /// What a row says, and its time to the second. Each part is a shape and a value, and two can be compared only if they have one
    /// shape. Text and its bytes are alike, so that most changes of type keep the shape.
    fn digest_parts(&self, value: impl Fn(&str, &Column) -> String) -> Vec<(String, String)> {
        let shape = |text: &str| format!("{:08x}", stable_hash(text.as_bytes()) as u32);
        let content = ["topic", "key", "type", "payload"]
            .into_iter()
            .filter_map(|role| Some((role, self.columns.get(role)?)));
        let roles = String::from_iter(
            content.clone().map(|(role, column)| format!("{role}{}", column.cast.ends_with("jsonb"))),
        );
        let hashes = content.map(|(role, column)| match column.kind {
            ColumnType::Bytes => format!("encode(sha256({}), 'hex')", value(role, column)),
            _ => sha256(&format!("{}::text", value(role, column))),
        });
        let hash = sha256(&format!("ARRAY[{}]::text", Vec::from_iter(hashes).join(", ")));
        let time = self.columns.get("created_at").map(|column| {
            (
                shape(&column.lacks_a_zone().to_string()),
                format!("concat(round(extract(epoch FROM {})))", value("created_at", column)),
            )
        });
        [(shape(&roles), format!("left({hash}, 32)"))].into_iter().chain(time).collect()
    }

    fn digest(&self, value: impl Fn(&str, &Column) -> String) -> String {
        let parts =
            self.digest_parts(value).into_iter().map(|(shape, value)| format!("'{shape}:' || {value}"));
        Vec::from_iter(parts).join(" || ' ' || ")
    }

    /// SQL over the table `t`: as far as can be told, the row still says what it did when `stored` was its digest.
    pub fn is_unchanged(&self, stored: &str) -> String {
        let compare = |(place, (shape, value)): (u8, (String, String))| {
            let part = format!("split_part({stored}, ' ', {place})");
            format!("CASE WHEN {part} LIKE '{shape}:%' THEN {part} = '{shape}:' || {value} ELSE true END")
        };
        let parts = self.digest_parts(|_, column| format!("t.{}", column.quoted));
        format!("({})", Vec::from_iter((1..).zip(parts).map(compare)).join(" AND "))
    }

    /// Lists each unsent row that is skipped, with its digest. Format 1 listed only some, and by their ids alone.
    pub fn list_skipped(&self) -> String {
        let name = &self.name;
        let id = &self.columns["id"].quoted;
        let is_unsent = self.is_unsent();
        let digest = self.digest(|_, column| format!("t.{}", column.quoted));
        let owed = self.events(&self.rows(&is_unsent, false));
        format!(
            "INSERT INTO estorno.imports AS i (source, row_id, digest)
             SELECT $1, row_id, max(digest) FROM (
                 SELECT t.{id}::text AS row_id, {digest} AS digest FROM {name} t WHERE {is_unsent}
                 UNION ALL SELECT row_id, NULL FROM ({owed}) e
             ) rows GROUP BY row_id HAVING count(digest) = count(*)
             ON CONFLICT (source, row_id) DO UPDATE SET digest = excluded.digest WHERE i.event_id IS NULL AND i.digest IS NULL"
        )
    }

    /// The table's rows that meet `condition`, as [`Self::events`] takes them. With `is_unread`, none has been read before.
    pub fn rows(&self, condition: &str, is_unread: bool) -> String {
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
        let columns = self.list(|role, column| format!("t.{} AS \"{role}\"", column.quoted));
        let (number, unlinked) = match self.columns.get("id") {
            Some(id) => {
                let is_skipped =
                    format!("(i.event_id IS NOT NULL OR i.xid = {xid} OR {})", self.is_unchanged("i.digest"));
                ("0".into(), is_unlinked(&format!("t.{}::text AND {is_skipped}", id.quoted)))
            }
            None => (format!("row_number() OVER (PARTITION BY {xid} ORDER BY {order})"), "true".into()),
        };
        // A row that was written after the source began is sent, whatever its own time says.
        let is_early = format!(
            "{} AND NOT {}",
            self.is_before("$6"),
            self.is_new("(SELECT began FROM estorno.sources WHERE id = $1)", false)
        );
        format!(
            "SELECT {columns}, {xid} AS xid, {number} AS number, row_number() OVER (ORDER BY {order}) AS place, {is_unread} AS is_unread
             FROM {} t WHERE {condition} AND ({is_early}) IS NOT TRUE AND {unlinked}",
            self.name
        )
    }

    /// The same, from arrays: the text of each column, then each row's transaction and its number within it.
    pub fn unnested(&self, arrays: &str) -> String {
        let names = self.list(|role, _| format!("\"{role}\""));
        let columns = self.list(|role, column| {
            let value = format!("convert_from(u.\"{role}\", pg_client_encoding())::{}", column.cast);
            match column.kind == ColumnType::Text && column.cast.ends_with("bytea") {
                true => format!("convert_from({value}, 'UTF8') AS \"{role}\""),
                false => format!("{value} AS \"{role}\""),
            }
        });
        format!(
            "SELECT {columns}, xid & 4294967295 AS xid, number, place,
                 pg_visible_in_snapshot(xid::text::xid8, (SELECT scanned FROM estorno.sources WHERE id = $1)) IS NOT TRUE AS is_unread
             FROM unnest({arrays}) WITH ORDINALITY u ({names}, xid, number, place)"
        )
    }

    fn list(&self, item: impl Fn(&str, &Column) -> String) -> String {
        Vec::from_iter(self.columns.iter().map(|(role, column)| item(role, column))).join(", ")
    }

    /// [`EVENT_COLUMNS`], and what tells one row from another, for each of `rows` that is owed.
    pub fn events(&self, rows: &str) -> String {
        let kind = |role| self.columns.get(role).map(|column| column.kind);
        let text = |role| kind(role).map_or("NULL::text".into(), |_| format!("m.\"{role}\"::text"));
        let time = kind("created_at").map_or("NULL::timestamptz", |_| "m.created_at");
        let (payload, bytes, content_type) = match kind("payload") {
            Some(ColumnType::Bytes) => ("NULL::text".into(), "m.payload", "application/octet-stream"),
            _ => (text("payload"), "NULL::bytea", "application/json"),
        };
        let hash = |parts: &str| {
            let content = format!(
                "jsonb_build_array($3, {parts}, {}, extract(epoch FROM {time}), {payload})",
                text("topic")
            );
            format!(
                "encode(sha256(convert_to({content}::text, pg_client_encoding()) || coalesce({bytes}, '')), 'hex')"
            )
        };
        let id = match kind("id") {
            None => format!("left({}, 32)::uuid::text", hash("m.xid, m.number")),
            // Another service has the same numbers, and so has this table after a TRUNCATE.
            Some(ColumnType::Integer) => {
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
        let digest = self.digest(|role, _| format!("m.\"{role}\""));
        let time =
            self.columns.get("created_at").map_or(time.into(), |column| self.in_its_zone(column, time));
        // A row from before the start is listed by its event's id if it has none. Format 1 did that for a number too.
        let unlinked = if id == text("id") { "true".into() } else { is_unlinked(&id) };
        // An id with another collation could not be looked up by the outbox's index.
        format!(
            "SELECT {id} COLLATE \"default\" AS id, {topic} AS topic, {key} AS key, {event_type} AS type,
                 coalesce({own_type}, '{content_type}') AS content_type, {headers} AS headers,
                 {correlation_id} AS correlation_id, {causation_id} AS causation_id,
                 coalesce({time}, statement_timestamp()) AS created_at, {payload} AS payload, {bytes} AS payload_bytes,
                 m.place, {row_id} AS row_id, {digest} AS digest, {time} AS own_time, m.xid, m.number, m.is_unread
             FROM ({rows}) m WHERE {is_unsent} AND {unlinked}"
        )
    }

    /// What Kafka Connect's converter makes of the column.
    fn convert(&self, role: &str, value: &str, converter: Converter) -> String {
        let integer = self.columns.get(role).filter(|column| column.kind == ColumnType::Integer);
        let json = integer.map_or(format!("estorno.connect_json({value})"), |_| value.into());
        let json = format!("coalesce({json}, 'null')");
        match (converter, self.columns.get(role)) {
            (Converter::String, _) | (_, None) => value.into(),
            (Converter::Json, _) => json,
            (Converter::JsonWithSchema, Some(column)) => {
                let name = match column.kind {
                    ColumnType::Json => r#","name":"io.debezium.data.Json","version":1"#,
                    ColumnType::Uuid => r#","name":"io.debezium.data.Uuid","version":1"#,
                    _ => "",
                };
                let kind = match integer.and_then(|column| column.cast.chars().last()) {
                    Some('2') => "int16",
                    Some('4') => "int32",
                    Some(_) => "int64",
                    None => "string",
                };
                let schema = format!(r#"{{"type":"{kind}","optional":{}{name}}}"#, column.is_nullable);
                format!(r#"'{{"schema":{schema},"payload":' || {json} || '}}'"#)
            }
        }
    }
}

/// Each in the form that the application's own partial index is likely to have.
fn unsent(value: &str, column: &Column) -> String {
    match column.kind {
        ColumnType::Boolean if column.is_nullable => format!("(NOT {value} OR {value} IS NULL)"),
        ColumnType::Boolean => format!("NOT {value}"),
        _ => format!("{value} IS NULL"),
    }
}

/// In hex. The client's encoding is UTF-8, unless the database holds bare bytes.
pub(super) fn sha256(text: &str) -> String {
    format!("encode(sha256(convert_to({text}, pg_client_encoding())), 'hex')")
}

fn is_unlinked(row_id: &str) -> String {
    format!("NOT EXISTS (SELECT FROM estorno.imports i WHERE i.source = $1 AND i.row_id = {row_id})")
}
