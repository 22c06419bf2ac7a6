//! `estorno sources suggest`. All but the source itself is printed as comments, so the output can be added to the file.

use std::collections::BTreeMap;

use estorno_core::{
    config::{Capture, Mapping},
    tables::Preview,
    text::one_line,
};
use estorno_engine::files;
use jiff::Timestamp;
use serde::Serialize;

use crate::{
    failure::{Failure, Outcome},
    options::Options,
    output::fields,
};

/// More are read than shown, to see the values of a status.
const READ_ROWS: usize = 50;
const SHOWN_ROWS: usize = 3;

#[derive(Serialize)]
struct Suggestion {
    source: String,
    /// What must change before it can run.
    needs: Option<String>,
    warnings: Vec<String>,
    events: Vec<ShownEvent>,
}

#[derive(Serialize)]
struct ShownEvent {
    id: String,
    topic: String,
    key: Option<String>,
    #[serde(rename = "type")]
    kind: Option<String>,
    time: Timestamp,
    headers: BTreeMap<String, String>,
    payload: Option<String>,
    /// Why it would not be sent.
    not_sent: Option<String>,
}

pub(super) async fn run(options: &Options, table: &str) -> Outcome {
    let environment = files::environment();
    let basics = files::load_basics(&options.config, &environment)?;
    let store = super::open_to_read(&basics.database, &environment)?;
    let tables = store.capture().ok_or_else(|| Failure::usage("a source needs Postgres or MySQL"))?;
    let sample = tables.sample(&basics.database.in_schema(table), READ_ROWS).await?;
    let keys = sample.suggest(table, basics.database.supports_wal);
    let mut suggestion = Suggestion {
        source: format!("[[source]]\n{keys}"),
        needs: None,
        warnings: Vec::new(),
        events: Vec::new(),
    };
    match Mapping::parse(&keys, &basics.database) {
        Err(problem) => suggestion.needs = Some(problem.message),
        Ok(mapping) => {
            let previews = sample.preview(&mapping, Timestamp::now()).unwrap_or_default();
            suggestion.events = previews.into_iter().take(SHOWN_ROWS).map(ShownEvent::from).collect();
            suggestion.warnings = sample.describe_unused(&mapping);
            let found =
                sample.judge(&mapping, basics.capture.reads_wal, Timestamp::now()).unwrap_or_default();
            suggestion.warnings.extend(found.iter().map(|warning| format!("Take care: {warning}.")));
            suggestion.needs = if mapping.deleted_by_application && !basics.capture.reads_wal {
                Some("set `capture = \"wal\"` under [outbox], or `deleted_by_application = false` if the rows stay".into())
            } else {
                let capture = Capture { sources: vec![mapping], ..basics.capture };
                tables.check_tables(&capture).await.err().map(|error| options.with_config(&error.to_string()))
            };
        }
    }
    options.report(&suggestion, || suggestion.describe())
}

impl From<Preview> for ShownEvent {
    fn from(Preview { event, mark }: Preview) -> Self {
        let parked = event.defect.map(|defect| format!("it would be parked: {}", defect.message));
        Self {
            id: event.id,
            topic: event.topic,
            key: event.key,
            kind: event.kind,
            time: event.time,
            headers: event.headers.into_iter().collect(),
            payload: event.payload.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()),
            not_sent: mark.map(|mark| format!("its mark is {mark}")).or(parked),
        }
    }
}

impl Suggestion {
    fn describe(&self) -> String {
        let mut remarks =
            Vec::from_iter(self.needs.iter().map(|needs| format!("Before it can run: {needs}")));
        remarks.extend(self.warnings.iter().cloned());
        if !self.events.is_empty() {
            remarks.push("The newest rows would become:".into());
        } else if self.needs.is_none() {
            remarks.push("There is no row to show.".into());
        }
        remarks.extend(self.events.iter().map(ShownEvent::describe));
        let comments = Vec::from_iter(
            remarks.join("\n\n").lines().map(|line| format!("# {line}").trim_end().to_owned()),
        );
        format!("\n{}\n\n{}", self.source, comments.join("\n"))
    }
}

impl ShownEvent {
    fn describe(&self) -> String {
        let headers = (!self.headers.is_empty()).then(|| serde_json::json!(self.headers).to_string());
        let all = [
            ("id", Some(self.id.clone())),
            ("topic", Some(self.topic.clone())),
            ("key", self.key.clone()),
            ("type", self.kind.clone()),
            ("time", Some(self.time.to_string())),
            ("headers", headers),
            (
                "payload",
                Some(self.payload.clone().unwrap_or_else(|| "none, which is a tombstone on Kafka".into())),
            ),
            ("not sent", self.not_sent.clone()),
        ];
        fields(all.map(|(name, value)| (name, value.map(|value| one_line(&value)))))
    }
}
