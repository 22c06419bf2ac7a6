//! `[[proxy]]` and `estorno idempotency`.

use futures_util::future::join_all;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_util::sync::CancellationToken;

use crate::support::*;

on_every_database!(
    each_kind_of_answer_is_stored_released_or_left_unknown,
    a_key_belongs_to_one_caller_and_one_request,
    a_request_is_finished_though_its_caller_hangs_up_and_the_node_is_stopped,
    a_crash_leaves_the_outcome_unknown_until_an_operator_releases_it,
    a_holder_that_lost_its_claim_cannot_overwrite_the_answer,
    bad_input_is_refused_and_a_large_answer_runs_once,
    on_unknown_retry_runs_the_request_again,
);

pub async fn proxied(database: Database, upstream: &str, settings: &str) -> (Project, Session) {
    Project::new(database, &format!("[[proxy]]\nlisten = '127.0.0.1:0'\nupstream = '{upstream}'\n{settings}"))
        .await
}

pub fn address(node: &Node) -> String {
    node.log().split("proxy 1 is at http://").nth(1).unwrap().lines().next().unwrap().to_owned()
}

async fn send(node: &Node, path: &str, headers: &[(&str, &str)], body: impl Into<bytes::Bytes>) -> Answer {
    request("POST", &format!("http://{}{path}", address(node)), headers, body).await
}

async fn keyed(node: &Node, path: &str, key: &str) -> Answer {
    send(node, path, &[("idempotency-key", key)], "").await
}

/// Sends the key `k`, and does not wait for the answer.
async fn begin(node: &Node) -> TcpStream {
    let mut caller = TcpStream::connect(address(node)).await.unwrap();
    let request =
        "POST / HTTP/1.1\r\nHost: x\r\nIdempotency-Key: k\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";
    caller.write_all(request.as_bytes()).await.unwrap();
    caller
}

