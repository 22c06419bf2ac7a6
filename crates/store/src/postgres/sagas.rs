//! Sagas. A group of transitions commits as one statement.

use async_trait::async_trait;
use estorno_core::{error::Result, saga::Outgoing};

use super::{
    conditions::{FLUSHED, MATCHES, is_passed_by_all},
    database::Postgres,
};
use crate::{
    sagas::{
        DefinitionStore, DueSagaStore, Letter, MailStore, OUTGOING_COLUMNS, STRAY_SIGNAL_COLUMNS, SagaStore,
        SagaWrite, StoredSaga, which_applied,
    },
    sql::{Connection, Param, Statement, sql},
};

impl DefinitionStore for Postgres {}

impl DueSagaStore for Postgres {}

#[async_trait]
impl MailStore for Postgres {
    async fn post(&self, letters: &[Letter]) -> Result<Vec<i64>> {
        let mut insert = sql!("");
        let rows = insert.bind_rows(letters.iter().map(Letter::row));
        insert.sql =
            format!("INSERT INTO estorno.mail (name, id, body) VALUES {rows} RETURNING seq, {FLUSHED}");
        self.write(insert).await?.decode(|row| row.get("seq"))
    }
}

#[async_trait]
impl SagaStore for Postgres {
    async fn write_sagas(&self, writes: &[SagaWrite]) -> Result<Vec<bool>> {
        Ok(which_applied(writes, self.write(write(writes)).await?.values()?))
    }
}

/// It returns the nonces of the writes that applied.
fn write(writes: &[SagaWrite]) -> Statement {
    let texts = |get: fn(&StoredSaga) -> &str| Param::texts(writes.iter().map(|write| get(&write.saga)));
    let sagas = || writes.iter().map(|write| &*write.saga);
    let mut statement = sql!(
        "SELECT estorno.write_sagas($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17)",
        texts(|saga| &saga.run.name),
        texts(|saga| &saga.run.id),
        texts(|saga| &saga.run.nonce),
        Param::ints(sagas().map(|saga| saga.shard)),
        texts(|saga| &saga.definition),
        texts(|saga| &saga.run.correlation_id),
        texts(|saga| if saga.version == 0 { saga.run.input.get() } else { "" }),
        Param::Times(sagas().map(|saga| Some(saga.run.started_at)).collect()),
        Param::texts(sagas().map(StoredSaga::progress_json)),
        texts(|saga| saga.progress.state.as_str()),
        Param::Texts(sagas().map(|saga| saga.progress.stuck.clone()).collect()),
        Param::Times(sagas().map(|saga| saga.wake_at).collect()),
        Param::Times(sagas().map(|saga| saga.ended_at).collect()),
        Param::Bools(sagas().map(|saga| saga.progress.takes_replies).collect()),
        Param::ints(sagas().map(|saga| saga.waits_for)),
        Param::ints(sagas().map(|saga| saga.version)),
        Param::ints(writes.iter().map(|write| write.fence.map(|token| token.0))),
    );
    // Each is there only if the group needs it, since Postgres plans the statement anew every time.
    let parts = [
        take_mail(writes, &mut statement),
        keep_parts(writes, &mut statement),
        keep_history(writes, &mut statement),
        keep_strays(writes, &mut statement),
        emit(writes, &mut statement),
    ];
    let parts = String::from_iter(parts.into_iter().flatten());
    if !parts.is_empty() {
        statement.sql = format!(
            "WITH applied (nonce) AS MATERIALIZED ({}){parts} SELECT nonce FROM applied",
            statement.sql
        );
    }
    statement
}

/// Binds the nonce of each row's saga, and then its other columns. Returns the rows whose transitions apply.
fn rows_of_applied<T>(
    rows: &[(&StoredSaga, T)],
    names: &str,
    columns: Vec<Param>,
    statement: &mut Statement,
) -> String {
    let nonces = Param::texts(rows.iter().map(|(saga, _)| &saga.run.nonce));
    let lists: Vec<_> = std::iter::once(nonces).chain(columns).map(|list| statement.bind(list)).collect();
    let lists = lists.join(", ");
    format!(
        "unnest({lists}) WITH ORDINALITY AS x (nonce, {names}, place) WHERE nonce IN (SELECT nonce FROM applied)"
    )
}

fn rows<'a, I: IntoIterator>(
    writes: &'a [SagaWrite],
    of: fn(&'a SagaWrite) -> I,
) -> Option<Vec<(&'a StoredSaga, I::Item)>> {
    let rows: Vec<_> =
        writes.iter().flat_map(|write| of(write).into_iter().map(|row| (&*write.saga, row))).collect();
    (!rows.is_empty()).then_some(rows)
}

fn take_mail(writes: &[SagaWrite], statement: &mut Statement) -> Option<String> {
    let taken = rows(writes, |write| &write.taken_mail)?;
    let taken =
        rows_of_applied(&taken, "seq", vec![Param::ints(taken.iter().map(|(_, seq)| **seq))], statement);
    Some(format!(", taken AS (DELETE FROM estorno.mail WHERE seq = ANY (ARRAY(SELECT seq FROM {taken})))"))
}

