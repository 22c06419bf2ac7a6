//! Every test that needs a database or the binary. Run them with `scripts/test`.

#[macro_use]
mod support;

mod access;
mod api;
mod audit;
mod bad_rows;
mod branches;
mod brokers;
mod capacity;
mod commands;
mod console;
mod consuming;
mod crashes;
mod debezium;
mod delivery;
mod docs;
mod doctor;
mod embedded;
mod examples;
mod flows;
mod guards;
mod hosting;
mod layer;
mod library;
mod lists;
mod messages;
mod nodes;
mod openapi;
mod overload;
mod proxy;
mod reading;
mod rehearse;
mod repair;
mod rust_sagas;
mod saga_files;
mod saga_repair;
mod sagas;
mod shop;
mod slot;
mod sources;
mod store;
mod stored;
mod telemetry;
mod waits;
mod wal;
