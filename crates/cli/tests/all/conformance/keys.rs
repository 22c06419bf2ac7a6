//! The proxy's idempotency keys.

use super::*;

on_every_server!(a_key_taken_and_released_in_one_group_is_free);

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
