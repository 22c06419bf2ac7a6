//! A saga's transition, as statements of one transaction.

use super::Sqlite;
use crate::{
    SagaWrite,
    backend::{Dialect, OUTGOING_COLUMNS, SAGA_COLUMNS, is_delivered},
    sql::{Param, Statement, sql},
};

/// The saga's own row goes last, since the other statements look at it to see whether the write applies.
pub(super) fn write(sqlite: &Sqlite, write: &SagaWrite) -> Vec<Statement> {
    let (saga, run, fence) = (&write.saga, &write.saga.run, sqlite.fence("$1"));
    let applies = match saga.version {
        0 => format!(
            "($1 IS NULL OR {fence}) AND NOT EXISTS (SELECT 1 FROM estorno.sagas WHERE name = $2 AND id = $3)"
        ),
        _ => format!(
            "{fence} AND EXISTS (SELECT 1 FROM estorno.sagas WHERE name = $2 AND id = $3 AND nonce = $4 AND version = $5 - 1)"
        ),
    };
    // A statement's own parameters start at $6.
    let of_saga = |statement: Statement| {
        let token = write.fence.map(|token| token.0);
        let common = sql!("", token, run.name.as_str(), run.id.as_str(), run.nonce.as_str(), saga.version);
        Statement { params: [common.params, statement.params].concat(), ..statement }
    };
    let mut statements = Vec::new();
    for event in &write.events {
        if event.is_repeat {
            let is_delivered = is_delivered(sqlite);
            statements.push(sql!(
                "DELETE FROM estorno.outbox AS o WHERE o.id = $6 AND {applies} AND {is_delivered}",
                event.id.as_str()
            ));
        }
        statements.push(sql!(
            "INSERT INTO estorno.outbox ({OUTGOING_COLUMNS}) SELECT $6, $7, $8, $9, $10, $11, $12 WHERE {applies}
             ON CONFLICT DO NOTHING",
            event.id.as_str(),
            event.topic.as_str(),
            event.key.as_str(),
            event.kind.as_deref(),
            event.headers.as_deref(),
            event.correlation_id.as_str(),
            event.payload.as_str()
        ));
    }
    if !write.taken_mail.is_empty() {
        let (taken, seqs) = (sqlite.is_in("seq", "$6"), Param::ints(write.taken_mail.iter().copied()));
        statements.push(sql!("DELETE FROM estorno.mail WHERE {taken} AND {applies}", seqs));
    }
    statements.extend(write.history_json().map(|entries| {
        sql!(
            "INSERT INTO estorno.history (name, id, version, entries) SELECT $2, $3, $5, $6 WHERE {applies}",
            entries
        )
    }));
    let mut own = sql!(
        "UPDATE estorno.sagas SET version = $5, shard = $6, definition = $7, progress = $8, state = $9, stuck = $10,
             wake_at = $11, ended_at = $12, takes_replies = $13, waits_for = $14
         WHERE name = $2 AND id = $3 AND nonce = $4 AND version = $5 - 1 AND {fence} RETURNING nonce",
        saga.shard,
        saga.definition.as_str(),
        saga.progress_json(),
        saga.progress.state.as_str(),
        saga.progress.stuck.as_deref(),
        saga.wake_at,
        saga.ended_at,
        saga.progress.takes_replies,
        saga.waits_for
    );
    if saga.version == 0 {
        own.params.extend([
            run.correlation_id.as_str().into(),
            run.input.get().into(),
            run.started_at.into(),
        ]);
        own.sql = format!(
            "INSERT INTO estorno.sagas ({SAGA_COLUMNS})
             SELECT $2, $3, $4, $6, $7, $15, $16, $17, $8, $9, $10, $11, $12, $13, $14 WHERE {applies} RETURNING nonce"
        );
    }
    statements.into_iter().chain([own]).map(of_saga).collect()
}
