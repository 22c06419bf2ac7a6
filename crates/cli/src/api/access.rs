//! Who may call the API.

use std::net::IpAddr;

use axum::{
    extract::{Request, State},
    http::{HeaderMap, StatusCode, header, uri::Authority},
    middleware::Next,
    response::Response,
};
use estorno_core::config::Config;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::problem::Problem;

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// There is no token, and the request is from this machine.
    Local,
    Full,
    ReadOnly,
}

/// Hashes, so that comparing one with a guess does not even tell its length.
#[derive(Clone, Copy)]
pub struct Tokens {
    full: Option<[u8; 32]>,
    read_only: Option<[u8; 32]>,
}

impl From<&Config> for Tokens {
    fn from(config: &Config) -> Self {
        let hash = |token: &Option<String>| token.as_ref().map(|token| Sha256::digest(token).into());
        Self { full: hash(&config.token), read_only: hash(&config.read_token) }
    }
}

impl Tokens {
    pub fn judge(&self, request: &Request) -> Result<Access, Problem> {
        let sent = Sha256::digest(bearer(request.headers()).unwrap_or_default());
        let [may_write, may_read] =
            [self.full, self.read_only].map(|token| token.is_some_and(|token| token.ct_eq(&sent[..]).into()));
        let (status, detail) = match self.full {
            None if is_local(request.headers()) => return Ok(Access::Local),
            None => (
                StatusCode::FORBIDDEN,
                "without a `token`, the API answers only to a loopback Host, and to no other site's page",
            ),
            Some(_) if may_write => return Ok(Access::Full),
            Some(_) if may_read && request.method().is_safe() => return Ok(Access::ReadOnly),
            Some(_) if may_read => (StatusCode::FORBIDDEN, "this is the `read_token`, which can only GET"),
            Some(_) => {
                (StatusCode::UNAUTHORIZED, "send the configured token as `Authorization: Bearer TOKEN`")
            }
        };
        Err(Problem::new(status, detail))
    }
}

pub async fn check(State(tokens): State<Tokens>, request: Request, next: Next) -> Result<Response, Problem> {
    tokens.judge(&request)?;
    Ok(next.run(request).await)
}

fn bearer(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.as_bytes().split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then_some(token)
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
