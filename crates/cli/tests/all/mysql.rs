//! What only MySQL and MariaDB can get wrong.

use std::time::Duration;

use estorno_core::{config::Retention, relay::Room};

use crate::{
    conformance::{KEEP_NO_EVENTS, is_stale, own, route},
    guards::{GUARDS, Guard, step_begin, with_effects},
    support::*,
};

on_each!(
    [mysql: Database::new(Kind::MySql).await, mariadb: Database::new(Kind::MariaDb).await]
    an_open_transaction_delays_only_its_own_events_and_a_key_keeps_its_order,
    a_number_that_has_no_row_yet_is_not_given_up,
    the_numbers_of_rollbacks_are_given_up,
    a_number_that_is_given_out_again_is_read,
    numbers_that_are_given_out_again_beside_older_events_are_owed_and_read,
    retention_repeats_no_event_that_it_keeps_and_leaves_no_empty_run,
    a_full_batch_of_retention_does_not_wait_for_an_open_insert,
    a_page_is_in_the_order_of_commits_across_runs_and_gaps,
    a_node_that_outlasts_the_loss_of_positions_skips_nothing,
    ids_are_compared_byte_by_byte_under_any_settings,
    a_guard_refuses_autocommit_and_remembers_a_missing_finish,
    a_racing_copy_has_no_effect_at_any_isolation_level,
    an_event_is_right_under_any_settings_of_the_application,
    a_migration_resumes_and_its_printed_sql_makes_the_same_tables,
    a_restored_dump_goes_on_where_it_was,
    a_table_without_transactions_is_refused,
    binary_ids_stay_apart_and_loose_json_is_refused,
    the_manuals_grants_are_enough_and_doctor_names_a_missing_one,
);

const GAPS: &str = "SELECT gaps FROM estorno.sequencer";

async fn routing(database: Database) -> (Project, Session, Endpoint) {
    let endpoint = Endpoint::accepting();
    let (project, app) = Project::routing_to(database, &endpoint.url, "").await;
    (project, app, endpoint)
}

async fn an_open_transaction_delays_only_its_own_events_and_a_key_keeps_its_order(database: Database) {
    let (project, app, endpoint) = routing(database).await;
    let late = project.database.session().await;
    late.run("BEGIN").await;
    late.emit("late", "k").await;
    let node = project.start().await;
    app.emit("prompt", "other").await;
    endpoint.wait_for_event("prompt").await;
    // The sequencer examines its gaps each second.
    tokio::time::sleep(Duration::from_millis(2500)).await;
    node.stop().await;
    late.run("COMMIT").await;
    app.emit("after", "k").await;
    assert_eq!(project.json("routes list").await[0]["pending"], 2);
    let _node = project.start().await;
    endpoint.wait_for_event("after").await;
    assert_eq!(endpoint.ids(), ["prompt", "late", "after"]);
}

async fn a_number_that_has_no_row_yet_is_not_given_up(database: Database) {
    let (project, app, endpoint) = routing(database).await;
    let slow = project.database.session().await;
    let _node = project.start().await;
    app.run("SELECT get_lock(database(), 0); SET SESSION TRANSACTION ISOLATION LEVEL READ UNCOMMITTED").await;
    let insert = slow.run("INSERT INTO estorno.outbox (id, topic, payload) VALUES ('one', 't', ''), ('two', 't', get_lock(database(), 80))");
    let overtake = async {
        eventually("the insert has begun", async || {
            app.number("SELECT count(*) FROM estorno.outbox").await == 1
        })
        .await;
        app.emit("three", "k").await;
        assert_eq!(app.column("SELECT seq FROM estorno.outbox ORDER BY seq").await, ["1", "3"]);
        endpoint.wait_for_event("three").await;
        tokio::time::sleep(Duration::from_millis(2500)).await;
        app.run("SELECT release_lock(database())").await;
    };
    tokio::join!(insert, overtake);
    endpoint.wait_for_event("two").await;
}

