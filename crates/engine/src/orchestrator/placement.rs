//! Where a saga should run. In a rollout, nodes differ in the files and the variables that they have.

use std::collections::BTreeSet;

use estorno_core::{
    leases::{saga_work, shard_lease},
    saga::Definition,
};
use estorno_store::{SHARDS, StoredSaga};

use super::{Orchestrator, catalog::home_shard};

/// What becomes of a saga that this node cannot take further.
pub(super) enum Elsewhere {
    Shard(i64),
    /// A node that can has no shard yet.
    Soon,
    Nowhere,
}

impl Orchestrator {
    /// The names of this node's sagas and of their variables.
    pub(crate) fn abilities(&self) -> BTreeSet<String> {
        let sagas = self.catalog.current();
        let variables = sagas.values().flat_map(|definition| definition.variables()).map(str::to_owned);
        sagas.keys().map(|name| saga_work(name)).chain(variables).collect()
    }

    pub(super) fn find_node(&self, abilities: &[String]) -> Elsewhere {
        let Some(leases) = self.context.leases.of_other_nodes_with(abilities) else {
            return Elsewhere::Nowhere;
        };
        let first = rand::random_range(0..SHARDS);
        let mut shards = (0..SHARDS).map(|offset| (first + offset) % SHARDS);
        shards.find(|&shard| leases.contains(&shard_lease(shard))).map_or(Elsewhere::Soon, Elsewhere::Shard)
    }

    /// A saga defined in Rust belongs with its code, and one with no definition with a node that has its file.
    pub(super) fn better_shard(&self, saga: &StoredSaga, definition: &Definition) -> Option<i64> {
        let with_its_file =
            || match saga.definition.is_empty().then(|| self.find_node(&[saga_work(&saga.run.name)])) {
                Some(Elsewhere::Shard(shard)) => Some(shard),
                _ => None,
            };
        let shard = home_shard(&saga.run.name, definition).or_else(with_its_file);
        shard.filter(|&shard| shard != saga.shard && saga.ended_at.is_none())
    }
}
