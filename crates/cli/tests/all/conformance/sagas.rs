//! Sagas and their mail.

use estorno_core::saga::NEVER;

use super::*;

on_every_server!(
    a_saga_write_applies_once_and_only_on_the_version_before,
    mail_wakes_a_saga_until_a_write_that_applies_takes_it
);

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

async fn mail_wakes_a_saga_until_a_write_that_applies_takes_it(database: Database) {
    let store = database.store().await;
    let token = Some(lease(&store, "first").await);
    let asleep = |version| {
        SagaWrite::new(StoredSaga { wake_at: Some(NEVER), ..(*saga("a", version, None).saga).clone() }, token)
    };
    let key = asleep(0).saga.key();
    store.write_sagas(&[asleep(0), saga("due", 0, token)]).await.unwrap();
    let found = async |shard| {
        let found = store.due_sagas(&[shard], Timestamp::now(), None, 10).await.unwrap();
        [found.due, found.with_mail].map(|sagas| String::from_iter(sagas.into_iter().map(|saga| saga.key.id)))
    };
    assert_eq!(found(0).await, ["due", ""]);

    let mail = Mail::new("m".into(), Content::Retry, Timestamp::now());
    let taken_mail = store.post(&[Letter { to: key.clone(), mail }]).await.unwrap();
    assert_eq!(found(1).await, ["", ""]);
    for (version, applies) in [(5, false), (1, true)] {
        assert_eq!(found(0).await, ["due", "a"]);
        let write = SagaWrite { taken_mail: taken_mail.clone(), ..asleep(version) };
        assert_eq!(store.write_sagas(&[write]).await.unwrap(), [applies]);
    }
    assert_eq!(found(0).await, ["due", ""]);
    assert!(store.mail(&key).await.unwrap().is_empty());
}