async fn the_numbers_of_rollbacks_are_given_up(database: Database) {
    let (project, app, endpoint) = routing(database).await;
    let open = project.database.session().await;
    open.run("BEGIN").await;
    open.emit("open", "k").await;
    app.run("BEGIN").await;
    app.emit_many("e", 4000, 10).await;
    app.run("DELETE FROM estorno.outbox WHERE seq > 1 AND seq % 2 = 0; COMMIT").await;
    let _node = project.start().await;
    endpoint.wait_for_calls(2000).await;
    eventually("only the open transaction's number is left", async || app.column(GAPS).await == ["[[1,1]]"])
        .await;
    open.run("COMMIT").await;
    assert_eq!(endpoint.wait_for_event("open").await.len(), 2001);
    assert_eq!(app.column(GAPS).await, ["[]"]);
}

async fn a_number_that_is_given_out_again_is_read(database: Database) {
    let (project, app, endpoint) = routing(database).await;
    let _node = project.start().await;
    app.emit_many("e", 3, 1).await;
    project.wait_until_drained().await;
    assert_has(app.try_rows("TRUNCATE estorno.outbox").await.unwrap_err(), "foreign key");
    app.run("DELETE FROM estorno.outbox; ALTER TABLE estorno.outbox AUTO_INCREMENT = 1").await;
    app.emit("again", "k").await;
    assert_eq!(app.number("SELECT seq FROM estorno.outbox").await, 1);
    endpoint.wait_for_event("again").await;
}

async fn numbers_that_are_given_out_again_beside_older_events_are_owed_and_read(database: Database) {
    let (project, app, endpoint) = routing(database).await;
    app.emit_many("e", 40, 1).await;
    let node = project.start().await;
    project.wait_until_drained().await;
    node.stop().await;
    app.run("DELETE FROM estorno.outbox WHERE seq > 31; ALTER TABLE estorno.outbox AUTO_INCREMENT = 1").await;
    app.emit("again", "k").await;
    assert_eq!(app.number("SELECT max(seq) FROM estorno.outbox").await, 32);
    assert_eq!(project.json("routes list").await[0]["pending"], 1);
    let _node = project.start().await;
    assert_eq!(endpoint.wait_for_event("again").await.len(), 41);
}

async fn retention_repeats_no_event_that_it_keeps_and_leaves_no_empty_run(database: Database) {
    let store = database.store().await;
    let app = database.session().await;
    let (mut session, _) = own(&store, &route("main", "")).await;
    let room = Room { events: 1000, bytes: 1 << 20 };
    app.emit_many("e", 100, 1).await;
    assert_eq!(session.read(room).await.unwrap().events.len(), 100);
    app.run("UPDATE estorno.routes SET last_position = 100; UPDATE estorno.outbox SET created_at = '2001-01-01' WHERE seq NOT IN (3, 70)").await;
    assert_eq!(
        store.purge(Retention { outbox: Duration::from_secs(3600), ..KEEP_NO_EVENTS }).await.unwrap(),
        98
    );
    app.run("ALTER TABLE estorno.outbox AUTO_INCREMENT = 1").await;
    app.emit("again", "k").await;
    let mut read = Vec::new();
    for _ in 0..3 {
        read.extend(session.read(room).await.unwrap().events.into_iter().map(|(event, _)| event.seq));
    }
    assert_eq!(read, [71]);
    assert_eq!(
        app.column("SELECT first_seq FROM estorno.positions ORDER BY position").await,
        ["1", "64", "71"]
    );
}

async fn a_full_batch_of_retention_does_not_wait_for_an_open_insert(database: Database) {
    let store = database.store().await;
    let (app, open) = (database.session().await, database.session().await);
    let (mut session, _) = own(&store, &route("main", "")).await;
    app.emit_many("e", 1000, 1).await;
    assert_eq!(session.read(Room { events: 1000, bytes: 1 << 20 }).await.unwrap().events.len(), 1000);
    app.run("UPDATE estorno.routes SET last_position = 1000").await;
    open.run("BEGIN").await;
    open.emit("open", "k").await;
    assert_eq!(store.purge(KEEP_NO_EVENTS).await.unwrap(), 1000);
}

