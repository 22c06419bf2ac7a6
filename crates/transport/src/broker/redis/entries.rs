//! A stream's entries, from Redis's answers.

use std::collections::BTreeMap;

use estorno_core::received::{Received, plain_text};
use jiff::Timestamp;
use redis::{FromRedisValue, Value};

/// Milliseconds, and a count within them.
pub(super) type EntryId = (u64, u64);

pub(super) fn text((millis, count): EntryId) -> String {
    format!("{millis}-{count}")
}

pub(super) fn parse_id(text: &str) -> Option<EntryId> {
    let (millis, count) = text.split_once('-')?;
    millis.parse().ok().zip(count.parse().ok())
}

pub(super) fn list(value: Value) -> std::vec::IntoIter<Value> {
    match value {
        Value::Map(pairs) => pairs.into_iter().map(|(name, value)| Value::Array(vec![name, value])).collect(),
        other => other.into_sequence().unwrap_or_default(),
    }
    .into_iter()
}

pub(super) fn bytes(value: Value) -> Vec<u8> {
    Vec::from_redis_value(value).unwrap_or_default()
}

/// Each entry's id, and its names and values in turn. The crate's own types refuse a name that is not UTF-8.
pub(super) fn entries(value: Value) -> Vec<(EntryId, Vec<Vec<u8>>)> {
    let entry = |entry| {
        let mut parts = list(entry);
        let id = String::from_redis_value(parts.next()?).ok()?;
        Some((parse_id(&id)?, parts.flat_map(list).map(bytes).collect()))
    };
    list(value).filter_map(entry).collect()
}

pub(super) fn received(stream: &str, id: EntryId, fields: Vec<Vec<u8>>) -> Received {
    let mut fields = fields.into_iter();
    let mut fields: BTreeMap<_, _> =
        std::iter::from_fn(|| Some((plain_text(fields.next()?), fields.next()?))).collect();
    let is_cloud_event = fields.contains_key("specversion");
    let payload = fields.remove("data").or_else(|| {
        let as_text = |(name, value)| {
            (name, String::from_utf8(value).unwrap_or_else(|error| plain_text(error.into_bytes())))
        };
        let object = (!is_cloud_event).then(|| std::mem::take(&mut fields))?;
        Some(serde_json::Value::from_iter(object.into_iter().map(as_text)).to_string().into())
    });
    Received {
        topic: stream.to_owned(),
        key: None,
        headers: fields.into_iter().collect(),
        // Another producer's `id` or `type` is likely to be its entity's.
        prefix: if is_cloud_event { "" } else { "ce_" },
        stable_id: Some(format!("{stream}:{}", text(id)).into()),
        time: id.0.try_into().ok().and_then(|millis| Timestamp::from_millisecond(millis).ok()),
        payload: payload.map(Into::into),
    }
}
