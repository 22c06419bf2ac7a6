//! One writer that leaves room for the application, and a few readers.

use std::{
    path::Path,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use jiff::{SignedDuration, Timestamp};
use rusqlite::{
    Connection, ErrorCode, OpenFlags, ToSql, TransactionBehavior,
    functions::FunctionFlags,
    types::{ToSqlOutput, Value, ValueRef},
};
use serde_json::json;
use tokio::sync::Semaphore;

use crate::{
    Error, Result,
    sql::{Cell, Param, Row, Statement},
};

const READERS: usize = 4;
/// SQLite's own handler backs off to 100 ms, and would lose every race with a busy application.
const BUSY_PAUSE: Duration = Duration::from_millis(1);
const BUSY_TRIES: i32 = 5000;

pub(super) struct Connections {
    path: Arc<Path>,
    is_read_only: bool,
    writer: Arc<tokio::sync::Mutex<Writer>>,
    readers: Arc<Mutex<Vec<Connection>>>,
    reading: Arc<Semaphore>,
}

struct Writer {
    connection: Option<Connection>,
    rest_until: Instant,
}

impl Connections {
    pub fn new(path: &Path, is_read_only: bool) -> Self {
        let writer = Arc::new(Writer { connection: None, rest_until: Instant::now() }.into());
        Self {
            path: path.into(),
            is_read_only,
            writer,
            readers: Arc::default(),
            reading: Arc::new(Semaphore::new(READERS)),
        }
    }

    pub async fn read<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.reading.clone().acquire_owned().await;
        let (path, is_read_only, readers) = (self.path.clone(), self.is_read_only, self.readers.clone());
        blocking(move || {
            let idle = readers.lock().expect("no panic holds this lock").pop();
            let connection = idle.map_or_else(|| connect(&path, is_read_only), Ok)?;
            let result = job(&connection);
            readers.lock().expect("no panic holds this lock").push(connection);
            drop(permit);
            result
        })
        .await
    }

    /// Runs `job` in a transaction. SQLite's lock is not fair, so the next one waits as long as this one took.
    pub async fn write<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (mut writer, path, is_read_only) =
            (self.writer.clone().lock_owned().await, self.path.clone(), self.is_read_only);
        blocking(move || {
            std::thread::sleep(writer.rest_until.saturating_duration_since(Instant::now()));
            let mut connection = writer.connection.take().map_or_else(|| connect(&path, is_read_only), Ok)?;
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let locked_at = Instant::now();
            let result = job(&transaction)?;
            transaction.commit()?;
            *writer =
                Writer { connection: Some(connection), rest_until: Instant::now() + locked_at.elapsed() };
            Ok(result)
        })
        .await
    }
}

pub(super) async fn blocking<T: Send + 'static>(
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(job).await.unwrap_or_else(|error| Err(Error::Unavailable(error.to_string())))
}

fn connect(path: &Path, is_read_only: bool) -> Result<Connection> {
    let prepare = || {
        let flags = if is_read_only { OpenFlags::SQLITE_OPEN_READ_ONLY } else { OpenFlags::default() };
        let mut connection = Connection::open_with_flags(path, flags)?;
        connection.busy_handler(Some(|tries| {
            std::thread::sleep(BUSY_PAUSE);
            tries < BUSY_TRIES
        }))?;
        if !is_read_only {
            connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA foreign_keys = ON")?;
        }
        connection.set_prepared_statement_cache_capacity(64);
        // Deterministic within a statement, which lets an index serve comparisons with it.
        connection.create_scalar_function(
            "estorno_clock",
            1,
            FunctionFlags::SQLITE_DETERMINISTIC,
            |context| Ok(time_text(Timestamp::now() + SignedDuration::from_millis(context.get(0)?))),
        )?;
        Ok(connection)
    };
    prepare().map_err(|error: rusqlite::Error| match error.into() {
        Error::Setup(cause) => Error::Setup(format!("cannot use {}: {cause}", path.display())),
        other => other,
    })
}

pub(super) fn query(connection: &Connection, statement: &Statement) -> Result<Vec<Row>> {
    let mut prepared =
        connection.prepare_cached(&statement.sql.replace("estorno.", "estorno_").replace('$', "?"))?;
    let columns = prepared.column_count();
    let rows = prepared.query_map(rusqlite::params_from_iter(&statement.params), |row| {
        (0..columns).map(|index| row.get_ref(index).map(cell)).collect::<rusqlite::Result<_>>().map(Row::new)
    })?;
    Ok(rows.collect::<rusqlite::Result<_>>()?)
}

/// For SQL in SQLite's own spelling. Says whether it changed a row, which costs less than `RETURNING`.
pub(super) fn execute(connection: &Connection, sql: &str, params: &[Param]) -> Result<bool> {
    Ok(connection.prepare_cached(sql)?.execute(rusqlite::params_from_iter(params))? > 0)
}

pub(super) fn query_as_text(connection: &Connection, query: &str) -> Result<Vec<Vec<String>>> {
    let text = |value: ValueRef| match cell(value) {
        Cell::Int(value) => value.to_string(),
        Cell::Bytes(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        Cell::Null | Cell::Time(_) => "null".to_owned(),
    };
    let mut prepared = connection.prepare(query)?;
    let columns = prepared.column_count();
    let rows =
        prepared.query_map([], |row| (0..columns).map(|index| row.get_ref(index).map(text)).collect())?;
    Ok(rows.collect::<rusqlite::Result<_>>()?)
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
fn time_text(time: Timestamp) -> String {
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

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        use ErrorCode::*;
        match error.sqlite_error_code() {
            Some(CannotOpen | NotADatabase | PermissionDenied | ReadOnly) => {
                Self::Setup(format!("SQLite: {error}"))
            }
            Some(DatabaseBusy | DatabaseLocked | SystemIoFailure | DiskFull | FileLockingProtocolFailed) => {
                Self::Unavailable(error.to_string())
            }
            _ => Self::Rejected(error.to_string()),
        }
    }
}
