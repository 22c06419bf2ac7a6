//! What a participant's answer means.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use serde_json::value::RawValue;

use super::{
    machine::Saga,
    progress::{Phase, Place, parse_json},
};
use crate::{
    encoding::Declared,
    expression::{Expression, may_parse},
    json::Json,
    limits,
};

#[derive(Debug, Default)]
pub struct Response {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// Why `body` is not the whole and true one, as in "is over the limit".
    pub flaw: Option<String>,
    pub retry_after: Option<Duration>,
    /// The type of a reply that came as an event.
    pub kind: Option<String>,
}

/// How one attempt ended.
#[derive(Debug)]
pub enum Outcome {
    Answered(Response),
    /// By a Rust function, which has no status.
    Refused(String),
    /// Nothing left this process, so it cannot have had an effect.
    NotSent(String),
    /// The request may have arrived.
    Unanswered(String),
}

pub(super) enum Verdict {
    Done {
        output: Option<Box<RawValue>>,
        /// What is missing from the output, and why.
        note: Option<String>,
        /// The answer had an output, or may have, and none of it is kept.
        is_lost: bool,
    },
    Refused(String),
    /// With the wait that the participant asked for.
    Unknown(String, Option<Duration>),
    NotSent(String),
    /// `done_when` or `refused_when` failed, so only a person can tell.
    Unreadable(String),
}

impl Verdict {
    /// An output is stored and shown, and its participant may have echoed the call. A field that does is left out
    /// rather than changed, so that an expression which needs it fails and never sends a wrong value.
    pub(super) fn without(self, credentials: &[String]) -> Self {
        let has_one = |text: &str| credentials.iter().any(|secret| text.contains(secret));
        let Self::Done { output: Some(output), .. } = &self else { return self };
        if !has_one(output.get()) {
            return self;
        }
        let mut value = Json::from_raw(output);
        let output = keep_harmless(&mut value, &has_one).then(|| value.to_raw());
        let note = "the answer quoted a credential of the call, and each field that did is not kept";
        Self::Done { is_lost: output.is_none(), output, note: Some(note.to_owned()) }
    }
}

/// Says whether any of the value may stay. In a list, a null keeps the other items in their places.
fn keep_harmless(value: &mut Json, is_harmful: &impl Fn(&str) -> bool) -> bool {
    match value {
        Json::Object(fields) => {
            fields.retain(|name, field| !is_harmful(name) && keep_harmless(field, is_harmful))
        }
        Json::Array(items) => {
            for item in items {
                if !keep_harmless(item, is_harmful) {
                    *item = Json::Null;
                }
            }
        }
        scalar => return !is_harmful(&scalar.to_string()),
    }
    true
}

impl Response {
    pub fn done(output: Vec<u8>) -> Self {
        Self { body: output.into(), ..Self::default() }.decoded(Declared::default())
    }

    /// With its body as UTF-8 text, within the limit, or else with its flaw.
    pub fn decoded(self, declared: Declared) -> Self {
        let plain = match declared.decompress(&self.body, limits::RESPONSE_BYTES) {
            Ok(plain) => plain,
            Err(flaw) if declared.content_encoding.is_some() => {
                return Self { body: Bytes::new(), flaw: Some(flaw), ..self };
            }
            Err(flaw) => return Self { flaw: Some(flaw), ..self },
        };
        let (text, flaw) = match declared.decode(&plain) {
            Ok(text) if declared.is_json() && text.trim_start().starts_with(['{', '[']) => {
                let invalid = Json::parse(text.as_bytes()).err();
                (text, invalid.map(|cause| format!("is not valid JSON: {cause}")))
            }
            Ok(text) => (text, None),
            Err((text, flaw)) => (text, Some(flaw)),
        };
        Self { body: text.into_owned().into(), flaw, ..self }
    }

