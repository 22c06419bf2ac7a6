//! Paths, queries and bodies, refused as problems.

use std::error::Error;

use axum::{
    body::Bytes,
    extract::{FromRequest, FromRequestParts, Path, Query, Request, rejection::QueryRejection},
    http::{Uri, request::Parts},
};
use serde::de::DeserializeOwned;

use super::problem::Problem;

/// Postgres takes no NUL in text, and no name or id has one.
fn refuse_nul(has_one: bool) -> Result<(), Problem> {
    if has_one {
        Err(Problem::bad_request("names, ids and filters cannot have a NUL character"))
    } else {
        Ok(())
    }
}

pub(super) fn read_query<T: DeserializeOwned>(query: &str) -> Result<T, Problem> {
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

pub fn within(name: &str, value: usize, most: usize) -> Result<usize, Problem> {
    if (1..=most).contains(&value) {
        Ok(value)
    } else {
        Err(Problem::bad_request(format!("`{name}` must be from 1 to {most}")))
    }
}
