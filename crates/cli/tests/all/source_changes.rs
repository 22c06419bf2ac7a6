//! Sources whose ids come again, and whose columns change.

use std::collections::BTreeSet;

use crate::{sources::with_tables, support::*};

on_poll_and_wal!(
    equal_ids_are_different_events,
    a_row_that_changed_after_its_copy_is_not_deleted_for_the_old_one,
    a_column_that_gets_another_type_corrupts_nothing,
    a_start_time_drops_no_row_that_is_written_later,
);

fn source(table: &str, settings: &str) -> String {
    format!(
        "[[source]]\ntable = '{table}'\nstart = 'earliest'\ntopic = 'orders'\ncolumns.id = 'id'\ncolumns.payload = 'body'\n{settings}\n"
    )
}

fn table(name: &str) -> String {
    format!("CREATE TABLE {name} (id text PRIMARY KEY, body text);")
}

fn bodies(calls: &[Call]) -> Vec<String> {
    let mut bodies =
        Vec::from_iter(calls.iter().map(|call| String::from_utf8_lossy(&call.body).into_owned()));
    bodies.sort();
    bodies
}

async fn wait_until_empty(app: &Session, table: &str) {
    eventually("the rows are deleted", async || {
        app.number(&format!("SELECT count(*) FROM {table}")).await == 0
    })
    .await;
}

async fn equal_ids_are_different_events(database: Database) {
    let sources = ["a", "b"].map(|name| source(name, "delete_when_sent = true"));
    let (project, app, endpoint) =
        with_tables(database, &(table("a") + &table("b")), &sources.concat()).await;
    let _node = project.start().await;
    for tables in [&["a", "b"][..], &["a"], &["a"]] {
        app.run(&String::from_iter(
            tables.iter().map(|table| format!("INSERT INTO {table} VALUES ('order-42', 'same');")),
        ))
        .await;
        wait_until_empty(&app, "(TABLE a UNION TABLE b) both_tables").await;
    }
    let ids = endpoint.ids();
    assert_eq!((ids.len(), BTreeSet::from_iter(&ids).len()), (4, 4), "{ids:?}");
    assert!(ids.contains(&"order-42".to_owned()));
    app.run("INSERT INTO estorno.outbox (id, topic, payload) VALUES ('43', 'orders', 'same'); INSERT INTO a VALUES ('43', 'same')").await;
    endpoint.wait_for_calls(6).await;
}

async fn a_row_that_changed_after_its_copy_is_not_deleted_for_the_old_one(database: Database) {
    let (project, app, endpoint) =
        with_tables(database, &table("a"), &source("a", "delete_when_sent = true")).await;
    let _node = project.start().await;
    endpoint.answer(|_| Reply::Status(422));
    app.run("INSERT INTO a VALUES ('1', 'old')").await;
    project.wait_for_state("parked", 1).await;
    app.run("UPDATE a SET body = 'new'; ALTER TABLE a ALTER body TYPE varchar(200)").await;
    endpoint.answer(|_| Reply::OK);
    project.estorno("events retry --all").await.ok();
    wait_until_empty(&app, "a").await;
    assert_eq!(bodies(&endpoint.calls()), ["new", "old", "old"]);
}

async fn a_column_that_gets_another_type_corrupts_nothing(database: Database) {
    let (project, app, endpoint) =
        with_tables(database, &table("a"), &source("a", "delete_when_sent = true")).await;
    let _node = project.start().await;
    app.run("INSERT INTO a VALUES ('1', 'one')").await;
    endpoint.wait_for_calls(1).await;
    app.run("ALTER TABLE a ALTER body TYPE bytea USING convert_to(body, 'UTF8'); INSERT INTO a VALUES ('2', 'two')").await;
    wait_until_empty(&app, "a").await;
    assert_eq!(bodies(&endpoint.calls()), ["one", "two"]);
}

