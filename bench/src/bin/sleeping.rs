//! What a million sleeping sagas cost a node: start-up, memory, and the pace of live sagas.
//!
//! Run it on Linux, with `cargo build --release && scripts/with-postgres cargo run --release -p estorno-bench --bin sleeping`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, Instant},
};

use estorno_core::saga::{Outcome, Request};
use estorno_transport::HttpClient;
use futures_util::future::join_all;
use sqlx::{AnyPool, AssertSqlSafe};
use tokio::{
    net::TcpListener,
    process::{Child, Command},
};

const SLEEPERS: usize = 1_000_000;
const IN_FLIGHT: usize = 64;
const ROUND: Duration = Duration::from_secs(5);
const ROUNDS: usize = 5;

type Failure = Box<dyn std::error::Error>;

struct Site {
    folder: PathBuf,
    database: String,
    address: String,
    client: HttpClient,
}

impl Site {
    async fn new(folder: PathBuf, database: String, participant: &str) -> Result<Self, Failure> {
        let address = TcpListener::bind("127.0.0.1:0").await?.local_addr()?.to_string();
        let step = |name| {
            format!("[[step]]\nname = '{name}'\naction = '{participant}'\ncompensate = '{participant}'\n")
        };
        fs::create_dir_all(folder.join("sagas"))?;
        fs::write(folder.join("estorno.toml"), format!("database = '{database}'\nlisten = '{address}'"))?;
        fs::write(folder.join("sagas/order.toml"), ["reserve", "charge", "ship"].map(step).concat())?;
        fs::write(
            folder.join("sagas/trial.toml"),
            format!("[[step]]\nname = 'rest'\nsleep = '30d'\n{}", step("bill")),
        )?;
        let site = Self { folder, database, address, client: HttpClient::default() };
        assert!(site.estorno("migrate")?.wait().await?.success());
        Ok(site)
    }

    fn estorno(&self, command: &str) -> std::io::Result<Child> {
        let binary = Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/release/estorno");
        let mut process = Command::new(binary);
        process
            .arg(command)
            .current_dir(&self.folder)
            .env("ESTORNO_LOG", "warn")
            .stdout(Stdio::null())
            .kill_on_drop(true)
            .spawn()
    }

    /// Zero if there is no answer.
    async fn start_saga(&self, name: &str, query: &str) -> u16 {
        let url = format!("http://{}/v1/sagas/{name}/{}{query}", self.address, uuid::Uuid::new_v4());
        let request = Request {
            method: "PUT".parse().unwrap(),
            url,
            headers: Vec::new(),
            body: "{}".into(),
            timeout: 6 * ROUND,
        };
        match self.client.send(request, usize::MAX).await {
            Outcome::Answered(answer) => answer.status.as_u16(),
            _ => 0,
        }
    }

    /// It has started once a saga has completed.
    async fn start(&self) -> Result<Child, Failure> {
        let (node, started) = (self.estorno("run")?, Instant::now());
        while self.start_saga("order", "?wait=10s").await != 200 {
            assert!(started.elapsed() < 6 * ROUND, "the node did not start");
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Ok(node)
    }

    /// Copies the row of one that a node has put to sleep.
    async fn add_sleepers(&self) -> Result<(), Failure> {
        let node = self.start().await?;
        assert_eq!(self.start_saga("trial", "").await, 202);
        stop(node).await?;
        let table = if self.database.starts_with("sqlite") { "estorno_sagas" } else { "estorno.sagas" };
        let same = "name, definition, correlation_id, input, progress, state, started_at, wake_at";
        let copy = format!(
            "WITH RECURSIVE numbers (n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM numbers WHERE n < {SLEEPERS})
             INSERT INTO {table} (id, nonce, shard, {same})
             SELECT (n * 997 % 1009) || '-' || n, nonce || n, n % 16, {same} FROM numbers, {table} WHERE name = 'trial'"
        );
        let pool = AnyPool::connect(&self.database).await?;
        assert_eq!(
            sqlx::query(AssertSqlSafe(copy)).execute(&pool).await?.rows_affected(),
            SLEEPERS as u64 - 1
        );
        if table == "estorno.sagas" {
            sqlx::raw_sql("VACUUM ANALYZE").execute(&pool).await?;
            sqlx::raw_sql("CHECKPOINT").execute(&pool).await?;
        }
        pool.close().await;
        Ok(())
    }

    /// Start-up in milliseconds, sagas a second, and peak memory in MB.
    async fn round(&self) -> Result<[f64; 3], Failure> {
        let launched = Instant::now();
        let (node, start_up, started) = (self.start().await?, launched.elapsed(), Instant::now());
        let client = async || {
            let mut completed = 0.0;
            while started.elapsed() < ROUND {
                assert_eq!(self.start_saga("order", "?wait=20s").await, 200);
                completed += 1.0;
            }
            completed
        };
        let completed: f64 = join_all((0..IN_FLIGHT).map(|_| client())).await.into_iter().sum();
        let pace = completed / started.elapsed().as_secs_f64();
        let status = fs::read_to_string(format!("/proc/{}/status", node.id().ok_or("the node ended")?))?;
        let peak = status
            .split("VmHWM:")
            .nth(1)
            .and_then(|rest| rest.split_whitespace().next())
            .ok_or("no VmHWM")?;
        stop(node).await?;
        Ok([start_up.as_secs_f64() * 1000.0, pace, peak.parse::<f64>()? / 1024.0])
    }
}

async fn stop(mut node: Child) -> Result<(), Failure> {
    Command::new("sh").args(["-c", &format!("kill {}", node.id().ok_or("the node ended")?)]).status().await?;
    Ok(node.wait().await.map(drop)?)
}

fn median(rounds: &[[f64; 3]], figure: usize) -> f64 {
    let mut values: Vec<_> = rounds.iter().map(|round| round[figure]).collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[tokio::main]
async fn main() -> Result<(), Failure> {
    sqlx::any::install_default_drivers();
    let (server, folder) = (std::env::var("ESTORNO_TEST_POSTGRES")?, tempfile::tempdir()?);
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let participant = format!("http://{}/", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(async || "{}")).into_future());
    println!("| Store | Sleeping | Start-up | Live sagas/s | Ratio | Peak memory |");
    for store in ["Postgres", "SQLite"] {
        let site = async |name: &str| {
            let folder = folder.path().join(store).join(name);
            let mut database = format!("sqlite://{}/bench.db", folder.display());
            if store == "Postgres" {
                let create = AssertSqlSafe(format!("CREATE DATABASE estorno_{name}"));
                sqlx::raw_sql(create).execute(&AnyPool::connect(&server).await?).await?;
                database =
                    format!("{}/estorno_{name}", server.rsplit_once('/').ok_or("the URL has no database")?.0);
            }
            Site::new(folder, database, &participant).await
        };
        let (empty, full, mut rounds) = (site("empty").await?, site("full").await?, [Vec::new(), Vec::new()]);
        full.add_sleepers().await?;
        for _ in 0..ROUNDS {
            rounds[0].push(empty.round().await?);
            rounds[1].push(full.round().await?);
        }
        for (sleeping, own) in [0, SLEEPERS].into_iter().zip(&rounds) {
            let [start_up, pace, peak] = [0, 1, 2].map(|figure| median(own, figure));
            let ratio = pace / median(&rounds[0], 1);
            println!("| {store} | {sleeping} | {start_up:.0} ms | {pace:.0} | {ratio:.2} | {peak:.0} MB |");
        }
    }
    Ok(())
}
