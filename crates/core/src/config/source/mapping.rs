//! A source's settings, once they have been read.

use std::{collections::BTreeMap, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{config::Start, text::stable_hash};

/// How the rows of a table that the application already has become events.
#[derive(Clone)]
pub struct Mapping {
    pub table: String,
    pub start: Start,
    /// Column names by role. [`Self::published`]'s is not among them.
    pub columns: BTreeMap<&'static str, String>,
    /// The roles for which only the preset names a column, and which the table may lack.
    pub optional_roles: Vec<&'static str>,
    /// Column names by header.
    pub header_columns: BTreeMap<String, String>,
    /// What goes before the topic's column, or the whole topic if there is none.
    pub topic: String,
    pub payload_key: Vec<String>,
    pub header_key: Vec<String>,
    /// For a row that would otherwise have no key.
    pub key_is_id: bool,
    pub published: Option<Mark>,
    /// Of a time column that has none.
    pub time_zone: String,
    pub delete_when_sent: bool,
    pub deleted_by_application: bool,
    pub retention: Option<Duration>,
    pub empty_is_tombstone: bool,
    pub key_converter: Converter,
    pub value_converter: Converter,
}

/// The column that tells whether a row has been sent.
#[derive(Clone)]
pub struct Mark {
    pub column: String,
    /// `None` for a flag or a time.
    pub status: Option<Status>,
}

/// A row with any other value is left alone.
#[derive(Clone)]
pub struct Status {
    pub unsent: String,
    pub sent: String,
}

/// What another relay makes of a column.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Converter {
    #[default]
    String,
    Json,
    JsonWithSchema,
    /// For the value: an object with the payload as a string, and the headers
    Eventuate,
}

impl Mapping {
    /// Estorno changes each row once it is sent, so the table itself tells what is left.
    pub fn marks_rows(&self) -> bool {
        self.published.is_some() || self.delete_when_sent
    }

    /// The key is inside the payload or the headers.
    pub fn has_key_field(&self) -> bool {
        !self.payload_key.is_empty() || !self.header_key.is_empty()
    }

    pub fn status(&self) -> Option<&Status> {
        self.published.as_ref()?.status.as_ref()
    }

    /// The role of a header's column. It is safe in SQL, and stays the same when other headers come and go.
    pub fn header_role(header: &str) -> String {
        format!("header_{:016x}", stable_hash(header.as_bytes()))
    }
}
