//! `stdout:` routes: one CloudEvent in JSON on each line.

use std::{collections::BTreeMap, io::Write, sync::LazyLock, time::Duration};

use async_trait::async_trait;
use base64::{Engine, prelude::BASE64_STANDARD};
use estorno_core::relay::{Failure, Fault};
use serde_json::{Value, json, value::RawValue};
use tokio::sync::{mpsc, oneshot};

use crate::{Envelope, Transport};

const LINES_PER_WRITE: usize = 256;

type Line = (String, oneshot::Sender<Result<(), String>>);

/// One thread writes for all routes, so that lines never mix and a full pipe blocks nothing else.
static OUTPUT: LazyLock<mpsc::Sender<Line>> = LazyLock::new(|| {
    let (sender, mut queue) = mpsc::channel::<Line>(LINES_PER_WRITE);
    std::thread::spawn(move || {
        let mut lines = Vec::new();
        while queue.blocking_recv_many(&mut lines, LINES_PER_WRITE) > 0 {
            lines.retain(|(_, reply)| !reply.is_closed());
            let text: String = lines.iter().map(|(line, _)| line.as_str()).collect();
            let written = std::io::stdout().write_all(text.as_bytes()).map_err(|error| error.to_string());
            lines.drain(..).for_each(|(_, reply)| _ = reply.send(written.clone()));
        }
    });
    sender
});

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
        let (reply, written) = oneshot::channel();
        let write = async {
            let _ = OUTPUT.send((line(envelope), reply)).await;
            written.await.expect("the writing thread never ends")
        };
        let late = |_| Err(format!("nothing has read it for {:?}", self.timeout));
        let written = tokio::time::timeout(self.timeout, write).await.unwrap_or_else(late);
        written.map_err(|error| Failure::new(Fault::Unreachable, format!("cannot write to stdout: {error}")))
    }
}
