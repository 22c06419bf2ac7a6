//! `/v1/routes` and `/v1/sources`.

use std::sync::Arc;

use axum::{Json, extract::State};
use estorno_store::SourceStatus;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use super::{
    Answer,
    extract::{Asked, Named, Sent},
    paging::{NoFilter, Page},
};
use crate::operator::{
    Operator,
    capture::{SourceChange, SourceChanged},
    routes::{RouteChange, RouteChanged, RouteReport},
};

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Verb {
    Pause,
    Resume,
    AcceptGap,
    Forget,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewName {
    name: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Confirmation {
    /// Lets `forget` delete undelivered messages of which there is no other copy.
    #[serde(default)]
    yes: bool,
}

/// List routes
#[utoipa::path(get, path = "/v1/routes", operation_id = "list_routes", tag = "routes",
    responses((status = 200, description = "All of them, in one page.", body = Page<RouteReport>)))]
pub async fn list(State(operator): State<Arc<Operator>>, _: Asked<NoFilter>) -> Answer<Page<RouteReport>> {
    Ok(Json(operator.routes().await?.into()))
}

/// Pause, resume or forget a route, or accept its gap
///
/// Forgetting one gives up what it still owes.
#[utoipa::path(post, path = "/v1/routes/{name}/{change}", operation_id = "change_route", tag = "routes",
    params(("name" = String, Path, example = "main"), ("change" = inline(Verb), Path), Confirmation),
    responses((status = 200, description = "Done.", body = RouteChanged), (status = 409, description = "It has no gap, is still configured, or has the only copy of messages.")))]
pub async fn change(
    State(operator): State<Arc<Operator>>,
    Named((name, verb)): Named<(String, Verb)>,
    Asked(Confirmation { yes }): Asked<Confirmation>,
) -> Answer<RouteChanged> {
    let change = match verb {
        Verb::Pause => RouteChange::Pause,
        Verb::Resume => RouteChange::Resume,
        Verb::AcceptGap => RouteChange::AcceptGap,
        Verb::Forget => RouteChange::Forget { is_confirmed: yes },
    };
    Ok(Json(operator.change_route(name, change).await?))
}

/// Keep a route's progress under a new name
#[utoipa::path(post, path = "/v1/routes/{name}/rename", operation_id = "rename_route", tag = "routes",
    params(("name" = String, Path)), request_body = NewName,
    responses((status = 200, description = "Done.", body = RouteChanged), (status = 409, description = "The new name is taken or invalid.")))]
pub async fn rename(
    State(operator): State<Arc<Operator>>,
    Named(name): Named<String>,
    Sent(new): Sent<NewName>,
) -> Answer<RouteChanged> {
    Ok(Json(operator.change_route(name, RouteChange::Rename(new.name)).await?))
}

/// List the application's own outbox tables
#[utoipa::path(get, path = "/v1/sources", operation_id = "list_sources", tag = "routes",
    responses((status = 200, description = "All of them, in one page.", body = Page<SourceStatus>)))]
pub async fn sources(
    State(operator): State<Arc<Operator>>,
    _: Asked<NoFilter>,
) -> Answer<Page<SourceStatus>> {
    Ok(Json(operator.capture().await?.map(|capture| capture.sources).unwrap_or_default().into()))
}

/// Accept a source's gap, or forget it
#[utoipa::path(post, path = "/v1/sources/{table}/{change}", operation_id = "change_source", tag = "routes",
    params(("table" = String, Path), ("change" = inline(SourceChange), Path), Confirmation),
    responses((status = 200, description = "Done.", body = SourceChanged), (status = 409, description = "It has no gap, or is still configured.")))]
pub async fn change_source(
    State(operator): State<Arc<Operator>>,
    Named((table, change)): Named<(String, SourceChange)>,
    Asked(Confirmation { yes }): Asked<Confirmation>,
) -> Answer<SourceChanged> {
    Ok(Json(operator.change_source(table, change, yes).await?))
}
