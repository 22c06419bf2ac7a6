//! Which node owns which work.
//!
//! A lease tells a node what to work on. It proves nothing, because the node may have been frozen since it
//! looked. Only a write that is fenced by the lease's token is safe from a takeover.

use std::time::Duration;

use crate::{
    Result, Store,
    sql::{Rows, sql},
};

/// Random rather than a counter, since a counter rewinds when the database is restored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Token(pub(crate) i64);

#[derive(Debug)]
pub struct Holder {
    pub lease: String,
    pub node: String,
    pub token: Token,
}

pub(crate) const HOLDER_IS_ALIVE: &str =
    "EXISTS (SELECT 1 FROM estorno.nodes n WHERE n.id = l.node AND n.expires_at > estorno.clock(0))";

impl Store {
    /// Announces a node, which stays alive for `lease` from now and from each renewal.
    pub async fn join(&self, node: &str, lease: Duration) -> Result<()> {
        self.0.join(node, lease).await
    }

    /// False if the node had expired. It must then drop its work, and join under a new id.
    pub async fn renew(&self, node: &str, lease: Duration) -> Result<bool> {
        self.0.renew(node, lease).await
    }

    /// Frees all of a node's leases at once.
    pub async fn leave(&self, node: &str) -> Result<()> {
        self.0.write(sql!("DELETE FROM estorno.nodes WHERE id = $1", node)).await.map(drop)
    }

    pub async fn live_nodes(&self) -> Result<u64> {
        self.0.live_nodes().await
    }

    /// The leases whose nodes are alive.
    pub async fn holders(&self) -> Result<Vec<Holder>> {
        let rows = self
            .0
            .read(sql!("SELECT name, node, token FROM estorno.leases l WHERE {HOLDER_IS_ALIVE}"))
            .await?;
        rows.decode(|row| Ok(Holder { lease: row.take()?, node: row.take()?, token: Token(row.take()?) }))
    }

    /// Takes a lease unless a live node holds it. It waits for the last holder's fenced writes to end.
    pub async fn acquire(&self, lease: &str, node: &str) -> Result<Option<Token>> {
        let token: i64 = rand::random();
        let take = sql!(
            "INSERT INTO estorno.leases AS l (name, node, token) VALUES ($1, $2, $3) ON CONFLICT (name)
             DO UPDATE SET node = excluded.node, token = excluded.token WHERE NOT {HOLDER_IS_ALIVE} RETURNING token",
            lease,
            node,
            token
        );
        Ok(self.0.write(take).await?.pop().map(|_| Token(token)))
    }
}
