//! The promises hold across `kill -9`, a frozen node and a crash of the database.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use estorno_core::text::stable_hash;
use tokio::{sync::Semaphore, task::JoinSet};
use tokio_util::sync::CancellationToken;

use crate::{
    sagas::{order, shop},
    support::*,
};

on_every_capture!(repeated_kills_under_load_lose_invent_and_misorder_nothing);

const PATIENT_RETRIES: &str = "retry = { attempts = 1000, backoff = '5ms', max_backoff = '100ms' }";

/// Fails or loses one call in ten, and refuses to ship one order in five.
fn unreliable() -> Endpoint {
    let mut calls = 0_u64;
    Endpoint::new(move |call| {
        calls += 1;
        match stable_hash(&calls.to_le_bytes()) % 20 {
            0 => Reply::Lost,
            1 => Reply::Status(500),
            _ if call.path == "/ship" && is_refused(call.header("saga-id")) => Reply::Status(422),
            _ => Reply::OK,
        }
    })
}

fn is_refused(saga: &str) -> bool {
    stable_hash(saga.as_bytes()).is_multiple_of(5)
}

/// Counts up an account and emits the count, under the account's lock. One transaction in seven rolls back.
async fn write(turns: Arc<Semaphore>, session: Session, writer: usize) {
    for turn in writer.. {
        let Ok(permit) = turns.acquire().await else { break };
        permit.forget();
        let (account, end) = (turn % 9, if turn % 7 == 0 { "ROLLBACK" } else { "COMMIT" });
        session
            .run(&format!(
                "BEGIN; UPDATE accounts SET changes = changes + 1 WHERE id = {account};
                 INSERT INTO estorno.outbox (topic, key, payload) SELECT 't', id, changes FROM accounts WHERE id = {account};
                 {end}"
            ))
            .await;
        tokio::time::sleep(std::time::Duration::from_millis(25)).await;
    }
}

async fn repeated_kills_under_load_lose_invent_and_misorder_nothing(database: Database) {
    let (consumer, participant) = (unreliable(), unreliable());
    let (project, app) = shop(database, &participant, &order(PATIENT_RETRIES)).await;
    project.configure(&format!(
        "[[route]]\nname = 'sagas'\nto = 'saga:order'\n[[route]]\nname = 'http'\nto = '{}'\n{PATIENT_RETRIES}",
        consumer.url
    ));
    app.run("CREATE TABLE accounts (id integer PRIMARY KEY, changes integer DEFAULT 0)").await;
    app.run("INSERT INTO accounts (id) VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8)").await;
    // Writers that never waited would leave a slow machine with more to drain than it can.
    let (turns, mut writers) = (Arc::new(Semaphore::new(0)), JoinSet::new());
    for writer in 0..4 {
        writers.spawn(write(turns.clone(), project.database.session().await, writer));
    }
    for round in 0..8 {
        let (events, calls) = (consumer.calls().len(), participant.calls().len());
        let node = project.start().await;
        turns.add_permits(140);
        consumer.wait_for_calls(events + 20 + 13 * round).await;
        participant.wait_for_calls(calls + 30).await;
        node.kill().await;
    }
    turns.close();
    writers.join_all().await;
    let _node = project.start().await;
    project.wait_until_drained().await;

    let committed: BTreeSet<_> = app.column("SELECT id FROM estorno.outbox").await.into_iter().collect();
    assert_eq!(committed.len() as i64, app.number("SELECT sum(changes) FROM accounts").await);
    assert_eq!(consumer.ids().into_iter().collect::<BTreeSet<_>>(), committed);
    let (calls, mut seen, mut counts) = (consumer.calls(), HashSet::new(), HashMap::new());
    for call in calls.iter().filter(|call| seen.insert(call.id())) {
        let count = counts.entry(call.key()).and_modify(|count| *count += 1).or_insert(1);
        assert_eq!(call.body, count.to_string(), "a first arrival is out of order");
    }
    assert_every_saga_ends_whole(&project, &participant, &committed).await;
}

