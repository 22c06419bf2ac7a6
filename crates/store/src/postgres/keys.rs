//! The one statement that commits a group of the proxy's writes.

use std::collections::HashSet;

use async_trait::async_trait;
use estorno_core::error::Result;

use super::database::Postgres;
use crate::{
    keys::{KeyChange, KeyStore, KeyWrite, rivals, which_applied},
    sql::{Connection, Param, Statement, millis, sql},
};

#[async_trait]
impl KeyStore for Postgres {
    async fn write_keys(&self, writes: &[KeyWrite]) -> Result<Vec<bool>> {
        let rows = self.transact(statements(writes)).await?.into_iter().flat_map(|rows| rows.into_rows());
        Ok(which_applied(writes, rows.map(|mut row| row.get("claim")).collect::<Result<_>>()?))
    }
}

/// One statement, unless a claim is taken and given up in the same group: a statement cannot see its own inserts.
fn statements(writes: &[KeyWrite]) -> Vec<Statement> {
    let mut tokens = HashSet::new();
    let (first, second): (Vec<_>, Vec<_>) = writes.iter().partition(|write| tokens.insert(write.claim.token));
    [first, second].iter().filter(|group| !group.is_empty()).map(|group| write(group)).collect()
}

/// Inserts go first and in order of key, so that two nodes' groups cannot deadlock. `fence` is called with no
/// token only to make the commit synchronous.
fn write(writes: &[&KeyWrite]) -> Statement {
    let texts = |get: fn(&KeyChange) -> Option<&String>| {
        Param::Texts(writes.iter().map(|write| get(&write.change).cloned()).collect())
    };
    let answers = || {
        writes
            .iter()
            .map(|write| if let KeyChange::Finish(stored) = &write.change { Some(stored) } else { None })
    };
    let rivals = rivals("1", ["c.key", "c.rival_scope", "c.rival_scopes_like"]);
    sql!(
        "WITH changes AS MATERIALIZED (
             SELECT c.* FROM estorno.fence(NULL), unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)
                 AS c (key, scope, claim, fingerprint, request, node, at_most, status, headers, body, error, rival_scope, rival_scopes_like)
         ), taken AS (
             INSERT INTO estorno.idempotency (key, scope, claim, fingerprint, request, node, running_until)
             SELECT key, scope, claim, fingerprint, request, node, estorno.clock(at_most) FROM changes c
             WHERE node IS NOT NULL AND NOT EXISTS ({rivals}) ORDER BY key, scope ON CONFLICT DO NOTHING RETURNING claim
         ), settled AS (
             UPDATE estorno.idempotency i
             SET status = c.status, headers = c.headers, body_bytes = c.body, error = c.error, running_until = NULL
             FROM changes c WHERE (c.status IS NOT NULL OR c.error IS NOT NULL) AND {IS_CLAIMED} RETURNING i.claim
         ), released AS (
             DELETE FROM estorno.idempotency i USING changes c
             WHERE num_nonnulls(c.node, c.status, c.error) = 0 AND {IS_CLAIMED} RETURNING i.claim
         )
         SELECT claim FROM taken UNION ALL SELECT claim FROM settled UNION ALL SELECT claim FROM released",
        Param::texts(writes.iter().map(|write| &write.claim.key)),
        Param::texts(writes.iter().map(|write| &write.claim.scope)),
        Param::ints(writes.iter().map(|write| write.claim.token)),
        texts(|change| if let KeyChange::Take { identity, .. } = change { Some(&identity.fingerprint) } else { None }),
        texts(|change| if let KeyChange::Take { request, .. } = change { Some(request) } else { None }),
        texts(|change| if let KeyChange::Take { node, .. } = change { Some(node) } else { None }),
        Param::ints(writes.iter().map(|write| match write.change {
            KeyChange::Take { at_most, .. } => Some(millis(at_most)),
            _ => None,
        })),
        Param::ints(answers().map(|stored| Some(i64::from(stored?.status)))),
        Param::Texts(answers().map(|stored| stored?.headers.clone()).collect()),
        Param::Blobs(answers().map(|stored| Some(stored?.body.to_vec())).collect()),
        texts(|change| if let KeyChange::Abandon(error) = change { Some(error) } else { None }),
        texts(|change| if let KeyChange::Take { identity, .. } = change { identity.rival_scope.as_ref() } else { None }),
        texts(|change| if let KeyChange::Take { identity, .. } = change { identity.rival_scopes_like.as_ref() } else { None }),
    )
}

/// Written so that only the primary key can serve it: the index of open keys fills with dead entries.
const IS_CLAIMED: &str =
    "i.key = c.key AND i.scope = c.scope AND i.claim = c.claim AND coalesce(i.status, 0) = 0";
