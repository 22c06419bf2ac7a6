//! An HTTP server with bounded connections and a graceful stop.

use std::{error::Error, pin::Pin, sync::LazyLock, time::Duration};

use estorno_core::limits;
use estorno_protocol::Problem;
use http::StatusCode;
use hyper::{
    body::{Body, Incoming},
    server::conn::http1,
    service::HttpService,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    io::{AsyncRead, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::timeout,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::patience::Connection;

/// For a request's headers, and so for an idle connection. It is above the idle time of common load balancers.
const HEADER_TIMEOUT: Duration = Duration::from_secs(75);
const LINGER: Duration = Duration::from_secs(2);
const REFUSAL_LINGER: Duration = Duration::from_millis(100);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// One for the API and two for a proxy are half of this. The rest are for the database and the calls.
const FILES_PER_CONNECTION: u64 = 6;

/// Each kind has its own connections, so that a crowded proxy does not fail the probes.
#[derive(Clone, Copy)]
pub enum Listener {
    Api,
    Proxy,
}

static CONNECTIONS: LazyLock<[Semaphore; 2]> = LazyLock::new(|| {
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    [(); 2].map(|()| Semaphore::new((files / FILES_PER_CONNECTION).min(limits::CONNECTIONS) as usize))
});
static REFUSALS: Semaphore = Semaphore::const_new(32);

/// Raises the process's limit on open files, where the system allows, to what the most connections need.
pub fn make_room_for_connections() {
    let limit = getrlimit(Resource::Nofile);
    let needed = limits::CONNECTIONS * FILES_PER_CONNECTION;
    let current = limit.current.map(|files| files.max(needed).min(limit.maximum.unwrap_or(u64::MAX)));
    let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
}

/// Serves until `stop`, and then until the requests in flight are answered.
pub async fn serve<S>(kind: Listener, listener: TcpListener, service: S, stop: CancellationToken)
where
    S: HttpService<Incoming, Future: Send> + Clone + Send + Unpin + 'static,
    S::ResBody: Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    let connections = TaskTracker::new();
    while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
        let Ok((stream, _)) = accepted else {
            // Out of file descriptors, most likely.
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let Ok(place) = CONNECTIONS[kind as usize].try_acquire() else {
            let turn = REFUSALS.acquire().await;
            connections.spawn(async { drop((timeout(REFUSAL_LINGER, refuse(stream)).await, turn)) });
            continue;
        };
        let service = service.clone();
        let stop = stop.clone();
        connections.spawn(async move {
            let _ = stream.set_nodelay(true);
            let mut builder = http1::Builder::new();
            builder.preserve_header_case(true).max_buf_size(limits::REQUEST_HEAD_BYTES);
            builder.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
            let io = TokioIo::new(Connection::new(stream, place));
            let mut connection = builder.serve_connection(io, service).with_upgrades();
            if stop.run_until_cancelled(&mut connection).await.is_none() {
                Pin::new(&mut connection).graceful_shutdown();
                let _ = connection.await;
            } else if let Some(parts) = connection.into_parts() {
                stop.run_until_cancelled(timeout(LINGER, drain(parts.io.into_inner()))).await;
            }
        });
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

/// It does not wait for the request, which a slow client may never finish.
async fn refuse(mut stream: TcpStream) {
    let detail = "this node has too many connections; the request did not run, and is safe to repeat";
    let body = Problem::new(StatusCode::SERVICE_UNAVAILABLE, detail).response().into_body();
    let head = format!(
        "HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/problem+json\r\ncontent-length: {}\r\n\
         retry-after: 1\r\nconnection: close\r\n\r\n",
        body.len()
    );
    // Some clients take an answer that comes before their request for an error.
    let _ = timeout(REFUSAL_LINGER / 2, stream.readable()).await;
    if stream.write_all(&[head.as_bytes(), &body].concat()).await.is_ok() {
        drain(stream).await;
    }
}

/// Closing with unread data would reset the connection, and the client would never see its answer.
async fn drain(mut stream: impl AsyncRead + Unpin) {
    let _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
}
