//! Who may call the API.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, StatusCode, header, uri::Authority},
    middleware::Next,
    response::Response,
};
use subtle::ConstantTimeEq;

use super::problem::Problem;

pub async fn check(
    State(token): State<Option<Arc<str>>>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    match token {
        Some(token) if !has_token(request.headers(), &token) => Err(Problem::new(
            StatusCode::UNAUTHORIZED,
            "send the configured token as `Authorization: Bearer TOKEN`",
        )),
        None if !is_local(request.headers()) => Err(Problem::new(
            StatusCode::FORBIDDEN,
            "without a `token`, the API answers only to a loopback Host, and to no other site's page",
        )),
        _ => Ok(next.run(request).await),
    }
}

fn has_token(headers: &HeaderMap, token: &str) -> bool {
    let sent = headers
        .get(header::AUTHORIZATION)
        .and_then(|value| value.as_bytes().split_at_checked("Bearer ".len()));
    sent.is_some_and(|(scheme, sent)| {
        scheme.eq_ignore_ascii_case(b"Bearer ") && sent.ct_eq(token.as_bytes()).into()
    })
}

/// A page in the operator's browser can reach loopback too, directly or by rebinding its own name to it.
fn is_local(headers: &HeaderMap) -> bool {
    let Some(host) = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok())
    else {
        return false;
    };
    let name = host.host().trim_matches(['[', ']']);
    let is_loopback = name.eq_ignore_ascii_case("localhost")
        || name.parse().is_ok_and(|address: IpAddr| address.is_loopback());
    is_loopback && headers.get(header::ORIGIN).is_none_or(|origin| *origin == format!("http://{host}"))
}
