//! The writes of the relay, the orchestrator and the proxy, as statements of one transaction.

use estorno_core::relay::Checkpoint;

use super::Sqlite;
use crate::{
    Cursor, KeyChange, KeyWrite, SagaWrite,
    backend::{Dialect, HELD_COLUMNS, HELD_UPSERT, Owner, SAGA_COLUMNS},
    copies::{COPY_COLUMNS, attributes_of, id_of},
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
        "UPDATE estorno.routes SET version = version + 1, error = $4, last_seq = coalesce($5, last_seq)
         WHERE id = $1 AND version = $2 AND {fence} RETURNING revision",
        owner.route,
        owner.version,
        owner.token.0,
        error,
        checkpoint.mark.map(|cursor| cursor.last_seq)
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

pub(super) fn saga(sqlite: &Sqlite, write: &SagaWrite) -> Statement {
    let (saga, run) = (&write.saga, &write.saga.run);
    let mut statement = sql!(
        "",
        write.fence.map(|token| token.0),
        run.name.as_str(),
        run.id.as_str(),
        run.nonce.as_str(),
        saga.progress_json(),
        saga.progress.state.as_str(),
        saga.progress.stuck.as_deref(),
        saga.wake_at,
        saga.ended_at
    );
    let fence = sqlite.fence("$1");
    statement.sql = if saga.version == 0 {
        let (definition, correlation_id) = (saga.definition.as_str(), run.correlation_id.as_str());
        statement.params.extend([
            saga.shard.into(),
            definition.into(),
            correlation_id.into(),
            run.input.get().into(),
            run.started_at.into(),
        ]);
        format!(
            "INSERT INTO estorno.sagas ({SAGA_COLUMNS}) SELECT $2, $3, $4, $10, $11, $12, $13, $14, $5, $6, $7, $8, $9
             WHERE $1 IS NULL OR {fence} ON CONFLICT DO NOTHING RETURNING nonce"
        )
    } else {
        statement.params.extend([saga.version.into(), saga.definition.as_str().into()]);
        format!(
            "UPDATE estorno.sagas SET progress = $5, state = $6, stuck = $7, wake_at = $8, ended_at = $9, version = $10,
                 definition = $11
             WHERE name = $2 AND id = $3 AND nonce = $4 AND version = $10 - 1 AND {fence} RETURNING nonce"
        )
    };
    statement
}

pub(super) fn key(KeyWrite { claim, change }: &KeyWrite) -> Statement {
    let claimed = "WHERE key = $1 AND scope = $2 AND claim = $3 AND status IS NULL RETURNING claim";
    let (key, scope, token) = (claim.key.as_str(), claim.scope.as_str(), claim.token);
    match change {
        KeyChange::Take { fingerprint, request, node, at_most } => sql!(
            "INSERT INTO estorno.idempotency (key, scope, claim, fingerprint, request, node, running_until)
             VALUES ($1, $2, $3, $4, $5, $6, estorno.clock($7)) ON CONFLICT DO NOTHING RETURNING claim",
            key,
            scope,
            token,
            fingerprint.as_str(),
            request.as_str(),
            node.as_str(),
            millis(*at_most)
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
