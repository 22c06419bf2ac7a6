//! What an erasure finds when the links between a person's events and sagas are weak or gone.

use crate::{
    erasure::{assert_lacks, contents},
    sagas::shop,
    support::*,
};

on_every_database!(
    a_saga_that_copied_an_erased_event_is_named,
    a_reply_is_found_after_its_command_has_gone,
    an_interrupted_giving_up_is_finished_by_running_it_again,
    a_second_erasure_reaches_the_sagas_behind_those_that_the_first_erased,
);

const WAITING: &str = "[[step]]\nname = 'pay'\nsignal = 'paid'";
const COMMANDING: &str = "[[step]]\nname = 'pay'\naction = { topic = 'pay' }\npivot = true";
const ROUTES: &str = "route = [
    { name = 'start', topics = ['orders'], to = 'saga:order', saga_id = 'event.payload.order' },
    { name = 'paid', topics = ['payments'], to = 'saga:order', saga_id = 'event.payload.order', signal = 'paid' },
    { name = 'receipt', topics = ['payments'], to = 'saga:receipt', saga_id = 'event.id' },
    { name = 'rest', topics = ['pay', 'replies'], to = 'stdout:' },
]";

async fn with_order(database: Database, order: &str) -> (Project, Session, Node) {
    let (project, app) = shop(database, &Endpoint::accepting(), order).await;
    project.write("sagas/receipt.toml", WAITING);
    let routes = ROUTES.lines().filter(|line| order == WAITING || !line.contains("signal ="));
    project.configure(&Vec::from_iter(routes).join("\n"));
    let node = project.start().await;
    (project, app, node)
}

async fn emit(app: &Session, id: &str, topic: &str, key: &str, order: &str) {
    app.run(&format!(
        r#"INSERT INTO estorno.outbox (id, topic, key, payload) VALUES ('{id}', '{topic}', '{key}', '{{"order": "{order}", "name": "Anastasia"}}')"#
    ))
    .await;
}

async fn command_id(app: &Session) -> String {
    let find = "SELECT id FROM estorno.outbox WHERE topic = 'pay'";
    eventually("the command is written", async || !app.column(find).await.is_empty()).await;
    app.column(find).await.remove(0)
}

async fn a_saga_that_copied_an_erased_event_is_named(database: Database) {
    let (project, app, node) = with_order(database, WAITING).await;
    emit(&app, "ordered", "orders", "zoe", "o1").await;
    node.put("order/o2", "{}").await;
    node.wait_for("o1", "/state", "running").await;
    emit(&app, "paid-1", "payments", "o1", "o1").await;
    emit(&app, "paid-2", "payments", "ana", "o2").await;
    node.ended("o1").await;
    node.ended("o2").await;
    project.wait_until_drained().await;
    app.run("DELETE FROM estorno.outbox WHERE id = 'paid-2'").await;

    assert_has(project.estorno("erase --key zoe").await.ok(), "the saga receipt/paid-1\n");
    assert_has(project.estorno("erase --key ana").await.ok(), "the saga order/o2\n");
}

async fn a_reply_is_found_after_its_command_has_gone(database: Database) {
    let (project, app, node) = with_order(database, COMMANDING).await;
    node.put("order/o1", "{}").await;
    let command = command_id(&app).await;
    project.estorno("erase --saga order/o1 --yes --give-up").await.ok();
    app.run("DELETE FROM estorno.outbox WHERE topic = 'pay'").await;
    app.run(&format!("INSERT INTO estorno.outbox (topic, causation_id, payload) VALUES ('replies', '{command}', 'Anastasia')")).await;
    project.wait_until_drained().await;
    assert_has(project.estorno("erase --saga order/o1 --yes").await.ok(), "Erased 1 event");
    assert_lacks(&contents(&project).await, "Anastasia");
}

async fn an_interrupted_giving_up_is_finished_by_running_it_again(database: Database) {
    let (project, app, node) = with_order(database, COMMANDING).await;
    emit(&app, "ordered", "orders", "ana", "o1").await;
    command_id(&app).await;
    project.wait_until_drained().await;
    node.stop().await;
    app.run("DELETE FROM estorno.outbox WHERE id = 'ordered'").await;
    // Events are erased after the sagas are given up.
    let (refuse, allow) = match project.database.kind {
        Kind::Sqlite => (
            "CREATE TRIGGER refuse BEFORE UPDATE ON estorno_outbox BEGIN SELECT RAISE(ABORT, 'refused'); END",
            "DROP TRIGGER refuse",
        ),
        _ => (
            "ALTER TABLE estorno.outbox ADD CONSTRAINT refuse CHECK (payload IS NOT NULL)",
            "ALTER TABLE estorno.outbox DROP CONSTRAINT refuse",
        ),
    };
    app.run(refuse).await;
    project.estorno("erase --key ana --yes --give-up").await.fails(1, "refuse");
    assert_eq!(app.column("SELECT state FROM estorno.sagas").await, ["abandoned"]);
    app.run(allow).await;
    project.estorno("erase --key ana --yes").await.ok();
    assert_lacks(&contents(&project).await, "Anastasia");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_import_hides_none_of_a_sagas_own_events() {
    let (project, app, node) = with_order(Database::new(Kind::Sqlite).await, COMMANDING).await;
    app.run(
        r#"WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 100001)
           INSERT INTO estorno.outbox (id, topic, key, correlation_id) SELECT 'e' || i, 'unrouted', 'k' || i, 'import' FROM n;
           INSERT INTO estorno.outbox (topic, key, correlation_id, payload)
           VALUES ('orders', 'ana', 'import', '{"order": "o1", "name": "Anastasia"}')"#,
    )
    .await;
    command_id(&app).await;
    node.stop().await;
    let report = project.estorno("erase --key ana --yes --give-up").await.ok();
    assert_has(&report, "Erased 2 events, 1 saga.");
    assert_has(&report, "over 100000 events or sagas have that id");
    assert_lacks(&contents(&project).await, "Anastasia");
}

async fn a_second_erasure_reaches_the_sagas_behind_those_that_the_first_erased(database: Database) {
    let (project, app) = shop(database, &Endpoint::accepting(), WAITING).await;
    let node = project.start().await;
    for id in ["first", "last"] {
        node.put(&format!("order/{id}"), r#"{"name": "Anastasia"}"#).await;
    }
    node.stop().await;
    project.estorno("erase --saga order/first --yes --give-up").await.ok();
    let digits = Vec::from_iter((0..10).map(|digit| format!("SELECT {digit} AS n"))).join(" UNION ");
    app.run(&format!(
        "INSERT INTO estorno.sagas (name, id, nonce, shard, definition, correlation_id, state, started_at, ended_at, progress, input)
         WITH digits AS ({digits})
         SELECT name, 100000 + a.n + 10 * b.n + 100 * c.n + 1000 * d.n + 10000 * e.n, nonce, shard, definition, 'import', state,
             started_at, ended_at, progress, input
         FROM estorno.sagas, digits a, digits b, digits c, digits d, digits e WHERE id = 'first'"
    ))
    .await;
    app.run("UPDATE estorno.sagas SET correlation_id = 'import' WHERE name = 'order' AND id = 'last'").await;
    assert_has(project.estorno("erase --correlation-id import --yes --give-up").await.ok(), "Erased 1 saga.");
    assert_eq!(app.column("SELECT id FROM estorno.sagas WHERE input LIKE '%Anastasia%'").await, [""; 0]);
}
