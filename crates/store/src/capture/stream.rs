//! One run of the slot's changes: the outbox's rows go to the caller, and the sources' rows into the outbox.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use estorno_core::{
    event::{Event, OutboxRow},
    wal::{Snapshot, pgoutput::Message},
};

use super::{
    CaptureStatus, Capturer,
    catalog::is_whole_in_the_wal,
    publication::Publication,
    replication::{Frame, Replication},
    source::Batch,
};
use crate::{
    Error, Result,
    sql::{Rows, sql},
};

const OUTBOX_COLUMNS: [&str; 12] = [
    "seq",
    "id",
    "topic",
    "key",
    "type",
    "content_type",
    "correlation_id",
    "causation_id",
    "headers",
    "created_at",
    "payload",
    "payload_bytes",
];
const BATCH_ROWS: usize = 4096;
const BATCH_BYTES: usize = 4 << 20;
const VISIBILITY_GAP: Duration = Duration::from_millis(2);
/// Storing a position writes WAL, so with no rows to copy it is done only once there is this much to free.
const WORTH_STORING: u64 = 64 << 10;

/// A snapshot, and a place in the WAL that comes after every commit that it sees.
pub struct Barrier {
    pub snapshot: Arc<Snapshot>,
    pub position: u64,
    /// How many of the outbox's events it sees that the last one did not.
    pub events: usize,
}

/// A row of the outbox.
pub struct Change {
    pub transaction: u64,
    values: Vec<Option<Bytes>>,
}

pub struct Stream<'s, 'a> {
    capturer: &'s mut Capturer<'a>,
    replication: Replication,
    publication: Option<Publication>,
    outbox: u32,
    /// The names of each table's columns, as the WAL last gave them.
    relations: HashMap<u32, Vec<String>>,
    recent: Arc<Snapshot>,
    transaction: Option<u64>,
    /// For each source: its rows so far in this transaction, and those that wait to be copied.
    pending: Vec<(i64, Batch)>,
    pending_bytes: usize,
    has_imported: bool,
    /// Every commit before this has been received.
    pub position: u64,
    stored: u64,
}

impl<'a> Capturer<'a> {
    /// Call it after [`Self::prepare_wal`].
    pub async fn stream(&mut self) -> Result<Stream<'_, 'a>> {
        let slot = self.store.capture_status().await?.slot.ok_or(Error::Stale)?;
        let who = sql!(
            "SELECT session_user::text, current_database()::text, pg_current_snapshot()::text, pg_current_wal_flush_lsn()::text"
        );
        let mut row = self.direct.0.read(who).await?.one()?;
        let (role, database, recent): (String, String, Snapshot) = (row.take()?, row.take()?, row.take()?);
        // Routes read a backlog from the table, so only a source needs the past sent.
        let from: String = if self.sources.is_empty() { row.take()? } else { "0/0".into() };
        let replication = Replication::start(&self.address, &role, &database, &slot.name, &from).await?;
        // Postgres starts from beyond any position without a word, so look again now that the slot is taken.
        let start = self.store.capture_status().await?.slot.ok_or(Error::Stale)?.confirmed;
        let publication = self.publication().await?;
        let is_joined = |source: &super::Source| {
            let member =
                publication.as_ref().and_then(|publication| publication.members.get(&source.table.id));
            source.attachment.is_some_and(|(lsn, membership)| start <= lsn && member == Some(&membership))
        };
        if !self.sources.iter().all(is_joined) {
            return Err(Error::Stale);
        }
        Ok(Stream {
            replication,
            publication,
            outbox: self.outbox_id().await?,
            relations: HashMap::new(),
            recent: recent.into(),
            transaction: None,
            pending: self.sources.iter().map(|_| Default::default()).collect(),
            pending_bytes: 0,
            has_imported: false,
            position: start,
            stored: start,
            capturer: self,
        })
    }
}

impl Stream<'_, '_> {
    /// Takes one message. Dropping the future loses nothing.
    pub async fn receive(&mut self) -> Result<Option<Change>> {
        match self.replication.next().await? {
            Frame::Message(Message::Begin(id)) => {
                self.transaction = Some(self.recent.widen(id));
                self.pending.iter_mut().for_each(|(rows, _)| *rows = 0);
            }
            Frame::Idle(_) if self.transaction.is_some() => {}
            Frame::Message(Message::Commit(position)) | Frame::Idle(position) => {
                (self.transaction, self.position) = (None, self.position.max(position));
                // The outbox's own rows are safe in the table.
                if self.pending.is_empty() {
                    self.replication.confirm(self.position);
                }
            }
            Frame::Message(Message::Relation { id, columns }) => _ = self.relations.insert(id, columns),
            Frame::Message(Message::Insert { relation, values }) => return self.insert(relation, &values),
            Frame::Message(Message::Other) => {}
        }
        Ok(None)
    }

    fn insert(&mut self, relation: u32, values: &[Option<Bytes>]) -> Result<Option<Change>> {
        let early = || Error::Corrupt("the WAL has a row before its table or its transaction".into());
        let (transaction, names) = self.transaction.zip(self.relations.get(&relation)).ok_or_else(early)?;
        let value = |name: &str| values.get(names.iter().position(|other| other == name)?);
        if relation == self.outbox {
            return Ok(Some(Change {
                transaction,
                values: OUTBOX_COLUMNS.map(|name| value(name)?.clone()).into(),
            }));
        }
        let mut sources = self.capturer.sources.iter().zip(&mut self.pending);
        let owed = sources.find(|(source, _)| source.table.id == relation && !source.done.sees(transaction));
        let Some((source, (rows, batch))) = owed else { return Ok(None) };
        batch.columns.resize_with(source.table.columns.len(), Vec::new);
        for (column, list) in source.table.columns.values().zip(&mut batch.columns) {
            let value = value(&column.name).ok_or_else(|| {
                let (table, column) = (&source.table.name, &column.name);
                Error::Setup(format!("a row of {table} in the WAL has no column `{column}`: mend the source's `columns`, and restart"))
            })?;
            self.pending_bytes += value.as_ref().map_or(0, Bytes::len);
            list.push(value.as_ref().map(|text| String::from_utf8_lossy(text).into_owned()));
        }
        *rows += 1;
        batch.transactions.push(transaction as i64);
        batch.numbers.push(*rows);
        Ok(None)
    }

