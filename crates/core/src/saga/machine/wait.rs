//! Steps that make no call: sleeping, and waiting for a signal.

use jiff::Timestamp;

use super::saga::Saga;
use crate::{
    expression::Failed,
    saga::{
        definition::{Work, end_of_wait},
        place::Place,
        state::{Entry, Happening, KeptSignal, StepState},
    },
    template::Template,
    text::one_line,
};

impl Saga {
    /// Says whether the step is a wait.
    pub(super) fn begin_wait(&mut self, index: usize, now: Timestamp) -> Result<bool, Failed> {
        let (until, detail) = match &self.definition.steps[index].work {
            Work::Call(_) => return Ok(false),
            Work::Signal(signal) => (
                signal.timeout.as_ref().map(|timeout| self.evaluate_end(timeout, now)).transpose()?,
                format!("for the signal `{}`", signal.name),
            ),
            Work::Sleep(sleep) => {
                let until = self.evaluate_end(sleep, now)?;
                (Some(until), format!("until {until:.3}"))
            }
        };
        let step = &mut self.progress.steps[index];
        (step.state, step.until, step.called_at) = (StepState::Running, until, Some(now));
        self.log(index.into(), Entry::new(Happening::Waiting, detail, now));
        self.drop_signal_if_late(index, now);
        Ok(true)
    }

    fn evaluate_end(&self, wait: &Template, now: Timestamp) -> Result<Timestamp, Failed> {
        let scope = std::cell::LazyCell::new(|| self.scope());
        Ok(end_of_wait(&wait.render_time(|| &scope)?, now)?)
    }

    /// Says whether the wait has ended.
    pub(super) fn end_wait(&mut self, index: usize, now: Timestamp) -> bool {
        let definition = self.definition.clone();
        let place = Place::from(index);
        let is_over =
            self.progress[place].until.is_some_and(|until| until <= now) && !self.is_unsure(index, now);
        let step = &mut self.progress[place];
        let (state, what, error) = match (step.signal.take(), definition.steps[index].signal()) {
            (Some(KeptSignal { body, is_refusal, .. }), _) => match step.output.insert(body.into()) {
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
        (step.state, step.until, step.called_at, step.error) = (state, None, None, None);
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
}
