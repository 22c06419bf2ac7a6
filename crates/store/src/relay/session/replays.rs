//! Reading an operator's replays. [`estorno_core::relay::Replays`] keeps them ahead of the live events of their keys.

use estorno_core::{
    error::Result,
    event::Event,
    relay::{Origin, Room},
};

use super::state::{RouteSession, within_budget};
use crate::relay::scan::Page;

const FOUND_AT_ONCE: usize = 50_000;

impl RouteSession {
    /// The next replays, the oldest first.
    pub async fn read_replays<M>(&mut self, room: Room) -> Result<Vec<(Event, Origin<M>)>> {
        let Some(after) = self.replays.unread_after() else { return Ok(Vec::new()) };
        let requests = self.store.replays_after(self.owner.id, after, room.events).await?;
        let seqs = self.replays.take(within_budget(requests, room.bytes));
        if seqs.is_empty() {
            return Ok(Vec::new());
        }
        Ok(self.events(&seqs).await?.into_iter().zip(seqs.into_iter().map(Origin::Replay)).collect())
    }

    /// The withheld page, or else some of the replays that must come before it.
    pub(super) async fn read_behind_replays(&mut self) -> Result<Page> {
        let Some(search) = self.replays.search() else { return Ok(self.replays.release()) };
        let found =
            self.store.replays_of_keys(self.owner.id, &search.keys, search.after, FOUND_AT_ONCE).await?;
        Ok(self.replays.release_after(search, found))
    }
}
