//! The definitions that this node knows: its files, its Rust code, and those that running sagas began on.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use estorno_core::{
    invalid,
    saga::{Definition, Invocation, Outcome},
    text::{normalized, stable_hash},
};
use estorno_store::{Result, SHARDS, Store};
use futures_util::future::BoxFuture;

use crate::{
    context::{Context, DATABASE_PAUSE},
    files::Definitions,
    troubles::Subject,
};

/// Long enough to store a saga on a definition, or to pin it again.
pub(super) const SHORTEST_PIN: Duration = Duration::from_secs(10);
const LONGEST_PIN_GAP: Duration = Duration::from_secs(3600);

/// One phase of a step defined in Rust.
pub type Function = Arc<dyn Fn(Invocation) -> BoxFuture<'static, Outcome> + Send + Sync>;

pub(crate) struct Catalog {
    store: Store,
    known: Mutex<Known>,
    /// How long its definitions outlast this node.
    kept: Duration,
}

#[derive(Default)]
struct Known {
    /// What new sagas start on.
    current: Definitions,
    /// By saga, and then by name.
    functions: HashMap<String, HashMap<String, Function>>,
    /// By hash.
    pinned: HashMap<String, Arc<Definition>>,
}

/// `None` if any node can run the saga.
pub(super) fn home_shard(name: &str, definition: &Definition) -> Option<i64> {
    definition.functions().next().map(|_| rust_shard(name))
}

fn rust_shard(name: &str) -> i64 {
    SHARDS + (stable_hash(name.as_bytes()) >> 2) as i64
}

impl Catalog {
    pub fn new(store: Store, current: Definitions, retention: Duration) -> Self {
        Self {
            store,
            kept: retention.max(SHORTEST_PIN),
            known: Mutex::new(Known { current, ..Known::default() }),
        }
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().expect("no panic holds this lock")
    }

    pub fn add(
        &self,
        name: &str,
        definition: Definition,
        functions: HashMap<String, Function>,
    ) -> Result<()> {
        let mut known = self.known();
        if known.current.contains_key(name) {
            return Err(invalid!("there is a saga named `{name}` already"));
        }
        known.current.insert(name.to_owned(), definition.into());
        known.functions.insert(name.to_owned(), functions);
        Ok(())
    }

    pub fn current(&self) -> Definitions {
        self.known().current.clone()
    }

    /// Those that this node can run.
    pub fn shards(&self) -> Vec<i64> {
        (0..SHARDS).chain(self.known().functions.keys().map(|name| rust_shard(name))).collect()
    }

    pub(super) fn function(&self, saga: &str, name: &str) -> Option<Function> {
        self.known().functions.get(saga)?.get(name).cloned()
    }

    /// Stores the present definitions, and makes those of Rust sagas the ones that other processes start.
    pub(super) async fn publish_all(&self) -> Result<()> {
        self.pin_all().await?;
        for (name, definition) in self.current().iter().filter(|(name, _)| self.is_in_rust(name)) {
            self.store.publish_definition(name, &definition.hash).await?;
        }
        Ok(())
    }

    pub(super) fn is_in_rust(&self, name: &str) -> bool {
        self.known().functions.contains_key(name)
    }

    /// Keeps retention from deleting the present definitions. It never returns.
    pub(super) async fn keep_pinning(&self, context: &Context) {
        let subject = Subject::new("definitions", "", None);
        let gap = (self.kept / 4).min(LONGEST_PIN_GAP);
        let mut pause = gap;
        loop {
            tokio::time::sleep(pause).await;
            let pinned = self.pin_all().await;
            context.troubles.note(&subject, &pinned);
            pause = if pinned.is_ok() { gap } else { DATABASE_PAUSE };
        }
    }

    async fn pin_all(&self) -> Result<()> {
        for (name, definition) in self.current() {
            self.store.pin_definition(&definition, self.kept).await?;
            if self.is_in_rust(&name) {
                self.store.keep_published(&name, &definition.hash, self.kept).await?;
            }
        }
        Ok(())
    }

    /// What a new saga of this name starts on.
    pub(super) async fn named(&self, name: &str) -> Result<Option<Arc<Definition>>> {
        let name = &normalized(name);
        let own = self.known().current.get(name).cloned();
        if own.is_some() { Ok(own) } else { Ok(self.store.published_definition(name).await?.map(Arc::new)) }
    }

    pub(super) async fn pinned(&self, hash: &str) -> Result<Arc<Definition>> {
        if let Some(definition) = self.known().pinned.get(hash) {
            return Ok(definition.clone());
        }
        let definition = Arc::new(self.store.definition(hash).await?);
        self.known().pinned.insert(hash.to_owned(), definition.clone());
        Ok(definition)
    }

    /// Those that came from files.
    pub(super) fn of_files(&self) -> Definitions {
        self.current().into_iter().filter(|(name, _)| !self.is_in_rust(name)).collect()
    }

    pub(super) async fn replace(&self, name: &str, definition: Definition) -> Result<()> {
        self.store.pin_definition(&definition, self.kept).await?;
        self.known().current.insert(name.to_owned(), definition.into());
        Ok(())
    }

    pub(super) fn remove(&self, name: &str) {
        self.known().current.remove(name);
    }
}
