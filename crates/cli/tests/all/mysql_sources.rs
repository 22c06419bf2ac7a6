//! Outbox tables that the application already has, on MySQL and MariaDB.

use std::collections::BTreeSet;

use crate::{
    sources::{BARE, bare_row, numbers, with_tables},
    support::*,
};

on_each!(
    [mysql: Database::new(Kind::MySql).await, mariadb: Database::new(Kind::MariaDb).await]
    a_bare_table_gets_its_ddl_and_keeps_a_late_commit_its_twins_and_the_order,
    a_row_is_marked_or_deleted_only_once_its_own_content_is_sent,
    a_source_starts_where_it_is_told_and_is_pruned_only_if_told,
    equal_ids_are_two_events_and_a_row_that_is_read_again_is_one,
    debeziums_table_is_read_under_its_converters,
    a_changed_column_loses_nothing_and_an_odd_row_stops_no_other,
    rows_of_one_second_keep_their_order,
    a_source_whose_rows_cannot_be_deleted_stops_no_other,
    a_status_that_a_check_constraint_forbids_is_refused,
    a_backlog_of_several_lists_keeps_a_late_commit_ahead_of_its_keys_next_row,
);

async fn apply_printed_ddl(project: &Project, app: &Session) {
    let asked = project.estorno("migrate").await.fails(2, "ALTER TABLE").stderr;
    app.run(asked.split_once("\n\n").unwrap().1).await;
}

fn source(table: &str, settings: &str) -> String {
    format!(
        "[[source]]\ntable = '{table}'\ntopic = 'orders'\ncolumns.id = 'id'\ncolumns.payload = 'body'\n{settings}\n"
    )
}

async fn wait_for_rows(app: &Session, select: &str, rows: &[&str]) {
    eventually(select, async || app.column(select).await == rows).await;
}

