//! Capture on Postgres, beyond each route's own polling: the replication slot, and the application's own tables.

mod capturer;
mod catalog;
mod cleanup;
mod column;
mod copy;
mod event;
mod follow;
mod import;
mod layout;
mod login;
mod mapping;
mod mark;
mod operations;
mod pgoutput;
mod publication;
mod replication;
mod sample;
mod scan;
mod settings;
mod slot;
mod source;
mod status;
mod stream;
