//! SQLite, in a file that the application writes too.

mod connection;
mod dialect;
mod file;
mod sagas;
mod writes;

use std::{
    fs::{File, TryLockError},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use estorno_core::{
    checkup::{Finding, Grade},
    relay::Checkpoint,
};

use self::connection::{Connections, blocking, query, query_as_text};
use crate::{
    Cursor, Error, KeyWrite, Result, SagaWrite,
    access::Access,
    backend::{Backend, Owner, Polled},
    outbox::Window,
    sql::{Row, Rows, Statement, sql},
};

/// Long enough for `status` to finish its look at the lock, and for a killed process to lose it.
const LOCK_TRIES: u32 = 20;
const LOCK_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub(crate) struct Sqlite {
    path: PathBuf,
    connections: Connections,
    /// Held by the one process that runs on this file. It replaces lease renewals, so an idle node writes nothing.
    run_lock: Arc<Mutex<Option<File>>>,
}

impl Sqlite {
    pub fn open(path: &Path, is_read_only: bool) -> Self {
        Self {
            path: path.to_owned(),
            connections: Connections::new(path, is_read_only),
            run_lock: Arc::default(),
        }
    }

    /// With `synchronous = NORMAL`, an application's commit is visible before it is on disk. SQLite keeps no lock on
    /// this file, so closing it frees none.
    async fn flush_wal(&self) -> Result<()> {
        let path = self.connections.file.beside("-wal");
        let failed = |error| Error::Unavailable(format!("cannot flush the WAL to disk: {error}"));
        blocking(move || path.and_then(File::open).and_then(|file| file.sync_data()).map_err(failed)).await
    }

    fn try_take_run_lock(&self) -> std::io::Result<bool> {
        let mut held = self.run_lock.lock().expect("no panic holds this lock");
        if held.is_none() {
            let file = File::create(self.connections.file.beside("-lock")?)?;
            match file.try_lock() {
                Ok(()) => *held = Some(file),
                Err(TryLockError::WouldBlock) => return Ok(false),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Ok(true)
    }
}

fn schema_version(connection: &rusqlite::Connection) -> Result<usize> {
    if query(connection, &sql!("SELECT 1 FROM sqlite_master WHERE name = 'estorno_migrations'"))?.is_empty() {
        return Ok(0);
    }
    query(connection, &sql!("SELECT coalesce(max(version), 0) FROM estorno.migrations"))?.one()?.take()
}

#[async_trait]
impl Backend for Sqlite {
    fn migrations(&self) -> &'static [&'static str] {
        &[include_str!("0001.sql"), include_str!("0002.sql")]
    }

    fn access(&self) -> Access {
        self.connections.access
    }

    fn with_access(&self, access: Access) -> Arc<dyn Backend> {
        let mut other = self.clone();
        other.connections.access = access;
        Arc::new(other)
    }

    async fn objects(&self) -> Result<Vec<String>> {
        self.read(sql!("SELECT name FROM sqlite_master")).await?.decode(Row::take)
    }

    async fn schema_version(&self) -> Result<usize> {
        if self.connections.has_file() { self.connections.read(schema_version).await } else { Ok(0) }
    }

    async fn migrate(&self) -> Result<usize> {
        let migrations = self.migrations();
        let migrate = move |connection: &rusqlite::Connection| {
            let found = schema_version(connection)?;
            migrations.iter().skip(found).try_for_each(|migration| connection.execute_batch(migration))?;
            Ok(found)
        };
        self.connections.write(migrate).await
    }

    async fn examine(&self) -> Result<Vec<Finding>> {
        let path = self.path.display();
        if !self.path.exists() {
            return Err(Error::Setup(format!("there is no file {path}: `estorno migrate` creates it")));
        }
        self.read(sql!("SELECT count(*) FROM sqlite_master")).await?;
        let writing = match self.transact(Vec::new()).await {
            Ok(_) => Grade::Ok.of("transactions", "the write lock is free"),
            Err(Error::Unavailable(cause)) => Grade::Problem
                .of("transactions", format!("cannot take the write lock: {cause}"))
                .fix("find the process that has a transaction open on the file, and end that transaction"),
            Err(error) => Grade::Problem
                .of("grants", error.to_string())
                .fix("let this user write the file and its folder"),
        };
        Ok(vec![Grade::Ok.of("database", format!("SQLite {}, {path}", rusqlite::version())), writing])
    }

    async fn read(&self, statement: Statement) -> Result<Vec<Row>> {
        self.connections.read(move |connection| query(connection, &statement)).await
    }

    async fn probe(&self, query: &str) -> Result<Vec<Vec<String>>> {
        let query = query.to_owned();
        self.connections.read(move |connection| query_as_text(connection, &query)).await
    }

    async fn transact(&self, statements: Vec<Statement>) -> Result<Vec<Vec<Row>>> {
        let run =
            |connection: &rusqlite::Connection, statement: &Statement| match query(connection, statement)? {
                rows if statement.required && rows.is_empty() => Err(Error::Stale),
                rows => Ok(rows),
            };
        self.connections
            .write(move |connection| statements.iter().map(|each| run(connection, each)).collect())
            .await
    }

    async fn join(&self, node: &str, offer: &str, _: Duration) -> Result<()> {
        let path = self.path.display();
        for _ in 0..LOCK_TRIES {
            if self
                .try_take_run_lock()
                .map_err(|error| Error::Setup(format!("cannot lock {path}: {error}")))?
            {
                let join = sql!(
                    "INSERT INTO estorno.nodes (id, offer, expires_at, format) VALUES ($1, $2, '9999-01-01T00:00:00.000Z', $3)",
                    node,
                    offer,
                    self.migrations().len()
                );
                return self.transact(vec![sql!("DELETE FROM estorno.nodes"), join]).await.map(drop);
            }
            tokio::time::sleep(LOCK_PAUSE).await;
        }
        Err(Error::Setup(format!("another `estorno run` is using {path}; several nodes need Postgres")))
    }

    async fn renew(&self, node: &str, _: Duration) -> Result<bool> {
        Ok(!self.read(sql!("SELECT 1 FROM estorno.nodes WHERE id = $1", node)).await?.is_empty())
    }

    async fn live_nodes(&self) -> Result<u64> {
        let lock = self.connections.file.beside("-lock").and_then(File::open);
        Ok(lock.is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))).into())
    }

    async fn reopen(&self, cursor: &Cursor) -> Result<Window> {
        Ok(Window::new(cursor.clone(), Vec::new()))
    }

    async fn poll(&self, owner: Owner, cursor: &Cursor) -> Result<Polled> {
        let poll = sql!(
            "SELECT revision, (SELECT min(seq) FROM estorno.outbox WHERE seq > $3), (SELECT max(seq) FROM estorno.outbox)
             FROM estorno.routes WHERE id = $1 AND version = $2",
            owner.route,
            owner.version,
            cursor.last_seq
        );
        let mut row = self.read(poll).await?.one()?;
        let (revision, block) = (row.take()?, Option::zip(row.take()?, row.take()?));
        if block.is_some() {
            self.flush_wal().await?;
        }
        Ok(Polled {
            version: owner.version,
            revision,
            window: Window::new(cursor.clone(), block.into_iter().collect()),
        })
    }

    async fn checkpoint(
        &self,
        owner: Owner,
        checkpoint: Checkpoint<Cursor>,
        error: Option<&str>,
    ) -> Result<i64> {
        self.transact(writes::checkpoint(self, owner, checkpoint, error)).await?.swap_remove(0).one()?.take()
    }

    async fn write_keys(&self, writes: &[KeyWrite]) -> Result<Vec<i64>> {
        let statements = writes.iter().map(writes::key).collect();
        self.transact(statements).await?.into_iter().flatten().map(|mut row| row.take()).collect()
    }

    async fn write_sagas(&self, writes: &[SagaWrite]) -> Result<Vec<String>> {
        let transitions = writes.iter().map(|write| sagas::Transition::new(self, write)).collect();
        self.connections.write(move |connection| sagas::apply(connection, transitions)).await
    }
}
