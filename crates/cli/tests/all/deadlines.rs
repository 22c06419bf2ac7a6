//! No wait lasts for ever, and no kind of work can take every connection.

use std::collections::HashSet;

use futures_util::future::join_all;

use crate::{
    consuming::{message, number, reading},
    proxy::address,
    sagas::{order, shop},
    support::*,
};

on_poll_and_wal!(events_rows_and_sagas_flow_again_after_every_connection_goes_silent);

on_each!([amqp: BrokerKind::Amqp, nats: BrokerKind::Nats, redis: BrokerKind::Redis]
    a_route_reads_again_after_its_brokers_connections_go_silent);

on_each!([ample: -1, four: 4] a_locked_outbox_stops_no_saga_key_or_lease);

fn route(name: &str, to: &Endpoint) -> String {
    format!("[[route]]\nname = '{name}'\nto = '{}'\n", to.url)
}

async fn events_rows_and_sagas_flow_again_after_every_connection_goes_silent(mut database: Database) {
    let (endpoint, wire, app) =
        (Endpoint::accepting(), Wire::to(&database.url).await, database.session().await);
    database.url.clone_from(&wire.url);
    let (mut project, _) = shop(database, &endpoint, &order("")).await;
    app.run("CREATE TABLE own (id text PRIMARY KEY, place bigserial, body text, estorno_txid xid8 DEFAULT pg_current_xact_id())").await;
    let source = "[[source]]\ntable = 'own'\nstart = 'earliest'\ntopic = 't'\ncolumns = { id = 'id', order = 'place', payload = 'body' }";
    project.lease = "10s";
    project.configure(&format!("{}{source}", route("main", &endpoint)));
    let node = project.start().await;
    app.emit_many("before", 50, 5).await;
    endpoint.wait_for_event("before50").await;

    wire.go_silent();
    app.emit("after", "k").await;
    app.run("INSERT INTO own (id) VALUES ('row')").await;
    app.start_sagas("", 1, "{}").await;
    endpoint.wait_for_event("after").await;
    endpoint.wait_for_event("row").await;
    endpoint.wait(|calls| calls.iter().any(|call| call.path == "/ship")).await;
    assert!(!node.log().contains("lease ran out"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_route_goes_on_though_its_backends_are_frozen() {
    let (cluster, endpoint) = (Cluster::new(), Endpoint::accepting());
    let (project, app) = Project::routing_to(cluster.database().await, &endpoint.url, "").await;
    let node = project.start().await;
    // So that none is caught with a lock, which would stop any program.
    node.freeze().await;
    let others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid() AND backend_type = 'client backend'";
    eventually("they are idle", async || {
        app.number(&format!("SELECT count(*) {others} AND state <> 'idle'")).await == 0
    })
    .await;
    let backends = app.column(&format!("SELECT pid {others}")).await.join(" ");
    assert!(cluster.run(&format!("kill -STOP {backends}")));
    node.signal("CONT").await;
    app.emit("after", "k").await;
    endpoint.wait_for_event("after").await;
    assert!(cluster.run(&format!("kill -CONT {backends}")));
}

async fn a_route_reads_again_after_its_brokers_connections_go_silent(kind: BrokerKind) {
    let (broker, endpoint) = (Broker::started(kind).await, Endpoint::accepting());
    let ((mut project, _), wire) = (reading(&broker, &endpoint.url, "").await, Wire::to(&broker.url()).await);
    project.environment.push(("BROKER", wire.url.clone()));
    let _node = project.start().await;
    broker.write([message("a", 1)]).await;
    endpoint.wait_for_calls(1).await;
    wire.go_silent();
    broker.write([message("a", 2)]).await;
    endpoint.wait(|calls| calls.iter().any(|call| number(call) == 2)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pull_that_nats_forgets_is_made_again_on_the_same_connection() {
    let (broker, endpoint) = (Broker::any(BrokerKind::Nats).await, Endpoint::accepting());
    let ends_a_pull = |packet: &[u8]| String::from_utf8_lossy(packet).contains("NATS/1.0 408");
    let wire = Wire::losing(&broker.url(), ends_a_pull).await;
    let (mut project, _) = reading(&broker, &endpoint.url, "").await;
    project.environment.push(("BROKER", wire.url.clone()));
    let node = project.start().await;
    eventually("two pulls have no end", async || *wire.lost.borrow() >= 2).await;
    assert!(!node.log().contains("cannot read"), "{}", node.log());
    broker.write([message("a", 1)]).await;
    endpoint.wait_for_calls(1).await;
}

/// With a proxy, a saga and routes, under a role that may have this many connections.
async fn limited(endpoint: &Endpoint, connections: i32, routes: usize) -> (Project, Session) {
    let (mut project, app) = shop(Database::new(Kind::Postgres).await, endpoint, &order("")).await;
    let (role, mut url) = (project.database.name(), url::Url::parse(&project.database.url).unwrap());
    app.run(&format!(
        "CREATE ROLE {role} LOGIN PASSWORD 'limited' CONNECTION LIMIT {connections}; GRANT USAGE ON SCHEMA estorno TO {role};
         GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA estorno TO {role}"
    ))
    .await;
    url.set_username(&role).and(url.set_password(Some("limited"))).unwrap();
    (project.database.url, project.lease) = (url.into(), "10s");
    let routes = String::from_iter((0..routes).map(|number| route(&format!("r{number}"), endpoint)));
    project.configure(&format!("[[proxy]]\nlisten = '127.0.0.1:0'\nupstream = '{}'\n{routes}", endpoint.url));
    (project, app)
}

async fn pay(node: &Node, key: &str) -> u16 {
    request("POST", &format!("http://{}/pay", address(node)), &[("idempotency-key", key)], "").await.status
}

async fn a_locked_outbox_stops_no_saga_key_or_lease(connections: i32) {
    let endpoint = Endpoint::accepting();
    let (project, app) = limited(&endpoint, connections, 12).await;
    let mut node = project.start().await;
    app.run("BEGIN; LOCK TABLE estorno.outbox").await;
    node.wait_for_log("is reloading").await;
    assert_eq!(node.put("order/1?wait=60s", "{}").await.json()["state"], "completed");
    assert_eq!(pay(&node, "k").await, 200);
    app.emit("late", "k").await;
    app.run("COMMIT").await;
    endpoint.wait(|calls| calls.iter().filter(|call| call.id() == "late").count() == 12).await;
    assert!(!node.log().contains("lease ran out"));
}

#[tokio::test(flavor = "multi_thread")]
async fn four_connections_are_enough_to_refuse_and_repeat_nothing() {
    let endpoint = Endpoint::accepting();
    let (project, app) = limited(&endpoint, 4, 8).await;
    let node = project.start().await;
    let customer = async |customer: usize| {
        for turn in 0..5 {
            let id = format!("{customer}-{turn}");
            assert_eq!(node.put(&format!("order/{id}?wait=60s"), "{}").await.status, 200);
            assert_eq!(pay(&node, &id).await, 200);
            app.emit_many(&format!("{id}-"), 2, 2).await;
        }
    };
    join_all((0..16).map(customer)).await;
    project.wait_until_drained().await;
    project.estorno("status").await.ok();
    assert_eq!(endpoint.calls().len(), 16 * 5 * (3 + 1 + 2 * 8));
    assert!(!node.log().contains("WARN"), "{}", node.log());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_migration_a_backlog_a_replay_and_retention_fit_a_small_statement_timeout() {
    let (project, endpoint) = (Project::empty(Database::new(Kind::Postgres).await), Endpoint::accepting());
    let app = project.database.session().await;
    app.run(&format!("ALTER DATABASE {} SET statement_timeout = '20ms'", project.database.name())).await;
    project.configure(&format!("{}topics = ['rare']", route("main", &endpoint)));
    project.estorno("migrate").await.ok();
    // In several transactions, so that a piece ends both within one and between two.
    for _ in 0..3 {
        app.run(
            "INSERT INTO estorno.outbox (topic, key)
             SELECT CASE n % 1000 WHEN 0 THEN 'rare' ELSE 'usual' END, 'k' FROM generate_series(1, 60000) n",
        )
        .await;
    }
    let node = project.start().await;
    endpoint.wait_for_calls(180).await;
    project.wait_until_drained().await;
    assert_has(project.estorno("events replay --all").await.ok(), "180 events replayed");
    endpoint.wait_for_calls(360).await;
    let in_order = app.column("SELECT id FROM estorno.outbox WHERE topic = 'rare' ORDER BY seq").await;
    assert_eq!(endpoint.ids(), [&in_order[..], &in_order].concat());
    node.stop().await;
    project.configure(&format!("outbox.retention = '0s'\n{}topics = ['rare']", route("main", &endpoint)));
    project.estorno("purge").await.ok();
    assert_eq!(app.number("SELECT count(*) FROM estorno.outbox WHERE topic = 'rare'").await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stricter_default_isolation_causes_no_reload() {
    let endpoint = Endpoint::accepting();
    let (project, app) = Project::routing_to(Database::new(Kind::Postgres).await, &endpoint.url, "").await;
    let (name, operator) = (project.database.name(), project.database.session().await);
    app.run(&format!("ALTER DATABASE {name} SET default_transaction_isolation = 'serializable'")).await;
    let node = project.start().await;
    app.emit("first", "k").await;
    project.wait_until_drained().await;
    operator.run("BEGIN; UPDATE estorno.routes SET paused = false").await;
    app.emit("second", "k").await;
    let waiting = format!(
        "SELECT count(*) FROM pg_stat_activity WHERE datname = '{name}' AND wait_event_type = 'Lock'"
    );
    eventually("the route waits for its row", async || app.number(&waiting).await > 0).await;
    operator.run("COMMIT").await;
    project.wait_until_drained().await;
    assert_eq!(endpoint.ids(), ["first", "second"]);
    assert!(!node.log().contains("WARN"), "{}", node.log());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_that_is_moved_over_the_sqlite_file_is_used_or_else_refused() {
    let endpoint = Endpoint::accepting();
    let (project, app) = Project::routing_to(Database::new(Kind::Sqlite).await, &endpoint.url, "").await;
    drop(app);
    project.shell("sqlite3 shop.db '.backup first.db' '.backup second.db'").await.ok();
    let node = project.start().await;
    node.freeze().await;
    project.shell("rm shop.db-wal shop.db-shm; mv first.db shop.db").await.ok();
    project.database.session().await.emit_many("e", 3, 1).await;
    node.signal("CONT").await;
    endpoint.wait_for_event("e3").await;
    assert_eq!(HashSet::<_>::from_iter(endpoint.ids()).len(), 3);

    project.shell("mv second.db shop.db").await.ok();
    node.fails("delete its -wal and -shm files").await;
}
