//! A saga file.

use std::{fmt, time::Duration};

use http::Method;
use serde::{Deserialize, Deserializer, de};
use sha2::{Digest, Sha256};
use toml::Spanned;

use super::lint;
use crate::{
    environment::{Piece, Unresolved},
    expression::Expression,
    retry::Retry,
    source::{Problem, RetryTable, Source},
    template::{HeaderTable, Template, is_framing_header, read_headers},
};

type Text = Spanned<String>;

#[derive(Debug)]
pub struct Definition {
    /// Identifies `text`, which is stored so that a saga ends on the definition that it began with.
    pub hash: String,
    pub text: String,
    pub deadline: Option<Duration>,
    pub steps: Vec<Step>,
}

#[derive(Debug)]
pub struct Step {
    pub name: String,
    /// Where its name stands in the file.
    pub(super) span: std::ops::Range<usize>,
    pub(super) when: Option<Expression>,
    pub(super) action: Endpoint,
    pub(super) compensate: Option<Endpoint>,
    pub(super) refused_on: Vec<u16>,
    pub(super) refusal_is_final: bool,
    pub(super) read_only: bool,
    pub(super) pivot: bool,
    pub(super) timeout: Duration,
    pub(super) retry: Retry,
    pub(super) within: Option<Duration>,
    /// The variable that holds the secret which signs its calls.
    pub(super) secret: Option<String>,
}

#[derive(Debug)]
pub(super) struct Endpoint {
    pub span: std::ops::Range<usize>,
    pub method: Method,
    pub url: Template,
    pub headers: Vec<(String, Template)>,
    pub body: Body,
    pub done_when: Option<Expression>,
    pub refused_when: Option<Expression>,
}

#[derive(Debug)]
pub(super) enum Body {
    None,
    Input,
    Json(Expression),
    Form(Expression),
}

impl Definition {
    /// Reads a file that a user wrote, and refuses one that breaks a rule.
    pub fn parse(source: Source) -> Result<Self, Problem> {
        let definition = Self::parse_pinned(source)?;
        lint::check(&definition, source)?;
        Ok(definition)
    }

    /// Reads a stored definition. It skips the rules, which may have grown stricter since its sagas began.
    pub fn parse_pinned(source: Source) -> Result<Self, Problem> {
        let file: File = source.parse()?;
        Ok(Self {
            hash: Sha256::digest(source.text).iter().take(16).map(|byte| format!("{byte:02x}")).collect(),
            text: source.text.to_owned(),
            deadline: source.duration(&file.deadline)?,
            steps: file.step.iter().map(|step| step.read(source, &file.secret)).collect::<Result<_, _>>()?,
        })
    }

    pub(super) fn pivot(&self) -> Option<usize> {
        self.steps.iter().position(|step| step.pivot)
    }
}

impl Endpoint {
    pub fn templates(&self) -> impl Iterator<Item = &Template> {
        std::iter::once(&self.url).chain(self.headers.iter().map(|(_, value)| value))
    }

    pub fn body_expression(&self) -> Option<&Expression> {
        match &self.body {
            Body::Json(expression) | Body::Form(expression) => Some(expression),
            Body::None | Body::Input => None,
        }
    }

