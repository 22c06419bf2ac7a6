//! Who sent a request, as far as its headers tell.
//!
//! Any header may be a credential, so each one counts unless it is known to say nothing of the caller.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::{HeaderMap, header, uri::Authority};

use super::hash;

/// Headers that clients, tracers and gateways add, and may change on a retry.
const INCIDENTAL_HEADERS: &str = "b3 baggage cache-control cdn-loop cf-connecting-ip cf-ipcountry cf-ray cf-visitor \
    connection date digest dnt expect forwarded idempotency-key keep-alive newrelic origin postman-token pragma prefer \
    priority proxy-connection referer te trailer transfer-encoding true-client-ip upgrade-insecure-requests user-agent \
    via webhook-id x-amz-cf-id x-azure-ref x-forwarded-for x-forwarded-port x-forwarded-proto x-forwarded-scheme \
    x-forwarded-server x-forwarded-ssl x-real-ip x-request-start x-requested-with";
/// These make a name incidental only if it has none of [`CREDENTIAL_PARTS`].
const INCIDENTAL_STARTS: &str = "accept amz-sdk- cloudfront- content-digest content-encoding content-language content-length \
    content-md5 content-type if- saga- sec-ch- sec-fetch- sec-gpc sentry-trace x-b3- x-datadog- x-envoy-decorator \
    x-envoy-external x-envoy-internal x-envoy-original-path x-stainless-";
const INCIDENTAL_PARTS: &str = "attempt correlation deadline request-id requestid retry timeout timestamp trace-context trace-id traceid traceparent tracestate";
/// Of analytics, fraud checks and load balancers.
const INCIDENTAL_COOKIE_STARTS: &str = "__cf_bm __stripe_ __utm _fbp _ga_ _gat_ _gcl_ _hj _uet awsalb";
const INCIDENTAL_COOKIES: &str = "_ga _gat _gid";

const CREDENTIAL_PARTS: &str = "account auth cert credential customer email identity jwt key login pass principal secret sess sid tenant token user";
/// The ends of the names that surely tell callers apart, from the most lasting down. Only the first kind that a
/// request has is used for that, since one beside it may change by itself.
const CREDENTIAL_ENDS: [&str; 4] = [
    "authorization",
    "api-key api_key apikey sessid session session-id session_id sessionid",
    "auth cert credential jwt key password secret sid token",
    "account account-id customer customer-id email principal tenant tenant-id user user-id user_id username",
];
/// One caller may send another of these with each attempt.
const PASSING_PARTS: &str = "captcha csrf idempotency nonce signature xsrf";
/// The claims of a JWT that may name its caller.
const SUBJECT_CLAIMS: [&str; 6] = ["sub", "user_id", "userId", "uid", "email", "client_id"];

fn is_among(name: &str, words: &str, fits: fn(&str, &str) -> bool) -> bool {
    words.split_ascii_whitespace().any(|word| fits(name, word))
}

fn is_credential(name: &str) -> bool {
    let has_any = |words| is_among(name, words, |name, word| name.contains(word));
    has_any(CREDENTIAL_PARTS) && !has_any(PASSING_PARTS)
}

fn credential_rank(name: &str) -> Option<usize> {
    let rank = CREDENTIAL_ENDS.iter().position(|ends| is_among(name, ends, |name, end| name.ends_with(end)));
    rank.filter(|_| is_credential(name))
}

fn is_incidental_header(name: &str) -> bool {
    is_among(name, INCIDENTAL_HEADERS, str::eq)
        || ((is_among(name, INCIDENTAL_STARTS, |name, start| name.starts_with(start))
            || is_among(name, INCIDENTAL_PARTS, |name, part| name.contains(part)))
            && !is_credential(name))
}

fn is_incidental_cookie(name: &str) -> bool {
    is_among(name, INCIDENTAL_COOKIES, str::eq)
        || is_among(name, INCIDENTAL_COOKIE_STARTS, |name, start| name.starts_with(start))
}

/// Where a credential stands.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Carrier {
    Authorization,
    Header,
    Cookie,
}

/// The headers and cookies that may stand for the caller, in order. Names are in lower case.
pub(super) struct Caller<'a>(Vec<(Carrier, String, &'a [u8])>);

