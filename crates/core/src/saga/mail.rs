//! What reaches a saga from outside: replies, signals and repairs. These field names are a storage format.
//!
//! Anyone may store mail, but only the saga's owner applies it, so the progress has one writer.

use http::StatusCode;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{
    answer::{Outcome, Response, Verdict},
    call::parse_call_key,
    endpoint::Endpoint,
    history::{Entry, Happening},
    machine::Saga,
    progress::{Phase, Place, StepState, parse_given},
    repair::Resolution,
};
use crate::{environment::Environment, limits, text::one_line};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mail {
    pub id: String,
    pub sent_at: Timestamp,
    pub note: Option<String>,
    pub content: Content,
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
        crate::text::check_name("signal", name)?;
        Ok(Self::Signal { name: name.to_owned(), body: parse_given("signal", body)? })
    }

    pub fn resolve(
        step: Option<String>,
        resolution: Resolution,
        output: Option<&[u8]>,
    ) -> Result<Self, String> {
        if output.is_some() && resolution != Resolution::Done {
            return Err("only a step that is done has an output".to_owned());
        }
        let output = output.map(|output| parse_given("output", output)).transpose()?;
        Ok(Self::Resolve { step, resolution, output: output.map(|output| output.get().to_owned()) })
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
        body: &[u8],
    ) -> Result<(&'a str, Self), Unfit> {
        let status = status.map_or(Some(200), |status| {
            status.trim().parse().ok().filter(|status| (200..600).contains(status))
        });
        let status = status
            .ok_or_else(|| Unfit::Invalid("`Saga-Status` is an HTTP status, from 200 to 599".to_owned()))?;
        let (nonce, place, phase) =
            parse_call_key(key).ok_or_else(|| Unfit::Late("it does not name a call of a saga".to_owned()))?;
        let body = (body.len() <= limits::RESPONSE_BYTES).then(|| String::from_utf8_lossy(body).into_owned());
        Ok((nonce, Self { place, phase, status, kind: kind.map(one_line), body }))
    }

    fn outcome(&self) -> Outcome {
        Outcome::Answered(Response {
            status: StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
            body: self.body.clone().unwrap_or_default().into(),
            truncated: self.body.is_none(),
            kind: self.kind.clone(),
            ..Response::default()
        })
    }
}

impl Saga {
    /// Applies the mail if it fits, and either way says so in the history.
    pub fn deliver(&mut self, mail: Mail, environment: &Environment, now: Timestamp) {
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
                self.progress.deferred.push(mail);
                Ok(Happening::Deferred)
            }
            false => self.apply(&mail, environment, now),
        };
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

    /// Whether the mail would apply to the saga as it stands.
    pub fn check(&self, mail: &Mail) -> Result<(), Unfit> {
        if self.must_defer(mail) && self.progress.steps.is_empty() {
            return Ok(());
        }
        self.clone().apply(mail, &Environment::default(), mail.sent_at).map(drop)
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
            Content::Signal { name, body } => return self.signal(name, body, mail.sent_at),
            Content::Reply(reply) => return self.take_reply(reply, environment, now),
            _ if self.progress.state.has_ended() => return Err(Unfit::Late("the saga has ended".to_owned())),
            Content::Retry => self.retry(now),
            Content::Abort => self.abort(mail.note.as_deref(), now)?,
            Content::Resolve { step, resolution, output } => {
                let output = output.clone().and_then(|output| RawValue::from_string(output).ok());
                self.resolve(step.as_deref(), *resolution, output, now)?;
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