async fn a_page_is_in_the_order_of_commits_across_runs_and_gaps(database: Database) {
    let store = database.store().await;
    let (app, late) = (database.session().await, database.session().await);
    let route = route("main", "");
    let (mut first, token) = own(&store, &route).await;
    late.run("BEGIN").await;
    late.emit("late", "k").await;
    app.emit_many("e", 199, 1).await;
    app.run("SET TRANSACTION ISOLATION LEVEL READ COMMITTED; DELETE FROM estorno.outbox WHERE seq > 100 AND seq % 3 = 0").await;
    let all = Room { events: 1000, bytes: 1 << 20 };
    let mut expected =
        Vec::from_iter(first.read(all).await.unwrap().events.into_iter().map(|(event, _)| event.seq));
    assert_eq!(expected, Vec::from_iter((2..=200).filter(|seq| *seq <= 100 || seq % 3 != 0)));
    late.run("COMMIT").await;
    assert_eq!(first.read(all).await.unwrap().events.len(), 1);
    expected.push(1);
    for events in [1000, 7] {
        let mut session = store.open_route(&route, token).await.unwrap();
        let mut read = Vec::new();
        for _ in 0..30 {
            let page = session.read(Room { events, ..all }).await.unwrap();
            assert!(page.events.len() <= events);
            read.extend(page.events.into_iter().map(|(event, _)| event.seq));
        }
        assert_eq!(read, expected);
    }
}

/// A replica is promoted that has the events, and neither their positions nor any later write.
async fn a_node_that_outlasts_the_loss_of_positions_skips_nothing(database: Database) {
    let store = database.store().await;
    let app = database.session().await;
    let (mut session, _) = own(&store, &route("main", "")).await;
    let room = Room { events: 10, bytes: 1000 };
    let version = app.number("SELECT version FROM estorno.routes").await;
    app.emit("seen", "k").await;
    assert_eq!(session.read(room).await.unwrap().events.len(), 1);
    app.run(&format!("DELETE FROM estorno.positions; UPDATE estorno.sequencer SET last_position = 0; UPDATE estorno.routes SET version = {version}")).await;
    assert!(is_stale(session.read(room).await));
}

async fn ids_are_compared_byte_by_byte_under_any_settings(database: Database) {
    let app = with_effects(&database).await;
    app.run("SET sql_mode = '', collation_connection = utf8mb4_general_ci").await;
    let long = "x".repeat(254);
    let ids = ["be", "Be", "bé", "be ", &format!("{long}1"), &format!("{long}2")];
    for guard in GUARDS {
        for expected in ["run", "replay"] {
            for id in ids {
                assert_eq!(guard.attempt(&app, "BEGIN", id).await.unwrap(), expected, "{guard:?} {id}");
            }
        }
        assert_has(guard.attempt(&app, "BEGIN", &"x".repeat(3000)).await.unwrap_err(), "45000");
    }
    for id in ids {
        app.emit(id, "k").await;
        assert_eq!(
            app.column(&format!("CALL estorno_saga_start('order', '{id}', '{{}}', NULL)")).await,
            ["1"]
        );
    }
}

async fn a_guard_refuses_autocommit_and_remembers_a_missing_finish(database: Database) {
    let app = with_effects(&database).await;
    for guard in GUARDS {
        assert_has(guard.begin(&app, "a").await.unwrap_err(), "turn autocommit off");
    }
    app.run("SET autocommit = 0").await;
    for guard in [Guard::Step, Guard::Key] {
        assert_eq!(guard.begin(&app, "a").await.unwrap(), "run");
        app.run("COMMIT").await;
        assert_has(guard.begin(&app, "a").await.unwrap_err(), "its effect is unknown");
    }
    assert_has(step_begin(&app, "a", "compensate").await.unwrap_err(), "its effect is unknown");
}

