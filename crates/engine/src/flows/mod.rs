//! Watching flows. Estorno reads the services' outboxes, and never calls a service.

pub(crate) mod watcher;

use std::collections::HashMap;

use estorno_core::{
    flow::{Comparison, Flow, Instance},
    limits,
};
use estorno_store::{FlowFilter, Link};
use futures_util::future::try_join_all;
use jiff::Timestamp;

use crate::services::{Services, Unknown};

/// Instances in one question to a service.
pub(crate) const BATCH: usize = 500;

fn correlation_ids(instances: &[Instance]) -> Vec<String> {
    instances.iter().map(|instance| instance.correlation_id.clone()).collect()
}

impl Services {
    /// Brings the instances up to date, unless a service cannot be read. `now` is by this database's clock.
    pub async fn judge(
        &self,
        flow: &Flow,
        instances: &mut [Instance],
        now: Timestamp,
    ) -> Result<(), Unknown> {
        for batch in instances.chunks_mut(BATCH) {
            let (ids, mut events) = (&correlation_ids(batch), HashMap::<_, Vec<_>>::new());
            let mut questions = Vec::new();
            for service in self.with(flow.peers.as_deref()) {
                questions.push(service.ask(|store| async move { store.first_of_each_kind(ids).await }));
            }
            let answers = try_join_all(questions).await?;
            answers.iter().flatten().for_each(|first| {
                events.entry(&first.correlation_id).or_default().push((first.kind.as_str(), first.at))
            });
            for instance in batch.iter_mut().filter(|instance| instance.note.is_none()) {
                let events = events.remove(&instance.correlation_id).unwrap_or_default();
                flow.judge(instance, events, now);
            }
        }
        Ok(())
    }

    /// Lays what the newest instances did over the declared flow.
    pub async fn observe(&self, flow: &Flow, most: usize) -> Result<Comparison, Unknown> {
        let filter = &FlowFilter { flow: Some(flow.name.clone()), ..FlowFilter::default() };
        let instances =
            self.get(None).ask(|store| async move { store.instances(filter, most).await }).await?;
        let mut events = Vec::new();
        for ids in correlation_ids(&instances).chunks(BATCH) {
            for service in self.with(flow.peers.as_deref()) {
                let room = limits::OBSERVED_EVENTS - events.len();
                events.extend(
                    service
                        .ask(|store| async move { store.mentions(Link::Correlation, ids, room).await })
                        .await?,
                );
                if events.len() == limits::OBSERVED_EVENTS {
                    let cause = format!(
                        "these instances have {} events or more: take fewer",
                        limits::OBSERVED_EVENTS
                    );
                    return Err(Unknown { service: service.name.clone(), cause });
                }
            }
        }
        Ok(flow.compare(Some((instances.len(), &events))))
    }
}
