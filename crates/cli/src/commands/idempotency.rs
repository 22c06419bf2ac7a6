//! `estorno idempotency`.

use estorno_store::{KeyFilter, KeyState, KeySummary};

use crate::{
    failure::Outcome,
    operator::keys::Release,
    options::Options,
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
    let operator = super::operator(options).await?;
    match command {
        Command::Show { key, scope, limit } => {
            let filter = KeyFilter { only_unknown: key.is_none(), key, scope, after: None };
            let keys = operator.find_keys(&filter, limit).await?;
            options.report(&keys, || describe(&keys))?;
            super::note_limit(keys.len(), limit);
            Ok(())
        }
        Command::Release { key, scope, all, force } => {
            let done = operator.release_keys(Release { key, scope, all, force }).await?;
            options.report(&done, || format!("{} released.", count(done.released, "key")))
        }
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
