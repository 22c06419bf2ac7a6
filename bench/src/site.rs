//! A fresh database, and the nodes of Estorno that run on it.

use std::{fs, process::Command};

use sqlx::{AnyConnection, AssertSqlSafe, Connection, Row};
use tempfile::TempDir;

use crate::process::{Process, in_project};

const FIRST_PORT: usize = 7070;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Store {
    Postgres,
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
    store: Store,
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
            sql.replace("estorno.", if self.store == Store::SQLite { "estorno_" } else { "estorno." }),
        )
    }

    pub async fn run(&self, sql: &str) {
        sqlx::raw_sql(self.in_dialect(sql)).execute(&mut self.connect().await).await.unwrap();
    }

    pub async fn number(&self, sql: &str) -> i64 {
        sqlx::raw_sql(self.in_dialect(sql)).fetch_one(&mut self.connect().await).await.unwrap().get(0)
    }

    /// Does now the upkeep that a bulk write would otherwise cause during the measurement.
    pub async fn settle(&self) {
        if self.store == Store::Postgres {
            self.run("VACUUM ANALYZE").await;
            self.run("CHECKPOINT").await;
        }
    }
}

fn psql(command: &str) {
    assert!(Command::new("psql").args(["-q", &server(), "-c", command]).status().unwrap().success());
}

impl Drop for Site {
    fn drop(&mut self) {
        if self.store == Store::Postgres && !std::thread::panicking() {
            psql(&format!("DROP DATABASE {} WITH (FORCE)", self.name));
        }
    }
}
