//! What only Postgres can get wrong: transactions that overlap, crashes and asynchronous commits.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_takeover_waits_for_a_fenced_write_that_has_begun() {
    let database = Database::new(Kind::Postgres).await;
    let (store, blocker, observer) =
        (database.store().await, database.session().await, database.session().await);
    let old = lease(&store, "first").await;
    store.write_sagas(&[saga("a", 0, Some(old))]).await.unwrap();
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";

    blocker.run("BEGIN; SELECT FROM estorno.sagas FOR UPDATE").await;
    let writer = store.clone();
    let write = tokio::spawn(async move { writer.write_sagas(&[saga("a", 1, Some(old))]).await.unwrap() });
    eventually("the write is past its fence", async || observer.number(waiting).await == 1).await;
    store.leave("first").await.unwrap();
    let takeover = tokio::spawn(async move {
        store.join("second", &Offer::default(), HOUR).await.unwrap();
        while store.acquire("work", "second").await.unwrap().is_none() {}
        store.saga(&saga("a", 0, None).saga.key()).await.unwrap().unwrap().version
    });
    eventually("the takeover waits or ends", async || {
        takeover.is_finished() || observer.number(waiting).await == 2
    })
    .await;
    blocker.run("COMMIT").await;
    assert_eq!((write.await.unwrap(), takeover.await.unwrap()), (vec![true], 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn commits_between_pages_are_neither_lost_nor_put_in_order_of_transaction() {
    let database = Database::new(Kind::Postgres).await;
    let (store, main) = (database.store().await, route("main", ""));
    let (mut session, token) = own(&store, &main).await;
    let (older, newer, late) = (database.session().await, database.session().await, database.session().await);
    late.run("BEGIN").await;
    late.emit("late", "other").await;
    older.run("BEGIN; SELECT pg_current_xact_id()").await;
    newer.emit("first", "k").await;
    older.emit("second", "k").await;
    older.emit("third", "k").await;
    older.run("COMMIT").await;

    let one = Room { events: 1, ..AMPLE };
    assert_eq!(deliver_page(&mut session, one).await, ["first"]);
    late.run("COMMIT").await;
    for expected in ["second", "third", "late"] {
        session = store.open_route(&main, token).await.unwrap();
        assert_eq!(deliver_page(&mut session, one).await, [expected]);
    }
    assert!(deliver_page(&mut session, one).await.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_open_when_a_route_starts_now_is_not_counted_as_seen() {
    let database = Database::new(Kind::Postgres).await;
    let (store, open, other) = (database.store().await, database.session().await, database.session().await);
    open.run("BEGIN").await;
    open.emit("open", "a").await;
    other.emit("history", "b").await;
    let (mut session, _) = own(&store, &route("main", "start = 'now'")).await;
    other.emit("new", "b").await;
    assert_eq!(deliver_page(&mut session, AMPLE).await, ["new"]);
    open.run("COMMIT").await;
    assert_eq!(deliver_page(&mut session, AMPLE).await, ["open"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn transaction_ids_reused_after_a_postgres_crash_hide_no_event() {
    let cluster = Cluster::new();
    let database = cluster.database().await;
    let (store, app) = (database.store().await, database.session().await);
    let (mut session, _) = own(&store, &route("main", "")).await;
    app.emit("before", "k").await;
    assert_eq!(deliver_page(&mut session, AMPLE).await, ["before"]);

    // With the WAL writer stopped, the rollbacks leave no trace on disk.
    let wal_writer = app.number("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'").await;
    let signal = |name: &str| {
        let kill = format!("kill -{name} {wal_writer}");
        assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    };
    signal("STOP");
    let burned =
        app.column(&"BEGIN; SELECT pg_current_xact_id(); ROLLBACK;".repeat(200)).await.pop().unwrap();
    assert!(session.read(AMPLE).await.unwrap().events.is_empty());
    signal("KILL");
    cluster.crash();
    cluster.start();

    let app = database.session().await;
    app.emit("after", "k").await;
    let reused = app.number("SELECT txid FROM estorno.outbox WHERE id = 'after'").await;
    assert!(reused <= burned.parse().unwrap(), "this test must make Postgres reuse an id");
    // The session sees no error, as behind a pooler, and so keeps its memory.
    eventually("the pool has reconnected", async || store.check_schema().await.is_ok()).await;
    assert_eq!(deliver_page(&mut session, AMPLE).await, ["after"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_purge_spares_a_late_commit_with_an_old_time_and_a_low_number() {
    let database = Database::new(Kind::Postgres).await;
    let (store, late) = (database.store().await, database.session().await);
    let (mut session, _) = own(&store, &route("main", "")).await;
    late.run("BEGIN").await;
    late.emit("late", "a").await;
    database.session().await.emit("prompt", "b").await;
    assert_eq!(deliver_page(&mut session, AMPLE).await, ["prompt"]);
    late.run("COMMIT").await;
    assert_eq!(store.purge(KEEP_NO_EVENTS).await.unwrap(), 1);
    assert_eq!(deliver_page(&mut session, AMPLE).await, ["late"]);
}

#[tokio::test]
async fn a_saga_and_its_mail_are_flushed_though_the_database_commits_asynchronously() {
    let database = Database::new(Kind::Postgres).await;
    let app = database.session().await;
    app.run(&format!("ALTER DATABASE {} SET synchronous_commit = off", database.name())).await;
    let store = database.store().await;
    app.run(
        "CREATE TABLE modes (mode text);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
             AS $$ BEGIN INSERT INTO modes VALUES (current_setting('synchronous_commit')); RETURN NULL; END $$;
         CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON estorno.sagas INITIALLY DEFERRED
             FOR EACH ROW EXECUTE FUNCTION note();
         CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON estorno.mail INITIALLY DEFERRED
             FOR EACH ROW EXECUTE FUNCTION note()",
    )
    .await;
    store.write_sagas(&[saga("new", 0, None)]).await.unwrap();
    let mail = Mail::new("m".into(), Content::Retry, Timestamp::now());
    store.post(&[Letter { to: SagaKey { name: "order".into(), id: "new".into() }, mail }]).await.unwrap();
    assert_eq!(app.column("SELECT mode FROM modes").await, ["on", "on"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_event_with_an_infinite_time_counts_as_unread() {
    let database = Database::new(Kind::Postgres).await;
    let store = database.store().await;
    own(&store, &route("main", "")).await;
    assert_eq!(store.oldest_unread("main").await.unwrap(), None);
    database
        .session()
        .await
        .run("INSERT INTO estorno.outbox (topic, created_at) VALUES ('orders', '-infinity')")
        .await;
    assert!(store.oldest_unread("main").await.unwrap().is_some());
}
