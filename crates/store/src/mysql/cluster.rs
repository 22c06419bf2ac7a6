//! Nodes and leases, by the database's clock.

use std::time::Duration;

use async_trait::async_trait;
use estorno_core::{
    error::Result,
    leases::{Offer, Token},
};

use super::{
    conditions::fence,
    database::MySql,
    driver::{LOCK_WAIT_TIMEOUT, error_number},
};
use crate::{
    cluster::{ClusterStore, HOLDER_IS_ALIVE},
    schema::SchemaStore,
    sql::{Connection, Rows, Statement, millis, sql, to_json},
};

impl MySql {
    /// Waits a second at most for a fenced write to end. After an error the connection is closed, and the setting with it.
    async fn write_briefly(&self, statement: Statement) -> Result<Rows> {
        let shorten = sql!("SET @usual = @@innodb_lock_wait_timeout, innodb_lock_wait_timeout = 1");
        let restore = sql!("SET innodb_lock_wait_timeout = @usual");
        Ok(self.client.run(&[shorten, statement, restore], false).await?.remove(1))
    }
}

#[async_trait]
impl ClusterStore for MySql {
    async fn join(&self, node: &str, offer: &Offer, term: Duration) -> Result<()> {
        self.write(sql!("DELETE FROM estorno.nodes WHERE expires_at <= estorno.clock(0)")).await?;
        let join = sql!(
            "INSERT INTO estorno.nodes (id, offer, expires_at, format) VALUES ($1, $2, estorno.clock($3), $4)",
            node,
            to_json(offer),
            millis(term),
            self.format()
        );
        self.write(join).await.map(drop)
    }

    async fn renew(&self, node: &str, term: Duration) -> Result<bool> {
        let renew = sql!(
            "UPDATE estorno.nodes SET expires_at = estorno.clock($2) WHERE id = $1 AND expires_at > estorno.clock(0)",
            node,
            millis(term)
        );
        Ok(!self.write(renew).await?.is_empty())
    }

    async fn acquire(&self, lease: &str, node: &str) -> Result<Option<Token>> {
        let token = Token(rand::random());
        let exists =
            !self.read(sql!("SELECT 1 FROM estorno.leases WHERE name = $1", lease)).await?.is_empty();
        let take = match exists {
            true => sql!(
                "UPDATE estorno.leases l SET node = $2, token = $3 WHERE name = $1 AND NOT {HOLDER_IS_ALIVE}",
                lease,
                node,
                token.0
            ),
            false => sql!(
                "INSERT INTO estorno.leases (name, node, token) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
                lease,
                node,
                token.0
            ),
        };
        match self.write_briefly(take).await {
            Err(error) if error_number(&error) == Some(LOCK_WAIT_TIMEOUT) => Ok(None),
            taken => Ok((!taken?.is_empty()).then_some(token)),
        }
    }

    async fn release(&self, lease: &str, token: Token) -> Result<()> {
        self.write_briefly(sql!("DELETE FROM estorno.leases WHERE name = $1 AND token = $2", lease, token.0))
            .await
            .map(drop)
    }

    async fn transact_fenced(&self, token: Token, statements: Vec<Statement>) -> Result<Vec<Rows>> {
        let fence = fence(token);
        let skipped = fence.len();
        Ok(self.transact(fence.into_iter().chain(statements).collect()).await?.split_off(skipped))
    }
}
