//! Statements, parameters and rows, in the form that both databases take.
//!
//! Shared SQL is written for Postgres. SQLite rewrites `estorno.` to `estorno_` and `$1` to `?1`.

use std::time::Duration;

use estorno_core::wal::Snapshot;
use jiff::Timestamp;
use serde::{Serialize, de::DeserializeOwned};

use crate::{Error, Result};

#[derive(Debug, Clone)]
pub(crate) enum Param {
    Bool(bool),
    Int(Option<i64>),
    Text(Option<String>),
    Time(Option<Timestamp>),
    Blob(Option<Vec<u8>>),
    // Lists are arrays on Postgres, and JSON on SQLite.
    Bools(Vec<bool>),
    Ints(Vec<Option<i64>>),
    Texts(Vec<Option<String>>),
    Times(Vec<Option<Timestamp>>),
    Blobs(Vec<Option<Vec<u8>>>),
}

macro_rules! param_from {
    ($($type:ty => |$value:ident| $param:expr;)*) => {$(
        impl From<$type> for Param {
            fn from($value: $type) -> Self {
                $param
            }
        }
    )*};
}

param_from! {
    bool => |value| Self::Bool(value);
    i64 => |value| Self::Int(Some(value));
    Option<i64> => |value| Self::Int(value);
    usize => |value| Self::Int(Some(value.try_into().unwrap_or(i64::MAX)));
    &str => |value| Self::Text(Some(value.to_owned()));
    String => |value| Self::Text(Some(value));
    Option<&str> => |value| Self::Text(value.map(str::to_owned));
    Timestamp => |value| Self::Time(Some(value));
    Option<Timestamp> => |value| Self::Time(value);
}

impl Param {
    pub fn ints<T: Into<Option<i64>>>(values: impl IntoIterator<Item = T>) -> Self {
        Self::Ints(values.into_iter().map(Into::into).collect())
    }

    pub fn texts<T: Into<String>>(values: impl IntoIterator<Item = T>) -> Self {
        Self::Texts(values.into_iter().map(|value| Some(value.into())).collect())
    }
}

/// The argument of `estorno.clock`, which gives the database's time plus that offset.
pub(crate) fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}

#[derive(Debug)]
pub(crate) struct Statement {
    pub sql: String,
    pub params: Vec<Param>,
    /// If it returns no row, its transaction is rolled back as [`Error::Stale`].
    pub required: bool,
}

impl Statement {
    pub fn required(self) -> Self {
        Self { required: true, ..self }
    }

    /// Adds a parameter, and returns its placeholder.
    pub fn bind(&mut self, value: impl Into<Param>) -> String {
        self.params.push(value.into());
        format!("${}", self.params.len())
    }

    /// The same, for the rows of a `VALUES` list.
    pub fn bind_rows<const N: usize>(&mut self, rows: impl IntoIterator<Item = [Param; N]>) -> String {
        Vec::from_iter(
            rows.into_iter().map(|row| format!("({})", row.map(|value| self.bind(value)).join(", "))),
        )
        .join(", ")
    }
}

/// `sql!("... {fragment} ... $1", value)`. Only this crate's own fragments are ever formatted in.
macro_rules! sql {
    ($text:literal $(, $param:expr)* $(,)?) => {
        $crate::sql::Statement { sql: format!($text), params: vec![$($param.into()),*], required: false }
    };
}
pub(crate) use sql;

#[derive(Debug)]
pub(crate) enum Cell {
    Null,
    Int(i64),
    /// Text or binary.
    Bytes(Vec<u8>),
    Time(Timestamp),
}

#[derive(Debug)]
pub(crate) struct Row(std::vec::IntoIter<Cell>);

impl Row {
    pub fn new(cells: Vec<Cell>) -> Self {
        Self(cells.into_iter())
    }

    /// Takes the next column.
    pub fn take<T: FromCell>(&mut self) -> Result<T> {
        let value = self.0.next().and_then(T::from_cell);
        value.ok_or_else(|| Error::Corrupt(format!("a column is not a {}", std::any::type_name::<T>())))
    }

    /// Takes the next column, which is text that holds JSON.
    pub fn take_json<T: DeserializeOwned>(&mut self) -> Result<T> {
        serde_json::from_str(&self.take::<String>()?)
            .map_err(|error| Error::Corrupt(format!("a column's JSON is invalid: {error}")))
    }
}

pub(crate) trait Rows {
    /// The one row of a statement that returns none only when the state has moved on.
    fn one(self) -> Result<Row>;
    fn decode<T>(self, decode: impl FnMut(&mut Row) -> Result<T>) -> Result<Vec<T>>;
}

impl Rows for Vec<Row> {
    fn one(self) -> Result<Row> {
        self.into_iter().next().ok_or(Error::Stale)
    }

    fn decode<T>(self, mut decode: impl FnMut(&mut Row) -> Result<T>) -> Result<Vec<T>> {
        self.into_iter().map(|mut row| decode(&mut row)).collect()
    }
}

pub(crate) trait FromCell: Sized {
    fn from_cell(cell: Cell) -> Option<Self>;
}

impl<T: FromCell> FromCell for Option<T> {
    fn from_cell(cell: Cell) -> Option<Self> {
        if matches!(cell, Cell::Null) { Some(None) } else { T::from_cell(cell).map(Some) }
    }
}

macro_rules! integer_from_cell {
    ($($type:ty),*) => {$(
        impl FromCell for $type {
            fn from_cell(cell: Cell) -> Option<Self> {
                if let Cell::Int(value) = cell { value.try_into().ok() } else { None }
            }
        }
    )*};
}
integer_from_cell!(i64, u16, u32, u64, usize);

impl FromCell for bool {
    fn from_cell(cell: Cell) -> Option<Self> {
        i64::from_cell(cell).map(|value| value != 0)
    }
}

impl FromCell for Vec<u8> {
    fn from_cell(cell: Cell) -> Option<Self> {
        match cell {
            Cell::Bytes(bytes) => Some(bytes),
            // SQLite keeps a number as a number, even in a BLOB column.
            Cell::Int(value) => Some(value.to_string().into()),
            Cell::Null | Cell::Time(_) => None,
        }
    }
}

impl FromCell for String {
    fn from_cell(cell: Cell) -> Option<Self> {
        let lossy =
            |error: std::string::FromUtf8Error| String::from_utf8_lossy(error.as_bytes()).into_owned();
        Vec::from_cell(cell).map(|bytes| String::from_utf8(bytes).unwrap_or_else(lossy))
    }
}

pub(crate) fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("what is stored has only string keys")
}

impl FromCell for Snapshot {
    fn from_cell(cell: Cell) -> Option<Self> {
        Self::parse(&String::from_cell(cell)?)
    }
}

impl FromCell for Timestamp {
    fn from_cell(cell: Cell) -> Option<Self> {
        if let Cell::Time(time) = cell { Some(time) } else { String::from_cell(cell)?.parse().ok() }
    }
}
