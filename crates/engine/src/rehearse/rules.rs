//! The rules that a service can break, and the fix for each.

use estorno_core::probe::State;
use serde::Serialize;

use super::Finding;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    NoGuard,
    CheckThenInsert,
    GuardApartFromEffect,
    RepeatNotAnswered,
    KeyReused,
    UndoneTwice,
    UndoneWithoutAction,
    NothingToUndoNotAnswered,
    NotUndone,
    LateAction,
}

impl Rule {
    pub fn name(self) -> &'static str {
        match self {
            Self::NoGuard => "a repeat must not take effect again",
            Self::CheckThenInsert => "copies that come together must take effect once",
            Self::GuardApartFromEffect => "the guard and the effect must commit together",
            Self::RepeatNotAnswered => "a repeat must get the first answer",
            Self::KeyReused => "a key that is used for another request must be refused",
            Self::UndoneTwice => "a repeated compensation must not undo again",
            Self::UndoneWithoutAction => "a compensation must not undo what was never done",
            Self::NothingToUndoNotAnswered => "a compensation with nothing to undo must succeed",
            Self::NotUndone => "undoing must restore the state",
            Self::LateAction => "an action that comes after its compensation must do nothing",
        }
    }

    fn fix(self) -> &'static str {
        match self {
            Self::NoGuard => {
                "Record the call's id in the transaction of its effect, and skip the effect if the id is there: the step \
                 guard for a step, the inbox for an event, `idempotency_begin` for a request."
            }
            Self::CheckThenInsert => {
                "Do not SELECT to see whether the call was made, since every copy passes that. Insert its id first, under a \
                 unique key, and apply the effect only if a row was inserted. Estorno's guards do that."
            }
            Self::GuardApartFromEffect => {
                "Write the guard's row and the effect in one transaction, on one connection, with no autocommit. As it is, \
                 a crash between the two commits loses the effect or repeats it."
            }
            Self::RepeatNotAnswered => {
                "Store the first answer with the guard, and give it to every repeat. A caller that lost the first answer \
                 has only this one to go by."
            }
            Self::KeyReused => {
                "Store a hash of the request with its key, and answer 422 where a repeat has another."
            }
            Self::UndoneTwice => {
                "Guard the compensation as well as the action: `step_begin` with the phase `compensate`."
            }
            Self::UndoneWithoutAction => {
                "Undo only an action that is recorded under this `Saga-Step-Id`. With none, change nothing and answer 200, \
                 as `step_begin` does with `skip`."
            }
            Self::NothingToUndoNotAnswered => {
                "Answer 200 where there is nothing to undo, or the saga is retried until it is stuck."
            }
            Self::NotUndone => {
                "Make each compensation reverse all of its action. If a probe shows history, such as a row for each \
                 movement, make it show the net total."
            }
            Self::LateAction => {
                "Record every compensation under its `Saga-Step-Id`, even one with nothing to undo, and refuse an action \
                 that finds that record. The step guard does, if you commit after `skip`."
            }
        }
    }

    pub(super) fn broken(self, happened: impl Into<String>, before: &State, after: &State) -> Finding {
        let (happened, before, after) = (happened.into(), before.unlike(after), after.unlike(before));
        Finding::Broken { rule: self, happened, fix: self.fix(), before, after }
    }

    pub(super) fn unless_changed(self, happened: &str, before: &State, after: &State) -> Result<(), Finding> {
        if before == after { Ok(()) } else { Err(self.broken(happened, before, after)) }
    }
}
