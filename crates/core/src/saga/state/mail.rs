//! What reaches a saga from outside: replies, signals and repairs. These field names are a storage format.
//!
//! Anyone may store mail, but only the saga's owner applies it, so the progress has one writer.

use std::sync::Arc;

use http::StatusCode;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::history::Happening;
use crate::{
    encoding::Declared,
    error::Result,
    invalid,
    json::is_default,
    limits,
    saga::{
        definition::Definition,
        place::{Phase, Place, parse_call_key},
        response::{Outcome, Response},
        run::parse_given,
    },
    text::{one_line, parse_name},
};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mail {
    pub id: String,
    pub sent_at: Timestamp,
    pub note: Option<String>,
    pub content: Content,
    /// Of the event that a route made this signal from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub event_id: Option<String>,
    /// Of that event's key.
    #[serde(default, skip_serializing_if = "is_default")]
    pub key_hash: Option<String>,
    /// Nothing recorded when that event was written, so `sent_at` may be too late.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_undated: bool,
}

impl Mail {
    pub fn new(id: String, content: Content, sent_at: Timestamp) -> Self {
        Self { id, sent_at, note: None, content, event_id: None, key_hash: None, is_undated: false }
    }

    /// Of the text that it carries.
    pub fn size(&self) -> usize {
        match &self.content {
            Content::Reply(Reply { body: text, .. }) | Content::Resolve { output: text, .. } => {
                text.as_ref().map_or(0, String::len)
            }
            Content::Signal { body, .. } => body.get().len(),
            Content::Retry | Content::Abort | Content::Abandoned | Content::Upgrade { .. } => 0,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    Reply(Reply),
    Signal {
        name: String,
        body: Box<RawValue>,
    },
    Retry,
    Abort,
    /// An erasure has ended the saga without its owner, who may still have it in memory, or report it as failing.
    Abandoned,
    /// With no step, it gives the saga the output that its expression could not.
    Resolve {
        step: Option<String>,
        resolution: Resolution,
        output: Option<String>,
        /// The operator knows that the step's action was never called.
        #[serde(default)]
        untried: bool,
    },
    Upgrade {
        /// Of a stored definition.
        hash: String,
        /// That definition, which the owner loads before it delivers the mail.
        #[serde(skip)]
        definition: Option<Arc<Definition>>,
    },
}

/// What an operator found to be true of a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Resolution {
    Done,
    Refused,
    Compensated,
}

impl Resolution {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::Refused => "refused",
            Self::Compensated => "compensated",
        }
    }

    /// What Estorno does and does not do for it.
    pub(crate) fn effect_on(self, step: Option<&str>) -> String {
        let Some(step) = step else { return "The saga has the output that you gave.".to_owned() };
        match self {
            Self::Done => format!("`{step}` counts as done, and Estorno will not call its action."),
            Self::Refused => format!(
                "`{step}` counts as refused, and Estorno will call neither its action nor its compensation."
            ),
            Self::Compensated => {
                format!("`{step}` counts as undone, and Estorno will not call its compensation.")
            }
        }
    }
}

/// The answer to a command or to a call with a callback. It has no headers, since they may hold credentials.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reply {
    pub(crate) place: Place,
    pub(crate) phase: Phase,
    status: u16,
    #[serde(rename = "type")]
    kind: Option<String>,
    /// `None` if it was over the limit.
    body: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    flaw: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Unfit {
    /// It could never apply to this saga.
    #[error("{0}")]
    Invalid(String),
    /// It does not apply to the saga as it stands.
    #[error("{0}")]
    Late(String),
}

impl Content {
    pub fn signal(name: &str, body: &[u8]) -> Result<Self> {
        Ok(Self::Signal { name: parse_name("signal", name)?, body: parse_given("signal", body)? })
    }

    pub fn resolve(
        step: Option<String>,
        resolution: Resolution,
        output: Option<&[u8]>,
        untried: bool,
    ) -> Result<Self> {
        if output.is_some() && resolution != Resolution::Done {
            return Err(invalid!("only a step that is done has an output"));
        }
        let output = output.map(|output| parse_given("output", output)).transpose()?;
        Ok(Self::Resolve { step, resolution, output: output.map(|output| output.get().to_owned()), untried })
    }

    pub fn upgrade(definition: Arc<Definition>) -> Self {
        Self::Upgrade { hash: definition.hash.clone(), definition: Some(definition) }
    }

    /// For the history.
    pub(crate) fn describe(&self) -> (Happening, String) {
        match self {
            Self::Reply(Reply { phase, status, .. }) => {
                (Happening::Done, format!("a {status} reply to the {}", phase.as_str()))
            }
            Self::Signal { name, body } => (Happening::Signal, format!("the signal `{name}` {body}")),
            Self::Retry => (Happening::Retry, "a retry".to_owned()),
            Self::Abandoned => (Happening::Done, String::new()),
            Self::Abort => (Happening::Abort, "an abort".to_owned()),
            Self::Upgrade { hash, .. } => {
                (Happening::Upgrade, format!("the move to the definition {hash:.8}"))
            }
            Self::Resolve { step, resolution, .. } => (
                Happening::Resolve,
                format!("`{}` as {}", step.as_deref().unwrap_or("output"), resolution.as_str()),
            ),
        }
    }
}

impl Reply {
    /// Also returns the nonce of its saga. `key` is the call's, and `status` the `Saga-Status` header.
    pub fn parse<'a>(
        key: &'a str,
        status: Option<&str>,
        kind: Option<&str>,
        (body, declared): (&[u8], Declared),
    ) -> Result<(&'a str, Self), Unfit> {
        let status = status.map_or(Some(200), |status| {
            status.trim().parse().ok().filter(|status| (200..600).contains(status))
        });
        let status = status
            .ok_or_else(|| Unfit::Invalid("`Saga-Status` is an HTTP status, from 200 to 599".to_owned()))?;
        let (nonce, place, phase) =
            parse_call_key(key).ok_or_else(|| Unfit::Late("it does not name a call of a saga".to_owned()))?;
        let Response { body: text, flaw, .. } =
            Response { body: body.to_vec().into(), ..Response::default() }.decoded(declared);
        let body =
            (body.len() <= limits::RESPONSE_BYTES).then(|| String::from_utf8_lossy(&text).into_owned());
        Ok((nonce, Self { place, phase, status, kind: kind.map(one_line), body, flaw }))
    }

    pub(crate) fn outcome(&self) -> Outcome {
        Outcome::Answered(Response {
            status: StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
            body: self.body.clone().unwrap_or_default().into(),
            flaw: match self.body {
                Some(_) => self.flaw.clone(),
                None => Some(format!("is over the limit of {} bytes", limits::RESPONSE_BYTES)),
            },
            kind: self.kind.clone(),
            ..Response::default()
        })
    }
}
