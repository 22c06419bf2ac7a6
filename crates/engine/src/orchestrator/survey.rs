//! What starts and transitions decide by, kept fresh so that they need no query of their own.

use std::{sync::atomic::Ordering, time::Duration};

use estorno_core::saga::asks_for;
use estorno_store::Result;
use jiff::Timestamp;

use super::Orchestrator;

const SURVEY_GAP: Duration = Duration::from_secs(1);

impl Orchestrator {
    pub(super) async fn keep_surveying(&self) {
        loop {
            tokio::time::sleep(SURVEY_GAP).await;
            // The picker reports a database that is down.
            let _ = self.survey().await;
        }
    }

    pub(super) async fn survey(&self) -> Result<()> {
        let (store, most) = (&self.context.store, self.config.capacity.backlog);
        let own =
            self.config.routes.iter().filter(|route| route.from.is_none()).flat_map(|route| &route.topics);
        let topics = store.outbox_topics().await?.into_iter().chain(own.cloned()).collect();
        *self.topics.write().expect("no panic holds this lock") = topics;
        self.is_overloaded
            .store(store.count_backlog(Timestamp::now(), most).await? >= most, Ordering::Relaxed);
        Ok(())
    }

    pub(super) fn is_asked_for(&self, topic: &str) -> bool {
        self.topics.read().expect("no panic holds this lock").iter().any(|pattern| asks_for(pattern, topic))
    }
}
