//! A column of a source's table, and the roles that it can have.

use estorno_core::{
    config::{Converter, Mapping},
    error::Result,
};

use crate::sql::{FromRow, Row};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum ColumnType {
    Text,
    Integer,
    Number,
    /// `BINARY(16)`, as Hibernate and `uuid_to_bin` store one.
    Uuid,
    Json,
    Bytes,
    Time,
    Bit,
    Other,
}

#[derive(Clone)]
pub(super) struct Column {
    pub name: String,
    pub kind: ColumnType,
    /// Such as `varchar`.
    pub base_type: String,
    /// Such as `varchar(255)`.
    pub shown_type: String,
    pub is_nullable: bool,
    pub is_counter: bool,
    /// A unique index of this column alone.
    pub unique_index: Option<String>,
}

pub(super) fn quote(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

impl FromRow for Column {
    fn from_row(row: &mut Row) -> Result<Self> {
        let base_type: String = row.get("base_type")?;
        let shown_type: String = row.get("shown_type")?;
        let kind = match &*base_type {
            _ if shown_type == "binary(16)" => ColumnType::Uuid,
            "tinyint" | "smallint" | "mediumint" | "int" | "bigint" => ColumnType::Integer,
            "decimal" | "double" => ColumnType::Number,
            "json" => ColumnType::Json,
            "datetime" | "timestamp" => ColumnType::Time,
            "bit" => ColumnType::Bit,
            name if ["char", "text", "enum", "uuid"].iter().any(|end| name.ends_with(end)) => {
                ColumnType::Text
            }
            name if ["binary", "blob"].iter().any(|end| name.ends_with(end)) => ColumnType::Bytes,
            _ => ColumnType::Other,
        };
        Ok(Self {
            name: row.get("name")?,
            kind,
            base_type,
            shown_type,
            is_nullable: row.get("is_nullable")?,
            is_counter: row.get("is_counter")?,
            unique_index: row.get("unique_index")?,
        })
    }
}

impl Column {
    /// SQL: the column of the table `t`.
    pub fn value(&self) -> String {
        format!("t.{}", quote(&self.name))
    }

    /// SQL: its value as UTF-8, or as the bytes that it holds.
    pub fn bytes(&self) -> String {
        let value = self.value();
        match self.kind {
            ColumnType::Bytes => value,
            ColumnType::Uuid => format!(
                "CAST(lower(insert(insert(insert(insert(hex({value}), 21, 0, '-'), 17, 0, '-'), 13, 0, '-'), 9, 0, '-')) AS binary)"
            ),
            _ => format!("CAST(convert({value} USING utf8mb4) AS binary)"),
        }
    }

    /// Why it cannot stand for `role`, if it cannot.
    pub fn fault(&self, role: &str, mapping: &Mapping) -> Option<String> {
        use ColumnType::*;
        let is_parsed = !mapping.payload_key.is_empty() || mapping.value_converter != Converter::String;
        let (kinds, names): (&[_], _) = match role {
            "id" => (&[Text, Integer, Uuid], "text, an integer or binary(16)"),
            "key" if mapping.key_converter != Converter::String => (&[Text, Integer], "text or an integer"),
            "payload" if !is_parsed => (&[Text, Json, Bytes], "text, json or a blob"),
            "payload" | "headers" => (&[Text, Json], "text or json"),
            "created_at" => (&[Time], "a datetime or a timestamp"),
            "published" => (&[Integer, Bit, Time], "a boolean, a datetime or a timestamp"),
            "order" => (&[Integer, Number, Time], "a number or a time"),
            _ => (&[Text, Integer, Number, Uuid], "text, a number or binary(16)"),
        };
        Some(match role {
            _ if !kinds.contains(&self.kind) => {
                format!("is {}: name a column that is {names}", self.shown_type)
            }
            "id" if self.is_nullable || self.unique_index.is_none() => {
                "is not both unique and NOT NULL: name the primary key".into()
            }
            "published" if self.kind == Time && !self.is_nullable => {
                "is NOT NULL, and null is what means unsent: name another".into()
            }
            _ => return None,
        })
    }
}
