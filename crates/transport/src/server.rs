//! An HTTP server with bounded connections and a graceful stop.

use std::{error::Error, pin::Pin, sync::Arc, time::Duration};

use hyper::{
    body::{Body, Incoming},
    server::conn::http1,
    service::HttpService,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{net::TcpListener, sync::Semaphore, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// More connections wait in the kernel's queue.
const CONNECTIONS: usize = 10_000;
/// For a request's headers, and so for an idle connection. It is above the idle time of common load balancers.
const HEADER_TIMEOUT: Duration = Duration::from_secs(75);
const LINGER: Duration = Duration::from_secs(2);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves until `stop`, and then until the requests in flight are answered.
pub async fn serve<S>(listener: TcpListener, service: S, stop: CancellationToken)
where
    S: HttpService<Incoming, Future: Send> + Clone + Send + Unpin + 'static,
    S::ResBody: Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    let (room, connections) = (Arc::new(Semaphore::new(CONNECTIONS)), TaskTracker::new());
    let accept = async || (room.clone().acquire_owned().await, listener.accept().await);
    while let Some((permit, accepted)) = stop.run_until_cancelled(accept()).await {
        let Ok((stream, _)) = accepted else {
            // Out of file descriptors, most likely.
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let (service, stop) = (service.clone(), stop.clone());
        connections.spawn(async move {
            let _ = stream.set_nodelay(true);
            let mut builder = http1::Builder::new();
            builder.preserve_header_case(true).timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
            let mut connection = builder.serve_connection(TokioIo::new(stream), service).with_upgrades();
            if stop.run_until_cancelled(&mut connection).await.is_none() {
                Pin::new(&mut connection).graceful_shutdown();
                let _ = connection.await;
            } else if let Some(mut stream) = connection.into_parts().map(|parts| parts.io.into_inner()) {
                // Closing with unread data would reset the connection, and the client would never see its 413.
                let mut sink = tokio::io::sink();
                stop.run_until_cancelled(timeout(LINGER, tokio::io::copy(&mut stream, &mut sink))).await;
            }
            drop(permit);
        });
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}
