//! What an erasure leaves of a saga. It copies what may stay, so a new field is erased unless it is named here.

use jiff::Timestamp;

use super::{
    history::{Entry, Happening},
    progress::{Attempts, Progress, SagaState, StepProgress},
};

impl Progress {
    /// How far each step came, with no text from outside. One that has not ended is abandoned. It keeps the hashes of
    /// its inputs' keys, by which an interrupted erasure finds it again.
    pub fn erased(&self, now: Timestamp) -> Self {
        let entry = |Entry { at, what, step, phase, attempt, took_ms, .. }: Entry| Entry {
            at,
            what,
            step,
            phase,
            attempt,
            took_ms,
            ..Entry::default()
        };
        let mut history = Vec::from_iter(self.history.iter().cloned().map(entry));
        if history.last().is_none_or(|last| last.what != Happening::Erased) {
            history.push(Entry::new(Happening::Erased, None, now));
        }
        Self {
            state: if self.state.has_ended() { self.state } else { SagaState::Abandoned },
            takes_replies: self.takes_replies,
            inputs: self.inputs.clone(),
            steps: self.steps.iter().map(StepProgress::erased).collect(),
            history,
            ..Self::default()
        }
    }
}

impl StepProgress {
    fn erased(&self) -> Self {
        let attempts = |made: &Attempts| Attempts { count: made.count, ..Attempts::default() };
        Self {
            name: self.name.clone(),
            state: self.state,
            action: attempts(&self.action),
            compensation: attempts(&self.compensation),
            doubt: self.with_items().any(|each| each.doubt || each.calling.is_some()),
            ..Self::default()
        }
    }
}
