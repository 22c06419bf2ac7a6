//! A fresh database, and the nodes of Estorno that run on it.

use std::{fs, process::Command};

use sqlx::{AnyConnection, AssertSqlSafe, Connection, Row};
use tempfile::TempDir;

use crate::process::{Process, in_project, until};

const FIRST_PORT: usize = 7070;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Store {
    Postgres,
    MySQL,
    SQLite,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Build {
    Present,
    Released,
}

fn server() -> String {
    std::env::var("ESTORNO_TEST_POSTGRES").expect("bench/run names a Postgres")
}

/// Dropping it drops the database, so that its upkeep does not fall on a later case.
pub struct Site {
    pub url: String,
    pub name: String,
    pub store: Store,
    pub build: Build,
    folder: TempDir,
}

impl Site {
    pub fn empty(store: Store) -> Self {
        let (folder, name) = (TempDir::new().unwrap(), format!("bench_{}", uuid::Uuid::new_v4().simple()));
        let url = match store {
            Store::SQLite => format!("sqlite://{}/bench.db", folder.path().display()),
            Store::Postgres => {
                psql(&format!("CREATE DATABASE {name}"));
                format!("{}/{name}", server().rsplit_once('/').unwrap().0)
            }
            Store::MySQL => {
                mysql(&format!("CREATE DATABASE {name}"));
                format!("mysql://root@127.0.0.1:{}/{name}", mysql_port())
            }
        };
        Self { url, name, store, build: Build::Present, folder }
    }

    pub fn new(store: Store, config: &str) -> Self {
        Self::empty(store).with_estorno(config)
    }

    /// Installs Estorno's tables, and gives it the benchmark's sagas.
    pub fn with_estorno(self, config: &str) -> Self {
        let (url, sagas) = (&self.url, in_project("bench/sagas"));
        let config = format!("database = '{url}'\nlisten = '${{LISTEN}}'\nsagas = {sagas:?}\n{config}");
        fs::write(self.folder.path().join("estorno.toml"), config).unwrap();
        self.migrate();
        self
    }

    pub fn of_build(store: Store, build: Build, config: &str) -> Self {
        let mut site = Self::empty(store);
        site.build = build;
        site.with_estorno(config)
    }

    pub fn migrate(&self) {
        self.estorno("migrate");
    }

    pub fn estorno(&self, command: &str) {
        let output = Command::new("sh").args(["-c", &self.command(command, 0)]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }

    fn command(&self, command: &str, node: usize) -> String {
        let binary = if self.build == Build::Present { "ESTORNO" } else { "ESTORNO_RELEASED" };
        let (port, config) = (FIRST_PORT + node, self.folder.path().join("estorno.toml"));
        format!(
            "LISTEN=127.0.0.1:{port} SHOP={} exec \"${binary}\" {command} -c {config:?}",
            crate::sagas::SHOP
        )
    }

    pub fn address(node: usize) -> String {
        format!("http://127.0.0.1:{}", FIRST_PORT + node)
    }

    pub async fn start(&self, node: usize) -> Process {
        let ready = format!("{}/readyz", Self::address(node));
        Process::start(&[], &self.command("run", node)).once_it_answers(&ready).await
    }

    pub async fn connect(&self) -> AnyConnection {
        AnyConnection::connect(&self.url).await.unwrap()
    }

    pub fn in_dialect(&self, sql: &str) -> AssertSqlSafe<String> {
        AssertSqlSafe(
            sql.replace("estorno.", if self.store == Store::Postgres { "estorno." } else { "estorno_" }),
        )
    }

    pub async fn run(&self, sql: &str) {
        sqlx::raw_sql(self.in_dialect(sql)).execute(&mut self.connect().await).await.unwrap();
    }

    pub async fn number(&self, sql: &str) -> i64 {
        sqlx::raw_sql(self.in_dialect(sql)).fetch_one(&mut self.connect().await).await.unwrap().get(0)
    }

    /// Runs `statements` in a loop on the server, with `n` from 0. Their commits are not flushed one by one.
    pub async fn repeat(&self, statements: &str, times: usize) {
        self.run(&match self.store {
            Store::MySQL => format!(
                "CREATE PROCEDURE fill() BEGIN DECLARE n INT DEFAULT 0; WHILE n < {times} DO {statements}; SET n = n + 1; END WHILE; END;
                 SET GLOBAL sync_binlog = 0, innodb_flush_log_at_trx_commit = 0; SET autocommit = 0; CALL fill();
                 SET GLOBAL sync_binlog = 1, innodb_flush_log_at_trx_commit = 1; DROP PROCEDURE fill"
            ),
            _ => format!(
                "DO $$ BEGIN SET synchronous_commit = off; FOR n IN 0..{times} - 1 LOOP {statements}; END LOOP; END $$"
            ),
        })
        .await;
    }

    /// Does now the upkeep that a bulk write would otherwise cause during the measurement.
    pub async fn settle(&self) {
        match self.store {
            Store::Postgres => {
                self.run("VACUUM ANALYZE").await;
                self.run("CHECKPOINT").await;
            }
            Store::MySQL => {
                let dirty = "SELECT CAST(sum(modified_database_pages) AS signed) FROM information_schema.innodb_buffer_pool_stats";
                self.run("SET GLOBAL innodb_max_dirty_pages_pct_lwm = 0, innodb_max_dirty_pages_pct = 0")
                    .await;
                until("the changed pages are written", async || self.number(dirty).await < 100).await;
                self.run("SET GLOBAL innodb_max_dirty_pages_pct = DEFAULT, innodb_max_dirty_pages_pct_lwm = DEFAULT").await;
            }
            Store::SQLite => {}
        }
    }
}

fn psql(command: &str) {
    assert!(Command::new("psql").args(["-q", &server(), "-c", command]).status().unwrap().success());
}

pub fn mysql_port() -> String {
    let url = std::env::var("ESTORNO_TEST_MYSQL").expect("bench/run names a MySQL");
    url.rsplit([':', '/']).nth(1).unwrap().to_owned()
}

fn mysql(command: &str) {
    let arguments = ["--no-defaults", "-uroot", "-h127.0.0.1", "-P", &mysql_port(), "-e", command];
    assert!(Command::new("mysql").args(arguments).status().unwrap().success());
}

impl Drop for Site {
    fn drop(&mut self) {
        match self.store {
            _ if std::thread::panicking() => {}
            Store::Postgres => psql(&format!("DROP DATABASE {} WITH (FORCE)", self.name)),
            Store::MySQL => mysql(&format!("DROP DATABASE {}", self.name)),
            Store::SQLite => {}
        }
    }
}
