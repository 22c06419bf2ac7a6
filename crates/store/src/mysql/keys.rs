//! A group of the proxy's writes, as one transaction.

use async_trait::async_trait;
use estorno_core::error::Result;

use super::database::MySql;
use crate::{
    keys::{KeyChange, KeyStore, KeyWrite, rivals, which_applied},
    sql::{Connection, Param, Statement, millis, sql},
};

#[async_trait]
impl KeyStore for MySql {
    async fn write_keys(&self, writes: &[KeyWrite]) -> Result<Vec<bool>> {
        // In order of key, so that two nodes' groups seldom deadlock. The writes of one key keep their order.
        let mut sorted = Vec::from_iter(writes);
        sorted.sort_by_key(|write| &write.claim.key);
        let results = self.transact(sorted.iter().copied().map(statement).collect()).await?;
        let applied = sorted.into_iter().zip(results).filter(|(_, rows)| !rows.is_empty());
        Ok(which_applied(writes, applied.map(|(write, _)| write.claim.token).collect()))
    }
}

fn statement(KeyWrite { claim, change }: &KeyWrite) -> Statement {
    let claimed = "WHERE key = $1 AND scope = $2 AND claim = $3 AND status IS NULL";
    let key = claim.key.as_str();
    let scope = claim.scope.as_str();
    let token = claim.token;
    let rivals = rivals("1", ["$1", "$8", "$9"]);
    match change {
        KeyChange::Take { identity, request, node, at_most } => sql!(
            "INSERT INTO estorno.idempotency (key, scope, claim, fingerprint, request, node, running_until)
             SELECT $1, $2, $3, $4, $5, $6, estorno.clock($7) FROM DUAL WHERE NOT EXISTS ({rivals}) ON CONFLICT DO NOTHING",
            key,
            scope,
            token,
            identity.fingerprint.as_str(),
            request.as_str(),
            node.as_str(),
            millis(*at_most),
            identity.rival_scope.as_deref(),
            identity.format_1_scopes.as_deref()
        ),
        KeyChange::Finish(stored) => sql!(
            "UPDATE estorno.idempotency SET status = $4, headers = $5, body_bytes = $6, running_until = NULL {claimed}",
            key,
            scope,
            token,
            i64::from(stored.status),
            stored.headers.as_deref(),
            Param::Blob(Some(stored.body.to_vec()))
        ),
        KeyChange::Abandon(error) => {
            sql!(
                "UPDATE estorno.idempotency SET error = $4, running_until = NULL {claimed}",
                key,
                scope,
                token,
                error.as_str()
            )
        }
        KeyChange::Release => sql!("DELETE FROM estorno.idempotency {claimed}", key, scope, token),
    }
}
