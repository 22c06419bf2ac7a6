//! Reading the events that start a flow.

use std::sync::Arc;

use estorno_core::{error::Result, flow::Flow, leases::Token, relay::Room};

use super::instances::{ClaimedFlow, FlowStore};
use crate::relay::{Cursor, Owner, Page, Scan, Selection};

/// After any error, drop it and open another.
pub struct FlowReader {
    store: Arc<dyn FlowStore>,
    owner: Owner,
    scan: Scan,
    /// Why the flow's instances cannot be judged, as it is stored.
    pub error: Option<String>,
}

impl FlowReader {
    pub(crate) async fn open(store: Arc<dyn FlowStore>, flow: &Flow, token: Token) -> Result<Self> {
        let ClaimedFlow { owner, start_at, error, cursor } = store.claim_flow(&flow.name, token).await?;
        let window = store.reopen(&cursor).await?;
        let scan = Scan { selection: Selection::Kind(flow.start.clone()), start_at, window, read_to: 0 };
        Ok(Self { store, owner, scan, error })
    }

    pub async fn read(&mut self, room: Room) -> Result<Page> {
        self.scan.poll(&*self.store, &mut self.owner).await?;
        Ok(self.scan.next_page(&*self.store, room).await?.unwrap_or_default())
    }

    /// Call it once the instances of all events up to `cursor` are stored.
    pub async fn commit(&mut self, cursor: Option<Cursor>, error: Option<String>) -> Result<()> {
        self.store.commit_flow(self.owner, cursor.as_ref(), error.as_deref()).await?;
        self.owner.version += 1;
        self.error = error;
        Ok(())
    }
}
