//! A Postgres of one test's own, which it may crash.

use std::{os::unix::fs::MetadataExt, process::Command};

use tempfile::TempDir;
use tokio::{net::TcpSocket, task::block_in_place};

use super::{Database, reserve_port};

pub struct Cluster {
    folder: TempDir,
    is_root: bool,
    port: TcpSocket,
}

impl Cluster {
    pub fn new() -> Self {
        let folder = TempDir::with_prefix_in("estorno-cluster-", "/tmp").unwrap();
        let is_root = folder.path().metadata().unwrap().uid() == 0;
        if is_root {
            assert!(Command::new("chown").arg("nobody").arg(folder.path()).status().unwrap().success());
        }
        let cluster = Self { folder, is_root, port: reserve_port() };
        assert!(cluster.run("initdb -D data -U postgres -A trust -E UTF8 --no-locale --no-sync"));
        cluster.start();
        cluster
    }

    /// Postgres refuses to run as root.
    fn run(&self, line: &str) -> bool {
        let mut command = Command::new(if self.is_root { "runuser" } else { "sh" });
        command.args(self.is_root.then_some(["-u", "nobody", "--", "sh"]).into_iter().flatten());
        command.args(["-c", line]).current_dir(self.folder.path());
        block_in_place(|| command.output().unwrap().status.success())
    }

    fn port(&self) -> u16 {
        self.port.local_addr().unwrap().port()
    }

    pub fn start(&self) {
        let options = format!("-p {} -h 127.0.0.1 -c unix_socket_directories=", self.port());
        assert!(self.run(&format!("pg_ctl -D data -l log -w start -o '{options}'")));
    }

    pub fn crash(&self) {
        assert!(self.run("pg_ctl -D data -m immediate -w stop"));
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
