//! From a step's endpoint to the request that goes out.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use estorno_protocol::signature::SigningKey;
use http::Method;
use jiff::Timestamp;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::value::RawValue;

use super::saga::Saga;
use crate::{
    environment::{Environment, Unresolved, escape_form, escape_json},
    error::{Kind, Result},
    event::{TRACEPARENT, check_attribute},
    expression::{Expression, Failed, Scope},
    invalid,
    json::Json,
    limits,
    saga::{
        definition::{Body, Endpoint, Target, Timeout},
        outgoing::Outgoing,
        place::{Phase, Place},
        run::Run,
    },
    source::parse_duration,
    text::one_line,
};

const HEADER_VALUE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%');

/// A call whose expressions have been evaluated. It holds no secret.
#[derive(Debug)]
pub struct Call {
    pub place: Place,
    pub phase: Phase,
    /// An earlier attempt did not end the phase.
    pub is_retry: bool,
    /// The Rust function that takes it, if no URL does.
    pub function: Option<String>,
    /// The URL, or a command's key.
    pub address: Unresolved,
    pub(super) headers: Vec<(String, Unresolved)>,
    pub(super) body: Option<Unresolved>,
    pub(crate) timeout: Duration,
}

/// A call with its variables resolved. It has no `Debug`, because it holds secrets.
#[derive(Clone)]
pub struct Request {
    pub method: Method,
    pub url: String,
    /// A later header replaces an earlier one of the same name.
    pub headers: Vec<(String, String)>,
    pub body: Bytes,
    pub timeout: Duration,
}

/// What a Rust function is called with.
pub struct Invocation {
    pub run: Run,
    pub step: String,
    pub step_id: String,
    pub phase: Phase,
    pub in_doubt: bool,
    pub item: Option<Box<RawValue>>,
    /// By step. For one that was not kept, it has the reason.
    pub outputs: BTreeMap<String, Result<Box<RawValue>>>,
    pub timeout: Duration,
}

impl Saga {
    pub(crate) fn endpoint(&self, place: Place, phase: Phase) -> &Endpoint {
        self.definition.steps[place.step].endpoint(phase).expect("only a phase with an endpoint is called")
    }

    /// The `Idempotency-Key`, a command's id, and what a reply names.
    pub(crate) fn call_key(&self, place: Place, phase: Phase) -> String {
        place.call_key(&self.run.nonce, phase)
    }

    pub(crate) fn idempotency_key(&self, place: Place, phase: Phase) -> String {
        match self.progress[place].made(phase).renewed_at {
            0 => self.call_key(place, phase),
            count => format!("{}-{count}", self.call_key(place, phase)),
        }
    }

    /// The items of a step share `scope`, which is made only if an expression needs it.
    pub(super) fn prepare(
        &self,
        place: Place,
        phase: Phase,
        scope: &mut Option<Scope>,
    ) -> Result<Call, Failed> {
        let endpoint = self.endpoint(place, phase);
        let timeout = &self.definition.steps[place.step].timeout;
        if endpoint.expressions().chain(timeout.expressions()).next().is_some() {
            self.focus(scope.get_or_insert_with(|| self.scope_for_calls(place.step)), place, phase);
        }
        let scope = || scope.as_ref().expect("an endpoint with an expression has a scope");
        let sent = &self.progress[place].made(phase).body;
        let body = match &endpoint.body {
            _ if sent.is_some() => sent.clone(),
            Body::None | Body::Input => None,
            Body::Json(expression) => Some(self.bounded(expression, expression.json(scope())?.to_string())?),
            Body::Form(expression) => Some(self.bounded(expression, encode_form(expression, scope())?)?),
        };
        let headers =
            endpoint.headers.iter().map(|(name, value)| Ok((name.clone(), value.render_line(scope)?)));
        let headers = headers.collect::<Result<_, Failed>>()?;
        let (function, address) = match &endpoint.target {
            Target::Http { url, .. } => (None, url.render_url(scope)?),
            Target::Function(name) => (Some(name.clone()), Unresolved::default()),
            Target::Message { key: None, .. } => (None, Unresolved::default()),
            Target::Message { key: Some(key), .. } => {
                let key = key.render_line(scope)?;
                check_attribute(without_variables(&key).as_bytes())
                    .map_err(|cause| invalid!("`key` {cause}"))?;
                (None, key)
            }
        };
        let timeout = match timeout {
            Timeout::Fixed(timeout) => *timeout,
            Timeout::Computed(template) => attempt_timeout(&template.render_time(scope)?)?,
        };
        let is_retry = self.progress[place].made(phase).count > 0;
        Ok(Call { place, phase, is_retry, function, address, headers, body, timeout })
    }

