//! `estorno sagas`.

use std::{
    io::Read,
    path::{Path, PathBuf},
    time::Duration,
};

use estorno_core::{limits, saga::SagaState, source::parse_duration, text::one_line};
use estorno_engine::{
    files,
    orchestrator::{NewSaga, SagaView, StartError, enqueue, wait_in_store},
};
use estorno_store::{SagaFilter, SagaKey, Store, StoredSaga};

use crate::{
    Options,
    failure::{Failure, Outcome},
    output::{age, fields, table, word},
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
        /// Wait this long for it to end, and exit with 1 unless it completes
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        wait: Option<Duration>,
    },
    /// List sagas, newest first
    List {
        /// Only sagas of this name
        #[arg(long)]
        name: Option<String>,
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
    /// Show a saga and each of its steps
    Show { name: String, id: String },
}

fn parse_state(text: &str) -> Result<SagaState, &'static str> {
    serde_json::from_value(text.into()).map_err(|_| "use running, compensating, completed or compensated")
}

pub async fn run(options: &Options, command: Command) -> Outcome {
    let (store, basics) = super::connect(options).await?;
    match command {
        Command::Start { name, id, input, input_file, wait } => {
            let input = input_file.map_or(Ok(input.into_bytes()), |path| read_input(&path))?;
            let id = id.unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
            let new = NewSaga { name: &name, id: &id, input: &input, correlation_id: None };
            let saga =
                enqueue(&store, &files::load_sagas(&basics.sagas, None)?, new).await.map_err(|error| {
                    match error {
                        StartError::UnknownName(message) | StartError::Invalid(message) => {
                            Failure::usage(message)
                        }
                        other => Failure::Failed(other.to_string()),
                    }
                })?;
            follow(options, &store, &saga.key(), wait).await
        }
        Command::List { name, state, stuck, limit } => {
            list(options, &store, &SagaFilter { name, state, stuck }, limit).await
        }
        Command::Show { name, id } => show(options, &store, &SagaKey { name, id }).await.map(drop),
    }
}

fn read_input(path: &Path) -> Outcome<Vec<u8>> {
    let path = if path == "-" { Path::new("/dev/stdin") } else { path };
    let mut input = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(limits::SAGA_INPUT_BYTES as u64 + 1).read_to_end(&mut input));
    read.map(|_| input).map_err(|error| Failure::usage(format!("cannot read {}: {error}", path.display())))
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

async fn show(options: &Options, store: &Store, key: &SagaKey) -> Outcome<StoredSaga> {
    let missing = || {
        Failure::Failed(format!(
            "there is no saga `{}` with the id `{}`",
            one_line(&key.name),
            one_line(&key.id)
        ))
    };
    let saga = store.saga(key).await?.ok_or_else(missing)?;
    let view = SagaView::from(&saga);
    options.report(&view, || describe(&view))?;
    Ok(saga)
}

fn describe(saga: &SagaView) -> String {
    let facts = fields([
        ("saga", Some(format!("{} {}", saga.name, saga.id))),
        ("state", Some(word(saga.state))),
        ("stuck", saga.stuck_reason.map(str::to_owned)),
        ("cause", saga.cause.map(str::to_owned)),
        ("started", Some(saga.started_at.to_string())),
        ("ended", saga.ended_at.map(|time| time.to_string())),
        ("input", Some(saga.input.to_string())),
    ]);
    let steps = saga.steps.iter().map(|step| {
        let state = word(step.state) + if step.in_doubt { ", in doubt" } else { "" };
        let attempts = match step.compensation_attempts {
            0 => step.attempts.to_string(),
            undoing => format!("{}, {undoing} to undo", step.attempts),
        };
        let last = step.error.or(step.output.map(|output| output.get())).unwrap_or_default();
        [step.name.to_owned(), state, attempts, last.to_owned()]
    });
    format!("{facts}\n\n{}", table(["STEP", "STATE", "ATTEMPTS", "ERROR OR OUTPUT"], steps))
}
