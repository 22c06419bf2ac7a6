//! `stdout:` routes: one CloudEvent in JSON on each line.

use std::{collections::BTreeMap, sync::LazyLock};

use async_trait::async_trait;
use base64::{Engine, prelude::BASE64_STANDARD};
use estorno_core::relay::{Failure, Fault};
use serde_json::{Value, json, value::RawValue};
use tokio::{io::AsyncWriteExt, sync::Mutex};

use crate::{Envelope, Transport};

/// Shared by all routes, so that lines never mix.
static OUTPUT: LazyLock<Mutex<tokio::io::Stdout>> = LazyLock::new(|| Mutex::new(tokio::io::stdout()));

pub struct Stdout;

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
        let line = line(envelope);
        let mut output = OUTPUT.lock().await;
        let written = async { output.write_all(line.as_bytes()).await.and(output.flush().await) };
        written
            .await
            .map_err(|error| Failure::new(Fault::Unreachable, format!("cannot write to stdout: {error}")))
    }
}
