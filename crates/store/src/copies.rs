//! Held events that came from a broker. Each is stored whole beside its row, whatever its size or defect.

use estorno_core::event::Event;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Result,
    sql::{Row, to_json},
};

pub(crate) const COPY_COLUMNS: &str = "route, position, created_at, id, topic, key, attributes, payload";
/// What [`take_copy`] reads from a copy `o` and its held row `h`.
pub(crate) const COPIED_EVENT: &str = "h.seq, o.id, o.topic, o.key, o.attributes, o.payload";
pub(crate) const WITH_COPY: &str = "JOIN estorno.copies o ON o.route = h.route AND o.position = h.position";
pub(crate) const COPY_SIZE: &str =
    "(CAST(coalesce(octet_length(o.payload), 0) AS bigint) + octet_length(o.attributes))";

/// The fields that no query looks at. This JSON is stored, so its names are fixed.
#[derive(Serialize, Deserialize)]
struct Attributes {
    source: Option<String>,
    r#type: Option<String>,
    content_type: String,
    headers: Vec<(String, String)>,
    correlation_id: String,
    causation_id: Option<String>,
    time: Timestamp,
    #[serde(default)]
    is_undated: bool,
    defect: Option<String>,
}

pub(crate) fn id_of(event: &Event) -> Option<&str> {
    Some(event.id.as_str()).filter(|id| !id.is_empty())
}

pub(crate) fn attributes_of(event: &Event) -> String {
    let Event {
        source,
        kind,
        content_type,
        headers,
        correlation_id,
        causation_id,
        time,
        is_undated,
        defect,
        ..
    } = event.clone();
    let attributes = Attributes {
        source,
        r#type: kind,
        content_type,
        headers,
        correlation_id,
        causation_id,
        time,
        is_undated,
        defect,
    };
    to_json(&attributes)
}

pub(crate) fn take_copy(row: &mut Row) -> Result<Event> {
    let (seq, id, topic, key) =
        (row.take()?, row.take::<Option<_>>()?.unwrap_or_default(), row.take()?, row.take()?);
    let Attributes {
        source,
        r#type: kind,
        content_type,
        headers,
        correlation_id,
        causation_id,
        time,
        is_undated,
        defect,
    } = row.take_json()?;
    let payload = row.take::<Option<Vec<u8>>>()?.map(Into::into);
    Ok(Event {
        seq,
        id,
        source,
        topic,
        key,
        kind,
        content_type,
        headers,
        correlation_id,
        causation_id,
        time,
        is_undated,
        payload,
        defect,
    })
}