fn gated(body: &str) -> (Endpoint, CancellationToken) {
    let gate = CancellationToken::new();
    let slow = Reply::After(gate.clone(), Reply::Body(201, body.into()).into());
    (Endpoint::new(move |_| slow.clone()), gate)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hundred_concurrent_copies_through_two_nodes_have_one_effect() {
    let upstream =
        Endpoint::new(|call| Reply::Header(201, "location", call.header("idempotency-key").into()));
    let (project, _) = proxied(Database::new(Kind::Postgres).await, &upstream.url, "").await;
    let nodes = [project.start().await, project.start().await];
    for key in ["a", "b", "c"] {
        let answers = join_all((0..100).map(|copy| keyed(&nodes[copy % 2], "/", key))).await;
        assert_eq!(answers.iter().filter(|answer| answer.status == 201 && !answer.is_replay()).count(), 1);
        for answer in answers {
            match answer.status {
                201 => assert_eq!(answer.headers["location"], key),
                _ => answer.assert_problem(409, "still running"),
            }
        }
        assert!(keyed(&nodes[0], "/", key).await.is_replay() && keyed(&nodes[1], "/", key).await.is_replay());
    }
    assert_eq!(upstream.calls().len(), 3);
}

async fn each_kind_of_answer_is_stored_released_or_left_unknown(database: Database) {
    let mut upstream = Endpoint::down();
    let (project, _) = proxied(database, &upstream.url, "timeout = '3s'").await;
    let node = project.start().await;
    keyed(&node, "/201", "201").await.assert_problem(502, "not reached");
    upstream.answer(|call| match &call.path[1..] {
        "lost" => Reply::Lost,
        "never" => Reply::Never,
        "busy" => Reply::Header(503, "retry-after", "1".into()),
        status => Reply::Body(status.parse().unwrap(), "\0ação".into()),
    });
    upstream.listen();
    let cases = [
        ("201", 201, "replay"),
        ("402", 402, "replay"),
        ("500", 500, "replay"),
        ("401", 401, "run"),
        ("429", 429, "run"),
        ("busy", 503, "run"),
        ("503", 503, "unknown"),
        ("502", 502, "unknown"),
        ("504", 504, "unknown"),
        ("lost", 502, "unknown"),
        ("never", 504, "unknown"),
    ];
    for (name, status, fate) in cases {
        let path = format!("/{name}");
        let (first, repeat) = (keyed(&node, &path, name).await, keyed(&node, &path, name).await);
        assert_eq!((first.status, first.is_replay()), (status, false));
        match fate {
            "unknown" => repeat.assert_problem(409, "is unknown"),
            _ => assert_eq!(
                (repeat.status, repeat.is_replay(), &repeat.body),
                (status, fate == "replay", &first.body)
            ),
        }
        assert_eq!(
            upstream.paths().iter().filter(|called| **called == path).count(),
            1 + usize::from(fate == "run")
        );
    }
    project.estorno("status").await.fails(1, "5 idempotency keys");
    assert_has(project.estorno("idempotency show").await.ok(), "the upstream answered 502");
    project.estorno("idempotency release 201").await.fails(1, "is finished");
    project.estorno("idempotency release none").await.fails(1, "no such key");
    assert_eq!(project.json("idempotency release --all").await["released"], 5);
    project.estorno("status").await.ok();
}

async fn a_key_belongs_to_one_caller_and_one_request(database: Database) {
    let upstream = Endpoint::accepting();
    let (project, app) = proxied(database, &upstream.url, "scope_header = 'X-User'").await;
    let node = project.start().await;
    for (token, user, is_replayed) in
        [("secret1", "7", false), ("secret2", "7", true), ("secret2", "8", false)]
    {
        let headers = [("idempotency-key", "k"), ("authorization", token), ("x-user", user)];
        assert_eq!(send(&node, "/a?secret3", &headers, "1").await.is_replay(), is_replayed);
        send(&node, "/a?secret3", &headers, "2").await.assert_problem(422, "another");
    }
    let call = &upstream.calls()[0];
    assert_eq!(
        (call.path.as_str(), call.header("authorization"), &call.body[..]),
        ("/a?secret3", "secret1", &b"1"[..])
    );
    assert!(!format!("{:?}", app.run("SELECT * FROM estorno.idempotency").await).contains("secret"));
    project.estorno("idempotency release k --force").await.fails(1, "--scope");
    let scope = project.json("idempotency show k").await[0]["scope"].clone();
    assert_eq!(project.json(&format!("idempotency release k --force --scope {scope}")).await["released"], 1);
}

async fn a_request_is_finished_though_its_caller_hangs_up_and_the_node_is_stopped(database: Database) {
    let (upstream, gate) = gated("first");
    let (project, _) = proxied(database, &upstream.url, "").await;
    let mut node = project.start().await;
    let caller = begin(&node).await;
    upstream.wait_for_calls(1).await;
    drop(caller);
    let repeat = keyed(&node, "/", "k").await;
    repeat.assert_problem(409, "still running");
    assert_eq!(repeat.headers["retry-after"], "1");
    node.signal("TERM").await;
    node.wait_for_log("stopping").await;
    gate.cancel();
    node.exits_cleanly().await;
    assert!(keyed(&project.start().await, "/", "k").await.is_replay());
    assert_eq!(upstream.calls().len(), 1);
}

async fn crashed(database: Database, settings: &str) -> (Project, Endpoint, Node) {
    let upstream = Endpoint::new(|_| Reply::Never);
    let (project, _) = proxied(database, &upstream.url, settings).await;
    let node = project.start().await;
    let _caller = begin(&node).await;
    upstream.wait_for_calls(1).await;
    node.kill().await;
    upstream.answer(|_| Reply::OK);
    let node = project.start().await;
    eventually("it is unknown", async || project.json("idempotency show k").await[0]["state"] == "unknown")
        .await;
    (project, upstream, node)
}

async fn a_crash_leaves_the_outcome_unknown_until_an_operator_releases_it(database: Database) {
    let (project, upstream, node) = crashed(database, "").await;
    keyed(&node, "/", "k").await.assert_problem(409, "is unknown");
    assert_eq!(upstream.calls().len(), 1);
    project.estorno("idempotency release k").await.ok();
    assert_eq!(keyed(&node, "/", "k").await.status, 200);
}

async fn on_unknown_retry_runs_the_request_again(database: Database) {
    let (_project, upstream, node) = crashed(database, "on_unknown = 'retry'").await;
    keyed(&node, "/other", "k").await.assert_problem(422, "another");
    join_all((0..20).map(|_| keyed(&node, "/", "k"))).await;
    assert!(keyed(&node, "/", "k").await.is_replay());
    assert_eq!(upstream.calls().len(), 2);
}

async fn a_holder_that_lost_its_claim_cannot_overwrite_the_answer(database: Database) {
    let (upstream, first_gate) = gated("first");
    let (project, _) = proxied(database, &upstream.url, "").await;
    let node = project.start().await;
    let mut first = begin(&node).await;
    upstream.wait_for_calls(1).await;
    project.estorno("idempotency release k").await.fails(1, "is running");
    project.estorno("idempotency release k --force").await.ok();

    let second_gate = CancellationToken::new();
    let slow = Reply::After(second_gate.clone(), Reply::Body(201, "second".into()).into());
    upstream.answer(move |_| slow.clone());
    let mut second = begin(&node).await;
    upstream.wait_for_calls(2).await;
    for (gate, caller) in [(first_gate, &mut first), (second_gate, &mut second)] {
        gate.cancel();
        caller.read_to_end(&mut Vec::new()).await.unwrap();
    }
    assert_eq!(keyed(&node, "/", "k").await.body, "second");
}

async fn bad_input_is_refused_and_a_large_answer_runs_once(database: Database) {
    let upstream = Endpoint::new(|_| Reply::Body(201, "x".repeat(3 << 20)));
    let (project, _) = proxied(database, &upstream.url, "require_key = true").await;
    let node = project.start().await;
    for (key, cause) in [("", "empty"), ("\"a", "stray quote"), (&"x".repeat(256), "255")] {
        keyed(&node, "/", key).await.assert_problem(400, cause);
    }
    send(&node, "/", &[], "").await.assert_problem(400, "needs an Idempotency-Key");
    send(&node, "/", &[("idempotency-key", "k")], vec![0; 5 << 20])
        .await
        .assert_problem(413, "1048576 bytes");
    assert_eq!(keyed(&node, "/", "k").await.body.len(), 3 << 20);
    keyed(&node, "/", "k").await.assert_problem(201, "was not kept");
    assert_eq!(request("GET", &format!("http://{}", address(&node)), &[], "").await.status, 201);
    assert_eq!(upstream.calls().len(), 2);
}

async fn read_until(stream: &mut TcpStream, end: &str) -> String {
    let mut read = Vec::new();
    while !read.ends_with(end.as_bytes()) {
        read.push(tokio::time::timeout(PATIENCE, stream.read_u8()).await.unwrap().unwrap());
    }
    String::from_utf8(read).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn requests_with_no_key_stream_both_ways_and_can_upgrade() {
    let upstream = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", upstream.local_addr().unwrap());
    let (project, _) = proxied(Database::new(Kind::Sqlite).await, &url, "").await;
    let node = project.start().await;
    let chunked = "Transfer-Encoding: chunked\r\n\r\n4\r\n";
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
    for (method, status, rest) in
        [("POST", "200 OK", chunked), ("GET", "200 OK", chunked), ("GET", "101 Switching Protocols", upgrade)]
    {
        let mut caller = TcpStream::connect(address(&node)).await.unwrap();
        caller
            .write_all(
                format!("{method} /a/../%41?b HTTP/1.1\r\nHost: shop.example\r\n{rest}ping").as_bytes(),
            )
            .await
            .unwrap();
        let (mut service, _) = upstream.accept().await.unwrap();
        let head = read_until(&mut service, "\r\n\r\n").await;
        assert_has(&head, " /a/../%41?b HTTP/1.1\r\nHost: shop.example\r\n");
        service.write_all(format!("HTTP/1.1 {status}\r\n{rest}pong").as_bytes()).await.unwrap();
        read_until(&mut service, "ping").await;
        assert_has(read_until(&mut caller, "pong").await, status);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn while_postgres_is_down_no_keyed_request_runs_and_an_answer_is_not_lost() {
    let (cluster, (upstream, gate)) = (Cluster::new(), gated("first"));
    let (project, _) = proxied(cluster.database().await, &upstream.url, "").await;
    let node = project.start().await;
    let _caller = begin(&node).await;
    upstream.wait_for_calls(1).await;
    cluster.crash();
    gate.cancel();
    keyed(&node, "/", "other").await.assert_problem(503, "did not run");
    assert_eq!(send(&node, "/", &[], "").await.status, 201);
    cluster.start();
    eventually("the answer is stored", async || keyed(&node, "/", "k").await.is_replay()).await;
    assert_eq!(upstream.calls().len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_is_still_running_after_its_node_has_joined_again() {
    let (upstream, _gate) = gated("first");
    let (project, app) = proxied(Database::new(Kind::Postgres).await, &upstream.url, "").await;
    let mut node = project.start().await;
    let _caller = begin(&node).await;
    upstream.wait_for_calls(1).await;
    app.run("DELETE FROM estorno.nodes").await;
    node.wait_for_log("joins again").await;
    eventually("it is running", async || {
        keyed(&node, "/", "k").await.json()["detail"].to_string().contains("still running")
    })
    .await;
}
