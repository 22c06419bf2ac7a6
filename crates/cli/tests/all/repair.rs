//! `estorno events` and `estorno routes`.

use crate::support::*;

on_every_capture!(
    a_parked_event_holds_its_key_until_it_is_retried_or_discarded,
    a_replay_sends_chosen_events_again_with_their_ids,
    an_unrouted_event_is_reported_until_a_route_takes_it_or_it_is_discarded,
    a_paused_route_keeps_its_events,
    a_new_name_in_place_of_an_old_one_is_refused_until_the_operator_explains,
    a_new_route_starts_where_it_is_told,
);

async fn a_parked_event_holds_its_key_until_it_is_retried_or_discarded(database: Database) {
    let refuse = |call: &Call| {
        if call.id().ends_with('1') { Reply::Body(422, "no such customer".into()) } else { Reply::OK }
    };
    let endpoint = Endpoint::new(refuse);
    let (project, app) =
        Project::routing_to(database, &endpoint.url, "retry = { attempts = 3, backoff = '1ms' }").await;
    for (id, key) in [("a1", "a"), ("a2", "a"), ("b1", "b"), ("b2", "b")] {
        app.emit(id, key).await;
    }
    let _node = project.start().await;
    assert_eq!(project.wait_for_state("parked", 2).await[0]["attempts"], 3);
    assert_eq!(endpoint.calls().len(), 6);
    project.estorno("status").await.fails(1, "2 parked events");
    assert_has(project.estorno("events list").await.ok(), "HTTP 422: no such customer");
    assert_eq!(project.json("events show a2").await["deliveries"][0]["state"], "waiting");
    project.estorno("events discard").await.fails(2, "required");
    project.estorno("events retry nothing").await.fails(1, "no matching event is held or parked");
    project.estorno("events list --route mian").await.fails(1, "did you mean `main`");

    endpoint.answer(|_| Reply::OK);
    project.estorno("events discard --key a").await.ok();
    endpoint.wait_for_event("a2").await;
    project.estorno("events retry --all").await.ok();
    endpoint.wait_for_event("b2").await;
    assert_eq!(endpoint.ids()[6..], ["a2", "b1", "b2"]);
    assert_eq!(project.json("events show a1").await["deliveries"][0]["state"], "discarded");
    project.wait_until_drained().await;
    project.estorno("status").await.ok();
}

async fn a_replay_sends_chosen_events_again_with_their_ids(database: Database) {
    let (endpoint, other) = (Endpoint::accepting(), Endpoint::accepting());
    let settings = format!("[[route]]\nname = 'other'\nto = '{}'", other.url);
    let (project, app) = Project::routing_to(database, &endpoint.url, &settings).await;
    app.emit_many("e", 6, 2).await;
    let _node = project.start().await;
    project.wait_for_state("delivered", 12).await;
    assert_eq!(
        project.json("events replay --route main --key k1 --topic 'ord*' --since 1h").await["replayed"],
        3
    );
    project.wait_for_state("delivered", 12).await;
    assert_eq!(endpoint.ids()[6..], ["e1", "e3", "e5"]);
    assert_eq!(other.calls().len(), 6);
}

async fn an_unrouted_event_is_reported_until_a_route_takes_it_or_it_is_discarded(database: Database) {
    let endpoint = Endpoint::accepting();
    let (project, app) = Project::routing_to(database, &endpoint.url, "topics = ['orders']").await;
    app.run("INSERT INTO estorno.outbox (id, topic) VALUES ('refund', 'refunds'), ('typo', 'odrers')").await;
    app.emit("order", "k").await;
    let node = project.start().await;
    project.wait_until_drained().await;
    project.estorno("status").await.fails(1, "No route matches 2 events");
    node.stop().await;

    project.configure("[[route]]\nname = 'refunds'\nto = 'stdout:'");
    project.estorno("events discard --unrouted --all").await.fails(1, "`refunds` has not run yet");
    project.configure(&format!(
        "[[route]]\nname = 'main'\nto = '{}'\ntopics = ['orders', 'refunds']",
        endpoint.url
    ));
    let _node = project.start().await;
    endpoint.wait_for_event("refund").await;
    assert_eq!(project.wait_for_state("unrouted", 1).await[0]["id"], "typo");
    project.estorno("events discard --unrouted").await.fails(2, "--all");
    project.estorno("events discard --unrouted --all").await.ok();
    project.estorno("status").await.ok();
    assert_eq!(endpoint.ids(), ["order", "refund"]);
}

async fn a_paused_route_keeps_its_events(database: Database) {
    let (endpoint, witness) = (Endpoint::accepting(), Endpoint::accepting());
    let settings = format!("[[route]]\nname = 'witness'\nto = '{}'", witness.url);
    let (project, app) = Project::routing_to(database, &endpoint.url, &settings).await;
    project.start().await.stop().await;
    project.estorno("routes pause main").await.ok();
    app.emit("only", "k").await;
    let _node = project.start().await;
    project.wait_for_state("delivered", 1).await;
    assert_has(project.estorno("routes list").await.ok(), "paused");
    assert!(endpoint.calls().is_empty());
    project.estorno("routes resume main").await.ok();
    endpoint.wait_for_event("only").await;
}

async fn a_new_name_in_place_of_an_old_one_is_refused_until_the_operator_explains(database: Database) {
    let endpoint = Endpoint::accepting();
    let (project, app) = Project::routing_to(database, &endpoint.url, "").await;
    app.emit("before", "k").await;
    let node = project.start().await;
    project.wait_until_drained().await;
    node.stop().await;
    project.estorno("routes forget main").await.fails(1, "still in the configuration");

    project.configure(&format!("[[route]]\nname = 'billing'\nto = '{}'", endpoint.url));
    project.estorno("run").await.fails(2, "estorno routes rename main billing");
    project.estorno("routes rename main billing").await.ok();
    app.emit("after", "k").await;
    let node = project.start().await;
    endpoint.wait_for_event("after").await;
    assert_eq!(endpoint.ids(), ["before", "after"]);
    node.stop().await;

    project.configure("");
    project.estorno("status").await.fails(1, "estorno routes forget billing");
    project.estorno("routes forget billing").await.ok();
    assert_eq!(project.json("routes list").await, serde_json::json!([]));
}

async fn a_new_route_starts_where_it_is_told(database: Database) {
    let endpoints = [(); 3].map(|()| Endpoint::accepting());
    let routes = ["earliest", "now", "2020-01-01T00:00:00Z"].iter().zip(&endpoints).enumerate();
    let routes = routes
        .map(|(n, (start, to))| format!("[[route]]\nname = 'r{n}'\nstart = '{start}'\nto = '{}'\n", to.url));
    let (project, app) = Project::new(database, &routes.collect::<String>()).await;
    app.run("INSERT INTO estorno.outbox (id, topic, key, created_at) VALUES ('old', 't', 'k', '2019-01-01T00:00:00.000Z')").await;
    app.emit("recent", "k").await;
    let _node = project.start().await;
    app.emit("new", "k").await;
    project.wait_until_drained().await;
    project.wait_for_state("delivered", 6).await;
    assert_eq!(endpoints.map(|endpoint| endpoint.ids().join(" ")), ["old recent new", "new", "recent new"]);
}
