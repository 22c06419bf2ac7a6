//! Which node works on what.
//!
//! Nodes never talk to each other. Each reads the same [`Roster`] from the database, works out the same shares, takes
//! the free leases of its own share and gives up the rest. A lease proves nothing, because its node may have been
//! frozen since it looked: only a write that is fenced by the lease's [`Token`] is safe from a takeover.

mod member;
mod share;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
pub use member::{Member, Move};
use serde::{Deserialize, Serialize};

pub const SHARD_PREFIX: &str = "sagas:";
const SAGA_PREFIX: &str = "saga:";

pub fn shard_lease(shard: i64) -> String {
    format!("{SHARD_PREFIX}{shard}")
}

pub fn is_shard(lease: &str) -> bool {
    lease.starts_with(SHARD_PREFIX)
}

/// The sagas of one name, as work that a node offers to do, or has trouble with.
pub fn saga_work(name: &str) -> String {
    format!("{SAGA_PREFIX}{name}")
}

pub fn is_saga_work(work: &str) -> bool {
    work.starts_with(SAGA_PREFIX)
}

pub fn flow_lease(flow: &str) -> String {
    format!("flow:{flow}")
}

pub fn route_lease(route: &str) -> String {
    format!("route:{route}")
}

/// Random rather than a counter, since a counter rewinds when the database is restored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Token(pub i64);

/// What a node tells the others. These field names are a storage format.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Offer {
    /// Its host and process id, for people.
    pub name: String,
    /// Of its process.
    pub started_at: Timestamp,
    pub reload: Reload,
    /// The leases that it can work on, each with a hash of the settings that nodes must not take turns with.
    pub leases: BTreeMap<String, u64>,
    /// The names of the sagas and the variables that it has.
    pub abilities: BTreeSet<String>,
    pub troubles: Vec<Trouble>,
}

/// How a node stands to its configuration's file.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default)]
pub struct Reload {
    /// When it last took a change.
    pub applied_at: Option<Timestamp>,
    /// Why it has not taken the file as it is now.
    pub error: Option<String>,
    /// The keys that have changed, and that it reads only when it starts.
    pub needs_restart: Vec<String>,
}

/// Some of a node's work that keeps failing.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Trouble {
    /// Such as `route:NAME`, `saga:NAME` or `retention`.
    pub work: String,
    pub since: Timestamp,
    /// The last one.
    pub error: String,
}

#[derive(Debug, Clone)]
pub struct Holder {
    pub node: String,
    pub token: Token,
}

/// The nodes that are alive, by id, and the leases that they hold, by name.
#[derive(Debug, Clone, Default)]
pub struct Roster {
    pub nodes: BTreeMap<String, Offer>,
    pub holders: BTreeMap<String, Holder>,
}

impl Roster {
    pub fn leases_of<'a>(&'a self, node: &'a str) -> impl Iterator<Item = &'a String> {
        self.holders.iter().filter(move |(_, holder)| holder.node == node).map(|(name, _)| name)
    }

    pub fn is_offered(&self, lease: &str) -> bool {
        self.nodes.values().any(|offer| offer.leases.contains_key(lease))
    }
}

#[cfg(test)]
mod tests;
