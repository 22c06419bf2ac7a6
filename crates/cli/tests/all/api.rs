//! The HTTP API's answers to repeats and bad requests.

use futures_util::future::join_all;

use crate::{
    sagas::{order, shop},
    support::*,
};

on_every_database!(concurrent_puts_of_one_id_are_one_saga, a_bad_request_gets_a_problem_that_names_the_cause);

async fn concurrent_puts_of_one_id_are_one_saga(database: Database) {
    let endpoint = Endpoint::accepting();
    let (project, _) = shop(database, &endpoint, &order("")).await;
    let node = project.start().await;
    let inputs = [r#"{"a": 1, "b": 2}"#, r#"{"b":2,"a":1}"#];
    let answers = join_all((0..50).map(|copy| node.put("order/1?wait=60s", inputs[copy % 2]))).await;
    assert!(answers.iter().all(|answer| answer.status == 200), "{answers:?}");
    assert_eq!(endpoint.paths(), ["/reserve", "/charge", "/ship"]);
    node.put("order/1", r#"{"a": 2}"#).await.assert_problem(422, "another input");
}

async fn a_bad_request_gets_a_problem_that_names_the_cause(database: Database) {
    let endpoint = Endpoint::accepting();
    let (project, _) = shop(database, &endpoint, &order("")).await;
    let node = project.start().await;
    node.put("order/1", "{oops").await.assert_problem(400, "not JSON");
    node.put("order/1", "[".repeat(100_000)).await.assert_problem(400, "limit of 127 levels");
    node.put("order/1", " ".repeat(2 << 20)).await.assert_problem(413, "over the limit");
    node.put("order/1?wait=soon", "{}").await.assert_problem(400, "`wait` is not a duration");
    node.put("order/1?wait=1h", "{}").await.assert_problem(400, "at most");
    node.get("/v1/routes?state=down").await.assert_problem(400, "unknown field `state`");
    node.put("order/a%00b", "{}").await.assert_problem(400, "control characters");
    node.put(&format!("order/{}", "x".repeat(256)), "{}").await.assert_problem(400, "255 bytes");
    node.put("ordre/1", "{}").await.assert_problem(404, "did you mean `order`");
    node.get("/v1/sagas/order/1").await.assert_problem(404, "no saga");
    node.get("/v2").await.assert_problem(404, "nothing at this path");
    request("POST", &format!("{}/v1/sagas/order/1", node.url), &[], "{}").await.assert_problem(405, "method");
    assert!(endpoint.calls().is_empty());
}
