//! An `action` or a `compensate`: where the call goes, what it carries, and how its answer is read.

use std::{fmt, ops::Range, time::Duration};

use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};

use crate::{
    error::Result,
    event::check_attribute,
    expression::Expression,
    invalid,
    schema::DurationText,
    source::{Problem, Source, span},
    spanned::{Spanned, Text},
    template::{HeaderTable, Template, is_framing_header, read_headers},
};

#[derive(Debug)]
pub(crate) struct Endpoint {
    pub span: Range<usize>,
    pub target: Target,
    pub headers: Vec<(String, Template)>,
    pub body: Body,
    pub done_when: Option<Expression>,
    pub refused_when: Option<Expression>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Target {
    Http { method: Method, url: Template, callback: Option<Duration> },
    Message { topic: String, kind: Option<String>, key: Option<Template> },
    Function(String),
}

#[derive(Debug, PartialEq)]
pub(crate) enum Body {
    None,
    /// Or the item, in a step with `for_each`.
    Input,
    Json(Expression),
    Form(Expression),
}

impl Endpoint {
    fn templates(&self) -> impl Iterator<Item = &Template> {
        let address = match &self.target {
            Target::Http { url, .. } => Some(url),
            Target::Message { key, .. } => key.as_ref(),
            Target::Function(_) => None,
        };
        address.into_iter().chain(self.headers.iter().map(|(_, value)| value))
    }

    fn body_expression(&self) -> Option<&Expression> {
        match &self.body {
            Body::Json(expression) | Body::Form(expression) => Some(expression),
            Body::None | Body::Input => None,
        }
    }

    /// Those that make the request.
    pub fn expressions(&self) -> impl Iterator<Item = &Expression> {
        self.templates().flat_map(Template::expressions).chain(self.body_expression())
    }

    pub fn variables(&self) -> impl Iterator<Item = &str> {
        let in_body = self.body_expression().into_iter().flat_map(Expression::variables);
        self.templates().flat_map(Template::variables).chain(in_body)
    }

    /// Each variable, and again with each header that it fills.
    pub fn variables_with_headers(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        let in_headers = self
            .headers
            .iter()
            .flat_map(|(header, value)| value.variables().map(|name| (name, Some(header.as_str()))));
        self.variables().map(|name| (name, None)).chain(in_headers)
    }

    pub fn callback(&self) -> Option<Duration> {
        if let Target::Http { callback, .. } = self.target { callback } else { None }
    }

    pub fn is_command(&self) -> bool {
        matches!(self.target, Target::Message { .. })
    }

