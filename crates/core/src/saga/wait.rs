//! Steps that make no call: sleeping, and waiting for a signal.

use jiff::Timestamp;
use serde_json::value::RawValue;

use super::{
    definition::{Step, Work},
    history::{Entry, Happening},
    machine::Saga,
    mail::Unfit,
    progress::{KeptSignal, Place, SagaState, StepState, to_value},
};
use crate::{
    environment::Environment,
    expression::{Failed, Scope},
    retry::after,
    source::parse_duration,
    text::one_line,
};

pub(super) fn end_of_sleep(text: &str, now: Timestamp) -> Result<Timestamp, String> {
    text.parse().or_else(|_| parse_duration(text).map(|sleep| after(now, sleep))).map_err(|_| {
        format!(
            "`{}` is not a duration such as \"24h\" or a time such as \"2026-01-31T00:00:00Z\"",
            one_line(text)
        )
    })
}

impl Saga {
    /// Says whether the step is a wait.
    pub(super) fn begin_wait(&mut self, index: usize, now: Timestamp) -> Result<bool, Failed> {
        let (until, detail) = match &self.definition.steps[index].work {
            Work::Call(_) => return Ok(false),
            Work::Signal(signal) => (
                signal.timeout.map(|timeout| after(now, timeout)),
                format!("for the signal `{}`", signal.name),
            ),
            Work::Sleep(sleep) => {
                let scope = std::cell::LazyCell::new(|| self.scope());
                let until =
                    end_of_sleep(&sleep.render_line(|| &scope)?.resolve(&Environment::default())?, now)?;
                (Some(until), format!("until {until:.3}"))
            }
        };
        let step = &mut self.progress.steps[index];
        (step.state, step.until) = (StepState::Running, until);
        self.log(index.into(), Entry::new(Happening::Waiting, detail, now));
        Ok(true)
    }

    /// Says whether the wait has ended.
    pub(super) fn end_wait(&mut self, index: usize, now: Timestamp) -> bool {
        let (definition, place) = (self.definition.clone(), Place::from(index));
        let step = &mut self.progress[place];
        let is_over = step.until.is_some_and(|until| until <= now);
        let (state, what, error) = match (step.signal.take(), definition.steps[index].signal()) {
            (Some(KeptSignal { body, is_refusal }), _) => match step.output.insert(body) {
                body if is_refusal => {
                    (StepState::Refused, Happening::Refused, Some(format!("the signal refused: {body}")))
                }
                _ => (StepState::Done, Happening::Done, None),
            },
            (None, _) if !is_over => return false,
            (None, None) => (StepState::Done, Happening::Done, None),
            (None, Some(signal)) if signal.skip_on_timeout => (StepState::Skipped, Happening::Skipped, None),
            (None, Some(signal)) => (
                StepState::Failed,
                Happening::Failed,
                Some(format!("the signal `{}` did not come in time", signal.name)),
            ),
        };
        (step.state, step.until, step.error) = (state, None, None);
        step.clear_trouble();
        self.log(place, Entry::new(what, error.as_deref().map(one_line), now));
        match error.map(|error| self.blame(place, &error)) {
            Some(reason) if self.can_undo() => self.undo(reason, now),
            Some(reason) => {
                let step = &mut self.progress[place];
                (step.state, step.stuck) = (StepState::Running, Some(format!("{reason} (past the pivot)")));
            }
            None => {}
        }
        true
    }

    /// Keeps a signal for its step, which may not have been reached yet.
    pub(super) fn signal(
        &mut self,
        name: &str,
        body: &RawValue,
        sent_at: Timestamp,
    ) -> Result<Happening, Unfit> {
        let steps = &self.definition.steps;
        let mut signals = steps.iter().enumerate().filter_map(|(index, step)| Some((index, step.signal()?)));
        let Some((index, signal)) = signals.find(|(_, signal)| signal.name == name) else {
            let known: Vec<_> =
                steps.iter().filter_map(Step::signal).map(|signal| signal.name.as_str()).collect();
            let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
            return Err(Unfit::Invalid(format!(
                "no step waits for `{}`; this saga's signals are: {known}",
                one_line(name)
            )));
        };
        let scope = || Scope::new([("input", to_value(&self.run.input)), ("signal", to_value(body))]);
        let is_refusal = signal.refused_when.as_ref().map_or(Ok(false), |refused| refused.boolean(&scope()));
        let is_refusal = is_refusal.map_err(|failed| Unfit::Invalid(failed.message))?;
        let step = &self.progress.steps[index];
        let earlier = step.signal.as_ref().map(|signal| &signal.body).or(step.output.as_ref());
        let is_too_late = self.can_undo() && step.until.is_some_and(|until| until <= sent_at);
        if earlier.is_some_and(|earlier| to_value(earlier) == to_value(body)) {
            Ok(Happening::Repeated)
        } else if step.signal.is_some() || step.state == StepState::Done {
            Err(Unfit::Late(format!("the step `{}` has had another answer", step.name)))
        } else if is_too_late || step.is_finished() || self.progress.state != SagaState::Running {
            Err(Unfit::Late(format!("the step `{}` is no longer waiting", step.name)))
        } else {
            self.progress.steps[index].signal = Some(KeptSignal { body: body.to_owned(), is_refusal });
            Ok(Happening::Signal)
        }
    }
}
