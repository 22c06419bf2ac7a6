//! Reading the WAL. The relay's own suite also runs in this mode, as the tests named `wal`.

use std::collections::BTreeSet;

use tokio_util::sync::CancellationToken;

use crate::{sources::*, support::*};

on_both_versions!(
    an_event_from_the_wal_is_the_same_as_one_from_the_table_and_no_route_holds_the_slot,
    an_insert_just_after_a_stop_arrives,
    switching_modes_kills_and_crashes_under_load_lose_and_misorder_nothing,
);

pub async fn with_both_sources(
    database: Database,
    endpoint: &Endpoint,
    settings: &str,
) -> (Project, Session) {
    let route = format!("[[route]]\nname = 'main'\nto = '{}'\n", endpoint.url);
    let (project, app) = Project::new(database, &format!("{settings}\n{route}{BARE}{FLEETING}")).await;
    app.run(&format!("{BARE_TABLE}; {FLEETING_TABLE}")).await;
    (project, app)
}

pub async fn write_other_wal(app: &Session) {
    app.run("CREATE TABLE IF NOT EXISTS other (line text); INSERT INTO other SELECT repeat('x', 500) FROM generate_series(1, 6000)").await;
}

pub async fn wait_for_the_slot_to_catch_up(app: &Session) {
    let end = app.column("SELECT pg_current_wal_lsn()").await.remove(0);
    write_other_wal(app).await;
    let passed = format!("SELECT count(*) FROM pg_replication_slots WHERE confirmed_flush_lsn > '{end}'");
    eventually("the slot has advanced", async || app.number(&passed).await == 1).await;
}

async fn an_event_from_the_wal_is_the_same_as_one_from_the_table_and_no_route_holds_the_slot(
    database: Database,
) {
    let (endpoint, broken) = (Endpoint::accepting(), Endpoint::down());
    let settings = format!("topics = ['ord*s']\n[[route]]\nname = 'broken'\nto = '{}'", broken.url);
    database
        .cluster()
        .restart_with("DateStyle = 'German'\nbytea_output = 'escape'\nTimeZone = 'Asia/Kathmandu'");
    let (project, app) = Project::routing_to(database, &endpoint.url, &settings).await;
    let insert = |id: &str| {
        format!(
            r#"INSERT INTO estorno.outbox (id, topic, key, type, content_type, headers, correlation_id, causation_id, created_at, payload_bytes)
               VALUES ('{id}', 'orders', 'ação', 'A', 'a/b', '{{"x-own": 1}}', 'c', 'd', '2026-01-02 03:04:05.678Z', '\xff005c'),
                   ('{id}-other', 'refunds', NULL, NULL, NULL, NULL, NULL, NULL, now(), NULL);"#
        )
    };
    app.run(&insert("before")).await;
    let _node = project.start().await;
    let polled = endpoint.wait_for_event("before").await.remove(0);
    // Only the WAL has a row as it was inserted. A route may still look at the table now and then.
    let mut round = 0;
    eventually("an event has come from the WAL", async || {
        round += 1;
        app.run(&format!(
            "{} UPDATE estorno.outbox SET type = 'B' WHERE id = '{round}'",
            insert(&round.to_string())
        ))
        .await;
        endpoint.wait_for_event(&round.to_string()).await.pop().unwrap().header("ce-type") == "A"
    })
    .await;
    let streamed = endpoint.calls().pop().unwrap();
    let differing = polled.headers.keys().filter(|name| polled.headers[*name] != streamed.headers[*name]);
    assert_eq!(BTreeSet::from_iter(differing.map(|name| name.as_str())), ["ce-id", "idempotency-key"].into());
    assert_eq!((streamed.body, endpoint.calls().len()), (polled.body, round + 1));

    wait_for_the_slot_to_catch_up(&app).await;
    let status = project.json("status").await;
    assert_eq!(
        [&status["capture"]["reading"], &status["capture"]["slot"]["wal_status"]],
        ["wal", "reserved"]
    );
    assert_has(&status["warnings"], "ALTER SYSTEM SET max_slot_wal_keep_size");
    let failover = "SELECT current_setting('server_version_num')::int < 170000 OR (to_jsonb(s) ->> 'failover')::bool FROM pg_replication_slots s";
    assert_eq!(app.column(failover).await, ["t"]);
}

