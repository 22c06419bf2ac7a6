//! A source's table as the server describes it, checked against its mapping. In its SQL, that table is `t` and a link is `i`.

use std::collections::BTreeMap;

use estorno_core::{
    config::{Mapping, Mark},
    error::{Kind, Result},
    tables::{ColumnType, EPOCH_UNITS},
    text::stable_hash,
};
use jiff::{
    Timestamp,
    tz::{Offset, TimeZone},
};

use super::column::{Column, quote};
use crate::{
    capture::misfit,
    mysql::database::MySql,
    mysql::driver::query,
    sql::{Connection, Param, Statement, sql},
};

/// The flag that Estorno asks for, on a table that has none.
const OWN_FLAG: &str = "estorno_sent";

#[derive(Clone)]
pub(super) struct Table {
    pub mapping: Mapping,
    pub name: String,
    /// By role. It always has `id`, `order` and `payload`, and `published` unless rows are deleted. A `counter`
    /// settles ties in the order.
    pub columns: BTreeMap<String, Column>,
    /// A status's unsent and sent values, as SQL.
    status: Option<(String, String)>,
    /// Of a `DATETIME` column.
    pub zone: TimeZone,
}

/// A table's name, from how it is written in SQL.
pub(super) fn bare_name(table: &str) -> String {
    match table.strip_prefix('`').and_then(|rest| rest.strip_suffix('`')) {
        Some(quoted) => quoted.replace("``", "`"),
        None => table.to_owned(),
    }
}

/// A table's columns, if it can be a source.
pub(super) async fn describe(database: &MySql, table: &str) -> Result<Vec<Column>> {
    let refuse = |cause: String| misfit(table, cause);
    let name = bare_name(table);
    let is_it = "table_schema = database() AND table_name = $1";
    let engine = sql!(
        "SELECT engine FROM information_schema.tables WHERE {is_it} AND engine IS NOT NULL AND table_name <> 'estorno_outbox'",
        &*name
    );
    match database.read(engine).await?.values::<String>()?.pop() {
        None => return Err(refuse("this database has no such table, and a view will not do".into())),
        Some(engine) if engine != "InnoDB" => {
            return Err(refuse(format!(
                "it uses {engine}, which has no transactions: run `ALTER TABLE {} ENGINE = InnoDB`",
                quote(&name)
            )));
        }
        Some(_) => {}
    }
    let describe = sql!(
            "SELECT column_name AS name, data_type AS base_type, column_type AS shown_type, is_nullable = 'YES' AS is_nullable,
                 extra LIKE '%auto_increment%' AS is_counter, coalesce(generation_expression, '') <> '' AS is_generated,
                 CASE WHEN data_type LIKE '%int' THEN column_default END AS its_default, character_maximum_length AS length, (
                     SELECT min(index_name) FROM (
                         SELECT index_name, min(column_name) AS only_column FROM information_schema.statistics
                         WHERE {is_it} AND non_unique = 0 GROUP BY index_name HAVING count(*) = 1
                     ) u WHERE CAST(u.only_column AS binary) = CAST(c.column_name AS binary)) AS unique_index
             FROM information_schema.columns c WHERE {is_it} ORDER BY ordinal_position",
            &*name
        );
    database.read(describe).await?.all()
}

impl Table {
    pub async fn find(database: &MySql, mapping: &Mapping) -> Result<Self> {
        let refuse = |cause: String| misfit(&mapping.table, cause);
        let (name, all) = (bare_name(&mapping.table), describe(database, &mapping.table).await?);
        let columns = choose_columns(mapping, &name, &all).map_err(|error| refuse(error.message().into()))?;
        let zone = match &*mapping.time_zone {
            "UTC" => TimeZone::UTC,
            name => TimeZone::get(name).map_err(|_| refuse("this machine does not know its `time_zone`: write a name such as \"Europe/Berlin\", and install tzdata".into()))?,
        };
        let literal = |value: &str| {
            let column = &columns["published"];
            column.literal(value).ok_or_else(|| {
                refuse(format!("`{}`, which is {}, cannot hold `{value}`", column.name, column.shown_type))
            })
        };
        let status = match mapping.status() {
            Some(status) => Some((literal(&status.unsent)?, literal(&status.sent)?)),
            None => None,
        };
        Ok(Self { mapping: mapping.clone(), name, columns, status, zone })
    }