    fn bounded(&self, expression: &Expression, encoded: String) -> Result<Unresolved, Failed> {
        if self.progress.kept_bytes() + encoded.len() > limits::SAGA_BYTES {
            let limit = limits::SAGA_BYTES;
            return Err(
                expression.failed(format!("with this body the saga is over the limit of {limit} bytes"))
            );
        }
        Ok(expression.unresolved(&encoded))
    }

    pub(super) fn default_body(&self, place: Place) -> String {
        self.progress[place].item.as_deref().unwrap_or(&self.run.input).get().to_owned()
    }

    fn saga_headers(&self, call: &Call) -> impl Iterator<Item = (String, String)> {
        let headers = [
            ("saga-name", encode_header(&self.run.name)),
            ("saga-id", encode_header(&self.run.id)),
            ("saga-step", encode_header(&self.definition.steps[call.place.step].name)),
            ("saga-phase", call.phase.as_str().to_owned()),
            ("saga-step-id", call.place.step_id(&self.run.nonce)),
        ];
        let item = call.place.item.map(|item| ("saga-item", item.to_string()));
        let trace = self.progress.traceparent.clone().map(|parent| (TRACEPARENT, parent));
        headers.into_iter().chain(item).chain(trace).map(|(name, value)| (name.to_owned(), value))
    }

    pub fn request(&self, call: &Call, environment: &Environment, now: Timestamp) -> Result<Request> {
        let step = &self.definition.steps[call.place.step];
        let endpoint = self.endpoint(call.place, call.phase);
        let Target::Http { method, .. } = &endpoint.target else {
            unreachable!("only a URL takes a request")
        };
        let computed = |escape: fn(&str) -> String| {
            let text = call.body.as_ref().expect("a computed body is prepared with its call");
            text.fill(|name| environment.get(name).map(escape))
        };
        let (content_type, body) = match endpoint.body {
            Body::None => (None, String::new()),
            Body::Input => (Some("application/json"), self.default_body(call.place)),
            Body::Json(_) => (Some("application/json"), computed(escape_json)?),
            Body::Form(_) => (Some("application/x-www-form-urlencoded"), computed(escape_form)?),
        };
        let key = self.idempotency_key(call.place, call.phase);
        let own =
            [("idempotency-key", key.clone()), ("correlation-id", encode_header(&self.run.correlation_id))];
        let own = own.into_iter().chain(content_type.map(|value| ("content-type", value.to_owned())));
        let mut headers: Vec<_> =
            self.saga_headers(call).chain(own.map(|(name, value)| (name.to_owned(), value))).collect();
        for (name, value) in &call.headers {
            headers.push((name.clone(), value.resolve(environment)?));
        }
        if let Some(variable) = &step.secret {
            let signing_key = SigningKey::parse(environment.get(variable)?)?;
            headers.extend(signing_key.headers(&key, now.as_second(), body.as_bytes()));
        }
        let url = call.address.resolve(environment)?;
        Ok(Request { method: method.clone(), url, headers, body: body.into(), timeout: call.timeout })
    }

