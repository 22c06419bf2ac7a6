//! Lists in pages, and repairs, over HTTP.

use serde_json::{Value, json};

use crate::{
    sagas::{at, order, shop},
    support::*,
};

on_every_database!(
    pages_of_events_give_each_delivery_once,
    pages_of_sagas_instances_and_keys_give_each_once_though_their_times_tie,
    the_api_repairs_events_routes_flows_and_keys,
    an_unrouted_event_is_found_before_and_after_a_survey,
);

/// These fields of each item, page by page.
async fn walk(node: &Node, path: &str, fields: &[&str]) -> Vec<String> {
    let (mut found, mut cursor) = (Vec::new(), String::new());
    loop {
        let page = node.get(&format!("{path}&limit=3{cursor}")).await.json();
        let items = page["items"].as_array().unwrap_or_else(|| panic!("{page}"));
        found.extend(items.iter().map(|item| {
            Vec::from_iter(fields.iter().map(|field| item[field].as_str().unwrap_or("-"))).join(" ")
        }));
        let Some(next) = page["next"].as_str() else { return found };
        assert_eq!(items.len(), 3);
        cursor = format!("&cursor={next}");
    }
}

fn routes(endpoint: &Endpoint) -> String {
    let route = |name| {
        format!(
            "[[route]]\nname = '{name}'\ntopics = ['orders']\nto = '{}/{name}'\nretry.attempts = 1\n",
            endpoint.url
        )
    };
    ["a", "b"].map(route).concat()
}

async fn pages_of_events_give_each_delivery_once(database: Database) {
    let endpoint = Endpoint::new(|call| Reply::Status(if call.key() == "k0" { 400 } else { 200 }));
    let (project, app) = Project::new(database, &routes(&endpoint)).await;
    let node = project.start().await;
    app.emit_many("e", 6, 2).await;
    app.run(
        "INSERT INTO estorno.outbox (id, topic) VALUES ('u1', 'x'), ('u2', 'x'), ('u3', 'x'), ('u4', 'x')",
    )
    .await;
    project.wait_for_state("delivered", 6).await;
    project.wait_for_state("waiting", 4).await;
    node.post("/v1/routes/b/pause", "").await;
    project.estorno("events replay e1 --route b").await.ok();

    let expected = "parked e2 a,parked e2 b,waiting e4 a,waiting e4 b,waiting e6 a,waiting e6 b,\
                    unrouted u1 -,unrouted u2 -,unrouted u3 -,unrouted u4 -,pending e1 b,\
                    delivered e5 a,delivered e5 b,delivered e3 a,delivered e3 b,delivered e1 a";
    assert_eq!(walk(&node, "/v1/events?state=all", &["state", "id", "route"]).await.join(","), expected);
    assert_eq!(
        walk(&node, "/v1/events?state=delivered,parked&route=a&key=k1", &["id"]).await,
        ["e5", "e3", "e1"]
    );
    assert_eq!(node.get("/v1/routes").await.json()["items"][0]["delivered"], 3);
    for (query, cause) in [
        ("cursor=x", "`cursor`"),
        ("limit=0", "from 1 to 1000"),
        ("rout=a", "`rout`"),
        ("key=%00", "NUL"),
        ("since=x", "`since`"),
    ] {
        node.get(&format!("/v1/events?{query}")).await.assert_problem(400, cause);
    }
    node.get("/v1/events?route=c").await.assert_problem(404, "no route is named");
}

async fn pages_of_sagas_instances_and_keys_give_each_once_though_their_times_tie(database: Database) {
    let endpoint = Endpoint::accepting();
    let (project, app) = shop(database, &endpoint, &order("")).await;
    project.write("sagas/other.toml", order(""));
    let node = project.start().await;
    for (id, name) in (1..=8).zip(["order", "other"].into_iter().cycle()) {
        endpoint.answer(at("/ship", Reply::Status(if id % 3 == 0 { 422 } else { 200 })));
        request(
            "PUT",
            &format!("{}/v1/sagas/{name}/{id}?wait=60s", node.url),
            &[("correlation-id", &format!("c{}", id % 3))],
            "",
        )
        .await;
    }
    let time = "'2100-01-01T00:00:00.000Z'";
    app.run(&format!(
        "UPDATE estorno.sagas SET started_at = {time} WHERE id > '1';
         INSERT INTO estorno.flows (correlation_id, flow, state, start_event, started_at, deadline_at, seen)
             SELECT id, 'f', 'done', id, started_at, started_at, '{{}}' FROM estorno.sagas;
         INSERT INTO estorno.idempotency (key, scope, claim, created_at) SELECT id, 's', 1, started_at FROM estorno.sagas"
    ))
    .await;
    for (list, field, expected) in [
        ("sagas?stuck=false", "id", "86427531"),
        ("sagas?name=order", "id", "7531"),
        ("sagas?state=compensated", "id", "63"),
        ("sagas?id=c1", "id", "471"),
        ("sagas?id=5", "id", "5"),
        ("sagas?stuck=true", "id", ""),
        ("flow-instances?name=f", "correlation_id", "87654321"),
        ("idempotency-keys?scope=s", "key", "12345678"),
    ] {
        assert_eq!(walk(&node, &format!("/v1/{list}"), &[field]).await.concat(), expected, "{list}");
    }
}

