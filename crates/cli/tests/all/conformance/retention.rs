//! What a purge may delete.

use estorno_core::saga::{Content, Mail};
use estorno_store::Letter;

use super::*;

on_every_server!(
    a_purge_keeps_what_any_route_owes_and_what_none_matches,
    an_event_written_after_a_full_purge_is_read,
    a_purge_keeps_young_inbox_rows_and_open_sagas,
    a_purge_keeps_the_definitions_that_are_pinned_published_or_used,
);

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

async fn a_purge_keeps_the_definitions_that_are_pinned_published_or_used(database: Database) {
    let (store, app) = (database.store().await, database.session().await);
    store.write_sagas(&[saga("open", 0, None)]).await.unwrap();
    let hashes = ["gone", "pinned", "published", "unpublished", "used"];
    let rows = hashes.map(|hash| format!("('{hash}', '', {LONG_AGO})")).join(", ");
    app.run(&format!(
        r#"INSERT INTO estorno.definitions (hash, toml, kept_until) VALUES {rows};
           INSERT INTO estorno.published (name, hash, kept_until) SELECT name, 'used', {LONG_AGO} FROM estorno.sagas;
           INSERT INTO estorno.published (name, hash, kept_until) VALUES ('retired', 'unpublished', {LONG_AGO})"#
    ))
    .await;
    store.keep_definitions(&["pinned".into()], HOUR).await.unwrap();
    store.keep_definitions(&["pinned".into()], Duration::ZERO).await.unwrap();
    store.keep_published("alive", "published", HOUR).await.unwrap();
    assert_eq!(store.purge(KEEP_NO_EVENTS).await.unwrap(), 3);
    assert_eq!(
        app.column("SELECT hash FROM estorno.definitions ORDER BY hash").await,
        ["pinned", "published", "used"]
    );
    assert_eq!(app.column("SELECT hash FROM estorno.published ORDER BY hash").await, ["published", "used"]);

    app.run(&format!(
        "INSERT INTO estorno.definitions (hash, toml, kept_until) VALUES ('moved-to', '', {LONG_AGO}), ('begun-on', '', {LONG_AGO});
         UPDATE estorno.sagas SET definition = 'begun-on'"
    ))
    .await;
    let upgrade = Content::Upgrade { hash: "moved-to".into(), definition: None };
    let to = saga("open", 0, None).saga.key();
    store.post(&[Letter { to, mail: Mail::new("m".into(), upgrade, Timestamp::now()) }]).await.unwrap();
    assert_eq!(store.purge(KEEP_NO_EVENTS).await.unwrap(), 0);
}
