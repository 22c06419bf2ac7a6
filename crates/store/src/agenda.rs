//! Which sagas need their owner. A saga that waits is in none of these until its time or its mail comes.

use jiff::Timestamp;

use crate::{
    Result, SagaKey, Store,
    sql::{Param, Row, Rows, sql},
};

/// A saga, and its shard.
pub type Owned = (SagaKey, i64);

#[derive(Debug, Default)]
pub struct Agenda {
    pub with_mail: Vec<Owned>,
    /// The longest waiting first. Those that are live are here too.
    pub due: Vec<Owned>,
    pub has_queues: bool,
}

/// Where a look may begin. While a transaction is open, the indexes keep an entry for every saga that has ended
/// since it began, and a look from the start walks over them all.
#[derive(Debug, Clone, Copy)]
pub struct Floor {
    pub due_at: Timestamp,
    pub mail: i64,
}

pub(crate) fn take_owned(row: &mut Row) -> Result<Owned> {
    Ok((SagaKey { name: row.take()?, id: row.take()? }, row.take()?))
}

impl Store {
    /// `limit` is for each list. With a `floor`, it does not look for queues.
    pub async fn agenda(
        &self,
        shards: &[i64],
        now: Timestamp,
        floor: Option<Floor>,
        limit: usize,
    ) -> Result<Agenda> {
        let owned = self.0.is_in("shard", "$1");
        let select = sql!(
            "SELECT *, 0 FROM (
                 SELECT name, id, shard FROM estorno.sagas WHERE wake_at BETWEEN $4 AND $2 AND {owned} ORDER BY wake_at LIMIT $3) due
             UNION ALL SELECT *, 1 FROM (
                 SELECT name, id, shard FROM (
                     SELECT m.seq, m.name, m.id, (SELECT shard FROM estorno.sagas s WHERE s.name = m.name AND s.id = m.id) AS shard
                     FROM estorno.mail m WHERE m.seq > $5) mail
                 WHERE {owned} ORDER BY seq LIMIT $3) with_mail
             UNION ALL SELECT '', '', 0, 2
                 WHERE $6 AND (SELECT min(waits_for) FROM estorno.sagas WHERE waits_for IS NOT NULL) IS NOT NULL",
            Param::ints(shards.iter().copied()),
            now,
            limit,
            floor.map_or(Timestamp::UNIX_EPOCH, |floor| floor.due_at),
            floor.map_or(0, |floor| floor.mail),
            floor.is_none()
        );
        let mut agenda = Agenda::default();
        for mut row in self.0.read(select).await? {
            match (take_owned(&mut row)?, row.take::<i64>()?) {
                (saga, 0) => agenda.due.push(saga),
                (saga, 1) => agenda.with_mail.push(saga),
                _ => agenda.has_queues = true,
            }
        }
        Ok(agenda)
    }

    /// The participants that sagas are waiting for. It hops through the index, however long the queues.
    pub async fn queues(&self) -> Result<Vec<i64>> {
        let select = sql!(
            "WITH RECURSIVE queues (participant) AS (
                 SELECT min(waits_for) FROM estorno.sagas WHERE waits_for IS NOT NULL
                 UNION ALL
                 SELECT (SELECT min(waits_for) FROM estorno.sagas WHERE waits_for > participant)
                 FROM queues WHERE participant IS NOT NULL
             ) SELECT participant FROM queues WHERE participant IS NOT NULL"
        );
        self.0.read(select).await?.decode(Row::take)
    }

    /// The oldest first.
    pub async fn queued_sagas(&self, participant: i64, shards: &[i64], limit: usize) -> Result<Vec<Owned>> {
        let owned = self.0.is_in("shard", "$2");
        let select = sql!(
            "SELECT name, id, shard FROM estorno.sagas WHERE waits_for = $1 AND {owned} ORDER BY started_at LIMIT $3",
            participant,
            Param::ints(shards.iter().copied()),
            limit
        );
        self.0.read(select).await?.decode(take_owned)
    }

    /// A saga that has been due since before `time`, and since when. A saga that moves renews its time.
    pub async fn longest_due(&self, time: Timestamp) -> Result<Option<(SagaKey, Timestamp)>> {
        let select = sql!(
            "SELECT name, id, wake_at FROM estorno.sagas WHERE wake_at < $1 ORDER BY wake_at LIMIT 1",
            time
        );
        let take = |row: &mut Row| Ok((SagaKey { name: row.take()?, id: row.take()? }, row.take()?));
        Ok(self.0.read(select).await?.decode(take)?.pop())
    }

    /// The sagas that are moving or could be, counted up to `limit`. Those that queue for a retry are left out, so
    /// that a dead participant does not stop every other saga from starting.
    pub async fn count_backlog(&self, now: Timestamp, limit: usize) -> Result<usize> {
        let select = sql!(
            "SELECT (SELECT count(*) FROM (SELECT 1 FROM estorno.sagas WHERE wake_at <= $1 ORDER BY wake_at LIMIT $2) due)
                 + (SELECT count(*) FROM (
                     SELECT 1 FROM estorno.sagas WHERE waits_for >= 0 ORDER BY waits_for LIMIT $2) queued)",
            now,
            limit
        );
        self.0.read(select).await?.one()?.take()
    }
}
