//! The orders service as it is often written: save the row, then call the others, retrying and undoing in memory.

use std::{sync::Arc, time::Duration};

use estorno_core::saga::{Outcome, Request};
use estorno_transport::HttpClient;
use http::Method;
use tokio::task::JoinSet;

use super::shop::{
    Order,
    Service::{self, *},
};

const ATTEMPTS: usize = 4;
const STEPS: [(Service, &str, &str); 4] = [
    (Orders, "accept", "reject"),
    (Stock, "reserve", "release"),
    (Payments, "charge", "refund"),
    (Shipping, "schedule", "cancel"),
];

pub struct Naive {
    caller: Arc<Caller>,
    in_progress: JoinSet<()>,
    /// Orders that come while it is down wait for it, which is the kindest reading of a crash.
    queued: Option<Vec<Order>>,
}

struct Caller {
    client: HttpClient,
    urls: Vec<String>,
}

impl Naive {
    pub fn new(urls: Vec<String>) -> Self {
        Self {
            caller: Arc::new(Caller { client: HttpClient::default(), urls }),
            in_progress: JoinSet::new(),
            queued: None,
        }
    }

    pub fn fulfil(&mut self, order: Order) {
        match &mut self.queued {
            Some(queued) => queued.push(order),
            None => _ = self.in_progress.spawn(self.caller.clone().fulfil(order)),
        }
    }

    pub fn crash(&mut self) {
        self.in_progress.abort_all();
        self.queued = Some(Vec::new());
    }

    pub fn restart(&mut self) {
        self.queued.take().into_iter().flatten().for_each(|order| self.fulfil(order));
    }

    pub fn is_idle(&mut self) -> bool {
        while self.in_progress.try_join_next().is_some() {}
        self.in_progress.is_empty()
    }
}

impl Caller {
    async fn fulfil(self: Arc<Self>, order: Order) {
        for (index, (service, action, _)) in STEPS.into_iter().enumerate() {
            if !self.call(service, action, &order).await {
                for (service, _, undo) in STEPS[..index].iter().rev() {
                    self.call(*service, undo, &order).await;
                }
                return;
            }
        }
        self.call(Orders, "confirm", &order).await;
        self.call(Invoices, "invoice", &order).await;
    }

    async fn call(&self, service: Service, operation: &str, order: &Order) -> bool {
        for _ in 0..ATTEMPTS {
            let request = Request {
                method: Method::POST,
                url: format!("{}/{operation}", self.urls[service as usize]),
                headers: vec![("content-type".into(), "application/json".into())],
                body: serde_json::json!(order).to_string().into(),
                timeout: Duration::from_secs(10),
            };
            if let Outcome::Answered(response) = self.client.send(request, 1024).await {
                return response.status.is_success();
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        false
    }
}
