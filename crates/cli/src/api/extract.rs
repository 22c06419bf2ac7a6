//! Paths, queries and bodies, refused as problems; and lists in pages.

use std::error::Error;

use axum::{
    body::Bytes,
    extract::{FromRequest, FromRequestParts, Path, Query, Request, rejection::QueryRejection},
    http::{Uri, request::Parts},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use estorno_core::limits;
use estorno_store::{Bookmark, Listed};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use utoipa::{IntoParams, ToSchema};

use super::problem::Problem;

const USUAL_PAGE: usize = 100;

/// Postgres takes no NUL in text, and no name or id has one.
fn refuse_nul(has_one: bool) -> Result<(), Problem> {
    if has_one {
        Err(Problem::bad_request("names, ids and filters cannot have a NUL character"))
    } else {
        Ok(())
    }
}

fn read_query<T: DeserializeOwned>(query: &str) -> Result<T, Problem> {
    refuse_nul(query.contains("%00"))?;
    let uri = Uri::try_from(format!("/?{query}")).map_err(Problem::bad_request)?;
    let invalid = |error: QueryRejection| {
        Problem::bad_request(format!("the query is invalid: {}", error.source().unwrap_or(&error)))
    };
    Ok(Query::try_from_uri(&uri).map_err(invalid)?.0)
}

pub struct Named<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Named<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        refuse_nul(parts.uri.path().contains("%00"))?;
        Ok(Self(Path::from_request_parts(parts, state).await.map_err(Problem::bad_request)?.0))
    }
}

pub struct Asked<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Asked<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        read_query(parts.uri.query().unwrap_or_default()).map(Self)
    }
}

/// A JSON object, whatever the request's `Content-Type`.
pub struct Sent<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Sent<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> Result<Self, Problem> {
        let body = Bytes::from_request(request, state).await.map_err(Problem::bad_request)?;
        refuse_nul(String::from_utf8_lossy(&body).replace(r"\\", "").contains(r"\u0000"))?;
        read_object(&body).map(Self)
    }
}

/// Serde would also take a list, as the fields in their order.
pub fn read_object<T: DeserializeOwned>(body: &[u8]) -> Result<T, Problem> {
    if !body.trim_ascii_start().starts_with(b"{") {
        return Err(Problem::bad_request("the body is invalid: it must be a JSON object"));
    }
    serde_json::from_slice(body)
        .map_err(|error| Problem::bad_request(format!("the body is invalid: {error}")))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The most items in this page.
    #[param(minimum = 1, maximum = 1000, default = 100)]
    limit: Option<usize>,
    /// The `next` of the page before.
    cursor: Option<String>,
}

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
    after: Option<Bookmark>,
    limit: usize,
}

impl<F> Listing<F> {
    pub fn is_later(&self) -> bool {
        self.after.is_some()
    }

    /// `find` takes where to go on, and how many rows to find.
    pub async fn page<T: Listed, E, R>(
        &self,
        find: impl FnOnce(Option<Bookmark>, usize) -> R,
    ) -> Result<Page<T>, E>
    where
        R: Future<Output = Result<Vec<T>, E>>,
    {
        let mut items = find(self.after.clone(), self.limit + 1).await?;
        let last = items.get(self.limit).map(|_| items[self.limit - 1].bookmark());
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
        let read = |cursor: String| BASE64.decode(cursor).ok().and_then(|json| Bookmark::from_json(&json));
        let after = cursor
            .map(|cursor| read(cursor).ok_or(Problem::bad_request("`cursor` is not the `next` of a page")));
        Ok(Self {
            filter: read_query(&filter.join("&"))?,
            after: after.transpose()?,
            limit: within("limit", limit.unwrap_or(USUAL_PAGE), limits::PAGE)?,
        })
    }
}

pub fn within(name: &str, value: usize, most: usize) -> Result<usize, Problem> {
    if (1..=most).contains(&value) {
        Ok(value)
    } else {
        Err(Problem::bad_request(format!("`{name}` must be from 1 to {most}")))
    }
}
