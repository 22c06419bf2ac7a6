//! Puts each service on a port of its own, behind a bad network.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::{
    Json, Router,
    body::Body,
    extract::{Path, State},
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::post,
};
use serde::Serialize;
use tokio::{net::TcpListener, task::JoinSet};

use super::shop::{Identity, Order, Service, Shop};
use crate::failure::{Doing, Outcome};

const LATENCY: Duration = Duration::from_millis(30);
const OUTAGE: Duration = Duration::from_secs(8);

#[derive(Debug, Clone, Default, Serialize)]
pub struct Faults {
    refusals: u32,
    lost_replies: u32,
    repeated_messages: u32,
    kills: u32,
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { refusals, lost_replies, repeated_messages, kills } = self;
        write!(
            f,
            "Faults: {refusals} refusals, {lost_replies} lost replies, {repeated_messages} repeated messages, {kills} kills."
        )
    }
}

#[derive(Default)]
struct Traffic {
    faults: Faults,
    /// When each operation was first asked for, and how often since.
    calls: HashMap<(i64, String), (Instant, u32)>,
    /// Some calls fail until Estorno has given up on them.
    has_outages: bool,
}

pub struct Network {
    /// In the order of [`Service::ALL`].
    pub urls: Vec<String>,
    traffic: Arc<Mutex<Traffic>>,
    _servers: JoinSet<std::io::Result<()>>,
}

type Endpoint = (Arc<Shop>, Service, Arc<Mutex<Traffic>>);

impl Network {
    pub async fn serve(shop: &Arc<Shop>, has_outages: bool) -> Outcome<Self> {
        let mut urls = Vec::new();
        let mut servers = JoinSet::new();
        let traffic = Arc::new(Mutex::new(Traffic { has_outages, ..Traffic::default() }));
        for service in Service::ALL {
            let listener = TcpListener::bind("127.0.0.1:0").await.doing("listen on loopback")?;
            urls.push(format!("http://{}", listener.local_addr().doing("read the address")?));
            let router = Router::new().route("/{operation}", post(receive)).with_state((
                shop.clone(),
                service,
                traffic.clone(),
            ));
            servers.spawn(axum::serve(listener, router).into_future());
        }
        Ok(Self { urls, traffic, _servers: servers })
    }

    pub fn faults(&self, kills: u32) -> Faults {
        Faults { kills, ..self.traffic.lock().expect("no panic holds this lock").faults.clone() }
    }
}

async fn receive(
    State((shop, service, traffic)): State<Endpoint>,
    Path(operation): Path<String>,
    headers: HeaderMap,
    Json(order): Json<Order>,
) -> Response {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).map(str::to_owned);
    let identity = match (header("saga-step-id").zip(header("saga-phase")), header("ce-id")) {
        (Some((id, phase)), _) => Identity::Step { id, phase },
        (None, Some(id)) => Identity::Event { id },
        (None, None) => Identity::Unknown,
    };
    let (is_repeated, is_lost) = {
        let mut traffic = traffic.lock().expect("no panic holds this lock");
        let has_outages = traffic.has_outages;
        let calls = traffic.calls.entry((order.id, operation.clone()));
        let (first, call) = *calls.and_modify(|(_, calls)| *calls += 1).or_insert((Instant::now(), 0));
        let outage = match &*operation {
            // A 4xx says that nothing happened, so these sagas are safe to retry all at once.
            "refund" if order.has_luck("a bank that is down", 25) => {
                Some((StatusCode::FORBIDDEN, "the bank has paused refunds"))
            }
            "invoice" if order.has_luck("a locked account", 3) => {
                Some((StatusCode::CONFLICT, "the customer's account is locked"))
            }
            _ => None,
        };
        if let Some(answer) = outage.filter(|_| has_outages && first.elapsed() < OUTAGE) {
            return answer.into_response();
        }
        // Some deliveries get no reply however often they are asked for, and so must be cancelled.
        let is_deaf = operation == "schedule" && order.has_luck("a silent carrier", 3);
        (
            order.has_luck(&format!("a repeat of {operation} {call}"), 6),
            is_deaf || order.has_luck(&format!("a loss of {operation} {call}"), 6),
        )
    };
    let copies = 1 + usize::from(is_repeated);
    let handled = tokio::task::spawn_blocking(move || {
        (0..copies).try_fold(0, |_, _| shop.handle(service, &operation, &identity, &order))
    });
    let status = handled.await.ok().and_then(Result::ok).unwrap_or(500);
    tokio::time::sleep(LATENCY).await;

    let faults = &mut traffic.lock().expect("no panic holds this lock").faults;
    faults.refusals += u32::from(matches!(status, 402 | 422));
    faults.repeated_messages += u32::from(is_repeated);
    faults.lost_replies += u32::from(is_lost);
    if is_lost {
        // A body that fails makes the server drop the connection.
        return Body::from_stream(futures_util::stream::iter([Err::<Vec<u8>, _>("lost")])).into_response();
    }
    (StatusCode::from_u16(status).unwrap_or_default(), "{}").into_response()
}
