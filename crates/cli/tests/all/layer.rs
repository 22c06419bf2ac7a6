//! The idempotency layer, behind a real HTTP server.

use std::time::Duration;

use axum::{Extension, Router, extract::Path, http::StatusCode, routing::post};
use estorno::{
    Event,
    axum::{IdempotencyLayer, Tx},
};
use futures_util::future::join_all;
use tokio::{net::TcpListener, sync::Semaphore};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    guards::with_effects,
    library::{mysql_pool, postgres_pool, sqlite_pool},
    support::*,
};

on_every_database!(
    a_hundred_concurrent_copies_of_a_request_have_one_effect,
    the_status_decides_what_commits_and_what_is_replayed,
    a_repeat_is_refused_while_the_first_runs,
    a_key_belongs_to_one_caller_and_one_request,
    a_bad_key_or_body_is_refused_and_a_large_answer_runs_once,
    a_caller_that_hangs_up_leaves_no_transaction_open,
);

pub async fn serve(router: Router) -> (String, AbortOnDropHandle<std::io::Result<()>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    (url, AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, router).into_future())))
}

struct Gate {
    entered: Semaphore,
    open: Semaphore,
}

/// Emits an event, and then answers as the path says.
async fn handle<DB: sqlx::Database>(
    Path(wish): Path<String>,
    Extension(gate): Extension<std::sync::Arc<Gate>>,
    mut tx: Tx<DB>,
) -> Result<(StatusCode, [(&'static str, String); 1], Vec<u8>), estorno::Error>
where
    Tx<DB>: estorno::Transaction,
{
    let id = estorno::emit(&mut tx, Event::new(&wish)).await?;
    if wish == "wait" {
        gate.entered.add_permits(1);
        gate.open.acquire().await.unwrap().forget();
    }
    if wish == "ignore" {
        estorno::emit(&mut tx, Event::new("twin").id(&id)).await.unwrap_err();
    }
    assert_ne!(wish, "panic", "the handler was asked to panic");
    let body = if wish == "large" { vec![b'x'; 3 << 20] } else { [b"\xff\0", id.as_bytes()].concat() };
    Ok((wish.parse().unwrap_or(StatusCode::CREATED), [("location", id)], body))
}

pub struct Service {
    pub url: String,
    pub app: Session,
    router: Router,
    gate: std::sync::Arc<Gate>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
    database: Database,
}

impl Service {
    pub async fn new(database: Database, connections: u32) -> Self {
        let app = with_effects(&database).await;
        macro_rules! routes {
            ($db:ty, $pool:expr) => {{
                let (route, layer) =
                    (Router::new().route("/{wish}", post(handle::<$db>)), IdempotencyLayer::new($pool));
                let strict = layer.clone().require_key().scope_header("x-user".parse().unwrap()).max_body(10);
                let plain = route.clone().layer(layer);
                Router::new().nest("/a", plain.clone()).nest("/b", plain).nest("/strict", route.layer(strict))
            }};
        }
        let router = match database.kind {
            Kind::Postgres => routes!(sqlx::Postgres, postgres_pool(&database, connections).await),
            Kind::MySql | Kind::MariaDb => routes!(sqlx::MySql, mysql_pool(&database, connections).await),
            Kind::Sqlite => routes!(sqlx::Sqlite, sqlite_pool(&database, connections).await),
        };
        let gate = std::sync::Arc::new(Gate { entered: Semaphore::new(0), open: Semaphore::new(0) });
        let router = router.layer(Extension(gate.clone()));
        let (url, _server) = serve(router.clone()).await;
        Self { url, app, router, gate, _server, database }
    }

    async fn post(&self, path: &str, headers: &[(&str, &str)], body: &str) -> Answer {
        request("POST", &format!("{}{path}", self.url), headers, body.to_owned()).await
    }

    async fn keyed(&self, path: &str, key: &str) -> Answer {
        self.post(path, &[("idempotency-key", key)], "").await
    }

    pub async fn effects(&self) -> Vec<String> {
        self.app.column("SELECT topic FROM estorno.outbox ORDER BY seq").await
    }
}

async fn a_hundred_concurrent_copies_of_a_request_have_one_effect(database: Database) {
    let service = Service::new(database, 20).await;
    let answers = join_all((0..100).map(|_| service.keyed("/a/201", "k"))).await;
    let replay = service.keyed("/a/201", "\"k\"").await;
    assert!(replay.is_replay());
    assert_eq!(answers.iter().filter(|answer| answer.status == 201 && !answer.is_replay()).count(), 1);
    for answer in answers.iter().filter(|answer| answer.status != 409) {
        assert_eq!(
            (answer.status, &answer.body, &answer.headers["location"]),
            (201, &replay.body, &replay.headers["location"])
        );
    }
    assert_eq!(service.effects().await, ["201"]);
}

async fn the_status_decides_what_commits_and_what_is_replayed(database: Database) {
    let service = Service::new(database, 1).await;
    for (wish, status, is_replayed) in [
        ("303", 303, true),
        ("402", 402, true),
        ("401", 401, false),
        ("415", 415, false),
        ("500", 500, false),
        ("panic", 0, false),
    ] {
        let path = format!("/a/{wish}");
        let answers = [
            service.keyed(&path, wish).await,
            service.keyed(&path, wish).await,
            service.post(&path, &[], "").await,
        ];
        assert_eq!(
            answers.map(|answer| (answer.status, answer.is_replay())),
            [(status, false), (status, is_replayed), (status, false)]
        );
    }
    assert_eq!(service.effects().await, ["303", "303"]);
}

async fn a_repeat_is_refused_while_the_first_runs(database: Database) {
    let service = Service::new(database, 2).await;
    let repeat = async {
        service.gate.entered.acquire().await.unwrap().forget();
        let answer = service.keyed("/a/wait", "k").await;
        service.gate.open.add_permits(1);
        answer
    };
    let (first, repeat) = tokio::join!(service.keyed("/a/wait", "k"), repeat);
    repeat.assert_problem(409, "still running");
    assert_eq!((first.status, &repeat.headers["retry-after"]), (201, &"1".parse().unwrap()));
}

async fn a_key_belongs_to_one_caller_and_one_request(database: Database) {
    let service = Service::new(database, 1).await;
    let ana = [("idempotency-key", "k"), ("authorization", "Bearer ana-secret")];
    assert_eq!(service.post("/a/201?q", &ana, "1").await.status, 201);
    for (path, body) in [("/a/201?q", "2"), ("/a/201?r", "1"), ("/a/200?q", "1"), ("/b/201?q", "1")] {
        service.post(path, &ana, body).await.assert_problem(422, "another method, path, query or body");
    }
    assert!(!service.post("/a/201?q", &[ana[0], ("authorization", "Bearer bruno")], "1").await.is_replay());
    for (token, user, is_replayed) in [("old", "7", false), ("new", "7", true), ("new", "8", false)] {
        let answer =
            service.post("/strict/201", &[ana[0], ("authorization", token), ("x-user", user)], "").await;
        assert_eq!((answer.status, answer.is_replay()), (201, is_replayed));
    }
    assert!(
        !format!("{:?}", service.app.run("SELECT * FROM estorno.idempotency").await).contains("ana-secret")
    );
}

async fn a_bad_key_or_body_is_refused_and_a_large_answer_runs_once(database: Database) {
    let service = Service::new(database, 1).await;
    for (key, cause) in [("", "empty"), ("\"a", "stray quote"), ("ação", "ASCII"), (&"x".repeat(256), "255")]
    {
        service.keyed("/a/201", key).await.assert_problem(400, cause);
    }
    service.post("/strict/201", &[], "").await.assert_problem(400, "needs an Idempotency-Key");
    service
        .post("/strict/201", &[("idempotency-key", "k")], "12345678901")
        .await
        .assert_problem(413, "10 bytes");
    assert_eq!(service.keyed("/a/large", "k").await.body.len(), 3 << 20);
    service.keyed("/a/large", "k").await.assert_problem(201, "was not kept");
    assert_eq!(service.effects().await, ["large"]);
}

/// Drops a request after each number of polls in turn, which reaches every await from BEGIN to COMMIT.
async fn a_caller_that_hangs_up_leaves_no_transaction_open(database: Database) {
    use tower_service::Service as _;
    let service = Service::new(database, 1).await;
    let open =
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND state LIKE 'idle in%'";
    let mut cut_short = 0;
    for (round, polls) in (1..=12).cycle().take(48).enumerate() {
        let key = format!("k{round}");
        let request =
            http::Request::post("/a/201").header("idempotency-key", &key).body(axum::body::Body::empty());
        let mut answer = Box::pin(service.router.clone().call(request.unwrap()));
        let mut has_ended = false;
        for _ in 0..polls {
            tokio::time::sleep(Duration::from_millis(2)).await;
            has_ended = has_ended || futures_util::FutureExt::now_or_never(&mut answer).is_some();
        }
        drop(answer);
        cut_short += usize::from(!has_ended);
        match service.database.kind {
            Kind::Postgres => {
                eventually("no transaction is open", async || service.app.number(open).await == 0).await
            }
            // There the request runs on.
            Kind::MySql | Kind::MariaDb => {
                eventually("it has an answer", async || service.keyed("/a/201", &key).await.status != 409)
                    .await
            }
            Kind::Sqlite => _ = service.app.run("BEGIN; ROLLBACK").await,
        }
        assert_eq!(service.keyed("/a/201", &key).await.status, 201);
        assert_eq!(service.effects().await.len(), round + 1, "after {polls} polls");
    }
    assert!(cut_short > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_ignored_error_that_aborted_the_transaction_is_no_success() {
    let service = Service::new(Database::new(Kind::Postgres).await, 1).await;
    assert_eq!(
        [service.keyed("/a/ignore", "k").await.status, service.post("/a/ignore", &[], "").await.status],
        [500, 500]
    );
    assert!(service.effects().await.is_empty());
}
