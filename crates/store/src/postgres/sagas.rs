//! The one statement that commits a group of saga transitions.

use crate::{
    SagaWrite, StoredSaga,
    backend::SAGA_COLUMNS,
    sql::{Param, Statement, sql},
};

pub(super) fn write(writes: &[SagaWrite]) -> Statement {
    let texts = |get: fn(&StoredSaga) -> &str| Param::texts(writes.iter().map(|write| get(&write.saga)));
    let sagas = || writes.iter().map(|write| &*write.saga);
    sql!(
        "WITH fence AS MATERIALIZED (SELECT estorno.fence($15) AS tokens),
         changes AS MATERIALIZED (
             SELECT c.* FROM fence, unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15)
                 AS c ({SAGA_COLUMNS}, version, token)
             WHERE c.token = ANY (fence.tokens) OR (c.token IS NULL AND c.version = 0)
         ), inserted AS (
             INSERT INTO estorno.sagas ({SAGA_COLUMNS})
             SELECT {SAGA_COLUMNS} FROM changes WHERE version = 0 ORDER BY name, id
             ON CONFLICT DO NOTHING RETURNING nonce
         ), updated AS (
             UPDATE estorno.sagas s SET progress = c.progress, state = c.state, stuck = c.stuck, wake_at = c.wake_at,
                 ended_at = c.ended_at, version = c.version, definition = c.definition
             FROM changes c
             WHERE c.version > 0 AND s.name = c.name AND s.id = c.id AND s.nonce = c.nonce AND s.version = c.version - 1
             RETURNING s.nonce
         )
         SELECT nonce FROM inserted UNION ALL SELECT nonce FROM updated",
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
        Param::ints(sagas().map(|saga| saga.version)),
        Param::ints(writes.iter().map(|write| write.fence.map(|token| token.0))),
    )
}
