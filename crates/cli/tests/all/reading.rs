//! An event is delivered if and only if its transaction committed.

use std::time::Duration;

use crate::support::*;

on_every_capture!(a_rolled_back_event_is_never_sent, a_backlog_drains_in_order_with_no_repeats);

async fn a_rolled_back_event_is_never_sent(database: Database) {
    let endpoint = Endpoint::accepting();
    let (project, app) = Project::routing_to(database, &endpoint.url, "").await;
    let _node = project.start().await;
    let idle = project.database.session().await;
    match project.database.kind {
        Kind::Postgres => idle.run("BEGIN; SELECT pg_current_xact_id()").await,
        Kind::MySql | Kind::MariaDb => {
            idle.run("BEGIN; INSERT INTO estorno.outbox (topic) VALUES ('open')").await
        }
        Kind::Sqlite => idle.run("BEGIN DEFERRED; SELECT count(*) FROM estorno.outbox").await,
    };
    app.run("BEGIN;").await;
    app.emit("rolled-back", "k").await;
    app.run("ROLLBACK").await;
    app.emit("committed", "k").await;
    endpoint.wait_for_event("committed").await;
    assert_eq!(endpoint.ids(), ["committed"]);
}

on_poll_and_wal!(a_commit_that_comes_after_later_events_were_sent_arrives_even_across_a_restart);

async fn a_commit_that_comes_after_later_events_were_sent_arrives_even_across_a_restart(database: Database) {
    let endpoint = Endpoint::accepting();
    let (project, app) = Project::routing_to(database, &endpoint.url, "").await;
    let node = project.start().await;
    let (slow, slower) = (project.database.session().await, project.database.session().await);
    for (session, id) in [(&slower, "slower"), (&slow, "slow")] {
        session.run("BEGIN; SAVEPOINT inner_work").await;
        session.emit(id, id).await;
    }
    app.emit("quick", "quick").await;
    endpoint.wait_for_event("quick").await;
    slow.run("COMMIT").await;
    endpoint.wait_for_event("slow").await;
    node.stop().await;
    slower.run("COMMIT").await;
    let _node = project.start().await;
    endpoint.wait_for_event("slower").await;
    assert_eq!(endpoint.ids(), ["quick", "slow", "slower"]);
}

async fn a_backlog_drains_in_order_with_no_repeats(database: Database) {
    let (project, app) = Project::routing_to(database, "stdout:", "").await;
    app.emit_many("e", 30_000, 7).await;
    let node = project.start().await;
    eventually("all are printed", async || node.stdout().lines().count() >= 30_000).await;
    project.wait_until_drained().await;
    let mut last = [0; 7];
    for line in node.stdout().lines() {
        let number = serde_json::from_str::<serde_json::Value>(line).unwrap()["data"].as_u64().unwrap();
        assert!(std::mem::replace(&mut last[number as usize % 7], number) < number);
    }
    assert_eq!(node.stdout().lines().count(), 30_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_busy_node_leaves_sqlite_room_for_the_application() {
    let endpoint = Endpoint::accepting();
    let (project, app) = Project::routing_to(Database::new(Kind::Sqlite).await, "saga:order", "").await;
    project.write(
        "sagas/order.toml",
        format!("[[step]]\nname = 'a'\nread_only = true\naction = '{}'", endpoint.url),
    );
    app.emit_many("e", 20_000, 1000).await;
    let _node = project.start().await;
    let Session::Sqlite(connection) = &app else { unreachable!() };
    // Counting tries rather than time keeps a slow machine from failing this.
    let patient_for_100_tries = |tries| {
        std::thread::sleep(Duration::from_millis(10));
        tries < 100
    };
    connection.lock().unwrap().busy_handler(Some(patient_for_100_tries)).unwrap();
    for write in 1..=30 {
        endpoint.wait_for_calls(write * 50).await;
        app.emit(&format!("own{write}"), "k").await;
    }
    assert_eq!(app.column("PRAGMA journal_mode").await, ["wal"]);
    assert_eq!(app.number("SELECT count(*) FROM estorno.outbox").await, 20_030);
}
