mod checker;
mod mending;
mod plan;
mod property;
mod rules;
mod world;

use std::sync::Arc;

use jiff::Timestamp;

use super::*;
use crate::source::Source;

fn parse(text: &str) -> Result<Definition, String> {
    Definition::parse(Source { path: "order.toml", text }).map_err(|problem| problem.to_string())
}

fn begin(definition: Arc<Definition>) -> Saga {
    let input = Run::parse_input(br#"{"cents": 250}"#).unwrap();
    let (name, id, nonce) = ("order".into(), "pedido nº 1".into(), "n".into());
    let run = Run { name, id, nonce, correlation_id: "c".into(), input, started_at: Timestamp::UNIX_EPOCH };
    Saga::begin(run, definition)
}

fn answer(status: u16, body: &str) -> Outcome {
    let status = status.try_into().unwrap();
    Outcome::Answered(Response { status, body: body.to_owned().into(), ..Response::default() })
}

/// As an owner whose routes are never behind.
fn next(saga: &mut Saga, now: Timestamp, may_call: impl FnMut(&Call) -> bool) -> Next {
    saga.expired_waits(now).iter().for_each(|expired| saga.confirm_expired(expired));
    saga.next(now, may_call)
}

fn mail(content: Content, sent_at: Timestamp) -> Mail {
    Mail::new("m".into(), content, sent_at)
}

fn reply(key: &str, status: u16, body: &str) -> Content {
    Content::Reply(
        Reply::parse(key, Some(&status.to_string()), None, (body.as_bytes(), Default::default())).unwrap().1,
    )
}
