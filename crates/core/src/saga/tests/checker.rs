//! The promises, held against the calls that leave and the participants' own state. Of the machine it reads only
//! the verdict.

use std::collections::HashSet;

use super::{
    Phase, Place, Progress, SagaState,
    plan::{Kind, Plan},
    world::{Sent, World},
};

pub struct Checker<'a> {
    plan: &'a Plan,
    undone: HashSet<Place>,
}

macro_rules! ensure {
    ($holds:expr, $($message:tt)*) => {
        let holds: bool = $holds;
        if !holds {
            return Err(format!($($message)*));
        }
    };
}

impl<'a> Checker<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        Self { plan, undone: HashSet::new() }
    }

    /// The calls with an effect, of the steps that are chosen.
    fn effects(&self, chosen: impl Fn(usize) -> bool) -> impl Iterator<Item = Place> {
        let steps = self.plan.steps.iter().enumerate().filter(move |(index, step)| {
            chosen(*index)
                && !step.is_skipped
                && !step.read_only
                && !matches!(step.kind, Kind::Signal | Kind::Sleep)
        });
        steps.flat_map(|(step, planned)| {
            let items = (0..planned.items.unwrap_or(0)).map(move |item| Place { step, item: Some(item) });
            items.chain(planned.items.is_none().then_some(step.into()))
        })
    }

    /// `in_flight` are the requests whose answers the saga is still waiting for.
    pub fn leaves(
        &mut self,
        sent: &Sent,
        world: &World,
        in_flight: &[Sent],
        state: SagaState,
    ) -> Result<(), String> {
        let (place, steps) = (sent.place, &self.plan.steps);
        ensure!(!steps[place.step].is_skipped && !state.has_ended(), "{place:?} was called with no need");
        ensure!(in_flight.iter().all(|other| other.place != place), "{place:?} has two calls in flight");
        if sent.phase == Phase::Action {
            ensure!(!self.undone.contains(&place), "the action of {place:?} came after its compensation");
            let lacking = self
                .effects(|index| steps[place.step].ancestors.contains(&index))
                .find(|&earlier| !world.has_effect(earlier));
            ensure!(
                lacking.is_none() || state == SagaState::Compensating,
                "{place:?} ran before {lacking:?}"
            );
            return Ok(());
        }
        let remaining = self
            .effects(|index| steps[index].ancestors.contains(&place.step))
            .find(|&later| world.may_yet_have_effect(later));
        ensure!(remaining.is_none(), "{place:?} was undone before {remaining:?}");
        ensure!(
            self.plan.pivot.is_none_or(|pivot| !world.may_yet_have_effect(pivot.into())),
            "{place:?} was undone past the pivot"
        );
        self.undone.insert(place);
        Ok(())
    }

    /// For when nothing more will happen by itself.
    pub fn rests(&self, progress: &Progress, world: &World) -> Result<(), String> {
        match progress.state {
            SagaState::Completed => {
                let lacking = self.effects(|_| true).find(|&place| !world.has_effect(place));
                ensure!(
                    lacking.is_none() && self.undone.is_empty(),
                    "completed without {lacking:?}, or undid some"
                );
            }
            SagaState::Compensated => {
                let remaining = self.effects(|_| true).find(|&place| world.may_yet_have_effect(place));
                ensure!(remaining.is_none(), "compensated, and {remaining:?} may have an effect");
            }
            _ => {
                ensure!(
                    progress.stuck.as_ref().is_some_and(|reason| reason.contains("step `s")),
                    "neither ended nor stuck"
                );
            }
        }
        Ok(())
    }
}
