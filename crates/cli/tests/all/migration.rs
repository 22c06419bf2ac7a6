//! Upgrading the tables of format 1 while they are in use. `stored` finishes the work that they hold.

use crate::support::*;

on_postgres_and_sqlite!(the_printed_upgrade_applies_whole_or_not_at_all_and_fences_older_nodes);

const FORMAT_1: [&str; 2] = [
    include_str!("../../../store/src/postgres/migrations/0001.sql"),
    include_str!("../../../store/src/sqlite/migrations/0001.sql"),
];
const VERSION: &str = "SELECT max(version) FROM estorno.migrations";

async fn at_format_1(database: Database) -> (Project, Session) {
    let project = Project::empty(database);
    project.configure("");
    let app = project.database.session().await;
    app.run(FORMAT_1[usize::from(project.database.kind == Kind::Sqlite)]).await;
    (project, app)
}

async fn the_printed_upgrade_applies_whole_or_not_at_all_and_fences_older_nodes(database: Database) {
    let (project, app) = at_format_1(database).await;
    let join =
        "INSERT INTO estorno.nodes (id, offer, expires_at) VALUES ('old', '{}', '2999-01-01T00:00:00Z')";
    app.run(&format!("{join}; INSERT INTO estorno.leases VALUES ('sagas:0', 'old', 1)")).await;
    project.estorno("run").await.fails(1, "of format 1, not 2: run `estorno migrate`");
    project.estorno("migrate --print --from 3").await.fails(2, "there is no format 3");
    assert_has(project.estorno("migrate --print --from 2").await.ok(), "nothing to upgrade");
    project.write("upgrade.sql", project.estorno("migrate --print --from 1").await.ok());
    let apply = match project.database.kind {
        Kind::Postgres => format!("psql -q -v ON_ERROR_STOP=1 -f upgrade.sql {}", project.database.url),
        _ => "sqlite3 -bail shop.db < upgrade.sql".to_owned(),
    };
    app.run("ALTER TABLE estorno.strays ADD COLUMN reason text").await;
    assert_ne!(project.shell(&apply).await.status, 0);
    assert_eq!((app.number(VERSION).await, app.number("SELECT count(*) FROM estorno.leases").await), (1, 1));
    app.run("ALTER TABLE estorno.strays DROP COLUMN reason").await;
    project.shell(&apply).await.ok();
    assert_has(project.estorno("migrate").await.ok(), "up to date");

    assert_eq!(app.number("SELECT count(*) FROM estorno.leases").await, 0);
    assert_has(app.try_rows(join).await.unwrap_err(), "format");
    let claim =
        "INSERT INTO estorno.idempotency (key, scope, fingerprint, claim) VALUES ('k', 's', 'request', 1)";
    assert_has(app.try_rows(claim).await.unwrap_err(), "upgrade Estorno");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upgrade_that_waits_for_a_long_transaction_blocks_no_writer_and_can_be_killed() {
    let (project, app) = at_format_1(Database::new(Kind::Postgres).await).await;
    let (slow, emitter) = (project.database.session().await, project.database.session().await);
    let file = "SELECT pg_relation_filenode('estorno.outbox')";
    let outbox_file = app.number(file).await;
    slow.run("BEGIN; INSERT INTO estorno.inbox (consumer, message_id) VALUES ('c', 'slow')").await;
    emitter.run("BEGIN; INSERT INTO estorno.outbox (topic) VALUES ('open all along')").await;
    let is_trying =
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
    let mut killed = project.command("estorno").arg("migrate").spawn().unwrap();
    eventually("the upgrade has backed off", async || app.number(is_trying).await == 1).await;
    for turn in 0..20 {
        app.run(&format!(
            "BEGIN; INSERT INTO estorno.inbox (consumer, message_id) VALUES ('c', '{turn}');
             SELECT estorno.step_begin('{turn}', 'compensate'); INSERT INTO estorno.outbox (topic) VALUES ('t'); COMMIT"
        ))
        .await;
    }
    killed.kill().await.unwrap();
    slow.run("COMMIT").await;
    assert_has(project.estorno("migrate").await.ok(), "Upgraded the tables from format 1 to 2.");
    emitter.run("COMMIT").await;
    assert_eq!((app.number(VERSION).await, app.number(file).await), (2, outbox_file));
}
