//! `estorno audit`.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::{
    flows::peer,
    sagas::{at, order, shop},
    support::*,
};

on_every_database!(each_place_where_an_event_can_be_is_told_apart, a_stuck_or_late_saga_is_a_finding);

const CONSUMER: &str = "[[consumer]]\nname = 'billing'\npeer = 'billing'\nroute = 'main'\n";

fn ids(list: &Value) -> BTreeSet<String> {
    list["ids"].as_array().unwrap().iter().map(|id| id.as_str().unwrap().to_owned()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn it_finds_exactly_the_events_that_a_broker_lost_under_live_traffic_and_its_replay_mends_them() {
    let (broker, (billing, inbox, peer)) =
        (Broker::started(BrokerKind::Redis).await, peer(Kind::Postgres, "").await);
    let (project, app) = Project::routing_to(
        Database::new(Kind::Postgres).await,
        &broker.url(),
        &format!("{peer}{CONSUMER}budget = '15s'"),
    )
    .await;
    let _node = project.start().await;
    // Each wait is for a tenth, so that a busy machine fails only when nothing moves.
    for before in (0..100_000).step_by(10_000) {
        app.run(&format!(
            "INSERT INTO estorno.outbox (id, topic, key, created_at)
             SELECT 'e' || n, 'orders', n % 1000, now() - interval '1 hour'
             FROM generate_series({before} + 1, {before} + 10000) n"
        ))
        .await;
        project.wait_until_drained().await;
    }
    let mut consumer = billing.command("python3");
    consumer
        .arg(crate::docs::repository().join("crates/cli/tests/brokers/lose_and_consume.py"))
        .args([broker.url(), billing.database.url.clone()]);
    let lost =
        BTreeSet::from_iter((1..=100_000).filter(|n| n % 997 == 1 || *n == 100_000).map(|n| format!("e{n}")));
    let _consumer = consumer.args(&lost).spawn().unwrap();
    let handled = "SELECT count(*) FROM estorno.inbox WHERE message_id LIKE 'e%'";
    for goal in (10_000..=100_000).step_by(10_000).map(|read| read - lost.len()) {
        eventually("the consumer has read on", async || inbox.number(handled).await as usize >= goal).await;
    }

    let (stop, writer) = (CancellationToken::new(), project.database.session().await);
    let traffic = async {
        for turn in (0..5000).take_while(|_| !stop.is_cancelled()) {
            writer.emit_many(&format!("live{turn}-"), 5, 5).await;
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    };
    let audits = async {
        let found = project.json("audit").await;
        assert_eq!(ids(&found["consumers"][0]["missing"]), lost);
        assert_eq!(found["findings"].as_array().unwrap().len(), 1, "{}", found["findings"]);
        assert_has(
            project.shell(found["findings"][0]["command"].as_str().unwrap()).await.ok(),
            &format!("{} events replayed", lost.len()),
        );
        eventually("the replay is handled", async || inbox.number(handled).await == 100_000).await;
        let found = project.json("audit").await;
        assert!(
            found["clean"] == true && found["consumers"][0]["handled"].as_u64() > Some(100_000),
            "{found}"
        );
        stop.cancel();
    };
    tokio::join!(traffic, audits);
}

async fn each_place_where_an_event_can_be_is_told_apart(database: Database) {
    let (_billing, billing, peer) = peer(database.kind, "").await;
    let endpoint = Endpoint::new(|call| {
        Reply::Status(if call.key() == "bad" || call.id() == "dropped" { 400 } else { 200 })
    });
    let config = format!(
        "topics = ['orders*']\nretry.attempts = 1\n{peer}{CONSUMER}topics = ['orders']\nbudget = '1h'"
    );
    let (project, app) = Project::routing_to(database, &endpoint.url, &config).await;
    let ago =
        |minutes: i64| format!("'{:.3}'", jiff::Timestamp::now() - jiff::SignedDuration::from_mins(minutes));
    let events = [
        ("handled", "orders", 90, "a"),
        ("slow", "orders", 90, "b"),
        ("-it''s lost", "orders", 90, "c"),
        ("new", "orders", 1, "d"),
        ("parked", "orders", 90, "bad"),
        ("behind", "orders", 90, "bad"),
        ("dropped", "orders", 90, "e"),
        ("unwanted", "orders.other", 90, "f"),
        ("unrouted", "other", 90, "g"),
    ];
    let rows =
        events.map(|(id, topic, age, key)| format!("('{id}', '{topic}', {}, '{key}')", ago(age))).join(", ");
    app.run(&format!("INSERT INTO estorno.outbox (id, topic, created_at, key) VALUES {rows}")).await;
    let handle = async |rows: String| billing.run(&format!("INSERT INTO estorno.inbox VALUES {rows}")).await;
    handle(format!(
        "('billing', 'handled', {}), ('billing', 'slow', {}), ('other', '-it''s lost', {})",
        ago(89),
        ago(0),
        ago(0)
    ))
    .await;
    let _node = project.start().await;
    project.wait_for_state("parked", 2).await;
    project.estorno("events discard dropped").await.ok();
    project.wait_for_state("delivered", 5).await;

    let found = project.json("audit").await;
    let (route, consumer) = (&found["routes"][0], &found["consumers"][0]);
    let lists = [&found["unrouted"], &route["parked"], &route["late"], &consumer["missing"]]
        .map(|list| list["ids"].clone());
    assert_eq!(json!(lists), json!([["unrouted"], ["parked"], ["behind"], ["-it's lost"]]));
    let counts = ["expected", "handled", "on_its_way", "undelivered", "discarded", "over_budget", "unknown"]
        .map(|name| &consumer[name]);
    assert_eq!(json!(counts), json!([7, 2, 1, 2, 1, 1, 0]));
    let minutes =
        ["p50_ms", "p99_ms", "max_ms"].map(|name| (consumer[name].as_f64().unwrap() / 60_000.0).round());
    assert_eq!(minutes, [1.0, 90.0, 90.0]);
    assert_eq!(project.json("audit --since 30m").await["clean"], true);
    assert_eq!(project.json("audit --until 30m").await["events"], 8);
    project.estorno("audit --strict").await.fails(1, "p99 of the consumer `billing` is over its budget");

    project.estorno("audit --since 8d").await.fails(1, "may have been purged");
    assert_has(project.estorno("trace c").await.ok(), "NOT handled by billing");

    let sent = endpoint.calls().len();
    project.shell(found["findings"][0]["command"].as_str().unwrap()).await.ok();
    assert_eq!(endpoint.wait_for_calls(sent + 1).await[sent].id(), "-it's%20lost");
    project
        .shell("true | estorno events replay --route main --ids-from -")
        .await
        .fails(1, "must give from 1");

    // A consumer whose own Estorno has yet to read its broker is late, and has lost nothing.
    project.wait_for_state("delivered", 5).await;
    let (column, none) = match project.database.kind {
        Kind::Postgres => (", patterns", ", '{}'"),
        Kind::MySql | Kind::MariaDb => ("", ""),
        Kind::Sqlite => (", patterns", ", '[]'"),
    };
    billing.run(&format!("INSERT INTO estorno.routes (name, topics, broker_group, backlog{column}) VALUES ('in', '[\"orders\"]', 'g', 2{none})")).await;
    let consumer = &project.json("audit").await["consumers"][0];
    assert_eq!(
        (&consumer["late"]["ids"], &consumer["missing"]["count"]),
        (&json!(["-it's lost"]), &json!(0))
    );
}

async fn a_stuck_or_late_saga_is_a_finding(database: Database) {
    let endpoint = Endpoint::new(at("/reserve", Reply::Never));
    let (project, app) =
        shop(database, &endpoint, &format!("deadline = '1h'\n{}", order("timeout = '2h'"))).await;
    let node = project.start().await;
    node.put("order/slow", "{}").await;
    project.estorno("audit").await.ok();
    app.run("UPDATE estorno.sagas SET started_at = '2001-01-01T00:00:00.000Z'").await;
    project.write("sagas/order.toml", "[[step]]\nname = 'a'\npivot = true\naction = '${SHOP}/{{ input.a }}'\n[[step]]\nname = 'b'\naction = '${SHOP}/{{ input.b }}'");
    project.estorno(r#"sagas start order stuck --input '{"a": 1}' --correlation-id c7"#).await.ok();
    assert_eq!(project.json("sagas list --id c7").await[0]["id"], "stuck");
    node.wait_for("stuck", "/stuck", true).await;
    assert_eq!(
        ids(&project.json("audit --since 1m").await["overdue_sagas"]),
        ["order slow", "order stuck"].map(String::from).into()
    );
}
