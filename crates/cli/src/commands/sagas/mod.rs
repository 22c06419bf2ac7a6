//! `estorno sagas`.

mod repair;
mod show;

use std::{path::PathBuf, time::Duration};

use estorno_core::{
    config::Basics,
    limits,
    saga::{Definition, SagaState},
    source::parse_duration,
};
use estorno_engine::{
    files::Files,
    orchestrator::{NewSaga, StartError, enqueue, wait_in_store},
};
use estorno_store::{SagaFilter, SagaKey, Store};

pub(crate) use self::show::entry_row;
use self::show::show;
use crate::{
    Options,
    failure::{Failure, Outcome},
    output::{age, table},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start a saga. The same id and input is the same saga
    Start {
        name: String,
        /// Default: a random UUID
        id: Option<String>,
        /// The input, as JSON
        #[arg(long, value_name = "JSON", default_value = "{}")]
        input: String,
        /// Read the input from a file, or from stdin if it is -
        #[arg(long, value_name = "FILE", conflicts_with = "input")]
        input_file: Option<PathBuf>,
        /// Passed to every call. Default: the saga's id
        #[arg(long, value_name = "ID")]
        correlation_id: Option<String>,
        /// Wait this long for it to end, and exit with 1 unless it completes
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        wait: Option<Duration>,
    },
    /// List sagas, newest first
    List {
        /// Only sagas of this name
        #[arg(long)]
        name: Option<String>,
        /// Only sagas with this id or correlation id
        #[arg(long)]
        id: Option<String>,
        /// Only running, compensating, completed or compensated ones
        #[arg(long, value_parser = parse_state)]
        state: Option<SagaState>,
        /// Only those that need an operator
        #[arg(long)]
        stuck: bool,
        /// The most rows to show
        #[arg(long, default_value_t = 100, value_parser = super::limit_parser())]
        limit: usize,
    },
    /// Show a saga, its steps and the timeline of every attempt
    Show { name: String, id: String },
    /// Draw a definition, or with an id a saga in its present state, as a Mermaid diagram
    Graph { name: String, id: Option<String> },
    #[command(flatten)]
    Repair(repair::Command),
    /// List the replies that named no saga's call, newest first
    Strays {
        /// The most rows to show
        #[arg(long, default_value_t = 100, value_parser = super::limit_parser())]
        limit: usize,
    },
}

fn parse_state(text: &str) -> Result<SagaState, &'static str> {
    serde_json::from_value(text.into()).map_err(|_| "use running, compensating, completed or compensated")
}

pub async fn run(options: &Options, command: Command) -> Outcome {
    if let Command::Graph { name, id: None } = &command {
        return show::graph_of_file(options, name).await;
    }
    let (store, basics) = super::connect(options).await?;
    match command {
        Command::Start { name, id, input, input_file, correlation_id, wait } => {
            let input = input_file
                .map_or(Ok(input.into_bytes()), |path| super::read_input(&path, limits::SAGA_INPUT_BYTES))?;
            let id = id.unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
            let new = NewSaga {
                name: &name,
                id: &id,
                input: &input,
                correlation_id: correlation_id.as_deref(),
                traceparent: None,
            };
            let definition =
                definition(&basics, &name, async || Ok(store.published_definition(&name).await?)).await?;
            let saga = enqueue(&store, &definition.into(), new).await.map_err(|error| match error {
                StartError::Invalid(message) => Failure::usage(message),
                other => Failure::Failed(other.to_string()),
            })?;
            follow(options, &store, &saga.key(), wait).await
        }
        Command::List { name, id, state, stuck, limit } => {
            list(options, &store, &SagaFilter { name, id, state, stuck, ..SagaFilter::default() }, limit)
                .await
        }
        Command::Show { name, id } => show(options, &store, &SagaKey { name, id }).await.map(drop),
        Command::Graph { name, id } => {
            show::graph(options, &store, &SagaKey { name, id: id.unwrap_or_default() }).await
        }
        Command::Repair(command) => repair::run(options, &store, command).await,
        Command::Strays { limit } => strays(options, &store, limit).await,
    }
}

/// From its file, or else from `published`, which has those that a process defines in Rust.
async fn definition(
    basics: &Basics,
    name: &str,
    published: impl AsyncFnOnce() -> Outcome<Option<Definition>>,
) -> Outcome<Definition> {
    let mut files = Files::read(&basics.sagas)?.sagas(None);
    if let Some(at) = files.iter().position(|(known, _)| known == name) {
        return Ok(files.swap_remove(at).1?);
    }
    let unknown = || StartError::unknown_name(name, files.iter().map(|(known, _)| known.as_str()));
    published().await?.ok_or_else(|| Failure::usage(unknown().to_string()))
}

async fn follow(options: &Options, store: &Store, key: &SagaKey, wait: Option<Duration>) -> Outcome {
    if store.live_nodes().await? == 0 {
        eprintln!("No node is running: the saga is stored, and begins when `estorno run` starts.");
    }
    if let Some(patience) = wait {
        tokio::time::timeout(patience, wait_in_store(store, key)).await.unwrap_or(Ok(None))?;
    }
    let saga = show(options, store, key).await?;
    if wait.is_none() || saga.progress.state == SagaState::Completed { Ok(()) } else { Err(Failure::Found) }
}

async fn list(options: &Options, store: &Store, filter: &SagaFilter, limit: usize) -> Outcome {
    let sagas = store.sagas(filter, limit).await?;
    options.report(&sagas, || {
        let rows = sagas.iter().map(|saga| {
            [
                saga.name.clone(),
                saga.id.clone(),
                saga.state.clone(),
                age(Some(saga.started_at)),
                saga.stuck_reason.clone().unwrap_or_default(),
            ]
        });
        if sagas.is_empty() {
            "No saga matches.".to_owned()
        } else {
            table(["NAME", "ID", "STATE", "AGE", "STUCK"], rows)
        }
    })?;
    super::note_limit(sagas.len(), limit);
    Ok(())
}

async fn strays(options: &Options, store: &Store, limit: usize) -> Outcome {
    let strays = store.strays(None, limit).await?;
    options.report(&strays, || {
        let rows = strays.iter().map(|stray| {
            let to = stray.reply_to.as_deref().unwrap_or("(no causation id)").to_owned();
            [age(Some(stray.received_at)), stray.event_id.clone().unwrap_or_default(), to, stray.body.clone()]
        });
        if strays.is_empty() {
            "No reply has gone astray.".to_owned()
        } else {
            table(["AGE", "EVENT", "REPLY TO", "BODY"], rows)
        }
    })?;
    super::note_limit(strays.len(), limit);
    Ok(())
}
