//! Capture on Postgres, beyond each route's own polling: the replication slot, and the application's own tables.

mod capturer;
mod catalog;
mod cleanup;
mod copy;
mod follow;
mod layout;
mod login;
mod mapping;
mod operations;
mod pgoutput;
mod publication;
mod replication;
mod slot;
mod source;
mod status;
mod stream;
