//! What a destination gets, and what happens when it fails.

use std::time::Duration;

use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::support::*;

on_every_capture!(
    an_event_travels_as_a_signed_cloud_event,
    stdout_prints_one_cloud_event_a_line,
    a_hanging_key_and_a_broken_route_hold_nothing_else,
    an_event_does_not_overtake_one_that_failed_or_timed_out,
    a_held_event_still_holds_its_key_after_a_crash,
    a_few_failing_keys_with_a_long_backlog_hide_no_healthy_one,
    accents_reach_a_header_and_a_secret_url_reaches_no_error,
    an_outage_parks_nothing_and_copies_nothing_aside,
    retry_after_is_honoured_and_a_redirect_is_not_followed,
    a_graceful_stop_waits_for_the_answer_and_repeats_nothing,
    retention_deletes_delivered_events_and_keeps_parked_ones,
);

const SECRET: &str = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw";

async fn an_event_travels_as_a_signed_cloud_event(database: Database) {
    let endpoint = Endpoint::accepting();
    let route = format!(
        "service = 'shop'\n[[route]]\nname = 'main'\nto = '{}/in?a=1'\nsecret = '${{SECRET}}'
         headers = {{ X-Tenant = '{{{{ event.payload.tenant }}}}' }}",
        endpoint.url
    );
    let (mut project, app) = Project::new(database, &route).await;
    project.environment.push(("SECRET", SECRET.into()));
    let payload = "{ \"tenant\":\"t1\",\r\n \"preço\": 1.10 }";
    app.run(&format!(
        "INSERT INTO estorno.outbox (id, topic, key, type, headers, correlation_id, causation_id, payload)
         VALUES ('e1', 'orders', 'ação 1', 'OrderCreated', '{{\"X-Trace\": \"abc\"}}', 'c1', 'e0', '{payload}')"
    ))
    .await;
    let _node = project.start().await;
    let call = &endpoint.wait_for_calls(1).await[0];
    assert_eq!(
        (call.method.as_str(), call.path.as_str(), &call.body[..]),
        ("POST", "/in?a=1", payload.as_bytes())
    );
    for (name, value) in [
        ("ce-specversion", "1.0"),
        ("ce-id", "e1"),
        ("ce-source", "shop"),
        ("ce-type", "OrderCreated"),
        ("ce-topic", "orders"),
        ("ce-partitionkey", "a%C3%A7%C3%A3o%201"),
        ("ce-correlationid", "c1"),
        ("ce-causationid", "e0"),
        ("content-type", "application/json"),
        ("idempotency-key", "e1"),
        ("x-trace", "abc"),
        ("x-tenant", "t1"),
    ] {
        assert_eq!(call.header(name), value, "{name}");
    }
    call.header("ce-time").parse::<jiff::Timestamp>().unwrap();
    let verifier = standardwebhooks::Webhook::new(SECRET).unwrap();
    verifier.verify(&call.body, &call.headers).unwrap();
    assert!(verifier.verify(b"{}", &call.headers).is_err());
}

async fn stdout_prints_one_cloud_event_a_line(database: Database) {
    let bytes = if database.kind == Kind::Postgres { r"'\xff00'" } else { "x'ff00'" };
    let (project, app) = Project::routing_to(database, "stdout:", "concurrency = 1").await;
    app.run(&format!(
        "INSERT INTO estorno.outbox (topic) VALUES ('bare');
         INSERT INTO estorno.outbox (topic, payload_bytes) VALUES ('binary', {bytes});
         INSERT INTO estorno.outbox (topic, payload) VALUES ('json', '{{\n\"a\": 1}}')"
    ))
    .await;
    let node = project.start().await;
    project.wait_until_drained().await;
    let lines: Vec<Value> = node.stdout().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(lines[0]["id"].as_str().unwrap().parse::<uuid::Uuid>().unwrap().get_version_num(), 4);
    assert_eq!((&lines[0]["type"], &lines[0]["correlationid"]), (&json!("bare"), &lines[0]["id"]));
    assert_eq!(lines[0].get("data"), None);
    assert_eq!((&lines[1]["data_base64"], &lines[2]["data"]), (&json!("/wA="), &json!({"a": 1})));
}

async fn a_hanging_key_and_a_broken_route_hold_nothing_else(database: Database) {
    let endpoint = Endpoint::new(|call| if call.key() == "stuck" { Reply::Never } else { Reply::OK });
    let broken = Endpoint::down();
    let settings = format!("timeout = '1h'\n[[route]]\nname = 'broken'\nto = '{}'", broken.url);
    let (project, app) = Project::routing_to(database, &endpoint.url, &settings).await;
    let _node = project.start().await;
    app.emit("hangs", "stuck").await;
    app.emit("behind", "stuck").await;
    app.emit_many("e", 200, 10).await;
    endpoint.wait_for_calls(201).await;
    assert!(!endpoint.ids().contains(&"behind".into()));
    eventually("status shows the outage", async || project.estorno("status").await.status == 1).await;
    project.estorno("status").await.fails(1, "The route `broken` is down: cannot connect");
}

async fn an_event_does_not_overtake_one_that_failed_or_timed_out(database: Database) {
    let mut replies = [Reply::Status(500), Reply::Never, Reply::Status(400), Reply::Lost].into_iter();
    let endpoint = Endpoint::new(move |_| replies.next().unwrap_or(Reply::OK));
    let (project, app) =
        Project::routing_to(database, &endpoint.url, "timeout = '1s'\nretry.backoff = '10ms'").await;
    app.emit_many("e", 2, 1).await;
    let _node = project.start().await;
    endpoint.wait_for_event("e2").await;
    assert_eq!(endpoint.ids(), ["e1", "e1", "e1", "e1", "e1", "e2"]);
}

