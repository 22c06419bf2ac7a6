//! Applies changes in the folder of sagas to a running node.

use std::time::Duration;

use estorno_core::{config::Config, environment::Environment, error::Kind, invalid};
use estorno_store::Result;

use super::catalog::Catalog;
use crate::{
    context::Context,
    files::{self, Files},
};

/// A change counts once two looks in a row agree, since the start of a half-written file may be a valid saga.
const LOOK_GAP: Duration = Duration::from_millis(500);

impl Catalog {
    /// Never returns.
    pub(super) async fn follow_files(&self, context: &Context) {
        let environment = &*context.environment;
        let mut seen = None;
        let mut applied = None;
        let mut configs = context.config.subscribe();
        loop {
            tokio::time::sleep(LOOK_GAP).await;
            // A file that the old routes did not fit may fit the new ones.
            applied.take_if(|_| configs.has_changed().unwrap_or_default());
            let config = &*configs.borrow_and_update().clone();
            let folder = config.sagas.clone();
            let Ok(look) = tokio::task::spawn_blocking(move || Files::read(&folder)).await else {
                continue;
            };
            let look = Some(look.map_err(|problem| Kind::Invalid.wrap(problem)));
            if look == seen && look != applied {
                match &look {
                    Some(Ok(files)) if self.reload(files, config, environment).await.is_err() => continue,
                    Some(Err(problem)) => tracing::error!("the sagas stay as they were: {problem}"),
                    _ => {}
                }
                applied.clone_from(&look);
            }
            seen = look;
        }
    }

    async fn reload(&self, files: &Files, config: &Config, environment: &Environment) -> Result<()> {
        let mut gone = self.of_files();
        for (name, parsed) in files.sagas(Some(environment)) {
            let old = gone.remove(&name);
            let parsed = parsed.map_err(|problem| Kind::Invalid.wrap(problem)).and_then(|definition| {
                if self.is_in_rust(&name) {
                    return Err(invalid!("this process defines it in Rust"));
                }
                files::check_loops(config, &name, &definition).map(|()| definition)
            });
            match parsed {
                Ok(definition) if old.as_ref().is_some_and(|old| old.hash == definition.hash) => {}
                Ok(definition) => {
                    self.replace(&name, definition).await?;
                    tracing::info!("new sagas named `{name}` start on its file as it is now");
                }
                Err(problem) if old.is_some() => {
                    tracing::error!("the saga `{name}` stays as it was: {problem}")
                }
                Err(problem) => tracing::error!("the saga `{name}` is not loaded: {problem}"),
            }
        }
        for name in gone.keys() {
            if let Some(route) = files::routes_starting(config, name).next() {
                tracing::error!(
                    "the saga `{name}` stays as it was: its file is gone, but the route `{}` starts it",
                    route.name
                );
            } else {
                self.remove(name);
                tracing::info!("the file of the saga `{name}` is gone, so no new one starts");
            }
        }
        Ok(())
    }
}
