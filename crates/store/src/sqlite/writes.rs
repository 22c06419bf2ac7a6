//! The writes of the relay and the proxy, as statements of one transaction.

use estorno_core::relay::Checkpoint;

use super::Sqlite;
use crate::{
    Cursor, KeyChange, KeyWrite,
    backend::{Dialect, HELD_COLUMNS, HELD_UPSERT, Owner},
    copies::{COPY_COLUMNS, attributes_of, id_of},
    keys::rivals,
    sql::{Param, Statement, millis, sql},
};

pub(super) fn checkpoint(
    sqlite: &Sqlite,
    owner: Owner,
    checkpoint: Checkpoint<Cursor>,
    error: Option<&str>,
) -> Vec<Statement> {
    let (fence, listed) = (sqlite.fence("$3"), sqlite.is_in("seq", "$2"));
    let cursor = sql!(
        "UPDATE estorno.routes SET version = version + 1, error = $4, last_seq = coalesce($5, last_seq),
             delivered = delivered + $6, moved_at = iif($7, estorno.clock(0), moved_at)
         WHERE id = $1 AND version = $2 AND {fence} RETURNING revision",
        owner.route,
        owner.version,
        owner.token.0,
        error,
        checkpoint.mark.as_ref().map(|cursor| cursor.last_seq),
        checkpoint.delivered,
        checkpoint.has_progress()
    );
    let replays = sql!(
        "DELETE FROM estorno.replays WHERE route = $1 AND {listed}",
        owner.route,
        Param::ints(checkpoint.finished_replays)
    );
    let held = checkpoint.held.into_iter().map(|(position, row)| match row {
        None => sql!("DELETE FROM estorno.held WHERE route = $1 AND position = $2", owner.route, position),
        Some(row) => sql!(
            "INSERT INTO estorno.held AS h ({HELD_COLUMNS}) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) {HELD_UPSERT}",
            owner.route,
            position,
            row.lane,
            row.seq,
            row.state.as_str(),
            i64::from(row.attempts),
            row.retry_at,
            row.error.as_deref(),
            row.replayed
        ),
    });
    let copies = checkpoint.copies.iter().map(|(&position, event)| {
        sql!(
            "INSERT INTO estorno.copies ({COPY_COLUMNS}) VALUES ($1, $2, estorno.clock(0), $3, $4, $5, $6, $7)",
            owner.route,
            position,
            id_of(event),
            event.topic.as_str(),
            event.key.as_deref(),
            attributes_of(event),
            Param::Blob(event.payload.as_deref().map(Vec::from))
        )
    });
    [cursor.required(), replays].into_iter().chain(held).chain(copies).collect()
}

pub(super) fn key(KeyWrite { claim, change }: &KeyWrite) -> Statement {
    let claimed = "WHERE key = $1 AND scope = $2 AND claim = $3 AND status IS NULL RETURNING claim";
    let (key, scope, token) = (claim.key.as_str(), claim.scope.as_str(), claim.token);
    let rivals = rivals("1", ["$1", "$8", "$9"]);
    match change {
        KeyChange::Take { identity, request, node, at_most } => sql!(
            "INSERT INTO estorno.idempotency (key, scope, claim, fingerprint, request, node, running_until)
             SELECT $1, $2, $3, $4, $5, $6, estorno.clock($7) WHERE NOT EXISTS ({rivals}) ON CONFLICT DO NOTHING RETURNING claim",
            key,
            scope,
            token,
            identity.fingerprint.as_str(),
            request.as_str(),
            node.as_str(),
            millis(*at_most),
 identity.rival_scope.as_deref(), identity.format_1_scopes.as_deref()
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
