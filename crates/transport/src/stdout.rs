//! `stdout:` routes: one CloudEvent in JSON on each line.

use std::{collections::BTreeMap, fmt::Display, io::Write, sync::LazyLock, time::Duration};

use async_trait::async_trait;
use base64::{Engine, prelude::BASE64_STANDARD};
use estorno_core::relay::{Failure, Fault};
use serde_json::{Value, json, value::RawValue};

use crate::{
    Envelope, Transport,
    batches::{BatchResult, BatchSender, Batches},
};

/// One thread writes for all routes, so that lines never mix and a full pipe blocks nothing else.
static OUTPUT: LazyLock<Batches<Lines>> = LazyLock::new(|| {
    let (batches, work) = Batches::new(Lines);
    let runtime = tokio::runtime::Builder::new_current_thread().build().expect("it opens nothing");
    std::thread::spawn(move || runtime.block_on(work));
    batches
});

struct Lines;

impl BatchSender for Lines {
    type Entry = String;
    const MOST_ENTRIES: usize = 256;
    const MOST_BYTES: usize = 1 << 20;
    const BATCHES_IN_FLIGHT: usize = 1;

    fn size(line: &String) -> usize {
        line.len()
    }

    async fn send(&self, lines: &[String]) -> BatchResult {
        std::io::stdout().write_all(lines.concat().as_bytes()).map_err(cannot_write)?;
        Ok(vec![Ok(()); lines.len()])
    }
}

fn cannot_write(cause: impl Display) -> Failure {
    Failure::new(Fault::Unreachable, format!("cannot write to stdout: {cause}"))
}

pub struct Stdout {
    pub timeout: Duration,
}

fn line(envelope: Envelope) -> String {
    let event = envelope.event;
    let attributes =
        envelope.attributes().into_iter().filter_map(|(name, value)| Some((name, Value::from(value?))));
    let mut fields: Vec<_> = attributes
        .chain([("datacontenttype", json!(event.content_type))])
        .map(|(name, value)| (name, value.to_string()))
        .collect();
    let own = event.headers.iter().map(|(name, value)| (name.as_str(), value.clone()));
    let headers: BTreeMap<_, _> = own.chain(envelope.headers).collect();
    fields.extend((!headers.is_empty()).then(|| ("headers", json!(headers).to_string())));
    fields.extend(event.payload.as_deref().map(|payload| match std::str::from_utf8(payload) {
        // Copied rather than parsed, so that numbers keep every digit. In valid JSON a line break is only spacing.
        Ok(text)
            if event.content_type.contains("json") && serde_json::from_str::<&RawValue>(text).is_ok() =>
        {
            ("data", text.replace(['\r', '\n'], " "))
        }
        Ok(text) => ("data", json!(text).to_string()),
        Err(_) => ("data_base64", json!(BASE64_STANDARD.encode(payload)).to_string()),
    }));
    let fields: Vec<_> = fields.into_iter().map(|(name, value)| format!("\"{name}\":{value}")).collect();
    format!("{{{}}}\n", fields.join(","))
}

#[async_trait]
impl Transport for Stdout {
    async fn send(&self, envelope: Envelope<'_>) -> Result<(), Failure> {
        let written = tokio::time::timeout(self.timeout, OUTPUT.send(line(envelope))).await;
        written
            .unwrap_or_else(|_| Err(cannot_write(format_args!("nothing has read it for {:?}", self.timeout))))
    }
}
