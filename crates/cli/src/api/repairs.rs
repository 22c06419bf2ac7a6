//! Signals and repairs, for one saga or for those that a filter finds.

use std::sync::Arc;

use axum::{
    Json,
    body::Bytes,
    extract::{FromRequest, FromRequestParts, Path, Query, Request, State, rejection::QueryRejection},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use estorno_core::{
    limits,
    saga::{Content, Resolution, SagaState},
    text::check_name,
};
use estorno_engine::{
    Engine,
    orchestrator::{Repair, SagaView, Verdict},
};
use estorno_store::{SagaFilter, SagaKey};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{problem::Problem, sagas::Target};

pub struct Asked(Repair);

#[derive(Deserialize)]
struct Kind {
    repair: Option<String>,
    signal: Option<String>,
}

#[derive(Deserialize)]
struct Note {
    note: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Details {
    note: Option<String>,
    step: Option<String>,
    r#as: Option<Resolution>,
    output: Option<Box<RawValue>>,
}

/// An unknown key is refused, since a misspelt filter would otherwise widen a repair.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    name: Option<String>,
    state: Option<SagaState>,
    #[serde(default)]
    stuck: bool,
    limit: Option<usize>,
    #[serde(rename = "note")]
    _note: Option<String>,
}

impl<S: Send + Sync> FromRequest<S> for Asked {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> Result<Self, Problem> {
        let (mut parts, body) = request.into_parts();
        let Path(Kind { repair, signal }) =
            Path::from_request_parts(&mut parts, state).await.map_err(Problem::bad_request)?;
        let Query(Note { note }) = Query::try_from_uri(&parts.uri).map_err(Problem::bad_request)?;
        let body = Bytes::from_request(Request::new(body), state).await.map_err(Problem::bad_request)?;
        let details = match signal.is_some() || body.is_empty() {
            true => Details::default(),
            false => serde_json::from_slice(&body)
                .map_err(|error| Problem::bad_request(format!("the body is invalid: {error}")))?,
        };
        let content = match (signal, repair.as_deref(), details.r#as) {
            (Some(signal), ..) => Content::signal(&signal, &body),
            (_, Some("retry"), _) => Ok(Content::Retry),
            (_, Some("abort"), _) => Ok(Content::Abort),
            (_, Some("resolve"), Some(resolution)) => Content::resolve(
                details.step,
                resolution,
                details.output.as_ref().map(|output| output.get().as_bytes()),
            ),
            (_, Some("resolve"), None) => Err("the body needs `as`: done, refused or compensated".to_owned()),
            _ => {
                return Err(Problem::new(
                    StatusCode::NOT_FOUND,
                    "a repair is retry, abort, resolve or signals/NAME",
                ));
            }
        };
        let repair = content.and_then(|content| Repair::new(content, details.note.or(note).as_deref()));
        repair.map(Self).map_err(Problem::bad_request)
    }
}

pub async fn one(
    State(engine): State<Arc<Engine>>,
    target: Target,
    Asked(repair): Asked,
) -> Result<Response, Problem> {
    let sagas = std::slice::from_ref(&target.key);
    let receipt = repair.send(engine.store(), sagas, Some(engine.orchestrator())).await?.remove(0);
    let refuse = |status| Err(Problem::new(status, receipt.detail.unwrap_or_default()));
    let status = match receipt.result {
        Verdict::Applied => StatusCode::OK,
        Verdict::Pending => StatusCode::ACCEPTED,
        Verdict::Missing => return refuse(StatusCode::NOT_FOUND),
        Verdict::Ignored => return refuse(StatusCode::CONFLICT),
        Verdict::Invalid => return refuse(StatusCode::UNPROCESSABLE_ENTITY),
    };
    Ok((status, Json(SagaView::from(&*target.find(&engine).await?))).into_response())
}

pub async fn many(
    State(engine): State<Arc<Engine>>,
    filter: Result<Query<Filter>, QueryRejection>,
    Asked(repair): Asked,
) -> Result<Response, Problem> {
    let Query(Filter { name, state, stuck, limit, .. }) = filter.map_err(Problem::bad_request)?;
    name.iter().try_for_each(|name| check_name("saga", name)).map_err(Problem::bad_request)?;
    if name.is_none() && state.is_none() && !stuck {
        return Err(Problem::bad_request("choose the sagas with `name`, `state` or `stuck=true`"));
    }
    let limit = limit.unwrap_or(Repair::USUAL_SAGAS);
    if !(1..=limits::LISTED).contains(&limit) {
        return Err(Problem::bad_request(format!("`limit` must be from 1 to {}", limits::LISTED)));
    }
    let found = engine.store().sagas(&SagaFilter { name, state, stuck, open: true }, limit).await?;
    let sagas: Vec<_> = found.into_iter().map(|saga| SagaKey { name: saga.name, id: saga.id }).collect();
    Ok(Json(repair.send(engine.store(), &sagas, Some(engine.orchestrator())).await?).into_response())
}
