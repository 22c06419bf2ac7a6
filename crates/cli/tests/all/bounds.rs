//! Work is bounded in time and bytes, and costs no more than it changes. `bench/run stalls` has the figures.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_util::sync::CancellationToken;

use crate::{
    proxy::{address, proxied},
    sagas::{order, shop},
    support::*,
};

on_every_database!(items_and_large_outputs_stay_out_of_the_row_and_come_back_after_a_crash);

fn lines(count: usize) -> String {
    json!({"lines": Vec::from_iter((0..count).map(|sku| json!({"sku": sku})))}).to_string()
}

#[tokio::test(flavor = "multi_thread")]
async fn an_expression_past_its_budget_fails_its_own_saga_or_event_and_blocks_nothing() {
    let endpoint = Endpoint::accepting();
    let when = "when = 'input.lines.all(a, input.lines.exists_one(b, a.sku == b.sku))'";
    let saga = format!("[[step]]\nname = 'check'\nread_only = true\naction = '${{SHOP}}/check'\n{when}");
    let (mut project, app) = shop(Database::new(Kind::Postgres).await, &endpoint, &saga).await;
    project.environment.push(("TOKIO_WORKER_THREADS", "1".into()));
    let body = "body = 'event.payload.lines.map(line, event.payload)'";
    project.configure(&format!("[[route]]\nname = 'main'\nto = '{}'\n{body}", endpoint.url));
    let node = project.start().await;
    // The first of these is too slow for the node's own thread, and within the budget.
    app.start_sagas("long", 1, &lines(150)).await;
    assert_eq!(node.ended("long1").await["state"], "completed");
    app.start_sagas("huge", 1, &lines(4500)).await;
    for (id, count) in [("huge", 4500), ("long", 100), ("short", 2)] {
        app.run(&format!(
            "INSERT INTO estorno.outbox (id, topic, payload) VALUES ('{id}', 't', '{}')",
            lines(count)
        ))
        .await;
    }
    endpoint.wait_for_event("short").await;
    assert_eq!(node.put("order/short?wait=60s", lines(2)).await.json()["state"], "completed");
    assert_has(
        &node.wait_for("huge1", "/state", "compensated").await["cause"],
        "over its budget of 30000000 steps",
    );
    assert_has(&project.wait_for_state("parked", 1).await[0]["error"], "over its budget");
    endpoint.wait_for_event("long").await;
    assert!(!node.log().contains("lease ran out"));
}

async fn items_and_large_outputs_stay_out_of_the_row_and_come_back_after_a_crash(database: Database) {
    let text = "é".repeat(50_000);
    let large = Reply::Body(200, json!({"text": text}).to_string());
    let endpoint = Endpoint::new(move |call| match &*call.path {
        "/fetch" => large.clone(),
        "/ship" => Reply::Never,
        _ => Reply::Body(200, String::from_utf8_lossy(&call.body).into()),
    });
    let saga = "[[step]]\nname = 'fetch'\nread_only = true\naction = '${SHOP}/fetch'
        [[step]]\nname = 'each'\nread_only = true\nfor_each = 'input.lines'\naction = { url = '${SHOP}/each', body = 'input.lines[index].sku' }
        [[step]]\nname = 'ship'\nread_only = true\naction = '${SHOP}/ship'
        [[step]]\nname = 'sum'\nread_only = true\naction = { url = '${SHOP}/sum', body = '[steps.fetch.text, steps.each]' }";
    let (project, app) = shop(database, &endpoint, saga).await;
    let node = project.start().await;
    node.put("order/1", lines(300)).await;
    endpoint.wait_for_calls(302).await;
    assert!(app.number("SELECT length(progress) FROM estorno.sagas").await < 10_000);
    node.kill().await;
    endpoint.answer(|_| Reply::OK);
    let node = project.start().await;
    assert_eq!(node.ended("1").await["steps"][1]["items"][299]["output"], 299);
    assert_eq!(endpoint.paths()[302..], ["/ship", "/sum"]);
    assert_eq!(endpoint.calls()[303].body, json!([text, Vec::from_iter(0..300)]).to_string());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_small_chunked_body_counts_as_its_own_size() {
    let gate = CancellationToken::new();
    let slow = Reply::After(gate.clone(), Reply::OK.into());
    let endpoint = Endpoint::new(move |_| slow.clone());
    let (project, _) = proxied(Database::new(Kind::Sqlite).await, &endpoint.url, "").await;
    let node = project.start().await;
    let (proxy, mut callers) = (address(&node), Vec::new());
    for key in 0..300 {
        let mut caller = TcpStream::connect(&proxy).await.unwrap();
        let head = "POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\nConnection: close";
        caller
            .write_all(format!("{head}\r\nIdempotency-Key: {key}\r\n\r\n2\r\n{{}}\r\n").as_bytes())
            .await
            .unwrap();
        callers.push(caller);
    }
    for caller in &mut callers {
        caller.write_all(b"0\r\n\r\n").await.unwrap();
    }
    endpoint.wait_for_calls(300).await;
    gate.cancel();
    let status = async |mut caller: TcpStream| {
        let mut answer = String::new();
        caller.read_to_string(&mut answer).await.map(|_| answer[9..12].to_owned()).unwrap()
    };
    assert_eq!(join_all(callers.into_iter().map(status)).await, ["200"; 300]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_saga_whose_transaction_commits_long_after_its_start_is_found() {
    let endpoint = Endpoint::accepting();
    let (project, app) = shop(Database::new(Kind::Postgres).await, &endpoint, &order("")).await;
    let node = project.start().await;
    app.run("BEGIN").await;
    app.start_sagas("", 1, "{}").await;
    tokio::time::sleep(Duration::from_secs(4)).await;
    app.run("COMMIT").await;
    assert_eq!(node.ended("1").await["state"], "completed");
}
