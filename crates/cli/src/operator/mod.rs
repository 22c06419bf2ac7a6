//! What an operator can see and do. The commands, the API and the console share it.

pub mod capture;
pub mod concern;
pub mod erasure;
pub mod events;
pub mod flows;
pub mod keys;
pub mod routes;
pub mod saga_words;
pub mod sagas;
pub mod scheduled;
pub mod stalls;
pub mod status;

use std::{path::PathBuf, sync::Arc};

use estorno_core::config::Basics;
use estorno_engine::{
    services::Services,
    trace::{By, Trace},
};
use estorno_store::Store;

pub struct Operator {
    pub services: Arc<Services>,
    pub basics: Basics,
    /// Of `estorno.toml`.
    pub config_path: PathBuf,
}

impl Operator {
    pub const USUAL_TRACE: usize = 200;

    pub fn store(&self) -> &Store {
        &self.services.store
    }

    pub async fn trace(&self, id: &str, by: Option<By>, limit: usize) -> Trace {
        self.services.trace(id, by, &self.basics.consumers, limit).await
    }
}
