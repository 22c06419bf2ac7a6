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
    invalid, limits,
    saga::{Content, Resolution, SagaState, check_id},
    text::parse_name,
};
use estorno_engine::{
    Engine,
    orchestrator::{Receipt, Repair, RepairResult, SagaView},
};
use estorno_store::{SagaFilter, SagaKey, SagaSummary};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};

use super::{
    extract::{read_object, within},
    problem::Problem,
    sagas::{Address, Parameters, Target},
};

pub struct Requested {
    /// `None` for an upgrade, whose content depends on the sagas' name.
    content: Option<Content>,
    note: Option<String>,
}

impl Requested {
    async fn repair(self, engine: &Engine, name: Option<&str>) -> Result<Repair, Problem> {
        let content = match (self.content, name) {
            (Some(content), _) => content,
            (None, None) => return Err(Problem::bad_request("an upgrade needs the sagas' `name`")),
            (None, Some(name)) => {
                let missing =
                    || Problem::new(StatusCode::NOT_FOUND, format!("this node has no saga named `{name}`"));
                Content::upgrade(engine.orchestrator().present_definition(name).await?.ok_or_else(missing)?)
            }
        };
        Repair::new(content, self.note.as_deref()).map_err(Problem::bad_request)
    }
}

#[derive(Deserialize)]
struct Kind {
    repair: Option<String>,
    signal: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Note {
    /// Why, for the saga's history.
    note: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Verb {
    Retry,
    Abort,
    Resolve,
    Upgrade,
}

/// `resolve` needs `as` and a note.
#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = RepairDetails)]
struct Details {
    note: Option<String>,
    /// The step, or one item of it, such as `reserve[2]`. Leave it out for a failed `output`.
    step: Option<String>,
    r#as: Option<Resolution>,
    /// The output of a step that is done.
    #[schema(value_type = Option<Value>)]
    output: Option<Box<RawValue>>,
    /// Passes the step as done though Estorno never called it.
    untried: Option<bool>,
}

#[derive(Serialize, ToSchema)]
struct Receipts {
    items: Vec<Receipt>,
}

#[derive(Serialize, ToSchema)]
struct Repaired<'a> {
    #[serde(flatten)]
    saga: SagaView<'a>,
    /// What follows from a `resolve` or an upgrade.
    detail: Option<String>,
}

/// An unknown key is refused, since a misspelt filter would otherwise widen a repair.
#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Filter {
    name: Option<String>,
    /// With `name` and no other condition: that one saga. It serves for an id that a path cannot carry, such as `..`.
    id: Option<String>,
    state: Option<SagaState>,
    #[serde(default)]
    stuck: bool,
    /// The most sagas to take, newest first.
    #[param(minimum = 1, maximum = 100000, default = 10000)]
    limit: Option<usize>,
    /// Why, for the sagas' histories.
    #[serde(rename = "note")]
    _note: Option<String>,
}

impl<S: Send + Sync> FromRequest<S> for Requested {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> Result<Self, Problem> {
        let (mut parts, body) = request.into_parts();
        let Path(Kind { repair, signal }) =
            Path::from_request_parts(&mut parts, state).await.map_err(Problem::bad_request)?;
        let Query(Note { note }) = Query::try_from_uri(&parts.uri).map_err(Problem::bad_request)?;
        let body = Bytes::from_request(Request::new(body), state).await.map_err(Problem::bad_request)?;
        let details = match signal.is_some() || body.is_empty() {
            true => Details::default(),
            false => read_object(&body)?,
        };
        let note = details.note.or(note);
        let content =
            match (signal, repair.and_then(|verb| serde_json::from_value(verb.into()).ok()), details.r#as) {
                (Some(signal), ..) => Content::signal(&signal, &body),
                (_, Some(Verb::Retry), _) => Ok(Content::Retry),
                (_, Some(Verb::Abort), _) => Ok(Content::Abort),
                (_, Some(Verb::Resolve), Some(resolution)) => Content::resolve(
                    details.step,
                    resolution,
                    details.output.as_ref().map(|output| output.get().as_bytes()),
                    details.untried == Some(true),
                ),
                (_, Some(Verb::Upgrade), _) => return Ok(Self { content: None, note }),
                (_, Some(Verb::Resolve), None) => {
                    Err(invalid!("the body needs `as`: done, refused or compensated"))
                }
                _ => {
                    return Err(Problem::new(
                        StatusCode::NOT_FOUND,
                        "a repair is retry, abort, resolve, upgrade or signals/NAME",
                    ));
                }
            };
        Ok(Self { content: Some(content.map_err(Problem::bad_request)?), note })
    }
}

