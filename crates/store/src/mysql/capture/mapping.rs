//! From a source's row to its event.

use std::collections::BTreeMap;

use estorno_core::{config::Converter, error::Result, limits};
use jiff::Timestamp;
use serde_json::{json, value::RawValue};
use sha2::{Digest, Sha256};

use super::{column::ColumnType, table::Table};
use crate::sql::{Param, Row, to_json};

pub(super) const EVENT_COLUMNS: &str = "id, origin, topic, key, type, content_type, headers, correlation_id, causation_id, created_at, payload, payload_bytes";

pub(super) struct SourceRow {
    pub id: String,
    pub digest: String,
    created_at: Option<Timestamp>,
    payload: Option<Vec<u8>>,
    /// By role, those that are not null.
    texts: BTreeMap<&'static str, String>,
}

pub(super) fn hash(parts: &[&str]) -> String {
    hex::encode(&Sha256::digest(to_json(&parts))[..16])
}

impl Table {
    fn text_roles(&self) -> impl Iterator<Item = &'static str> {
        self.columns
            .keys()
            .copied()
            .filter(|role| !["id", "payload", "created_at", "order", "counter", "published"].contains(role))
    }

    /// SQL: what [`Self::read_row`] takes. A value is cut just past its limit, which parks its event.
    pub fn selection(&self) -> String {
        let texts = self.text_roles().map(|role| {
            format!(", left({}, {}) AS {role}", self.columns[role].bytes(), limits::EVENT_HEADERS_BYTES + 1)
        });
        let time = self
            .columns
            .get("created_at")
            .map_or("NULL".into(), |column| format!("CAST({} AS datetime(6))", column.value()));
        format!(
            "{} AS id, {} AS digest, {time} AS created_at, left({}, {}) AS payload{}",
            self.columns["id"].bytes(),
            self.digest(),
            self.columns["payload"].bytes(),
            limits::PAYLOAD_BYTES + 1,
            String::from_iter(texts)
        )
    }

    pub fn read_row(&self, row: &mut Row) -> Result<SourceRow> {
        let mut texts = BTreeMap::new();
        for role in self.text_roles() {
            texts.extend(row.get::<Option<String>>(role)?.map(|text| (role, text)));
        }
        // The zero date is no time.
        let created_at =
            row.get("created_at").ok().map(|time| self.as_moment(&self.columns["created_at"], time));
        Ok(SourceRow {
            id: row.get("id")?,
            digest: row.get("digest")?,
            created_at,
            payload: row.get("payload")?,
            texts,
        })
    }

    /// The values of [`EVENT_COLUMNS`].
    pub fn event(&self, row: &SourceRow, id: &str, origin: &str, now: Timestamp) -> [Param; 12] {
        let mapping = &self.mapping;
        let text = |role| row.texts.get(role).map(String::as_str);
        let topic = match text("topic") {
            Some(topic) => format!("{}{topic}", mapping.topic),
            None if self.columns.contains_key("topic") => String::new(),
            None => mapping.topic.clone(),
        };
        let is_binary = self.columns["payload"].kind == ColumnType::Bytes;
        let payload = row.payload.as_deref().filter(|_| !is_binary).map(String::from_utf8_lossy);
        let key = match mapping.payload_key.is_empty() {
            true => self.convert("key", text("key"), mapping.key_converter),
            false => payload.as_deref().and_then(|payload| field(payload, &mapping.payload_key)),
        };
        let headers = match mapping.is_debezium && !self.columns.contains_key("headers") {
            true => Some(json!({"id": row.id}).to_string()),
            false => text("headers").map(str::to_owned),
        };
        [
            id.into(),
            origin.into(),
            topic.into(),
            Param::Text(key),
            text("type").into(),
            text("content_type")
                .unwrap_or(if is_binary { "application/octet-stream" } else { "application/json" })
                .into(),
            Param::Text(headers),
            text("correlation_id").into(),
            text("causation_id").into(),
            row.created_at.unwrap_or(now).into(),
            Param::Text(self.convert("payload", payload.as_deref(), mapping.value_converter)),
            Param::Blob(row.payload.as_ref().filter(|_| is_binary).cloned()),
        ]
    }

    /// What Kafka Connect's converter makes of the column.
    fn convert(&self, role: &str, value: Option<&str>, converter: Converter) -> Option<String> {
        let Some(column) = self.columns.get(role).filter(|_| converter != Converter::String) else {
            return value.map(str::to_owned);
        };
        let json = match value {
            None => "null".to_owned(),
            Some(number) if column.kind == ColumnType::Integer => number.to_owned(),
            Some(text) => connect_json(text),
        };
        if converter == Converter::Json {
            return Some(json);
        }
        // Debezium gives an unsigned column the next wider type, if it needs one.
        let kind = match (&*column.base_type, column.shown_type.contains("unsigned")) {
            ("tinyint", _) | ("smallint", false) => "int16",
            ("smallint" | "mediumint", _) | ("int", false) => "int32",
            ("int" | "bigint", _) => "int64",
            _ => "string",
        };
        let name = if column.kind == ColumnType::Json {
            r#","name":"io.debezium.data.Json","version":1"#
        } else {
            ""
        };
        Some(format!(
            r#"{{"schema":{{"type":"{kind}","optional":{}{name}}},"payload":{json}}}"#,
            column.is_nullable
        ))
    }
}

/// A JSON string with the very escapes of Kafka Connect's converter, since a key's bytes choose its partition.
fn connect_json(text: &str) -> String {
    let mut json = String::with_capacity(text.len());
    for character in to_json(&text).chars() {
        match *character.encode_utf16(&mut [0; 2]) {
            [high, low] => json += &format!("\\u{high:04X}\\u{low:04X}"),
            _ => json.push(character),
        }
    }
    json
}

/// The text at this path of a JSON payload. A number keeps its digits.
fn field(payload: &str, path: &[String]) -> Option<String> {
    let mut json = payload.trim();
    for name in path {
        let child: &RawValue = match json.starts_with('[') {
            true => serde_json::from_str::<Vec<_>>(json).ok()?.into_iter().nth(name.parse().ok()?)?,
            false => serde_json::from_str::<BTreeMap<String, _>>(json).ok()?.remove(name)?,
        };
        json = child.get();
    }
    serde_json::from_str(json).unwrap_or_else(|_| Some(json.to_owned()))
}
