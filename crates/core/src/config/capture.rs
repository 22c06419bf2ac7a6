//! How events are found: `[outbox]`'s `capture`, and each `[[source]]`.

use std::{collections::BTreeMap, time::Duration};

use bytesize::ByteSize;
use schemars::{JsonSchema, Schema};
use serde::Deserialize;
use serde_json::json;

use super::{Database, File, Reader, Start, not_empty, route::parse_start};
use crate::{
    error::Result,
    invalid, limits,
    schema::DurationText,
    source::Problem,
    spanned::{Spanned, Text},
    text::nearest,
};

const MAX_RETAINED_WAL: ByteSize = ByteSize::gib(4);

/// What a source's column can stand for: a column of the outbox, or the order of its rows.
pub const ROLES: [&str; 11] = [
    "id",
    "topic",
    "key",
    "type",
    "payload",
    "content_type",
    "headers",
    "correlation_id",
    "causation_id",
    "created_at",
    "order",
];
const ROWS_MUST_STAY: &str = "polling cannot find a row that the application deletes at once. Have it leave its rows, and set \
    `deleted_by_application = false`, with `delete_when_sent = true` if they should go";
const DEBEZIUM: [(&str, &str); 5] = [
    ("id", "id"),
    ("topic", "aggregatetype"),
    ("key", "aggregateid"),
    ("type", "type"),
    ("payload", "payload"),
];

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct SourceTable {
    /// As in SQL
    table: Text,
    /// Which of the rows that are there are sent
    #[schemars(with = "serde_json::Value", extend("examples" = ["earliest", "now", "2026-01-31T00:00:00Z"]))]
    start: Option<Spanned<toml::Value>>,
    /// A known table's mapping
    #[schemars(extend("anyOf" = [{"enum": ["debezium"]}, {"type": "string", "pattern": "\\$\\{"}]))]
    preset: Option<Text>,
    /// The table's column for each role
    #[serde(default)]
    #[schemars(transform = only_roles)]
    columns: BTreeMap<Text, Text>,
    /// One topic for all rows
    topic: Option<Text>,
    /// Goes before columns.topic
    topic_prefix: Option<Text>,
    /// The key's place in a JSON payload, with dots between names
    payload_key: Option<Text>,
    /// A boolean or timestamp column that Estorno sets
    published: Option<Text>,
    /// Of a time column that has none. Default: UTC
    time_zone: Option<Text>,
    /// Estorno deletes each row once it is sent
    delete_when_sent: Option<Spanned<bool>>,
    /// Rows may be gone before Estorno reads them
    deleted_by_application: Option<bool>,
    /// Estorno deletes sent rows older than this
    #[schemars(with = "Option<DurationText>")]
    retention: Option<Text>,
    /// As the Debezium connector has it
    key_converter: Option<Spanned<Converter>>,
    /// As the Debezium connector has it
    value_converter: Option<Spanned<Converter>>,
}

pub struct Capture {
    pub reads_wal: bool,
    /// Most commands do not need it, so they go on if it names a variable that is not set.
    pub wal_database: Result<Database, Problem>,
    pub max_retained_wal: u64,
    pub sources: Vec<Mapping>,
}

/// How the rows of a table that the application already has become events.
#[derive(Clone)]
pub struct Mapping {
    pub table: String,
    pub start: Start,
    /// Column names by role. [`Self::published`]'s is not among them.
    pub columns: BTreeMap<&'static str, String>,
    /// What goes before the topic's column, or the whole topic if there is none.
    pub topic: String,
    pub payload_key: Vec<String>,
    pub published: Option<String>,
    /// Of a time column that has none.
    pub time_zone: String,
    pub delete_when_sent: bool,
    pub deleted_by_application: bool,
    pub retention: Option<Duration>,
    pub is_debezium: bool,
    pub key_converter: Converter,
    pub value_converter: Converter,
}

/// Kafka Connect's, by what they make of a string.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Converter {
    #[default]
    String,
    Json,
    JsonWithSchema,
}

impl Capture {
    /// Whether there is anything to do besides each route's polling.
    pub fn is_active(&self) -> bool {
        self.reads_wal || !self.sources.is_empty()
    }

