//! What a reply, a signal or a repair does to a saga.

use jiff::Timestamp;
use serde_json::value::RawValue;

use super::{saga::Saga, verdict::Verdict};
use crate::{
    environment::Environment,
    limits,
    saga::{
        definition::Endpoint,
        place::Phase,
        state::{Content, Entry, Happening, Mail, Reply, StepState, Unfit, UnusedSignal},
    },
    text::one_line,
};

impl Saga {
    /// Applies the mail if it fits, and either way says so in the history.
    pub fn deliver(&mut self, mut mail: Mail, environment: &Environment, now: Timestamp) {
        if let Content::Signal { body, .. } = &mut mail.content {
            let key_hash = mail.key_hash.as_ref().filter(|_| !self.run.is_erased());
            self.progress.inputs.note_signal(mail.event_id.as_ref(), key_hash);
            // A sender's retry must not bring back what was erased.
            if self.run.is_erased() {
                (*body, mail.note) = ((*self.run.input).to_owned(), None);
            }
        }
        if !matches!(mail.content, Content::Reply(_)) {
            self.scopes = Default::default();
        }
        let (at, (what, words)) = (self.progress.history.len(), mail.content.describe());
        let step = match &mail.content {
            Content::Reply(reply) => self.progress.get(reply.place).map(|step| step.name.clone()),
            _ => None,
        };
        let note = mail.note.clone();
        let request = Some(mail.id.clone());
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
        let resolved = match &mail.content {
            Content::Resolve { step: Some(name), .. } => self.named(name).map_or(0, |places| places.len()),
            _ => 0,
        };
        let what = self.apply(mail, &Environment::default(), mail.sent_at)?;
        Ok(match &mail.content {
            Content::Resolve { step, resolution, .. } => {
                let items =
                    if resolved > 1 { format!("That resolves {resolved} items. ") } else { String::new() };
                Some(format!(
                    "{items}{} {}",
                    resolution.effect_on(step.as_deref()),
                    self.outlook(mail.sent_at)
                ))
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
            Content::Abandoned => {}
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
        let place = reply.place;
        let phase = reply.phase;
        let late = |why: &str| Err(Unfit::Late(why.to_owned()));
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
