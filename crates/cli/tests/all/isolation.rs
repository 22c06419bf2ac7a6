//! A failure, a retry or a replay holds only its own work. `bench/run stalls` has the times.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::{
    consuming::{message, number, reading},
    sagas::{order, shop},
    support::*,
};

on_each!([failed: 500, unavailable: 502, throttled: 429, not_found: 404]
    a_healthy_key_passes_hundreds_that_fail_while_more_of_them_come);

on_every_capture!(
    a_new_key_passes_a_backlog_in_which_every_event_has_its_own_failing_key,
    an_event_that_blocks_in_an_outage_can_be_discarded_and_replayed,
    a_retry_and_a_pause_repeat_no_event_that_is_in_flight,
    a_replay_holds_the_live_events_of_its_own_keys_and_no_others,
);

on_each!([amqp: BrokerKind::Amqp, nats: BrokerKind::Nats] a_message_with_a_header_that_is_not_text_holds_nothing);

async fn a_healthy_key_passes_hundreds_that_fail_while_more_of_them_come(status: u16) {
    let endpoint =
        Endpoint::new(move |call| Reply::Status(if call.id() == "healthy" { 200 } else { status }));
    let kind = if status == 502 { Kind::Sqlite } else { Kind::Postgres };
    let (project, app) = Project::routing_to(Database::new(kind).await, &endpoint.url, "").await;
    app.emit_many("bad", 20_000, 500).await;
    app.emit("healthy", "good").await;
    for later in 0..100 {
        app.emit(&format!("later{later}"), &format!("later{later}")).await;
    }
    let _node = project.start().await;
    let calls = endpoint.wait_for_event("healthy").await;
    assert!(calls.iter().position(|call| call.id() == "healthy") < Some(1000));
}

async fn a_new_key_passes_a_backlog_in_which_every_event_has_its_own_failing_key(database: Database) {
    let endpoint = Endpoint::new(|call| Reply::Status(if call.key() == "good" { 200 } else { 503 }));
    let (project, app) = Project::routing_to(database, &endpoint.url, "").await;
    app.emit_many("bad", 10_000, 10_000).await;
    let _node = project.start().await;
    endpoint.wait_for_calls(1000).await;
    for id in ["first", "second", "third"] {
        app.emit(id, "good").await;
    }
    endpoint.wait_for_event("third").await;
    endpoint.answer(|_| Reply::OK);
    project.wait_until_drained().await;
    let calls = endpoint.calls();
    let good = Vec::from_iter(calls.iter().filter(|call| call.key() == "good").map(Call::id));
    assert_eq!(good, ["first", "second", "third"]);
}

