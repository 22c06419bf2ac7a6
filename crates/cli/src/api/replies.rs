//! `/v1/replies`.

use std::sync::Arc;

use axum::{
    Json,
    body::Bytes,
    extract::{Path, State, rejection::PathRejection},
    http::{HeaderMap, StatusCode},
};
use estorno_core::encoding::Declared;
use estorno_engine::{Engine, orchestrator::Replied};
use estorno_store::{Store, Stray};
use percent_encoding::percent_decode;

use super::{
    Answer,
    paging::{Listing, NoFilter, Page, Paging},
    problem::Problem,
};

impl Listing<NoFilter> {
    pub async fn find(&self, store: &Store) -> Result<Page<Stray>, Problem> {
        Ok(self.page(|after, limit| async move { store.strays(after.as_ref(), limit).await }).await?)
    }
}

/// List the replies and signals that no saga could use
#[utoipa::path(get, path = "/v1/strays", operation_id = "list_strays", tag = "replies", params(Paging),
    responses((status = 200, description = "A page, the newest first.", body = Page<Stray>)))]
pub async fn strays(State(engine): State<Arc<Engine>>, listing: Listing<NoFilter>) -> Answer<Page<Stray>> {
    listing.find(engine.store()).await.map(Json)
}

/// Answer a call later
#[utoipa::path(post, path = "/v1/replies/{key}", operation_id = "reply", tag = "replies",
    params(
        ("key" = String, Path, description = "The call's `Idempotency-Key`."),
        ("Saga-Status" = Option<String>, Header, nullable = false, description = "An HTTP status for the answer. By default, 200."),
    ),
    request_body(content = Option<Value>, description = "The answer's body."),
    responses((status = 202, description = "It is stored.")))]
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

/// Answer a command with a CloudEvent
///
/// From a route of the participant's. A stray is accepted, or it would hold back that route's later replies.
#[utoipa::path(post, path = "/v1/replies", operation_id = "reply_as_event", tag = "replies",
    params(
        ("ce-id" = String, Header),
        ("ce-causationid" = Option<String>, Header, nullable = false, description = "The command's id."),
        ("ce-type" = Option<String>, Header, nullable = false),
        ("Saga-Status" = Option<String>, Header, nullable = false, description = "An HTTP status for the answer. By default, 200."),
    ),
    request_body(content = Option<Value>, description = "The answer's body."),
    responses((status = 202, description = "It is stored.")))]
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
    let attribute =
        |name| headers.get(name).map(|value| percent_decode(value.as_bytes()).decode_utf8_lossy());
    let [cause, event_id, kind] = ["ce-causationid", "ce-id", "ce-type"].map(attribute);
    let reply = Replied {
        to: key.or(cause.as_deref()),
        event_id: event_id.as_deref(),
        status: headers.get("saga-status").map(|value| value.to_str().unwrap_or_default()),
        kind: kind.as_deref(),
        body: &body,
        declared: Declared::in_headers(headers),
    };
    Ok(engine.orchestrator().reply(reply).await?)
}