async fn a_start_time_drops_no_row_that_is_written_later(database: Database) {
    let start = jiff::Timestamp::now() - std::time::Duration::from_secs(300);
    let source = source("a", "delete_when_sent = true\ncolumns.created_at = 'at'")
        .replace("earliest", &start.to_string());
    let tables = format!(
        "ALTER DATABASE {} SET timezone = 'Europe/Berlin'; CREATE TABLE a (id text PRIMARY KEY, body text, at timestamp(3));
         INSERT INTO a VALUES ('old', 'old', '2020-01-01 00:00:00.4'), ('recent', 'recent', now() AT TIME ZONE 'UTC')",
        database.name()
    );
    let (project, app, endpoint) = with_tables(database, &tables, &source).await;
    let _node = project.start().await;
    app.run("INSERT INTO a VALUES ('backdated', 'backdated', '2020-01-01 12:00')").await;
    wait_until_empty(&app, "a WHERE id <> 'old'").await;
    app.run("ALTER TABLE a ALTER at TYPE timestamp(0); INSERT INTO a VALUES ('later', 'later')").await;
    wait_until_empty(&app, "a WHERE id <> 'old'").await;
    assert_eq!(bodies(&endpoint.calls()), ["backdated", "later", "recent"]);
    assert_eq!(
        endpoint.calls().iter().find(|call| call.id() == "backdated").unwrap().header("ce-time"),
        "2020-01-01T12:00:00Z"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn deleted_rows_are_read_as_they_were_written_and_only_once() {
    let fleeting = |key: &str| source("a", &format!("deleted_by_application = true\ncolumns.key = '{key}'"));
    let tables = "CREATE TABLE a (id text PRIMARY KEY, unused int, k text, body text)";
    let (project, app, endpoint) =
        with_tables(Database::with_wal(Version::Usual).await, tables, &fleeting("k")).await;
    let write = |key: &str, body: &str| {
        format!("INSERT INTO a (id, {key}, body) VALUES ('1', '7', '{body}'); DELETE FROM a;")
    };
    let node = project.start().await;
    app.run(&write("k", "one").repeat(2)).await;
    project.wait_for_state("delivered", 2).await;
    node.kill().await;

    app.run(&write("k", "two")).await;
    app.run("ALTER TABLE a RENAME k TO order_id; ALTER TABLE a DROP unused, ALTER body TYPE bytea USING body::bytea").await;
    app.run(&write("order_id", "three")).await;
    project.configure(&format!(
        "[[route]]\nname = 'main'\nto = '{}'\n{}",
        endpoint.url,
        fleeting("order_id")
    ));
    let node = project.start().await;
    let calls = endpoint.wait(|calls| calls.iter().any(|call| call.body == "three")).await;
    assert_eq!(bodies(&calls), ["one", "one", "three", "two"]);
    assert!(calls.iter().all(|call| call.key() == "7"));
    assert_eq!(BTreeSet::from_iter(endpoint.ids()).len(), 4);

    node.stop().await;
    app.run(&write("order_id", "unread").repeat(3)).await;
    project.configure("");
    project.estorno("sources forget a").await.fails(1, "only copy of 3 deleted rows");
    project.estorno("sources forget a --yes").await.ok();
}

#[tokio::test(flavor = "multi_thread")]
async fn what_format_1_skipped_stays_skipped_and_its_ids_can_be_used_again() {
    let source = source("a", "delete_when_sent = true").replace("earliest", "now");
    let tables = table("a") + "INSERT INTO a VALUES ('1', 'old'), ('2', 'old')";
    let (project, app, endpoint) = with_tables(Database::new(Kind::Postgres).await, &tables, &source).await;
    project.estorno("migrate").await.ok();
    app.run("UPDATE estorno.imports SET digest = NULL, xid = NULL; UPDATE estorno.sources SET column_names = '{}', version = 1").await;
    let _node = project.start().await;
    app.run("DELETE FROM a WHERE id = '1'; INSERT INTO a VALUES ('1', 'new')").await;
    wait_until_empty(&app, "a WHERE id = '1'").await;
    assert_eq!(bodies(&endpoint.calls()), ["new"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backlog_from_the_wal_keeps_its_order_and_the_rows_whose_ids_are_taken() {
    let sources = source("a", "deleted_by_application = true") + &source("b", "delete_when_sent = true");
    let database = Database::with_wal(Version::Usual).await;
    let (project, app) = Project::new(database, &sources).await;
    app.run(&(table("a") + &table("b"))).await;
    project.estorno("migrate").await.ok();
    let fill = |table, prefix| {
        format!("INSERT INTO {table} SELECT '{prefix}' || n, n FROM generate_series(1, 1000) n;")
    };
    let copied = async |count| {
        eventually("the rows are copied", async || {
            app.number("SELECT count(*) FROM estorno.outbox").await >= count
        })
        .await;
    };
    let _node = project.start().await;
    for (round, (table, prefix)) in (1..).zip([("a", "x"), ("b", "y"), ("a", "x"), ("b", "x")]) {
        app.run(&(fill(table, prefix) + "DELETE FROM a")).await;
        copied(1000 * round).await;
    }
    let bodies = app.column("SELECT payload FROM estorno.outbox ORDER BY seq").await;
    assert!(bodies.into_iter().eq((0..4000).map(|row| (row % 1000 + 1).to_string())));
    assert_eq!(app.number("SELECT count(*) FROM estorno.outbox WHERE id NOT LIKE '%-%'").await, 2000);
    assert_eq!(app.number("SELECT count(*) FROM estorno.imports WHERE event_id IS NOT NULL").await, 2000);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_refuses_its_marks_stops_neither_marks_nor_pruning_in_another() {
    let tables = "CREATE TABLE a (id serial PRIMARY KEY, body text, sent bool, at timestamptz DEFAULT now());
        CREATE TABLE b (LIKE a INCLUDING ALL);
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE division_by_zero; END';
        CREATE TRIGGER refuse BEFORE UPDATE ON a FOR EACH ROW EXECUTE FUNCTION refuse();
        INSERT INTO a (body) VALUES ('1'); INSERT INTO b (body) VALUES ('2')";
    let sources = ["a", "b"].map(|table| {
        format!(
            "[[source]]\ntable = '{table}'\nstart = 'earliest'\ntopic = 'orders'\npublished = 'sent'\nretention = '1s'
             columns = {{ id = 'id', payload = 'body', created_at = 'at' }}\n"
        )
    });
    let (project, app, _endpoint) =
        with_tables(Database::new(Kind::Postgres).await, tables, &sources.concat()).await;
    let _node = project.start().await;
    wait_until_empty(&app, "b").await;
}