    /// Fails if a CHECK constraint forbids one of the status's values. Otherwise each row would be sent, and never marked.
    pub async fn check_constraints(&self, database: &MySql) -> Result<()> {
        let Some((status, literals)) = self.mapping.status().zip(self.status.as_ref()) else { return Ok(()) };
        let column = &self.columns["published"];
        // The catalog's own copy of a constraint has a second layer of escapes on MySQL.
        let table = quote(&self.name);
        let show = sql!("SHOW CREATE TABLE {table}");
        let definition: String = database.read(show).await?.one()?.get("Create Table")?;
        let checks = definition
            .lines()
            .filter_map(|line| line.split_once(" CHECK (")?.1.trim_end_matches(',').strip_suffix(')'));
        for check in checks {
            for (value, literal) in [(&status.unsent, &literals.0), (&status.sent, &literals.1)] {
                let name = quote(&column.name);
                // The user's own SQL, which must reach the server as it is.
                let test = format!("SELECT 1 FROM (SELECT {literal} AS {name}) t WHERE NOT ({check})");
                match database
                    .client
                    .with_own_connection(async |connection| query(connection, &test).await)
                    .await
                {
                    // It is about other columns too.
                    Err(error) if error.is(Kind::Rejected) => {}
                    Ok(refused) if refused.iter().any(|rows| !rows.is_empty()) => {
                        let cause = format_args!(
                            "`{}` cannot hold `{value}`: a CHECK constraint forbids that",
                            column.name
                        );
                        return Err(misfit(&self.mapping.table, cause));
                    }
                    allowed => drop(allowed?),
                }
            }
        }
        Ok(())
    }

    /// The column by which a row is found again.
    pub fn row_key(&self) -> &Column {
        self.columns.get("row").unwrap_or(&self.columns["id"])
    }

    /// Its rows are found again by the counter that also orders them.
    pub fn is_ordered_by_its_key(&self) -> bool {
        self.row_key().is_counter && self.columns["order"].is_counter
    }

    /// SQL for a `FROM`. Any other index would make a write wait for the application's open inserts.
    pub fn by_id(&self) -> String {
        format!(
            "{} t FORCE INDEX ({})",
            quote(&self.name),
            quote(self.row_key().unique_index.as_deref().unwrap_or_default())
        )
    }

    /// SQL for a `FROM` that lists the oldest unsent rows. Where every row is unsent, the server would otherwise sort
    /// the whole backlog for each list.
    pub fn by_order(&self) -> String {
        match self.columns["order"].unique_index.as_ref().filter(|_| !self.columns.contains_key("published"))
        {
            Some(index) => format!("{} t FORCE INDEX ({})", quote(&self.name), quote(index)),
            None => format!("{} t", quote(&self.name)),
        }
    }

    /// SQL: the row has one of these ids. One that its column's type no longer takes is left out.
    pub fn has_id(&self, ids: &[String], statement: &mut Statement) -> String {
        let id = self.row_key();
        let list = match id.kind {
            ColumnType::Integer => {
                let numbers =
                    ids.iter().filter_map(|id| id.parse::<i128>().ok()).map(|number| number.to_string());
                Vec::from_iter(numbers).join(",")
            }
            ColumnType::Uuid => {
                let bytes = ids.iter().filter_map(|id| hex::decode(id.replace('-', "")).ok());
                Vec::from_iter(bytes.map(|bytes| format!("x'{}'", hex::encode(bytes)))).join(",")
            }
            _ => statement.bind(Param::texts(ids)),
        };
        if list.is_empty() { "false".into() } else { format!("{} IN ({list})", id.value()) }
    }

    /// SQL: the row has a link of the source `$1` for which `condition` holds.
    pub fn has_link(&self, condition: &str) -> String {
        format!(
            "EXISTS (SELECT 1 FROM estorno.imports i WHERE i.source = $1 AND i.row_id = {} AND {condition})",
            self.row_key().bytes()
        )
    }

    /// SQL for an `ORDER BY`.
    pub fn order(&self) -> String {
        Vec::from_iter(
            ["order", "counter"].into_iter().filter_map(|role| self.columns.get(role)).map(Column::value),
        )
        .join(", ")
    }

    pub fn is_unsent(&self) -> String {
        match (self.columns.get("published"), &self.status) {
            (None, _) => "true".into(),
            (Some(column), Some((unsent, _))) => format!("({} = {unsent})", column.value()),
            (Some(time), _) if time.kind == ColumnType::Time => format!("{} IS NULL", time.value()),
            (Some(flag), _) => format!("({0} = 0 OR {0} IS NULL)", flag.value()),
        }
    }

    /// SQL: the row is done with. One with another status belongs to the application.
    pub fn is_marked(&self) -> String {
        match &self.status {
            Some((_, sent)) => format!("{} = {sent}", self.columns["published"].value()),
            None => format!("NOT {}", self.is_unsent()),
        }
    }

    /// The start of the statement that marks or deletes rows.
    pub fn marking(&self, statement: &mut Statement) -> String {
        let Some(column) = self.columns.get("published") else {
            return format!("DELETE t FROM {}", self.by_id());
        };
        let value = match &self.status {
            Some((_, sent)) => sent.clone(),
            None if column.kind == ColumnType::Time => {
                statement.bind(self.as_stored(column, Timestamp::now()))
            }
            None => "1".into(),
        };
        format!("UPDATE {} SET {} = {value}", self.by_id(), column.value())
    }

    /// SQL: the row has yet to be copied.
    pub fn is_owed(&self) -> String {
        format!(
            "{} AND NOT {}",
            self.is_unsent(),
            self.has_link(&format!("(i.event_id IS NOT NULL OR {})", self.is_unchanged()))
        )
    }

