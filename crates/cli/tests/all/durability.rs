//! Estorno beside synchronous standbys, and tools that rewrite its tables.

use crate::{
    sources::{BARE, BARE_TABLE, FLEETING, FLEETING_TABLE, bare_row, fleeting_row, numbers},
    support::*,
};

on_both_versions!(the_wal_reader_is_never_a_synchronous_standby);

async fn the_wal_reader_is_never_a_synchronous_standby(database: Database) {
    let (endpoint, standby) = (Endpoint::accepting(), database.cluster().standby());
    let config = format!(
        "outbox.max_retained_wal = '40MB'\n[[route]]\nname = 'main'\nto = '{}'\n{FLEETING}",
        endpoint.url
    );
    let (mut project, app) = Project::new(database, &config).await;
    project.lease = "1h";
    project.configure(&config);
    app.run(&format!("{FLEETING_TABLE}; CREATE TABLE filler (n int)")).await;
    let _node = project.start().await;
    app.run("ALTER SYSTEM SET synchronous_standby_names = '*'").await;
    app.run("SELECT pg_reload_conf()").await;
    let counted = "SELECT application_name FROM pg_stat_replication WHERE sync_state <> 'async'";
    eventually("only the real standby counts", async || app.column(counted).await == ["walreceiver"]).await;

    // The slot still moves.
    let before = app.column("SELECT pg_current_wal_lsn() + 9000000").await.remove(0);
    app.run(&format!("INSERT INTO filler SELECT generate_series(1, 200000); {}", fleeting_row("first")))
        .await;
    let freed = format!(
        "SELECT count(*) FROM pg_replication_slots WHERE confirmed_flush_lsn > '{before}' AND active"
    );
    eventually("the WAL is freed", async || app.number(&freed).await == 1).await;
    endpoint.wait_for_event("first").await;

    // A commit whose wait is cancelled is visible, though no standby has it.
    standby.crash();
    let writer = project.database.session().await;
    let waiting = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    let cancel = async {
        let cancel = format!("SELECT pg_cancel_backend(pid) {waiting} AND query LIKE 'INSERT%unsafe%'");
        eventually("the commit waits", async || !app.run(&cancel).await.is_empty()).await;
    };
    tokio::join!(writer.emit("unsafe", "k"), cancel);
    let blocked =
        format!("SELECT count(*) {waiting} AND application_name = 'estorno' AND now() - query_start > '2s'");
    eventually("Estorno waits for the standby too", async || app.number(&blocked).await > 0).await;
    assert_eq!(endpoint.ids(), ["first"]);

    standby.start();
    endpoint.wait_for_event("unsafe").await;
    project.database.cluster().crash();
    assert!(standby.run("pg_ctl -D data -w promote"));
    let promoted = project
        .database
        .url
        .replace(&format!(":{}/", project.database.cluster().port()), &format!(":{}/", standby.port()));
    assert_eq!(
        Session::open(&promoted).await.column("SELECT id FROM estorno.outbox ORDER BY seq").await,
        endpoint.ids()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn tables_that_are_rewritten_where_they_are_are_no_copy() {
    let endpoint = Endpoint::accepting();
    let (project, app) =
        Project::routing_to(Database::with_wal(Version::Usual).await, &endpoint.url, BARE).await;
    app.run(BARE_TABLE).await;
    let node = project.start().await;
    // Like pg_repack, this keeps the table and writes its rows anew.
    app.run("CREATE TABLE saved AS TABLE estorno.origin; TRUNCATE estorno.origin; INSERT INTO estorno.origin TABLE saved").await;
    project.estorno("status").await.ok();
    node.stop().await;
    let node = project.start().await;
    app.run(&bare_row(1, 1)).await;
    assert_eq!(numbers(&endpoint.wait_for_calls(1).await), [1]);
    assert!(!node.log().contains("copy"));
}

#[tokio::test(flavor = "multi_thread")]
async fn on_sqlite_no_event_leaves_until_the_wal_can_be_flushed() {
    let endpoint = Endpoint::accepting();
    let (project, app) = Project::routing_to(Database::new(Kind::Sqlite).await, &endpoint.url, "").await;
    let mut node = project.start().await;
    app.emit("first", "k").await;
    project.wait_until_drained().await;
    // Open connections keep the file that they have.
    project.shell("mv shop.db-wal aside; mkdir later; ln -s later/none shop.db-wal").await.ok();
    app.emit("second", "k").await;
    node.wait_for_log("cannot flush the WAL").await;
    assert_eq!(endpoint.ids(), ["first"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replay_leaves_out_a_route_that_started_later_and_a_typo_is_reported() {
    let project = Project::empty(Database::new(Kind::Sqlite).await);
    project
        .shell("estorno init --database sqlite://shop.db; sed -i '1i listen = \"127.0.0.1:0\"' estorno.toml")
        .await
        .ok();
    let (app, node) = (project.database.session().await, project.start().await);
    app.emit("e", "k").await;
    app.run("INSERT INTO estorno.outbox (topic) VALUES ('ordres')").await;
    project.wait_for_state("delivered", 1).await;
    project.estorno("status").await.fails(1, "No route matches 1 event");
    node.stop().await;
    project
        .shell("printf '[[route]]\\nname = \"late\"\\nto = \"stdout:\"\\nstart = \"now\"' >> estorno.toml")
        .await
        .ok();
    project.start().await.stop().await;
    project.estorno("events replay e").await.ok();
    assert_eq!(app.number("SELECT count(*) FROM estorno.replays").await, 1);
}
