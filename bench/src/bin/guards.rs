//! The cost of each guard against the same transaction without it.
//!
//! Run it with `scripts/with-postgres cargo run --release -p estorno-bench --bin guards`.

use std::time::{Duration, Instant};

use axum::{Router, extract::State, routing::post};
use estorno::{
    Engine, Error, Event, Phase, Reply, SagaCall,
    axum::{IdempotencyLayer, Tx},
};
use estorno_core::saga::{Outcome, Request};
use estorno_transport::HttpClient;
use futures_util::future::join_all;
use sqlx::{PgConnection, PgPool, Postgres, postgres::PgPoolOptions};
use tokio::net::TcpListener;

const ROUND: Duration = Duration::from_secs(2);
const ROUNDS: usize = 3;
const MOST_IN_FLIGHT: u32 = 32;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Case {
    Plain,
    Outbox,
    Inbox,
    StepGuard,
    PlainOverHttp,
    Layer,
    ProxyWithNoKey,
    Proxy,
}
use Case::*;

/// Each with the case that it is compared to.
const CASES: [(Case, Case); 8] = [
    (Plain, Plain),
    (Outbox, Plain),
    (Inbox, Plain),
    (StepGuard, Plain),
    (PlainOverHttp, PlainOverHttp),
    (Layer, PlainOverHttp),
    (ProxyWithNoKey, PlainOverHttp),
    (Proxy, PlainOverHttp),
];

async fn effect(tx: &mut PgConnection) -> Result<(), Error> {
    Ok(sqlx::query("INSERT INTO effects DEFAULT VALUES").execute(tx).await.map(drop)?)
}

async fn transact(pool: &PgPool, case: Case, id: String) -> Result<(), Error> {
    let mut tx = pool.begin().await?;
    match case {
        Inbox => _ = estorno::once(&mut tx, "bench", &id, effect).await?,
        StepGuard => {
            let call = SagaCall::new(id, Phase::Action, ());
            _ = estorno::guard_step(&mut tx, &call, async |tx| effect(tx).await.and(Reply::done(&())))
                .await?;
        }
        _ => effect(&mut tx).await?,
    }
    if case == Outbox {
        estorno::emit(&mut tx, Event::json("bench", &"x".repeat(198))?).await?;
    }
    Ok(tx.commit().await?)
}

struct Bench {
    pool: PgPool,
    client: HttpClient,
    service: String,
    proxy: String,
}

impl Bench {
    async fn once(&self, case: Case) {
        let id = uuid::Uuid::new_v4().to_string();
        let url = match case {
            Plain | Outbox | Inbox | StepGuard => return transact(&self.pool, case, id).await.unwrap(),
            PlainOverHttp => format!("http://{}/plain", self.service),
            Layer => format!("http://{}/layered", self.service),
            ProxyWithNoKey | Proxy => format!("http://{}/plain", self.proxy),
        };
        let headers =
            matches!(case, Layer | Proxy).then(|| ("idempotency-key".to_owned(), id)).into_iter().collect();
        let request = Request {
            method: axum::http::Method::POST,
            url,
            headers,
            body: "{}".into(),
            timeout: ROUND * 10,
        };
        let outcome = self.client.send(request, 1024).await;
        assert!(matches!(&outcome, Outcome::Answered(answer) if answer.status == 200), "{outcome:?}");
    }

    /// Effects so far, and transactions that have written.
    async fn counts(&self) -> (i64, i64) {
        let counts = "SELECT count(*), pg_snapshot_xmax(pg_current_snapshot())::text::bigint FROM effects";
        sqlx::query_as(counts).fetch_one(&self.pool).await.unwrap()
    }

    /// Operations a second, and commits for each.
    async fn round(&self, case: Case, in_flight: u32) -> (f64, f64) {
        let (before, started) = (self.counts().await, Instant::now());
        let worker = async |_| {
            let mut done = 0;
            while started.elapsed() < ROUND {
                self.once(case).await;
                done += 1;
            }
            done
        };
        let done: i64 = join_all((0..in_flight).map(worker)).await.iter().sum();
        let (took, after) = (started.elapsed(), self.counts().await);
        assert_eq!(after.0 - before.0, done, "every operation must have had its effect");
        (done as f64 / took.as_secs_f64(), (after.1 - before.1) as f64 / done as f64)
    }

    async fn report(&self, in_flight: u32) {
        // The cases take turns, so that a slow spell of the machine falls on all of them.
        let mut rounds = CASES.map(|_| Vec::new());
        for _ in 0..ROUNDS {
            for ((case, _), rounds) in CASES.iter().zip(&mut rounds) {
                rounds.push(self.round(*case, in_flight).await);
            }
        }
        let medians =
            rounds.map(|mut rounds| *rounds.select_nth_unstable_by(ROUNDS / 2, |a, b| a.0.total_cmp(&b.0)).1);
        println!(
            "\n{in_flight} in flight\n{:16}{:>12}{:>8}{:>14}",
            "case", "a second", "ratio", "commits each"
        );
        for ((case, baseline), (rate, commits)) in CASES.iter().zip(medians) {
            println!(
                "{:16}{rate:12.0}{:8.2}{commits:14.2}",
                format!("{case:?}"),
                rate / medians[*baseline as usize].0
            );
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = std::env::var("ESTORNO_TEST_POSTGRES").map_err(|_| "run this through scripts/with-postgres")?;
    let pool = PgPoolOptions::new().max_connections(MOST_IN_FLIGHT).connect(&url).await?;
    sqlx::query("CREATE TABLE effects (id bigserial PRIMARY KEY)").execute(&pool).await?;

    let layered =
        post(async |mut tx: Tx<Postgres>| effect(&mut tx).await).layer(IdempotencyLayer::new(pool.clone()));
    let plain = post(async |State(pool): State<PgPool>| transact(&pool, Plain, String::new()).await);
    let router = Router::new().route("/plain", plain).route("/layered", layered).with_state(pool.clone());
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let (service, proxy) = (listener.local_addr()?, TcpListener::bind("127.0.0.1:0").await?.local_addr()?);
    tokio::spawn(axum::serve(listener, router).into_future());

    let config = format!("database = '{url}'\n[[proxy]]\nlisten = '{proxy}'\nupstream = 'http://{service}'");
    let engine = Engine::from_toml(&config).await?;
    engine.migrate().await?;
    tokio::spawn(async move { engine.run(std::future::pending()).await.unwrap() });

    let bench =
        Bench { pool, client: HttpClient::default(), service: service.to_string(), proxy: proxy.to_string() };
    bench.round(Plain, MOST_IN_FLIGHT).await;
    bench.report(1).await;
    bench.report(MOST_IN_FLIGHT).await;
    Ok(())
}
