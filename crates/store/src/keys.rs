//! Idempotency keys, as the proxy and operators use them. Applications use the schema's own SQL.

use std::{collections::HashSet, sync::Arc, time::Duration};

use async_trait::async_trait;
use estorno_core::error::Result;
use estorno_protocol::idempotency::{Earlier, Identity, Stored};
use jiff::Timestamp;
use serde::Serialize;

use crate::{
    page_token::{Listed, PageToken},
    sql::{Connection, Param, Statement, millis, sql},
};

/// One request's hold on a key. Only it can settle the key, so one that has lost the key changes nothing.
#[derive(Debug, Clone)]
pub struct Claim {
    pub scope: String,
    pub key: String,
    pub token: i64,
}

#[derive(Debug, Clone)]
pub struct KeyWrite {
    pub claim: Arc<Claim>,
    pub change: KeyChange,
}

#[derive(Debug, Clone)]
pub enum KeyChange {
    /// Applies unless the key exists, in its own scope or a rival one. The request counts as running for `at_most`,
    /// and only while a node whose id starts with `node` lives.
    Take {
        identity: Arc<Identity>,
        request: String,
        node: String,
        at_most: Duration,
    },
    Finish(Stored),
    /// Leaves the outcome unknown, for this reason.
    Abandon(String),
    Release,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum KeyState {
    Running,
    Unknown,
    Finished,
}

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct KeySummary {
    pub key: String,
    pub scope: String,
    pub state: KeyState,
    /// The method and the path, where the proxy wrote it.
    pub request: Option<String>,
    pub status: Option<u32>,
    pub error: Option<String>,
    pub created_at: Timestamp,
}

#[derive(Debug, Default)]
pub struct KeyFilter {
    pub key: Option<String>,
    pub scope: Option<String>,
    pub only_unknown: bool,
    pub after: Option<PageToken>,
}

impl Listed for KeySummary {
    fn page_token(&self) -> PageToken {
        PageToken::at(self.created_at, [&self.key, &self.scope])
    }
}

/// SQL: the rows `i` in other scopes that stand in the way of a request with this key.
pub(crate) fn rivals(columns: &str, [key, rival_scope, rival_scopes_like]: [&str; 3]) -> String {
    format!(
        "SELECT {columns} FROM estorno.idempotency i WHERE i.key = {key} AND i.scope = {rival_scope}
         UNION ALL SELECT {columns} FROM estorno.idempotency i WHERE {rival_scopes_like} IS NOT NULL AND i.key = {key}
             AND i.scope LIKE {rival_scopes_like} AND i.fingerprint NOT LIKE '%._%'"
    )
}

const IS_RUNNING: &str = "EXISTS (SELECT 1 FROM estorno.nodes n
    WHERE substr(n.id, 1, length(i.node)) = i.node
    AND n.expires_at > estorno.clock(0) AND i.running_until > estorno.clock(0))";

impl KeyFilter {
    fn conditions(&self, statement: &mut Statement) -> String {
        let mut conditions = vec!["1 = 1".to_owned()];
        conditions.extend(self.key.as_deref().map(|key| format!("key = {}", statement.bind(key))));
        conditions.extend(self.scope.as_deref().map(|scope| format!("scope = {}", statement.bind(scope))));
        conditions.extend(self.only_unknown.then(|| format!("status IS NULL AND NOT {IS_RUNNING}")));
        if let Some(PageToken { time, names: [key, scope], .. }) = &self.after {
            let last = statement.bind_rows([[(*time).into(), key.as_str().into(), scope.as_str().into()]]);
            conditions.push(format!("(created_at, key, scope) > {last}"));
        }
        conditions.join(" AND ")
    }
}

/// For each write, whether its token is among those that applied.
pub(crate) fn which_applied(writes: &[KeyWrite], tokens: HashSet<i64>) -> Vec<bool> {
    writes.iter().map(|write| tokens.contains(&write.claim.token)).collect()
}

#[async_trait]
pub trait KeyStore: Connection {
    /// Commits the writes together and flushes them, and says of each whether it applied. Of two claims on one key,
    /// from any nodes, at most one applies: that is what keeps a request from running twice.
    async fn write_keys(&self, writes: &[KeyWrite]) -> Result<Vec<bool>>;

