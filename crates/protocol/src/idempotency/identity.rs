//! What a request with a key is stored under, and whether a stored one is the same request from the same caller.
//!
//! A stored fingerprint is `REQUEST.CALLER`, which are two hashes. One that format 1 stored is only `REQUEST`, in the
//! scope of a hash of `Authorization`.

use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri, header};

use super::{Earlier, Rules, caller::Caller, hash};

/// Two callers may well choose the same shorter key. A key of this length is taken to be one request's alone.
pub const UNIQUE_KEY_CHARS: usize = 12;
const HASH_CHARS: usize = 43;

#[derive(Debug, Clone, Default)]
pub struct Identity {
    pub key: String,
    pub scope: String,
    pub fingerprint: String,
    /// The request may not run while this scope has its key.
    pub rival_scope: Option<String>,
    /// Nor while a scope that is `LIKE` this has its key from format 1, or from a request with `scope_header`.
    pub rival_scopes_like: Option<String>,
    format_1: Format1,
}

/// What format 1 would have stored of the request.
#[derive(Debug, Clone, Default)]
struct Format1 {
    scope: String,
    fingerprint: String,
    /// The scope stands for all that is known of the caller.
    names_the_caller: bool,
    is_anonymous: bool,
}

impl Rules {
    /// `namespace` starts each scope, and keeps the keys of different proxies apart.
    pub fn identify(
        &self,
        namespace: &str,
        key: String,
        (method, uri, headers): (&Method, &Uri, &HeaderMap),
        body: &[u8],
    ) -> Identity {
        let scope = |hash: String| format!("{namespace}{hash}");
        let scope_of = |name: &HeaderName| {
            let values = headers.get_all(name).iter().map(HeaderValue::as_bytes);
            scope(hash([name.as_ref()].into_iter().chain(values)))
        };
        let shared_scope = (key.len() >= UNIQUE_KEY_CHARS).then(|| scope(hash([&b"any caller"[..]])));
        let whole_body = fingerprint(method, uri, [body]);
        let request = multipart_parts(headers, body)
            .map_or(whole_body.clone(), |parts| fingerprint(method, uri, parts));
        if let Some(name) = self.scope_header.as_ref().filter(|name| headers.contains_key(*name)) {
            let format_1 = Format1 {
                scope: scope_of(name),
                fingerprint: whole_body,
                names_the_caller: true,
                is_anonymous: false,
            };
            return Identity {
                key,
                scope: format_1.scope.clone(),
                fingerprint: format!("{request}."),
                // The first attempt may be from before `scope_header` was set.
                rival_scope: shared_scope,
                rival_scopes_like: (name != header::AUTHORIZATION).then(|| scope_of(&header::AUTHORIZATION)),
                format_1,
            };
        }
        let caller = Caller::of(headers);
        let format_1 = Format1 {
            scope: scope_of(&header::AUTHORIZATION),
            fingerprint: whole_body,
            names_the_caller: caller.has_only_authorization(),
            is_anonymous: !headers.contains_key(header::AUTHORIZATION),
        };
        Identity {
            key,
            rival_scopes_like: shared_scope.as_ref().map(|_| scope("_".repeat(HASH_CHARS))),
            scope: shared_scope.unwrap_or_else(|| scope(caller.credentials_hash())),
            fingerprint: format!("{request}.{}", caller.whole_hash()),
            rival_scope: Some(format_1.scope.clone()),
            format_1,
        }
    }
}

impl Identity {
    /// What this request is told, given the scope, fingerprint and outcome of one that has its key.
    pub fn judge(&self, scope: &str, fingerprint: &str, outcome: Earlier) -> Earlier {
        let Some((_, caller)) = fingerprint.split_once('.') else {
            return self.format_1.judge(scope, fingerprint, outcome);
        };
        if scope != self.scope || self.fingerprint.split_once('.').is_none_or(|(_, own)| own != caller) {
            Earlier::MaybeAnotherCaller
        } else if fingerprint != self.fingerprint {
            Earlier::Different
        } else {
            outcome
        }
    }
}

impl Format1 {
    fn judge(&self, scope: &str, fingerprint: &str, outcome: Earlier) -> Earlier {
        // Format 1 put every caller who had a cookie, and no `Authorization`, in the anonymous scope.
        let may_be_a_session =
            self.is_anonymous && matches!(&outcome, Earlier::Finished(stored) if stored.sets_a_cookie());
        if scope == self.scope && fingerprint != self.fingerprint {
            Earlier::Different
        } else if scope == self.scope && self.names_the_caller && !may_be_a_session {
            outcome
        } else {
            Earlier::MaybeAnotherCaller
        }
    }
}

