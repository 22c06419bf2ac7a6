//! Participants that are slow, and more sagas than a node holds.

use std::collections::BTreeSet;

use tokio_util::sync::CancellationToken;

use crate::{sagas::*, support::*};

on_every_database!(a_slow_participant_gets_its_limit_and_starves_no_other_and_a_backlog_refuses_starts);

async fn a_slow_participant_gets_its_limit_and_starves_no_other_and_a_backlog_refuses_starts(
    database: Database,
) {
    const SAGAS: usize = 900;
    let gate = CancellationToken::new();
    let (slow, quick) =
        (Endpoint::new(at("/a", Reply::After(gate.clone(), Reply::OK.into()))), Endpoint::accepting());
    let saga = |url: &str| format!("[[step]]\nname = 'a'\npivot = true\ntimeout = '1h'\naction = '{url}/a'");
    let (project, app) = shop(database, &slow, &saga("${SHOP}")).await;
    project.write("sagas/quick.toml", saga(&quick.url));
    project.configure("orchestrator.backlog = 902\n[[participant]]\nurl = '${SHOP}/any'\nconcurrency = 3");
    app.start_sagas("", SAGAS, "{}").await;
    let node = project.start().await;
    assert_eq!(node.put("quick/1?wait=60s", "{}").await.status, 200);
    eventually("the rest wait in the database", async || {
        project.json("status").await["sagas"]["queued"].as_u64() > Some(600)
    })
    .await;

    let mut more = 0;
    eventually("starts are refused", async || {
        more += 1;
        let answer = node.put(&format!("order/more{more}"), "{}").await;
        answer.status == 429 && answer.headers.contains_key("retry-after")
    })
    .await;
    assert_eq!(node.put("order/1", "{}").await.status, 202);
    // One that is only waiting for its turn has made no call, and so has nothing to undo.
    project.estorno("sagas abort order more1").await.ok();
    assert_eq!(states(&node.ended("more1").await), ["compensated", "pending"]);
    assert_eq!(slow.wait_for_calls(3).await.len(), 3);

    gate.cancel();
    eventually("all have ended", async || project.json("status").await["sagas"]["running"] == 0).await;
    let calls = slow.calls();
    assert_eq!(
        [calls.len(), BTreeSet::from_iter(calls.iter().map(|call| call.header("saga-id"))).len()],
        [SAGAS + more - 2; 2]
    );
    eventually("starts are taken again", async || node.put("order/last", "{}").await.status < 300).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sagas_with_another_call_in_flight_also_wait_in_the_database() {
    let slow = Endpoint::new(at("/a", Reply::After(CancellationToken::new(), Reply::OK.into())));
    let quick = Endpoint::accepting();
    let step = |name, url: &str| {
        format!(
            "[[step]]\nname = '{name}'\nafter = []\nread_only = true\ntimeout = '1h'\naction = '{url}/a'\n"
        )
    };
    let saga = step("slow", "${SHOP}") + &step("quick", &quick.url);
    let (project, _) = shop(Database::new(Kind::Sqlite).await, &slow, &saga).await;
    project.configure("[[participant]]\nurl = '${SHOP}'\nconcurrency = 1");
    let node = project.start().await;
    for id in 0..300 {
        node.put(&format!("order/{id}"), "{}").await;
    }
    eventually("those past the waiting room leave memory", async || {
        project.json("status").await["sagas"]["queued"].as_u64() > Some(0)
    })
    .await;
}
