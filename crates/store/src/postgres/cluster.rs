//! Nodes and leases, by the database's clock.

use std::time::Duration;

use async_trait::async_trait;
use estorno_core::{
    error::{Kind, Result},
    leases::{Offer, Token},
};

use super::{conditions::fence, database::Postgres, origin};
use crate::{
    cluster::{ClusterStore, HOLDER_IS_ALIVE},
    schema::SchemaStore,
    sql::{Connection, Rows, Statement, millis, sql, to_json},
};

/// Always true. As a side effect, the statement fails as blocked rather than wait long for a lock.
const BRIEFLY: &str = "(SELECT set_config('lock_timeout', '200ms', true) IS NOT NULL)";

#[async_trait]
impl ClusterStore for Postgres {
    async fn join(&self, node: &str, offer: &Offer, term: Duration) -> Result<()> {
        let join = sql!(
            "WITH expired AS (DELETE FROM estorno.nodes WHERE expires_at <= estorno.clock(0))
             INSERT INTO estorno.nodes (id, offer, expires_at, format) VALUES ($1, $2, estorno.clock($3), $4)",
            node,
            to_json(offer),
            millis(term),
            self.format()
        );
        self.write(join).await?;
        origin::settle(self).await
    }

    async fn renew(&self, node: &str, term: Duration) -> Result<bool> {
        let renew = sql!(
            "UPDATE estorno.nodes SET expires_at = estorno.clock($2) WHERE id = $1 AND expires_at > clock_timestamp()",
            node,
            millis(term)
        );
        Ok(!self.write(renew).await?.is_empty())
    }

    async fn acquire(&self, lease: &str, node: &str) -> Result<Option<Token>> {
        let token = Token(rand::random());
        let take = sql!(
            "INSERT INTO estorno.leases AS l (name, node, token) SELECT $1, $2, $3 WHERE {BRIEFLY} ON CONFLICT (name)
             DO UPDATE SET node = excluded.node, token = excluded.token WHERE NOT {HOLDER_IS_ALIVE}",
            lease,
            node,
            token.0
        );
        match self.write(take).await {
            Err(error) if error.is(Kind::Blocked) => Ok(None),
            taken => Ok((!taken?.is_empty()).then_some(token)),
        }
    }

    async fn release(&self, lease: &str, token: Token) -> Result<()> {
        self.write(sql!(
            "DELETE FROM estorno.leases WHERE name = $1 AND token = $2 AND {BRIEFLY}",
            lease,
            token.0
        ))
        .await
        .map(drop)
    }

    async fn transact_fenced(&self, token: Token, mut statements: Vec<Statement>) -> Result<Vec<Rows>> {
        let fence = fence("$1");
        statements.insert(0, sql!("SELECT 1 WHERE {fence}", token.0).required());
        Ok(self.transact(statements).await?.split_off(1))
    }
}