fn fingerprint<'a>(method: &'a Method, uri: &'a Uri, body: impl IntoIterator<Item = &'a [u8]>) -> String {
    let head = [method.as_str(), uri.path(), uri.query().unwrap_or_default()];
    hash(head.map(str::as_bytes).into_iter().chain(body))
}

/// All of a multipart body but its boundary, which client libraries draw anew for each attempt.
fn multipart_parts<'a>(headers: &HeaderMap, body: &'a [u8]) -> Option<Vec<&'a [u8]>> {
    // Clients leave out quotes that the grammar demands, so a strict parser would not do.
    let kind = headers.get(header::CONTENT_TYPE)?.to_str().ok()?;
    kind.get(.."multipart/".len()).filter(|start| start.eq_ignore_ascii_case("multipart/"))?;
    let mut parameters = kind.split(';').filter_map(|parameter| parameter.trim().split_once('='));
    let (_, boundary) = parameters.find(|(name, _)| name.eq_ignore_ascii_case("boundary"))?;
    let delimiter = format!("--{}", boundary.trim_matches('"'));
    let mut parts = Vec::new();
    let mut start = 0;
    for at in memchr::memmem::find_iter(body, &delimiter).filter(|&at| at == 0 || body[at - 1] == b'\n') {
        parts.push(&body[start..at]);
        start = at + delimiter.len();
    }
    parts.push(&body[start..]);
    Some(parts)
}

#[cfg(test)]
mod tests {
    use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

    use super::*;
    use crate::idempotency::Stored;

    const UUID: &str = "0b9d7f52-6d0e-4c0a-9a57-3f1b1e0c8d11";

