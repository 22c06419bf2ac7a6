//! The limit on the bodies that the API has in memory at once.

use axum::{body::HttpBody, extract::Request, http::StatusCode, middleware::Next, response::Response};
use estorno_core::limits;
use tokio::sync::Semaphore;

use super::problem::Problem;

static BYTES: Semaphore = Semaphore::const_new(limits::API_BYTES);

pub async fn take(request: Request, next: Next) -> Result<Response, Problem> {
    let declared =
        request.body().size_hint().exact().unwrap_or(u64::MAX).min(limits::SAGA_INPUT_BYTES as u64);
    let detail = "too many bytes of requests are in flight; this one did not run, and is safe to repeat";
    let _place = BYTES
        .try_acquire_many(declared as u32)
        .map_err(|_| Problem::new(StatusCode::SERVICE_UNAVAILABLE, detail))?;
    Ok(next.run(request).await)
}
