//! Sagas whose steps are Rust functions.

use std::sync::{Arc, Mutex};

use estorno::{
    Answer, Engine,
    sagas::{Context, Saga, Step, StepError},
};
use serde::{Deserialize, de::DeserializeOwned};
use tokio_util::sync::CancellationToken;

use crate::{sagas::states, support::*};

on_every_database!(a_rust_saga_is_started_shown_and_repaired_like_any_other);

#[derive(Deserialize)]
struct Order {
    cents: i64,
}

type Log = Arc<Mutex<Vec<String>>>;

/// Its charge refuses 0 cents, and panics at 13.
fn order(log: &Log) -> Saga<Order> {
    let (released, refunded) = (log.clone(), log.clone());
    let reserve = async |context: Context<Order>| Ok(context.item::<String>()?.to_uppercase());
    let release = move |_, hold: Option<String>| {
        released.lock().unwrap().push(format!("release {hold:?}"));
        async { Ok(()) }
    };
    let charge = async |context: Context<Order>| match context.input.cents {
        0 => Err(StepError::refused("nothing to charge")),
        13 => panic!("unlucky"),
        cents => Ok((cents, context.output::<Vec<String>>("reserve")?)),
    };
    let refund = move |_, charge| {
        refunded.lock().unwrap().push(format!("refund {charge:?}"));
        async { Ok(()) }
    };
    Saga::new("order")
        .step(Step::new("reserve", reserve).for_each("['a']").compensate(release))
        .step(Step::new("charge", charge).attempts(2).compensate(refund))
        .step(Step::from_toml("name = 'packed'\nsignal = 'packed'").unwrap())
        .output("steps.charge")
}

async fn embed<I>(project: &Project, saga: Saga<I>) -> impl AsyncFnOnce() + use<I> {
    let engine =
        Engine::from_file(project.folder().join("estorno.toml")).await.unwrap().with_saga(saga).unwrap();
    let stop = CancellationToken::new();
    let running = tokio::spawn({
        let stop = stop.clone();
        async move { engine.run(stop.cancelled()).await }
    });
    async move || {
        stop.cancel();
        running.await.unwrap().unwrap();
    }
}

async fn a_rust_saga_is_started_shown_and_repaired_like_any_other(database: Database) {
    let ((project, _), log) = (Project::new(database, "").await, Log::default());
    let stop = embed(&project, order(&log)).await;
    eventually("it is published", async || project.estorno("sagas graph order").await.status == 0).await;
    let start = async |id: &str, input: &str| {
        project.json(&format!("sagas start order {id} --input '{input}' --wait 60s")).await
    };
    assert_eq!(
        states(&start("free", r#"{"cents": 0}"#).await),
        ["compensated", "compensated", "refused", "pending"]
    );
    assert_has(&start("unlucky", r#"{"cents": 13}"#).await["cause"], "panicked");
    assert_has(&start("odd", "[]").await["cause"], "not what the function takes");
    assert_eq!(*log.lock().unwrap(), ["release Some(\"A\")", "refund None", "release Some(\"A\")"]);

    project.estorno(r#"sagas start order paid --input '{"cents": 5}'"#).await.ok();
    stop().await;
    project.estorno("status").await.fails(1, "No running process has the Rust code of 1 saga");
    project.estorno("sagas signal order paid packed").await.ok();
    let stop = embed(&project, order(&log)).await;
    assert_eq!(start("paid", r#"{"cents": 5}"#).await["output"], serde_json::json!([5, ["A"]]));
    stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_without_the_code_takes_starts_and_leaves_the_calls_to_one_that_has_it() {
    let ((project, app), log) = (Project::new(Database::new(Kind::Postgres).await, "").await, Log::default());
    let node = project.start().await;
    app.run(r#"SELECT estorno.saga_start('order', 'sql', '{"cents": 5}')"#).await;
    node.wait_for("sql", "/stuck", true).await;
    assert!(node.post("/v1/sagas/order/sql/signals/packed", "").await.status == 202);
    let stop = embed(&project, order(&log)).await;
    assert_eq!(node.ended("sql").await["state"], "completed");
    let saga = node.put("order/api?wait=60s", r#"{"cents": 0}"#).await.json();
    assert_eq!(
        (&saga["steps"][0]["attempts"], &saga["cause"]),
        (&1.into(), &"step `charge`: nothing to charge".into())
    );
    stop().await;

    let engine = Engine::from_toml("database = 'sqlite://unused.db'").await.unwrap();
    let careless = Saga::new("a").step(Step::new("b", async |_: Context<()>| Ok(())));
    assert_has(engine.with_saga(careless).err().unwrap(), "the step `b` cannot be undone");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_input_that_a_new_version_cannot_read_leaves_a_step_in_doubt() {
    fn version<I: DeserializeOwned + Send + 'static>() -> Saga<I> {
        let charge = Step::new("charge", async |_| Err::<(), _>(StepError::failed("the answer was lost")));
        let pause = std::time::Duration::from_millis(100);
        let charge = charge.refusal_is_final().attempts(10_000).backoff(pause, pause);
        Saga::new("order").step(charge.compensate(async |_, _| Ok(())))
    }
    let (project, _) = Project::new(Database::new(Kind::Sqlite).await, "").await;
    let fails_with = async |cause: &str| {
        let saga = project.json("sagas show order 1").await;
        saga["steps"][0]["error"].as_str().is_some_and(|error| error.contains(cause))
    };
    let stop = embed(&project, version::<serde_json::Value>()).await;
    eventually("it is published", async || project.estorno("sagas graph order").await.status == 0).await;
    project.estorno("sagas start order 1").await.ok();
    eventually("the charge is in doubt", async || fails_with("the answer was lost").await).await;
    stop().await;

    let stop = embed(&project, version::<Order>()).await;
    eventually("the new version tries", async || fails_with("not what the function takes").await).await;
    stop().await;
    let saga = project.json("sagas show order 1").await;
    assert_eq!((&saga["state"], &saga["steps"][0]["in_doubt"]), (&"running".into(), &true.into()));
}

#[test]
fn a_compensation_can_return_the_guards_answer_that_nothing_was_done() {
    let nothing_to_undo = || Answer::done(&serde_json::json!({})).unwrap();
    nothing_to_undo().into_result::<()>().unwrap();
    assert_eq!(nothing_to_undo().into_result::<serde_json::Value>().unwrap(), serde_json::json!({}));
    assert!(nothing_to_undo().into_result::<i64>().is_err());
}
