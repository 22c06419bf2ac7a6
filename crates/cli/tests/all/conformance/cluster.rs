//! Migrations and leases.

use super::*;

on_every_server!(
    migrating_twice_changes_nothing_and_newer_tables_are_refused,
    a_lease_has_one_holder_and_fences_the_last_one
);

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
