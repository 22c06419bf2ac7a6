//! Bringing sagas into memory: after a crash, a takeover, a wait or a backlog, and when mail comes.

use std::{sync::Arc, time::Duration};

use estorno_core::leases::shard_lease;
use estorno_store::{Owned, Result};
use jiff::Timestamp;

use super::{Orchestrator, task::Task};

const POLL_GAP: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reason {
    Time,
    Mail,
    /// Its participant has room for it.
    Turn,
}

impl Orchestrator {
    pub(super) async fn keep_picking(self: &Arc<Self>) {
        loop {
            if let Err(error) = self.pick_up().await {
                self.throttle.warn(format_args!("cannot look for sagas to resume: {error}"));
            }
            let _ = tokio::time::timeout(POLL_GAP, self.live.room_for_backlog()).await;
        }
    }

    async fn pick_up(self: &Arc<Self>) -> Result<()> {
        let (store, mut shards) = (&self.context.store, self.catalog.shards());
        shards.retain(|&shard| self.context.leases.try_hold(&shard_lease(shard)).is_some());
        let limit = self.live.capacity() + 1;
        let agenda = store.agenda(&shards, Timestamp::now(), limit).await?;
        self.live.set_backlog(agenda.due.len() == limit || agenda.with_mail.len() == limit);
        agenda.with_mail.into_iter().for_each(|saga| self.wake(saga, Reason::Mail));
        let mut long_queues = Vec::new();
        for participant in if agenda.has_queues { store.queues().await? } else { Vec::new() } {
            let room = self.participants.room(participant);
            let queued = store.queued_sagas(participant, &shards, room + 1).await?;
            long_queues.extend((queued.len() > room).then_some(participant));
            queued.into_iter().take(room).for_each(|saga| self.wake(saga, Reason::Turn));
        }
        self.participants.set_queues(&long_queues);
        agenda.due.into_iter().for_each(|saga| self.wake(saga, Reason::Time));
        Ok(())
    }

    /// Does nothing if the saga is another node's or there is no room, since a later poll finds it.
    pub(super) fn wake(self: &Arc<Self>, (key, shard): Owned, reason: Reason) {
        if reason == Reason::Mail && self.live.tell_of_mail(&key) {
            return;
        }
        if let Some(hold) = self.context.leases.try_hold(&shard_lease(shard))
            && let Some(slot) = self.live.admit(key)
        {
            self.tasks.spawn(Task::resume(self.clone(), slot, hold, reason));
        }
    }
}
