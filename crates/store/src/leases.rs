//! The nodes and their leases. `estorno_core::leases` decides who takes which.

use std::time::Duration;

use estorno_core::leases::{Holder, Offer, Roster, Token};

use crate::{
    Error, Result, Store,
    sql::{sql, to_json},
};

pub(crate) const HOLDER_IS_ALIVE: &str =
    "EXISTS (SELECT 1 FROM estorno.nodes n WHERE n.id = l.node AND n.expires_at > estorno.clock(0))";

impl Store {
    /// Announces a node, which stays alive for `term` from now and from each renewal.
    pub async fn join(&self, node: &str, offer: &Offer, term: Duration) -> Result<()> {
        self.0.join(node, &to_json(offer), term).await
    }

    /// False if the node had expired.
    pub async fn renew(&self, node: &str, term: Duration) -> Result<bool> {
        self.0.renew(node, term).await
    }

    pub async fn change_offer(&self, node: &str, offer: &Offer) -> Result<()> {
        self.0
            .write(sql!("UPDATE estorno.nodes SET offer = $2 WHERE id = $1", node, to_json(offer)))
            .await
            .map(drop)
    }

    /// Frees all of a node's leases at once.
    pub async fn leave(&self, node: &str) -> Result<()> {
        self.0.write(sql!("DELETE FROM estorno.nodes WHERE id = $1", node)).await.map(drop)
    }

    pub async fn live_nodes(&self) -> Result<u64> {
        self.0.live_nodes().await
    }

    pub async fn roster(&self) -> Result<Roster> {
        let select = sql!(
            "SELECT token, name, node FROM estorno.leases l WHERE {HOLDER_IS_ALIVE}
             UNION ALL SELECT NULL, id, offer FROM estorno.nodes WHERE expires_at > estorno.clock(0)"
        );
        let mut roster = Roster::default();
        for mut row in self.0.read(select).await? {
            match (row.take()?, row.take()?) {
                (Some(token), name) => {
                    _ = roster.holders.insert(name, Holder { node: row.take()?, token: Token(token) })
                }
                (None, id) => _ = roster.nodes.insert(id, row.take_json()?),
            }
        }
        Ok(roster)
    }

    /// For a process that is not a node. On SQLite, a killed node's row stays until the next one starts.
    pub async fn live_roster(&self) -> Result<Roster> {
        if self.live_nodes().await? > 0 { self.roster().await } else { Ok(Roster::default()) }
    }

    pub(crate) async fn check_not_running(&self, lease: &str, what: &str) -> Result<()> {
        match self.live_roster().await?.is_offered(lease) {
            true => Err(Error::Refused(format!("a running node still has the {what} in its configuration"))),
            false => Ok(()),
        }
    }

    /// Takes a lease unless a live node holds it. It waits a moment for the last holder's fenced writes to end.
    pub async fn acquire(&self, lease: &str, node: &str) -> Result<Option<Token>> {
        let (token, is_impatient): (i64, _) = (rand::random(), self.0.limit_lock_wait());
        let take = sql!(
            "INSERT INTO estorno.leases AS l (name, node, token) SELECT $1, $2, $3 WHERE {is_impatient} ON CONFLICT (name)
             DO UPDATE SET node = excluded.node, token = excluded.token WHERE NOT {HOLDER_IS_ALIVE} RETURNING token",
            lease,
            node,
            token
        );
        match self.0.write(take).await {
            Err(Error::Waiting(_)) => Ok(None),
            taken => Ok(taken?.pop().map(|_| Token(token))),
        }
    }

    pub async fn release(&self, lease: &str, token: Token) -> Result<()> {
        let is_impatient = self.0.limit_lock_wait();
        let free = sql!(
            "DELETE FROM estorno.leases WHERE name = $1 AND token = $2 AND {is_impatient}",
            lease,
            token.0
        );
        self.0.write(free).await.map(drop)
    }
}
