//! Finding and releasing idempotency keys.

use estorno_core::{limits, text::one_line};
use estorno_store::{KeyFilter, KeyState, KeySummary};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Operator;
use crate::{
    failure::{Failure, Outcome},
    output::word,
};

/// Give either `key` or `all`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Release {
    pub key: Option<String>,
    /// Which caller's key, where several have it.
    pub scope: Option<String>,
    /// Every key whose outcome is unknown.
    #[serde(default)]
    pub all: bool,
    /// Even if the key's request is running or has finished, and so will run twice.
    #[serde(default)]
    pub force: bool,
}

#[derive(Serialize, ToSchema)]
pub struct Released {
    pub released: usize,
}

impl Operator {
    /// Fails if the filter names a key, and nobody has it.
    pub async fn find_keys(&self, filter: &KeyFilter, limit: usize) -> Outcome<Vec<KeySummary>> {
        match self.store().keys(filter, limit).await? {
            keys if keys.is_empty() && filter.key.is_some() => {
                let hint = if filter.scope.is_some() {
                    "in that scope; give the whole SCOPE that `show` prints"
                } else {
                    "(give it without quotes)"
                };
                Err(Failure::Missing(format!("there is no such key {hint}")))
            }
            keys => Ok(keys),
        }
    }

    pub async fn release_keys(&self, Release { key, scope, all, force }: Release) -> Outcome<Released> {
        if all == key.is_some() || (all && force) {
            return Err(Failure::usage("give either `key` or `all`, and `force` only with `key`"));
        }
        let filter = KeyFilter { key, scope, ..KeyFilter::default() };
        if !all {
            check_releasable(self.find_keys(&filter, limits::LISTED).await?, force)?;
        }
        Ok(Released {
            released: self.store().release_keys(&KeyFilter { only_unknown: !force, ..filter }).await?,
        })
    }
}

fn check_releasable(mut keys: Vec<KeySummary>, force: bool) -> Outcome {
    let state = word(keys[0].state);
    keys.retain(|key| force || key.state == KeyState::Unknown);
    let scopes = Vec::from_iter(keys.iter().map(|key| one_line(&key.scope)));
    match keys.len() {
        0 => Err(Failure::Failed(format!(
            "the key's request is {state}; with --force, a repeat would run it again"
        ))),
        1 => Ok(()),
        _ => Err(Failure::Failed(format!(
            "several callers have this key; choose one with --scope: {}",
            scopes.join(", ")
        ))),
    }
}
