//! Reads each request's body, within the limit on those that the API has in memory at once.

use std::sync::{Arc, LazyLock};

use axum::{body::Body, extract::Request, http::StatusCode, middleware::Next, response::Response};
use estorno_core::limits;
use estorno_protocol::body::read_reserving;
use tokio::sync::Semaphore;

use super::problem::Problem;

static BYTES: LazyLock<Arc<Semaphore>> = LazyLock::new(|| Semaphore::new(limits::API_BYTES).into());

pub async fn take(request: Request, next: Next) -> Result<Response, Problem> {
    let (head, body) = request.into_parts();
    let body = if head.method.is_safe() { Body::empty() } else { body };
    let read = read_reserving(body, limits::SAGA_INPUT_BYTES, &BYTES, 0).await.map_err(Problem)?;
    let detail = "too many bytes of requests are in flight; this one did not run, and is safe to repeat";
    let (body, _place) = read.ok_or_else(|| Problem::new(StatusCode::SERVICE_UNAVAILABLE, detail))?;
    Ok(next.run(Request::from_parts(head, body.into())).await)
}
