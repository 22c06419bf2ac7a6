//! What reaches a saga from outside: replies, signals and repairs. These field names are a storage format.
//!
//! Anyone may store mail, but only the saga's owner applies it, so the progress has one writer.

use std::sync::Arc;

use http::StatusCode;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{
    answer::{Outcome, Response, Verdict},
    call::parse_call_key,
    definition::Definition,
    endpoint::Endpoint,
    history::{Entry, Happening},
    machine::Saga,
    progress::{Phase, Place, StepState, is_default, parse_given},
    repair::Resolution,
    signal::UnusedSignal,
};
use crate::{
    encoding::Declared,
    environment::Environment,
    limits,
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
    /// Nothing recorded when that event was written, so `sent_at` may be too late.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_undated: bool,
}

impl Mail {
    pub fn new(id: String, content: Content, sent_at: Timestamp) -> Self {
        Self { id, sent_at, note: None, content, event_id: None, is_undated: false }
    }

    /// Of the text that it carries.
    pub fn size(&self) -> usize {
        match &self.content {
            Content::Reply(Reply { body: text, .. }) | Content::Resolve { output: text, .. } => {
                text.as_ref().map_or(0, String::len)
            }
            Content::Signal { body, .. } => body.get().len(),
            Content::Retry | Content::Abort | Content::Upgrade { .. } => 0,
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

/// The answer to a command or to a call with a callback. It has no headers, since they may hold credentials.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reply {
    place: Place,
    phase: Phase,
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
    pub fn signal(name: &str, body: &[u8]) -> Result<Self, String> {
        Ok(Self::Signal { name: parse_name("signal", name)?, body: parse_given("signal", body)? })
    }

    pub fn resolve(
        step: Option<String>,
        resolution: Resolution,
        output: Option<&[u8]>,
        untried: bool,
    ) -> Result<Self, String> {
        if output.is_some() && resolution != Resolution::Done {
            return Err("only a step that is done has an output".to_owned());
        }
        let output = output.map(|output| parse_given("output", output)).transpose()?;
        Ok(Self::Resolve { step, resolution, output: output.map(|output| output.get().to_owned()), untried })
    }

    pub fn upgrade(definition: Arc<Definition>) -> Self {
        Self::Upgrade { hash: definition.hash.clone(), definition: Some(definition) }
    }

    /// For the history.
    fn describe(&self) -> (Happening, String) {
        match self {
            Self::Reply(Reply { phase, status, .. }) => {
                (Happening::Done, format!("a {status} reply to the {}", phase.as_str()))
            }
            Self::Signal { name, body } => (Happening::Signal, format!("the signal `{name}` {body}")),
            Self::Retry => (Happening::Retry, "a retry".to_owned()),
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

    fn outcome(&self) -> Outcome {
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

impl Saga {
    /// Applies the mail if it fits, and either way says so in the history.
    pub fn deliver(&mut self, mail: Mail, environment: &Environment, now: Timestamp) {
        if !matches!(mail.content, Content::Reply(_)) {
            self.scopes = Default::default();
        }
        let (at, (what, words)) = (self.progress.history.len(), mail.content.describe());
        let step = match &mail.content {
            Content::Reply(reply) => self.progress.get(reply.place).map(|step| step.name.clone()),
            _ => None,
        };
        let (note, request) = (mail.note.clone(), Some(mail.id.clone()));
        let applied = match self.must_defer(&mail) {
            true if self.progress.deferred.len() >= limits::DEFERRED => {
                Err(Unfit::Late("too much is waiting for this saga already".to_owned()))
            }
            true => {
                self.progress.deferred.push(mail.clone());
                Ok(Happening::Deferred)
            }
            false => self.apply(&mail, environment, now),
        };
        if let (Err(unfit), Content::Signal { name, body }) = (&applied, mail.content) {
            let unused = UnusedSignal { name, body, event_id: mail.event_id, reason: unfit.to_string() };
            self.progress.unused_signals.push(unused);
        }
        let (what, detail) = match applied {
            // The attempt has an entry of its own.
            Ok(Happening::Done) if what == Happening::Done => return,
            Ok(Happening::Done) => {
                (what, (!matches!(what, Happening::Retry | Happening::Abort)).then_some(words))
            }
            Ok(other) => (other, Some(words)),
            Err(unfit) => (Happening::Ignored, Some(format!("{unfit}, so this has no effect: {words}"))),
        };
        let entry = Entry { step, note, request, ..Entry::new(what, detail.as_deref().map(one_line), now) };
        self.progress.history.insert(at, entry);
    }

    /// Whether the mail would apply to the saga as it stands. For a `resolve` or an upgrade, it also says what follows.
    pub fn check(mut self, mail: &Mail) -> Result<Option<String>, Unfit> {
        if self.must_defer(mail) && self.progress.steps.is_empty() {
            return Ok(None);
        }
        let what = self.apply(mail, &Environment::default(), mail.sent_at)?;
        Ok(match &mail.content {
            Content::Resolve { step, resolution, .. } => {
                Some(format!("{} {}", resolution.effect_on(step.as_deref()), self.outlook(mail.sent_at)))
            }
            Content::Upgrade { .. } if what == Happening::Repeated => {
                Some("It is on this file already.".to_owned())
            }
            Content::Upgrade { .. } => Some(self.outlook(mail.sent_at)),
            _ => None,
        })
    }

    /// A step is left alone while its request is out, so that nothing that follows can overtake the request.
    pub(super) fn must_defer(&self, mail: &Mail) -> bool {
        let is_in_flight = |place| self.progress.get(place).is_some_and(|step| step.is_in_flight());
        match &mail.content {
            Content::Reply(reply) => is_in_flight(reply.place),
            Content::Resolve { step: Some(name), .. } => {
                self.named(name).is_ok_and(|places| places.into_iter().any(is_in_flight))
            }
            Content::Signal { .. } => self.progress.steps.is_empty() && !self.progress.state.has_ended(),
            _ => false,
        }
    }

    fn apply(&mut self, mail: &Mail, environment: &Environment, now: Timestamp) -> Result<Happening, Unfit> {
        match &mail.content {
            Content::Signal { name, body } => return self.signal(name, body, mail, now),
            Content::Reply(reply) => return self.take_reply(reply, environment, now),
            _ if self.progress.state.has_ended() => return Err(Unfit::Late("the saga has ended".to_owned())),
            Content::Retry => self.retry(now),
            Content::Abort => self.abort(mail.note.as_deref(), now)?,
            Content::Upgrade { definition, .. } => {
                return self.upgrade(definition.as_ref().expect("the owner has loaded it"), now);
            }
            Content::Resolve { step, resolution, output, untried } => {
                let output = output.clone().and_then(|output| RawValue::from_string(output).ok());
                self.resolve(step.as_deref(), *resolution, output, *untried, now)?;
            }
        }
        Ok(Happening::Done)
    }

    fn take_reply(
        &mut self,
        reply: &Reply,
        environment: &Environment,
        now: Timestamp,
    ) -> Result<Happening, Unfit> {
        let (place, phase, late) = (reply.place, reply.phase, |why: &str| Err(Unfit::Late(why.to_owned())));
        let takes_one =
            |_: &_| self.definition.steps[place.step].endpoint(phase).is_some_and(Endpoint::answers_later);
        let Some(step) = self.progress.get(place).filter(takes_one).filter(|step| step.made(phase).count > 0)
        else {
            return late("no such call has been made");
        };
        let is_awaited = step.calling == Some(phase);
        let is_open = match phase {
            Phase::Action => step.doubt && step.compensation.count == 0,
            Phase::Compensate => step.state == StepState::Compensating,
        };
        let verdict = self.judge(place, phase, &reply.outcome());
        match (&verdict, phase) {
            _ if is_awaited => {}
            _ if self.progress.state.has_ended() => return late("the saga has ended"),
            (Verdict::Done { .. }, _) | (Verdict::Refused(_), Phase::Action) if is_open => {}
            _ => return late("the step is not waiting for it"),
        }
        self.conclude(place, phase, verdict, environment, now);
        Ok(Happening::Done)
    }
}
