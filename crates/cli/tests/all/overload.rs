//! Clients that are too many, too large or too slow.

use futures_util::future::{join_all, select_all};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use crate::support::*;

async fn send(address: &str, text: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address.trim_start_matches("http://")).await.unwrap();
    stream.write_all(text.as_bytes()).await.unwrap();
    stream
}

/// All that comes until the node closes the connection.
async fn answer(mut stream: TcpStream) -> String {
    let mut answer = Vec::new();
    let _ = timeout(PATIENCE, stream.read_to_end(&mut answer)).await.expect("the connection is still open");
    String::from_utf8(answer).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn connections_past_the_limit_are_refused_at_once_and_leave_files_for_the_work() {
    let endpoint = Endpoint::accepting();
    let (project, app) = Project::routing_to(Database::new(Kind::Postgres).await, &endpoint.url, "").await;
    let node = project.launch_after("ulimit -n 128").await;
    let idle = join_all((0..200).map(|_| send(&node.url, ""))).await;
    let refusal = answer(send(&node.url, "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n").await).await;
    assert!(refusal.starts_with("HTTP/1.1 503") && refusal.contains("too many connections"), "{refusal}");
    app.emit("e1", "k").await;
    endpoint.wait_for_event("e1").await;
    drop(idle);
    eventually("there is room again", async || node.get("/readyz").await.status == 200).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_head_and_too_many_large_bodies_are_refused() {
    let (project, _) = Project::new(Database::new(Kind::Sqlite).await, "").await;
    let node = project.start().await;
    assert_eq!(
        request("GET", &format!("{}/healthz", node.url), &[("note", &"x".repeat(200_000))], "").await.status,
        431
    );
    let head = "PUT /v1/sagas/order/1 HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1048576\r\n\r\n";
    let uploads = join_all((0..129).map(|_| send(&node.url, head))).await;
    let (first, _, _others) = select_all(uploads.into_iter().map(|upload| Box::pin(answer(upload)))).await;
    assert_has(first, "too many bytes of requests");
    node.get("/v1/sagas/order/1").await.assert_problem(404, "no saga");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_stops_sending_or_reading_is_cut_off() {
    const LARGE: usize = 64 << 20;
    let upstream = Endpoint::new(|_| Reply::Body(200, "x".repeat(LARGE)));
    let config = format!("[[proxy]]\nlisten = '127.0.0.1:0'\nupstream = '{}'", upstream.url);
    let (project, _) = Project::new(Database::new(Kind::Sqlite).await, &config).await;
    let node = project.start().await;
    let (proxy, half) =
        (crate::proxy::address(&node), "HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{");
    let reader = send(&proxy, "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n").await;
    let head = send(&node.url, "GET /healthz HTTP/1.1\r\nHo").await;
    let body = send(&node.url, &format!("PUT /v1/sagas/order/1 {half}")).await;
    let upload = send(&proxy, &format!("POST / {half}")).await;
    assert_has(answer(body).await, "408 Request Timeout");
    assert_has(answer(upload).await, "the client stalled");
    assert_eq!(answer(head).await, "");
    assert!((1..LARGE).contains(&answer(reader).await.len()));
}
