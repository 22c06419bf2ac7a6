//! A source's table as the server describes it, checked against its mapping. In its SQL, that table is `t` and a link is `i`.

use std::collections::BTreeMap;

use estorno_core::{
    config::Mapping,
    error::{Kind, Result},
    text::{nearest, stable_hash},
};
use jiff::{
    Timestamp,
    tz::{Offset, TimeZone},
};

use super::column::{Column, ColumnType, quote};
use crate::{
    mysql::database::MySql,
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
    pub columns: BTreeMap<&'static str, Column>,
    /// Of a `DATETIME` column.
    zone: TimeZone,
}

/// A table's name, from how it is written in SQL.
pub(super) fn bare_name(table: &str) -> String {
    match table.strip_prefix('`').and_then(|rest| rest.strip_suffix('`')) {
        Some(quoted) => quoted.replace("``", "`"),
        None => table.to_owned(),
    }
}

impl Table {
    pub async fn find(database: &MySql, mapping: &Mapping) -> Result<Self> {
        let refuse = |cause: String| Kind::Refused.error(format!("the source `{}`: {cause}", mapping.table));
        let name = bare_name(&mapping.table);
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
                 extra LIKE '%auto_increment%' AS is_counter, (
                     SELECT min(index_name) FROM (
                         SELECT index_name, min(column_name) AS only_column FROM information_schema.statistics
                         WHERE {is_it} AND non_unique = 0 GROUP BY index_name HAVING count(*) = 1
                     ) u WHERE CAST(u.only_column AS binary) = CAST(c.column_name AS binary)) AS unique_index
             FROM information_schema.columns c WHERE {is_it} ORDER BY ordinal_position",
            &*name
        );
        let all: Vec<Column> = database.read(describe).await?.all()?;
        let columns = choose_columns(mapping, &name, &all).map_err(|error| refuse(error.message().into()))?;
        let zone = match &*mapping.time_zone {
            "UTC" => TimeZone::UTC,
            name => TimeZone::get(name).map_err(|_| refuse("this machine does not know its `time_zone`: write a name such as \"Europe/Berlin\", and install tzdata".into()))?,
        };
        Ok(Self { mapping: mapping.clone(), name, columns, zone })
    }

    /// SQL for a `FROM`. Any other index would make a write wait for the application's open inserts.
    pub fn by_id(&self) -> String {
        format!(
            "{} t FORCE INDEX ({})",
            quote(&self.name),
            quote(self.columns["id"].unique_index.as_deref().unwrap_or_default())
        )
    }

    /// SQL: the row has one of these ids. One that its column's type no longer takes is left out.
    pub fn has_id(&self, ids: &[String], statement: &mut Statement) -> String {
        let id = &self.columns["id"];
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
            self.columns["id"].bytes()
        )
    }

    /// SQL for an `ORDER BY`.
    pub fn order(&self) -> String {
        Vec::from_iter(
            ["order", "counter"].iter().filter_map(|role| self.columns.get(role)).map(Column::value),
        )
        .join(", ")
    }

    pub fn is_unsent(&self) -> String {
        match self.columns.get("published") {
            None => "true".into(),
            Some(time) if time.kind == ColumnType::Time => format!("{} IS NULL", time.value()),
            Some(flag) => format!("({0} = 0 OR {0} IS NULL)", flag.value()),
        }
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
        format!("{} < {}", column.value(), statement.bind(self.as_stored(column, time)))
    }

    /// The session is in UTC, and a `DATETIME` is in the mapping's zone.
    fn zone_of(&self, column: &Column) -> TimeZone {
        if column.base_type == "datetime" { self.zone.clone() } else { TimeZone::UTC }
    }

    pub fn as_stored(&self, column: &Column, moment: Timestamp) -> Timestamp {
        Offset::UTC.to_timestamp(self.zone_of(column).to_datetime(moment)).unwrap_or(moment)
    }

    pub fn as_moment(&self, column: &Column, stored: Timestamp) -> Timestamp {
        self.zone_of(column).to_timestamp(Offset::UTC.to_datetime(stored)).unwrap_or(stored)
    }
}

/// If the table lacks a column that polling needs, the error has the DDL.
fn choose_columns(mapping: &Mapping, table: &str, all: &[Column]) -> Result<BTreeMap<&'static str, Column>> {
    let named = |wanted: &str| all.iter().find(|column| column.name.to_lowercase() == wanted.to_lowercase());
    let own_flag = Some(OWN_FLAG).filter(|flag| !mapping.delete_when_sent && named(flag).is_some());
    let published = mapping.published.as_deref().or(own_flag).map(|name| ("published", name));
    let mut columns = BTreeMap::new();
    for (role, wanted) in mapping.columns.iter().map(|(role, name)| (*role, name.as_str())).chain(published) {
        let key = if role == "published" { role.to_owned() } else { format!("columns.{role}") };
        let Some(column) = named(wanted) else {
            let names = Vec::from_iter(all.iter().map(|column| &*column.name));
            let nearest = nearest(wanted, names.iter().copied()).unwrap_or_default();
            return Err(Kind::Refused.error(format!(
                "`{key}` names `{wanted}`, which is no column of it; did you mean `{nearest}`? It has: {}",
                names.join(", ")
            )));
        };
        if let Some(fault) = column.fault(role, mapping) {
            return Err(Kind::Refused.error(format!("`{key}` names `{wanted}`, which {fault}")));
        }
        columns.insert(role, column.clone());
    }

    let counter = all.iter().find(|column| column.is_counter);
    if let Some(id) = counter.filter(|counter| counter.unique_index.is_some()) {
        columns.entry("id").or_insert_with(|| id.clone());
    }
    if let Some(order) = counter.or(columns.get("id").filter(|id| id.kind == ColumnType::Integer)).cloned() {
        columns.entry("order").or_insert_with(|| order.clone());
        columns.insert("counter", order);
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
