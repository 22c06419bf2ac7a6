//! Sagas. A group of transitions commits as one transaction.

use std::collections::HashSet;

use async_trait::async_trait;
use estorno_core::error::Result;

use super::{
    conditions::{MATCHES, is_passed_by_all},
    database::Sqlite,
    driver::{execute, query},
};
use crate::{
    sagas::{
        DefinitionStore, DueSagaStore, Letter, MailStore, OUTGOING_COLUMNS, STRAY_SIGNAL_COLUMNS, SagaStore,
        SagaWrite, StoredSaga, which_applied,
    },
    sql::{Connection, Param, Statement, sql},
};

impl DefinitionStore for Sqlite {}

impl DueSagaStore for Sqlite {}

#[async_trait]
impl MailStore for Sqlite {
    async fn post(&self, letters: &[Letter]) -> Result<Vec<i64>> {
        let mut insert = sql!("");
        let rows = insert.bind_rows(letters.iter().map(Letter::row));
        insert.sql = format!("INSERT INTO estorno.mail (name, id, body) VALUES {rows} RETURNING seq");
        self.write(insert).await?.values()
    }
}

#[async_trait]
impl SagaStore for Sqlite {
    async fn write_sagas(&self, writes: &[SagaWrite]) -> Result<Vec<bool>> {
        let transitions = writes.iter().map(Transition::new).collect();
        Ok(which_applied(
            writes,
            self.connections.write(move |connection| apply(connection, transitions)).await?,
        ))
    }
}

/// Made before the write lock is taken.
struct Transition {
    nonce: String,
    token: Option<i64>,
    row: Vec<Param>,
    /// Ways to write `row`. The transition applies if one of them does.
    tries: &'static [&'static str],
    effects: Vec<Statement>,
}

/// Returns the nonces of those that applied.
fn apply(connection: &rusqlite::Connection, transitions: Vec<Transition>) -> Result<Vec<String>> {
    let held =
        HashSet::<i64>::from_iter(query(connection, &sql!("SELECT token FROM estorno.leases"))?.values()?);
    let mut applied = Vec::new();
    for Transition { nonce, token, row, tries, effects } in transitions {
        let is_fenced_out = token.is_some_and(|token| !held.contains(&token));
        for sql in tries.iter().filter(|_| !is_fenced_out) {
            if execute(connection, sql, &row)? {
                effects.iter().try_for_each(|effect| query(connection, effect).map(drop))?;
                applied.push(nonce);
                break;
            }
        }
    }
    Ok(applied)
}

const INSERT: &str =
    "INSERT INTO estorno_sagas (name, id, nonce, version, shard, definition, progress, state, stuck,
        wake_at, ended_at, takes_replies, waits_for, correlation_id, input, started_at)
    VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16) ON CONFLICT DO NOTHING";
const UPDATE: &str =
    "UPDATE estorno_sagas SET version = ?4, shard = ?5, definition = ?6, progress = ?7, state = ?8,
        stuck = ?9, wake_at = ?10, ended_at = ?11, takes_replies = ?12, waits_for = ?13
    WHERE name = ?1 AND id = ?2 AND nonce = ?3 AND version = ?4 - 1";
/// SQLite rewrites the index entries of every column that is set, even to the value it has.
const UPDATE_NO_INDEX: &str =
    "UPDATE estorno_sagas SET version = ?4, definition = ?6, progress = ?7, ended_at = ?11
    WHERE name = ?1 AND id = ?2 AND nonce = ?3 AND version = ?4 - 1
        AND (shard, state, stuck, wake_at, takes_replies, waits_for) IS (?5, ?8, ?9, ?10, ?12, ?13)";

impl Transition {
    fn new(write: &SagaWrite) -> Self {
        let (saga @ StoredSaga { run, progress, .. }, token) =
            (&*write.saga, write.fence.map(|token| token.0));
        let mut row = sql!(
            "",
            run.name.as_str(),
            run.id.as_str(),
            run.nonce.as_str(),
            saga.version,
            saga.shard,
            saga.definition.as_str(),
            saga.progress_json(),
            progress.state.as_str(),
            progress.stuck.as_deref(),
            saga.wake_at,
            saga.ended_at,
            progress.takes_replies,
            saga.waits_for
        )
        .params;
        let tries: &[_] = match (saga.version, token, saga.ended_at) {
            (0, ..) => {
                row.extend([
                    run.correlation_id.as_str().into(),
                    run.input.get().into(),
                    run.started_at.into(),
                ]);
                &[INSERT]
            }
            (_, None, _) => &[],
            (_, _, Some(_)) => &[UPDATE],
            _ => &[UPDATE_NO_INDEX, UPDATE],
        };
        Self { nonce: run.nonce.clone(), token, row, tries, effects: effects(write) }
    }
}

fn effects(write: &SagaWrite) -> Vec<Statement> {
    let saga = &write.saga;
    let mut statements = Vec::new();
    for event in &write.events {
        if event.is_repeat {
            let is_delivered = is_passed_by_all(MATCHES);
            statements.push(sql!(
                "DELETE FROM estorno.outbox AS o WHERE o.id = $1 AND {is_delivered}",
                event.id.as_str()
            ));
        }
        statements.push(sql!(
            "INSERT INTO estorno.outbox ({OUTGOING_COLUMNS}) VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT DO NOTHING",
            event.id.as_str(),
            event.topic.as_str(),
            event.key.as_str(),
            event.kind.as_deref(),
            event.headers.as_deref(),
            event.correlation_id.as_str(),
            event.payload.as_str()
        ));
    }
    statements.extend(write.part_rows().map(|(step, item, body)| {
        let name = saga.run.name.as_str();
        let id = saga.run.id.as_str();
        match body {
            Some(body) => sql!(
                "INSERT INTO estorno.parts (name, id, step, item, body) VALUES ($1, $2, $3, $4, $5)
                 ON CONFLICT DO UPDATE SET body = excluded.body",
                name,
                id,
                step,
                item,
                body
            ),
            None => sql!(
                "DELETE FROM estorno.parts WHERE (name, id, step, item) = ($1, $2, $3, $4)",
                name,
                id,
                step,
                item
            ),
        }
    }));
    if !write.taken_mail.is_empty() {
        statements.push(sql!("DELETE FROM estorno.mail WHERE seq = ANY ($1)", &write.taken_mail[..]));
    }
    statements.extend(write.strays.iter().map(|signal| {
        sql!(
            "INSERT INTO estorno.strays (received_at, {STRAY_SIGNAL_COLUMNS}) VALUES (estorno.clock(0), $1, $2, $3, $4, $5, $6)",
            saga.run.name.as_str(),
            saga.run.id.as_str(),
            signal.name.as_str(),
            signal.reason.as_str(),
            signal.event_id.as_deref(),
            signal.body.get()
        )
    }));
    statements.extend(write.history_json().map(|entries| {
        sql!(
            "INSERT INTO estorno.history (name, id, version, entries) VALUES ($1, $2, $3, $4)",
            saga.run.name.as_str(),
            saga.run.id.as_str(),
            saga.version,
            entries
        )
    }));
    statements
}