async fn assert_every_saga_ends_whole(project: &Project, participant: &Endpoint, ids: &BTreeSet<String>) {
    let app = project.database.session().await;
    let open = "SELECT count(*) FROM estorno.sagas WHERE ended_at IS NULL";
    eventually("every saga has ended", async || app.number(open).await == 0).await;
    let mut paths = BTreeMap::<_, Vec<_>>::new();
    for call in participant.calls() {
        paths.entry(call.header("saga-id").to_owned()).or_default().push(call.path);
    }
    assert!(paths.keys().eq(ids));
    let states = app.run("SELECT id, state FROM estorno.sagas").await;
    assert_eq!(states.len(), ids.len());
    for row in states {
        let mut paths = paths.remove(&row[0]).unwrap();
        paths.dedup();
        // Whether the refused step is cancelled depends on whether an attempt was in doubt.
        let story = format!(
            "{}: {}",
            row[1],
            paths.concat().replacen("/ship/cancel", "/ship", is_refused(&row[0]).into())
        );
        let expected = match is_refused(&row[0]) {
            true => "compensated: /reserve/charge/ship/refund/release",
            false => "completed: /reserve/charge/ship",
        };
        assert_eq!(story, expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_saga_ends_though_postgres_crashes_before_and_during_recovery() {
    let (cluster, participant) = (Cluster::new(), unreliable());
    let (project, _) = shop(cluster.database().await, &participant, &order(PATIENT_RETRIES)).await;
    let gate = CancellationToken::new();
    let ids: BTreeSet<_> = (0..300).map(|id| id.to_string()).collect();
    let slow = Reply::After(gate.clone(), Reply::OK.into());
    let waiting = Endpoint::new(move |_| slow.clone());
    let first_step =
        format!("[[step]]\nname = 'wait'\nread_only = true\naction = '{}'\n{PATIENT_RETRIES}\n", waiting.url);
    project.write("sagas/order.toml", first_step + &order(PATIENT_RETRIES));
    let node = project.start().await;
    for id in &ids {
        assert_eq!(node.put(&format!("order/{id}"), "{}").await.status, 202);
    }
    node.kill().await;
    cluster.crash();

    let node = project.launch().await;
    assert_eq!([node.get("/healthz").await.status, node.get("/readyz").await.status], [200, 503]);
    node.put("order/refused", "{}").await.assert_problem(503, "safe to repeat");
    gate.cancel();
    cluster.start();
    for calls in [100, 500] {
        participant.wait_for_calls(calls).await;
        cluster.crash();
        assert_eq!(node.get("/readyz").await.status, 503);
        cluster.start();
    }
    assert_every_saga_ends_whole(&project, &participant, &ids).await;
    eventually("it is ready again", async || node.get("/readyz").await.status == 200).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_wakes_after_a_takeover_commits_and_calls_nothing() {
    let gate = CancellationToken::new();
    let slow = Reply::After(gate.clone(), Reply::OK.into());
    let participant = Endpoint::new(move |_| slow.clone());
    let (project, _) =
        shop(Database::new(Kind::Postgres).await, &participant, &order("timeout = '1h'")).await;
    let mut frozen = project.start().await;
    frozen.put("order/1", "{}").await;
    participant.wait_for_calls(1).await;
    frozen.freeze().await;
    gate.cancel();

    participant.answer(|call| if call.path == "/reserve" { Reply::Status(422) } else { Reply::OK });
    let successor = project.start().await;
    let ended = successor.ended("1").await;
    frozen.signal("CONT").await;
    frozen.wait_for_log("lease ran out").await;
    frozen.stop().await;
    assert_eq!(successor.ended("1").await, ended);
    assert_eq!(participant.paths(), ["/reserve", "/reserve", "/release"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_whose_answer_is_lost_is_reloaded_and_not_assumed() {
    let participant = Endpoint::accepting();
    let cluster = Cluster::new();
    let (project, app) = shop(cluster.database().await, &participant, &order("")).await;
    // Waiting for a standby that does not exist holds a commit back after it is durable.
    app.run(
        "CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN SET LOCAL synchronous_commit = on; RETURN NEW; END $$;
         CREATE TRIGGER hold BEFORE UPDATE ON estorno.sagas FOR EACH ROW WHEN (NEW.version = 1) EXECUTE FUNCTION hold()",
    )
    .await;
    app.run("ALTER SYSTEM SET synchronous_commit = local").await;
    app.run("ALTER SYSTEM SET synchronous_standby_names = 'absent'").await;
    cluster.crash();
    cluster.start();
    let app = project.database.session().await;
    let node = project.start().await;
    node.put("order/1", "{}").await;
    let cut = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    eventually("the commit's connection is cut", async || app.number(cut).await == 1).await;
    assert_eq!(node.ended("1").await["steps"][1]["attempts"], 2);
    assert_eq!(participant.paths(), ["/reserve", "/charge", "/ship"]);
}
