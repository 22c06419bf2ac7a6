//! The HTTP API.

mod access;
mod problem;
mod sagas;

use std::sync::Arc;

use axum::{Router, extract::State, http::StatusCode, middleware, routing::get};
use estorno_engine::Engine;

use self::problem::Problem;

pub fn router(engine: Arc<Engine>, token: Option<String>) -> Router {
    let wrong_method =
        async || Problem::new(StatusCode::METHOD_NOT_ALLOWED, "this path does not take that method");
    Router::new()
        .route("/v1/sagas/{name}/{id}", get(sagas::get).put(sagas::put))
        .fallback(async || Problem::new(StatusCode::NOT_FOUND, "there is nothing at this path"))
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(token.map(Arc::from), access::check))
        .route("/healthz", get(async || "ok\n").fallback(wrong_method))
        .route("/readyz", get(ready).fallback(wrong_method))
        .with_state(engine)
}

async fn ready(State(engine): State<Arc<Engine>>) -> Result<&'static str, Problem> {
    engine
        .check_ready()
        .await
        .map(|()| "ready\n")
        .map_err(|why| Problem::new(StatusCode::SERVICE_UNAVAILABLE, why))
}