async fn a_held_event_still_holds_its_key_after_a_crash(database: Database) {
    let endpoint = Endpoint::new(|call| if call.id() == "first" { Reply::Status(400) } else { Reply::OK });
    let settings = "retry = { attempts = 100000, backoff = '50ms', max_backoff = '50ms' }";
    let (project, app) = Project::routing_to(database, &endpoint.url, settings).await;
    app.emit("first", "k").await;
    let node = project.start().await;
    project.wait_for_state("held", 1).await;
    node.kill().await;

    app.emit("second", "k").await;
    app.emit("other", "other").await;
    let _node = project.start().await;
    project.wait_for_state("waiting", 1).await;
    endpoint.wait_for_event("other").await;
    assert!(!endpoint.ids().contains(&"second".into()));
    endpoint.answer(|_| Reply::OK);
    endpoint.wait_for_event("second").await;
}

async fn a_few_failing_keys_with_a_long_backlog_hide_no_healthy_one(database: Database) {
    let endpoint = Endpoint::new(|call| if call.id() == "healthy" { Reply::OK } else { Reply::Status(500) });
    let (project, app) =
        Project::routing_to(database, &endpoint.url, "retry = { attempts = 3, backoff = '10ms' }").await;
    app.emit_many("e", 20_000, 3).await;
    app.emit("healthy", "other").await;
    let _node = project.start().await;
    endpoint.wait_for_event("healthy").await;
    project.wait_for_state("parked", 3).await;
}

async fn accents_reach_a_header_and_a_secret_url_reaches_no_error(database: Database) {
    let endpoint = Endpoint::new(|call| Reply::Body(400, format!("Cannot POST {}", call.path)));
    let settings = "retry.attempts = 1\nheaders.X-Key = '{{ event.key }}'";
    let (mut project, app) =
        Project::routing_to(database, &format!("{}/${{TOKEN}}", endpoint.url), settings).await;
    project.environment.push(("TOKEN", "hunter2hunter2".into()));
    app.emit("only", "José").await;
    let _node = project.start().await;
    assert_has(&project.wait_for_state("parked", 1).await[0]["error"], "Cannot POST /${TOKEN}");
    assert_eq!(endpoint.calls()[0].headers["x-key"].as_bytes(), "José".as_bytes());
}

async fn an_outage_parks_nothing_and_copies_nothing_aside(database: Database) {
    let mut endpoint = Endpoint::down();
    let settings = "retry = { attempts = 2, backoff = '10ms', max_backoff = '20ms' }";
    let (project, app) = Project::routing_to(database, &endpoint.url, settings).await;
    app.emit_many("e", 2000, 500).await;
    let mut node = project.start().await;
    node.wait_for_log("is down: cannot connect").await;
    endpoint.answer(|_| Reply::Status(503));
    endpoint.listen();
    let probes = endpoint.wait_for_calls(100).await;
    assert!(probes[99].at - probes[0].at > Duration::from_millis(200), "it was not probed gently");
    let route = &project.json("routes list").await[0];
    assert_eq!((&route["pending"], &route["parked"]), (&json!(2000), &json!(0)), "{route}");
    assert_has(&route["error"], "503");
    assert!(node.log().lines().count() < 20);

    endpoint.answer(|_| Reply::OK);
    project.wait_until_drained().await;
    assert_eq!(endpoint.ids().into_iter().collect::<std::collections::HashSet<_>>().len(), 2000);
    project.estorno("status").await.ok();
}

async fn retry_after_is_honoured_and_a_redirect_is_not_followed(database: Database) {
    let mut replies =
        [Reply::Header(429, "retry-after", "1".into()), Reply::Header(307, "location", "/elsewhere".into())]
            .into_iter();
    let endpoint = Endpoint::new(move |_| replies.next().unwrap_or(Reply::OK));
    let (project, app) = Project::routing_to(database, &endpoint.url, "retry.backoff = '1ms'").await;
    app.emit("only", "k").await;
    let _node = project.start().await;
    let calls = endpoint.wait_for_calls(3).await;
    assert!(calls[1].at - calls[0].at >= Duration::from_millis(990));
    assert_eq!(endpoint.paths(), ["/", "/", "/"]);
}

async fn a_graceful_stop_waits_for_the_answer_and_repeats_nothing(database: Database) {
    let gate = CancellationToken::new();
    let slow = Reply::After(gate.clone(), Reply::OK.into());
    let endpoint = Endpoint::new(move |_| slow.clone());
    let (project, app) = Project::routing_to(database, &endpoint.url, "").await;
    app.emit_many("e", 2, 1).await;
    let mut node = project.start().await;
    endpoint.wait_for_calls(1).await;
    node.signal("TERM").await;
    node.wait_for_log("stopping").await;
    gate.cancel();
    node.exits_cleanly().await;
    let _node = project.start().await;
    endpoint.wait_for_event("e2").await;
    assert_eq!(endpoint.ids(), ["e1", "e2"]);
}

async fn retention_deletes_delivered_events_and_keeps_parked_ones(database: Database) {
    let endpoint = Endpoint::new(|call| if call.id() == "bad" { Reply::Status(400) } else { Reply::OK });
    let settings = "retry.attempts = 1\n[outbox]\nretention = '0s'";
    let (project, app) = Project::routing_to(database, &endpoint.url, settings).await;
    for (id, key) in [("bad", "a"), ("behind", "a"), ("good", "b")] {
        app.emit(id, key).await;
    }
    let _node = project.start().await;
    let left = "SELECT id FROM estorno.outbox ORDER BY seq";
    eventually("the delivered event is purged", async || app.column(left).await.len() < 3).await;
    assert_eq!(app.column(left).await, ["bad", "behind"]);
}