    fn content(&self) -> impl Iterator<Item = (&'static str, &Column)> {
        ["topic", "key", "type", "payload", "created_at"]
            .into_iter()
            .filter_map(|role| Some((role, self.columns.get(role)?)))
    }

    /// Two digests can be compared only if they start with one shape, since a new type may spell a value differently.
    fn shape(&self) -> String {
        let types = self.content().map(|(role, column)| {
            format!("{role} {}", if column.kind == ColumnType::Text { "text" } else { &column.shown_type })
        });
        format!("{:08x}", stable_hash(String::from_iter(types).as_bytes()) as u32)
    }

    /// SQL: a hash of what the row says.
    pub fn digest(&self) -> String {
        let hashes = Vec::from_iter(
            self.content().map(|(_, column)| format!("coalesce(sha2({}, 256), '-')", column.bytes())),
        );
        format!(
            "CAST(concat('{}', left(sha2(concat({}), 256), 32)) AS binary)",
            self.shape(),
            hashes.join(", ")
        )
    }

    /// SQL: as far as can be told, the row still says what it did when it got its link.
    pub fn is_unchanged(&self) -> String {
        format!("(left(i.digest, 8) <> '{}' OR i.digest = {})", self.shape(), self.digest())
    }

    /// SQL: the row is from before this moment.
    pub fn is_before(&self, time: Timestamp, statement: &mut Statement) -> String {
        let column = &self.columns["created_at"];
        let value = column.value();
        if column.kind != ColumnType::Integer {
            return format!("{value} < {}", statement.bind(self.as_stored(column, time)));
        }
        let ranges = EPOCH_UNITS
            .map(|unit| format!("{value} >= {} AND {value} < {}", unit.range.0, unit.end_before(time)));
        format!("({})", ranges.join(" OR "))
    }

    /// The session is in UTC, and a `DATETIME` is in the mapping's zone.
    fn as_stored(&self, column: &Column, moment: Timestamp) -> Timestamp {
        let zone = if column.lacks_a_zone { &self.zone } else { &TimeZone::UTC };
        Offset::UTC.to_timestamp(zone.to_datetime(moment)).unwrap_or(moment)
    }
}

/// If the table lacks a column that polling needs, the error has the DDL.
fn choose_columns(mapping: &Mapping, table: &str, all: &[Column]) -> Result<BTreeMap<String, Column>> {
    let has_own_flag =
        !mapping.delete_when_sent && all.iter().any(|column| column.name.eq_ignore_ascii_case(OWN_FLAG));
    let published =
        mapping.published.clone().or(has_own_flag.then(|| Mark { column: OWN_FLAG.into(), status: None }));
    // Each row will be marked or deleted, even where the flag has yet to be added.
    let mut columns = Mapping { published, delete_when_sent: true, ..mapping.clone() }.assign(all)?;
    let counter = all.iter().find(|column| column.is_counter);
    if let Some(id) = counter.filter(|counter| counter.unique_index.is_some()) {
        columns.entry("id".into()).or_insert_with(|| id.clone());
    }
    // Links name rows by this column, so it must not change when the id gets or loses an index.
    if let Some(row) = counter.filter(|counter| counter.is_key()) {
        columns.insert("row".into(), row.clone());
    }
    if let Some(order) = counter.or(columns.get("id").filter(|id| id.kind == ColumnType::Integer)).cloned() {
        columns.entry("order".into()).or_insert_with(|| order.clone());
        columns.insert("counter".into(), order);
    }
    // Two transactions of one key can fall in the same second, or millisecond.
    let is_coarse = |order: &Column| order.kind == ColumnType::Time && !order.shown_type.contains("(6)");
    let lacks_order = !columns.contains_key("counter") && columns.get("order").is_none_or(is_coarse);
    let mut changes = Vec::new();
    if !columns.contains_key("id") && counter.is_some() {
        return Err(Kind::Refused.error(
            "to find a row again, Estorno needs a column that is unique by itself: set `columns.id`",
        ));
    }
    if !columns.contains_key("id") || lacks_order {
        changes.push("ADD estorno_seq BIGINT NOT NULL AUTO_INCREMENT INVISIBLE UNIQUE".to_owned());
    }
    if !columns.contains_key("published") && !mapping.delete_when_sent {
        changes
            .push(format!("ADD {OWN_FLAG} BOOLEAN NOT NULL DEFAULT false INVISIBLE, ADD INDEX ({OWN_FLAG})"));
    }
    if changes.is_empty() {
        return Ok(columns);
    }
    Err(Kind::Refused.error(format!(
        "polling must be able to tell which rows are new, and their order. Run this, which your application's own SQL will \
         not notice. Adding AUTO_INCREMENT blocks writes while the table is copied.\n\nALTER TABLE {}\n    {};",
        quote(table), changes.join(",\n    ")
    )))
}
