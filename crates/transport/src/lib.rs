//! The ways in which an event or a saga's call leaves the process, and a broker's message enters it.
//!
//! This crate is internal and its API changes between releases.

mod batches;
mod broker;
mod caller;
mod client;
mod egress;
mod envelope;
mod patience;
mod server;
mod stdout;
mod structured;
mod tls;
mod tokens;
mod transport;
mod upstream;
mod webhook;
mod webhook_batch;

pub use broker::{Interest, Places, Subscribe, Subscription, publisher, subscriber};
pub use caller::{Caller, Callers, Turns};
pub use client::HttpClient;
pub use egress::reach;
pub use envelope::Envelope;
pub use server::{Listener, make_room_for_connections, serve};
pub use stdout::Stdout;
pub use tls::check_tls;
pub use transport::Transport;
pub use upstream::{Streamed, Undelivered, Upstream, whole};
pub use webhook::Webhook;
pub use webhook_batch::Batch;
