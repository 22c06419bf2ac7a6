//! Lists in pages.

use axum::{extract::FromRequestParts, http::request::Parts};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use estorno_core::limits;
use estorno_store::{Listed, PageToken};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use utoipa::{IntoParams, ToSchema};

use super::{
    extract::{read_query, within},
    problem::Problem,
};

const USUAL_PAGE: usize = 100;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The most items in this page.
    #[param(minimum = 1, maximum = 1000, default = 100)]
    limit: Option<usize>,
    /// The `next` of the page before.
    cursor: Option<String>,
}

/// Refuses a filter, which would otherwise seem to have worked.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NoFilter {}

#[derive(Serialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// The `cursor` of the next page, if there is one.
    pub next: Option<String>,
}

impl<T> From<Vec<T>> for Page<T> {
    fn from(items: Vec<T>) -> Self {
        Self { items, next: None }
    }
}

/// A filter, and which page of what it finds.
pub struct Listing<F> {
    pub filter: F,
    after: Option<PageToken>,
    limit: usize,
}

impl<F> Listing<F> {
    pub fn is_later(&self) -> bool {
        self.after.is_some()
    }

    /// `find` takes where to go on, and how many rows to find.
    pub async fn page<T: Listed, E, R>(
        &self,
        find: impl FnOnce(Option<PageToken>, usize) -> R,
    ) -> Result<Page<T>, E>
    where
        R: Future<Output = Result<Vec<T>, E>>,
    {
        let mut items = find(self.after.clone(), self.limit + 1).await?;
        let last = items.get(self.limit).map(|_| items[self.limit - 1].page_token());
        items.truncate(self.limit);
        Ok(Page { items, next: last.map(|last| BASE64.encode(serde_json::json!(last).to_string())) })
    }
}

impl<S: Send + Sync, F: DeserializeOwned> FromRequestParts<S> for Listing<F> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let pairs = parts.uri.query().unwrap_or_default().split('&');
        let (paging, filter): (Vec<_>, Vec<_>) =
            pairs.partition(|pair| pair.starts_with("limit=") || pair.starts_with("cursor="));
        let Paging { limit, cursor } = read_query(&paging.join("&"))?;
        let read = |cursor: String| BASE64.decode(cursor).ok().and_then(|json| PageToken::from_json(&json));
        let after = cursor
            .map(|cursor| read(cursor).ok_or(Problem::bad_request("`cursor` is not the `next` of a page")));
        Ok(Self {
            filter: read_query(&filter.join("&"))?,
            after: after.transpose()?,
            limit: within("limit", limit.unwrap_or(USUAL_PAGE), limits::PAGE)?,
        })
    }
}
