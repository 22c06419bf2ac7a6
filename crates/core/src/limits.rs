//! Sizes that Estorno refuses to exceed. `docs/limits.md` lists them for users.

use std::time::Duration;

pub const PAYLOAD_BYTES: usize = 16 << 20;
/// An event's id, topic, key, type, content type, correlation id and causation id, each.
pub const ATTRIBUTE_BYTES: usize = 1024;
pub const EVENT_HEADERS_BYTES: usize = 16 << 10;

pub(crate) const SAGA_ID_BYTES: usize = 255;
pub const SAGA_INPUT_BYTES: usize = 1 << 20;
pub const RESPONSE_BYTES: usize = 1 << 20;
pub(crate) const JSON_DEPTH: usize = 127;
/// The digits of a number in arithmetic or a comparison. A number that is only carried may have more.
pub(crate) const NUMBER_DIGITS: u32 = 1000;
pub const STEPS: usize = 100;
/// Of one step with `for_each`.
pub(crate) const ITEMS: usize = 1000;
/// The outputs and computed bodies that one saga keeps.
pub const SAGA_BYTES: usize = 16 << 20;
/// All the sagas in a node's memory. Past it, large ones wait in the database.
pub const LIVE_SAGA_BYTES: usize = 192 << 20;
/// Replies, signals and repairs that one saga keeps until it can apply them.
pub const DEFERRED: usize = 128;
/// Events that a route to a signal has set aside. With more, it holds the timeouts of all its sagas.
pub const HELD_SIGNALS: usize = 100_000;
pub(crate) const PARTICIPANT_CONCURRENCY: usize = 1024;
/// Of all the calls of one case of a saga test.
pub(crate) const TEST_ATTEMPTS: usize = 50_000;
/// A test does not explore running out of more `attempts` than these.
pub(crate) const EXPLORED_ATTEMPTS: u32 = 1000;
pub(crate) const URL_BYTES: usize = 16 << 10;

/// The most that a proxy's `max_body` may be.
pub(crate) const PROXY_BODY_BYTES: usize = 64 << 20;
/// What one proxy has in flight with a key. Each request counts as its body, and [`PROXY_REQUEST_BYTES`] more.
pub const PROXY_BYTES: usize = 256 << 20;
pub const PROXY_REQUEST_BYTES: usize = 256 << 10;

/// To the API, and again to all the proxies.
pub const CONNECTIONS: u64 = 10_000;
pub const REQUEST_HEAD_BYTES: usize = 64 << 10;
/// The bodies of the API's requests in flight.
pub const API_BYTES: usize = 128 << 20;

pub const ROUTES: usize = 256;
pub const FILE_BYTES: usize = 1 << 20;
pub const NAME_BYTES: usize = 64;
pub(crate) const EXPRESSION_BYTES: usize = 4096;
pub(crate) const EXPRESSION_DEPTH: u16 = 32;
/// The budget of one evaluation. `expression/budget.rs` says what a step is.
pub(crate) const EXPRESSION_STEPS: usize = 30_000_000;
pub(crate) const ROUTE_CONCURRENCY: usize = 1024;
/// Requests a second.
pub const RATE: u64 = 100_000;
pub(crate) const BATCH_EVENTS: usize = 2048;
pub const BATCH_BYTES: usize = 16 << 20;
pub(crate) const SOURCES: usize = 64;
pub(crate) const HEADER_COLUMNS: usize = 32;
pub(crate) const ROUTE_TOPICS: usize = 256;
/// Messages that a route has taken from a broker and not yet acknowledged.
pub const UNACKNOWLEDGED: usize = 2048;

/// Peers, and probes.
pub(crate) const OTHERS: usize = 64;
pub(crate) const FLOW_ARROWS: usize = 500;
/// Of one flow, for an audit or a comparison.
pub const OBSERVED_INSTANCES: usize = 20_000;
pub const OBSERVED_EVENTS: usize = 200_000;
/// The events and sagas in one trace.
pub const TRACED: usize = 5000;
/// The events that one erasure takes, and the sagas. Another erasure takes the rest.
pub const ERASED: usize = 100_000;
/// The ids that an audit gives for one finding, other than missing events.
pub const AUDIT_EXAMPLES: usize = 100;
pub const PROBE_BYTES: usize = 1 << 20;

/// The most rows that a list shows, and the most sagas of one repair.
pub const LISTED: usize = 100_000;
/// Of a list over HTTP.
pub const PAGE: usize = 1000;

/// Longer errors are cut before they are stored or logged.
pub const ERROR_CHARS: usize = 500;
pub const RETRY_AFTER: Duration = Duration::from_secs(3600);
/// Keeps every sum of a time and a duration far from overflow.
pub const DURATION: Duration = Duration::from_secs(100 * 366 * 24 * 3600);

/// An operator's note. A blank one is none.
pub fn checked_note(note: Option<&str>) -> crate::error::Result<Option<&str>> {
    match note.filter(|note| !note.trim().is_empty()) {
        Some(note) if note.chars().count() > ERROR_CHARS => {
            Err(crate::invalid!("a note has at most {ERROR_CHARS} characters"))
        }
        note => Ok(note),
    }
}
