//! Whether a signal counts.
//!
//! That depends on when it was sent, and not on when it arrives. So a wait whose time is over does not end until the
//! saga's owner has confirmed that no earlier signal is still on its way.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::value::RawValue;

use super::saga::Saga;
use crate::{
    expression::Scope,
    json::Json,
    retry::{after, until},
    saga::{
        definition::Step,
        run::parse_given,
        state::{Entry, Happening, HeldTimeout, KeptSignal, Mail, SagaState, StepState, Unfit, UnusedSignal},
    },
    text::{normalized, one_line},
};

/// A timeout that has been held for this long needs an operator.
const LONG_HELD: Duration = Duration::from_secs(30);
const SHORTEST_GAP: Duration = Duration::from_millis(100);
const LONGEST_GAP: Duration = Duration::from_secs(30);

/// A wait whose time is over, unless its signal is still on its way.
#[derive(Debug, PartialEq)]
pub struct Expired {
    pub step: usize,
    pub signal: String,
    pub at: Timestamp,
}

impl Saga {
    /// The waits for which the owner must call [`Self::settle_expired`].
    pub fn expired_waits(&self, now: Timestamp) -> Vec<Expired> {
        let expired = self.unsure_steps(now).filter_map(|step| {
            let signal = self.definition.steps[step].signal()?.name.clone();
            Some(Expired { step, signal, at: self.end_of_time(step)? })
        });
        expired.collect()
    }

    /// With each wait comes the reason why its signal may still arrive, if there is one. Find those reasons first, and
    /// then deliver the saga's mail, since a route posts a signal before it moves on.
    pub fn settle_expired(
        &mut self,
        checked: &[(Expired, Option<String>)],
        has_read_all_mail: bool,
        now: Timestamp,
    ) {
        let still_expired = self.expired_waits(now);
        for (expired, obstacle) in checked.iter().filter(|(expired, _)| still_expired.contains(expired)) {
            match obstacle {
                Some(cause) => self.hold_timeout(expired, cause, now),
                None if has_read_all_mail => self.confirm_expired(expired),
                None => {}
            }
        }
    }

    /// Every signal that was sent before the wait expired has been delivered.
    pub(crate) fn confirm_expired(&mut self, expired: &Expired) {
        let step = &mut self.progress.steps[expired.step];
        step.heard_until = Some(expired.at);
        if step.held_timeout.take().is_some() {
            step.stuck = None;
        }
    }

    /// The signal may still be on its way, for this reason.
    pub(crate) fn hold_timeout(&mut self, expired: &Expired, cause: &str, now: Timestamp) {
        let reason = format!(
            "its time is over, but the signal `{}` may have been sent before: {cause}",
            expired.signal
        );
        let step = &mut self.progress.steps[expired.step];
        let earlier = step.held_timeout.take();
        let since = earlier.as_ref().map_or(now, |held| held.since);
        if until(now, since) >= LONG_HELD {
            step.stuck = Some(format!("step `{}`: {reason}", step.name));
        }
        step.held_timeout = Some(HeldTimeout { since, reason: reason.clone() });
        if earlier.is_none() {
            self.log(expired.step.into(), Entry::new(Happening::Waiting, reason, now));
        }
    }

    pub(super) fn unsure_steps(&self, now: Timestamp) -> impl Iterator<Item = usize> {
        (0..self.progress.steps.len()).filter(move |&index| self.is_unsure(index, now))
    }

    pub(super) fn is_unsure(&self, index: usize, now: Timestamp) -> bool {
        let step = &self.progress.steps[index];
        self.is_listening(index)
            && step.signal.is_none()
            && self.end_of_time(index).is_some_and(|end| end <= now && step.heard_until < Some(end))
    }

    /// When to ask again about the waits that have expired. The longer one is held, the less often.
    pub(super) fn next_confirmation(&self, now: Timestamp) -> Option<Timestamp> {
        let gap = |held: &HeldTimeout| (until(now, held.since) / 4).clamp(SHORTEST_GAP, LONGEST_GAP);
        let gaps =
            self.unsure_steps(now).map(|index| self.progress.steps[index].held_timeout.as_ref().map(gap));
        gaps.map(|gap| after(now, gap.unwrap_or(Duration::from_millis(1)))).min()
    }

    /// A step that has not been reached listens too, since the saga may be behind only because no node ran it.
    fn is_listening(&self, index: usize) -> bool {
        self.definition.steps[index].signal().is_some()
            && self.progress.state == SagaState::Running
            && !self.progress.steps[index].is_finished()
    }

    fn end_of_time(&self, index: usize) -> Option<Timestamp> {
        self.progress.steps[index].until.into_iter().chain(self.deadline()).min()
    }

