//! `estorno events`.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader},
    path::PathBuf,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use estorno_core::{source::parse_duration, text::one_line};
use estorno_store::{Delivery, DeliveryState, EventFilter, Store};
use jiff::Timestamp;
use serde_json::json;

use crate::{
    Options,
    failure::{Doing, Failure, Outcome},
    output::{age, count, fields, table, word},
};

const MOST_IDS: usize = 1_000_000;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List deliveries; by default those that need attention
    List {
        /// Any of parked, held, waiting, unrouted, pending, discarded and delivered, or all
        #[arg(long, value_delimiter = ',', default_value = "parked,held,waiting,unrouted", value_parser = parse_states)]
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
    /// Give up on parked events, or on held or waiting ones named by id, so that their keys move on
    Discard {
        #[command(flatten)]
        selection: Selection,
        /// Delete events that match no route, instead
        #[arg(long, group = "chosen", conflicts_with = "route")]
        unrouted: bool,
    },
    /// Send delivered or discarded events again, with their ids unchanged
    Replay(Selection),
}

#[derive(clap::Args)]
#[group(skip)]
pub struct Filter {
    /// Only on this route
    #[arg(long, group = "chosen")]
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
        }
    }
}

fn parse_states(text: &str) -> Result<Vec<DeliveryState>, String> {
    let states: Vec<_> =
        DeliveryState::ALL.into_iter().filter(|state| text == "all" || word(state) == text).collect();
    if states.is_empty() {
        Err(format!("use all, {}", DeliveryState::ALL.map(word).join(", ")))
    } else {
        Ok(states)
    }
}

pub(super) fn parse_time(text: &str) -> Result<Timestamp, String> {
    let ago = parse_duration(text).map(|age| Timestamp::now() - age);
    ago.or_else(|_| text.parse())
        .or_else(|_| format!("{text}T00:00:00Z").parse())
        .map_err(|_| "use a time such as 2026-01-31T00:00:00Z, a day in UTC, or an age such as 2h".to_owned())
}

pub async fn run(options: &Options, command: Command) -> Outcome {
    let (store, _) = super::connect(options).await?;
    let (done, wanted, changed) = match command {
        Command::List { state, filter, limit } => {
            return list(options, &store, &state.concat(), &filter.with_ids(Vec::new()), limit).await;
        }
        Command::Show { id } => return show(options, &store, id).await,
        Command::Retry(selection) => {
            ("retried", "held or parked", store.retry_events(&selection.into_filter()?).await?)
        }
        Command::Replay(selection) => {
            ("replayed", "delivered or discarded", store.replay_events(&selection.into_filter()?).await?)
        }
        Command::Discard { selection, unrouted: true } => {
            ("discarded", "unrouted", store.discard_unrouted(&selection.into_filter()?).await?)
        }
        Command::Discard { selection, unrouted: false } => (
            "discarded",
            "parked (for unrouted ones, add --unrouted)",
            store.discard_events(&selection.into_filter()?).await?,
        ),
    };
    if changed == 0 {
        return Err(Failure::Failed(format!(
            "no matching event is {wanted}; `estorno events show ID` tells where one stands"
        )));
    }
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

async fn show(options: &Options, store: &Store, id: String) -> Outcome {
    let missing = || Failure::Failed(format!("no stored event has the id `{}`", one_line(&id)));
    let event = store.event(&id).await?.ok_or_else(missing)?;
    let found = store
        .deliveries(&EventFilter { ids: vec![id], ..EventFilter::default() }, &DeliveryState::ALL, usize::MAX)
        .await?;
    let deliveries: Vec<_> = found.into_iter().map(|found| found.delivery).collect();
    let text = event.payload.as_deref().and_then(|payload| std::str::from_utf8(payload).ok());
    let binary =
        event.payload.as_ref().filter(|_| text.is_none()).map(|payload| BASE64_STANDARD.encode(payload));
    let headers: BTreeMap<_, _> = event.headers.iter().cloned().collect();
    let report = json!({
        "id": event.id, "topic": event.topic, "key": event.key, "type": event.kind, "created_at": event.time,
        "content_type": event.content_type, "headers": headers, "correlation_id": event.correlation_id,
        "causation_id": event.causation_id, "payload": text, "payload_base64": binary, "defect": event.defect,
        "deliveries": deliveries,
    });
    options.report(&report, || {
        let names = [
            "id",
            "topic",
            "key",
            "type",
            "created_at",
            "content_type",
            "correlation_id",
            "causation_id",
            "payload",
            "payload_base64",
            "defect",
        ];
        let texts = names.map(|name| (name, report[name].as_str().map(str::to_owned)));
        let headers = ("headers", (!headers.is_empty()).then(|| report["headers"].to_string()));
        let routes = table(["ROUTE", "STATE", "ATTEMPTS", "ERROR"], deliveries.iter().map(delivery_cells));
        format!("{}\n\n{routes}", fields(texts.into_iter().chain([headers])))
    })
}
