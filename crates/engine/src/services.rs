//! This service's database and its peers', for all that looks across them.

use std::time::Duration;

use estorno_core::{config::Peer, environment::Environment, error::Result, text::one_line};
use estorno_store::{Store, unavailable};
use serde::Serialize;

/// For one question to a peer.
const PATIENCE: Duration = Duration::from_secs(30);

/// What could not be found out. It never counts as fine.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, thiserror::Error, utoipa::ToSchema)]
#[error("cannot read `{service}`: {cause}")]
pub struct Unknown {
    pub service: String,
    pub cause: String,
}

pub struct Service {
    pub name: String,
    store: Result<Store>,
}

pub struct Services {
    pub store: Store,
    /// This one first.
    pub all: Vec<Service>,
}

impl Service {
    pub async fn ask<T, F>(&self, question: impl FnOnce(Store) -> F) -> Result<T, Unknown>
    where
        F: Future<Output = estorno_store::Result<T>>,
    {
        let unknown = |cause: &str| Unknown { service: self.name.clone(), cause: one_line(cause) };
        let store = self.store.as_ref().map_err(|error| unknown(&error.to_string()))?;
        let timed_out = |_| Err(unavailable(format!("no answer within {PATIENCE:?}")));
        let answer = tokio::time::timeout(PATIENCE, question(store.clone())).await;
        answer.unwrap_or_else(timed_out).map_err(|error| unknown(&error.to_string()))
    }
}

impl Services {
    /// Makes no connection yet.
    pub fn new(name: &str, store: Store, peers: &[Peer], environment: &Environment) -> Self {
        let peers = peers.iter().map(|Peer { name, database }| {
            let database = database.as_ref().map_err(|problem| problem.kind.error(&problem.message));
            let store = database.and_then(|database| Store::open_to_read(database, environment));
            Service { name: name.clone(), store }
        });
        let own = Service { name: name.to_owned(), store: Ok(store.clone()) };
        Self { all: std::iter::once(own).chain(peers).collect(), store }
    }

    /// With no name, this one.
    pub fn get(&self, peer: Option<&str>) -> &Service {
        self.all[1..].iter().find(|service| Some(&*service.name) == peer).unwrap_or(&self.all[0])
    }

    /// This one, and these peers or else every peer.
    pub fn with(&self, peers: Option<&[String]>) -> Vec<&Service> {
        let chosen =
            self.all[1..].iter().filter(|service| peers.is_none_or(|peers| peers.contains(&service.name)));
        self.all[..1].iter().chain(chosen).collect()
    }
}
