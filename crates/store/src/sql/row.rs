//! What a statement returns. Columns are read by name.

use std::{any::type_name, sync::Arc};

use estorno_core::error::Result;
use jiff::Timestamp;
use serde::de::DeserializeOwned;

use super::statement::Param;
use crate::error::{corrupt, stale};

#[derive(Debug)]
pub enum Cell {
    Null,
    Int(i64),
    /// Text or binary.
    Bytes(Vec<u8>),
    Time(Timestamp),
}

#[derive(Debug, Default)]
pub struct Rows {
    columns: Arc<[String]>,
    rows: Vec<Vec<Cell>>,
    count: usize,
}

pub struct Row {
    columns: Arc<[String]>,
    cells: Vec<Cell>,
    /// The search for a name starts here, since columns are mostly read in their order.
    next: usize,
}

impl Rows {
    /// `changed` is how many rows the statement inserted, updated or deleted.
    pub fn new(columns: Vec<String>, rows: Vec<Vec<Cell>>, changed: usize) -> Self {
        Self { columns: columns.into(), count: rows.len().max(changed), rows }
    }

    /// How many rows the statement returned or changed.
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn into_rows(self) -> impl Iterator<Item = Row> {
        self.rows.into_iter().map(move |cells| Row { columns: self.columns.clone(), cells, next: 0 })
    }

    pub fn first(self) -> Option<Row> {
        self.into_rows().next()
    }

    /// The row of a statement that returns none only if the stored state has changed.
    pub fn one(self) -> Result<Row> {
        self.first().ok_or_else(stale)
    }

    /// For a statement that changes no row only if the stored state has changed.
    pub fn changed_one(self) -> Result<()> {
        if self.is_empty() { Err(stale()) } else { Ok(()) }
    }

    pub fn decode<T>(self, mut decode: impl FnMut(&mut Row) -> Result<T>) -> Result<Vec<T>> {
        self.into_rows().map(|mut row| decode(&mut row)).collect()
    }

    pub fn all<T: FromRow>(self) -> Result<Vec<T>> {
        self.decode(T::from_row)
    }

    /// The decoded row of a statement that returns exactly one.
    pub fn only<T: FromRow>(self) -> Result<T> {
        T::from_row(&mut self.one()?)
    }

    pub fn optional<T: FromRow>(self) -> Result<Option<T>> {
        self.first().map(|mut row| T::from_row(&mut row)).transpose()
    }

    /// The values of a statement that returns one column.
    pub fn values<T: FromCell>(self) -> Result<Vec<T>> {
        self.decode(|row| row.take(0))
    }

    /// The value of a statement that returns one column of one row.
    pub fn value<T: FromCell>(self) -> Result<T> {
        self.one()?.take(0)
    }
}

impl Row {
    /// Moves the value out, so a column can be read only once.
    pub fn get<T: FromCell>(&mut self, column: &str) -> Result<T> {
        let mut order = (self.next..self.columns.len()).chain(0..self.next);
        let index = order.find(|&index| self.columns[index] == column);
        self.take(index.ok_or_else(|| corrupt(format_args!("a row has no column `{column}`")))?)
    }

    /// For a column whose text is JSON.
    pub fn json<T: DeserializeOwned>(&mut self, column: &str) -> Result<T> {
        serde_json::from_str(&self.get::<String>(column)?).map_err(|error| {
            corrupt(format_args!("the JSON in `{column}` is invalid: {error}")).caused_by(error)
        })
    }

    /// Every column, in order.
    pub fn all<T: FromCell>(&mut self) -> Result<Vec<T>> {
        (0..self.cells.len()).map(|index| self.take(index)).collect()
    }

    fn take<T: FromCell>(&mut self, index: usize) -> Result<T> {
        self.next = index + 1;
        T::from_cell(std::mem::replace(&mut self.cells[index], Cell::Null))
            .ok_or_else(|| corrupt(format_args!("`{}` is not a {}", self.columns[index], type_name::<T>())))
    }
}

pub trait FromRow: Sized {
    fn from_row(row: &mut Row) -> Result<Self>;
}

/// Reads each of a struct's fields from the column of the same name.
macro_rules! from_row {
    ($type:ty { $($field:ident),* $(,)? }) => {
        impl $crate::sql::FromRow for $type {
            fn from_row(row: &mut $crate::sql::Row) -> $crate::Result<Self> {
                Ok(Self { $($field: row.get(stringify!($field))?),* })
            }
        }
    };
}
pub(crate) use from_row;

pub trait FromCell: Sized {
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

impl FromCell for Timestamp {
    fn from_cell(cell: Cell) -> Option<Self> {
        if let Cell::Time(time) = cell { Some(time) } else { String::from_cell(cell)?.parse().ok() }
    }
}

/// For a value that is only passed on to another statement.
impl FromCell for Param {
    fn from_cell(cell: Cell) -> Option<Self> {
        Some(match cell {
            Cell::Null => Self::Text(None),
            Cell::Int(value) => value.into(),
            Cell::Bytes(bytes) => Self::Blob(Some(bytes)),
            Cell::Time(time) => time.into(),
        })
    }
}
