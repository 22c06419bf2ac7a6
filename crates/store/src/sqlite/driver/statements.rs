//! Statements, parameters, rows and errors, to and from `rusqlite`.

use estorno_core::error::{Error, Kind, Result};
use jiff::Timestamp;
use rusqlite::{
    Connection, ErrorCode, ToSql, params_from_iter,
    types::{ToSqlOutput, Value, ValueRef},
};
use serde_json::json;

use crate::{
    error::{rejected, unavailable},
    sql::{Cell, Param, Rows, Statement},
};

/// Turns the shared notation into SQLite's. A list is a parameter that holds JSON.
fn translate(sql: &str) -> String {
    let mut parts = sql.split("= ANY (");
    let mut translated = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        translated.push_str("IN (SELECT value FROM json_each(");
        translated.push_str(&part.replacen(')', "))", 1));
    }
    translated.replace("estorno.", "estorno_").replace('$', "?")
}

pub(crate) fn query(connection: &Connection, statement: &Statement) -> Result<Rows> {
    let run = || {
        let mut prepared = connection.prepare_cached(&translate(&statement.sql))?;
        let columns = Vec::from_iter(prepared.column_names().map(str::to_owned));
        let cells =
            |row: &rusqlite::Row| (0..columns.len()).map(|index| row.get_ref(index).map(cell)).collect();
        let rows = prepared
            .query_map(params_from_iter(&statement.params), cells)?
            .collect::<rusqlite::Result<_>>()?;
        let changed = if prepared.readonly() { 0 } else { connection.changes() as usize };
        Ok(Rows::new(columns, rows, changed))
    };
    run().map_err(failure)
}

/// For SQL in SQLite's own notation. Says whether it changed a row.
pub(crate) fn execute(connection: &Connection, sql: &str, params: &[Param]) -> Result<bool> {
    let changed =
        connection.prepare_cached(sql).and_then(|mut prepared| prepared.execute(params_from_iter(params)));
    Ok(changed.map_err(failure)? > 0)
}

pub(crate) fn query_as_text(connection: &Connection, query: &str) -> Result<Vec<Vec<String>>> {
    let text = |value: ValueRef| match cell(value) {
        Cell::Int(value) => value.to_string(),
        Cell::Bytes(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        Cell::Null | Cell::Time(_) => "null".to_owned(),
    };
    let mut prepared = connection.prepare(query).map_err(failure)?;
    let columns = prepared.column_count();
    let rows = prepared.query_map([], |row| (0..columns).map(|index| row.get_ref(index).map(text)).collect());
    rows.and_then(Iterator::collect).map_err(failure)
}

fn cell(value: ValueRef) -> Cell {
    match value {
        ValueRef::Null => Cell::Null,
        ValueRef::Integer(value) => Cell::Int(value),
        ValueRef::Real(value) => Cell::Bytes(value.to_string().into()),
        ValueRef::Text(bytes) | ValueRef::Blob(bytes) => Cell::Bytes(bytes.to_vec()),
    }
}

/// The form of the tables' defaults, which sorts as text.
pub(super) fn time_text(time: Timestamp) -> String {
    format!("{time:.3}")
}

impl ToSql for Param {
    fn to_sql(&self) -> rusqlite::Result<ToSqlOutput<'_>> {
        let owned = |text: Option<String>| Ok(ToSqlOutput::Owned(text.map_or(Value::Null, Value::Text)));
        match self {
            Self::Bool(value) => value.to_sql(),
            Self::Int(value) => value.to_sql(),
            Self::Text(value) => value.to_sql(),
            Self::Blob(value) => value.to_sql(),
            Self::Blobs(values) => owned(Some(json!(values).to_string())),
            Self::Time(value) => owned(value.map(time_text)),
            Self::Bools(values) => owned(Some(json!(values).to_string())),
            Self::Ints(values) => owned(Some(json!(values).to_string())),
            Self::Texts(values) => owned(Some(json!(values).to_string())),
            Self::Times(values) => owned(Some(json!(values).to_string())),
        }
    }
}

pub(crate) fn failure(error: rusqlite::Error) -> Error {
    use ErrorCode::*;
    match error.sqlite_error_code() {
        Some(CannotOpen | NotADatabase | PermissionDenied | ReadOnly) => Kind::Setup.because("SQLite", error),
        Some(DatabaseBusy | DatabaseLocked | SystemIoFailure | DiskFull | FileLockingProtocolFailed) => {
            unavailable(&error).caused_by(error)
        }
        _ => rejected(&error).caused_by(error),
    }
}
