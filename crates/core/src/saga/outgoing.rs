//! Events that a saga writes to the outbox, in the commit of a transition.

use serde::Serialize;
use serde_json::{json, value::RawValue};

use super::{
    run::Run,
    state::{Progress, SagaState},
};
use crate::{event::TRACEPARENT, text::matches_pattern};

pub const NEWS_PREFIX: &str = "estorno.saga.";

#[derive(Debug, Clone)]
pub struct Outgoing {
    pub id: String,
    pub topic: String,
    pub key: String,
    pub kind: Option<String>,
    pub headers: Option<String>,
    pub correlation_id: String,
    pub payload: String,
    /// The outbox may have this id. That row is replaced if it has been delivered, and is enough if it has not.
    pub is_repeat: bool,
}

#[derive(Serialize)]
struct News<'a> {
    name: &'a str,
    id: &'a str,
    state: SagaState,
    stuck_reason: &'a Option<String>,
    cause: &'a Option<String>,
    input: &'a RawValue,
    output: &'a Option<Box<RawValue>>,
}

/// The topics that tell what has become of a saga.
pub fn news_topics(saga: &str) -> [String; 3] {
    ["completed", "compensated", "stuck"].map(|what| format!("{NEWS_PREFIX}{saga}.{what}"))
}

/// A bare `*` does not ask, or every route with no `topics` would get the news of every saga.
pub fn asks_for(pattern: &str, topic: &str) -> bool {
    pattern.starts_with("estorno.") && matches_pattern(pattern, topic)
}

impl Outgoing {
    /// The event for a saga that has ended or become stuck between `before` and `after`, if it has and is wanted.
    pub fn news(
        run: &Run,
        before: &Progress,
        after: &Progress,
        version: i64,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Option<Self> {
        let what = match after.state {
            _ if before.state.has_ended() => return None,
            state if state.has_ended() => state.as_str(),
            _ if before.stuck.is_none() && after.stuck.is_some() => "stuck",
            _ => return None,
        };
        let topic = Some(format!("{NEWS_PREFIX}{}.{what}", run.name)).filter(|topic| is_wanted(topic))?;
        let Progress { state, stuck, cause, output, .. } = after;
        let news = News {
            name: &run.name,
            id: &run.id,
            state: *state,
            stuck_reason: stuck,
            cause,
            input: &run.input,
            output,
        };
        Some(Self {
            id: format!("{}-{what}-{version}", run.nonce),
            topic,
            key: run.id.clone(),
            kind: None,
            headers: after.traceparent.as_ref().map(|parent| json!({TRACEPARENT: parent}).to_string()),
            correlation_id: run.correlation_id.clone(),
            payload: serde_json::to_string(&news).expect("it has only string keys"),
            is_repeat: false,
        })
    }
}
