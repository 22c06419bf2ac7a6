//! The nodes and their leases. `estorno_core::leases` decides who takes which.

use std::time::Duration;

use async_trait::async_trait;
use estorno_core::{
    error::{Kind, Result},
    leases::{Holder, Offer, Roster, Token},
};

use crate::sql::{Connection, Rows, Statement, sql, to_json};

/// SQL: the node that holds the lease `l` has not expired.
pub(crate) const HOLDER_IS_ALIVE: &str =
    "EXISTS (SELECT 1 FROM estorno.nodes n WHERE n.id = l.node AND n.expires_at > estorno.clock(0))";

#[async_trait]
pub trait ClusterStore: Connection {
    /// Announces a node, which stays alive for `term` from now and from each renewal, by the database's clock.
    async fn join(&self, node: &str, offer: &Offer, term: Duration) -> Result<()>;

    /// False if the node had expired. An expired node must never come back, since others may hold its leases.
    async fn renew(&self, node: &str, term: Duration) -> Result<bool>;

    async fn live_nodes(&self) -> Result<u64> {
        self.read(sql!("SELECT count(*) FROM estorno.nodes WHERE expires_at > estorno.clock(0)"))
            .await?
            .value()
    }

    /// Takes a lease unless a live node holds it. It succeeds only after every fenced write of the last holder has
    /// ended, so whatever the new holder then reads is final. It gives up rather than wait long for those.
    async fn acquire(&self, lease: &str, node: &str) -> Result<Option<Token>>;

    /// Does nothing if the lease has another token by now.
    async fn release(&self, lease: &str, token: Token) -> Result<()>;

    /// Runs the statements in one flushed transaction if `token` still holds its lease, and otherwise fails as stale.
    /// No takeover can commit between that check and the transaction's end.
    async fn transact_fenced(&self, token: Token, statements: Vec<Statement>) -> Result<Vec<Rows>>;

    async fn change_offer(&self, node: &str, offer: &Offer) -> Result<()> {
        self.write(sql!("UPDATE estorno.nodes SET offer = $2 WHERE id = $1", node, to_json(offer)))
            .await
            .map(drop)
    }

    /// Frees all of a node's leases at once.
    async fn leave(&self, node: &str) -> Result<()> {
        self.write(sql!("DELETE FROM estorno.nodes WHERE id = $1", node)).await.map(drop)
    }

    /// The nodes and the leases at one moment, so that every node works out the same shares.
    async fn roster(&self) -> Result<Roster> {
        let select = sql!(
            "SELECT token, name AS lease, node, NULL AS offer FROM estorno.leases l WHERE {HOLDER_IS_ALIVE}
             UNION ALL SELECT NULL, NULL, id, offer FROM estorno.nodes WHERE expires_at > estorno.clock(0)"
        );
        let mut roster = Roster::default();
        for mut row in self.read(select).await?.into_rows() {
            let node = row.get("node")?;
            match row.get("token")? {
                Some(token) => {
                    _ = roster.holders.insert(row.get("lease")?, Holder { node, token: Token(token) })
                }
                None => _ = roster.nodes.insert(node, row.json("offer")?),
            }
        }
        Ok(roster)
    }

    /// For a process that is not a node. A database with no renewals keeps a killed node's row until the next starts.
    async fn live_roster(&self) -> Result<Roster> {
        if self.live_nodes().await? > 0 { self.roster().await } else { Ok(Roster::default()) }
    }

    /// `what` names the lease's work for the operator.
    async fn check_not_running(&self, lease: &str, what: &str) -> Result<()> {
        match self.live_roster().await?.is_offered(lease) {
            true => {
                Err(Kind::Refused.error(format!("a running node still has the {what} in its configuration")))
            }
            false => Ok(()),
        }
    }
}
