//! An empty database for one test, and an application's connection to it.

use std::time::Duration;

use estorno_core::environment::Environment;
use estorno_store::Store;
use rusqlite::types::Value;
use tempfile::TempDir;
use tokio::task::block_in_place;
use tokio_postgres::{NoTls, SimpleQueryMessage};

use super::{Cluster, Version, mysql};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Postgres,
    MySql,
    MariaDb,
    Sqlite,
}

impl Kind {
    /// The URL of an administrator on its server.
    pub fn server(self) -> String {
        std::env::var(format!("ESTORNO_TEST_{self:?}").to_uppercase())
            .expect("run the tests with scripts/test")
    }
}

pub struct Database {
    pub kind: Kind,
    pub url: String,
    /// Its name has a space and an accent, as users' folders do.
    pub folder: TempDir,
    pub reads_wal: bool,
    cluster: Option<Cluster>,
}

impl Database {
    pub async fn new(kind: Kind) -> Self {
        if kind == Kind::Postgres {
            return Self::on_server(&kind.server()).await;
        }
        let folder = TempDir::with_prefix("estorno ação ").unwrap();
        Self {
            kind,
            url: match kind {
                Kind::Sqlite => format!("sqlite://{}/shop.db", folder.path().display()),
                _ => mysql::create_database(&kind.server()).await,
            },
            folder,
            reads_wal: false,
            cluster: None,
        }
    }

    pub async fn on_server(server: &str) -> Self {
        let name = format!("estorno_test_{}", uuid::Uuid::new_v4().simple());
        Session::open(server).await.run(&format!("CREATE DATABASE {name}")).await;
        let mut url = url::Url::parse(server).unwrap();
        url.set_path(&name);
        let folder = TempDir::with_prefix("estorno ação ").unwrap();
        Self { kind: Kind::Postgres, url: url.into(), folder, reads_wal: false, cluster: None }
    }

    /// On a server of its own, since a slot waits for the transactions of every database.
    pub async fn with_wal(version: Version) -> Self {
        let cluster = Cluster::of(version);
        let database = cluster.database().await;
        Self { reads_wal: true, cluster: Some(cluster), ..database }
    }

    /// On a server.
    pub fn name(&self) -> String {
        self.url.rsplit('/').next().unwrap().to_owned()
    }

    /// The arguments by which `mysql` or `mysqldump` reaches it.
    pub fn mysql_arguments(&self) -> String {
        let url = url::Url::parse(&self.url).unwrap();
        format!(
            "--no-defaults -h {} -P {} -u {} '-pp@ss word' {}",
            url.host_str().unwrap(),
            url.port().unwrap(),
            url.username(),
            self.name()
        )
    }

    pub fn cluster(&self) -> &Cluster {
        self.cluster.as_ref().unwrap()
    }

    pub async fn session(&self) -> Session {
        Session::open(&self.url).await
    }

    /// With the tables installed.
    pub async fn store(&self) -> Store {
        let database = estorno_store::parse_database(&self.url, self.folder.path()).unwrap();
        let store = Store::open(&database, &Environment::default()).unwrap();
        store.migrate().await.unwrap();
        store
    }
}

/// Takes SQL written for Postgres, and gives its tables their other names where needed.
pub enum Session {
    Postgres(tokio_postgres::Client),
    MySql(tokio::sync::Mutex<sqlx::MySqlConnection>),
    Sqlite(std::sync::Mutex<rusqlite::Connection>),
}

impl Session {
    pub async fn open(url: &str) -> Self {
        if let Some(path) = url.strip_prefix("sqlite://") {
            let connection = rusqlite::Connection::open(path).unwrap();
            connection.busy_timeout(Duration::from_secs(60)).unwrap();
            return Self::Sqlite(connection.into());
        }
        if url.starts_with("mysql:") {
            return Self::MySql(mysql::connect(url).await.into());
        }
        let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
        tokio::spawn(connection);
        Self::Postgres(client)
    }

