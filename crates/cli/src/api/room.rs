//! Reads each request's body, within the limit on those that the API has in memory at once.

use axum::{
    body::{Body, HttpBody},
    extract::Request,
    http::StatusCode,
    middleware::Next,
    response::Response,
};
use estorno_core::limits;
use estorno_protocol::body::read_request;
use tokio::sync::Semaphore;

use super::problem::Problem;

static BYTES: Semaphore = Semaphore::const_new(limits::API_BYTES);

pub async fn take(request: Request, next: Next) -> Result<Response, Problem> {
    let (head, body) = request.into_parts();
    let body = if head.method.is_safe() { Body::empty() } else { body };
    let declared = body.size_hint().exact().unwrap_or(u64::MAX).min(limits::SAGA_INPUT_BYTES as u64);
    let detail = "too many bytes of requests are in flight; this one did not run, and is safe to repeat";
    let mut place = BYTES
        .try_acquire_many(declared as u32)
        .map_err(|_| Problem::new(StatusCode::SERVICE_UNAVAILABLE, detail))?;
    let body = read_request(body, limits::SAGA_INPUT_BYTES).await.map_err(Problem)?;
    drop(place.split(declared as usize - body.len()));
    Ok(next.run(Request::from_parts(head, body.into())).await)
}