/// Send a saga a signal
#[utoipa::path(post, path = "/v1/sagas/{name}/{id}/signals/{signal}", operation_id = "signal_saga", tag = "sagas",
    params(Address, ("signal" = String, Path), Note, Parameters),
    request_body(content = Option<Value>, description = "It becomes the step's output."),
    responses(
        (status = 200, description = "It was applied.", body = Repaired),
        (status = 202, description = "It is stored, and the saga's history will say what came of it.", body = Repaired),
        (status = 409, description = "It does not apply to the saga as it stands."),
        (status = 422, description = "The saga has no such step or signal."),
    ))]
pub async fn signal_one(
    engine: State<Arc<Engine>>,
    target: Target,
    signal: Requested,
) -> Result<Response, Problem> {
    one(engine, target, signal).await
}

/// Retry, abort, resolve or upgrade a saga
#[utoipa::path(post, path = "/v1/sagas/{name}/{id}/{repair}", operation_id = "repair_saga", tag = "sagas",
    params(Address, ("repair" = inline(Verb), Path), Note, Parameters), request_body = Option<Details>,
    responses(
        (status = 200, description = "It was applied.", body = Repaired),
        (status = 202, description = "It is stored, and the saga's history will say what came of it.", body = Repaired),
        (status = 409, description = "It does not apply to the saga as it stands."),
        (status = 422, description = "The saga has no such step or signal."),
    ))]
pub async fn one(
    State(engine): State<Arc<Engine>>,
    target: Target,
    requested: Requested,
) -> Result<Response, Problem> {
    let repair = requested.repair(&engine, Some(&target.key.name)).await?;
    let sagas = std::slice::from_ref(&target.key);
    let receipt = repair.send(engine.store(), sagas, Some(engine.orchestrator())).await?.remove(0);
    let refuse = |status| Err(Problem::new(status, receipt.detail.clone().unwrap_or_default()));
    let status = match receipt.result {
        RepairResult::Applied => StatusCode::OK,
        RepairResult::Pending => StatusCode::ACCEPTED,
        RepairResult::Missing => return refuse(StatusCode::NOT_FOUND),
        RepairResult::Ignored => return refuse(StatusCode::CONFLICT),
        RepairResult::Invalid => return refuse(StatusCode::UNPROCESSABLE_ENTITY),
    };
    let saga = target.find(&engine).await?;
    Ok((status, Json(Repaired { saga: SagaView::from(&*saga), detail: receipt.detail })).into_response())
}

/// Send a signal to the sagas that a filter finds
#[utoipa::path(post, path = "/v1/saga-repairs/signals/{signal}", operation_id = "signal_sagas", tag = "sagas",
    params(("signal" = String, Path), Filter),
    request_body(content = Option<Value>, description = "It becomes the step's output."),
    responses((status = 200, description = "What came of it, for each saga.", body = Receipts)))]
pub async fn signal_many(
    engine: State<Arc<Engine>>,
    filter: Result<Query<Filter>, QueryRejection>,
    signal: Requested,
) -> Result<Response, Problem> {
    many(engine, filter, signal).await
}

/// Retry, abort, resolve or upgrade the sagas that a filter finds
///
/// It needs at least one of `name`, `state` and `stuck`. It takes the newest `limit`, so an answer of that length may leave more.
#[utoipa::path(post, path = "/v1/saga-repairs/{repair}", operation_id = "repair_sagas", tag = "sagas",
    params(("repair" = inline(Verb), Path), Filter), request_body = Option<Details>,
    responses((status = 200, description = "What came of it, for each saga.", body = Receipts)))]
pub async fn many(
    State(engine): State<Arc<Engine>>,
    filter: Result<Query<Filter>, QueryRejection>,
    requested: Requested,
) -> Result<Response, Problem> {
    let Query(Filter { name, id, state, stuck, limit, .. }) = filter.map_err(Problem::bad_request)?;
    let name = name.map(|name| parse_name("saga", &name)).transpose().map_err(Problem::bad_request)?;
    if name.is_none() && state.is_none() && !stuck {
        return Err(Problem::bad_request("choose the sagas with `name`, `state` or `stuck=true`"));
    }
    let limit = within("limit", limit.unwrap_or(Repair::USUAL_SAGAS), limits::LISTED)?;
    let repair = requested.repair(&engine, name.as_deref()).await?;
    let repair = if id.is_none() { repair.by_filter() } else { repair };
    let sagas = match (name, id) {
        (name, None) => {
            let filter = SagaFilter { name, state, stuck, open: true, ..SagaFilter::default() };
            Vec::from_iter(engine.store().sagas(&filter, limit).await?.into_iter().map(SagaSummary::key))
        }
        (Some(name), Some(id)) if state.is_none() && !stuck => {
            check_id(&id).map_err(Problem::bad_request)?;
            vec![SagaKey { name, id }]
        }
        _ => return Err(Problem::bad_request("`id` needs `name`, and takes neither `state` nor `stuck`")),
    };
    let items = repair.send(engine.store(), &sagas, Some(engine.orchestrator())).await?;
    Ok(Json(Receipts { items }).into_response())
}
