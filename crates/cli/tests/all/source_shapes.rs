//! The outbox tables of other teams and projects, and the commands that help to map them.

use serde_json::{Value, json};

use crate::{sources::with_tables, support::*};

on_each!(
    [
        poll: Database::new(Kind::Postgres).await,
        wal: Database::with_wal(Version::Usual).await,
        mysql: Database::new(Kind::MySql).await,
        mariadb: Database::new(Kind::MariaDb).await
    ]
    a_status_is_marked_and_its_other_values_are_left_alone,
    keys_and_headers_in_any_form_arrive_as_they_were_previewed,
    the_presets_read_their_projects_tables,
    an_id_that_is_not_unique_loses_no_row_and_a_new_index_repeats_none,
    a_suggested_mark_is_one_that_works,
);

/// Writes the DDL, given for Postgres, in the database's own words.
fn ddl(database: &Database, text: &str) -> String {
    let to_mysql = [
        ("CREATE TYPE progress AS ENUM ('DRAFT', 'PENDING', 'SENT');", ""),
        (" progress", " enum('DRAFT', 'PENDING', 'SENT')"),
        ("bigserial", "bigint AUTO_INCREMENT"),
        (" uuid", " char(36)"),
        ("bytea", "blob"),
        ("jsonb", "json"),
        ("timestamptz", "datetime(6)"),
    ];
    match database.url.starts_with("mysql") {
        true => to_mysql.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to)),
        false => text.to_owned(),
    }
}

/// Quotes names as the database does. They are written in backticks.
fn quoted(project: &Project, sql: &str) -> String {
    if project.database.url.starts_with("mysql") { sql.to_owned() } else { sql.replace('`', "\"") }
}

fn add_source(project: &Project, source: &str) {
    let config = std::fs::read_to_string(project.folder().join("estorno.toml")).unwrap();
    project.write("estorno.toml", format!("{config}\n{source}"));
}

async fn a_status_is_marked_and_its_other_values_are_left_alone(database: Database) {
    let table = ddl(
        &database,
        "CREATE TYPE progress AS ENUM ('DRAFT', 'PENDING', 'SENT');
         CREATE TABLE `OutboxMessages` (`Number` bigserial PRIMARY KEY, `MessageId` uuid, `Body` text, `Status` progress,
             `Millis` bigint, `Tenant` int, `Origin` text, `Subject` text)",
    );
    let (project, app, endpoint) = with_tables(database, "SELECT 1", "").await;
    let run = async |sql: &str| app.run(&quoted(&project, sql)).await;
    run(&table).await;
    let uuid = "7f1d0b9e-0000-4000-8000-000000000001";
    run(&format!(
        "INSERT INTO `OutboxMessages` (`MessageId`, `Body`, `Status`, `Millis`, `Tenant`, `Origin`, `Subject`) VALUES
             (NULL, 'early', 'PENDING', 1000000000000, 1, NULL, NULL), (NULL, 'old', 'SENT', 1000000000, 1, NULL, NULL),
             (NULL, 'draft', 'DRAFT', 1767225600000, 1, NULL, NULL), ('{uuid}', 'one', 'PENDING', 1767225600123, 7, '/shop', 'a b'),
             ('{uuid}', 'twin', 'PENDING', 1767225600, 7, NULL, NULL), (NULL, '', 'PENDING', 1767225600000, 7, NULL, NULL)"
    ))
    .await;
    let source = r#"[[source]]
        table = "OutboxMessages"
        start = "2020-01-01T00:00:00Z"
        retention = "1d"
        topic = "orders"
        published = { column = "status", unsent = "PENDING", sent = "SENT" }
        columns = { id = '"MessageId"', payload = "Body", key = "Tenant", created_at = "Millis", headers = { tenant = "Tenant", ce_source = "Origin", ce-subject = "Subject" } }"#;
    let config = std::fs::read_to_string(project.folder().join("estorno.toml")).unwrap();
    add_source(&project, &source.replace("\"SENT\"", "\"DONE\""));
    project.estorno("check").await.fails(2, "cannot hold `DONE`");
    project.write("estorno.toml", format!("{config}\n{}", source.replace("retention", "# retention")));
    project.estorno("check").await.ok();

    let node = project.start().await;
    let calls = endpoint.wait_for_calls(3).await;
    assert_eq!(Vec::from_iter(calls.iter().map(|call| &call.body[..])), [&b"one"[..], b"twin", b""]);
    let names = ["ce-id", "ce-time", "ce-partitionkey", "tenant", "ce-source", "ce-subject"];
    assert_eq!(
        names.map(|name| calls[0].header(name)),
        [uuid, "2026-01-01T00:00:00.123Z", "7", "7", "/shop", "a%20b"]
    );
    assert_eq!((calls[1].id().len(), calls[1].header("ce-time")), (uuid.len() + 13, "2026-01-01T00:00:00Z"));
    assert!(calls[2].id().starts_with("OutboxMessages-6-"), "{}", calls[2].id());
    let tombstones = "SELECT count(*) FROM estorno.outbox WHERE payload IS NULL AND payload_bytes IS NULL";
    assert_eq!(app.number(tombstones).await, 1);

    run("UPDATE `OutboxMessages` SET `Status` = 'PENDING' WHERE `Number` = 3").await;
    assert_eq!(endpoint.wait_for_calls(4).await[3].body, "draft");
    run("INSERT INTO `OutboxMessages` (`Body`, `Status`, `Millis`) VALUES ('kept', 'DRAFT', 1000000000000)")
        .await;
    let left = async |test: &str| {
        run(&format!("SELECT `Body` FROM `OutboxMessages` WHERE {test} ORDER BY `Number`")).await.concat()
    };
    eventually("the rows are marked", async || left("`Status` <> 'SENT'").await == ["early", "kept"]).await;
    node.stop().await;
    project.write("estorno.toml", format!("{config}\n{source}"));
    let _node = project.start().await;
    eventually("only the sent rows are pruned", async || left("true").await == ["early", "kept"]).await;
    assert_eq!(endpoint.calls().len(), 4);
}

