//! The one client that drives every system.

use std::{sync::LazyLock, time::Duration};

use estorno_core::{
    error::{Kind, Result},
    saga::{Outcome, Request},
};
use estorno_transport::HttpClient;
use serde_json::Value as Json;

static CLIENT: LazyLock<HttpClient> = LazyLock::new(HttpClient::default);

/// The body of a 2xx answer, or null if that is not JSON.
pub async fn try_send(method: &str, url: &str, key: Option<String>, body: String) -> Result<Json> {
    let mut headers = vec![("content-type".to_owned(), "application/json".to_owned())];
    headers.extend(key.map(|key| ("idempotency-key".to_owned(), key)));
    let (method, timeout) = (method.parse().unwrap(), Duration::from_secs(60));
    let request = Request { method, url: url.to_owned(), headers, body: body.into(), timeout };
    match CLIENT.send(request, usize::MAX).await {
        Outcome::Answered(answer) if answer.status.is_success() => {
            Ok(serde_json::from_slice(&answer.body).unwrap_or_default())
        }
        other => Err(Kind::Unavailable.error(format!("{url}: {other:?}"))),
    }
}

pub async fn send(method: &str, url: &str, body: impl ToString) -> Json {
    try_send(method, url, None, body.to_string()).await.unwrap()
}

pub async fn answers(url: &str) -> bool {
    try_send("GET", url, None, String::new()).await.is_ok()
}
