//! The reads that find what is linked to a person. Each leaves out what has been erased, except for sagas.

use std::collections::{BTreeSet, HashSet};

use async_trait::async_trait;
use estorno_core::{
    erasure::{ERASED_JSON, Linked, LinkedEvent, LinkedSaga, Stored},
    error::Result,
    event::{Event, Medium},
    saga::{Inputs, NONCE_LENGTH, Progress},
};
use estorno_protocol::idempotency::UNIQUE_KEY_CHARS;

use super::AT_ONCE;
use crate::{
    relay::{HELD_ID, held_events, held_message, is_erased},
    reports::{CorrelationReports, Link},
    sagas::SagaKey,
    sql::{FromRow, Param, Row, Rows, Statement, sql},
};

/// The rows, other than events and sagas, that hold a person's data. Each is named by its table's key.
#[derive(Debug, Default)]
pub struct LinkedRows {
    pub strays: BTreeSet<i64>,
    pub steps: BTreeSet<String>,
    pub keys: BTreeSet<String>,
    pub flows: BTreeSet<String>,
}

const EVENT_COLUMNS: &str =
    "o.seq, o.id, o.key, coalesce(o.correlation_id, o.id) AS correlation_id, o.causation_id";

/// `linked` is SQL for after a `FROM`, which ends in a condition: the events `o` that have one of the values in `$1`.
pub(crate) fn unerased_events(linked: &str, values: &[String], limit: usize) -> Statement {
    let is_erased = is_erased();
    sql!("SELECT {EVENT_COLUMNS}, o.created_at FROM {linked} AND NOT {is_erased} LIMIT $2", values, limit)
}

fn linked_event(row: &mut Row, stored: Stored) -> Result<LinkedEvent> {
    Ok(LinkedEvent {
        stored,
        id: row.get("id")?,
        key: row.get("key")?,
        correlation_id: row.get("correlation_id")?,
        causation_id: row.get("causation_id")?,
        created_at: row.get("created_at").unwrap_or_default(),
    })
}

#[async_trait]
pub trait ErasureSearch: CorrelationReports {
    /// Runs [`unerased_events`] through this link's index.
    async fn read_unerased_events(&self, link: Link, values: &[String], limit: usize) -> Result<Rows>;

    /// The events with one of `values` in this column: up to about `limit` each from the outbox, the delayed events and
    /// the held messages.
    async fn linked_events(&self, link: Link, values: &[String], limit: usize) -> Result<Vec<LinkedEvent>> {
        let mut found = self.linked_messages(link, values, limit).await?;
        let column = match link {
            Link::Id => "o.id",
            Link::Key => "o.key",
            Link::Correlation => "coalesce(o.correlation_id, o.id)",
            Link::Causation => "o.causation_id",
        };
        if !values.is_empty() {
            // Before the outbox, so that an event which comes due meanwhile is in one of the two.
            let delayed = sql!(
                "SELECT {EVENT_COLUMNS}, estorno.clock(0) AS created_at FROM estorno.scheduled o WHERE {column} = ANY ($1) LIMIT $2",
                values,
                limit
            );
            for mut row in self.read(delayed).await?.into_rows() {
                let seq = row.get("seq")?;
                found.push(linked_event(&mut row, Stored::Scheduled { seq })?);
            }
        }
        for values in values.chunks(AT_ONCE) {
            for mut row in self.read_unerased_events(link, values, limit).await?.into_rows() {
                let seq = row.get("seq")?;
                found.push(linked_event(&mut row, Stored::Outbox { seq })?);
            }
            if found.len() >= limit {
                break;
            }
        }
        Ok(found)
    }

