//! From a step's endpoint to the request that goes out.

use std::{cell::LazyCell, time::Duration};

use bytes::Bytes;
use estorno_protocol::signature::SigningKey;
use http::Method;
use jiff::Timestamp;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::Value as Json;

use super::{
    definition::{Body, Endpoint},
    machine::Saga,
    progress::Phase,
};
use crate::{
    environment::{Environment, Unresolved},
    expression::{Expression, Failed, Scope, scalar_text},
    limits,
};

const HEADER_VALUE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%');

/// A call whose expressions have been evaluated. It holds no secret.
#[derive(Debug)]
pub struct Call {
    pub step: usize,
    pub phase: Phase,
    url: Unresolved,
    headers: Vec<(String, Unresolved)>,
    pub(super) body: Option<Unresolved>,
}

/// A call with its variables resolved. It has no `Debug`, because it holds secrets.
pub struct Request {
    pub method: Method,
    pub url: String,
    /// A later header replaces an earlier one of the same name.
    pub headers: Vec<(String, String)>,
    pub body: Bytes,
    pub timeout: Duration,
}

impl Saga {
    pub(super) fn endpoint(&self, step: usize, phase: Phase) -> &Endpoint {
        let step = &self.definition.steps[step];
        match phase {
            Phase::Action => &step.action,
            Phase::Compensate => step.compensate.as_ref().expect("only a step with a compensation is undone"),
        }
    }

    pub(super) fn prepare(&self, step: usize, phase: Phase) -> Result<Call, Failed> {
        let endpoint = self.endpoint(step, phase);
        let scope = LazyCell::new(|| self.scope(None));
        let progress = &self.progress.steps[step];
        let attempts = if phase == Phase::Action { &progress.action } else { &progress.compensation };
        let body = match &endpoint.body {
            _ if attempts.body.is_some() => attempts.body.clone(),
            Body::None | Body::Input => None,
            Body::Json(expression) => Some(bounded(expression, expression.json(&scope)?.to_string())?),
            Body::Form(expression) => Some(bounded(expression, encode_form(expression, &scope)?)?),
        };
        let headers =
            endpoint.headers.iter().map(|(name, value)| Ok((name.clone(), value.render_line(|| &scope)?)));
        let headers = headers.collect::<Result<_, Failed>>()?;
        Ok(Call { step, phase, url: endpoint.url.render_url(|| &scope)?, headers, body })
    }

    pub fn request(&self, call: &Call, environment: &Environment, now: Timestamp) -> Result<Request, String> {
        let step = &self.definition.steps[call.step];
        let endpoint = self.endpoint(call.step, call.phase);
        let computed = |escape: fn(&str) -> String| {
            let text = call.body.as_ref().expect("a computed body is prepared with its call");
            text.fill(|name| environment.get(name).map(escape))
        };
        let (content_type, body) = match endpoint.body {
            Body::None => (None, String::new()),
            Body::Input => (Some("application/json"), self.run.input.get().to_owned()),
            Body::Json(_) => (Some("application/json"), computed(escape_json)?),
            Body::Form(_) => (Some("application/x-www-form-urlencoded"), computed(escape_form)?),
        };
        let encode = |value| utf8_percent_encode(value, HEADER_VALUE).to_string();
        let step_id = format!("{}-{}", self.run.nonce, call.step);
        let key = format!("{step_id}-{}", call.phase.as_str());
        let own = [
            ("saga-name", encode(&self.run.name)),
            ("saga-id", encode(&self.run.id)),
            ("saga-step", encode(&step.name)),
            ("saga-phase", call.phase.as_str().to_owned()),
            ("idempotency-key", key.clone()),
            ("saga-step-id", step_id),
            ("correlation-id", encode(&self.run.correlation_id)),
        ];
        let own = own.into_iter().chain(content_type.map(|value| ("content-type", value.to_owned())));
        let mut headers: Vec<_> = own.map(|(name, value)| (name.to_owned(), value)).collect();
        for (name, value) in &call.headers {
            headers.push((name.clone(), value.resolve(environment)?));
        }
        if let Some(variable) = &step.secret {
            headers.extend(SigningKey::parse(environment.get(variable)?)?.headers(
                &key,
                now.as_second(),
                body.as_bytes(),
            ));
        }
        let url = call.url.resolve(environment)?;
        Ok(Request {
            method: endpoint.method.clone(),
            url,
            headers,
            body: body.into(),
            timeout: step.timeout,
        })
    }

    /// Hides this call's secrets in `message`, which may quote a participant that echoed them.
    pub(super) fn scrub(
        &self,
        step: usize,
        phase: Phase,
        message: &str,
        environment: &Environment,
    ) -> String {
        environment.scrub(message, self.endpoint(step, phase).variables())
    }
}

fn bounded(expression: &Expression, encoded: String) -> Result<Unresolved, Failed> {
    if encoded.len() > limits::PAYLOAD_BYTES {
        return Err(
            expression.failed(&format!("the body is over the limit of {} bytes", limits::PAYLOAD_BYTES))
        );
    }
    Ok(expression.unresolved(&encoded))
}

fn escape_json(value: &str) -> String {
    let quoted = Json::from(value).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

fn escape_form(value: &str) -> String {
    form_urlencoded::byte_serialize(value.as_bytes()).collect()
}

/// Nested values become `a[b]=1` and `a[0]=1`, as Stripe, Rails and PHP read them. Nulls are left out.
fn encode_form(expression: &Expression, scope: &Scope) -> Result<String, Failed> {
    fn append(form: &mut form_urlencoded::Serializer<String>, name: &str, value: &Json) {
        match value {
            Json::Object(fields) => {
                fields.iter().for_each(|(key, value)| append(form, &format!("{name}[{key}]"), value))
            }
            Json::Array(items) => {
                (0..).zip(items).for_each(|(i, item)| append(form, &format!("{name}[{i}]"), item))
            }
            scalar => {
                form.extend_pairs(scalar_text(scalar).map(|text| (name, text)));
            }
        }
    }
    let Json::Object(fields) = expression.json(scope)? else {
        return Err(expression.failed("a form must be a map"));
    };
    let mut form = form_urlencoded::Serializer::new(String::new());
    fields.iter().for_each(|(name, value)| append(&mut form, name, value));
    Ok(form.finish())
}