async fn an_event_that_blocks_in_an_outage_can_be_discarded_and_replayed(database: Database) {
    let is_bad = |call: &Call| call.id().starts_with("bad");
    let endpoint = Endpoint::new(move |call| Reply::Status(if is_bad(call) { 502 } else { 200 }));
    let (project, app) = Project::routing_to(database, &endpoint.url, "").await;
    app.emit_many("bad", 160, 80).await;
    app.emit("behind", "k1").await;
    let mut node = project.start().await;
    node.wait_for_log("is down").await;
    assert_has(project.estorno("events discard bad1 bad81").await.ok(), "2 events discarded");
    endpoint.wait_for_event("behind").await;
    project.estorno("events discard --topic orders").await.fails(1, "`--state` chooses others");
    project.wait_for_state("delivered", 1).await;
    let rest = project.estorno("events discard --topic orders --state pending,waiting,held").await;
    assert_has(rest.ok(), "158 events discarded");
    project.wait_until_drained().await;
    project.wait_for_state("discarded", 160).await;

    node.stop().await;
    let before = endpoint.calls().len();
    endpoint.answer(|_| Reply::OK);
    app.emit("unread", "k2").await;
    app.emit("last", "k2").await;
    project.estorno("events discard unread").await.ok();
    let _node = project.start().await;
    project.wait_until_drained().await;
    project.estorno("events replay bad7").await.ok();
    endpoint.wait_for_calls(before + 2).await;
    project.wait_until_drained().await;
    assert_eq!(endpoint.ids()[before..], ["last", "bad7"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_brokers_message_that_blocks_in_an_outage_can_be_found_and_discarded() {
    let broker = Broker::any(BrokerKind::Redis).await;
    let endpoint = Endpoint::new(|call| Reply::Status(if number(call) == 0 { 503 } else { 200 }));
    let (project, _) = reading(&broker, &endpoint.url, "event_key = 'event.payload.k'").await;
    broker.write((0..2).flat_map(|number| (0..10).map(move |key| message(&key.to_string(), number)))).await;
    let _node = project.start().await;
    project.wait_for_state("held", 10).await;
    project.estorno("events discard --all --state held").await.ok();
    endpoint.wait(|calls| calls.iter().filter(|call| number(call) == 1).count() == 10).await;
}

async fn a_retry_and_a_pause_repeat_no_event_that_is_in_flight(database: Database) {
    let gate = CancellationToken::new();
    let slow = Reply::After(gate.clone(), Reply::OK.into());
    let endpoint =
        Endpoint::new(move |call| if call.id() == "bad" { Reply::Status(400) } else { slow.clone() });
    let (project, app) =
        Project::routing_to(database, &endpoint.url, "retry.attempts = 1\ntimeout = '1h'").await;
    app.emit("bad", "bad").await;
    app.emit_many("slow", 30, 30).await;
    let _node = project.start().await;
    project.wait_for_state("parked", 1).await;
    endpoint.wait_for_calls(31).await;
    project.estorno("events retry bad").await.ok();
    endpoint.wait_for_calls(32).await;
    project.estorno("routes pause main").await.ok();
    tokio::time::sleep(Duration::from_secs(3)).await;
    project.estorno("routes resume main").await.ok();
    gate.cancel();
    project.wait_for_state("delivered", 30).await;
    assert_eq!(endpoint.ids()[31..], ["bad"]);
}

async fn a_replay_holds_the_live_events_of_its_own_keys_and_no_others(database: Database) {
    let endpoint = Endpoint::accepting();
    let (project, app) = Project::routing_to(database, &endpoint.url, "start = 'now'\nconcurrency = 2").await;
    app.emit_many("old", 4000, 1000).await;
    project.start().await.stop().await;
    assert_has(project.estorno("events replay --route main").await.ok(), "4000 events replayed");
    app.emit("same", "k999").await;
    app.emit("other", "new").await;
    let _node = project.start().await;
    project.wait_until_drained().await;
    let (ids, calls) = (endpoint.ids(), endpoint.calls());
    assert!(ids.iter().position(|id| id == "other") < Some(900), "it waited for the replay");
    let of_key = Vec::from_iter(calls.iter().filter(|call| call.key() == "k999").map(Call::id));
    assert_eq!((ids.len(), &of_key[..]), (4002, &["old999", "old1999", "old2999", "old3999", "same"][..]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_missing_topic_holds_no_other_however_many_events_it_has() {
    let broker = Broker::started(BrokerKind::Nats).await;
    let (project, app) = Project::routing_to(Database::new(Kind::Postgres).await, &broker.url(), "").await;
    app.run("INSERT INTO estorno.outbox (topic, key) SELECT 'refunds', n FROM generate_series(1, 9000) n")
        .await;
    app.emit("other", "k").await;
    let _node = project.start().await;
    project.wait_for_state("delivered", 1).await;
    assert_eq!(broker.ids("orders").await, ["other"]);
}

async fn a_message_with_a_header_that_is_not_text_holds_nothing(kind: BrokerKind) {
    let (broker, endpoint) = (Broker::started(kind).await, Endpoint::accepting());
    let (project, _) = reading(&broker, &endpoint.url, "event_key = 'event.payload.k'").await;
    broker.write([message("a", 0)]).await;
    broker.change("send_binary_header").await;
    broker.write([message("a", 2)]).await;
    let _node = project.start().await;
    let calls = endpoint.wait(|calls| calls.iter().any(|call| number(call) == 2)).await;
    let odd = calls.iter().position(|call| number(call) == 1).unwrap();
    assert!(calls[..odd].iter().all(|call| number(call) == 0) && odd > 0);
    assert_eq!(calls[odd].header("x-own"), "/wA=");
}

#[tokio::test(flavor = "multi_thread")]
async fn retries_that_hang_leave_seats_for_a_first_attempt() {
    let mut seen = std::collections::HashSet::new();
    let endpoint = Endpoint::new(move |call| match call.header("saga-id") {
        "healthy" => Reply::OK,
        id if seen.insert(id.to_owned()) => Reply::Status(500),
        _ => Reply::Never,
    });
    let saga = order("timeout = '1h'\nretry.backoff = '1ms'");
    let (project, app) = shop(Database::new(Kind::Postgres).await, &endpoint, &saga).await;
    project.configure("orchestrator = { concurrency = 4, backlog = 350 }");
    app.start_sagas("dead", 400, "{}").await;
    let node = project.start().await;
    endpoint.wait_for_calls(402).await;
    eventually("it is taken", async || node.put("order/healthy", "{}").await.status != 429).await;
    assert_eq!(node.ended("healthy").await["state"], "completed");
}