    /// What a request is told of the one that has its key, and that one's claim.
    async fn earlier_request(&self, identity: &Identity) -> Result<Option<(Earlier, Claim)>> {
        let columns = format!(
            "scope, coalesce(claim, 0) AS claim, coalesce(fingerprint, '') AS fingerprint, {IS_RUNNING} AS is_running,
             status, headers, body_bytes"
        );
        let rivals = rivals(&columns, ["$1", "$3", "$4"]);
        let select = sql!(
            "SELECT {columns} FROM estorno.idempotency i WHERE key = $1 AND scope = $2 UNION ALL {rivals} LIMIT 1",
            identity.key.as_str(),
            identity.scope.as_str(),
            identity.rival_scope.as_deref(),
            identity.rival_scopes_like.as_deref()
        );
        let Some(mut row) = self.read(select).await?.first() else { return Ok(None) };
        let claim = Claim { key: identity.key.clone(), scope: row.get("scope")?, token: row.get("claim")? };
        let fingerprint: String = row.get("fingerprint")?;
        let outcome = match row.get("status")? {
            None if row.get("is_running")? => Earlier::Running,
            None => Earlier::Unknown,
            Some(status) => Earlier::Finished(Stored {
                status,
                headers: row.get("headers")?,
                body: row.get::<Option<Vec<u8>>>("body_bytes")?.unwrap_or_default().into(),
            }),
        };
        Ok(Some((identity.judge(&claim.scope, &fingerprint, outcome), claim)))
    }

    /// The oldest first.
    async fn keys(&self, filter: &KeyFilter, limit: usize) -> Result<Vec<KeySummary>> {
        let mut select = sql!("", limit);
        let conditions = filter.conditions(&mut select);
        select.sql = format!(
            "SELECT status, {IS_RUNNING} AS is_running, key, scope, request, error, created_at FROM estorno.idempotency i
             WHERE {conditions} ORDER BY created_at, key, scope LIMIT $1"
        );
        self.read(select).await?.decode(|row| {
            let status: Option<u32> = row.get("status")?;
            Ok(KeySummary {
                state: match status {
                    Some(_) => KeyState::Finished,
                    None if row.get("is_running")? => KeyState::Running,
                    None => KeyState::Unknown,
                },
                status,
                key: row.get("key")?,
                scope: row.get("scope")?,
                request: row.get("request")?,
                error: row.get("error")?,
                created_at: row.get("created_at")?,
            })
        })
    }

    async fn count_unknown_keys(&self) -> Result<u64> {
        let count =
            sql!("SELECT count(*) FROM estorno.idempotency i WHERE status IS NULL AND NOT {IS_RUNNING}");
        self.read(count).await?.value()
    }

    /// Forgets keys, so that a repeat runs. Returns how many.
    async fn release_keys(&self, filter: &KeyFilter) -> Result<usize> {
        let mut delete = sql!("");
        let conditions = filter.conditions(&mut delete);
        delete.sql = format!("DELETE FROM estorno.idempotency AS i WHERE {conditions}");
        Ok(self.write(delete).await?.count())
    }
}

/// For a database that takes each write of a group as a statement of its own.
pub(crate) fn key_statement(KeyWrite { claim, change }: &KeyWrite) -> Statement {
    let claimed = "WHERE key = $1 AND scope = $2 AND claim = $3 AND status IS NULL";
    let key = claim.key.as_str();
    let scope = claim.scope.as_str();
    let token = claim.token;
    let rivals = rivals("1", ["$1", "$8", "$9"]);
    match change {
        KeyChange::Take { identity, request, node, at_most } => sql!(
            "INSERT INTO estorno.idempotency (key, scope, claim, fingerprint, request, node, running_until)
             SELECT $1, $2, $3, $4, $5, $6, estorno.clock($7) FROM (SELECT 1) one WHERE NOT EXISTS ({rivals}) ON CONFLICT DO NOTHING",
            key,
            scope,
            token,
            identity.fingerprint.as_str(),
            request.as_str(),
            node.as_str(),
            millis(*at_most),
            identity.rival_scope.as_deref(),
            identity.rival_scopes_like.as_deref()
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