async fn an_insert_just_after_a_stop_arrives(database: Database) {
    let endpoint = Endpoint::accepting();
    let (project, app) = with_both_sources(database, &endpoint, "").await;
    project.estorno("migrate").await.ok();
    for round in 0..4 {
        app.run(&fleeting_row(&format!("stopped{round}"))).await;
        let node = project.start().await;
        app.run(&fleeting_row(&format!("running{round}"))).await;
        endpoint.wait_for_calls(2 * round + 2).await;
        wait_for_the_slot_to_catch_up(&app).await;
        node.stop().await;
    }
    assert_eq!((endpoint.calls().len(), BTreeSet::from_iter(endpoint.ids()).len()), (8, 8));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_transaction_outlasts_a_short_wal_sender_timeout_while_its_reader_is_stuck() {
    const ROWS: usize = 20_000;
    let (database, gate) = (Database::with_wal(Version::Usual).await, CancellationToken::new());
    database.cluster().restart_with("wal_sender_timeout = 2s");
    let slow = Reply::After(gate.clone(), Reply::OK.into());
    let endpoint = Endpoint::new(move |_| slow.clone());
    let (project, app) = with_both_sources(database, &endpoint, "").await;
    let _node = project.start().await;
    let (sender, obstacle) = ("SELECT pid FROM pg_stat_replication", project.database.session().await);
    let before = app.column(sender).await;
    obstacle.run("BEGIN; SELECT FROM estorno.sources FOR UPDATE").await;
    app.run(&format!("INSERT INTO fleeting SELECT n, repeat('x', 1000) FROM generate_series(1, {ROWS}) n; DELETE FROM fleeting")).await;
    let stuck = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query_start < now() - interval '4s'";
    eventually("the copy has waited for two timeouts", async || app.number(stuck).await == 1).await;
    obstacle.run("COMMIT").await;
    wait_for_the_slot_to_catch_up(&app).await;
    gate.cancel();
    project.wait_until_drained().await;
    assert_eq!((BTreeSet::from_iter(endpoint.ids()).len(), app.column(sender).await), (ROWS, before));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_that_waits_for_a_standby_is_sent_only_once_visible_even_across_a_switch() {
    let (database, endpoint) = (Database::with_wal(Version::Usual).await, Endpoint::accepting());
    database.cluster().restart_with("synchronous_commit = local\nsynchronous_standby_names = 'absent'");
    let config = format!("[[route]]\nname = 'main'\nto = '{}'\n{BARE}", endpoint.url);
    let (mut project, app) = Project::new(database, &config).await;
    let stamps = "ADD estorno_txid xid8 DEFAULT pg_current_xact_id(), ADD estorno_seq bigserial";
    app.run(&format!("{BARE_TABLE}; ALTER TABLE outbox {stamps}")).await;
    let waiting = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    let mut node = project.start().await;
    for (round, reads_wal) in [true, false, true].into_iter().enumerate() {
        let writer = project.database.session().await;
        let rows = format!(
            "INSERT INTO estorno.outbox (id, topic) VALUES ('late{round}', 'orders'); {}",
            bare_row(round, round)
        );
        let writing =
            tokio::spawn(async move { writer.run(&format!("SET synchronous_commit = on; {rows}")).await });
        eventually("the commit waits", async || app.number(&format!("SELECT count(*) {waiting}")).await == 1)
            .await;
        if round > 0 {
            node.stop().await;
            project.database.reads_wal = reads_wal;
            project.configure(&config);
            node = project.launch().await;
        }
        app.emit(&format!("after{round}"), "k").await;
        endpoint.wait_for_event(&format!("after{round}")).await;
        assert_eq!(endpoint.calls().len(), 3 * round + 1);
        app.run(&format!("SELECT pg_cancel_backend(pid) {waiting}")).await;
        writing.await.unwrap();
        endpoint.wait_for_calls(3 * round + 3).await;
    }
    assert_eq!((numbers(&endpoint.calls()), BTreeSet::from_iter(endpoint.ids()).len()), (vec![0, 1, 2], 9));
}

/// Each commit counts once more for one order, and says so in the outbox and in the bare table.
async fn write_until(stop: CancellationToken, url: String, writer: usize) {
    let mut turn = writer;
    while !stop.is_cancelled() {
        let Ok((client, connection)) = tokio_postgres::connect(&url, tokio_postgres::NoTls).await else {
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
            continue;
        };
        tokio::spawn(connection);
        while !stop.is_cancelled() && !client.is_closed() {
            turn += 1;
            let (order, end) = (turn % 5, if turn.is_multiple_of(7) { "ROLLBACK" } else { "COMMIT" });
            let event = format!(
                "json_build_object('n', changes, 'pedido', json_build_object('id', id)) FROM orders WHERE id = {order}"
            );
            let change = format!(
                "BEGIN; UPDATE orders SET changes = changes + 1 WHERE id = {order}; SAVEPOINT inner_work;
                 INSERT INTO outbox (tipo, payload) SELECT 'criado', {event};
                 INSERT INTO estorno.outbox (topic, key, payload) SELECT 'own', 'own' || id, {event}; {end}; SELECT pg_sleep(0.01)"
            );
            let _ = client.batch_execute(&change).await;
        }
    }
}

async fn switching_modes_kills_and_crashes_under_load_lose_and_misorder_nothing(mut database: Database) {
    let (endpoint, stop) = (Endpoint::accepting(), CancellationToken::new());
    let config = format!("[[route]]\nname = 'main'\nto = '{}'\n{BARE}", endpoint.url);
    database.reads_wal = false;
    let (mut project, app) = Project::new(database, &config).await;
    app.run(&format!(
        "{BARE_TABLE}; CREATE TABLE orders AS SELECT id, 0 AS changes FROM generate_series(0, 4) id"
    ))
    .await;
    apply_printed_ddl(&project, &app).await;
    let writers = (0..3).map(|writer| write_until(stop.clone(), project.database.url.clone(), writer));
    let writers = tokio::task::JoinSet::from_iter(writers);
    let progress = async || _ = endpoint.wait_for_calls(endpoint.calls().len() + 150).await;
    for (round, reads_wal) in [true, true, false, true, true, false].into_iter().enumerate() {
        project.database.reads_wal = reads_wal;
        project.configure(&config);
        let node = project.start().await;
        progress().await;
        match round {
            1 => project.database.cluster().restart_with(""),
            3 => {
                project.database.cluster().crash();
                project.database.cluster().start();
            }
            _ => {}
        }
        eventually("it reads as configured", async || {
            (project.json("status").await["capture"]["reading"] == "wal") == reads_wal
        })
        .await;
        progress().await;
        if round % 2 == 0 { node.kill().await } else { node.stop().await }
    }
    stop.cancel();
    writers.join_all().await;
    let (_node, app) = (project.start().await, project.database.session().await);
    let committed = 2 * app.number("SELECT sum(changes) FROM orders").await;
    eventually("every row is copied", async || {
        app.number("SELECT count(*) FROM estorno.outbox").await >= committed
    })
    .await;
    project.wait_until_drained().await;

    let (calls, mut seen, mut counts) = (endpoint.calls(), BTreeSet::new(), std::collections::HashMap::new());
    for call in calls.iter().filter(|call| seen.insert(call.id())) {
        let count = counts.entry(call.key()).and_modify(|count| *count += 1).or_insert(1);
        assert_eq!(
            serde_json::from_slice::<serde_json::Value>(&call.body).unwrap()["n"],
            *count,
            "{}",
            call.key()
        );
    }
    assert_eq!(seen.len() as i64, committed);
    assert_eq!(
        app.number(
            "SELECT (SELECT count(*) FROM pg_replication_slots) + (SELECT count(*) FROM pg_publication)"
        )
        .await,
        0
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn another_node_takes_the_slot_from_a_frozen_one() {
    let endpoint = Endpoint::accepting();
    let (project, app) = with_both_sources(Database::with_wal(Version::Usual).await, &endpoint, "").await;
    let mut frozen = project.start().await;
    frozen.freeze().await;
    app.run(&fleeting_row("first")).await;
    let _successor = project.start().await;
    endpoint.wait_for_event("first").await;
    frozen.signal("CONT").await;
    frozen.wait_for_log("lease ran out").await;
    app.run(&fleeting_row("second")).await;
    endpoint.wait_for_event("second").await;
    assert_eq!(endpoint.ids(), ["first", "second"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_missing_requirement_is_named_with_its_fix_and_the_wal_is_read_over_tls_with_scram() {
    let (database, endpoint) = (Database::with_wal(Version::Usual).await, Endpoint::accepting());
    let (url, admin) = (database.url.clone(), database.session().await);
    let name = url.rsplit('/').next().unwrap();
    admin.run(&format!(
        "CREATE ROLE owner LOGIN; CREATE ROLE reader LOGIN PASSWORD '{PASSWORD}'; GRANT CREATE ON DATABASE {name} TO owner; {FLEETING_TABLE}"
    ))
    .await;
    let rules = "hostssl all reader 127.0.0.1/32 scram-sha-256\nhost all postgres,owner 127.0.0.1/32 trust";
    assert!(
        database
            .cluster()
            .run(&format!("{CERTIFICATES} && chmod 600 server.key && echo '{rules}' > data/pg_hba.conf"))
    );
    database.cluster().restart_with(
        "wal_level = replica\nmax_replication_slots = 0\nmax_wal_senders = 0\nssl = on\nssl_cert_file = '../server.pem'\nssl_key_file = '../server.key'",
    );
    let mut project = Project::empty(database);
    let (cluster, reader) = (project.database.cluster(), format!("reader:{PASSWORD}@localhost"));
    let direct = format!(
        "{}?sslmode=verify-full&sslrootcert={}",
        url.replace("postgres@127.0.0.1", &reader),
        cluster.file("ca.pem")
    );
    project.database.url = url.replace("postgres@", "owner@");
    let configure = |direct: &str| {
        project.configure(&format!(
            "outbox.wal_database = '{direct}'\n[[route]]\nname = 'main'\nto = '{}'\n{FLEETING}",
            endpoint.url
        ))
    };
    configure(&direct);
    for cause in ["GRANT SELECT", "wal_level", "REPLICATION", "max_replication_slots", "CREATE PUBLICATION"] {
        let refusal = project.estorno("migrate").await.fails(1, cause).stderr;
        project.estorno("run").await.fails(1, cause);
        Session::open(&url).await.run(refusal.rsplit('`').nth(1).unwrap()).await;
        project.database.cluster().restart_with("");
    }
    project.estorno("run").await.fails(1, "raise `max_wal_senders`");
    project.database.cluster().restart_with("max_wal_senders = 2");
    configure(&direct.replace(name, "postgres"));
    project.estorno("migrate").await.fails(1, "must lead to the same database");
    configure(&direct.replace(PASSWORD, WRONG_PASSWORD));
    assert_no_password(&project.estorno("migrate").await.fails(1, "password authentication failed").stderr);

    configure(&direct);
    let (_node, admin) = (project.start().await, Session::open(&url).await);
    admin.run(&fleeting_row("only")).await;
    endpoint.wait_for_event("only").await;
    assert_eq!(
        admin.run("SELECT usename, ssl FROM pg_stat_replication JOIN pg_stat_ssl USING (pid)").await,
        [["reader", "t"]]
    );
}