    pub fn invocation(&self, call: &Call) -> Invocation {
        let step = &self.definition.steps[call.place.step];
        let mut outputs = self.outputs(Some(call.place), |_| true);
        let may_be_read = |index: usize| step.follows(index) || index == call.place.step;
        outputs.retain(|name, _| {
            self.definition.steps.iter().position(|step| step.name == *name).is_some_and(may_be_read)
        });
        let mut lacking = BTreeMap::from_iter(self.lacking_outputs());
        let outputs = outputs.into_iter().map(|(name, output)| {
            let is_lost =
                output == Json::Lost || matches!(&output, Json::Array(items) if items.contains(&Json::Lost));
            let output = lacking
                .remove(&name)
                .filter(|_| is_lost)
                .map_or_else(|| Ok(output.to_raw()), |reason| Err(Kind::NotFound.error(reason)));
            (name, output)
        });
        Invocation {
            run: self.run.clone(),
            step: step.name.clone(),
            step_id: call.place.step_id(&self.run.nonce),
            phase: call.phase,
            in_doubt: self.progress[call.place].doubt,
            item: self.progress[call.place].item.clone(),
            outputs: outputs.collect(),
            timeout: call.timeout,
        }
    }

    pub(super) fn command(&self, call: &Call) -> Outgoing {
        let Target::Message { topic, kind, key } = &self.endpoint(call.place, call.phase).target else {
            unreachable!("only a topic takes a command")
        };
        let attempt = self.progress[call.place].made(call.phase).count;
        let headers = call.headers.iter().map(|(name, value)| (name.clone(), without_variables(value)));
        let headers =
            self.saga_headers(call).chain([("saga-attempt".into(), attempt.to_string())]).chain(headers);
        Outgoing {
            id: self.call_key(call.place, call.phase),
            topic: topic.clone(),
            key: if key.is_some() { without_variables(&call.address) } else { self.run.id.clone() },
            kind: kind.clone(),
            headers: Some(serde_json::Value::from_iter(headers).to_string()),
            correlation_id: self.run.correlation_id.clone(),
            payload: call.body.as_ref().map_or_else(|| self.default_body(call.place), without_variables),
            is_repeat: attempt > 1,
        }
    }
}

fn attempt_timeout(text: &str) -> Result<Duration> {
    let timeout = parse_duration(text).ok().filter(|timeout| !timeout.is_zero());
    timeout.ok_or_else(|| {
        invalid!(
            "the `timeout` of a call is a duration above zero, such as \"10s\", and not `{}`",
            one_line(text)
        )
    })
}

fn without_variables(text: &Unresolved) -> String {
    text.resolve(&Environment::default()).expect("a file whose command names a variable is refused")
}

fn encode_header(value: &str) -> String {
    utf8_percent_encode(value, HEADER_VALUE).to_string()
}

fn encode_form(expression: &Expression, scope: &Scope) -> Result<String, Failed> {
    let Json::Object(fields) = expression.json(scope)? else {
        return Err(expression.failed("a form must be a map"));
    };
    Ok(form_urlencoded::Serializer::new(String::new()).extend_pairs(flatten_form(&fields)).finish())
}

/// Nested values become `a[b]=1` and `a[0]=1`, as Stripe, Rails and PHP read them. Nulls are left out.
pub(crate) fn flatten_form(fields: &BTreeMap<String, Json>) -> Vec<(String, String)> {
    fn append(pairs: &mut Vec<(String, String)>, name: String, value: &Json) {
        match value {
            Json::Object(fields) => {
                fields.iter().for_each(|(key, value)| append(pairs, format!("{name}[{key}]"), value))
            }
            Json::Array(items) => {
                (0..).zip(items).for_each(|(i, item)| append(pairs, format!("{name}[{i}]"), item))
            }
            scalar => pairs.extend(scalar.scalar_text().map(|text| (name, text))),
        }
    }
    let mut pairs = Vec::new();
    fields.iter().for_each(|(name, value)| append(&mut pairs, name.clone(), value));
    pairs
}
