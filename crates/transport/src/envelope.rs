//! An event as every transport sees it.

use estorno_core::event::Event;

pub struct Envelope<'a> {
    pub event: &'a Event,
    /// The configured `service`.
    pub source: &'a str,
    /// The route's own headers, which outrank the event's.
    pub headers: Vec<(&'a str, String)>,
}

impl Envelope<'_> {
    /// The CloudEvents attributes, with `None` for those that this event lacks.
    pub(crate) fn attributes(&self) -> [(&'static str, Option<String>); 9] {
        let event = self.event;
        [
            ("specversion", Some("1.0".to_owned())),
            ("id", Some(event.id.clone())),
            ("source", Some(self.source.to_owned())),
            ("type", Some(event.kind_or_topic().to_owned())),
            ("time", Some(event.time.to_string())),
            ("topic", Some(event.topic.clone())),
            ("partitionkey", event.key.clone()),
            ("correlationid", Some(event.correlation_id.clone())),
            ("causationid", event.causation_id.clone()),
        ]
    }
}