    pub(super) fn read(file: &File, reader: Reader, database: &Database) -> Result<Self, Problem> {
        let reads_wal = reader.optional(&file.outbox.capture, |capture| match capture.as_str() {
            "poll" => Ok(false),
            "wal" if database.supports_wal => Ok(true),
            "wal" => {
                Err(invalid!("only Postgres's WAL can be read; on another database, `capture` is \"poll\""))
            }
            _ => Err(invalid!("`capture` is \"poll\" or \"wal\"")),
        })?;
        let reads_wal = reads_wal.unwrap_or(false);
        let wal_database = reader.optional(&file.outbox.wal_database, |url| {
            match (reader.parse_database)(&url, "".as_ref()) {
                Ok(direct) if direct.supports_wal => Ok(direct),
                _ => Err(invalid!("`wal_database` is postgres://user@host/name")),
            }
        });
        let max_retained_wal =
            reader.optional(&file.outbox.max_retained_wal, |size| match size.parse::<ByteSize>() {
                Ok(size) if size >= ByteSize::mb(1) => Ok(size),
                _ => Err(invalid!("`max_retained_wal` is a size of at least 1MB, such as \"4GiB\"")),
            })?;
        let source = |(index, source): (usize, &SourceTable)| match () {
            _ if !database.supports_sources => {
                Err(source.problem(reader, "a source needs Postgres or MySQL"))
            }
            _ if index >= limits::SOURCES => {
                Err(source.problem(reader, format!("there may be at most {} sources", limits::SOURCES)))
            }
            _ if !database.supports_wal && source.is_deleted_by_application() => {
                Err(source.problem(reader, ROWS_MUST_STAY))
            }
            _ => source.read(reader, reads_wal).map(|mapping| mapping.in_schema(database.schema.clone())),
        };
        Ok(Self {
            reads_wal,
            wal_database: wal_database.map(|direct| direct.unwrap_or_else(|| database.clone())),
            max_retained_wal: max_retained_wal.unwrap_or(MAX_RETAINED_WAL).as_u64(),
            sources: file.source.iter().enumerate().map(source).collect::<Result<_, _>>()?,
        })
    }
}

impl Mapping {
    /// Prisma's URL names the schema of the application's tables.
    fn in_schema(mut self, schema: Option<String>) -> Self {
        if let Some(schema) = schema.filter(|_| !self.table.contains('.')) {
            self.table = format!("\"{}\".{}", schema.replace('"', "\"\""), self.table);
        }
        self
    }

    /// Estorno changes each row once it is sent, so the table itself tells what is left.
    pub fn marks_rows(&self) -> bool {
        self.published.is_some() || self.delete_when_sent
    }
}

impl SourceTable {
    fn problem(&self, reader: Reader, message: impl Into<String>) -> Problem {
        reader.source.problem_at(self.table.span(), message)
    }

    fn is_deleted_by_application(&self) -> bool {
        self.deleted_by_application.unwrap_or(self.preset.is_some())
    }

