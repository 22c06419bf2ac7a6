//! `estorno sagas show` and `graph`.

use estorno_core::{
    config::Basics,
    saga::{Entry, UpcomingCall},
    text::one_line,
};
use estorno_engine::{
    files,
    orchestrator::{SagaView, StepView},
};
use estorno_store::{SagaKey, Store, StoredSaga};
use serde::Serialize;

use crate::{
    failure::{Failure, Outcome},
    operator::saga_words::{call_title, entry_row},
    operator::sagas::{Outlook, present_definition},
    options::Options,
    output::{fields, quote, table, word},
};

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    saga: SagaView<'a>,
    #[serde(flatten)]
    outlook: Outlook,
    history: Vec<Entry>,
}

async fn find(store: &Store, key: &SagaKey) -> Outcome<StoredSaga> {
    let missing =
        || format!("there is no saga `{}` with the id `{}`", one_line(&key.name), one_line(&key.id));
    store.saga(key).await?.ok_or_else(|| Failure::Failed(missing()))
}

pub async fn show(options: &Options, store: &Store, basics: &Basics, key: &SagaKey) -> Outcome<StoredSaga> {
    let saga = find(store, key).await?;
    let report = Report {
        saga: SagaView::from(&saga),
        outlook: Outlook::of(&saga, store, basics).await?,
        history: store.history(&saga).await?,
    };
    options.report(&report, || describe(&report, options))?;
    Ok(saga)
}

pub async fn graph(options: &Options, store: &Store, key: &SagaKey) -> Outcome {
    let saga = find(store, key).await?;
    print_diagram(options, store.definition(&saga.definition).await?.diagram(Some(&saga.progress)))
}

/// It needs the database only for a saga that has no file.
pub async fn graph_of_file(options: &Options, name: &str) -> Outcome {
    let basics = files::load_basics(&options.config, &files::environment())?;
    let published =
        async || Ok(crate::commands::connect(options).await?.0.published_definition(name).await?);
    print_diagram(options, present_definition(&basics, name, published).await?.diagram(None))
}

fn print_diagram(options: &Options, diagram: String) -> Outcome {
    options.report(&serde_json::json!({"mermaid": diagram}), || diagram)
}

fn describe(Report { saga, outlook, history }: &Report, options: &Options) -> String {
    let queued = if saga.queued { ", waiting for room at a participant" } else { "" };
    let facts = fields([
        ("saga", Some(format!("{} {}", saga.name, saga.id))),
        ("state", Some(word(saga.state) + queued)),
        ("stuck", saga.stuck_reason.map(str::to_owned)),
        ("cause", saga.cause.map(str::to_owned)),
        ("started", Some(saga.started_at.to_string())),
        ("ended", saga.ended_at.map(|time| time.to_string())),
        ("input", Some(saga.input.to_string())),
        ("output", saga.output.map(ToString::to_string)),
    ]);
    let steps = saga
        .steps
        .iter()
        .flat_map(|step| std::iter::once(step).chain(&step.items))
        .map(|step| step_row(step, options));
    let steps = table(["STEP", "STATE", "ATTEMPTS", "NEXT", "ERROR OR OUTPUT"], steps);
    let timeline = table(["TIME", "STEP", "WHAT", "TOOK", "DETAIL"], history.iter().map(entry_row));
    let upgrade = outlook.has_newer_file.then(|| match &outlook.upgrade_refusal {
        Some(why) => format!("It runs on an earlier version of its file, and cannot be upgraded: {why}"),
        None => format!(
            "It runs on an earlier version of its file. To move it: {} sagas upgrade {} {}",
            options.program(),
            quote(saga.name),
            quote(saga.id)
        ),
    });
    let parts = [facts, steps].into_iter().chain(outlook.next_calls.iter().map(describe_call)).chain(upgrade);
    Vec::from_iter(parts.chain((!history.is_empty()).then_some(timeline))).join("\n\n")
}

fn describe_call(call: &UpcomingCall) -> String {
    let headers = call.headers.iter().map(|(name, value)| ("header", Some(format!("{name}: {value}"))));
    let head = [("next call", Some(call_title(call))), ("to", call.target.clone())];
    fields(
        head.into_iter().chain(headers).chain([("body", call.body.clone()), ("fails", call.error.clone())]),
    )
}

fn step_row(step: &StepView, options: &Options) -> [String; 5] {
    let state = word(step.state) + if step.in_doubt { ", in doubt" } else { "" };
    let attempts = match step.compensation_attempts {
        0 => step.attempts.to_string(),
        undoing => format!("{}, {undoing} to undo", step.attempts),
    };
    let next = step.retry_at.map(|time| format!("retry at {time:.0}"));
    let next = next.or(step.waits_until.map(|time| format!("waits until {time:.0}")));
    let held = step.timeout_held.map(|cause| options.with_config(cause));
    let last = held
        .as_deref()
        .or(step.error)
        .or(step.output.map(|output| output.get()))
        .filter(|_| step.items.is_empty());
    [step.name.to_owned(), state, attempts, next.unwrap_or_default(), last.unwrap_or_default().to_owned()]
}
