//! `estorno idempotency`.

use estorno_store::{KeyFilter, KeyState, KeySummary, Store};
use serde_json::json;

use crate::{
    Options,
    failure::{Failure, Outcome},
    output::{age, count, table, word},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show a key in each scope that has it; with no key, list those whose outcome is unknown
    Show {
        key: Option<String>,
        /// Only in this scope
        #[arg(long)]
        scope: Option<String>,
        /// The most rows to show
        #[arg(long, default_value_t = 100, value_parser = super::limit_parser())]
        limit: usize,
    },
    /// Forget a key whose outcome is unknown, so that the next repeat runs
    Release {
        #[arg(required_unless_present = "all")]
        key: Option<String>,
        /// Which caller's key, where several have it
        #[arg(long)]
        scope: Option<String>,
        /// Every key whose outcome is unknown
        #[arg(long, conflicts_with = "key")]
        all: bool,
        /// Even if its request is running or has finished, and so will run twice
        #[arg(long, conflicts_with = "all")]
        force: bool,
    },
}

pub async fn run(options: &Options, command: Command) -> Outcome {
    let (store, _) = super::connect(options).await?;
    match command {
        Command::Show { key, scope, limit } => {
            let keys = find(&store, &KeyFilter { only_unknown: key.is_none(), key, scope }, limit).await?;
            options.report(&keys, || describe(&keys))?;
            super::note_limit(keys.len(), limit);
            Ok(())
        }
        Command::Release { key, scope, all, force } => {
            let filter = KeyFilter { key, scope, only_unknown: false };
            if !all {
                check_releasable(find(&store, &filter, estorno_core::limits::LISTED).await?, force)?;
            }
            let released = store.release_keys(&KeyFilter { only_unknown: !force, ..filter }).await?;
            options.report(&json!({"released": released}), || format!("{} released.", count(released, "key")))
        }
    }
}

async fn find(store: &Store, filter: &KeyFilter, limit: usize) -> Outcome<Vec<KeySummary>> {
    match store.keys(filter, limit).await? {
        keys if keys.is_empty() && filter.key.is_some() => {
            let hint = if filter.scope.is_some() {
                "in that scope; give the whole SCOPE that `show` prints"
            } else {
                "(give it without quotes)"
            };
            Err(Failure::Failed(format!("there is no such key {hint}")))
        }
        keys => Ok(keys),
    }
}

fn check_releasable(mut keys: Vec<KeySummary>, force: bool) -> Outcome {
    let state = word(keys[0].state);
    keys.retain(|key| force || key.state == KeyState::Unknown);
    match keys.len() {
        0 => Err(Failure::Failed(format!(
            "the key's request is {state}; with --force, a repeat would run it again"
        ))),
        1 => Ok(()),
        _ => Err(Failure::Failed(format!(
            "several callers have this key; choose one with --scope\n{}",
            describe(&keys)
        ))),
    }
}

fn describe(keys: &[KeySummary]) -> String {
    if keys.is_empty() {
        return "No key has an unknown outcome.".to_owned();
    }
    let rows = keys.iter().map(|key| {
        let unrecorded = (key.state == KeyState::Unknown).then(|| "no answer was recorded".to_owned());
        let answer = key.status.map(|status| status.to_string()).or(key.error.clone()).or(unrecorded);
        let request = key.request.clone().unwrap_or_default();
        [
            key.key.clone(),
            word(key.state),
            age(Some(key.created_at)),
            request,
            answer.unwrap_or_default(),
            key.scope.clone(),
        ]
    });
    table(["KEY", "STATE", "AGE", "REQUEST", "OUTCOME", "SCOPE"], rows)
}
