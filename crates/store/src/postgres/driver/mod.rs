//! Connecting to Postgres, and running statements on it.

mod address;
mod certificates;
mod charset;
mod client;
mod connect;
pub(super) mod conninfo;
mod errors;
mod parameters;
mod tls;
mod wire;

pub(super) use self::{
    address::Address,
    certificates::end_point,
    charset::unescaped,
    client::{BEGIN, Client},
    connect::Session,
    errors::{copied, failure, sql_state},
    wire::query,
};
