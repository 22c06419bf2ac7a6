//! What is stored beside a saga's row, so that a transition costs only as much as it changes.

use std::{borrow::Cow, sync::Arc};

use serde_json::value::RawValue;

use super::progress::{Progress, StepProgress};
use crate::saga::place::Place;

/// A step's output of up to this size stays in the row.
const OUTPUT_IN_ROW: usize = 4 << 10;

/// Its place tells which kind it is. Neither changes while it is shared, so the same pointer means the same content.
#[derive(Debug, Clone)]
pub enum Part {
    Item(Arc<StepProgress>),
    Output(Arc<RawValue>),
}

/// In order of place.
#[derive(Debug, Clone, Default)]
pub struct Parts(Arc<[(Place, Part)]>);

impl Part {
    pub fn parse(place: Place, json: &str) -> serde_json::Result<Self> {
        match place.item {
            Some(_) => serde_json::from_str(json).map(Self::Item),
            None => serde_json::from_str(json).map(Self::Output),
        }
    }

    pub fn to_json(&self) -> String {
        match self {
            Self::Item(item) => serde_json::to_string(item).expect("its keys are strings"),
            Self::Output(output) => output.get().to_owned(),
        }
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Item(item) => item.size(),
            Self::Output(output) => output.get().len(),
        }
    }

    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Item(own), Self::Item(other)) => Arc::ptr_eq(own, other),
            (Self::Output(own), Self::Output(other)) => Arc::ptr_eq(own, other),
            _ => false,
        }
    }
}

impl Parts {
    /// What to write so that `stored` becomes these. `None` is a part to delete.
    pub fn changes_from(&self, stored: &Self) -> Vec<(Place, Option<Part>)> {
        let mut stored = stored.0.iter().peekable();
        let mut changes = Vec::new();
        for (place, part) in self.0.iter() {
            while let Some((gone, _)) = stored.next_if(|(earlier, _)| earlier < place) {
                changes.push((*gone, None));
            }
            if !stored.next_if(|(same, _)| same == place).is_some_and(|(_, old)| old.is(part)) {
                changes.push((*place, Some(part.clone())));
            }
        }
        changes.extend(stored.map(|(gone, _)| (*gone, None)));
        changes
    }
}

fn large_output(step: &StepProgress) -> Option<&Arc<RawValue>> {
    step.output.as_ref().filter(|output| output.get().len() > OUTPUT_IN_ROW)
}

impl Progress {
    pub fn parts(&self) -> Parts {
        let of_steps = self.steps.iter().enumerate().flat_map(|(step, whole)| {
            let output = large_output(whole).map(|output| (step.into(), Part::Output(output.clone())));
            let items = whole.items.iter().enumerate();
            output.into_iter().chain(
                items.map(move |(item, each)| (Place { step, item: Some(item) }, Part::Item(each.clone()))),
            )
        });
        Parts(of_steps.collect())
    }

    /// What the saga's row holds.
    pub fn without_parts(&self) -> Cow<'_, Self> {
        let mut row = Cow::Borrowed(self);
        for (index, step) in self.steps.iter().enumerate() {
            if !step.items.is_empty() {
                row.to_mut().steps[index].items = Vec::new();
            }
            if large_output(step).is_some() {
                row.to_mut().steps[index].output = None;
            }
        }
        row
    }

    /// Puts stored parts back into a row's progress. `None` if they do not fit it.
    pub fn join(&mut self, mut parts: Vec<(Place, Part)>) -> Option<Parts> {
        parts.sort_by_key(|(place, _)| *place);
        for (place, part) in &parts {
            let step = self.steps.get_mut(place.step)?;
            match part {
                Part::Item(item) if place.item == Some(step.items.len()) => step.items.push(item.clone()),
                Part::Item(_) => return None,
                Part::Output(output) => step.output = Some(output.clone()),
            }
        }
        Some(Parts(parts.into()))
    }
}
