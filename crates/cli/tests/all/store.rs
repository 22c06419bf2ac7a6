//! The conformance suite: what every store must do, through the store's own operations.

use std::time::Duration;

use estorno_core::{
    config::{Config, Retention, Route},
    environment::Environment,
    leases::{Offer, Token},
    relay::{Checkpoint, Origin, Room},
    saga::{Content, Mail, Progress, Run},
    source::Source,
};
use estorno_store::{
    Claim, KeyChange, KeyFilter, KeyWrite, Letter, RouteSession, SagaKey, SagaWrite, Store, StoredSaga,
    parse_database,
};
use jiff::Timestamp;

use crate::support::*;

on_both_databases!(
    migrating_twice_changes_nothing_and_newer_tables_are_refused,
    a_lease_has_one_holder_and_fences_the_last_one,
    a_saga_write_applies_once_and_only_on_the_version_before,
    a_page_keeps_to_its_room_and_a_new_session_resumes_from_the_commit,
    topics_match_by_star_and_by_nothing_else,
    a_purge_keeps_what_any_route_owes_and_what_none_matches,
    an_event_written_after_a_full_purge_is_read,
    a_purge_keeps_young_inbox_rows_and_open_sagas,
    an_idle_poll_writes_nothing,
    a_key_taken_and_released_in_one_group_is_free,
);

const HOUR: Duration = Duration::from_secs(3600);
const AMPLE: Room = Room { events: 2048, bytes: 1 << 20 };
const KEEP_NO_EVENTS: Retention =
    Retention { outbox: Duration::ZERO, inbox: HOUR, sagas: HOUR, steps: None, idempotency: HOUR };
const LONG_AGO: &str = "'2001-01-01T00:00:00.000Z'";

fn route(name: &str, settings: &str) -> Route {
    let text =
        format!("database = 'sqlite://unused'\n[[route]]\nname = '{name}'\nto = 'stdout:'\n{settings}");
    let config = Config::parse(
        Source { path: "test", text: &text },
        "".as_ref(),
        &Environment::default(),
        parse_database,
    );
    config.unwrap().routes.remove(0)
}

fn is_stale<T>(result: estorno_store::Result<T>) -> bool {
    result.is_err_and(|error| error.is(estorno_store::Kind::Stale))
}

async fn lease(store: &Store, node: &str) -> Token {
    store.join(node, &Offer::default(), HOUR).await.unwrap();
    store.acquire("work", node).await.unwrap().unwrap()
}

async fn own(store: &Store, route: &Route) -> (RouteSession, Token) {
    store.register_routes(std::slice::from_ref(route)).await.unwrap();
    let token = lease(store, "first").await;
    (store.open_route(route, token).await.unwrap(), token)
}

/// Reads one page that has events, and commits its last one as delivered.
async fn deliver_page(session: &mut RouteSession, room: Room) -> Vec<String> {
    loop {
        let page = session.read(room).await.unwrap();
        let mark = match page.events.last() {
            Some((_, Origin::Source(cursor))) if page.has_more => Some(cursor.clone()),
            _ => page.passed,
        };
        session.commit(Checkpoint { mark, ..Checkpoint::default() }, None).await.unwrap();
        if !page.events.is_empty() || !page.has_more {
            return page.events.into_iter().map(|(event, _)| event.id).collect();
        }
    }
}