    /// `headers` has one on each line.
    fn identify(key: &str, headers: &str, body: &str) -> Identity {
        let pairs = headers.lines().map(|line| line.split_once(": ").unwrap());
        let headers =
            HeaderMap::from_iter(pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())));
        let rules = Rules { scope_header: Some(HeaderName::from_static("x-scope")), ..Rules::default() };
        rules.identify("", key.into(), (&Method::POST, &Uri::from_static("/a?b"), &headers), body.as_bytes())
    }

    fn told(second: &Identity, scope: &str, fingerprint: &str, headers: &str) -> &'static str {
        let is_found = scope == second.scope
            || second.rival_scope.as_deref() == Some(scope)
            || (second.rival_scopes_like.as_ref().is_some_and(|like| like == scope || like.ends_with("___"))
                && fingerprint.split_once('.').is_none_or(|(_, caller)| caller.is_empty()));
        let stored = Stored { status: 200, headers: Some(headers.into()), body: Default::default() };
        match second.judge(scope, fingerprint, Earlier::Finished(stored)) {
            _ if !is_found => "runs",
            Earlier::Finished(_) => "replay",
            Earlier::Different => "different",
            _ => "refused",
        }
    }

    fn after(first: Identity, second: Identity) -> &'static str {
        told(&second, &first.scope, &first.fingerprint, "[]")
    }

    fn jwt(subject: &str, expires: u32) -> String {
        let claims = BASE64_URL_SAFE_NO_PAD.encode(format!(r#"{{"sub": "{subject}", "exp": {expires}}}"#));
        format!("authorization: Bearer e30.{claims}.c2ln")
    }

    #[test]
    fn an_answer_goes_only_to_the_same_credentials_and_a_retry_never_runs() {
        for (first, second, with_short_key, with_uuid) in [
            ("cookie: session=ana", "cookie: session=bruno", "runs", "refused"),
            ("cookie: session=ana", "", "runs", "refused"),
            ("authorization: Bearer t1", "authorization: Bearer t2", "runs", "refused"),
            ("x-api-key: a", "x-api-key: b", "runs", "refused"),
            ("x-forwarded-user: a", "x-forwarded-user: b", "runs", "refused"),
            ("x-trace-token: a", "x-trace-token: b", "runs", "refused"),
            (&jwt("ana", 1), &jwt("bruno", 1), "runs", "refused"),
            (&jwt("ana", 1), &jwt("ana", 2), "refused", "refused"),
            (
                r#"authorization: Digest username="a", nc=1"#,
                r#"authorization: Digest username="a", nc=2"#,
                "refused",
                "refused",
            ),
            (
                "authorization: Bearer e30.eyJleHAiOjF9.a",
                "authorization: Bearer e30.eyJleHAiOjJ9.b",
                "refused",
                "refused",
            ),
            ("cookie: session=a; access_token=1", "cookie: session=a; access_token=2", "refused", "refused"),
            ("cookie: session=a", "cookie: session=a\nx-user-timezone: UTC", "refused", "refused"),
            ("x-api-key: k\nx-auth-timestamp: 1", "x-api-key: k\nx-auth-timestamp: 2", "refused", "refused"),
            ("cookie: connect.sid=a", "cookie: connect.sid=a; __stripe_sid=2", "replay", "replay"),
            ("sec-client-id: a", "sec-client-id: b", "refused", "refused"),
            ("x-traceable-org: a", "x-traceable-org: b", "refused", "refused"),
            ("x-scope: ana", "", "runs", "refused"),
            ("x-acme: ana", "x-acme: bruno", "refused", "refused"),
            ("cookie: u=ana", "cookie: u=bruno", "refused", "refused"),
            ("host: a.example", "host: b.example", "refused", "refused"),
            ("webhook-signature: a", "", "refused", "refused"),
            ("authorization: app\nx-user: ana", "authorization: app\nx-user: bruno", "refused", "refused"),
            ("cookie: sid=1\nx-csrf-token: a", "cookie: sid=1\nx-csrf-token: b", "refused", "refused"),
            ("cookie: sid=1; a=2; _ga=1", "cookie: a=2\ncookie: sid=1; AWSALB=2", "replay", "replay"),
            ("host: 10.0.0.1:80\nx-request-id: 1", "host: [::1]:81\nx-request-id: 2", "replay", "replay"),
            ("traceparent: 1\nuser-agent: a", "x-stainless-retry-count: 1\naccept: */*", "replay", "replay"),
            ("webhook-signature: a\nwebhook-timestamp: 1", "webhook-signature: b", "replay", "replay"),
            ("x-scope: ana\nauthorization: t1", "x-scope: ana\nauthorization: t2", "replay", "replay"),
            ("x-scope: ana", "x-scope: bruno", "runs", "runs"),
            ("authorization: t1", "x-scope: ana\nauthorization: t2", "runs", "refused"),
        ] {
            let told = ["1", UUID].map(|key| after(identify(key, first, "c"), identify(key, second, "c")));
            assert_eq!(told, [with_short_key, with_uuid], "{first}, and then {second}");
        }
    }

    #[test]
    fn a_multipart_body_is_the_same_under_any_boundary() {
        let upload = |boundary: &str, file: &str| {
            let body = format!(
                "--{boundary}\r\nContent-Disposition: form-data; name=f\r\n\r\n{file}\r\n--{boundary}--\r\n"
            );
            identify(
                "1",
                &format!("content-type: Multipart/Form-Data; type=a/b; Boundary={boundary} ; a=b"),
                &body,
            )
        };
        assert_eq!(after(upload("a", "1--a"), upload("==b=C d", "1--a")), "replay");
        assert_eq!(after(upload("a", "1--a"), upload("b", "1--b")), "different");
    }

    #[test]
    fn a_key_of_format_1_still_stops_a_repeat() {
        let first = identify("1", "authorization: t1", "c").format_1;
        assert_eq!(first.fingerprint, "1tw3nhffKi-qPVvJqFVBtT5BFMdm5zVYwmOkzOmr2XA");
        for (first, key, second, body, answer, expected) in [
            ("authorization: t1", "1", "authorization: t1", "c", "[]", "replay"),
            ("authorization: t1", "1", "authorization: t1", "d", "[]", "different"),
            ("authorization: t1", "1", "authorization: t2", "c", "[]", "runs"),
            ("authorization: t1", UUID, "authorization: t2", "c", "[]", "refused"),
            ("cookie: session=ana", "1", "cookie: session=bruno", "c", "[]", "refused"),
            ("cookie: session=ana", "1", "", "c", r#"[["set-cookie", "s"]]"#, "refused"),
            ("authorization: t1", UUID, "x-scope: ana\nauthorization: t1", "c", "[]", "refused"),
            ("x-scope: ana", UUID, "x-scope: ana\ncookie: a=b", "c", "[]", "replay"),
        ] {
            let Format1 { scope, fingerprint, .. } = identify(key, first, "c").format_1;
            assert_eq!(
                told(&identify(key, second, body), &scope, &fingerprint, answer),
                expected,
                "{second}"
            );
        }
    }
}
