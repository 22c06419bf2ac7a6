//! `[[proxy]]`.

use std::{net::SocketAddr, time::Duration};

use bytesize::ByteSize;
use estorno_protocol::idempotency::{DEFAULT_REQUEST_BYTES, Rules};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Reader, parse_address};
use crate::{
    error::Result,
    invalid, limits,
    schema::DurationText,
    source::Problem,
    spanned::{Spanned, Text},
    text::parse_name,
};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ProxyTable {
    /// Proxies of one name share their keys
    name: Option<Text>,
    /// Its address
    listen: Text,
    /// The service's URL
    upstream: Text,
    /// Answers 400 to a request with no key
    #[serde(default)]
    require_key: bool,
    /// The header that tells callers apart. Default: Authorization
    scope_header: Option<Text>,
    /// Statuses that mean nothing ran
    #[schemars(inner(range(min = 300, max = 599)))]
    release_on: Option<Spanned<Vec<u16>>>,
    /// Default: hold
    #[serde(default)]
    on_unknown: OnUnknown,
    /// For the upstream's answer
    #[schemars(with = "Option<DurationText>")]
    timeout: Option<Text>,
    /// A size, such as 1MiB
    max_body: Option<Text>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnUnknown {
    #[default]
    Hold,
    Retry,
}

#[derive(Clone)]
pub struct Proxy {
    /// Proxies of one name share their keys. Addresses would not do, since they differ from node to node.
    pub name: String,
    pub listen: SocketAddr,
    pub upstream: url::Url,
    pub rules: Rules,
    /// `None` is the default, which also reads `Retry-After`.
    pub release_on: Option<Vec<u16>>,
    pub on_unknown: OnUnknown,
    pub timeout: Duration,
}

impl ProxyTable {
    /// `place` counts the file's proxies from 1.
    pub(super) fn read(&self, reader: Reader, place: usize) -> Result<Proxy, Problem> {
        let source = reader.source;
        let name = reader.optional(&self.name, |name| parse_name("proxy", &name))?;
        let scope_header = reader.optional(&self.scope_header, |name| {
            name.parse().map_err(|_| invalid!("`{name}` is not a valid header name"))
        })?;
        let release_on = source.read_optional(&self.release_on, |statuses| {
            let are_failures = statuses.iter().all(|status| (300..600).contains(status));
            are_failures
                .then(|| statuses.clone())
                .ok_or_else(|| invalid!("`release_on` takes statuses from 300 to 599"))
        })?;
        let max_body = reader.optional(&self.max_body, |size| match size.parse::<ByteSize>() {
            Ok(ByteSize(bytes)) if (1..=limits::PROXY_BODY_BYTES as u64).contains(&bytes) => {
                Ok(bytes as usize)
            }
            _ => Err(invalid!(
                "`max_body` is a size of up to {}MiB, such as \"1MiB\"",
                limits::PROXY_BODY_BYTES >> 20
            )),
        })?;
        let max_body = max_body.unwrap_or(DEFAULT_REQUEST_BYTES);
        Ok(Proxy {
            name: name.unwrap_or_else(|| place.to_string()),
            listen: reader.read(&self.listen, |text| parse_address(&text))?,
            upstream: reader.read(&self.upstream, |text| parse_upstream(&text))?,
            rules: Rules { require_key: self.require_key, scope_header, max_body },
            release_on,
            on_unknown: self.on_unknown,
            timeout: reader.duration(&self.timeout)?.unwrap_or(Duration::from_secs(60)),
        })
    }
}

fn parse_upstream(text: &str) -> Result<url::Url> {
    let is_origin = |url: &url::Url| {
        matches!(url.scheme(), "http" | "https") && url.as_str() == url.origin().ascii_serialization() + "/"
    };
    let shape =
        "`upstream` is a scheme, a host and a port, such as \"http://127.0.0.1:3000\", with no path or user";
    text.parse().ok().filter(is_origin).ok_or_else(|| invalid!("{shape}"))
}
