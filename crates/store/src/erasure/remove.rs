//! The writes that remove contents and keep ids. Each is safe to repeat.

use async_trait::async_trait;
use estorno_core::{
    erasure::{ERASED_JSON, ERASED_TYPE, LinkedEvent, Stored},
    error::Result,
    event::Event,
    saga::{Content, Mail, SagaState},
};
use jiff::Timestamp;

use super::{AT_ONCE, ErasureRecords, ErasureSearch, LinkedRows};
use crate::{
    relay::message_attributes,
    sagas::{SagaKey, SagaStore},
    sql::{Param, sql, to_json},
};

const ERASED_HEADERS: &str = r#"[["content-type","application/json"]]"#;

#[async_trait]
pub trait ErasureStore: ErasureSearch + ErasureRecords + SagaStore {
    /// Rids the database's files of what was removed, if a client can.
    async fn scrub_files(&self) -> Result<()> {
        Ok(())
    }

    /// What of the database itself may still have the data afterwards.
    fn leftovers(&self) -> &'static str;

    /// Abandons the saga if it has not ended. It raises the saga's version, so its owner commits nothing more, and
    /// therefore calls nobody. It fails as stale if the owner commits first. Unless this `is_final`, a search for
    /// the person's key still finds it.
    async fn erase_saga(&self, key: &SagaKey, is_final: bool) -> Result<()> {
        let Some(saga) = self.saga(key).await? else { return Ok(()) };
        let (name, id, now) = (key.name.as_str(), key.id.as_str(), Timestamp::now());
        let mut progress = saga.progress.erased(now);
        if is_final {
            progress.inputs.forget_keys();
        }
        let update = sql!(
            "UPDATE estorno.sagas SET version = version + 1, input = $5, progress = $6, state = $7, stuck = NULL,
                 wake_at = NULL, waits_for = NULL, ended_at = coalesce(ended_at, estorno.clock(0))
             WHERE name = $1 AND id = $2 AND nonce = $3 AND version = $4",
            name,
            id,
            saga.run.nonce,
            saga.version,
            ERASED_JSON,
            to_json(&progress),
            progress.state.as_str()
        );
        let mut statements = vec![update.required()];
        statements.extend(
            ["parts", "history", "mail"]
                .map(|table| sql!("DELETE FROM estorno.{table} WHERE name = $1 AND id = $2", name, id)),
        );
        if progress.state == SagaState::Abandoned {
            let mail = to_json(&Mail::new(String::new(), Content::Abandoned, now));
            statements.push(sql!(
                "INSERT INTO estorno.mail (name, id, body) VALUES ($1, $2, $3)",
                name,
                id,
                mail
            ));
        }
        self.transact(statements).await.map(drop)
    }

    /// None may be owed. A delayed event has no row by now. It starts from the last, since a search finds
    /// the later ones through the earlier.
    async fn erase_events(&self, events: &[LinkedEvent]) -> Result<()> {
        for events in events.rchunks(AT_ONCE) {
            let (mut seqs, mut statements) = (Vec::new(), Vec::new());
            for event in events {
                match event.stored {
                    Stored::Outbox { seq } => seqs.push(seq),
                    Stored::Scheduled { .. } => {}
                    Stored::Held { route, position } => {
                        let attributes = message_attributes(&Event {
                            content_type: ERASED_TYPE.into(),
                            correlation_id: event.correlation_id.clone(),
                            time: event.created_at,
                            ..Event::default()
                        });
                        let is_it = "route = $1 AND position = $2";
                        statements.extend([
                            sql!("UPDATE estorno.held SET error = NULL WHERE {is_it}", route, position),
                            sql!("UPDATE estorno.copies SET key = NULL, payload = NULL, attributes = $3 WHERE {is_it}", route, position, attributes),
                        ]);
                    }
                }
            }
            statements.extend([
                sql!("UPDATE estorno.held SET error = NULL WHERE seq = ANY ($1)", &seqs[..]),
                sql!(
                    "UPDATE estorno.outbox SET key = NULL, headers = NULL, payload = NULL, payload_bytes = NULL, content_type = $2
                     WHERE seq = ANY ($1)",
                    &seqs[..],
                    ERASED_TYPE
                ),
            ]);
            self.transact(statements).await?;
        }
        Ok(())
    }

    /// Strays too. A stored answer keeps its status, so a repeat still gets that and does not run.
    async fn erase_answers(&self, rows: &LinkedRows) -> Result<()> {
        for seqs in Vec::from_iter(rows.strays.iter().copied()).chunks(AT_ONCE) {
            let reason = "CASE WHEN reason IS NOT NULL THEN 'erased' END";
            self.write(sql!(
                "UPDATE estorno.strays SET body = $2, reason = {reason} WHERE seq = ANY ($1)",
                seqs,
                ERASED_JSON
            ))
            .await?;
        }
        for ids in Vec::from_iter(rows.steps.iter().cloned()).chunks(AT_ONCE) {
            let [action, compensation] = ["action_body", "compensate_body"]
                .map(|body| format!("{body} = CASE WHEN {body} IS NOT NULL THEN $2 END"));
            self.write(sql!(
                "UPDATE estorno.steps SET {action}, {compensation} WHERE step_id = ANY ($1)",
                ids,
                ERASED_JSON
            ))
            .await?;
        }
        for keys in Vec::from_iter(rows.keys.iter().cloned()).chunks(AT_ONCE) {
            let answers = sql!(
                "UPDATE estorno.idempotency SET body = $2, body_bytes = $3, headers = $4, request = NULL, error = NULL
                 WHERE key = ANY ($1)",
                keys,
                ERASED_JSON,
                Param::Blob(Some(ERASED_JSON.into())),
                ERASED_HEADERS
            );
            self.write(answers).await?;
        }
        Ok(())
    }

    async fn erase_flows(&self, rows: &LinkedRows) -> Result<()> {
        for ids in Vec::from_iter(rows.flows.iter().cloned()).chunks(AT_ONCE) {
            self.write(sql!(
                "UPDATE estorno.flows SET key = NULL, note = NULL WHERE correlation_id = ANY ($1)",
                ids
            ))
            .await?;
        }
        Ok(())
    }
}