    pub fn is_in_a_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    /// How many of the sources' rows wait for [`Self::import`].
    fn pending_rows(&self) -> usize {
        self.pending.iter().map(|(_, batch)| batch.numbers.len()).sum()
    }

    pub fn is_full(&self) -> bool {
        self.pending_bytes >= BATCH_BYTES || self.pending_rows() >= BATCH_ROWS
    }

    pub async fn import(&mut self) -> Result<()> {
        for index in 0..self.pending.len() {
            let (batch, mut gap) = (std::mem::take(&mut self.pending[index].1), VISIBILITY_GAP);
            while !batch.numbers.is_empty()
                && !self.capturer.sources[index].import(&self.capturer.store, &batch).await?
            {
                // The slot grows for as long as this waits.
                self.check().await?;
                tokio::time::sleep(gap).await;
                gap = (2 * gap).min(100 * VISIBILITY_GAP);
            }
            self.has_imported |= !batch.numbers.is_empty();
        }
        self.pending_bytes = 0;
        Ok(())
    }

    /// It writes nothing. Once the stream has reached its position, the end of each transaction that its snapshot sees
    /// is on disk, so a crash cannot make Postgres reuse one of those ids.
    pub async fn barrier(&mut self, last: Option<&Snapshot>) -> Result<Barrier> {
        let ask = sql!(
            "SELECT pg_current_snapshot()::text, (pg_current_wal_insert_lsn() - '0/0')::bigint, coalesce(sum(events), 0)::bigint
             FROM estorno.window_blocks(coalesce($1::pg_snapshot, pg_current_snapshot()), pg_current_snapshot())",
            last.map(Snapshot::text)
        );
        let mut row = self.capturer.store.0.read(ask).await?.one()?;
        self.recent = Arc::new(row.take()?);
        Ok(Barrier { snapshot: self.recent.clone(), position: row.take()?, events: row.take()? })
    }

    /// Commits a write, which sends on the WAL that an open transaction has left in Postgres's memory.
    pub async fn flush_wal(&self) -> Result<()> {
        self.capturer.store.0.write(sql!("UPDATE estorno.capture SET flushes = flushes + 1")).await.map(drop)
    }

    /// The sources' progress is worth a write. So is a barrier now and then without any, to widen ids by.
    pub fn has_progress(&self) -> bool {
        let is_draining = self.capturer.sources.iter().any(|source| source.is_draining);
        self.has_imported || is_draining || self.position >= self.stored + WORTH_STORING
    }

    /// Stores the sources' progress at a barrier that has been reached, and only then frees the WAL.
    pub async fn store_progress(&mut self, barrier: &Barrier) -> Result<()> {
        self.import().await?;
        if !self.pending.is_empty() {
            self.check().await?;
        }
        let Capturer { store, sources, .. } = &mut *self.capturer;
        for source in sources {
            source.advance(store, &barrier.snapshot, self.position).await?;
        }
        self.replication.confirm(self.position);
        (self.stored, self.has_imported) = (self.position, false);
        Ok(())
    }

    /// Fails if the slot or the publication is no longer what this stream began with, or must be given up.
    pub async fn check(&self) -> Result<CaptureStatus> {
        let (status, publication) =
            (self.capturer.store.capture_status().await?, self.capturer.publication().await?);
        let is_read = status.slot.as_ref().is_some_and(|slot| slot.active);
        let is_sound =
            publication == self.publication && self.capturer.fault(&status, publication.as_ref()).is_none();
        let tables =
            Vec::from_iter(self.capturer.sources.iter().map(|source| (source.table.id, &*source.table.name)));
        if is_read && is_sound && is_whole_in_the_wal(&self.capturer.store, &tables).await? {
            Ok(status)
        } else {
            Err(Error::Stale)
        }
    }

    pub fn capturer(&self) -> &Capturer<'_> {
        self.capturer
    }
}

impl Change {
    /// `None` if it is not in the form that was asked for.
    pub fn into_event(self) -> Option<Event> {
        let [
            seq,
            id,
            topic,
            key,
            kind,
            content_type,
            correlation_id,
            causation_id,
            headers,
            time,
            text,
            binary,
        ] = <[_; 12]>::try_from(self.values).ok()?.map(|value| value.as_deref().map(Vec::from));
        let binary = match binary {
            Some(binary) => Some(hex::decode(binary.strip_prefix(b"\\x")?).ok()?),
            None => None,
        };
        let (has_both_payloads, payload) = (text.is_some() && binary.is_some(), text.or(binary));
        let row = OutboxRow {
            seq: str::from_utf8(&seq?).ok()?.parse().ok()?,
            time: str::from_utf8(&time?).ok()?.parse().ok(),
            payload_size: payload.as_ref().map_or(0, Vec::len),
            id,
            topic,
            key,
            kind,
            content_type,
            headers,
            correlation_id,
            causation_id,
            payload,
            has_both_payloads,
        };
        Some(row.into())
    }
}