async fn a_racing_copy_has_no_effect_at_any_isolation_level(database: Database) {
    let first = with_effects(&database).await;
    let second = database.session().await;
    for level in ["READ UNCOMMITTED", "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"] {
        for guard in GUARDS {
            // The copy's snapshot is older than the first one's commit.
            second
                .run(&format!(
                    "SET TRANSACTION ISOLATION LEVEL {level}; START TRANSACTION WITH CONSISTENT SNAPSHOT"
                ))
                .await;
            assert_eq!(guard.attempt(&first, "BEGIN", level).await.unwrap(), "run");
            assert_eq!(guard.begin(&second, level).await.unwrap(), "replay", "{guard:?} {level}");
            second.run("ROLLBACK").await;
        }
    }
    first.run("BEGIN").await;
    assert_eq!(Guard::Key.begin(&first, "open").await.unwrap(), "run");
    assert_eq!(Guard::Key.attempt(&second, "BEGIN", "open").await.unwrap(), "busy");
    assert_eq!(
        second.number("SELECT @@innodb_lock_wait_timeout = @@global.innodb_lock_wait_timeout").await,
        1
    );
}

async fn an_event_is_right_under_any_settings_of_the_application(database: Database) {
    let (project, app, endpoint) = routing(database).await;
    let before = jiff::Timestamp::now() - Duration::from_secs(1);
    app.run("SET sql_mode = '', time_zone = '-09:00', NAMES latin1").await;
    app.run("INSERT INTO estorno.outbox (topic, payload) VALUES ('t', _latin1 x'61e7e36f'), (repeat('t', 70000), '')").await;
    let _node = project.start().await;
    let call = endpoint.wait_for_calls(1).await.remove(0);
    assert_eq!(call.body, "ação");
    assert!((before..jiff::Timestamp::now()).contains(&call.header("ce-time").parse().unwrap()));
    assert_has(&project.wait_for_state("parked", 1).await[0]["error"], "over the limit");
}

async fn a_migration_resumes_and_its_printed_sql_makes_the_same_tables(database: Database) {
    let project = Project::empty(database);
    project.configure("");
    let mysql = format!("mysql {}", project.database.mysql_arguments());
    project.shell(&format!("estorno migrate --print | {mysql}")).await.ok();
    assert_has(project.estorno("migrate").await.ok(), "up to date");
    let app = project.database.session().await;
    app.run("DELETE FROM estorno.migrations; DROP TABLE estorno.flows; DROP PROCEDURE estorno_saga_signal")
        .await;
    project.estorno("status").await.fails(1, "run `estorno migrate`");
    project.estorno("migrate").await.ok();
    assert_eq!(project.database.store().await.missing_objects().await.unwrap(), [""; 0]);
}

async fn a_restored_dump_goes_on_where_it_was(database: Database) {
    let (project, app, endpoint) = routing(database).await;
    let node = project.start().await;
    app.emit("sent", "k").await;
    project.wait_until_drained().await;
    node.stop().await;
    app.emit("owed", "k").await;

    let copy = Project::empty(Database::new(project.database.kind).await);
    copy.configure(&format!("[[route]]\nname = 'main'\nto = '{}'", endpoint.url));
    let dump = format!(
        "mysqldump {} --no-tablespaces --column-statistics=0 --set-gtid-purged=OFF",
        project.database.mysql_arguments()
    );
    copy.shell(&format!("{dump} > dump.sql; mysql {} < dump.sql", copy.database.mysql_arguments()))
        .await
        .ok();
    copy.estorno("doctor").await.fails(1, "the procedure `estorno_step_begin`");
    copy.estorno("migrate").await.ok();
    let _node = copy.start().await;
    copy.database.session().await.emit("new", "k").await;
    endpoint.wait_for_event("new").await;
    assert_eq!(endpoint.ids(), ["sent", "owed", "new"]);
    copy.estorno("doctor").await.ok();
}

async fn a_table_without_transactions_is_refused(database: Database) {
    let (project, app, _) = routing(database).await;
    app.run("ALTER TABLE estorno.nodes ENGINE = MyISAM").await;
    project.estorno("run").await.fails(1, "ALTER TABLE estorno_nodes ENGINE = InnoDB");
}

