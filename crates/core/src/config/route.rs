//! `[[route]]`.

use std::time::Duration;

use estorno_protocol::signature::SigningKey;
use jiff::Timestamp;
use serde::Deserialize;
use toml::Spanned;

use super::{Reader, Text};
use crate::{
    environment::Unresolved,
    event::Event,
    expression::Expression,
    limits,
    retry::Retry,
    source::{Problem, RetryTable},
    template::{HeaderTable, Template, is_framing_header, read_headers},
    text::check_name,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RouteTable {
    pub name: Text,
    topics: Option<Spanned<Vec<String>>>,
    to: Text,
    secret: Option<Text>,
    start: Option<Spanned<toml::Value>>,
    #[serde(default)]
    retry: RetryTable,
    timeout: Option<Text>,
    concurrency: Option<Spanned<usize>>,
    saga_id: Option<Text>,
    #[serde(default)]
    headers: HeaderTable,
}

pub struct Route {
    pub name: String,
    /// Patterns in which `*` is any run of characters.
    pub topics: Vec<String>,
    pub to: Destination,
    pub start: Option<Start>,
    pub retry: Retry,
    pub timeout: Duration,
    pub concurrency: usize,
    pub headers: Vec<(String, Template)>,
    /// The variables that its settings name, whose values must stay out of errors.
    pub variables: Vec<String>,
}

pub enum Destination {
    Http { url: url::Url, signing_key: Option<SigningKey> },
    Stdout,
    Saga { name: String, id: Option<Expression> },
}

/// Where a route that the database does not know yet begins.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Earliest,
    Now,
    At(Timestamp),
}

impl RouteTable {
    pub(super) fn read(&self, reader: Reader) -> Result<Route, Problem> {
        let source = reader.source;
        source.read(&self.name, |name| check_name("route", name))?;
        source.read_optional(&self.retry.within, |_| {
            Err::<(), _>("`within` is for saga steps only".to_owned())
        })?;
        let concurrency = source.read_optional(&self.concurrency, |&concurrency| match concurrency {
            1..=limits::ROUTE_CONCURRENCY => Ok(concurrency),
            _ => Err(format!("`concurrency` must be from 1 to {}", limits::ROUTE_CONCURRENCY)),
        })?;
        let reserved = |name: &str| is_framing_header(name) || name == "idempotency-key";
        let headers = read_headers(source, &self.headers, reserved)?;
        for (value, (_, template)) in self.headers.values().zip(&headers) {
            reader.read(value, |_| {
                template.expressions().try_for_each(|each| each.check_names(&Event::NAMES))
            })?;
        }
        let settings = self.headers.values().chain([&self.to]).chain(&self.secret);
        let settings: Vec<_> = settings.filter_map(|text| Unresolved::parse(text.get_ref()).ok()).collect();
        Ok(Route {
            name: self.name.get_ref().clone(),
            topics: source
                .read_optional(&self.topics, |topics| check_topics(topics))?
                .unwrap_or(vec!["*".into()]),
            to: self.destination(reader)?,
            start: source.read_optional(&self.start, parse_start)?,
            retry: self.retry.read(source, Retry::ROUTE)?,
            timeout: source.duration(&self.timeout)?.unwrap_or(Duration::from_secs(10)),
            concurrency: concurrency.unwrap_or(32),
            variables: settings.iter().flat_map(Unresolved::variables).map(str::to_owned).collect(),
            headers,
        })
    }

    fn destination(&self, reader: Reader) -> Result<Destination, Problem> {
        let signing_key = reader.optional(&self.secret, |secret| SigningKey::parse(&secret))?;
        let id = reader.source.read_optional(&self.saga_id, |id| {
            Expression::parse(id).and_then(|id| id.check_names(&Event::NAMES).map(|()| id))
        })?;
        let destination = reader.read(&self.to, |to| match to.split_once(':') {
            _ if to.contains("{{") => Err("`to` takes no `{{ }}`: put the value in `headers`".to_owned()),
            Some(("stdout", "")) => Ok(Destination::Stdout),
            Some(("saga", name)) => {
                check_name("saga", name).map(|()| Destination::Saga { name: name.into(), id })
            }
            Some(("http" | "https", _)) => match url::Url::parse(&to) {
                Ok(url) => Ok(Destination::Http { url, signing_key }),
                Err(error) => Err(format!("invalid URL: {error}")),
            },
            _ => Err("`to` must be http://…, https://…, stdout: or saga:NAME".to_owned()),
        })?;
        let is_saga = matches!(destination, Destination::Saga { .. });
        let misplaced = [
            (
                self.secret.as_ref(),
                matches!(destination, Destination::Http { .. }),
                "`secret` signs HTTP calls only",
            ),
            (self.saga_id.as_ref(), is_saga, "`saga_id` needs `to = \"saga:NAME\"`"),
            (self.headers.values().next(), !is_saga, "a saga takes no `headers`"),
        ];
        match misplaced
            .into_iter()
            .find_map(|(value, fits, message)| Some((value.filter(|_| !fits)?, message)))
        {
            Some((value, message)) => Err(reader.source.problem_at(value.span(), message)),
            None => Ok(destination),
        }
    }
}

fn check_topics(topics: &[String]) -> Result<Vec<String>, String> {
    let unusable = |topic: &String| {
        topic.is_empty() || topic.len() > limits::ATTRIBUTE_BYTES || topic.contains(char::is_control)
    };
    if !(1..=limits::ROUTE_TOPICS).contains(&topics.len()) {
        Err(format!(
            "`topics` needs 1 to {} patterns; leave it out to match every topic",
            limits::ROUTE_TOPICS
        ))
    } else if topics.iter().any(unusable) {
        Err(format!("a topic has 1 to {} bytes and no control characters", limits::ATTRIBUTE_BYTES))
    } else {
        Ok(topics.to_vec())
    }
}

fn parse_start(value: &toml::Value) -> Result<Start, String> {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    match text.as_str() {
        "earliest" => Ok(Start::Earliest),
        "now" => Ok(Start::Now),
        time => time.parse().map(Start::At).map_err(|_| {
            "`start` is \"earliest\", \"now\" or a time such as \"2026-01-31T00:00:00Z\"".to_owned()
        }),
    }
}
