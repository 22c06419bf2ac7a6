//! The order of a polled table's rows on Postgres, when many wait or their transactions overlap.

use crate::{
    sources::{apply_printed_ddl, with_tables},
    support::*,
};

const SOURCE: &str = "[[source]]\ntable = 't'\nstart = 'earliest'\ntopic = 'orders'\npublished = 'sent'
    columns.id = 'id'\ncolumns.key = 'key'\ncolumns.payload = 'body'\ncolumns.created_at = 'at'\n";

async fn with_ids_of(id_type: &str, source: &str) -> (Project, Session, Endpoint) {
    let table = format!(
        "CREATE TABLE t (id {id_type} PRIMARY KEY, key text, body text, at timestamptz DEFAULT now(), sent bool)"
    );
    with_tables(Database::new(Kind::Postgres).await, &table, source).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_with_a_key_and_no_counter_gets_the_ddl_that_keeps_its_order() {
    let (project, app, endpoint) = with_ids_of("text", SOURCE).await;
    project.estorno("check").await.fails(2, "no column counts its rows");
    assert_has(project.estorno("sources suggest t").await.ok(), "ADD estorno_seq");
    apply_printed_ddl(&project, &app).await;

    // This transaction's time and id are the older, and its row is the newer.
    let slow = project.database.session().await;
    slow.run("BEGIN; SELECT pg_current_xact_id()").await;
    app.run("INSERT INTO t (id, key, body) VALUES ('first', 'k', '1')").await;
    slow.run("INSERT INTO t (id, key, body) VALUES ('second', 'k', '2'); COMMIT").await;
    let _node = project.start().await;
    assert_eq!(Vec::from_iter(endpoint.wait_for_calls(2).await.iter().map(Call::id)), ["first", "second"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_needs_no_counter_if_it_has_no_key_or_names_its_order() {
    let (keyless, ..) = with_ids_of("text", &SOURCE.replace("columns.key = 'key'", "")).await;
    keyless.estorno("migrate").await.ok();
    let (by_time, ..) = with_ids_of("text", &format!("{SOURCE}columns.order = 'at'")).await;
    by_time.estorno("check").await.fails(0, "can swap");
    by_time.estorno("migrate").await.ok();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backlog_is_copied_in_pieces_and_a_late_commit_keeps_its_keys_order() {
    let (project, app, _endpoint) = with_ids_of("bigserial", SOURCE).await;
    project.estorno("migrate").await.ok();
    let slow = project.database.session().await;
    slow.run("BEGIN; INSERT INTO t (key, body) VALUES ('late', '1')").await;
    app.run("INSERT INTO t (key, body) SELECT 'k', n FROM generate_series(1, 25000) n").await;
    slow.run("INSERT INTO t (key, body) VALUES ('late', '2')").await;
    app.run("INSERT INTO t (key, body) SELECT 'k', n FROM generate_series(25001, 31000) n").await;

    // The second piece waits for this lock, until the late rows, one before it and one after, have committed.
    let gate = project.database.session().await;
    gate.run("SELECT pg_advisory_lock(1)").await;
    app.run(
        "CREATE FUNCTION gate() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NEW; END';
         CREATE TRIGGER gate BEFORE INSERT ON estorno.outbox FOR EACH ROW WHEN (NEW.payload = '15000') EXECUTE FUNCTION gate()",
    )
    .await;
    let _node = project.launch().await;
    let has = async |events: i64| app.number("SELECT count(*) FROM estorno.outbox").await == events;
    eventually("the first piece", async || has(10_000).await).await;
    slow.run("COMMIT").await;
    app.run("INSERT INTO t (key, body) VALUES ('late', '3')").await;
    gate.run("SELECT pg_advisory_unlock(1)").await;

    eventually("every row", async || has(31_003).await).await;
    let misplaced = "SELECT count(*) FROM (
        SELECT payload::int AS written, row_number() OVER (PARTITION BY key ORDER BY seq) AS place FROM estorno.outbox
    ) o WHERE written <> place";
    assert_eq!(app.number(misplaced).await, 0);
}