    fn read(&self, reader: Reader, reads_wal: bool) -> Result<Mapping, Problem> {
        let preset = reader.optional(&self.preset, |preset| match preset.as_str() {
            "debezium" => Ok(DEBEZIUM),
            _ => Err(invalid!("the one `preset` is \"debezium\"")),
        })?;
        let mut columns: BTreeMap<_, _> =
            preset.into_iter().flatten().map(|(role, column)| (role, column.to_owned())).collect();
        for (role, column) in &self.columns {
            columns
                .insert(reader.source.read(role, |role| known_role(role))?, reader.read(column, not_empty)?);
        }
        let start = reader.source.read_optional(&self.start, parse_start)?.ok_or_else(|| {
            let choices = "\"now\" skips the rows that are there, \"earliest\" sends them, and a time sends those since";
            self.problem(reader, format!("a source must state its `start`: {choices}"))
        })?;
        let topic = reader.optional(&self.topic, not_empty)?.or(reader.optional(&self.topic_prefix, Ok)?);
        let path = |path: String| {
            path.trim_start_matches("$.").split('.').map(|name| not_empty(name.into())).collect()
        };
        let converter = |value: &Option<Spanned<Converter>>| {
            value.as_ref().map(|value| *value.get_ref()).unwrap_or_default()
        };
        let mapping = Mapping {
            table: reader.read(&self.table, not_empty)?,
            start,
            columns,
            topic: topic.or(preset.map(|_| "outbox.event.".into())).unwrap_or_default(),
            payload_key: reader.optional(&self.payload_key, path)?.unwrap_or_default(),
            published: reader.optional(&self.published, not_empty)?,
            time_zone: reader.optional(&self.time_zone, not_empty)?.unwrap_or("UTC".into()),
            delete_when_sent: self.delete_when_sent.as_ref().is_some_and(|delete| *delete.get_ref()),
            deleted_by_application: self.is_deleted_by_application(),
            retention: reader.duration(&self.retention)?,
            is_debezium: preset.is_some(),
            key_converter: converter(&self.key_converter),
            value_converter: converter(&self.value_converter),
        };
        self.check(reader, &mapping, reads_wal).map(|()| mapping)
    }

    fn check(&self, reader: Reader, mapping: &Mapping, reads_wal: bool) -> Result<(), Problem> {
        let has = |role| mapping.columns.contains_key(role);
        let table = Some(self.table.span());
        let text = |value: &Option<Text>| value.as_ref().map(Spanned::span);
        let marking = text(&self.published).or(self.delete_when_sent.as_ref().map(Spanned::span));
        let marking = marking.filter(|_| mapping.marks_rows());
        let time = self.start.as_ref().map(Spanned::span).filter(|_| matches!(mapping.start, Start::At(_)));
        let converter = self.key_converter.as_ref().or(self.value_converter.as_ref()).map(Spanned::span);
        let rules = [
            (table.clone(), has("payload"), "a source needs `columns.payload`"),
            (
                table.clone(),
                has("topic") || self.topic.is_some(),
                "a source needs `columns.topic`, or one `topic` for all its rows",
            ),
            (
                text(&self.topic),
                !has("topic"),
                "`topic` is for a table with no `columns.topic`; `topic_prefix` goes before one",
            ),
            (
                text(&self.topic_prefix),
                has("topic"),
                "`topic_prefix` goes before `columns.topic`, which is not set",
            ),
            (
                text(&self.payload_key),
                !has("key"),
                "the key comes from `columns.key` or `payload_key`, not both",
            ),
            (
                text(&self.published),
                !mapping.delete_when_sent,
                "a row is marked or deleted once sent, not both",
            ),
            (marking.clone(), has("id"), "to find a row again once it is sent, Estorno needs `columns.id`"),
            (
                marking,
                !mapping.deleted_by_application,
                "this is for rows that stay: set `deleted_by_application = false`",
            ),
            (
                text(&self.retention),
                !mapping.delete_when_sent,
                "with `delete_when_sent`, no row is left for `retention`",
            ),
            (
                text(&self.retention).or(time),
                has("created_at"),
                "to tell a row's age, Estorno needs `columns.created_at`",
            ),
            (converter, mapping.is_debezium, "a converter is for `preset = \"debezium\"`"),
            (
                table,
                reads_wal || !mapping.deleted_by_application,
                "rows that the application deletes are only in the WAL: set `capture = \"wal\"` under [outbox], or \
                 `deleted_by_application = false` if they stay",
            ),
        ];
        reader.source.check(rules)
    }
}

fn only_roles(schema: &mut Schema) {
    let roles = serde_json::Map::from_iter(ROLES.map(|role| (role.to_owned(), json!({"type": "string"}))));
    schema.insert("properties".into(), roles.into());
    schema.insert("additionalProperties".into(), false.into());
}

fn known_role(name: &str) -> Result<&'static str> {
    ROLES.into_iter().find(|role| *role == name).ok_or_else(|| {
        let nearest = nearest(name, ROLES).unwrap_or_default();
        invalid!("unknown key `{name}`; did you mean `{nearest}`? The keys here are: {}", ROLES.join(", "))
    })
}
