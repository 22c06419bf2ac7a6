//! Writing and reading one saga.

use async_trait::async_trait;
use estorno_core::{
    error::Result,
    saga::{Entry, Mail},
};

use super::stored::{SagaKey, SagaWrite, StoredSaga};
use crate::sql::{Connection, sql};

/// The most mail that one transition applies.
pub const MAIL_BATCH: usize = 64;
/// How many of the older parts of a timeline are shown.
const HISTORY_PARTS: usize = 300;

#[async_trait]
pub trait SagaStore: Connection {
    /// Commits the writes together and flushes them, and says of each whether it applied.
    ///
    /// A write applies whole or not at all, with its events, parts and history and the deletion of its mail. It applies
    /// only while its fence holds, and only on top of the version before it. So after a crash, a stored intent with
    /// no outcome is exactly a call that may have been made.
    async fn write_sagas(&self, writes: &[SagaWrite]) -> Result<Vec<bool>>;

    async fn saga(&self, key: &SagaKey) -> Result<Option<StoredSaga>> {
        Ok(self.saga_with_mail(key).await?.map(|(saga, _)| saga))
    }

    /// Also says whether mail waits for it. The row and its parts are read at one moment.
    async fn saga_with_mail(&self, key: &SagaKey) -> Result<Option<(StoredSaga, bool)>> {
        let columns = StoredSaga::COLUMNS;
        let select = sql!(
            "SELECT {columns},
                 (SELECT '[' || string_agg('[' || step || ',' || item || ',' || body || ']', ',') || ']'
                  FROM estorno.parts WHERE name = $1 AND id = $2) AS parts,
                 EXISTS (SELECT 1 FROM estorno.mail WHERE name = $1 AND id = $2) AS has_mail
             FROM estorno.sagas WHERE name = $1 AND id = $2",
            key.name.as_str(),
            key.id.as_str()
        );
        let Some(mut row) = self.read(select).await?.first() else { return Ok(None) };
        let parts = row.get("parts")?;
        Ok(Some((StoredSaga::read(&mut row, parts)?, row.get("has_mail")?)))
    }

    /// The oldest mail that the saga has yet to apply, each with its number for [`SagaWrite::taken_mail`].
    async fn mail(&self, key: &SagaKey) -> Result<Vec<(i64, Mail)>> {
        let select = sql!(
            "SELECT seq, body FROM estorno.mail WHERE name = $1 AND id = $2 ORDER BY seq LIMIT {MAIL_BATCH}",
            key.name.as_str(),
            key.id.as_str()
        );
        self.read(select).await?.decode(|row| Ok((row.get("seq")?, row.json("body")?)))
    }

    /// The oldest first.
    async fn history(&self, saga: &StoredSaga) -> Result<Vec<Entry>> {
        let select = sql!(
            "SELECT entries FROM estorno.history WHERE name = $1 AND id = $2 AND version <= $3
             ORDER BY version DESC LIMIT {HISTORY_PARTS}",
            saga.run.name.as_str(),
            saga.run.id.as_str(),
            saga.version
        );
        let parts: Vec<Vec<Entry>> = self.read(select).await?.decode(|row| row.json("entries"))?;
        Ok(parts.into_iter().rev().flatten().chain(saga.progress.history.iter().cloned()).collect())
    }
}