/// The server makes its own certificates, which name no host.
#[tokio::test(flavor = "multi_thread")]
async fn tls_is_used_and_checked_as_the_url_says() {
    let project = Project::empty(Database::new(Kind::MySql).await);
    let admin = Session::open(&Kind::MySql.server()).await;
    let migrate = async |parameters: &str| {
        project.write("estorno.toml", format!("database = '{}?{parameters}'", project.database.url));
        project.estorno("migrate").await
    };
    // The first login with no TLS has to send the password under the server's RSA key.
    migrate("ssl-mode=disabled").await.ok();
    admin.run(&format!("ALTER USER {} REQUIRE SSL", project.database.name())).await;
    assert!(!migrate("ssl-mode=disabled").await.fails(1, "Access denied").stderr.contains("p@ss"));
    let authority = format!("ssl-ca={}ca.pem", admin.column("SELECT @@datadir").await[0]);
    for parameters in ["", "ssl-mode=required", &format!("{authority}&ssl-mode=verify_ca")] {
        migrate(parameters).await.ok();
    }
    for parameters in ["ssl-mode=verify_ca", &authority] {
        migrate(parameters).await.fails(1, "certificate");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_trace_reads_a_peer_on_another_kind_of_database() {
    for (own, other) in [(Kind::Postgres, Kind::MySql), (Kind::MariaDb, Kind::Postgres)] {
        let (_billing, billing, peer) = crate::flows::peer(other, "").await;
        let (project, app) = Project::new(Database::new(own).await, &peer).await;
        app.emit("order-1", "k").await;
        billing.run("INSERT INTO estorno.outbox (id, topic, correlation_id, causation_id) VALUES ('invoice-1', 'invoices', 'order-1', 'order-1')").await;
        assert_has(project.json("trace order-1").await, "invoice-1");
    }
}

async fn binary_ids_stay_apart_and_loose_json_is_refused(database: Database) {
    let app = with_effects(&database).await;
    app.run("SET sql_mode = 'NO_BACKSLASH_ESCAPES'; BEGIN").await;
    for id in ["x'61ff01'", "x'61fe01'"] {
        for call in [
            format!("inbox_begin('c', {id})"),
            format!("step_begin({id}, 'action')"),
            format!("idempotency_begin('s', {id}, '')"),
        ] {
            assert_eq!(app.column(&format!("CALL estorno_{call}")).await, ["run"]);
        }
    }
    for input in [r#"{"a":1.}"#, r#"{"a":1e}"#, r#"{"a":-}"#, r#""C:\data""#] {
        assert_has(app.start_saga("order", "1", input).await.unwrap_err(), "is JSON");
    }
    let large = format!("[{}null]", r#"{"a\n\u00e7ç": -0.5e+3}, "#.repeat(40_000));
    app.start_saga("order", "1", &large).await.unwrap();
}

async fn the_manuals_grants_are_enough_and_doctor_names_a_missing_one(database: Database) {
    let admin = Session::open(&database.kind.server()).await;
    let name = database.name();
    let page = std::fs::read_to_string(crate::docs::repository().join("docs/mysql.md")).unwrap();
    let become_user = async |user: &str| {
        let grants =
            page.lines().filter(|line| line.starts_with("GRANT") && line.ends_with(&format!(" TO {user};")));
        let grants = String::from_iter(grants).replace(user, &name).replace("shop.", &format!("{name}."));
        admin.run(&format!("REVOKE ALL PRIVILEGES, GRANT OPTION FROM {name}; {grants}")).await;
    };
    become_user("shop_owner").await;
    let (project, owner, endpoint) = routing(database).await;
    owner.run("CREATE TABLE effects (id text)").await;

    become_user("shop_app").await;
    admin.run(&format!("GRANT INSERT ON {name}.effects TO {name}")).await;
    let app = project.database.session().await;
    for guard in GUARDS {
        assert_eq!(guard.attempt(&app, "BEGIN", "1").await.unwrap(), "run");
    }
    app.run("BEGIN; CALL estorno_saga_start('a', '1', '{}', NULL); CALL estorno_saga_signal('a', '1', 'b', NULL); ROLLBACK").await;
    app.emit("e", "k").await;

    become_user("shop_node").await;
    let node = project.start().await;
    endpoint.wait_for_event("e").await;
    project.estorno("doctor").await.ok();
    node.stop().await;
    admin.run(&format!("REVOKE DELETE ON {name}.* FROM {name}")).await;
    project.estorno("doctor").await.fails(1, "DELETE command denied");
}
