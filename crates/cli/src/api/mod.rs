//! The HTTP API.

mod access;
mod problem;
mod repairs;
mod replies;
mod room;
mod sagas;

use std::sync::Arc;

use axum::{
    Router,
    extract::State,
    http::StatusCode,
    middleware,
    routing::{get, post},
};
use estorno_core::config::Config;
use estorno_engine::Engine;

use self::problem::Problem;

pub fn router(engine: Arc<Engine>, config: &Config) -> Router {
    let wrong_method =
        async || Problem::new(StatusCode::METHOD_NOT_ALLOWED, "this path does not take that method");
    Router::new()
        .route("/v1/sagas/{name}/{id}", get(sagas::get).put(sagas::put))
        .route("/v1/sagas/{name}/{id}/history", get(sagas::history))
        .route("/v1/sagas/{name}/{id}/graph", get(sagas::graph))
        .route("/v1/sagas/{name}/{id}/{repair}", post(repairs::one))
        .route("/v1/sagas/{name}/{id}/signals/{signal}", post(repairs::one))
        .route("/v1/saga-repairs/{repair}", post(repairs::many))
        .route("/v1/saga-repairs/signals/{signal}", post(repairs::many))
        .route("/v1/replies", post(replies::as_event))
        .route("/v1/replies/{key}", post(replies::by_key))
        .fallback(async || Problem::new(StatusCode::NOT_FOUND, "there is nothing at this path"))
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn(room::take))
        .layer(middleware::from_fn_with_state(config.into(), access::check))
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
