//! The ways in which an event or a saga's call leaves the process, and a broker's message enters it.
//!
//! This crate is internal and its API changes between releases.

mod batches;
mod broker;
mod client;
mod egress;
mod envelope;
mod patience;
mod server;
mod stdout;
mod upstream;
mod webhook;

use async_trait::async_trait;
pub use broker::{Interest, Places, Subscribe, Subscription, publisher, subscriber};
pub use client::HttpClient;
pub use envelope::Envelope;
use estorno_core::{checkup::Finding, error::Result, relay::Failure};
pub use server::{Listener, make_room_for_connections, serve};
pub use stdout::Stdout;
pub use upstream::{Streamed, Undelivered, Upstream, whole};
pub use webhook::Webhook;

/// A route's destination.
#[async_trait]
pub trait Transport: Send + Sync {
    /// `Ok` means that the destination has taken responsibility for the event.
    ///
    /// The relay calls this for many keys at once, and for one event of a key at a time.
    async fn send(&self, envelope: Envelope<'_>) -> Result<(), Failure>;

    /// Connects, and looks for ways in which the destination could lose events of these topics. It sends none.
    async fn examine(&self, _topics: &[String]) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }
}
