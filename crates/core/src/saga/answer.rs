//! What a participant's answer means.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use serde_json::{Value as Json, json, value::RawValue};

use super::{
    machine::Saga,
    progress::{Phase, Place, parse_json, to_raw, to_value},
};
use crate::{expression::Expression, limits};

#[derive(Debug, Default)]
pub struct Response {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// The body was over the limit, and `body` is only its start.
    pub truncated: bool,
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
        note: Option<String>,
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
        let mut value = to_value(output);
        let output = keep_harmless(&mut value, &has_one).then(|| to_raw(&value));
        let note = "the answer quoted a credential of the call, and each field that did is not kept";
        Self::Done { output, note: Some(note.to_owned()) }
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
        Self { truncated: output.len() > limits::RESPONSE_BYTES, body: output.into(), ..Self::default() }
    }

    /// The status and the start of the body.
    pub fn describe(&self) -> String {
        // Ample for an error's length, so that a secret is scrubbed whole before the text is cut.
        let start = &self.body[..self.body.len().min(16 * limits::ERROR_CHARS)];
        let status = self.status.as_u16();
        let head =
            self.kind.as_ref().map_or(format!("HTTP {status}"), |kind| format!("reply `{kind}` ({status})"));
        match String::from_utf8_lossy(start).trim() {
            "" => head,
            body => format!("{head}: {body}"),
        }
    }

    fn to_json(&self) -> Json {
        let text = |bytes| Json::from(String::from_utf8_lossy(bytes));
        let headers: serde_json::Map<_, _> =
            self.headers.iter().map(|(name, value)| (name.to_string(), text(value.as_bytes()))).collect();
        let body = serde_json::from_slice(&self.body).unwrap_or_else(|_| text(&self.body));
        json!({"status": self.status.as_u16(), "headers": headers, "body": body, "type": self.kind})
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
        let scope = std::cell::LazyCell::new(|| {
            let mut scope = self.scope();
            self.focus(&mut scope, place, phase);
            scope.set("response", response.to_json());
            scope
        });
        let holds = |test: &Option<Expression>| test.as_ref().map(|test| test.boolean(&scope)).transpose();
        let done = if response.status.is_success() { holds(&endpoint.done_when) } else { Ok(Some(false)) };
        match (holds(&endpoint.refused_when), done) {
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
        let (what, limit) = if response.truncated {
            ("the answer is", limits::RESPONSE_BYTES)
        } else if self.progress.kept_bytes() + response.body.len() > limits::SAGA_BYTES {
            ("with this answer the saga is", limits::SAGA_BYTES)
        } else {
            return Verdict::Done { output: parse_json(&response.body).ok(), note: None };
        };
        Verdict::Done {
            output: None,
            note: Some(format!("{what} over the limit of {limit} bytes, so it is not kept")),
        }
    }
}
