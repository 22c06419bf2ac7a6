//! `/v1/erasures`.

use std::sync::Arc;

use axum::{Json, extract::State, http::StatusCode};
use estorno_core::erasure::Subject;
use estorno_engine::erasure::{self, Consent, Report};
use estorno_store::{Erasure, Store};
use serde::Deserialize;
use utoipa::ToSchema;

use super::{
    Answer,
    extract::Sent,
    paging::{Listing, NoFilter, Page, Paging},
    problem::Problem,
};
use crate::operator::{Operator, erasure::obstacles};

/// It has exactly one of `key`, `correlation_id` and `saga`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ErasureRequest {
    key: Option<String>,
    correlation_id: Option<String>,
    /// `NAME/ID`.
    saga: Option<String>,
    /// Without it, the answer only says what was found.
    #[serde(default)]
    yes: bool,
    /// Discards the events that are still owed, and abandons the sagas that are still running.
    #[serde(default)]
    give_up: bool,
    /// Who erases, for the record. `yes` needs it.
    by: Option<String>,
    /// For the record, such as a ticket's number.
    note: Option<String>,
}

impl<F> Listing<F> {
    pub async fn erasures(&self, store: &Store) -> Result<Page<Erasure>, Problem> {
        Ok(self.page(|after, limit| async move { store.erasures(after.as_ref(), limit).await }).await?)
    }
}

/// List erasures
///
/// The newest first.
#[utoipa::path(get, path = "/v1/erasures", operation_id = "list_erasures", tag = "erasure", params(Paging),
    responses((status = 200, description = "A page.", body = Page<Erasure>)))]
pub async fn list(
    State(operator): State<Arc<Operator>>,
    listing: Listing<NoFilter>,
) -> Answer<Page<Erasure>> {
    listing.erasures(operator.store()).await.map(Json)
}

/// Find or erase one person's data
#[utoipa::path(post, path = "/v1/erasures", operation_id = "erase", tag = "erasure", request_body = ErasureRequest,
    responses(
        (status = 200, description = "What was found, and with `yes` erased.", body = Report),
        (status = 409, description = "Events are still owed, or sagas still running. It names them, and nothing was changed."),
    ))]
pub async fn erase(
    State(operator): State<Arc<Operator>>,
    Sent(request): Sent<ErasureRequest>,
) -> Answer<Report> {
    let ErasureRequest { key, correlation_id, saga, yes, give_up, by, note } = request;
    let subject = Subject::one_of(key.as_deref(), correlation_id.as_deref(), saga.as_deref())?;
    if !yes {
        return Ok(Json(erasure::preview(operator.store(), &subject).await?));
    }
    let consent = Consent::new(&subject, &by.unwrap_or_default(), note.as_deref(), give_up)?;
    // In a task of its own, so that a caller who hangs up does not leave it half done.
    let erasing = tokio::spawn(async move { erasure::erase(operator.store(), &subject, consent).await });
    let report = erasing.await.expect("it does not panic")?;
    if report.erasure.is_none() {
        let detail = format!(
            "nothing was erased, because {}. Let that work end, or set `give_up`",
            obstacles(&report).join(", ")
        );
        return Err(Problem::new(StatusCode::CONFLICT, detail));
    }
    Ok(Json(report))
}
