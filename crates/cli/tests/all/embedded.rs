//! The embedded engine, calling a service that uses the extractors.

use std::{sync::Arc, time::Duration};

use axum::{Extension, Router, routing::post};
use estorno::{Engine, Message, Raw, SagaCall, axum::Verifier};
use estorno_protocol::signature::SigningKey;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::{layer::serve, support::*};

on_every_database!(the_engine_delivers_and_orchestrates_inside_the_process);

/// It reports what its extractors found.
fn service(seen: mpsc::UnboundedSender<String>) -> Router {
    let seen_too = seen.clone();
    let event = async move |Message { id, topic, key, correlation_id, payload, .. }: Message<Vec<u8>>| {
        seen.send(format!("{id}|{topic}|{key:?}|{correlation_id}|{payload:?}")).unwrap();
    };
    let step = async move |SagaCall { saga, saga_id, step, phase, body, .. }: SagaCall<Vec<u8>>| {
        seen_too.send(format!("{saga}|{saga_id}|{step}|{phase:?}|{body:?}")).unwrap();
        estorno::Answer::done("ok")
    };
    let raw = async |message: Message<Raw>| message.payload.0;
    Router::new().route("/event", post(event)).route("/step", post(step)).route("/raw", post(raw))
}

async fn the_engine_delivers_and_orchestrates_inside_the_process(database: Database) {
    // A test cannot set a variable in its own process, so the secret is one that cargo sets.
    let verifier = Verifier::new("the next secret").unwrap().or(env!("CARGO_PKG_NAME")).unwrap();
    let (sender, mut seen) = mpsc::unbounded_channel();
    let (url, _server) = serve(service(sender).layer(Extension(verifier))).await;
    let (project, secret) = (Project::empty(database), "secret = '${CARGO_PKG_NAME}'");
    project.configure(&format!(
        "[[route]]\nname = 'a'\nto = '{url}/event'\n{secret}\n[[route]]\nname = 'b'\nto = 'saga:order'"
    ));
    project.write(
        "sagas/order.toml",
        format!("{secret}\n[[step]]\nname = 'só'\npivot = true\naction = '{url}/step'"),
    );
    let config = project.folder().join("estorno.toml");
    let early = Engine::from_file(&config).await.unwrap();
    assert_has(early.run(std::future::pending()).await.unwrap_err(), "estorno migrate");
    drop(early);

    let (engine, stop) = (Arc::new(Engine::from_file(&config).await.unwrap()), CancellationToken::new());
    engine.migrate().await.unwrap();
    let (runner, stopped) = (engine.clone(), stop.clone());
    let running = tokio::spawn(async move { runner.run(stopped.cancelled()).await });
    let insert =
        "INSERT INTO estorno.outbox (id, topic, key, payload) VALUES ('nº 1%20', 'orders', 'a b', '[7]')";
    project.database.session().await.run(insert).await;
    let mut next = async || tokio::time::timeout(PATIENCE, seen.recv()).await.unwrap().unwrap();
    let mut both = [next().await, next().await];
    both.sort();
    assert_eq!(both, ["nº 1%20|orders|Some(\"a b\")|nº 1%20|[7]", "order|nº 1%20|só|Action|[7]"]);
    let saga = engine.saga("order", "nº 1%20", Duration::from_secs(60)).await.unwrap().unwrap();
    assert!(saga["state"] == "completed" && saga["steps"][0]["output"] == "ok", "{saga}");

    stop.cancel();
    running.await.unwrap().unwrap();
    assert_has(engine.run(async {}).await.unwrap_err(), "has run already");
    assert_has(Engine::from_toml("databse = 'x'").await.err().unwrap(), "did you mean `database`");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_extractors_refuse_what_is_unsigned_stale_altered_or_malformed() {
    let (sender, mut seen) = mpsc::unbounded_channel();
    let guarded = service(sender.clone()).layer(Extension(Verifier::new("secret").unwrap()));
    let open = service(sender.clone()).layer(Extension(Verifier::unsigned()));
    let (url, _server) = serve(guarded.nest("/open", open).nest("/forgotten", service(sender))).await;
    let send =
        async |path: &str, own: &[(&str, &str)], (secret, id, age): (&str, &str, i64), body: &'static str| {
            let signed = SigningKey::parse(secret).unwrap().headers(
                id,
                jiff::Timestamp::now().as_second() - age,
                body.as_bytes(),
            );
            let headers: Vec<_> =
                signed.iter().map(|(name, value)| (&**name, &**value)).chain(own.iter().copied()).collect();
            request("POST", &format!("{url}{path}"), &headers, body).await
        };
    let (event, right) = ([("ce-id", "e1")], ("secret", "e1", 0));
    request("POST", &format!("{url}/event"), &event, "[]").await.assert_problem(401, "not signed");
    send("/event", &event, ("other", "e1", 0), "[]").await.assert_problem(401, "does not match");
    send("/event", &event, ("secret", "e1", 600), "[]").await.assert_problem(401, "five minutes");
    send("/event", &[("ce-id", "e2")], right, "[]").await.assert_problem(401, "does not match");
    send("/event", &[], right, "[]").await.assert_problem(400, "ce-id is missing");
    send("/event", &event, right, "{}").await.assert_problem(400, "not the JSON");
    send("/forgotten/event", &event, right, "[]").await.assert_problem(500, "no Verifier");
    let call = |phase| [("saga-step-id", "s"), ("saga-phase", phase)];
    send("/step", &call("compensate"), ("secret", "s-action", 0), "[]")
        .await
        .assert_problem(401, "does not match");
    send("/step", &call("action"), ("secret", "s-action", 0), "{}").await.assert_problem(415, "not the JSON");
    assert!(seen.try_recv().is_err());
    assert_eq!(send("/raw", &event, right, "not JSON").await.body, "not JSON");
    assert_eq!(request("POST", &format!("{url}/open/event"), &event, "[]").await.status, 200);
    assert!(Verifier::new("").is_err());
}
