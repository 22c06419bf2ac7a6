//! Which call of a saga: a step or one of its items, and a phase.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Action,
    Compensate,
}

impl Phase {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Action => "action",
            Self::Compensate => "compensate",
        }
    }
}

/// A step, or one item of a step with `for_each`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Place {
    pub step: usize,
    pub item: Option<usize>,
}

impl From<usize> for Place {
    fn from(step: usize) -> Self {
        Self { step, item: None }
    }
}

impl Place {
    pub(crate) fn step_id(self, nonce: &str) -> String {
        let Self { step, item } = self;
        item.map_or_else(|| format!("{nonce}-{step}"), |item| format!("{nonce}-{step}.{item}"))
    }

    pub(crate) fn call_key(self, nonce: &str, phase: Phase) -> String {
        format!("{}-{}", self.step_id(nonce), phase.as_str())
    }
}

/// The nonce of the saga that made the call with this key, and which of its calls that is.
pub(super) fn parse_call_key(key: &str) -> Option<(&str, Place, Phase)> {
    let (step_id, phase) = key.rsplit_once('-')?;
    let phase = [Phase::Action, Phase::Compensate].into_iter().find(|known| known.as_str() == phase)?;
    let (nonce, place) = step_id
        .split_once('-')
        .filter(|(nonce, _)| nonce.bytes().all(|byte| byte.is_ascii_alphanumeric()))?;
    let place = match place.split_once('.') {
        Some((step, item)) => Place { step: step.parse().ok()?, item: Some(item.parse().ok()?) },
        None => Place { step: place.parse().ok()?, item: None },
    };
    Some((nonce, place, phase))
}