    pub fn answers_later(&self) -> bool {
        self.callback().is_some() || self.is_command()
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("oneOf" = [{"required": ["url"]}, {"required": ["topic"]}]))]
pub(crate) struct EndpointTable {
    /// Takes ${NAME}, and {{ expression }} in its path or query
    url: Option<Text>,
    /// POST, PUT, PATCH, DELETE or GET. Default: POST
    method: Option<Text>,
    /// A 2xx only accepts the call, and its answer may come this much later
    #[schemars(with = "Option<DurationText>")]
    callback: Option<Text>,
    /// Makes the call a command, which goes into the outbox
    topic: Option<Text>,
    /// The command's type
    r#type: Option<Text>,
    /// The command's key. Default: the saga's id
    key: Option<Text>,
    #[schemars(skip)]
    function: Option<Text>,
    /// Values take {{ expression }}, and with a url ${NAME}
    #[serde(default)]
    headers: HeaderTable,
    /// An expression, sent as JSON. Default: the input, or the item
    body: Option<Text>,
    /// An expression, sent as a form
    form: Option<Text>,
    /// An expression over response that must hold for a 2xx to be done
    done_when: Option<Text>,
    /// An expression over response that means refused, with no effect
    refused_when: Option<Text>,
}

#[derive(JsonSchema)]
#[schemars(untagged)]
pub(crate) enum UrlOrTable {
    /// A URL, which gets a POST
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
                f.write_str("a URL, or a table with `url` or `topic`")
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

/// A command that undoes another takes its key by default, which keeps it behind that one.
pub(crate) fn read_compensation(
    endpoint: &Spanned<UrlOrTable>,
    action: Option<&Spanned<UrlOrTable>>,
    source: Source,
) -> Result<Endpoint, Problem> {
    let mut endpoint = read(endpoint, source)?;
    if let (Target::Message { key: key @ None, .. }, Some(UrlOrTable::Table(action))) =
        (&mut endpoint.target, action.map(Spanned::get_ref))
    {
        *key = source.read_optional(&action.key, |key| Template::parse(key))?;
    }
    Ok(endpoint)
}

pub(crate) fn read(endpoint: &Spanned<UrlOrTable>, source: Source) -> Result<Endpoint, Problem> {
    match endpoint.get_ref() {
        UrlOrTable::Table(table) => table.read(endpoint.span(), source),
        UrlOrTable::Url(url) => {
            let url = Some(Spanned::new(endpoint.span(), url.clone()));
            EndpointTable { url, ..EndpointTable::default() }.read(endpoint.span(), source)
        }
    }
}

impl EndpointTable {
    fn read(&self, place: Range<usize>, source: Source) -> Result<Endpoint, Problem> {
        let target = self.target(&place, source)?;
        let body_expression =
            |text| source.read(text, |text: &String| Expression::parse_with_variables(text));
        let body = match (&self.body, &self.form) {
            (Some(body), _) => Body::Json(body_expression(body)?),
            (_, Some(form)) => Body::Form(body_expression(form)?),
            _ if matches!(target, Target::Http { method: Method::GET, .. }) => Body::None,
            _ => Body::Input,
        };
        let reserved =
            |name: &str| is_framing_header(name) || name.starts_with("saga-") || name == "idempotency-key";
        let endpoint = Endpoint {
            span: place.clone(),
            target,
            headers: read_headers(source, &self.headers, reserved)?,
            body,
            done_when: source.read_optional(&self.done_when, |text| Expression::parse(text))?,
            refused_when: source.read_optional(&self.refused_when, |text| Expression::parse(text))?,
        };
        let is_http = self.url.is_some();
        let is_message = self.topic.is_some();
        source.check([
            (span(&self.form), self.body.is_none(), "set `body` or `form`, not both"),
            (span(&self.method).or(span(&self.form)).or(span(&self.callback)), is_http, "this key needs a `url`"),
            (span(&self.r#type).or(span(&self.key)), is_message, "this key needs a `topic`"),
            (
                Some(place),
                !is_message || endpoint.variables().next().is_none(),
                "a command is stored in the outbox, so it takes no `${NAME}`: put that in the route's `headers`",
            ),
        ])?;
        Ok(endpoint)
    }

    fn target(&self, place: &Range<usize>, source: Source) -> Result<Target, Problem> {
        match (&self.url, &self.topic, &self.function) {
            (Some(url), None, None) => Ok(Target::Http {
                method: source.read_optional(&self.method, |name| read_method(name))?.unwrap_or(Method::POST),
                url: source.read(url, |url| Template::parse_url(url))?,
                callback: source.duration(&self.callback)?,
            }),
            (None, Some(topic), None) => Ok(Target::Message {
                topic: source.read(topic, |text| read_attribute(text))?,
                kind: source.read_optional(&self.r#type, |text| read_attribute(text))?,
                key: source.read_optional(&self.key, |key| Template::parse(key))?,
            }),
            (None, None, Some(name)) => Ok(Target::Function(name.get_ref().clone())),
            _ => Err(source.problem_at(place.clone(), "a call has either a `url` or a `topic`")),
        }
    }
}

fn read_method(name: &str) -> Result<Method> {
    let known = [Method::POST, Method::PUT, Method::PATCH, Method::DELETE, Method::GET];
    let found = known.into_iter().find(|known| known.as_str().eq_ignore_ascii_case(name));
    found.ok_or_else(|| invalid!("`method` is POST, PUT, PATCH, DELETE or GET"))
}

fn read_attribute(text: &str) -> Result<String> {
    check_attribute(text.as_bytes()).map_err(|cause| invalid!("this value {cause}"))?;
    if text.is_empty() || text.contains("{{") || text.contains("${") {
        return Err(invalid!("a command's `topic` and `type` are fixed text; a route can rewrite the topic"));
    }
    Ok(text.to_owned())
}