    /// Past the pivot, a step that cannot be skipped takes its signal however late.
    fn is_late(&self, index: usize, sent_at: Option<Timestamp>) -> bool {
        let can_do_without = self.can_undo()
            || self.definition.steps[index].signal().is_some_and(|signal| signal.skip_on_timeout);
        can_do_without && self.end_of_time(index).zip(sent_at).is_some_and(|(end, sent_at)| end <= sent_at)
    }

    /// Keeps a signal for its step, which may not have been reached yet.
    pub(super) fn signal(
        &mut self,
        name: &str,
        body: &RawValue,
        mail: &Mail,
        now: Timestamp,
    ) -> Result<Happening, Unfit> {
        let steps = &self.definition.steps;
        let name = normalized(name);
        let mut signals = steps.iter().enumerate().filter_map(|(index, step)| Some((index, step.signal()?)));
        let Some((index, signal)) = signals.find(|(_, signal)| signal.name == name) else {
            let known = Vec::from_iter(steps.iter().filter_map(Step::awaited_signal));
            let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
            return Err(Unfit::Invalid(format!(
                "no step waits for `{}`; this saga's signals are: {known}",
                one_line(&name)
            )));
        };
        // One that was sent in SQL has passed only the database's idea of JSON, which allows more.
        let value = Json::from_raw(
            &parse_given("signal", body.get().as_bytes())
                .map_err(|error| Unfit::Invalid(error.to_string()))?,
        );
        let scope = || Scope::new([("input", Json::from_raw(&self.run.input)), ("signal", value.clone())]);
        let is_refusal = signal.refused_when.as_ref().map_or(Ok(false), |refused| refused.boolean(&scope()));
        let is_refusal = is_refusal.map_err(|failed| Unfit::Invalid(failed.message))?;
        let step = &self.progress.steps[index];
        let sent_at = Some(mail.sent_at).filter(|_| !mail.is_undated);
        let earlier = step.signal.as_ref().map(|signal| &*signal.body).or(step.output.as_deref());
        if earlier.is_some_and(|earlier| Json::from_raw(earlier) == value) {
            Ok(Happening::Repeated)
        } else if step.signal.is_some() || step.state == StepState::Done {
            Err(Unfit::Late(format!("the step `{}` has had another answer", step.name)))
        } else if self.is_late(index, sent_at) {
            let name = &step.name;
            let sent_at = mail.sent_at;
            Err(Unfit::Late(format!(
                "the step `{name}` is no longer waiting: it was sent late, at {sent_at:.3}"
            )))
        } else if !self.is_listening(index) {
            Err(Unfit::Late(format!("the step `{}` is no longer waiting", step.name)))
        } else {
            self.make_up_for_delay(index, mail, now);
            let kept =
                KeptSignal { body: body.to_owned(), is_refusal, sent_at, event_id: mail.event_id.clone() };
            self.progress.steps[index].signal = Some(kept);
            Ok(Happening::Signal)
        }
    }

    /// The time that a signal spent on its way does not count against the saga's deadline. Otherwise a
    /// payment that was made in time would be undone because the nodes were down.
    fn make_up_for_delay(&mut self, index: usize, mail: &Mail, now: Timestamp) {
        let Some(deadline) = self.deadline() else { return };
        // An undated one that comes after the deadline may have been sent at any time during the wait.
        let sent_at = Some(mail.sent_at).filter(|sent_at| !mail.is_undated || *sent_at < deadline);
        let known = [sent_at, self.progress.steps[index].called_at, self.progress.deadline_moved_at];
        let awaited_since = known.into_iter().flatten().fold(self.run.started_at, Timestamp::max);
        self.progress.deadline_moved_by += until(now, awaited_since);
        self.progress.deadline_moved_at = Some(now);
    }

    /// A signal that came before its step may turn out to be late, once the step has computed its timeout.
    pub(super) fn drop_signal_if_late(&mut self, index: usize, now: Timestamp) {
        if self.progress.steps[index].signal.as_ref().is_some_and(|kept| self.is_late(index, kept.sent_at)) {
            self.report_kept_signal(index, "its time was over", now);
            self.progress.steps[index].signal = None;
        }
    }

    /// For a step that will never act on the signal that it has, if it has one.
    pub(super) fn report_kept_signal(&mut self, index: usize, why: &str, now: Timestamp) {
        let step = &self.progress.steps[index];
        let Some((kept, name)) = step.signal.clone().zip(self.definition.steps[index].awaited_signal())
        else {
            return;
        };
        let reason = format!("the step `{}` did not use it, since {why}", step.name);
        let entry =
            Entry::new(Happening::Ignored, format!("the signal `{name}` has no effect: {reason}"), now);
        self.progress.unused_signals.push(UnusedSignal {
            name: name.to_owned(),
            body: kept.body,
            event_id: kept.event_id,
            reason,
        });
        self.log(index.into(), entry);
    }
}
