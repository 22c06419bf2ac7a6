//! `estorno sagas`.

mod repair;
mod show;

use std::{path::PathBuf, time::Duration};

use estorno_core::{config::Basics, error::Result, invalid, limits, saga::SagaState, source::parse_duration};
use estorno_engine::orchestrator::{NewSaga, StartError, enqueue, wait_in_store};
use estorno_store::{SagaFilter, SagaKey, Store, StraySignal};

use self::show::show;
use crate::{
    commands::typed_name,
    failure::{Failure, Outcome},
    operator::sagas::present_definition,
    options::Options,
    output::{age, table},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start a saga. The same id and input is the same saga
    Start {
        #[arg(value_parser = typed_name)]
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
        #[arg(long, value_parser = typed_name)]
        name: Option<String>,
        /// Only sagas with this id or correlation id
        #[arg(long)]
        id: Option<String>,
        /// Only running, compensating, completed, compensated or abandoned ones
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
    Show {
        #[arg(value_parser = typed_name)]
        name: String,
        id: String,
    },
    /// Draw a definition, or with an id a saga in its present state, as a Mermaid diagram
    Graph {
        #[arg(value_parser = typed_name)]
        name: String,
        id: Option<String>,
    },
    #[command(flatten)]
    Repair(repair::Command),
    /// Move running sagas to the present file, if their steps so far still fit it
    Upgrade {
        #[arg(value_parser = typed_name)]
        name: String,
        /// Default: every saga of this name that has not ended
        id: Option<String>,
        /// Why, for the sagas' histories
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
    },
    /// List the replies and signals that no saga could use, newest first
    Strays {
        /// The most rows to show
        #[arg(long, default_value_t = 100, value_parser = super::limit_parser())]
        limit: usize,
    },
}

fn parse_state(text: &str) -> Result<SagaState> {
    serde_json::from_value(text.into())
        .map_err(|_| invalid!("use running, compensating, completed, compensated or abandoned"))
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
                input: super::refuse_empty("input", &input)?,
                correlation_id: correlation_id.as_deref(),
                traceparent: None,
                event: None,
            };
            let definition =
                present_definition(&basics, &name, async || Ok(store.published_definition(&name).await?))
                    .await?;
            let saga = enqueue(&store, &definition.into(), new).await.map_err(|error| match error {
                StartError::Invalid(message) => Failure::usage(message),
                other => Failure::Failed(other.to_string()),
            })?;
            follow(options, &store, &basics, &saga.key(), wait).await
        }
        Command::List { name, id, state, stuck, limit } => {
            list(options, &store, &SagaFilter { name, id, state, stuck, ..SagaFilter::default() }, limit)
                .await
        }
        Command::Show { name, id } => show(options, &store, &basics, &SagaKey { name, id }).await.map(drop),
        Command::Graph { name, id } => {
            show::graph(options, &store, &SagaKey { name, id: id.unwrap_or_default() }).await
        }
        Command::Repair(command) => repair::run(options, &store, command).await,
        Command::Upgrade { name, id, note } => {
            let definition =
                present_definition(&basics, &name, async || Ok(store.published_definition(&name).await?))
                    .await?;
            repair::upgrade(options, &store, definition, (name, id), note.as_deref()).await
        }
        Command::Strays { limit } => strays(options, &store, limit).await,
    }
}

async fn follow(
    options: &Options,
    store: &Store,
    basics: &Basics,
    key: &SagaKey,
    wait: Option<Duration>,
) -> Outcome {
    if store.live_nodes().await? == 0 {
        eprintln!(
            "No node is running: the saga is stored, and begins when `{} run` starts.",
            options.program()
        );
    }
    if let Some(patience) = wait {
        tokio::time::timeout(patience, wait_in_store(store, key)).await.unwrap_or(Ok(None))?;
    }
    let saga = show(options, store, basics, key).await?;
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
            let to = match &stray.signal {
                Some(StraySignal { name, saga, reason }) => {
                    format!("the signal `{name}` to {} {}: {reason}", saga.name, saga.id)
                }
                None => format!("a reply to {}", stray.reply_to.as_deref().unwrap_or("(no causation id)")),
            };
            [age(Some(stray.received_at)), stray.event_id.clone().unwrap_or_default(), to, stray.body.clone()]
        });
        if strays.is_empty() {
            "No reply or signal has gone astray.".to_owned()
        } else {
            table(["AGE", "EVENT", "WHAT", "BODY"], rows)
        }
    })?;
    super::note_limit(strays.len(), limit);
    Ok(())
}
