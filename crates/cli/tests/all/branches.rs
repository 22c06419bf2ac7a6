//! Steps side by side, over lists, and against an API that was not written for sagas.

use std::collections::BTreeSet;

use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::{sagas::*, support::*};

on_every_database!(
    a_failure_waits_for_the_branch_in_flight_and_undoes_in_reverse_order_of_dependency,
    each_item_is_guarded_and_undone_on_its_own_across_a_crash,
    a_stripe_style_api_needs_no_adapter,
);

fn step(name: &str, settings: &str) -> String {
    format!(
        "[[step]]\nname = '{name}'\naction = '${{SHOP}}/{name}'\ncompensate = '${{SHOP}}/undo-{name}'\n{settings}\n"
    )
}

async fn a_failure_waits_for_the_branch_in_flight_and_undoes_in_reverse_order_of_dependency(
    database: Database,
) {
    let (slow, failing) = (CancellationToken::new(), CancellationToken::new());
    let gates = (slow.clone(), failing.clone());
    let endpoint = Endpoint::new(move |call| match call.path.as_str() {
        "/slow" => Reply::After(gates.0.clone(), Reply::OK.into()),
        "/failing" => Reply::After(gates.1.clone(), Reply::Status(422).into()),
        _ => Reply::OK,
    });
    let saga = step("first", "")
        + &step("slow", "timeout = '1h'")
        + &step("failing", "after = ['first']\ntimeout = '1h'")
        + &step("last", "after = ['slow', 'failing']");
    let (project, _) = shop(database, &endpoint, &saga).await;
    let node = project.start().await;
    node.put("order/1", "{}").await;
    endpoint.wait_for_calls(3).await;
    failing.cancel();
    let saga = node.wait_for("1", "/state", "compensating").await;
    assert_eq!(states(&saga), ["compensating", "done", "running", "refused", "pending"]);
    slow.cancel();
    assert_eq!(node.ended("1").await["state"], "compensated");
    assert_eq!(endpoint.paths()[3..], ["/undo-slow", "/undo-first"]);
    assert_has(project.estorno("sagas graph order 1").await.ok(), "failing<br>refused");
    assert_has(project.estorno("sagas graph order").await.ok(), "s2 --> s3");
}

async fn each_item_is_guarded_and_undone_on_its_own_across_a_crash(database: Database) {
    let held = |call: &Call| Reply::Body(200, format!(r#"{{"hold": "h{}"}}"#, call.header("saga-item")));
    let endpoint = Endpoint::new(move |call| if call.body == "\"gone\"" { Reply::Never } else { held(call) });
    let saga = "output = 'steps.reserve.map(line, line.hold)'\n[[step]]\nname = 'reserve'\nfor_each = 'input.lines'\ntimeout = '1h'
        refusal_is_final = true\naction = '${SHOP}/reserve'\ncompensate = '${SHOP}/release/{{ item }}/{{ steps.reserve.hold }}'";
    let (project, _) = shop(database, &endpoint, saga).await;
    let node = project.start().await;
    node.put("order/1", r#"{"lines": ["a", "gone", "c"]}"#).await;
    node.wait_for("1", "/steps/0/items/0/state", "done").await;
    node.wait_for("1", "/steps/0/items/2/state", "done").await;
    endpoint.wait_for_calls(3).await;
    node.kill().await;

    endpoint.answer(move |call| if call.body == "\"gone\"" { Reply::Status(422) } else { held(call) });
    let node = project.start().await;
    assert_eq!(states(&node.ended("1").await), ["compensated", "compensated"]);
    let calls = endpoint.calls();
    assert_eq!(BTreeSet::from_iter(calls.iter().map(|call| call.header("saga-step-id"))).len(), 3);
    assert_eq!(
        BTreeSet::from_iter(calls[4..].iter().map(|call| &*call.path)),
        ["/release/a/h0", "/release/c/h2"].into()
    );

    let lines = |count: usize| json!({"lines": vec!["x"; count]}).to_string();
    let saga = node.put("order/most?wait=60s", lines(1000)).await.json();
    assert_eq!((&saga["output"][999], &saga["steps"][0]["attempts"]), (&json!("h999"), &json!(1000)));
    assert_eq!(node.wait_for_history("most", "reserve[999]").await.len(), 1000);
    assert_eq!(node.put("order/none?wait=60s", lines(0)).await.json()["output"], json!([]));
    assert_has(&node.put("order/more?wait=60s", lines(1001)).await.json()["cause"], "limit of 1000 items");
}

async fn a_stripe_style_api_needs_no_adapter(database: Database) {
    let mut charges =
        [Reply::Lost, Reply::Body(200, r#"{"id": "ch_1", "status": "succeeded"}"#.into())].into_iter();
    let endpoint = Endpoint::new(move |call| match call.path.as_str() {
        "/v1/charges" => charges.next().unwrap(),
        _ => Reply::Body(200, r#"{"status": "succeeded"}"#.into()),
    });
    let saga = r#"
        deadline = "3s"
        [[step]]
        name = "charge"
        refusal_is_final = true
        retry = { backoff = "1ms", within = "23h" }
        compensate = { url = "${SHOP}/v1/refunds", form = "{'charge': steps.charge.id}" }
        [step.action]
        url = "${SHOP}/v1/charges"
        headers = { Authorization = "Bearer ${CARGO_PKG_NAME}" }
        form = "{'amount': input.cents, 'metadata': {'order': saga.id}}"
        done_when = "response.body.status == 'succeeded'"
        [[step]]
        name = "picked"
        signal = "picked"
    "#;
    let (project, _) = shop(database, &endpoint, saga).await;
    let saga = project.start().await.put("order/7?wait=60s", r#"{"cents": 250}"#).await.json();
    assert_eq!((&saga["state"], &saga["cause"]), (&json!("compensated"), &json!("the deadline passed")));
    let [first, second, refund] = &endpoint.calls()[..] else { panic!("{:?}", endpoint.paths()) };
    assert_eq!([&first.body, &second.body], ["amount=250&metadata%5Border%5D=7"; 2]);
    assert_eq!(first.header("idempotency-key"), second.header("idempotency-key"));
    assert_eq!(
        (first.header("authorization"), &refund.body[..]),
        ("Bearer estorno-cli", &b"charge=ch_1"[..])
    );
}
