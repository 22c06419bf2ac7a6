//! A statement and its parameters.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

#[derive(Debug, Clone)]
pub enum Param {
    Bool(bool),
    Int(Option<i64>),
    Text(Option<String>),
    Time(Option<Timestamp>),
    Blob(Option<Vec<u8>>),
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
    &[i64] => |values| Self::ints(values.iter().copied());
    &[String] => |values| Self::texts(values);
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

#[derive(Debug, Clone)]
pub struct Statement {
    pub sql: String,
    pub params: Vec<Param>,
    /// If it returns or changes no row, its transaction is rolled back as stale.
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

pub(crate) fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("what is stored has only string keys")
}
