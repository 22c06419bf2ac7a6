//! The conformance suite: what every store must do, through the store's own operations.

mod cluster;
mod flows;
mod keys;
mod postgres;
mod relay;
mod retention;
mod sagas;

use std::time::Duration;

use estorno_core::{
    config::{Config, Retention, Route},
    environment::Environment,
    leases::{Offer, Token},
    relay::{Checkpoint, Origin, Room},
    saga::{Content, Mail, Progress, Run},
    source::Source,
};
use estorno_store::{
    Claim, KeyChange, KeyFilter, KeyWrite, Letter, RouteSession, SagaKey, SagaWrite, Store, StoredSaga,
    parse_database,
};
use jiff::Timestamp;

use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);
const AMPLE: Room = Room { events: 2048, bytes: 1 << 20 };
pub const KEEP_NO_EVENTS: Retention =
    Retention { outbox: Duration::ZERO, inbox: HOUR, sagas: HOUR, steps: None, idempotency: HOUR };
const LONG_AGO: &str = "'2001-01-01T00:00:00.000Z'";

pub fn route(name: &str, settings: &str) -> Route {
    let text =
        format!("database = 'sqlite://unused'\n[[route]]\nname = '{name}'\nto = 'stdout:'\n{settings}");
    let config = Config::parse(
        Source { path: "test", text: &text },
        "".as_ref(),
        &Environment::default(),
        parse_database,
    );
    config.unwrap().routes.remove(0)
}

pub fn is_stale<T>(result: estorno_store::Result<T>) -> bool {
    result.is_err_and(|error| error.is(estorno_store::Kind::Stale))
}

async fn lease(store: &Store, node: &str) -> Token {
    store.join(node, &Offer::default(), HOUR).await.unwrap();
    store.acquire("work", node).await.unwrap().unwrap()
}

pub async fn own(store: &Store, route: &Route) -> (RouteSession, Token) {
    store.register_routes(std::slice::from_ref(route)).await.unwrap();
    let token = lease(store, "first").await;
    (store.open_route(route, token).await.unwrap(), token)
}

/// Reads one page that has events, and commits its last one as delivered.
async fn deliver_page(session: &mut RouteSession, room: Room) -> Vec<String> {
    loop {
        let page = session.read(room).await.unwrap();
        let mark = match page.events.last() {
            Some((_, Origin::Source(cursor))) if page.has_more => Some(cursor.clone()),
            _ => page.passed,
        };
        session.commit(Checkpoint { mark, ..Checkpoint::default() }, None).await.unwrap();
        if !page.events.is_empty() || !page.has_more {
            return page.events.into_iter().map(|(event, _)| event.id).collect();
        }
    }
}

fn saga(id: &str, version: i64, fence: Option<Token>) -> SagaWrite {
    let run = Run {
        name: "order".into(),
        id: id.into(),
        nonce: format!("nonce of {id}"),
        correlation_id: id.into(),
        input: Run::parse_input(br#"{"nul": "\u0000"}"#).unwrap(),
        started_at: Timestamp::UNIX_EPOCH,
    };
    let (progress, wake_at) = (Progress::default(), Some(Timestamp::UNIX_EPOCH));
    let saga = StoredSaga {
        run,
        shard: 0,
        definition: "hash".into(),
        progress,
        parts: Default::default(),
        wake_at,
        ended_at: None,
        waits_for: None,
        version,
    };
    SagaWrite::new(saga, fence)
}
