//! `/v1/sagas`.

use std::{sync::Arc, time::Duration};

use axum::{
    Json,
    body::Body,
    extract::{FromRequestParts, Path, Query, State},
    http::{HeaderMap, StatusCode, request::Parts},
    response::{IntoResponse, Response},
};

use estorno_core::{limits, saga::check_id, source::parse_duration, text::check_name};
use estorno_engine::{
    Engine,
    orchestrator::{NewSaga, SagaView},
};
use estorno_store::SagaKey;

use serde::Deserialize;

use super::problem::Problem;

const LONGEST_WAIT: Duration = Duration::from_secs(300);

/// The saga that a request names, and how long the caller will wait for it to end.
pub struct Target {
    key: SagaKey,
    wait: Duration,
}

#[derive(Deserialize)]
struct Parameters {
    wait: Option<String>,
}

fn bad_request(detail: impl ToString) -> Problem {
    Problem::new(StatusCode::BAD_REQUEST, detail.to_string())
}

impl<S: Send + Sync> FromRequestParts<S> for Target {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        let Path((name, id)) =
            Path::<(String, String)>::from_request_parts(parts, state).await.map_err(bad_request)?;
        let Query(Parameters { wait }) = Query::try_from_uri(&parts.uri).map_err(bad_request)?;
        check_name("saga", &name).map_err(|detail| Problem::new(StatusCode::NOT_FOUND, detail))?;
        check_id(&id).map_err(bad_request)?;
        match wait.as_deref().map_or(Ok(Duration::ZERO), parse_duration) {
            Ok(wait) if wait <= LONGEST_WAIT => Ok(Self { key: SagaKey { name, id }, wait }),
            Ok(_) => Err(bad_request(format!("`wait` may be at most {LONGEST_WAIT:?}"))),
            Err(cause) => Err(bad_request(format!("`wait` is {cause}"))),
        }
    }
}

pub async fn get(
    State(engine): State<Arc<Engine>>,
    Target { key, wait }: Target,
) -> Result<Response, Problem> {
    let saga = engine.orchestrator().wait(&key, wait).await?;
    let saga =
        saga.ok_or_else(|| Problem::new(StatusCode::NOT_FOUND, "there is no saga with this name and id"))?;
    Ok(Json(SagaView::from(&*saga)).into_response())
}

pub async fn put(
    State(engine): State<Arc<Engine>>,
    Target { key, wait }: Target,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Problem> {
    let input =
        estorno_protocol::body::read_request(body, limits::SAGA_INPUT_BYTES).await.map_err(Problem)?;
    let correlation_id = headers.get("correlation-id").map(|value| String::from_utf8_lossy(value.as_bytes()));
    let new =
        NewSaga { name: &key.name, id: &key.id, input: &input, correlation_id: correlation_id.as_deref() };
    let mut saga = engine.orchestrator().start(new).await?;
    if !wait.is_zero() && !saga.progress.state.has_ended() {
        // The saga is durable by now, so a failure to look again is no reason to say otherwise.
        saga = engine.orchestrator().wait(&key, wait).await.ok().flatten().unwrap_or(saga);
    }
    let status = if saga.progress.state.has_ended() { StatusCode::OK } else { StatusCode::ACCEPTED };
    Ok((status, Json(SagaView::from(&*saga))).into_response())
}
