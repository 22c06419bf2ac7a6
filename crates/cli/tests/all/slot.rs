//! The slot's guard: the disk does not fill, and nothing is skipped silently.

use crate::{sources::*, support::*, wal::*};

on_both_versions!(a_lost_slot_is_made_up_from_the_table_or_stops_the_source_that_cannot);

async fn wait_for_reading(project: &Project, from: &str) -> serde_json::Value {
    let mut capture = Default::default();
    eventually(&format!("it reads the {from}"), async || {
        capture = project.json("status").await["capture"].take();
        capture["reading"] == from
    })
    .await;
    capture
}

async fn a_lost_slot_is_made_up_from_the_table_or_stops_the_source_that_cannot(database: Database) {
    let endpoint = Endpoint::accepting();
    database.cluster().restart_with("max_slot_wal_keep_size = 32MB");
    let (project, app) = with_both_sources(database, &endpoint, "").await;
    let on_slot = |call| format!("SELECT {call} FROM pg_replication_slots");
    let switch = "SELECT pg_logical_emit_message(false, 'a', 'b'), pg_switch_wal();".repeat(4);
    let losses = [
        (format!("{switch} CHECKPOINT"), "Postgres invalidated"),
        (on_slot("pg_drop_replication_slot(slot_name)"), "was dropped"),
        (on_slot("pg_replication_slot_advance(slot_name, pg_current_wal_lsn())"), "moved on"),
        ("DROP PUBLICATION estorno".into(), "publication was dropped"),
        ("ALTER PUBLICATION estorno SET TABLE estorno.outbox".into(), "left the publication"),
        (
            "ALTER PUBLICATION estorno SET (publish = 'truncate'); ALTER PUBLICATION estorno SET (publish = 'insert')".into(),
            "was altered",
        ),
    ];
    let mut node = project.start().await;
    assert!(project.json("status").await["capture"]["slot"]["safe_wal_size"].as_i64() > Some(0));
    for (round, (loss, cause)) in losses.into_iter().enumerate() {
        node.stop().await;
        eventually("the slot is free", async || app.column(&on_slot("active")).await == ["f"]).await;
        app.run(&format!("{} {}", bare_row(1, 2 * round), fleeting_row("lost"))).await;
        app.emit(&format!("own{round}"), "k").await;
        app.run(&loss).await;
        node = project.launch().await;
        node.wait_for_log("is accepted").await;
        project.estorno("status").await.fails(1, cause).fails(1, "sources accept-gap 'public.fleeting'");
        app.run(&format!("{} {}", fleeting_row(&format!("kept{round}")), bare_row(1, 2 * round + 1))).await;
        endpoint.wait(|calls| numbers(calls).len() == 2 * round + 2).await;
        endpoint.wait_for_event(&format!("own{round}")).await;
        assert!(!endpoint.ids().contains(&format!("kept{round}")));

        project.estorno("sources accept-gap fleeting").await.ok();
        endpoint.wait_for_event(&format!("kept{round}")).await;
        wait_for_reading(&project, "wal").await;
        project.estorno("status").await.ok();
    }
    assert_eq!(numbers(&endpoint.calls()), Vec::from_iter(0..12));
    project.estorno("sources accept-gap fleeting").await.fails(1, "has no gap");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slot_that_holds_too_much_is_dropped_and_made_again_once_it_can_be() {
    let endpoint = Endpoint::accepting();
    let config =
        format!("outbox.max_retained_wal = '2MB'\n[[route]]\nname = 'main'\nto = '{}'\n{BARE}", endpoint.url);
    let (project, app) = Project::new(Database::with_wal(Version::Usual).await, &config).await;
    app.run(BARE_TABLE).await;
    let (mut node, open) = (project.start().await, project.database.session().await);
    open.run(&format!("BEGIN; SAVEPOINT inner_work; {}", bare_row(2, 2))).await;
    write_other_wal(&app).await;
    node.wait_for_log("ERROR the replication slot held").await;
    node.wait_for_log("transactions that are open").await;
    project.estorno("status").await.fails(1, "over `max_retained_wal`");
    app.emit("own", "k").await;
    app.run(&bare_row(1, 1)).await;
    endpoint.wait_for_calls(2).await;

    open.run("COMMIT").await;
    assert_has(&wait_for_reading(&project, "wal").await["loss"], "max_retained_wal");
    app.run(&bare_row(2, 3)).await;
    assert_eq!(numbers(&endpoint.wait_for_calls(4).await), [1, 2, 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slot_with_rows_that_no_table_has_is_never_dropped() {
    let endpoint = Endpoint::accepting();
    let settings = "outbox.max_retained_wal = '2MB'";
    let (project, app) =
        with_both_sources(Database::with_wal(Version::Usual).await, &endpoint, settings).await;
    project.estorno("migrate").await.ok();
    let open = project.database.session().await;
    open.run(&format!("BEGIN; {}", fleeting_row("slow"))).await;
    app.run(&fleeting_row("early")).await;
    write_other_wal(&app).await;
    let mut node = project.start().await;
    node.wait_for_log("is kept for rows").await;
    project.estorno("status").await.fails(1, "is kept for rows");
    open.run("COMMIT").await;
    endpoint.wait_for_event("slow").await;
    endpoint.wait_for_event("early").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_written_before_its_table_was_published_is_not_missed() {
    let (database, endpoint) = (Database::with_wal(Version::Usual).await, Endpoint::accepting());
    let (project, app) = Project::routing_to(database, &endpoint.url, "").await;
    app.run(BARE_TABLE).await;
    project.estorno("migrate").await.ok();
    app.run(&format!("BEGIN; {}", bare_row(1, 1))).await;
    project.configure(&format!("[[route]]\nname = 'main'\nto = '{}'\n{BARE}", endpoint.url));
    let mut node = project.launch().await;
    node.wait_for_log("must end first").await;
    app.run("COMMIT").await;
    wait_for_reading(&project, "wal").await;
    assert_eq!(numbers(&endpoint.wait_for_calls(1).await), [1]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_is_swapped_or_gains_rows_outside_the_wal_skips_nothing_silently() {
    let (database, endpoint) = (Database::with_wal(Version::Usual).await, Endpoint::accepting());
    let (project, app) = Project::routing_to(database, &endpoint.url, BARE).await;
    app.run(BARE_TABLE).await;
    let mut node = project.start().await;
    app.run(&format!("ALTER TABLE outbox RENAME TO old; {BARE_TABLE}; {}", bare_row(1, 1))).await;
    endpoint.wait_for_calls(1).await;
    project.estorno("status").await.fails(1, "was replaced");
    project.estorno("sources accept-gap outbox").await.ok();
    wait_for_reading(&project, "wal").await;

    app.run(&format!(
        "CREATE TABLE child () INHERITS (outbox); {}",
        bare_row(1, 2).replace("outbox", "child")
    ))
    .await;
    node.wait_for_log("INHERITS").await;
    app.run("INSERT INTO outbox SELECT * FROM child; DROP TABLE child").await;
    assert_eq!(numbers(&endpoint.wait_for_calls(2).await), [1, 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn deleted_rows_are_never_left_without_a_slot_unannounced() {
    let (database, endpoint) = (Database::with_wal(Version::Usual).await, Endpoint::accepting());
    let (mut project, app) = Project::routing_to(database, &endpoint.url, FLEETING).await;
    app.run(FLEETING_TABLE).await;
    app.run("BEGIN; SELECT pg_current_xact_id()").await;
    project.estorno("run").await.fails(1, "transactions that are open");
    app.run("COMMIT").await;
    project.estorno("migrate").await.ok();
    app.run(&fleeting_row("only in the WAL")).await;

    let staying = FLEETING.replace("deleted_by_application", "delete_when_sent");
    let configure = |project: &mut Project, reads_wal, source: &str| {
        project.database.reads_wal = reads_wal;
        project.configure(&format!("[[route]]\nname = 'main'\nto = '{}'\n{source}", endpoint.url));
    };
    configure(&mut project, false, &staying);
    for command in ["migrate", "run"] {
        project.estorno(command).await.fails(2, "may hold rows that the application deleted");
    }
    configure(&mut project, true, &staying);
    let node = project.start().await;
    eventually("the slot is drained", async || {
        project.json("status").await["capture"]["keeps_slot"] == false
    })
    .await;
    assert_eq!(endpoint.wait_for_calls(1).await[0].body, "only in the WAL");
    node.stop().await;

    eventually("the slot is free", async || {
        app.column("SELECT active FROM pg_replication_slots").await == ["f"]
    })
    .await;
    app.run("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots").await;
    project.estorno("status").await.fails(1, "slot is gone");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slot_far_behind_is_made_anew_unless_a_source_needs_it() {
    for has_sources in [false, true] {
        let (database, endpoint) = (Database::with_wal(Version::Usual).await, Endpoint::accepting());
        let (project, app) = match has_sources {
            true => with_both_sources(database, &endpoint, "").await,
            false => Project::routing_to(database, &endpoint.url, "").await,
        };
        project.estorno("migrate").await.ok();
        app.emit("own", "k").await;
        if has_sources {
            app.run(&fleeting_row("deleted")).await;
        }
        app.run(&"SELECT pg_logical_emit_message(false, 'a', 'b'), pg_switch_wal();".repeat(10)).await;
        project.estorno("migrate").await.ok();
        let retained = project.json("status").await["capture"]["slot"]["retained_wal"].as_u64().unwrap();
        assert_eq!(retained > 128 << 20, has_sources);

        let _node = project.start().await;
        endpoint.wait_for_event("own").await;
        if has_sources {
            endpoint.wait_for_event("deleted").await;
        }
        assert!(wait_for_reading(&project, "wal").await["loss"].is_null());
    }
}
