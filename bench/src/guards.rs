//! The cost of each guard against the same transaction without it.

use std::time::{Duration, Instant};

use axum::{Router, extract::State, routing::post};
use estorno::{
    Answer, Error, Event, Phase, SagaCall,
    axum::{IdempotencyLayer, Tx},
};
use futures_util::future::join_all;
use sqlx::{PgConnection, PgPool, Postgres, postgres::PgPoolOptions};
use tokio::net::TcpListener;

use crate::{
    figures::in_turns,
    http::try_send,
    site::{Site, Store},
};

const SERVICE: &str = "127.0.0.1:3000";
const PROXY: &str = "127.0.0.1:3001";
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
            _ = estorno::guard_step(&mut tx, &call, async |tx| effect(tx).await.and(Answer::done(&())))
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
}

impl Bench {
    async fn once(&self, case: Case) {
        let id = uuid::Uuid::new_v4().to_string();
        let url = match case {
            Plain | Outbox | Inbox | StepGuard => return transact(&self.pool, case, id).await.unwrap(),
            PlainOverHttp => format!("http://{SERVICE}/plain"),
            Layer => format!("http://{SERVICE}/layered"),
            ProxyWithNoKey | Proxy => format!("http://{PROXY}/plain"),
        };
        try_send("POST", &url, matches!(case, Layer | Proxy).then_some(id), "{}".into()).await.unwrap();
    }

    async fn effects(&self) -> i64 {
        sqlx::query_scalar("SELECT count(*) FROM effects").fetch_one(&self.pool).await.unwrap()
    }

    /// Operations a second.
    async fn round(&self, case: Case, in_flight: u32) -> f64 {
        let (before, started) = (self.effects().await, Instant::now());
        let worker = async |_| {
            let mut done = 0;
            while started.elapsed() < ROUND {
                self.once(case).await;
                done += 1;
            }
            done
        };
        let done: i64 = join_all((0..in_flight).map(worker)).await.iter().sum();
        let took = started.elapsed();
        assert_eq!(self.effects().await - before, done, "every operation must have had its effect");
        done as f64 / took.as_secs_f64()
    }
}

pub async fn cost() {
    let site =
        Site::new(Store::Postgres, &format!("[[proxy]]\nlisten = '{PROXY}'\nupstream = 'http://{SERVICE}'"));
    site.run("CREATE TABLE effects (id bigserial PRIMARY KEY)").await;
    let pool = PgPoolOptions::new().max_connections(MOST_IN_FLIGHT).connect(&site.url).await.unwrap();
    let layered =
        post(async |mut tx: Tx<Postgres>| effect(&mut tx).await).layer(IdempotencyLayer::new(pool.clone()));
    let plain = post(async |State(pool): State<PgPool>| transact(&pool, Plain, String::new()).await);
    let router = Router::new().route("/plain", plain).route("/layered", layered).with_state(pool.clone());
    tokio::spawn(axum::serve(TcpListener::bind(SERVICE).await.unwrap(), router).into_future());

    let (bench, _proxy, mut paces) = (Bench { pool }, site.start(0).await, Vec::<[_; 8]>::new());
    bench.round(Plain, MOST_IN_FLIGHT).await;
    for in_flight in [1, MOST_IN_FLIGHT] {
        paces.push(in_turns(ROUNDS, async |case| bench.round(CASES[case].0, in_flight).await).await);
    }
    println!("| Case | A second, 1 in flight | Ratio | A second, 32 in flight | Ratio |");
    for (case, baseline) in CASES {
        let cells = paces.iter().map(|paces| {
            let pace = paces[case as usize];
            format!(" {pace:.0} | {:.2} |", pace / paces[baseline as usize])
        });
        println!("| {case:?} |{}", String::from_iter(cells));
    }
}