    /// The rows of all the statements, with NULL as the empty text.
    pub async fn try_rows(&self, sql: &str) -> Result<Vec<Vec<String>>, String> {
        match self {
            Self::Postgres(client) => {
                let messages = tokio::time::timeout(super::PATIENCE, client.simple_query(sql)).await.unwrap();
                let messages = messages.map_err(|error| match error.as_db_error() {
                    Some(error) => format!("{}: {}", error.code().code(), error.message()),
                    None => error.to_string(),
                })?;
                let rows = messages.into_iter().filter_map(|message| match message {
                    SimpleQueryMessage::Row(row) => Some(row),
                    _ => None,
                });
                Ok(rows
                    .map(|row| (0..row.len()).map(|i| row.get(i).unwrap_or("").into()).collect())
                    .collect())
            }
            Self::MySql(connection) => mysql::rows(&mut *connection.lock().await, sql).await,
            Self::Sqlite(connection) => {
                let sql = sql.replace("estorno.", "estorno_").replace("BEGIN;", "BEGIN IMMEDIATE;");
                block_in_place(|| sqlite_rows(&connection.lock().unwrap(), &sql)).map_err(|e| e.to_string())
            }
        }
    }

    pub async fn run(&self, sql: &str) -> Vec<Vec<String>> {
        self.try_rows(sql).await.unwrap_or_else(|error| panic!("{error}, in: {sql:.500}"))
    }

    pub async fn column(&self, sql: &str) -> Vec<String> {
        self.run(sql).await.into_iter().map(|mut row| row.swap_remove(0)).collect()
    }

    pub async fn number(&self, sql: &str) -> i64 {
        self.column(sql).await[0].parse().unwrap()
    }

    /// An event of the topic `orders`, whose payload is its id.
    pub async fn emit(&self, id: &str, key: &str) {
        self.run(&format!(
            "INSERT INTO estorno.outbox (id, topic, key, payload) VALUES ('{id}', 'orders', '{key}', '{id}')"
        ))
        .await;
    }

    pub async fn start_saga(&self, name: &str, id: &str, input: &str) -> Result<(), String> {
        let values = format!("'{name}', '{id}', '{input}'");
        let sql = match self {
            Self::Postgres(_) => format!("SELECT estorno.saga_start({values})"),
            Self::MySql(_) => format!("CALL estorno_saga_start({values}, NULL)"),
            Self::Sqlite(_) => format!("INSERT INTO estorno_saga_start (name, id, input) VALUES ({values})"),
        };
        self.try_rows(&sql).await.map(drop)
    }

    /// Sagas `order` with the ids `prefix1` and up.
    pub async fn start_sagas(&self, prefix: &str, count: usize, input: &str) {
        let numbers = format!(
            "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})"
        );
        let values = format!("'order', '{prefix}' || n, '{input}'");
        self.run(&match self {
            Self::Postgres(_) => format!("{numbers} SELECT estorno.saga_start({values}) FROM numbers"),
            Self::MySql(_) => {
                let calls = (1..=count)
                    .map(|n| format!("CALL estorno_saga_start('order', '{prefix}{n}', '{input}', NULL);"));
                // It may be inside the caller's transaction, so it begins none.
                calls.collect()
            }
            Self::Sqlite(_) => format!(
                "{numbers} INSERT INTO estorno.saga_start (name, id, input) SELECT {values} FROM numbers"
            ),
        })
        .await;
    }

    /// Events with the ids `prefix1` and up, dealt out over `keys` keys.
    pub async fn emit_many(&self, prefix: &str, count: usize, keys: usize) {
        self.run(&format!(
            "INSERT INTO estorno.outbox (id, topic, key, payload)
             WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})
             SELECT '{prefix}' || n, 'orders', 'k' || (n % {keys}), '' || n FROM numbers ORDER BY n"
        ))
        .await;
    }
}

fn sqlite_rows(connection: &rusqlite::Connection, sql: &str) -> rusqlite::Result<Vec<Vec<String>>> {
    use rusqlite::fallible_iterator::FallibleIterator;
    let text = |value| match value {
        Value::Null => String::new(),
        Value::Integer(value) => value.to_string(),
        Value::Real(value) => value.to_string(),
        Value::Text(value) => value,
        Value::Blob(value) => String::from_utf8_lossy(&value).into(),
    };
    let (mut batch, mut rows) = (rusqlite::Batch::new(connection, sql), Vec::new());
    while let Some(mut statement) = batch.next()? {
        let columns = statement.column_count();
        for row in statement.query_map([], |row| (0..columns).map(|i| row.get(i).map(text)).collect())? {
            rows.push(row?);
        }
    }
    Ok(rows)
}
