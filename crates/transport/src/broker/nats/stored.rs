//! Reading a message through JetStream's API, for one at which the client would drop its connection.

use std::str::FromStr;

use async_nats::{HeaderName, jetstream};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use estorno_core::error::{Kind, Result};
use jiff::Timestamp;
use serde_json::{Value as Json, json};

use crate::broker::errors::unavailable;

const NO_MESSAGE: u64 = 10037;

pub(super) struct Stored {
    pub sequence: u64,
    pub time: Timestamp,
    pub subject: String,
    headers: Vec<u8>,
    pub payload: Bytes,
}

impl Stored {
    /// The subject's first message from that sequence on.
    pub async fn next(
        jetstream: &jetstream::Context,
        (stream, subject): (&str, &str),
        sequence: u64,
    ) -> Result<Option<Self>> {
        let ask = json!({"seq": sequence, "next_by_subj": subject});
        let answer: Json =
            jetstream.request(format!("STREAM.MSG.GET.{stream}"), &ask).await.map_err(unavailable)?;
        if answer["error"]["err_code"] == NO_MESSAGE {
            return Ok(None);
        }
        let message = &answer["message"];
        let bytes = |field: &str| BASE64_STANDARD.decode(message[field].as_str().unwrap_or_default()).ok();
        let read = || {
            Some(Self {
                sequence: message["seq"].as_u64()?,
                time: message["time"].as_str()?.parse().ok()?,
                subject: message["subject"].as_str()?.to_owned(),
                headers: bytes("hdrs")?,
                payload: bytes("data")?.into(),
            })
        };
        read()
            .map(Some)
            .ok_or_else(|| Kind::Unavailable.error(format!("the server answered {}", answer["error"])))
    }

    /// After the line with the version.
    fn lines(&self) -> impl Iterator<Item = &[u8]> {
        self.headers
            .split(|byte| *byte == b'\n')
            .skip(1)
            .map(<[u8]>::trim_ascii)
            .filter(|line| !line.is_empty())
    }

    pub fn headers(&self) -> impl Iterator<Item = (String, &[u8])> {
        self.lines().filter_map(|line| {
            let (name, value) = line.split_at(line.iter().position(|byte| *byte == b':')?);
            Some((String::from_utf8_lossy(name).into_owned(), value[1..].trim_ascii()))
        })
    }

    pub fn is_readable(&self) -> bool {
        let is_sound = |line| {
            let name = str::from_utf8(line).ok().and_then(|line| line.split_once(':'));
            name.is_some_and(|(name, _)| HeaderName::from_str(name).is_ok())
        };
        // JSON has no way to give a subject that is not UTF-8.
        !self.subject.contains(char::REPLACEMENT_CHARACTER)
            && (self.headers.is_empty() || self.headers.starts_with(b"NATS/1.0\r\n"))
            && self.lines().all(is_sound)
    }
}