    /// The status and the start of the body.
    pub fn describe(&self) -> String {
        // Ample for an error's length, so that a secret is scrubbed whole before the text is cut.
        let start = &self.body[..self.body.len().min(16 * limits::ERROR_CHARS)];
        let status = self.status.as_u16();
        let head =
            self.kind.as_ref().map_or(format!("HTTP {status}"), |kind| format!("reply `{kind}` ({status})"));
        let head = self.flaw.as_ref().map_or(head.clone(), |flaw| format!("{head}, whose body {flaw}"));
        match String::from_utf8_lossy(start).trim() {
            "" => head,
            body => format!("{head}: {body}"),
        }
    }

    fn to_json(&self) -> Json {
        let text = |bytes| Json::String(String::from_utf8_lossy(bytes).into_owned());
        let headers = self.headers.iter().map(|(name, value)| (name.as_str(), text(value.as_bytes())));
        let body = match self.flaw {
            Some(_) if self.body.is_empty() => Json::Lost,
            Some(_) => text(&self.body),
            None => Json::parse(&self.body).unwrap_or_else(|_| text(&self.body)),
        };
        Json::object([
            ("status", i64::from(self.status.as_u16()).into()),
            ("headers", Json::object(headers)),
            ("body", body),
            ("type", self.kind.as_deref().into()),
        ])
    }
}

impl Saga {
    pub(super) fn judge(&self, place: Place, phase: Phase, outcome: &Outcome) -> Verdict {
        let response = match outcome {
            Outcome::Answered(response) => response,
            Outcome::Refused(reason) => return Verdict::Refused(reason.clone()),
            Outcome::NotSent(error) => return Verdict::NotSent(error.clone()),
            Outcome::Unanswered(error) => return Verdict::Unknown(error.clone(), None),
        };
        if self.definition.steps[place.step].refused_on.contains(&response.status.as_u16()) {
            return Verdict::Refused(response.describe());
        }
        let endpoint = self.endpoint(place, phase);
        let scope = endpoint.done_when.as_ref().or(endpoint.refused_when.as_ref()).map(|_| {
            let mut scope = self.take_scope(place.step).unwrap_or_else(|| self.scope_for_calls(place.step));
            self.focus(&mut scope, place, phase);
            scope.set(
                "response",
                if may_parse(response.body.len()) { response.to_json() } else { Json::Null },
            );
            scope
        });
        let holds = |test: &Option<Expression>| {
            test.as_ref().zip(scope.as_ref()).map(|(test, scope)| test.boolean(scope)).transpose()
        };
        let done = if response.status.is_success() { holds(&endpoint.done_when) } else { Ok(Some(false)) };
        let refused = holds(&endpoint.refused_when);
        self.keep_scope(place.step, scope);
        match (refused, done) {
            (Ok(Some(true)), _) => {
                Verdict::Refused(format!("`refused_when` holds on {}", response.describe()))
            }
            // Any other status may come from a gateway, in a shape that the expressions do not expect.
            (Err(failed), _) | (_, Err(failed)) if response.status.is_success() => {
                Verdict::Unreadable(format!("{failed}, on {}", response.describe()))
            }
            (Ok(_), Ok(None | Some(true))) => self.done_with(response),
            _ if response.status.is_success() => Verdict::Unknown(
                format!("`done_when` is false on {}", response.describe()),
                response.retry_after,
            ),
            _ => Verdict::Unknown(response.describe(), response.retry_after),
        }
    }

    fn done_with(&self, response: &Response) -> Verdict {
        let lost = |why: String| Verdict::Done {
            output: None,
            note: Some(format!("{why}, so it is not kept")),
            is_lost: true,
        };
        match &response.flaw {
            Some(flaw) => lost(format!("the answer {flaw}")),
            None if self.progress.kept_bytes() + response.body.len() > limits::SAGA_BYTES => {
                lost(format!("with this answer the saga is over the limit of {} bytes", limits::SAGA_BYTES))
            }
            None => {
                let output = parse_json(&response.body).ok();
                let is_text = output.is_none() && !response.body.trim_ascii().is_empty();
                let note = is_text.then(|| "the answer is not JSON, so the output is null".to_owned());
                Verdict::Done { output, note, is_lost: false }
            }
        }
    }
}