fn saga(id: &str, version: i64, fence: Option<Token>) -> SagaWrite {
    let run = Run {
        name: "order".into(),
        id: id.into(),
        nonce: format!("nonce of {id}"),
        correlation_id: id.into(),
        input: Run::parse_input(br#"{"nul": "\u0000"}"#).unwrap(),
        started_at: Timestamp::UNIX_EPOCH,
    };
    let (progress, wake_at) = (Progress::default(), Some(Timestamp::UNIX_EPOCH));
    let saga = StoredSaga {
        run,
        shard: 0,
        definition: "hash".into(),
        progress,
        parts: Default::default(),
        wake_at,
        ended_at: None,
        waits_for: None,
        version,
    };
    SagaWrite::new(saga, fence)
}

async fn migrating_twice_changes_nothing_and_newer_tables_are_refused(database: Database) {
    let store = database.store().await;
    assert!(!store.migrate().await.unwrap().changed);
    database.session().await.run("INSERT INTO estorno.migrations (version) VALUES (99)").await;
    assert_has(store.check_schema().await.unwrap_err(), "upgrade Estorno");
    assert_has(store.migrate().await.unwrap_err(), "upgrade Estorno");
}

async fn a_lease_has_one_holder_and_fences_the_last_one(database: Database) {
    let store = database.store().await;
    let (mut session, old) = own(&store, &route("main", "")).await;
    assert_eq!(store.write_sagas(&[saga("a", 0, Some(old))]).await.unwrap(), [true]);
    assert_eq!(store.acquire("work", "second").await.unwrap(), None);

    store.leave("first").await.unwrap();
    let new = lease(&store, "second").await;
    assert!(is_stale(session.commit(Checkpoint::default(), None).await));
    assert!(is_stale(store.open_route(&route("main", ""), old).await));
    let writes = [saga("a", 1, Some(old)), saga("b", 0, Some(old)), saga("c", 0, Some(new))];
    assert_eq!(store.write_sagas(&writes).await.unwrap(), [false, false, true]);
}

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

async fn a_saga_write_applies_once_and_only_on_the_version_before(database: Database) {
    let store = database.store().await;
    let token = Some(lease(&store, "first").await);
    let steps = [
        (0, None, true),
        (0, None, false),
        (2, token, false),
        (1, None, false),
        (1, token, true),
        (1, token, false),
    ];
    for (version, fence, applies) in steps {
        assert_eq!(
            store.write_sagas(&[saga("a", version, fence)]).await.unwrap(),
            [applies],
            "version {version}"
        );
    }
    let stored = store.saga(&saga("a", 0, None).saga.key()).await.unwrap().unwrap();
    assert_eq!((stored.version, stored.run.input.get()), (1, r#"{"nul": "\u0000"}"#));
}

async fn a_page_keeps_to_its_room_and_a_new_session_resumes_from_the_commit(database: Database) {
    let (store, main) = (database.store().await, route("main", ""));
    let (mut session, token) = own(&store, &main).await;
    database.session().await.emit_many("e", 7, 2).await;
    assert_eq!(deliver_page(&mut session, Room { events: 3, ..AMPLE }).await, ["e1", "e2", "e3"]);
    assert_eq!(deliver_page(&mut session, Room { bytes: 2, ..AMPLE }).await, ["e4", "e5"]);
    assert_eq!(session.read(AMPLE).await.unwrap().events.len(), 2);

    let mut next = store.open_route(&main, token).await.unwrap();
    assert_eq!(deliver_page(&mut next, AMPLE).await, ["e6", "e7"]);
    assert!(is_stale(session.read(AMPLE).await));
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

async fn topics_match_by_star_and_by_nothing_else(database: Database) {
    let (store, app) = (database.store().await, database.session().await);
    let (mut session, _) = own(&store, &route("main", r"topics = ['orders.*', 'a_%?[b]\']")).await;
    for topic in
        ["orders", "orders.", "orders.a.b", "ORDERS.a", "ordersXa", r"a_%?[b]\", r"ax%?[b]\", r"a_%xb\"]
    {
        app.run(&format!("INSERT INTO estorno.outbox (id, topic) VALUES ('{topic}', '{topic}')")).await;
    }
    assert_eq!(deliver_page(&mut session, AMPLE).await, ["orders.", "orders.a.b", r"a_%?[b]\"]);
}

async fn a_purge_keeps_what_any_route_owes_and_what_none_matches(database: Database) {
    let (store, app) = (database.store().await, database.session().await);
    let routes = [route("main", "topics = ['orders']"), route("absent", "topics = ['orders']")];
    store.register_routes(&routes).await.unwrap();
    let (mut session, _) = own(&store, &routes[0]).await;
    let emit_old = async |id: &str, topic: &str| {
        app.run(&format!(
            "INSERT INTO estorno.outbox (id, topic, created_at) VALUES ('{id}', '{topic}', {LONG_AGO})"
        ))
        .await
    };
    emit_old("delivered", "orders").await;
    emit_old("unrouted", "typo").await;
    app.emit("young", "k").await;
    assert_eq!(deliver_page(&mut session, AMPLE).await, ["delivered", "young"]);
    emit_old("owed", "orders").await;

    let retention = Retention { outbox: HOUR, ..KEEP_NO_EVENTS };
    assert_eq!(store.purge(retention).await.unwrap(), 0);
    store.forget_route("absent").await.unwrap();
    assert_eq!(store.purge(retention).await.unwrap(), 1);
    assert_eq!(app.column("SELECT id FROM estorno.outbox ORDER BY seq").await, ["unrouted", "young", "owed"]);
    assert_eq!(store.count_unrouted().await.unwrap(), 1);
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

async fn an_event_written_after_a_full_purge_is_read(database: Database) {
    let (store, app) = (database.store().await, database.session().await);
    let (mut session, _) = own(&store, &route("main", "")).await;
    app.emit_many("e", 2000, 1).await;
    app.emit_many("f", 2001, 1).await;
    while !deliver_page(&mut session, AMPLE).await.is_empty() {}
    app.run(&format!("UPDATE estorno.outbox SET created_at = {LONG_AGO}")).await;
    assert_eq!(store.purge(KEEP_NO_EVENTS).await.unwrap(), 4001);
    app.emit("after", "k").await;
    assert_eq!(deliver_page(&mut session, AMPLE).await, ["after"]);
}

async fn a_purge_keeps_young_inbox_rows_and_open_sagas(database: Database) {
    let (store, app) = (database.store().await, database.session().await);
    store.write_sagas(&[saga("open", 0, None), saga("ended", 0, None)]).await.unwrap();
    app.run(&format!(
        "UPDATE estorno.sagas SET state = 'completed', ended_at = {LONG_AGO}, wake_at = NULL WHERE id = 'ended';
         INSERT INTO estorno.inbox (consumer, message_id) VALUES ('c', 'young');
         INSERT INTO estorno.inbox (consumer, message_id, processed_at) VALUES ('c', 'old', {LONG_AGO});
         INSERT INTO estorno.steps (step_id, created_at) VALUES ('old', {LONG_AGO})"
    ))
    .await;
    assert_eq!(store.purge(KEEP_NO_EVENTS).await.unwrap(), 2);
    let left = "SELECT id FROM estorno.sagas; SELECT message_id FROM estorno.inbox; SELECT step_id FROM estorno.steps";
    assert_eq!(app.column(left).await, ["open", "young", "old"]);
    assert_eq!(store.purge(Retention { steps: Some(HOUR), ..KEEP_NO_EVENTS }).await.unwrap(), 1);
}

async fn an_idle_poll_writes_nothing(database: Database) {
    let (store, app) = (database.store().await, database.session().await);
    let (mut session, _) = own(&store, &route("main", "")).await;
    app.emit("only", "k").await;
    deliver_page(&mut session, AMPLE).await;
    let probe = match database.kind {
        Kind::Postgres => {
            "SELECT xmin, xmax FROM estorno.routes UNION ALL SELECT xmin, xmax FROM estorno.leases"
        }
        Kind::Sqlite => "PRAGMA data_version",
    };
    let before = app.run(probe).await;
    for _ in 0..5 {
        assert!(session.read(AMPLE).await.unwrap().passed.is_none());
        assert_eq!(store.purge(Retention { outbox: HOUR, ..KEEP_NO_EVENTS }).await.unwrap(), 0);
    }
    assert_eq!(app.run(probe).await, before);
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

async fn a_key_taken_and_released_in_one_group_is_free(database: Database) {
    let store = database.store().await;
    let write = |key: &str, token, change| KeyWrite {
        claim: Claim { scope: "s".into(), key: key.into(), token }.into(),
        change,
    };
    let mut identity = estorno_protocol::idempotency::Identity::default();
    identity.fingerprint = "request.caller".into();
    let take =
        KeyChange::Take { identity: identity.into(), request: "r".into(), node: "n".into(), at_most: HOUR };
    let group = [
        write("a", 1, take.clone()),
        write("b", 2, take.clone()),
        write("b", 3, take),
        write("a", 1, KeyChange::Release),
    ];
    assert_eq!(store.write_keys(&group).await.unwrap(), [true, true, false, true]);
    let keys = store.keys(&KeyFilter::default(), 10).await.unwrap();
    assert_eq!(keys.iter().map(|key| &key.key).collect::<Vec<_>>(), ["b"]);
}
