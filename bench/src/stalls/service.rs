//! A consumer and a participant. An event's payload is the status that it gets, until the service is cured.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{Router, body::Bytes, extract::State, http::StatusCode, routing::post};
use tokio::{net::TcpListener, task::JoinSet};

use crate::sagas::SHOP;

#[derive(Default)]
pub struct Counts {
    pub requests: AtomicUsize,
    /// The events whose payload is `live`.
    pub live: AtomicUsize,
    pub is_cured: AtomicBool,
}

pub struct Service {
    pub counts: Arc<Counts>,
    _server: JoinSet<std::io::Result<()>>,
}

async fn take_event(State(counts): State<Arc<Counts>>, payload: String) -> StatusCode {
    counts.requests.fetch_add(1, Relaxed);
    counts.live.fetch_add((payload == "live").into(), Relaxed);
    payload.parse().ok().filter(|_| !counts.is_cured.load(Relaxed)).unwrap_or(StatusCode::OK)
}

impl Service {
    pub async fn start() -> Self {
        let (counts, large) =
            (Arc::<Counts>::default(), Bytes::from(format!("\"{}\"", "x".repeat(1_000_000))));
        let router = Router::new()
            .route("/events", post(take_event))
            .route("/large", post(async move || large))
            .route("/slow", post(async || tokio::time::sleep(Duration::from_secs(1)).await))
            .fallback(async || "{}");
        let listener = TcpListener::bind(SHOP.trim_start_matches("http://")).await.unwrap();
        let server = axum::serve(listener, router.with_state(counts.clone())).into_future();
        Self { counts, _server: JoinSet::from_iter([server]) }
    }

    /// A route to it. It counts afresh.
    pub fn route(&self, settings: &str) -> String {
        self.counts.requests.store(0, Relaxed);
        self.counts.is_cured.store(false, Relaxed);
        format!("[[route]]\nname = 'all'\nto = '{SHOP}/events'\n{settings}")
    }

    pub fn requests(&self) -> usize {
        self.counts.requests.load(Relaxed)
    }
}