    /// No index has these columns, so it reads every held message but its payload.
    async fn linked_messages(&self, link: Link, values: &[String], limit: usize) -> Result<Vec<LinkedEvent>> {
        let values = HashSet::<_>::from_iter(values);
        let (mut found, mut after) = (Vec::new(), (0_i64, 0_i64));
        while !values.is_empty() && found.len() < limit {
            let held = held_events(Medium::Broker);
            let page = sql!(
                "SELECT o.route, o.position, h.seq, {HELD_ID} AS id, o.topic, o.key, o.attributes, NULL AS payload FROM {held}
                 WHERE o.route >= $1 AND (o.route > $1 OR o.position > $2) ORDER BY o.route, o.position LIMIT {AT_ONCE}",
                after.0,
                after.1
            );
            let page = self.read(page).await?;
            if page.is_empty() {
                break;
            }
            for mut row in page.into_rows() {
                after = (row.get("route")?, row.get("position")?);
                let message = held_message(&mut row)?;
                let value = match link {
                    Link::Id => Some(&message.id),
                    Link::Key => message.key.as_ref(),
                    Link::Correlation => Some(&message.correlation_id),
                    Link::Causation => message.causation_id.as_ref(),
                };
                if value.is_some_and(|value| values.contains(value)) && !message.is_erased() {
                    let Event { id, key, correlation_id, causation_id, time: created_at, .. } = message;
                    let stored = Stored::Held { route: after.0, position: after.1 };
                    found.push(LinkedEvent { stored, id, key, correlation_id, causation_id, created_at });
                }
            }
        }
        Ok(found)
    }

    /// Erased ones too, since a late signal may have brought them new data.
    async fn linked_saga(&self, key: &SagaKey) -> Result<Option<LinkedSaga>> {
        let select = sql!(
            "SELECT nonce, correlation_id, started_at, progress, ended_at IS NOT NULL AS has_ended, input = $3 AS is_erased
             FROM estorno.sagas WHERE name = $1 AND id = $2",
            key.name.as_str(),
            key.id.as_str(),
            ERASED_JSON
        );
        let Some(mut row) = self.read(select).await?.first() else { return Ok(None) };
        let progress: Progress = row.json("progress")?;
        Ok(Some(LinkedSaga {
            name: key.name.clone(),
            id: key.id.clone(),
            nonce: row.get("nonce")?,
            correlation_id: row.get("correlation_id")?,
            started_at: row.get("started_at")?,
            steps: progress.steps.len(),
            inputs: progress.inputs,
            has_ended: row.get("has_ended")?,
            is_erased: row.get("is_erased")?,
        }))
    }

    /// Up to `limit` of the sagas with one of these correlation ids that have not been erased.
    async fn unerased_sagas(&self, correlation_ids: &[String], limit: usize) -> Result<Vec<SagaKey>> {
        let names = self.saga_names().await?;
        let sagas = "SELECT name, id FROM estorno.sagas WHERE input <> $1 AND";
        let select = sql!(
            "{sagas} name = ANY ($2) AND id = ANY ($3) AND correlation_id = id
             UNION ALL {sagas} correlation_id = ANY ($3) AND correlation_id <> id LIMIT $4",
            ERASED_JSON,
            &names[..],
            correlation_ids,
            limit
        );
        self.read(select).await?.decode(SagaKey::from_row)
    }

