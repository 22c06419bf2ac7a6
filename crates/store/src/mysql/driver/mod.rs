//! Connecting to MySQL or MariaDB, and running statements on it.

mod client;
mod connect;
mod errors;
mod text;
mod wire;

pub(super) use self::{
    client::Client,
    errors::{LOCK_WAIT_TIMEOUT, error_number},
    text::stale_unless,
    wire::query,
};