async fn keys_and_headers_in_any_form_arrive_as_they_were_previewed(database: Database) {
    let table = "CREATE TABLE outbox (id bigserial PRIMARY KEY, topic text, message_key bytea, payload text, headers text, sent smallint DEFAULT 0)";
    let table = ddl(&database, table);
    let binary = if database.url.starts_with("mysql") { "x'ff00'" } else { r"'\xff00'" };
    let (project, app, endpoint) = with_tables(database, &table, "").await;
    let cases = [
        ("'ação'", "", "ação", json!({})),
        ("'a'", r#""""#, "a", json!({})),
        (
            binary,
            "{\"n\": 19.90, \"no\": null, \"deep\": {\"a\":\n[1]}}",
            "ff00",
            json!({"n": "19.90", "deep": "{\"a\": [1]}"}),
        ),
        (
            "'b'",
            r#"[{"name": "a", "value": 1}, {"Key": "a", "Value": "2"}, ["b", true]]"#,
            "b",
            json!({"a": "1, 2", "b": "true"}),
        ),
    ];
    let mut previews = Vec::new();
    let mut suggested = Value::Null;
    for (key, headers, ..) in &cases {
        app.run(&format!(
            "INSERT INTO outbox (topic, message_key, payload, headers) VALUES ('t', {key}, 'x', '{headers}')"
        ))
        .await;
        suggested = project.json("sources suggest outbox").await;
        previews.push(suggested["events"][0].clone());
    }
    assert_eq!(suggested["needs"], Value::Null);
    assert_eq!(app.number("SELECT count(*) FROM estorno.sources").await, 0);
    add_source(&project, &project.estorno("sources suggest outbox").await.ok());
    app.run(r#"INSERT INTO outbox (topic, payload, headers) VALUES ('t', 'x', '[{"name": "no value"}]')"#)
        .await;
    assert_has(project.estorno("check").await.stderr, "1 of its 5 newest rows would be parked");

    let _node = project.start().await;
    assert_has(&project.wait_for_state("parked", 1).await[0]["error"], "`headers` is not a JSON object");
    endpoint.wait_for_calls(cases.len()).await;
    let stored = app.run("SELECT key, coalesce(headers, '{}') FROM estorno.outbox ORDER BY seq").await;
    for (((.., key, headers), preview), stored) in cases.iter().zip(previews).zip(stored) {
        assert_eq!((&preview["key"], &preview["headers"]), (&json!(key), headers));
        assert_eq!((&*stored[0], &serde_json::from_str::<Value>(&stored[1]).unwrap()), (*key, headers));
    }
    eventually("the rows are marked", async || {
        app.column("SELECT sent FROM outbox ORDER BY id").await == ["1", "1", "1", "1", "0"]
    })
    .await;
}

async fn an_id_that_is_not_unique_loses_no_row_and_a_new_index_repeats_none(database: Database) {
    let table = ddl(
        &database,
        "CREATE TABLE t (n bigserial PRIMARY KEY, id varchar(9) NOT NULL, body text, sent smallint DEFAULT 0)",
    );
    let source = "[[source]]\ntable = 't'\nstart = 'now'\ntopic = 'a'\npublished = 'sent'\ncolumns = { id = 'id', payload = 'body' }";
    let (project, app, endpoint) = with_tables(database, &table, source).await;
    let insert = async |id: &str, body: &str| {
        app.run(&format!("INSERT INTO t (id, body) VALUES ('{id}', '{body}')")).await
    };
    insert("old", "skipped").await;
    let node = project.start().await;
    // The id is also the number of the row that was skipped.
    for (count, body) in (1..).zip(["on", "off", "on"]) {
        insert("1", body).await;
        assert_eq!(endpoint.wait_for_calls(count).await[count - 1].body, body);
    }
    eventually("the rows are marked", async || app.number("SELECT sum(sent) FROM t").await == 3).await;
    node.stop().await;
    app.run("DELETE FROM t WHERE sent = 1; CREATE UNIQUE INDEX by_id ON t (id)").await;
    let _node = project.start().await;
    insert("new", "last").await;
    endpoint.wait_for_event("new").await;
    project.wait_until_drained().await;
    assert_eq!(endpoint.calls().len(), 4);
}

async fn a_suggested_mark_is_one_that_works(database: Database) {
    let cases = [
        (
            "status progress, published_at timestamptz",
            r#"{ column = "status", unsent = "PENDING", sent = "SENT" }"#,
        ),
        ("status smallint DEFAULT '1'", r#"{ column = "status", unsent = 1, sent = 2 }"#),
        ("completion_date timestamptz", r#""completion_date""#),
        ("sent_at timestamptz, sent bool GENERATED ALWAYS AS (sent_at IS NOT NULL) STORED", r#""sent_at""#),
        ("status progress, published bool", r#""published""#),
    ];
    let tables = cases.iter().enumerate().map(|(number, (columns, _))| {
        format!("CREATE TABLE t{number} (id bigserial PRIMARY KEY, body text, tenant int, available_at timestamptz, {columns});")
    });
    let tables =
        format!("CREATE TYPE progress AS ENUM ('DRAFT', 'PENDING', 'SENT'); {}", String::from_iter(tables));
    let tables = ddl(&database, tables.trim_end_matches(';'));
    let (project, ..) = with_tables(database, &tables, "").await;
    for (number, (_, mark)) in cases.iter().enumerate() {
        let suggested = project.estorno(&format!("sources suggest t{number}")).await.ok();
        assert_has(&suggested, &format!("published = {mark}"));
        assert_eq!(suggested.contains("The mark is a guess"), [0, 4].contains(&number), "{suggested}");
        assert_has(&suggested, "not used: tenant, available_at");
        assert_has(&suggested, "sent at once, whatever its `available_at`");
    }
    let config = std::fs::read_to_string(project.folder().join("estorno.toml")).unwrap();
    for (mark, fault) in
        [("sent", "is generated"), ("id", "tells rows apart"), ("tenant", "is `columns.key` too")]
    {
        let columns = "columns = { id = 'id', key = 'tenant', payload = 'body' }";
        let source =
            format!("[[source]]\ntable = 't3'\nstart = 'now'\ntopic = 'a'\npublished = '{mark}'\n{columns}");
        project.write("estorno.toml", format!("{config}\n{source}"));
        project.estorno("check").await.fails(2, fault);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_counter_in_a_wider_primary_key_serves_a_table_with_no_mark() {
    let table = r#"CREATE TABLE w ("offset" bigserial, uuid varchar(36) NOT NULL, key text DEFAULT 'k', payload json,
            transaction_id xid8 DEFAULT pg_current_xact_id(), PRIMARY KEY (transaction_id, "offset"));
        INSERT INTO w (uuid, payload) VALUES ('skipped', '0')"#;
    let (project, app, endpoint) = with_tables(Database::with_wal(Version::Usual).await, table, "").await;
    add_source(&project, &project.estorno("sources suggest w").await.ok());
    project.start().await.stop().await;
    app.run("INSERT INTO w (uuid, payload) VALUES ('b', '1'), ('a', '2'); CREATE UNIQUE INDEX ON w (uuid)")
        .await;
    let _node = project.start().await;
    app.run("INSERT INTO w (uuid, payload) VALUES ('c', '3')").await;
    endpoint.wait_for_event("c").await;
    assert_eq!(Vec::from_iter(endpoint.calls().iter().map(Call::id)), ["b", "a", "c"]);
}

async fn the_presets_read_their_projects_tables(database: Database) {
    let tables = "CREATE TABLE message (id varchar(255) PRIMARY KEY, destination text NOT NULL, headers text NOT NULL, payload text NOT NULL,
            published smallint DEFAULT 0, message_partition smallint, creation_time bigint);
        CREATE TABLE published (id uuid PRIMARY KEY, version varchar(100), destination varchar(255) NOT NULL, body jsonb NOT NULL,
            added timestamptz NOT NULL, retry int, status int NOT NULL, headers jsonb NOT NULL);
        CREATE TABLE outboxevent (id uuid PRIMARY KEY, n bigserial UNIQUE, aggregateid text, payload text, region text)";
    let tables = ddl(&database, tables);
    let debezium = "[[source]]\ntable = 'outboxevent'\npreset = 'debezium'\nstart = 'earliest'\ntopic = 'all'
        deleted_by_application = false\ndelete_when_sent = true\ncolumns.headers = { region = 'region' }";
    let (project, app, endpoint) = with_tables(database, &tables, debezium).await;
    let uuid = |number| format!("7f1d0b9e-0000-4000-8000-00000000000{number}");
    app.run(&format!(
        r#"INSERT INTO message (id, destination, headers, payload, creation_time) VALUES
               ('0002', 'Order', '{{"ID": "0002", "PARTITION_ID": "9"}}', '{{}}', 1767225600000),
               ('0001', 'Order', '{{"ID": "0001", "PARTITION_ID": "9"}}', '{{"a": 1}}', 1767225600000), ('0003', 'Order', '{{}}', '', NULL);
           INSERT INTO published (id, destination, body, added, status, headers) VALUES
               ('{}', '/topic/orders', '[1]', '2026-01-01', 1, '{{"dop-msg-type": "Order"}}'), ('{}', '/topic/orders', '[2]', '2026-01-01', -1, '{{}}');
           INSERT INTO outboxevent (id, aggregateid, payload, region) VALUES ('{}', 'k', 'p', 'eu')"#,
        uuid(1),
        uuid(2),
        uuid(3)
    ))
    .await;
    for (table, preset, more) in [
        ("message", "eventuate", "value_converter = 'eventuate'"),
        ("published", "django-outbox-pattern", ""),
    ] {
        let source = project.estorno(&format!("sources suggest {table}")).await.ok();
        assert_has(&source, &format!("preset = \"{preset}\""));
        add_source(&project, &format!("{source}\n{more}"));
    }
    let _node = project.start().await;
    let calls = endpoint.wait_for_calls(5).await;
    let call = |id: &str| calls.iter().find(|call| call.id() == id).unwrap();
    assert_eq!(Vec::from_iter(calls.iter().filter(|call| call.key() == "9").map(Call::id)), ["0001", "0002"]);
    let envelope = json!({"payload": "{\"a\": 1}", "headers": {"ID": "0001", "PARTITION_ID": "9"}});
    assert_eq!(
        (serde_json::from_slice::<Value>(&call("0001").body).unwrap(), call("0003").key()),
        (envelope, "0003")
    );
    assert_eq!(
        ["ce-topic", "dop-msg-type"].map(|name| call(&uuid(1)).header(name)),
        ["/topic/orders", "Order"]
    );
    assert_eq!(["ce-topic", "id", "region"].map(|name| call(&uuid(3)).header(name)), ["all", &uuid(3), "eu"]);
    let marks = "SELECT (SELECT sum(published) FROM message), (SELECT sum(status) FROM published), (SELECT count(*) FROM outboxevent)";
    eventually("the rows are marked", async || app.run(marks).await == [["3", "1", "0"]]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn check_reads_the_newest_rows_and_needs_none_of_estornos_tables() {
    let project = Project::empty(Database::new(Kind::Postgres).await);
    let table = "CREATE TABLE t (id serial PRIMARY KEY, body text, meta text, status varchar(7) CHECK (status <> 'NO'));
        INSERT INTO t (body, meta, status) VALUES ('{}', 'a=b', 'PENDING'), ('{}', 'a=b', 'PENDING')";
    project.database.session().await.run(table).await;
    let fine =
        "[[source]]\ntable = 't'\nstart = 'now'\ntopic = 'a'\ncolumns = { id = 'id', payload = 'body' }
        published = { column = 'status', unsent = 'PENDING', sent = 'SENT' }";
    let cases = [
        ("'PENDING'", "'pending'", 2, "its rows spell that `PENDING`"),
        ("'PENDING'", "'NEW'", 0, "none of its newest rows is `NEW` or `SENT`"),
        ("'SENT'", "'PUBLISHED'", 2, "cannot hold `PUBLISHED`"),
        ("'SENT'", "'NO'", 2, "cannot hold `NO`"),
        ("'body'", "'body', headers = 'meta'", 2, "2 of its 2 newest rows would be parked"),
        ("topic =", "payload_key = 'id'\ntopic =", 0, "in any order"),
    ];
    for (from, to, status, finding) in cases {
        project.configure(&fine.replace(from, to));
        project.estorno("check").await.fails(status, finding);
    }
    assert_has(project.estorno("sources suggest t").await.ok(), "# a guess; the values seen are: PENDING");
    project.write(
        "estorno.toml",
        format!(
            "database = 'postgres://127.0.0.1:{}/down'\n{fine}",
            reserve_port().local_addr().unwrap().port()
        ),
    );
    project.estorno("check").await.fails(0, "were not checked");
}