fn keep_parts(writes: &[SagaWrite], statement: &mut Statement) -> Option<String> {
    let mut parts = rows(writes, SagaWrite::part_rows)?;
    let has_deletions = parts.iter().any(|(_, (.., body))| body.is_none());
    let columns = vec![
        Param::texts(parts.iter().map(|(saga, _)| &saga.run.name)),
        Param::texts(parts.iter().map(|(saga, _)| &saga.run.id)),
        Param::ints(parts.iter().map(|(_, (step, ..))| *step)),
        Param::ints(parts.iter().map(|(_, (_, item, _))| *item)),
        Param::Texts(parts.iter_mut().map(|(_, (.., body))| body.take()).collect()),
    ];
    let key = "name, id, step, item";
    let parts = rows_of_applied(&parts, &format!("{key}, body"), columns, statement);
    let deleted = has_deletions.then(|| {
        format!(", dropped AS (DELETE FROM estorno.parts WHERE ({key}) IN (SELECT {key} FROM {parts} AND body IS NULL))")
    });
    Some(format!(
        ", parted AS (INSERT INTO estorno.parts ({key}, body) SELECT {key}, body FROM {parts} AND body IS NOT NULL
             ON CONFLICT ({key}) DO UPDATE SET body = excluded.body){}",
        deleted.unwrap_or_default()
    ))
}

fn keep_history(writes: &[SagaWrite], statement: &mut Statement) -> Option<String> {
    let parts = rows(writes, SagaWrite::history_json)?;
    let columns = vec![
        Param::texts(parts.iter().map(|(saga, _)| &saga.run.name)),
        Param::texts(parts.iter().map(|(saga, _)| &saga.run.id)),
        Param::ints(parts.iter().map(|(saga, _)| saga.version)),
        Param::texts(parts.iter().map(|(_, entries)| entries)),
    ];
    let names = "name, id, version, entries";
    let parts = rows_of_applied(&parts, names, columns, statement);
    Some(format!(", kept AS (INSERT INTO estorno.history ({names}) SELECT {names} FROM {parts})"))
}

fn keep_strays(writes: &[SagaWrite], statement: &mut Statement) -> Option<String> {
    let strays = rows(writes, |write| &write.strays)?;
    let columns = vec![
        Param::texts(strays.iter().map(|(saga, _)| &saga.run.name)),
        Param::texts(strays.iter().map(|(saga, _)| &saga.run.id)),
        Param::texts(strays.iter().map(|(_, signal)| &signal.name)),
        Param::texts(strays.iter().map(|(_, signal)| &signal.reason)),
        Param::Texts(strays.iter().map(|(_, signal)| signal.event_id.clone()).collect()),
        Param::texts(strays.iter().map(|(_, signal)| signal.body.get())),
    ];
    let strays = rows_of_applied(&strays, STRAY_SIGNAL_COLUMNS, columns, statement);
    Some(format!(
        ", astray AS (INSERT INTO estorno.strays (received_at, {STRAY_SIGNAL_COLUMNS})
             SELECT estorno.clock(0), {STRAY_SIGNAL_COLUMNS} FROM {strays})"
    ))
}

fn emit(writes: &[SagaWrite], statement: &mut Statement) -> Option<String> {
    let events = rows(writes, |write| &write.events)?;
    let texts = |get: fn(&Outgoing) -> Option<&String>| {
        Param::Texts(events.iter().map(|(_, event)| get(event).cloned()).collect())
    };
    let columns = vec![
        texts(|event| Some(&event.id)),
        texts(|event| Some(&event.topic)),
        texts(|event| Some(&event.key)),
        texts(|event| event.kind.as_ref()),
        texts(|event| event.headers.as_ref()),
        texts(|event| Some(&event.correlation_id)),
        texts(|event| Some(&event.payload)),
        Param::Bools(events.iter().map(|(_, event)| event.is_repeat).collect()),
    ];
    let outgoing = rows_of_applied(&events, &format!("{OUTGOING_COLUMNS}, is_repeat"), columns, statement);
    let (replaced, after_replacing) = match events.iter().any(|(_, event)| event.is_repeat) {
        false => (String::new(), ""),
        true => (
            format!(
                ", replaced AS (DELETE FROM estorno.outbox o
                     WHERE o.id = ANY (ARRAY(SELECT id FROM outgoing WHERE is_repeat)) AND {} RETURNING 1)",
                is_passed_by_all(MATCHES)
            ),
            // Reading the count makes the delete run before the insert.
            "WHERE (SELECT count(*) FROM replaced) >= 0",
        ),
    };
    Some(format!(
        ", outgoing AS (SELECT * FROM {outgoing}) {replaced},
         emitted AS (INSERT INTO estorno.outbox ({OUTGOING_COLUMNS})
             SELECT {OUTGOING_COLUMNS} FROM outgoing {after_replacing} ORDER BY place ON CONFLICT DO NOTHING)"
    ))
}
