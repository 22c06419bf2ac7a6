//! The real binary crashes at each named point between a commit and its action, and the next run finishes the work.

use estorno_store::CrashPoint::{self, *};
use tokio::{io::AsyncWriteExt, net::TcpStream};

use crate::{consuming, proxy, sources, support::*};

on_each!([postgres: Kind::Postgres, mysql: Kind::MySql, sqlite: Kind::Sqlite] no_point_loses_or_doubles_an_effect);
on_poll_and_wal!(a_copied_row_is_one_event);

async fn no_point_loses_or_doubles_an_effect(kind: Kind) {
    for &point in CrashPoint::ALL {
        println!("Crashing at {point:?}");
        let database = Database::new(kind).await;
        match point {
            LeaseAcquired | EventDelivered | CheckpointCommitted => route(database, point).await,
            SagaStarted | SagaIntentCommitted | SagaCallAnswered | SagaMailPosted => {
                saga(database, point).await
            }
            KeyClaimed | KeyAnswered | KeySettled => key(database, point).await,
            FlowInstancesAdded => flow(database).await,
            // These have tests of their own, since they need more than a database.
            MessagesSettled | SourceRowsCopied => {}
        }
    }
}

async fn route(database: Database, point: CrashPoint) {
    let endpoint = Endpoint::accepting();
    let (project, app) = Project::routing_to(database, &endpoint.url, "").await;
    app.emit("first", "k").await;
    project.launch_to_crash_at(point).aborts().await;
    app.emit("second", "k").await;
    let _node = project.start().await;
    endpoint.wait_for_event("second").await;
    let mut ids = endpoint.ids();
    if point == EventDelivered {
        assert_eq!(ids.remove(0), "first");
    }
    assert_eq!(ids, ["first", "second"]);
}

async fn saga(database: Database, point: CrashPoint) {
    let shop = Endpoint::accepting();
    let route = |name, more| {
        format!(
            "[[route]]\nname = '{name}'\ntopics = ['{name}']\nto = 'saga:order'\nsaga_id = 'event.key'\n{more}\n"
        )
    };
    let (project, app) =
        Project::new(database, &(route("start", "") + &route("pay", "signal = 'paid'"))).await;
    let call = |name| {
        format!("[[step]]\nname = '{name}'\naction = '{0}/{name}'\ncompensate = '{0}/undo'\n", shop.url)
    };
    project.write(
        "sagas/order.toml",
        call("reserve") + "[[step]]\nname = 'pay'\nsignal = 'paid'\n" + &call("ship"),
    );
    app.run(
        "INSERT INTO estorno.outbox (topic, key, payload) VALUES ('start', '1', '{}'), ('pay', '1', '{}')",
    )
    .await;
    project.launch_to_crash_at(point).aborts().await;
    let calls_before = shop.calls().len();

    let node = project.start().await;
    node.wait_for("1", "/state", "completed").await;
    project.wait_until_drained().await;
    let mut calls = shop.calls();
    match point {
        SagaStarted | SagaIntentCommitted => assert_eq!((calls_before, calls.len()), (0, 2)),
        SagaCallAnswered => assert_eq!((calls_before, calls.len()), (1, 3)),
        _ => {}
    }
    calls.dedup_by_key(|call| call.header("idempotency-key").to_owned());
    assert_eq!(Vec::from_iter(calls.iter().map(|call| call.header("saga-step"))), ["reserve", "ship"]);
    assert_eq!(app.number("SELECT count(*) FROM estorno.sagas").await, 1);
    assert_eq!(app.number("SELECT count(*) FROM estorno.strays").await, 0);
}

async fn key(database: Database, point: CrashPoint) {
    let upstream = Endpoint::accepting();
    let (project, _) = proxy::proxied(database, &upstream.url, "").await;
    let mut node = project.launch_to_crash_at(point);
    node.wait_for_log(" running ").await;
    let mut caller = TcpStream::connect(proxy::address(&node)).await.unwrap();
    caller
        .write_all(b"POST / HTTP/1.1\r\nHost: x\r\nIdempotency-Key: k\r\nContent-Length: 0\r\n\r\n")
        .await
        .unwrap();
    node.aborts().await;

    let node = project.start().await;
    let retry =
        request("POST", &format!("http://{}/", proxy::address(&node)), &[("idempotency-key", "k")], "").await;
    if point == KeySettled {
        assert!(retry.is_replay(), "{retry:?}");
    } else {
        assert_eq!(retry.status, 409, "{retry:?}");
    }
    assert_eq!(upstream.calls().len(), usize::from(point != KeyClaimed));
}

async fn flow(database: Database) {
    let (project, app) = Project::routing_to(database, "stdout:", "").await;
    project.write(
        "flows/order.toml",
        "start = 'orders'\ndeadline = '1h'\ndone = ['Paid']\nnext.orders = ['Paid']",
    );
    project.start().await.stop().await;
    app.emit("first", "a").await;
    project.launch_to_crash_at(FlowInstancesAdded).aborts().await;
    app.emit("second", "b").await;
    let _node = project.start().await;
    eventually("each start has one instance", async || {
        project.json("flows list").await.as_array().unwrap().len() == 2
    })
    .await;
}

async fn a_copied_row_is_one_event(database: Database) {
    let (project, app, endpoint) = sources::with_tables(database, sources::BARE_TABLE, sources::BARE).await;
    sources::apply_printed_ddl(&project, &app).await;
    let mut node = project.launch_to_crash_at(SourceRowsCopied);
    node.wait_for_log(if project.database.reads_wal { "INFO reading the WAL" } else { " running " }).await;
    app.run(&sources::bare_row(1, 1)).await;
    node.aborts().await;
    app.run(&sources::bare_row(1, 2)).await;
    let _node = project.start().await;
    let calls = endpoint.wait(|calls| sources::numbers(calls).contains(&2)).await;
    assert_eq!(sources::numbers(&calls), [1, 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_that_was_not_acknowledged_comes_again_under_its_id() {
    let (broker, endpoint) = (Broker::any(BrokerKind::Redis).await, Endpoint::accepting());
    let (project, _) = consuming::reading(&broker, &endpoint.url, "").await;
    broker.write([consuming::message("a", 1)]).await;
    project.launch_to_crash_at(MessagesSettled).aborts().await;
    let _node = project.start().await;
    let calls = endpoint.wait_for_calls(2).await;
    assert_eq!(calls[0].id(), calls[1].id());
    consuming::wait_for_backlog(&project, 0).await;
}