async fn a_bare_table_gets_its_ddl_and_keeps_a_late_commit_its_twins_and_the_order(database: Database) {
    let table = "CREATE TABLE outbox (tipo text, payload json, criado_em datetime DEFAULT now())";
    let (project, app, endpoint) =
        with_tables(database, table, &format!("{BARE}time_zone = 'America/Sao_Paulo'")).await;
    app.run(r#"INSERT INTO outbox VALUES ('criado', '{"n": 1, "pedido": {"id": 7}}', '2026-01-01 09:00')"#)
        .await;
    apply_printed_ddl(&project, &app).await;
    let slow = project.database.session().await;
    slow.run(&format!("BEGIN; {}", bare_row(8, 4))).await;
    app.run(&[bare_row(7, 2), bare_row(7, 2), bare_row(7, 3)].concat()).await;
    let _node = project.start().await;
    wait_for_rows(&app, "SELECT count(*) FROM outbox WHERE estorno_sent", &["4"]).await;
    slow.run("COMMIT").await;
    let calls = endpoint.wait_for_calls(5).await;
    assert_eq!((numbers(&calls), calls[0].key()), (vec![1, 2, 2, 3, 4], "7"));
    assert_has(calls[0].header("ce-time"), "2026-01-01T12:00:00");
    assert_eq!(app.run("SELECT * FROM outbox").await[0].len(), 3);
}

async fn a_row_is_marked_or_deleted_only_once_its_own_content_is_sent(database: Database) {
    let kinds = [
        ("flagged", "sent bit(1) NOT NULL DEFAULT 0", "published = 'sent'", "sent = 0"),
        ("`Timed $1`", "`Sent At` datetime", "published = 'Sent At'", "`Sent At` IS NULL"),
        ("queued", "sent boolean", "delete_when_sent = true", "true"),
    ];
    let tables = kinds.map(|(table, column, ..)| {
        format!("CREATE TABLE {table} (id serial, key text, body text CHARSET latin1, {column});")
    });
    let sources = kinds.map(|(table, _, setting, _)| {
        source(table, &format!("start = 'earliest'\ncolumns.key = 'key'\n{setting}"))
    });
    let (project, app, endpoint) = with_tables(database, &tables.concat(), &sources.concat()).await;
    endpoint.answer(|call| Reply::Status(if call.body == "bad" { 422 } else { 200 }));
    app.run("INSERT INTO flagged (body, sent) VALUES ('sent before', 1)").await;
    let open = project.database.session().await;
    open.run("BEGIN").await;
    for (key, (table, ..)) in kinds.iter().enumerate() {
        open.run(&format!("INSERT INTO {table} (body) VALUES ('open all along')")).await;
        app.run(&format!(
            "INSERT INTO {table} (key, body) VALUES ({key}, 'ação'), ({key}, 'bad'), ({key}, 'behind')"
        ))
        .await;
    }
    let wait_until_unsent = async |bodies: &[&str]| {
        for (table, .., unsent) in kinds {
            wait_for_rows(&app, &format!("SELECT body FROM {table} WHERE {unsent} ORDER BY id"), bodies)
                .await;
        }
    };
    let node = project.start().await;
    project.wait_for_state("parked", 3).await;
    wait_until_unsent(&["bad", "behind"]).await;
    assert_eq!(project.json("sources list").await[0]["unsent"], 2);
    node.kill().await;

    endpoint.answer(|_| Reply::OK);
    for (table, ..) in kinds {
        let id = app.number(&format!("SELECT id FROM {table} WHERE body = 'behind'")).await;
        app.run(&format!("UPDATE {table} SET body = 'changed' WHERE id = {id}")).await;
    }
    project.estorno("events retry --all").await.ok();
    let _node = project.start().await;
    wait_until_unsent(&[]).await;
    let calls = endpoint.calls();
    for key in ["0", "1", "2"] {
        let bodies = Vec::from_iter(calls.iter().filter(|call| call.key() == key).map(|call| &call.body));
        assert_eq!(bodies, ["ação", "bad", "bad", "behind", "changed"]);
    }
    assert_eq!(
        (BTreeSet::from_iter(endpoint.ids()).len(), app.number("SELECT count(*) FROM estorno.imports").await),
        (12, 0)
    );
}

async fn a_source_starts_where_it_is_told_and_is_pruned_only_if_told(database: Database) {
    let kinds = [
        ("a", "start = 'now'"),
        ("b", "start = 'now'\npublished = 'sent'\nretention = '1d'"),
        ("c", "start = '2021-01-01T00:00:00Z'\nretention = '1d'"),
    ];
    let tables = kinds.map(|(table, _)| {
        format!(
            "CREATE TABLE {table} (id varchar(9) PRIMARY KEY, body text, at timestamp NULL, sent boolean, n serial, estorno_sent boolean);
             INSERT INTO {table} (id, at) VALUES ('{table}2020', '2020-06-01'), ('{table}2022', '2022-06-01');"
        )
    });
    let sources =
        kinds.map(|(table, settings)| source(table, &format!("columns.created_at = 'at'\n{settings}")));
    let (project, app, endpoint) = with_tables(database, &tables.concat(), &sources.concat()).await;
    project.estorno("migrate").await.ok();
    for (table, _) in kinds {
        app.run(&format!(
            "INSERT INTO {table} (id, at) VALUES ('{table}old', '2020-01-01'), ('{table}new', now())"
        ))
        .await;
    }
    let _node = project.start().await;
    let left = "SELECT id FROM a UNION SELECT id FROM b UNION SELECT id FROM c ORDER BY 1";
    wait_for_rows(&app, left, &["a2020", "a2022", "anew", "aold", "b2020", "b2022", "bnew", "cnew"]).await;
    project.wait_until_drained().await;
    assert_eq!(
        Vec::from_iter(BTreeSet::from_iter(endpoint.ids())),
        ["anew", "aold", "bnew", "bold", "c2022", "cnew", "cold"]
    );
}

async fn equal_ids_are_two_events_and_a_row_that_is_read_again_is_one(database: Database) {
    let tables = ["a", "b"].map(|table| {
        format!("CREATE TABLE {table} (n serial, id varchar(9) NOT NULL UNIQUE, body text, sent boolean);")
    });
    let sources = source("a", "start = 'earliest'\npublished = 'sent'")
        + &source("b", "start = 'earliest'\ndelete_when_sent = true");
    let (project, app, endpoint) = with_tables(database, &tables.concat(), &sources).await;
    let _node = project.start().await;
    let changes = ["INSERT INTO a (id, body) VALUES ('x', '1')", "UPDATE a SET sent = false"]
        .into_iter()
        .chain(["INSERT INTO b (id, body) VALUES ('x', '1')"; 3]);
    for (change, events) in changes.zip([1, 1, 2, 3, 4]) {
        app.run(change).await;
        wait_for_rows(&app, "SELECT id FROM a WHERE sent IS NOT TRUE UNION ALL SELECT id FROM b", &[]).await;
        assert_eq!(
            (endpoint.ids().len(), BTreeSet::from_iter(endpoint.ids()).len()),
            (events, events),
            "{change}"
        );
    }
}

async fn debeziums_table_is_read_under_its_converters(database: Database) {
    let table = "CREATE TABLE outboxevent (id binary(16) PRIMARY KEY, aggregatetype varchar(255) NOT NULL,
        aggregateid varchar(255) NOT NULL, type varchar(255) NOT NULL, payload text) CHARSET utf8mb4";
    let preset = "[[source]]\ntable = 'outboxevent'\npreset = 'debezium'\nstart = 'now'\nkey_converter = 'json'\nvalue_converter = 'json_with_schema'\n";
    let (project, app, endpoint) = with_tables(
        database,
        table,
        &format!("{preset}deleted_by_application = false\ndelete_when_sent = true"),
    )
    .await;
    apply_printed_ddl(&project, &app).await;
    let node = project.start().await;
    app.run("INSERT INTO outboxevent VALUES (x'ff112233445566778899aabbccddeeff', 'order', 'a😀', 'Placed', '{}')").await;
    wait_for_rows(&app, "SELECT type FROM outboxevent", &[]).await;
    let (call, id) = (&endpoint.calls()[0], "ff112233-4455-6677-8899-aabbccddeeff");
    assert_eq!([call.id(), call.header("id"), call.header("ce-topic")], [id, id, "outbox.event.order"]);
    assert_eq!(app.column("SELECT key FROM estorno.outbox").await, [r#""a\uD83D\uDE00""#]);
    assert_eq!(call.body, r#"{"schema":{"type":"string","optional":true},"payload":"{}"}"#);
    node.stop().await;
    project.configure(preset);
    project.estorno("check").await.fails(2, "Have it leave its rows");
}

async fn a_changed_column_loses_nothing_and_an_odd_row_stops_no_other(database: Database) {
    let table = "CREATE TABLE t (id int AUTO_INCREMENT PRIMARY KEY, k text, body text, sent boolean)";
    let (project, app, endpoint) =
        with_tables(database, table, &source("t", "start = 'now'\npublished = 'sent'\ncolumns.key = 'k'"))
            .await;
    let _node = project.start().await;
    app.run("ALTER TABLE t RENAME COLUMN body TO other; INSERT INTO t (other) VALUES ('meanwhile')").await;
    eventually("status says so", async || {
        project.estorno("status").await.stdout.contains("which is no column of it")
    })
    .await;
    app.run("ALTER TABLE t CHANGE other body blob; INSERT INTO t (k, body) VALUES (repeat('k', 30000), ''), (NULL, x'ff00')").await;
    assert_has(&project.wait_for_state("parked", 1).await[0]["error"], "over the limit");
    wait_for_rows(&app, "SELECT id FROM t WHERE sent ORDER BY id", &["1", "3"]).await;
    assert_eq!(
        BTreeSet::from_iter(endpoint.calls().iter().map(|call| &call.body[..])),
        [&b"meanwhile"[..], b"\xff\0"].into()
    );
}

async fn rows_of_one_second_keep_their_order(database: Database) {
    let table =
        "CREATE TABLE outbox (id char(1) PRIMARY KEY, at datetime, owner text DEFAULT ('k'), body text)";
    let settings = "start = 'earliest'\ndelete_when_sent = true\ncolumns.order = 'at'\ncolumns.key = 'owner'";
    let (project, app, endpoint) = with_tables(database, table, &source("outbox", settings)).await;
    apply_printed_ddl(&project, &app).await;
    for id in ["c", "a", "b"] {
        app.run(&format!("INSERT INTO outbox (id, at, body) VALUES ('{id}', '2026-01-01', '1')")).await;
    }
    let _node = project.start().await;
    endpoint.wait_for_calls(3).await;
    assert_eq!(endpoint.ids(), ["c", "a", "b"]);
}

async fn a_source_whose_rows_cannot_be_deleted_stops_no_other(database: Database) {
    let tables = "CREATE TABLE kept (id serial, body text); CREATE TABLE free (id serial, body text);
        CREATE TABLE child (parent bigint unsigned, FOREIGN KEY (parent) REFERENCES kept (id))";
    let sources = ["kept", "free"].map(|table| source(table, "start = 'earliest'\ndelete_when_sent = true"));
    let (project, app, endpoint) = with_tables(database, tables, &sources.concat()).await;
    app.run("INSERT INTO kept VALUES (1, '1'); INSERT INTO child VALUES (1)").await;
    let node = project.start().await;
    eventually("the delete is refused", async || node.log().contains("for the source kept")).await;
    app.run("INSERT INTO free VALUES (1, '2')").await;
    endpoint.wait_for_calls(2).await;
    wait_for_rows(&app, "SELECT count(*) FROM free", &["0"]).await;
}

async fn a_status_that_a_check_constraint_forbids_is_refused(database: Database) {
    let table = "CREATE TABLE outbox (id serial, body text CHECK (body <> ''),
        state varchar(9) CHECK (state IN ('NEW', 'DONE', '$1', 'key')), CHECK (state <> 'NEW' OR body IS NOT NULL))";
    let marked = |sent| {
        source(
            "outbox",
            &format!("start = 'now'\npublished = {{ column = 'state', unsent = 'NEW', sent = '{sent}' }}"),
        )
    };
    let (project, ..) = with_tables(database, table, &marked("DONE")).await;
    project.estorno("check").await.ok();
    project.configure(&marked("SENT"));
    project.estorno("check").await.fails(2, "cannot hold `SENT`");
}

async fn a_backlog_of_several_lists_keeps_a_late_commit_ahead_of_its_keys_next_row(database: Database) {
    let (project, app) =
        Project::new(database, &source("outbox", "start = 'earliest'\npublished = 'sent'")).await;
    app.run("CREATE TABLE outbox (id serial, body text, sent boolean)").await;
    project.estorno("migrate").await.ok();
    let slow = project.database.session().await;
    slow.run("BEGIN; INSERT INTO outbox (body) VALUES ('late')").await;
    app.run("INSERT INTO outbox (body) WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 20100) SELECT n FROM numbers").await;
    let _node = project.start().await;
    let copied = async || app.number("SELECT count(*) FROM estorno.outbox").await;
    eventually("the first list is being copied", async || copied().await > 0).await;
    slow.run("COMMIT; INSERT INTO outbox (body) VALUES ('next')").await;
    eventually("every row is copied", async || copied().await == 20_102).await;
    let expected = (1..=20_100).map(|number| number.to_string()).chain(["late".into(), "next".into()]);
    assert!(app.column("SELECT payload FROM estorno.outbox ORDER BY seq").await.into_iter().eq(expected));
}
