//! `estorno events`.

use std::{
    io::{BufRead, BufReader},
    path::PathBuf,
};

use estorno_store::{Delivery, DeliveryState, EventFilter, Store};
use jiff::Timestamp;
use serde_json::json;

use crate::{
    commands::typed_name,
    failure::{Doing, Failure, Outcome},
    operator::events::{EventRepair, EventReport, NEEDING_ATTENTION, parse_states, parse_time},
    options::Options,
    output::{age, count, fields, table, word},
};

const MOST_IDS: usize = 1_000_000;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List deliveries; by default those that need attention
    List {
        /// Any of parked, held, waiting, unrouted, pending, discarded, delivered and filtered, or all
        #[arg(long, default_value = NEEDING_ATTENTION, value_parser = parse_states)]
        state: Vec<Vec<DeliveryState>>,
        #[command(flatten)]
        filter: Filter,
        /// The most rows to show
        #[arg(long, default_value_t = 100, value_parser = super::limit_parser())]
        limit: usize,
    },
    /// Show an event, and where it stands on each route
    Show { id: String },
    /// Try held or parked events again now, with a fresh allowance of attempts
    Retry(Selection),
    /// Give up on parked events, or on any undelivered ones named by id, so that their keys move on
    Discard {
        #[command(flatten)]
        selection: Selection,
        /// Take events in these states: any of pending, waiting, held and parked
        #[arg(long, value_parser = parse_states, conflicts_with = "unrouted")]
        state: Vec<Vec<DeliveryState>>,
        /// Delete events that match no route, instead
        #[arg(long, conflicts_with = "route")]
        unrouted: bool,
    },
    /// Send delivered or discarded events again, with their ids unchanged
    Replay {
        #[command(flatten)]
        selection: Selection,
        /// Take the events for which a route's `when` was false, instead, and judge them by its present one
        #[arg(long)]
        filtered: bool,
    },
}

#[derive(clap::Args)]
#[group(skip)]
pub struct Filter {
    /// Only on this route
    #[arg(long, group = "chosen", value_parser = typed_name)]
    route: Option<String>,
    /// Only of this topic, in which * is any run of characters
    #[arg(long, group = "chosen")]
    topic: Option<String>,
    /// Only of this key
    #[arg(long, group = "chosen")]
    key: Option<String>,
    /// Only written since then: a time such as 2026-01-31T00:00:00Z, or an age such as 2h
    #[arg(long, group = "chosen", value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Only written before then
    #[arg(long, group = "chosen", value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,
}

#[derive(clap::Args)]
#[group(id = "chosen", required = true, multiple = true)]
pub struct Selection {
    /// Events' ids
    #[arg(value_name = "ID", group = "chosen")]
    ids: Vec<String>,
    /// Read ids from a file, one to a line, or from stdin if it is -
    #[arg(long, value_name = "FILE", group = "chosen")]
    ids_from: Option<PathBuf>,
    #[command(flatten)]
    filter: Filter,
    /// Every event that the command applies to
    #[arg(long, group = "chosen")]
    all: bool,
}

impl Selection {
    fn into_filter(mut self) -> Outcome<EventFilter> {
        if let Some(path) = &self.ids_from {
            let lines = BufReader::new(super::open_file(path)?).lines().take(MOST_IDS + 1);
            let lines: Vec<_> = lines.collect::<Result<_, _>>().doing("read the ids")?;
            let ids = lines.iter().map(|line| line.trim_start_matches('\u{feff}').trim());
            self.ids.extend(ids.filter(|id| !id.is_empty()).map(str::to_owned));
            // With no id, the other conditions would choose every event.
            if self.ids.is_empty() || lines.len() > MOST_IDS {
                return Err(Failure::Failed(format!("--ids-from must give from 1 to {MOST_IDS} ids")));
            }
        }
        Ok(self.filter.with_ids(self.ids))
    }
}

impl Filter {
    fn with_ids(self, ids: Vec<String>) -> EventFilter {
        EventFilter {
            ids,
            route: self.route,
            topic: self.topic,
            key: self.key,
            since: self.since,
            until: self.until,
            after: None,
        }
    }
}

pub async fn run(options: &Options, command: Command) -> Outcome {
    let operator = super::operator(options).await?;
    let mut states = None;
    let (repair, selection) = match command {
        Command::List { state, filter, limit } => {
            return list(options, operator.store(), &state.concat(), &filter.with_ids(Vec::new()), limit)
                .await;
        }
        Command::Show { id } => {
            let event = operator.event(&id).await?;
            return options.report(&event, || describe(&event));
        }
        Command::Retry(selection) => (EventRepair::Retry, selection),
        Command::Replay { selection, filtered: true } => (EventRepair::ReplayFiltered, selection),
        Command::Replay { selection, .. } => (EventRepair::Replay, selection),
        Command::Discard { selection, unrouted: true, .. } => (EventRepair::DiscardUnrouted, selection),
        Command::Discard { selection, state, .. } => {
            states = (!state.is_empty()).then(|| state.concat());
            (EventRepair::Discard, selection)
        }
    };
    let (done, changed) =
        operator.repair_events(repair, &selection.into_filter()?, states.as_deref()).await?;
    options.report(&json!({done: changed}), || format!("{} {done}.", count(changed, "event")))
}

async fn list(
    options: &Options,
    store: &Store,
    states: &[DeliveryState],
    filter: &EventFilter,
    limit: usize,
) -> Outcome {
    let events = store.deliveries(filter, states, limit).await?;
    options.report(&events, || {
        if events.is_empty() && states.contains(&DeliveryState::Delivered) {
            return "No event matches.".to_owned();
        }
        if events.is_empty() {
            let states: Vec<_> = states.iter().map(word).collect();
            return format!("No event is {}. `--state all` lists the others.", states.join(" or "));
        }
        let rows = events.iter().map(|event| {
            let [route, state, attempts, error] = delivery_cells(&event.delivery);
            [
                event.id.clone(),
                event.topic.clone(),
                event.key.clone().unwrap_or_default(),
                age(event.created_at),
                route,
                state,
                attempts,
                error,
            ]
        });
        table(["ID", "TOPIC", "KEY", "AGE", "ROUTE", "STATE", "ATTEMPTS", "ERROR"], rows)
    })?;
    super::note_limit(events.len(), limit);
    Ok(())
}

fn delivery_cells(Delivery { route, state, attempts, error, .. }: &Delivery) -> [String; 4] {
    let attempts = if error.is_some() { attempts.to_string() } else { String::new() };
    [route.clone().unwrap_or_default(), word(state), attempts, error.clone().unwrap_or_default()]
}

fn describe(event: &EventReport) -> String {
    let facts = fields([
        ("id", Some(event.id.clone())),
        ("topic", Some(event.topic.clone())),
        ("key", event.key.clone()),
        ("type", event.kind.clone()),
        ("created_at", Some(event.created_at.to_string())),
        ("content_type", Some(event.content_type.clone())),
        ("correlation_id", Some(event.correlation_id.clone())),
        ("causation_id", event.causation_id.clone()),
        ("payload", event.payload.clone()),
        ("payload_base64", event.payload_base64.clone()),
        ("defect", event.defect.clone()),
        ("headers", (!event.headers.is_empty()).then(|| json!(event.headers).to_string())),
    ]);
    format!(
        "{facts}\n\n{}",
        table(["ROUTE", "STATE", "ATTEMPTS", "ERROR"], event.deliveries.iter().map(delivery_cells))
    )
}
