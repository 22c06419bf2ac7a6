//! `/v1/sagas`.

use std::{sync::Arc, time::Duration};

use axum::{
    Json,
    body::Bytes,
    extract::{FromRequestParts, Path, Query, State},
    http::{HeaderMap, StatusCode, request::Parts},
    response::{IntoResponse, Response},
};

use estorno_core::{saga::check_id, source::parse_duration, text::check_name};
use estorno_engine::{
    Engine,
    orchestrator::{NewSaga, PostError, SagaView},
};
use estorno_store::{SagaKey, StoredSaga};

use serde::Deserialize;

use super::problem::Problem;

const LONGEST_WAIT: Duration = Duration::from_secs(300);

/// The saga that a request names, and how long the caller will wait for it to end.
pub struct Target {
    pub key: SagaKey,
    wait: Duration,
}

impl Target {
    pub async fn find(&self, engine: &Engine) -> Result<Arc<StoredSaga>, Problem> {
        Ok(engine.orchestrator().wait(&self.key, self.wait).await?.ok_or(PostError::NoSaga)?)
    }
}

#[derive(Deserialize)]
struct Parameters {
    wait: Option<String>,
}

#[derive(Deserialize)]
struct Address {
    name: String,
    id: String,
}

impl<S: Send + Sync> FromRequestParts<S> for Target {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        let Path(Address { name, id }) =
            Path::from_request_parts(parts, state).await.map_err(Problem::bad_request)?;
        let Query(Parameters { wait }) = Query::try_from_uri(&parts.uri).map_err(Problem::bad_request)?;
        check_name("saga", &name).map_err(|detail| Problem::new(StatusCode::NOT_FOUND, detail))?;
        check_id(&id).map_err(Problem::bad_request)?;
        match wait.as_deref().map_or(Ok(Duration::ZERO), parse_duration) {
            Ok(wait) if wait <= LONGEST_WAIT => Ok(Self { key: SagaKey { name, id }, wait }),
            Ok(_) => Err(Problem::bad_request(format!("`wait` may be at most {LONGEST_WAIT:?}"))),
            Err(cause) => Err(Problem::bad_request(format!("`wait` is {cause}"))),
        }
    }
}

pub async fn get(State(engine): State<Arc<Engine>>, target: Target) -> Result<Response, Problem> {
    Ok(Json(SagaView::from(&*target.find(&engine).await?)).into_response())
}

pub async fn history(State(engine): State<Arc<Engine>>, target: Target) -> Result<Response, Problem> {
    Ok(Json(engine.store().history(&*target.find(&engine).await?).await?).into_response())
}

pub async fn graph(State(engine): State<Arc<Engine>>, target: Target) -> Result<String, Problem> {
    let saga = target.find(&engine).await?;
    Ok(engine.store().definition(&saga.definition).await?.diagram(Some(&saga.progress)))
}

pub async fn put(
    State(engine): State<Arc<Engine>>,
    Target { key, wait }: Target,
    headers: HeaderMap,
    input: Bytes,
) -> Result<Response, Problem> {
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
