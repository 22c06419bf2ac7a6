//! A route's owner's view of the database, from taking the route over until the first error.

mod broker;
mod held;
mod pages;
mod replays;
mod state;

pub use state::RouteSession;