async fn the_api_repairs_events_routes_flows_and_keys(database: Database) {
    let endpoint = Endpoint::new(|_| Reply::Status(400));
    let (project, app) = Project::new(database, &routes(&endpoint)).await;
    project.write(
        "flows/order.toml",
        "start = 'orders'\ndeadline = '1h'\ndone = ['paid']\n[next]\norders = ['paid']",
    );
    let node = project.start().await;
    app.emit("e1", "k").await;
    app.run("INSERT INTO estorno.outbox (topic) VALUES ('x'); INSERT INTO estorno.idempotency (key, scope, claim) VALUES ('k', 's', 1)").await;
    project.wait_for_state("parked", 2).await;
    endpoint.answer(|_| Reply::OK);
    let repair = async |node: &Node, path: &str, body: Value| {
        node.post(&format!("/v1/{path}"), &body.to_string()).await
    };

    for nothing in [json!({}), json!({"ids": [], "all": true}), json!({"id": "e1"})] {
        assert_eq!(repair(&node, "event-repairs/discard", nothing).await.status, 400);
    }
    assert_eq!(
        repair(&node, "event-repairs/retry", json!({"route": "a"})).await.json(),
        json!({"retried": 1})
    );
    assert_eq!(
        repair(&node, "event-repairs/discard", json!({"route": "b"})).await.json(),
        json!({"discarded": 1})
    );
    assert_eq!(
        repair(&node, "event-repairs/replay", json!({"ids": ["e1"], "route": "b"})).await.json(),
        json!({"replayed": 1})
    );
    assert_eq!(
        repair(&node, "event-repairs/discard-unrouted", json!({"all": true})).await.json(),
        json!({"deleted": 1})
    );
    project.wait_for_state("delivered", 2).await;
    repair(&node, "event-repairs/retry", json!({"all": true})).await.assert_problem(409, "no matching event");
    assert_eq!(
        repair(&node, "idempotency-keys/release", json!({"key": "k"})).await.json(),
        json!({"released": 1})
    );
    eventually("the instance is seen", async || node.get("/v1/flows/order/instances/e1").await.status == 200)
        .await;
    assert_eq!(
        repair(&node, "flows/order/instances/e1/resolve", json!({"as": "undone", "note": "n"})).await.status,
        200
    );
    assert_eq!(project.json("flows list").await[0]["state"], "undone");
    node.post("/v1/routes/a/forget", "").await.assert_problem(409, "still in the configuration");
    node.post("/v1/flows/order/forget", "").await.assert_problem(409, "still has its file");

    node.stop().await;
    project.configure("");
    std::fs::remove_dir_all(project.folder().join("flows")).unwrap();
    let node = project.start().await;
    assert_eq!(
        repair(&node, "routes/a/rename", json!({"name": "c"})).await.json(),
        json!({"route": "a", "result": "renamed"})
    );
    for gone in ["routes/b", "routes/c", "flows/order"] {
        assert_eq!(node.post(&format!("/v1/{gone}/forget"), "").await.json()["result"], "forgotten");
    }
    assert_eq!(project.json("routes list").await, json!([]));
}

async fn an_unrouted_event_is_found_before_and_after_a_survey(database: Database) {
    let (project, app) = Project::routing_to(database, "stdout:", "topics = ['orders']\nstart = 'now'").await;
    let (store, late) = (project.database.store().await, project.database.session().await);
    let insert = |id| format!("INSERT INTO estorno.outbox (id, topic) VALUES ('{id}', 'stray');");
    app.run(&insert("old")).await;
    app.emit_many("e", 21_000, 10).await;
    // On a server it takes its number before the survey, and commits after.
    let is_server = project.database.kind != Kind::Sqlite;
    if is_server {
        late.run(&format!("BEGIN; {}", insert("late"))).await;
    }
    app.emit("last", "k").await;
    let node = project.start().await;
    eventually("the outbox is surveyed", async || {
        app.number("SELECT count(*) FROM estorno.survey").await == 1
    })
    .await;
    node.stop().await;
    late.run(&if is_server { "COMMIT".to_owned() } else { insert("late") }).await;
    let ids = |events: Vec<Value>| Vec::from_iter(events.iter().map(|event| event["id"].clone()));
    assert_eq!(ids(project.wait_for_state("unrouted", 2).await), ["old", "late"]);
    project.estorno("events discard --unrouted old").await.ok();
    assert_eq!(store.count_unrouted().await.unwrap(), 1);

    project.configure("[[route]]\nname = 'main'\ntopics = ['stray']\nto = 'stdout:'");
    let _node = project.start().await;
    eventually("the old survey no longer counts", async || store.count_unrouted().await.unwrap() == 21_001)
        .await;
}