    /// Up to `limit` of the sagas that a route started or signalled from an event of this key. That event may be gone, or have
    /// come from a broker, and no index has its key, since every start would pay for one. So this reads all sagas.
    async fn sagas_that_copied(&self, key: &str, limit: usize) -> Result<Vec<SagaKey>> {
        let hash = Inputs::hash_of(key);
        let columns = sql!(
            "progress LIKE $1 AS is_started, progress LIKE $2 AS has_the_key",
            format!(r#"%"key_hash":"{hash}"%"#),
            format!(r#"%"{hash}"%"#)
        );
        let (mut started, mut signalled) = (Vec::new(), Vec::new());
        self.walk_sagas(columns, &mut |saga, row| {
            let found = if row.get("is_started")? { &mut started } else { &mut signalled };
            if row.get::<bool>("has_the_key")? && found.len() < limit {
                found.push(saga);
            }
            Ok(())
        })
        .await?;
        // The signalled ones may be left alone, so they must not crowd out the others.
        Ok(started.into_iter().chain(signalled).take(limit).collect())
    }

    /// The ids of the stored events that the saga with this nonce wrote, erased ones too.
    async fn ids_made_by(&self, nonce: &str) -> Result<Vec<String>> {
        let select =
            sql!("SELECT id FROM estorno.outbox WHERE id BETWEEN $1 AND $2", nonce, format!("{nonce}z"));
        self.read(select).await?.values()
    }

    /// Whether the owner of some route has yet to learn of a discard or a retry.
    async fn has_unread_repairs(&self) -> Result<bool> {
        Ok(!self.read(sql!("SELECT 1 FROM estorno.repairs LIMIT 1")).await?.is_empty())
    }

    /// The correlation ids of the instances of flows that this key started. They outlast its events.
    async fn flows_of_key(&self, key: &str) -> Result<Vec<String>> {
        self.read(sql!("SELECT DISTINCT correlation_id FROM estorno.flows WHERE key = $1", key))
            .await?
            .values()
    }

    /// What names these events and sagas, or has `id`. `correlation_ids` are those whose flows are the person's.
    async fn linked_rows(&self, linked: &Linked, id: &str, correlation_ids: &[String]) -> Result<LinkedRows> {
        let mut rows = LinkedRows::default();
        let saga_ids = linked.sagas.iter().map(|saga| saga.id.clone());
        let ids = Vec::from_iter(
            linked.events.iter().map(|event| event.id.clone()).chain(saga_ids).chain([id.to_owned()]),
        );
        let has_an_answer = "(request IS NOT NULL OR status IS NOT NULL AND coalesce(body, '') <> $1)";
        // A shorter key may be any caller's.
        let keys = Vec::from_iter(ids.iter().filter(|id| id.len() >= UNIQUE_KEY_CHARS).cloned());
        for ids in keys.chunks(AT_ONCE) {
            let keys = sql!(
                "SELECT key FROM estorno.idempotency WHERE {has_an_answer} AND key = ANY ($2)",
                ERASED_JSON,
                ids
            );
            rows.keys.extend(self.read(keys).await?.values()?);
        }
        for LinkedSaga { nonce, .. } in &linked.sagas {
            // A range, which an index serves in any collation.
            let from_saga = |statement: Statement| Statement {
                params: vec![ERASED_JSON.into(), nonce.as_str().into(), format!("{nonce}z").into()],
                ..statement
            };
            let keys =
                sql!("SELECT key FROM estorno.idempotency WHERE {has_an_answer} AND key BETWEEN $2 AND $3");
            rows.keys.extend(self.read(from_saga(keys)).await?.values()?);
            let steps = sql!(
                "SELECT step_id FROM estorno.steps WHERE step_id BETWEEN $2 AND $3
                     AND (action_body <> $1 OR compensate_body <> $1)"
            );
            rows.steps.extend(self.read(from_saga(steps)).await?.values()?);
        }
        let strays = sql!(
            "SELECT seq FROM estorno.strays WHERE body <> $1
                 AND (event_id = ANY ($2) OR substr(reply_to, 1, {NONCE_LENGTH}) = ANY ($3) OR saga_name || '/' || saga_id = ANY ($4))",
            ERASED_JSON,
            &ids[..],
            Param::texts(linked.sagas.iter().map(|saga| &saga.nonce)),
            Param::texts(linked.sagas.iter().map(|saga| format!("{}/{}", saga.name, saga.id)))
        );
        rows.strays.extend(self.read(strays).await?.values::<i64>()?);
        for ids in correlation_ids.chunks(AT_ONCE) {
            let flows = sql!(
                "SELECT correlation_id FROM estorno.flows WHERE correlation_id = ANY ($1) AND coalesce(key, note) IS NOT NULL",
                ids
            );
            rows.flows.extend(self.read(flows).await?.values()?);
        }
        Ok(rows)
    }
}