impl<'a> Caller<'a> {
    pub fn of(headers: &'a HeaderMap) -> Self {
        let mut marks = Vec::new();
        for (name, value) in headers {
            let mut add = |carrier, value| marks.push((carrier, name.to_string(), value));
            match name.as_str() {
                "authorization" => add(Carrier::Authorization, value.as_bytes()),
                "cookie" => marks.extend(cookies(value.as_bytes())),
                "host" => site(value.as_bytes()).into_iter().for_each(|site| add(Carrier::Header, site)),
                // Estorno's own routes and sagas sign each attempt anew.
                "webhook-signature" => add(Carrier::Header, b""),
                name if is_incidental_header(name) => {}
                _ => add(Carrier::Header, value.as_bytes()),
            }
        }
        marks.sort_by(|one, other| (one.0, &one.1).cmp(&(other.0, &other.1)));
        Self(marks)
    }

    /// Requests that agree on this are from one caller.
    pub fn whole_hash(&self) -> String {
        hash(self.0.iter().flat_map(|(carrier, name, value)| [carrier.label(), name.as_bytes(), value]))
    }

    /// Requests that differ in this are from two callers, unless one has refreshed a token that names no subject.
    pub fn credentials_hash(&self) -> String {
        let kind = |(carrier, name, _): &(Carrier, String, &[u8])| Some((credential_rank(name)?, *carrier));
        let first_kind = self.0.iter().filter_map(kind).min();
        let chosen = self.0.iter().filter(|mark| first_kind.is_some() && kind(mark) == first_kind);
        let parts = chosen.flat_map(|(carrier, name, value)| {
            [carrier.label().into(), name.as_bytes().into(), subject(value).unwrap_or_else(|| value.to_vec())]
        });
        hash(
            [&b"credentials"[..]]
                .into_iter()
                .chain(Vec::<Vec<u8>>::from_iter(parts).iter().map(Vec::as_slice)),
        )
    }

    /// Whether it has no more than format 1 recorded of a caller.
    pub fn has_only_authorization(&self) -> bool {
        let is_own =
            |name: &str| name == header::HOST || name == "webhook-signature" || name.starts_with("ce-");
        self.0.iter().all(|(carrier, name, _)| match carrier {
            Carrier::Authorization => true,
            Carrier::Header => is_own(name),
            Carrier::Cookie => false,
        })
    }
}

impl Carrier {
    fn label(self) -> &'static [u8] {
        if self == Self::Cookie { b"cookie" } else { b"header" }
    }
}

fn cookies(header: &[u8]) -> impl Iterator<Item = (Carrier, String, &[u8])> {
    header.split(|&byte| byte == b';').map(<[u8]>::trim_ascii).filter_map(|cookie| {
        let name = String::from_utf8_lossy(cookie.split(|&byte| byte == b'=').next()?).to_lowercase();
        (!cookie.is_empty() && !is_incidental_cookie(&name)).then_some((Carrier::Cookie, name, cookie))
    })
}

/// A domain may choose the tenant. An address, a port or a name with no dot only chooses the node.
fn site(host: &[u8]) -> Option<&[u8]> {
    let Ok(authority) = Authority::try_from(host) else { return Some(host) };
    let name = authority.host();
    let is_address =
        !name.contains('.') || name.starts_with('[') || name.parse::<std::net::Ipv4Addr>().is_ok();
    host.get(..name.len()).filter(|_| !is_address)
}

/// The issuer and subject of a JWT, which a refresh keeps. Nothing verifies them, so they can only cause a refusal.
fn subject(credential: &[u8]) -> Option<Vec<u8>> {
    // A list of parameters, as in Digest or AWS's signatures, is made anew for each attempt.
    if credential.contains(&b',') && credential.contains(&b' ') {
        return Some(Vec::new());
    }
    let mut parts = credential.rsplit(|&byte| byte == b'.');
    let claims = BASE64_URL_SAFE_NO_PAD.decode(parts.nth(1)?).ok()?;
    let claims: serde_json::Value = serde_json::from_slice(&claims).ok()?;
    let subject = SUBJECT_CLAIMS.into_iter().find_map(|name| claims.get(name));
    Some(format!("{} {}", claims["iss"], subject.unwrap_or_default()).into())
}
