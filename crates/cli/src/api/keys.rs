//! `/v1/idempotency-keys`.

use std::sync::Arc;

use axum::{Json, extract::State};
use estorno_store::{KeyFilter, KeySummary, Store};
use serde::Deserialize;
use utoipa::IntoParams;

use super::{
    Answer,
    extract::Sent,
    paging::{Listing, Page, Paging},
    problem::Problem,
};
use crate::operator::{
    Operator,
    keys::{Release, Released},
};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct KeyQuery {
    /// With none, the keys whose outcome is unknown.
    pub key: Option<String>,
    scope: Option<String>,
}

impl Listing<KeyQuery> {
    pub async fn find(&self, store: &Store) -> Result<Page<KeySummary>, Problem> {
        let key = self.filter.key.clone();
        let scope = self.filter.scope.clone();
        let find = |after, limit| async move {
            store.keys(&KeyFilter { only_unknown: key.is_none(), key, scope, after }, limit).await
        };
        Ok(self.page(find).await?)
    }
}

/// List idempotency keys
#[utoipa::path(get, path = "/v1/idempotency-keys", operation_id = "list_keys", tag = "idempotency", params(KeyQuery, Paging),
    responses((status = 200, description = "A page, the oldest first.", body = Page<KeySummary>)))]
pub async fn list(
    State(operator): State<Arc<Operator>>,
    listing: Listing<KeyQuery>,
) -> Answer<Page<KeySummary>> {
    listing.find(operator.store()).await.map(Json)
}

/// Forget keys, so that the next repeat runs
#[utoipa::path(post, path = "/v1/idempotency-keys/release", operation_id = "release_keys", tag = "idempotency", request_body = Release,
    responses(
        (status = 200, description = "Done.", body = Released),
        (status = 409, description = "The key's outcome is known, or several callers have it."),
    ))]
pub async fn release(
    State(operator): State<Arc<Operator>>,
    Sent(release): Sent<Release>,
) -> Answer<Released> {
    Ok(Json(operator.release_keys(release).await?))
}