    pub fn variables(&self) -> impl Iterator<Item = &str> {
        let in_body = self.body_expression().into_iter().flat_map(Expression::variables);
        self.templates().flat_map(Template::variables).chain(in_body)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    deadline: Option<Text>,
    secret: Option<Text>,
    #[serde(default)]
    step: Vec<StepTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StepTable {
    name: Text,
    when: Option<Text>,
    action: Spanned<UrlOrTable>,
    secret: Option<Text>,
    compensate: Option<Spanned<UrlOrTable>>,
    refused_on: Option<Spanned<Vec<u16>>>,
    #[serde(default)]
    refusal_is_final: bool,
    #[serde(default)]
    read_only: bool,
    #[serde(default)]
    pivot: bool,
    timeout: Option<Text>,
    #[serde(default)]
    retry: RetryTable,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct EndpointTable {
    url: Text,
    method: Option<Text>,
    #[serde(default)]
    headers: HeaderTable,
    body: Option<Text>,
    form: Option<Text>,
    done_when: Option<Text>,
    refused_when: Option<Text>,
}

enum UrlOrTable {
    Url(String),
    Table(Box<EndpointTable>),
}

/// Written out because `#[serde(untagged)]` would lose the lines and the unknown keys of a table.
impl<'de> Deserialize<'de> for UrlOrTable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;
        impl<'de> de::Visitor<'de> for Visitor {
            type Value = UrlOrTable;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a URL, or a table with `url`")
            }

            fn visit_str<E>(self, url: &str) -> Result<UrlOrTable, E> {
                Ok(UrlOrTable::Url(url.to_owned()))
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<UrlOrTable, A::Error> {
                Deserialize::deserialize(de::value::MapAccessDeserializer::new(map)).map(UrlOrTable::Table)
            }
        }
        deserializer.deserialize_any(Visitor)
    }
}

impl StepTable {
    fn read(&self, source: Source, shared_secret: &Option<Text>) -> Result<Step, Problem> {
        let secret = if self.secret.is_some() { &self.secret } else { shared_secret };
        let secret = source.read_optional(secret, |text| match &Unresolved::parse(text)?.0[..] {
  [Piece::Variable { variable }] => Ok(variable.clone()),
  _ => Err("a saga's file is stored in the database, so `secret` must be a variable such as \"${SECRET}\"".to_owned()),
})?;
        let refused_on = source.read_optional(&self.refused_on, |statuses| {
            if statuses.iter().all(|status| (300..600).contains(status)) {
                Ok(statuses.clone())
            } else {
                Err("`refused_on` takes statuses from 300 to 599; for a 2xx use `refused_when`".to_owned())
            }
        })?;
        Ok(Step {
            name: self.name.get_ref().clone(),
            span: self.name.span(),
            when: source.read_optional(&self.when, |when| Expression::parse(when))?,
            action: read_endpoint(&self.action, source)?,
            compensate: self
                .compensate
                .as_ref()
                .map(|endpoint| read_endpoint(endpoint, source))
                .transpose()?,
            refused_on: refused_on.unwrap_or(vec![400, 402, 422]),
            refusal_is_final: self.refusal_is_final,
            read_only: self.read_only,
            pivot: self.pivot,
            timeout: source.duration(&self.timeout)?.unwrap_or(Duration::from_secs(10)),
            retry: self.retry.read(source, Retry::STEP)?,
            within: source.duration(&self.retry.within)?,
            secret,
        })
    }
}

fn read_endpoint(endpoint: &Spanned<UrlOrTable>, source: Source) -> Result<Endpoint, Problem> {
    let span = endpoint.span();
    let table = match endpoint.get_ref() {
        UrlOrTable::Table(table) => table,
        UrlOrTable::Url(url) => {
            return Ok(Endpoint {
                url: source.read(endpoint, |_| Template::parse_url(url))?,
                span,
                method: Method::POST,
                headers: Vec::new(),
                body: Body::Input,
                done_when: None,
                refused_when: None,
            });
        }
    };
    let method = source.read_optional(&table.method, |method| {
        let known = [Method::POST, Method::PUT, Method::PATCH, Method::DELETE, Method::GET];
        let found = known.into_iter().find(|known| known.as_str().eq_ignore_ascii_case(method));
        found.ok_or_else(|| "`method` is POST, PUT, PATCH, DELETE or GET".to_owned())
    })?;
    let method = method.unwrap_or(Method::POST);
    let body_expression = |text| source.read(text, |text: &String| Expression::parse_with_variables(text));
    let body = match (&table.body, &table.form) {
        (Some(_), Some(form)) => return Err(source.problem_at(form.span(), "set `body` or `form`, not both")),
        (Some(body), None) => Body::Json(body_expression(body)?),
        (None, Some(form)) => Body::Form(body_expression(form)?),
        (None, None) if method == Method::GET => Body::None,
        (None, None) => Body::Input,
    };
    let reserved =
        |name: &str| is_framing_header(name) || name.starts_with("saga-") || name == "idempotency-key";
    Ok(Endpoint {
        span,
        method,
        url: source.read(&table.url, |url| Template::parse_url(url))?,
        headers: read_headers(source, &table.headers, reserved)?,
        body,
        done_when: source.read_optional(&table.done_when, |text| Expression::parse(text))?,
        refused_when: source.read_optional(&table.refused_when, |text| Expression::parse(text))?,
    })
}
