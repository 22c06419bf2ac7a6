//! A Postgres of one test's own, which it may crash.

use std::{
    os::unix::{fs::MetadataExt, process::CommandExt},
    process::Command,
};

use tempfile::TempDir;
use tokio::{net::TcpSocket, process::Child, task::block_in_place};

use super::{Database, reserve_port};

#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    Usual,
    Newest,
}

pub struct Cluster {
    folder: TempDir,
    is_root: bool,
    path: String,
    port: TcpSocket,
}

impl Cluster {
    pub fn new() -> Self {
        Self::of(Version::Usual)
    }

    pub fn of(version: Version) -> Self {
        let mut path = std::env::var("PATH").unwrap();
        if version == Version::Newest {
            let programs = std::env::var("ESTORNO_TEST_NEWEST_POSTGRES");
            path = format!("{}:{path}", programs.expect("scripts/test sets it, with micromamba"));
        }
        let cluster = Self::empty(path);
        assert!(cluster.run("initdb -D data -U postgres -A trust -E UTF8 --no-locale --no-sync"));
        assert!(cluster.run("echo wal_level = logical >> data/postgresql.conf"));
        cluster.start();
        cluster
    }

    pub fn standby(&self) -> Self {
        let standby = Self::empty(self.path.clone());
        assert!(standby.run(&format!(
            "pg_basebackup -D data -h 127.0.0.1 -p {} -U postgres -R -N -c fast",
            self.port()
        )));
        standby.start();
        standby
    }

    fn empty(path: String) -> Self {
        let folder = TempDir::with_prefix_in("estorno-cluster-", "/tmp").unwrap();
        let is_root = folder.path().metadata().unwrap().uid() == 0;
        if is_root {
            assert!(Command::new("chown").arg("nobody").arg(folder.path()).status().unwrap().success());
        }
        Self { folder, is_root, path, port: reserve_port() }
    }

    /// Postgres refuses to run as root.
    fn command(&self, line: &str) -> Command {
        let (mut command, owner) = (Command::new("sh"), self.folder.path().metadata().unwrap());
        if self.is_root {
            command.uid(owner.uid()).gid(owner.gid());
        }
        command.args(["-c", line]).env("PATH", &self.path).current_dir(self.folder.path());
        command
    }

    pub fn run(&self, line: &str) -> bool {
        block_in_place(|| self.command(line).output().unwrap().status.success())
    }

    /// Starts a server beside this one. It is killed when dropped.
    pub fn serve(&self, line: &str) -> Child {
        tokio::process::Command::from(self.command(&format!("exec {line} 2> served.log")))
            .kill_on_drop(true)
            .spawn()
            .unwrap()
    }

    pub fn port(&self) -> u16 {
        self.port.local_addr().unwrap().port()
    }

    pub fn start(&self) {
        let options = format!("-p {} -h 127.0.0.1 -c unix_socket_directories=", self.port());
        assert!(self.run(&format!("pg_ctl -D data -l log -w start -o '{options}'")));
    }

    pub fn crash(&self) {
        assert!(self.run("pg_ctl -D data -m immediate -w stop"));
    }

    /// Lines for `postgresql.conf`. It waits for every connection to end, as a planned restart does.
    pub fn restart_with(&self, settings: &str) {
        assert!(
            self.run(&format!(
                "echo \"{settings}\" >> data/postgresql.conf && pg_ctl -D data -m fast -w stop"
            ))
        );
        self.start();
    }

    pub fn file(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    pub async fn database(&self) -> Database {
        Database::on_server(&format!("postgres://postgres@127.0.0.1:{}/postgres", self.port())).await
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.run("pg_ctl -D data -m immediate -w stop");
    }
}
