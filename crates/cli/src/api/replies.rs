//! `/v1/replies`.

use std::sync::Arc;

use axum::{
    body::Bytes,
    extract::{Path, State, rejection::PathRejection},
    http::{HeaderMap, StatusCode},
};
use estorno_engine::{Engine, orchestrator::Replied};

use super::problem::Problem;

pub async fn by_key(
    State(engine): State<Arc<Engine>>,
    key: Result<Path<String>, PathRejection>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<StatusCode, Problem> {
    match take(&engine, Some(&key.map_err(Problem::bad_request)?), &headers, body).await? {
        true => Ok(StatusCode::ACCEPTED),
        false => Err(Problem::new(
            StatusCode::NOT_FOUND,
            "no saga has made a call with this key, and takes a reply to it",
        )),
    }
}

/// From a route of the participant's. A stray is accepted, or it would hold back that route's later replies.
pub async fn as_event(
    State(engine): State<Arc<Engine>>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<StatusCode, Problem> {
    if !headers.contains_key("ce-id") {
        return Err(Problem::bad_request(
            "this path takes CloudEvents; send any other reply to /v1/replies/KEY",
        ));
    }
    take(&engine, None, &headers, body).await.map(|_| StatusCode::ACCEPTED)
}

async fn take(engine: &Engine, key: Option<&str>, headers: &HeaderMap, body: Bytes) -> Result<bool, Problem> {
    let header = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let reply = Replied {
        to: key.or(header("ce-causationid")),
        event_id: header("ce-id"),
        status: header("saga-status"),
        kind: header("ce-type"),
        body: &body,
    };
    Ok(engine.orchestrator().reply(reply).await?)
}
