//! The operations of `crate::relay`.

mod outbox;
mod ownership;
mod repairs;
mod routes;
