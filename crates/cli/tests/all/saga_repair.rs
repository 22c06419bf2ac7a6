//! An operator's `retry`, `abort` and `resolve`.

use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::{sagas::*, support::*};

on_every_database!(
    an_abort_in_mid_step_still_runs_every_compensation_that_is_owed,
    a_repair_is_kept_for_a_node_that_is_not_running,
    stuck_sagas_are_resolved_and_retried_one_at_a_time_or_by_filter,
    a_long_timeline_has_every_attempt_and_goes_with_its_saga,
);

async fn an_abort_in_mid_step_still_runs_every_compensation_that_is_owed(database: Database) {
    let gate = CancellationToken::new();
    let endpoint = Endpoint::new(at("/charge", Reply::After(gate.clone(), Reply::OK.into())));
    let (project, _) = shop(database, &endpoint, &order("timeout = '1h'")).await;
    let node = project.start().await;
    node.put("order/1", "{}").await;
    endpoint.wait_for_calls(2).await;
    project.estorno("sagas abort order 1 --note 'the customer rang'").await.ok();
    assert_eq!(
        states(&node.wait_for("1", "/state", "compensating").await),
        ["compensating", "done", "running", "pending"]
    );
    gate.cancel();
    assert_eq!(node.ended("1").await["cause"], "aborted: the customer rang");
    assert_eq!(endpoint.paths(), ["/reserve", "/charge", "/refund", "/release"]);
    project.estorno("sagas abort order 1").await.fails(1, "has ended");
    node.post("/v1/sagas/order/1/abort", "").await.assert_problem(409, "has ended");
}

async fn a_repair_is_kept_for_a_node_that_is_not_running(database: Database) {
    let endpoint = Endpoint::new(at("/charge", Reply::Never));
    let (project, app) = shop(database, &endpoint, &order("timeout = '1h'")).await;
    let node = project.start().await;
    node.put("order/1", "{}").await;
    endpoint.wait_for_calls(2).await;
    app.start_saga("misspelt", "1", "{}").await.unwrap();
    node.kill().await;
    assert_has(project.estorno("sagas abort --state running").await.ok(), "pending");
    let node = project.start().await;
    assert_eq!(node.ended("1").await["state"], "compensated");
    assert_eq!(endpoint.paths(), ["/reserve", "/charge", "/refund", "/release"]);
    assert_eq!(node.get("/v1/sagas/misspelt/1?wait=60s").await.json()["state"], "compensated");
}

async fn stuck_sagas_are_resolved_and_retried_one_at_a_time_or_by_filter(database: Database) {
    let endpoint = Endpoint::new(at("/charge", Reply::Lost));
    let saga = order("retry = { backoff = '20ms', within = '10ms' }")
        .replace("/ship", "/ship/{{ steps.charge.id }}");
    let (project, _) = shop(database, &endpoint, &saga).await;
    let node = project.start().await;
    for id in ["paid", "unpaid", "refunded", "a", "b"] {
        node.put(&format!("order/{id}"), "{}").await;
        assert!(node.wait_for(id, "/stuck", true).await["steps"][1]["error"].is_string());
    }
    let wrong = [
        ("resolve order paid --step charge --as done", 2, "needs a note"),
        ("resolve order paid --step chrage --as done --note n", 1, "did you mean `charge`"),
        ("resolve order paid --step ship --as done --note n", 1, "has not begun"),
        ("resolve order paid --step reserve --as refused --note n", 1, "known to have taken effect"),
        ("resolve order paid --step charge --as compensated --note n", 1, "abort the saga first"),
        ("resolve order paid --step charge --as done --output '{' --note n", 2, "not JSON"),
        ("retry", 2, "or a filter"),
        ("retry order", 2, "or a filter"),
        ("retry order none", 1, "no such saga"),
    ];
    for (command, status, cause) in wrong {
        project.estorno(&format!("sagas {command}")).await.fails(status, cause);
    }
    project.estorno(r#"sagas resolve order paid --step charge --as done --output '{"id": 7}' --note 'in the dashboard'"#).await.ok();
    let paid = node.ended("paid").await;
    assert_eq!([&paid["state"], &paid["steps"][1]["error"]], [&json!("completed"), &json!(null)]);
    assert_eq!(endpoint.paths().last().unwrap(), "/ship/7");
    node.wait_for_history("paid", "in the dashboard").await;

    node.post("/v1/sagas/order/unpaid/resolve", r#"{"step": "charge", "as": "refused", "note": "n"}"#).await;
    assert_eq!(states(&node.ended("unpaid").await), ["compensated", "compensated", "refused", "pending"]);

    endpoint.answer(|call| {
        if call.path == "/refund" { Reply::Lost } else { Reply::Body(200, r#"{"id": 8}"#.into()) }
    });
    node.post("/v1/sagas/order/refunded/abort", "").await;
    node.wait_for_history("refunded", r#""phase":"compensate""#).await;
    project
        .estorno("sagas resolve order refunded --step charge --as compensated --note 'by hand'")
        .await
        .ok();
    assert_eq!(
        states(&node.ended("refunded").await),
        ["compensated", "compensated", "compensated", "pending"]
    );

    node.post("/v1/saga-repairs/retry", "").await.assert_problem(400, "choose the sagas");
    node.post("/v1/saga-repairs/retry?name=order&stuk=true", "").await.assert_problem(400, "stuk");
    let calls = endpoint.calls().len();
    project.estorno("sagas retry --stuck").await.fails(1, "may act twice");
    let receipts = node.post("/v1/saga-repairs/retry?stuck=true", "").await.json();
    assert_eq!((&receipts["items"][0]["result"], endpoint.calls().len()), (&json!("ignored"), calls));
    for id in ["a", "b"] {
        project.estorno(&format!("sagas retry order {id} --note 'it is back'")).await.ok();
    }
    assert_eq!(
        [&receipts["items"][0]["id"], &receipts["items"][1]["id"], &receipts["items"][2]],
        [&json!("b"), &json!("a"), &json!(null)]
    );
    for id in ["a", "b"] {
        assert_eq!(node.ended(id).await["state"], "completed");
    }
    project.estorno("status").await.ok();
}

async fn a_long_timeline_has_every_attempt_and_goes_with_its_saga(database: Database) {
    let endpoint = Endpoint::new(at("/charge", Reply::Status(503)));
    let (project, app) =
        shop(database, &endpoint, &order("retry = { attempts = 100, backoff = '1ms', max_backoff = '1ms' }"))
            .await;
    project.start().await.put("order/1?wait=60s", "{}").await;
    let history = project.json("sagas show order 1").await["history"].take();
    let attempts = history.as_array().unwrap().iter().filter(|entry| entry["what"] == "unknown");
    assert_eq!(
        Vec::from_iter(attempts.map(|entry| entry["attempt"].as_u64().unwrap())),
        Vec::from_iter(1..=100)
    );
    assert_eq!(app.number("SELECT count(*) FROM estorno.history").await, 3);
    project.configure("outbox.retention = '1ms'\nretention.sagas = '1ms'");
    project.estorno("purge").await.ok();
    assert_eq!(app.number("SELECT count(*) FROM estorno.history").await, 0);
}
