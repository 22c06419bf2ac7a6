//! `[[proxy]]`: idempotency keys in front of a service that knows nothing of them.

mod keyed;

use std::{convert::Infallible, sync::Arc, time::Instant};

use estorno_core::{config, error::Kind, limits};
use estorno_protocol::{Problem, body::read_reserving};
use estorno_store::{KeyWrite, Result, Share};
use estorno_transport::{Listener, Streamed, Undelivered, Upstream, serve, whole};
use http::{Request, Response, StatusCode};
use hyper::{body::Incoming, service::service_fn};
use tokio::{net::TcpListener, sync::Semaphore, task::JoinSet, time::sleep};
use tokio_util::task::TaskTracker;

use crate::{
    committer::Committer,
    context::{Context, GRACE, LAST_COMMIT},
    telemetry::note_request,
    throttle::Throttle,
};

struct Proxy {
    config: config::Proxy,
    context: Context,
    upstream: Upstream,
    committer: Committer<KeyWrite>,
    room: Arc<Semaphore>,
    /// Requests with a key, which outlive their callers.
    keyed: TaskTracker,
    throttle: Throttle,
}

/// Starts every proxy. Each task ends after the node is told to stop.
pub(crate) async fn listen(context: &Context, proxies: &[config::Proxy]) -> Result<JoinSet<()>> {
    let mut servers = JoinSet::new();
    for config in proxies {
        let bound = TcpListener::bind(config.listen)
            .await
            .and_then(|listener| Ok((listener.local_addr()?, listener)));
        let (address, listener) = bound
            .map_err(|error| Kind::Setup.error(format!("cannot listen on {}: {error}", config.listen)))?;
        tracing::info!("proxy {} is at http://{address}", config.name);
        let context = context.for_work(Share::Proxy);
        let proxy = Proxy {
            config: config.clone(),
            committer: Committer::spawn(context.store.clone()),
            context,
            upstream: Upstream::new(&config.upstream),
            room: Arc::new(Semaphore::new(limits::PROXY_BYTES)),
            keyed: TaskTracker::new(),
            throttle: Throttle::default(),
        };
        servers.spawn(Arc::new(proxy).run(listener));
    }
    Ok(servers)
}

impl Proxy {
    async fn run(self: Arc<Self>, listener: TcpListener) {
        let proxy = self.clone();
        let stop = &self.context.stop;
        let service = service_fn(move |request| {
            let proxy = proxy.clone();
            let started = Instant::now();
            async move {
                let answer = proxy
                    .clone()
                    .answer(request)
                    .await
                    .unwrap_or_else(|problem| problem.response().map(whole));
                note_request(&proxy.config.name, answer.status(), started.elapsed());
                Ok::<_, Infallible>(answer)
            }
        });
        let overdue = async {
            stop.cancelled().await;
            sleep(GRACE).await;
        };
        tokio::select! {
            () = serve(Listener::Proxy, listener, service, stop.clone()) => {}
            () = overdue => {}
        }
        // Cutting one short would leave its key for an operator, so each gets its whole timeout.
        self.keyed.close();
        let _ = tokio::time::timeout(self.config.timeout + LAST_COMMIT, self.keyed.wait()).await;
    }

    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> std::result::Result<Response<Streamed>, Problem> {
        let rules = &self.config.rules;
        let Some(key) = rules.key(request.method(), request.headers())? else {
            return self.upstream.pass(request).await.map_err(|failure| self.bad_gateway(failure));
        };
        let (head, body) = request.into_parts();
        let read = read_reserving(body, rules.max_body, &self.room, limits::PROXY_REQUEST_BYTES).await?;
        let (body, place) = read.ok_or_else(|| unavailable("too many requests with a key are in flight"))?;
        let request = Request::from_parts(head, body);
        let (reply, answer) = tokio::sync::oneshot::channel();
        let proxy = self.clone();
        self.keyed.spawn(async move {
            proxy.run_once(key, request, reply).await;
            drop(place);
        });
        answer.await.expect("a keyed request always replies")
    }

    fn bad_gateway(&self, failure: Undelivered) -> Problem {
        let (status, detail) = match failure {
            Undelivered::NotSent(cause) => {
                (StatusCode::BAD_GATEWAY, format!("the upstream was not reached: {cause}"))
            }
            Undelivered::Unanswered(cause) => {
                (StatusCode::BAD_GATEWAY, format!("the outcome is unknown: {cause}"))
            }
            Undelivered::TimedOut(after) => {
                (StatusCode::GATEWAY_TIMEOUT, format!("the outcome is unknown: no answer within {after:?}"))
            }
        };
        self.throttle.warn(format_args!("proxy {}: {detail}", self.config.name));
        Problem::new(status, detail)
    }
}

fn unavailable(cause: &str) -> Problem {
    Problem::new(
        StatusCode::SERVICE_UNAVAILABLE,
        format!("{cause}; the request did not run, and is safe to repeat"),
    )
}
