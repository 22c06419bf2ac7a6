//! Cursors, held events and what operators do to them.

use estorno_core::relay::{HeldRow, HeldState, Load};
use estorno_store::{DeliveryState, EventFilter};

use super::*;

on_every_server!(
    a_page_keeps_to_its_room_and_a_new_session_resumes_from_the_commit,
    topics_match_by_star_and_by_nothing_else,
    an_idle_poll_writes_nothing,
    a_held_event_outlasts_its_session_and_a_purge,
    the_owner_hears_of_a_retry_and_of_a_discard,
    a_replay_is_owed_until_a_checkpoint_finishes_it
);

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

async fn an_idle_poll_writes_nothing(database: Database) {
    let (store, app) = (database.store().await, database.session().await);
    let (mut session, _) = own(&store, &route("main", "")).await;
    app.emit("only", "k").await;
    deliver_page(&mut session, AMPLE).await;
    let probe = match database.kind {
        Kind::Postgres => {
            "SELECT xmin, xmax FROM estorno.routes UNION ALL SELECT xmin, xmax FROM estorno.leases"
        }
        Kind::MySql | Kind::MariaDb => "CHECKSUM TABLE estorno.routes, estorno.leases, estorno.sequencer",
        Kind::Sqlite => "PRAGMA data_version",
    };
    let before = app.run(probe).await;
    for _ in 0..5 {
        assert!(session.read(AMPLE).await.unwrap().passed.is_none());
        assert_eq!(store.purge(Retention { outbox: HOUR, ..KEEP_NO_EVENTS }).await.unwrap(), 0);
    }
    assert_eq!(app.run(probe).await, before);
}

/// Returns a session whose route has parked `e1`, and delivered `e2`.
async fn with_a_parked_event(database: &Database, store: &Store) -> (RouteSession, Token) {
    let (mut session, token) = own(store, &route("main", "")).await;
    database.session().await.emit_many("e", 2, 2).await;
    let page = session.read(AMPLE).await.unwrap();
    let row = HeldRow {
        position: 1,
        lane: 7,
        seq: page.events[0].0.seq,
        state: HeldState::Parked,
        attempts: 3,
        retry_at: None,
        error: Some("no".into()),
        replayed: false,
    };
    let checkpoint = Checkpoint { mark: page.passed, held: [(1, Some(row))].into(), ..Checkpoint::default() };
    session.commit(checkpoint, None).await.unwrap();
    (session, token)
}

async fn held_rows(session: &RouteSession) -> Vec<(String, HeldState)> {
    let loaded = session.load(&[Load { lane: 7, after: 0, rows: 10 }], 1 << 20).await.unwrap().remove(0);
    loaded.rows.into_iter().map(|(event, row)| (event.id, row.state)).collect()
}

async fn a_held_event_outlasts_its_session_and_a_purge(database: Database) {
    let store = database.store().await;
    let (_, token) = with_a_parked_event(&database, &store).await;
    database.session().await.run(&format!("UPDATE estorno.outbox SET created_at = {LONG_AGO}")).await;
    assert_eq!(store.purge(KEEP_NO_EVENTS).await.unwrap(), 1);

    let mut next = store.open_route(&route("main", ""), token).await.unwrap();
    let (lanes, next_position) = next.held_lanes().await.unwrap();
    assert_eq!((lanes.len(), lanes[0].lane, lanes[0].parked, next_position), (1, 7, true, 2));
    assert_eq!(held_rows(&next).await, [("e1".to_owned(), HeldState::Parked)]);
    assert!(deliver_page(&mut next, AMPLE).await.is_empty());
}

async fn the_owner_hears_of_a_retry_and_of_a_discard(database: Database) {
    let store = database.store().await;
    let (mut session, _) = with_a_parked_event(&database, &store).await;
    let filter = EventFilter { ids: vec!["e1".into()], ..EventFilter::default() };
    assert_eq!(store.retry_events(&filter).await.unwrap(), 1);
    assert_eq!(session.take_changes().await.unwrap().repairs.lanes, [7]);
    assert_eq!(held_rows(&session).await, [("e1".to_owned(), HeldState::Waiting)]);
    assert!(session.take_changes().await.unwrap().repairs.lanes.is_empty());

    assert_eq!(store.discard_events(&filter, &[DeliveryState::Waiting]).await.unwrap(), 1);
    session.refresh().await.unwrap();
    assert!(session.state().is_outdated);
    assert_eq!(session.take_changes().await.unwrap().repairs.lanes, [7]);
    assert!(held_rows(&session).await.is_empty());
}

async fn a_replay_is_owed_until_a_checkpoint_finishes_it(database: Database) {
    let store = database.store().await;
    let (_, token) = with_a_parked_event(&database, &store).await;
    assert_eq!(
        store
            .replay_events(&EventFilter { route: Some("main".into()), ..EventFilter::default() })
            .await
            .unwrap(),
        1
    );
    for is_finished in [false, true] {
        let mut session = store.open_route(&route("main", ""), token).await.unwrap();
        let replays = session.read_replays::<()>(AMPLE).await.unwrap();
        assert_eq!(Vec::from_iter(replays.iter().map(|(event, _)| &event.id)), ["e2"]);
        let finished_replays = Vec::from_iter(is_finished.then_some(replays[0].0.seq));
        session.commit(Checkpoint { finished_replays, ..Checkpoint::default() }, None).await.unwrap();
    }
    let mut session = store.open_route(&route("main", ""), token).await.unwrap();
    assert!(session.read_replays::<()>(AMPLE).await.unwrap().is_empty());
}
