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

use super::file::{DatabaseFile, FileId};
use crate::{
    Error, Result,
    access::{Access, DEADLINE, SHARES},
    sql::{Cell, Param, Row, Statement},
};

const READERS: usize = 4;
/// SQLite's own handler backs off to 100 ms, and would lose every race with a busy application.
const BUSY_PAUSE: Duration = Duration::from_millis(1);
const BUSY_TRIES: i32 = 5000;

#[derive(Clone)]
pub(super) struct Connections {
    pub file: Arc<DatabaseFile>,
    pub access: Access,
    is_read_only: bool,
    writer: Arc<tokio::sync::Mutex<Writer>>,
    readers: Arc<Mutex<Vec<Open>>>,
    /// By share.
    reading: [Arc<Semaphore>; SHARES],
}

/// With the file that it has open.
type Open = (Connection, Option<FileId>);

struct Writer {
    connection: Option<Open>,
    rest_until: Instant,
}

impl Connections {
    pub fn new(path: &Path, is_read_only: bool) -> Self {
        Self {
            file: DatabaseFile::new(path).into(),
            access: Access::default(),
            is_read_only,
            writer: Arc::new(Writer { connection: None, rest_until: Instant::now() }.into()),
            readers: Arc::default(),
            reading: std::array::from_fn(|_| Semaphore::new(READERS).into()),
        }
    }

    pub fn has_file(&self) -> bool {
        self.file.was_opened() || self.file.path.exists()
    }

    /// Opens the file anew, unless `idle` has the one that is there now.
    fn connection(&self, idle: Option<Open>) -> Result<Open> {
        let present = self.file.present()?;
        match idle.filter(|(_, opened)| *opened == present) {
            Some(idle) => Ok(idle),
            None => Ok((connect(&self.file.path, self.is_read_only)?, self.file.note_opened())),
        }
    }

    /// A statement that has begun is not cut short: it works on a local file, and waits for no lock for long.
    async fn in_time<T>(&self, turn: impl Future<Output = T>) -> Result<T> {
        let late = |_| Error::Unavailable(format!("no connection came free within {DEADLINE:?}"));
        tokio::time::timeout(DEADLINE, turn).await.map_err(late)
    }

    pub async fn read<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.in_time(self.reading[self.access.share as usize].clone().acquire_owned()).await?;
        let own = self.clone();
        blocking(move || {
            let idle = own.readers.lock().expect("no panic holds this lock").pop();
            let open = own.connection(idle)?;
            let result = job(&open.0);
            own.readers.lock().expect("no panic holds this lock").push(open);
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
        let (mut writer, own) = (self.in_time(self.writer.clone().lock_owned()).await?, self.clone());
        blocking(move || {
            std::thread::sleep(writer.rest_until.saturating_duration_since(Instant::now()));
            let mut open = own.connection(writer.connection.take())?;
            let transaction = open.0.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let locked_at = Instant::now();
            let result = job(&transaction)?;
            transaction.commit()?;
            *writer = Writer { connection: Some(open), rest_until: Instant::now() + locked_at.elapsed() };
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
        // A first read opens the WAL.
        connection.execute_batch("SELECT 1 FROM sqlite_master LIMIT 0")?;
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
