//! `estorno sagas signal`, `retry`, `abort`, `resolve` and `upgrade`.

use std::collections::BTreeMap;

use estorno_core::{
    error::Result,
    invalid,
    saga::{Content, Definition, Resolution, SagaState},
    text::{normalized, one_line},
};
use estorno_engine::orchestrator::{Receipt, Repair, RepairResult};
use estorno_store::{Listed, SagaFilter, SagaKey, SagaSummary, Store};

use crate::{
    commands::{limit_parser, refuse_empty, typed_name},
    failure::{Failure, Outcome},
    options::Options,
    output::{count, table, word},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Send the signal that a step waits for, or will
    #[command(override_usage = "estorno sagas signal [OPTIONS] <NAME> <ID> <SIGNAL>\n       \
                                estorno sagas signal [OPTIONS] <--name <NAME>|--state <STATE>|--stuck> <SIGNAL>")]
    Signal {
        /// The saga's name and id, unless a filter chooses, and then the signal's name
        #[arg(value_name = "NAME ID SIGNAL", num_args = 1..=3, required = true)]
        words: Vec<String>,
        /// The signal's body, which becomes the step's output
        #[arg(long, value_name = "JSON", default_value = "{}")]
        data: String,
        #[command(flatten)]
        common: Common,
    },
    /// Make a saga's waiting or halted calls now
    Retry(Chosen),
    /// Undo a saga that has not reached its pivot, once its calls in flight have ended
    Abort(Chosen),
    /// Tell a saga what became of a step, when it cannot find out
    ///
    /// Estorno takes your word for it. It makes no call for the outcome that you give, and checks nothing with the
    /// participant. The saga then goes on from there, and the command prints what it does next.
    Resolve {
        /// The step, or one item of it, such as reserve[2]. Leave it out for a failed `output`
        #[arg(long, value_parser = typed_name)]
        step: Option<String>,
        /// done, refused or compensated
        #[arg(long = "as", value_name = "WHAT", value_parser = parse_resolution)]
        resolution: Resolution,
        /// The output of a step that is done
        #[arg(long, value_name = "JSON")]
        output: Option<String>,
        /// Pass a step as done though Estorno never called it, because you did its work by hand
        #[arg(long)]
        untried: bool,
        #[command(flatten)]
        chosen: Chosen,
    },
}

#[derive(clap::Args)]
pub struct Chosen {
    /// The saga's name and id, unless a filter chooses
    #[arg(value_names = ["NAME", "ID"], num_args = 0..=2)]
    saga: Vec<String>,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
pub struct Common {
    /// Why, for the saga's history. `resolve` requires it
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
    /// Every saga of this name that has not ended
    #[arg(long, help_heading = "Filter", value_parser = typed_name)]
    name: Option<String>,
    /// Only running or compensating ones
    #[arg(long, value_parser = super::parse_state, help_heading = "Filter")]
    state: Option<SagaState>,
    /// Only those that need an operator
    #[arg(long, help_heading = "Filter")]
    stuck: bool,
    /// The most sagas to take, newest first
    #[arg(long, default_value_t = Repair::USUAL_SAGAS, value_parser = limit_parser(), help_heading = "Filter")]
    limit: usize,
}

fn parse_resolution(text: &str) -> Result<Resolution> {
    serde_json::from_value(text.into()).map_err(|_| invalid!("use done, refused or compensated"))
}

pub async fn run(options: &Options, store: &Store, command: Command) -> Outcome {
    let (content, Chosen { saga, common }) = match command {
        Command::Signal { mut words, data, common } => (
            Content::signal(&words.pop().unwrap_or_default(), refuse_empty("signal", data.as_bytes())?),
            Chosen { saga: words, common },
        ),
        Command::Retry(chosen) => (Ok(Content::Retry), chosen),
        Command::Abort(chosen) => (Ok(Content::Abort), chosen),
        Command::Resolve { step, resolution, output, untried, chosen } => {
            let output =
                output.as_ref().map(|output| refuse_empty("output", output.as_bytes())).transpose()?;
            (Content::resolve(step, resolution, output, untried), chosen)
        }
    };
    let Common { note, name, state, stuck, limit } = common;
    let repair = content.and_then(|content| Repair::new(content, note.as_deref())).map_err(Failure::usage)?;
    let repair = if saga.is_empty() { repair.by_filter() } else { repair };
    let sagas = match (&saga[..], name.is_some() || state.is_some() || stuck) {
        ([name, id], false) => vec![SagaKey { name: normalized(name), id: id.clone() }],
        ([], true) => {
            let found = store
                .sagas(&SagaFilter { name, state, stuck, open: true, ..SagaFilter::default() }, limit)
                .await?;
            if found.len() >= limit {
                eprintln!("Only the newest {limit} are taken; --limit takes more.");
            }
            found.into_iter().map(SagaSummary::key).collect()
        }
        _ => {
            return Err(Failure::usage(
                "give either a saga's name and id, or a filter: --name, --state or --stuck",
            ));
        }
    };
    report(options, &repair.send(store, &sagas, None).await?)
}

pub async fn upgrade(
    options: &Options,
    store: &Store,
    definition: Definition,
    (name, id): (String, Option<String>),
    note: Option<&str>,
) -> Outcome {
    let repair = Repair::new(Content::upgrade(definition.into()), note).map_err(Failure::usage)?;
    if let Some(id) = id {
        return report(options, &repair.send(store, &[SagaKey { name, id }], None).await?);
    }
    let mut filter = SagaFilter { name: Some(name), open: true, ..SagaFilter::default() };
    let mut receipts = Vec::new();
    loop {
        let page = store.sagas(&filter, Repair::USUAL_SAGAS).await?;
        let Some(last) = page.last() else { return report(options, &receipts) };
        filter.after = Some(last.page_token());
        receipts
            .extend(repair.send(store, &Vec::from_iter(page.into_iter().map(SagaSummary::key)), None).await?);
    }
}

fn report(options: &Options, receipts: &[Receipt]) -> Outcome {
    options.report(&receipts, || describe(receipts))?;
    let is_taken =
        |receipt: &Receipt| matches!(receipt.result, RepairResult::Applied | RepairResult::Pending);
    if receipts.iter().all(is_taken) { Ok(()) } else { Err(Failure::Found) }
}

fn describe(receipts: &[Receipt]) -> String {
    let others = receipts.iter().filter(|receipt| receipt.result != RepairResult::Applied);
    let rows: Vec<_> = others
        .map(|Receipt { saga, result, detail }| {
            [saga.name.clone(), saga.id.clone(), word(result), detail.clone().unwrap_or_default()]
        })
        .collect();
    let summary = format!("Applied to {}.", count(receipts.len() - rows.len(), "saga"));
    let applied = receipts.iter().filter(|receipt| receipt.result == RepairResult::Applied);
    let mut effects = BTreeMap::<_, usize>::new();
    applied
        .filter_map(|receipt| receipt.detail.as_deref())
        .for_each(|effect| *effects.entry(effect).or_default() += 1);
    let summary = effects.into_iter().fold(summary, |summary, (effect, sagas)| match receipts.len() {
        1 => format!("{summary} {}", one_line(effect)),
        _ => format!("{summary}\n{}: {}", count(sagas, "saga"), one_line(effect)),
    });
    match rows.len() {
        _ if receipts.is_empty() => "No saga matches.".to_owned(),
        0 => summary,
        _ => format!("{}\n\n{summary}", table(["NAME", "ID", "RESULT", "WHY"], rows)),
    }
}
