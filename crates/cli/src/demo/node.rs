//! The real `estorno run`, as a child process beside the orders service.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Stdio,
};

use serde_json::Value;
use tokio::process::{Child, Command};

use super::{network::Network, shop::Service};
use crate::failure::{Doing, Failure, Outcome};

fn estorno(folder: &Path, arguments: &[&str]) -> Outcome<Command> {
    let mut command = Command::new(std::env::current_exe().doing("find this program")?);
    command
        .args(arguments)
        .current_dir(folder)
        .env_remove("ESTORNO_LOG")
        .stdin(Stdio::null())
        .kill_on_drop(true);
    Ok(command)
}

/// Every service gets the tables, though only `orders` has a running Estorno.
pub async fn install_tables(folder: &Path) -> Outcome {
    for name in Service::ALL.map(Service::name) {
        let config = format!("{name}.toml");
        fs::write(folder.join(&config), format!("database = \"sqlite://{name}.db\"\n"))
            .doing("write a configuration")?;
        let migrated =
            estorno(folder, &["migrate", "-c", &config])?.output().await.doing("run `estorno migrate`")?;
        if !migrated.status.success() {
            return Err(Failure::Failed(String::from_utf8_lossy(&migrated.stderr).into_owned()));
        }
    }
    Ok(())
}

pub struct Node {
    folder: PathBuf,
    urls: Vec<(String, String)>,
    process: Option<Child>,
}

impl Node {
    pub fn new(folder: &Path, network: &Network) -> Outcome<Self> {
        fs::create_dir(folder.join("sagas"))
            .and_then(|()| fs::write(folder.join("sagas/order.toml"), include_str!("order.toml")))
            .and_then(|()| fs::write(folder.join("estorno.toml"), include_str!("estorno.toml")))
            .doing("write the configuration")?;
        let urls =
            Service::ALL.map(|service| service.name().to_uppercase()).into_iter().zip(network.urls.clone());
        Ok(Self { folder: folder.to_owned(), urls: urls.collect(), process: None })
    }

    pub fn start(&mut self) -> Outcome {
        let log = File::create(self.folder.join("estorno.log")).doing("create a log")?;
        let mut command = estorno(&self.folder, &["run"])?;
        self.process = Some(
            command
                .envs(self.urls.clone())
                .stdout(Stdio::null())
                .stderr(log)
                .spawn()
                .doing("start `estorno run`")?,
        );
        Ok(())
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.join("estorno.log")).unwrap_or_default()
    }

    pub fn check_alive(&mut self) -> Outcome {
        match self.process.as_mut().map(Child::try_wait).transpose().doing("look at `estorno run`")?.flatten()
        {
            Some(_) => Err(Failure::Failed(format!("`estorno run` ended by itself:\n{}", self.log()))),
            None => Ok(()),
        }
    }

    /// Waits until it listens.
    pub async fn url(&mut self) -> Outcome<String> {
        loop {
            self.check_alive()?;
            if let Some((url, _)) =
                self.log().split_once("listening on ").and_then(|(_, rest)| rest.split_once('\n'))
            {
                return Ok(url.to_owned());
            }
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    }

    pub async fn kill(&mut self) -> Outcome {
        self.check_alive()?;
        let Some(mut process) = self.process.take() else { return Ok(()) };
        process.kill().await.doing("kill `estorno run`")
    }

    /// Asks twice, since a saga and an event can each start the other while `status` is counting.
    pub async fn is_idle(&self) -> Outcome<bool> {
        Ok(self.reports_no_work().await? && self.reports_no_work().await?)
    }

    async fn reports_no_work(&self) -> Outcome<bool> {
        let output =
            estorno(&self.folder, &["status", "--json"])?.output().await.doing("run `estorno status`")?;
        let status: Value = serde_json::from_slice(&output.stdout).doing("read `estorno status`")?;
        let mut routes = status["routes"].as_array().into_iter().flatten();
        let sagas = &status["sagas"];
        Ok(routes.all(|route| route["oldest_undelivered"].is_null())
            && sagas["running"] == 0
            && sagas["compensating"] == 0)
    }
}
