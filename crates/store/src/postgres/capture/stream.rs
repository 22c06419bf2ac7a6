//! One run of the slot's changes: the outbox's rows go to the caller, and the sources' rows into the outbox.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use estorno_core::{
    error::Result,
    event::{Event, OutboxRow},
};

use super::{
    capturer::PostgresCapturer,
    catalog::{are_unchanged, is_whole_in_the_wal},
    import::Batch,
    layout::Layout,
    pgoutput::{Column, Message},
    publication::Publication,
    replication::{Frame, Replication},
    source::Source,
    status,
};
use crate::{
    access::DEADLINE,
    capture::CaptureStatus,
    crash_point::CrashPoint,
    error::{corrupt, stale, unavailable},
    postgres::{driver::unescaped, tail::Snapshot},
    sql::{Connection, sql},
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
/// With more, the copy's estimated cost makes Postgres compile it, which takes as long as running it.
const BATCH_ROWS: usize = 2048;
const BATCH_BYTES: usize = 4 << 20;
const VISIBILITY_GAP: Duration = Duration::from_millis(2);
/// Storing a position writes WAL, so with no rows to copy it is done only once there is this much to free.
const WORTH_STORING: u64 = 64 << 10;
/// Where the slot can be moved only between two connections.
const WORTH_RECONNECTING: u64 = 256 << 20;
const LONGEST_UNFREED: Duration = Duration::from_secs(60);

/// A snapshot, and a position in the WAL that comes after every commit that the snapshot sees. Once the stream has
/// reached that position, it has brought all of the snapshot's events, so the snapshot can serve as a cursor.
pub struct Barrier {
    pub snapshot: Arc<Snapshot>,
    pub position: u64,
    /// How many of the outbox's events it sees that the last one did not. The count stops well above what a slice can hold.
    pub events: usize,
}

/// A row of the outbox.
pub struct Change {
    pub transaction: u64,
    values: Vec<Option<Bytes>>,
    has_escapes: bool,
}

pub struct Stream<'s, 'a> {
    capturer: &'s mut PostgresCapturer<'a>,
    replication: Replication,
    publication: Option<Publication>,
    outbox: u32,
    /// The database's encoding lacks some characters.
    has_escapes: bool,
    /// Each table's columns, as the WAL last gave them.
    relations: HashMap<u32, Vec<Column>>,
    layouts: HashMap<u32, Arc<Layout>>,
    base_types: HashMap<u32, String>,
    recent: Arc<Snapshot>,
    transaction: Option<u64>,
    /// Where that transaction commits.
    commit: u64,
    /// For each source: its rows so far in this transaction, and those that wait to be copied.
    pending: Vec<(i64, Vec<Batch>)>,
    pending_bytes: usize,
    has_imported: bool,
    /// Every commit before this has been received.
    pub position: u64,
    stored: u64,
    /// Where and when it began.
    start: (u64, Instant),
    /// Since the last message.
    silent_checks: u64,
}

impl<'a> PostgresCapturer<'a> {
    /// Call it after [`Self::prepare_wal`].
    pub async fn stream(&mut self) -> Result<Stream<'_, 'a>> {
        if self.would_be_a_standby().await? {
            self.advance_slot().await?;
        }
        let slot = status::read(&self.store).await?.slot.ok_or_else(stale)?;
        let who = sql!(
            "SELECT current_setting('client_encoding') AS encoding,
                 current_setting('server_encoding') NOT IN ('UTF8', 'SQL_ASCII') AS has_escapes,
                 pg_current_snapshot()::text AS snapshot, pg_current_wal_flush_lsn()::text AS flushed"
        );
        let mut row = self.direct.read(who).await?.one()?;
        let encoding: String = row.get("encoding")?;
        let has_escapes = row.get("has_escapes")?;
        let recent: Snapshot = row.get("snapshot")?;
        // Routes read a backlog from the table, so only a source needs the past sent.
        let from: String = if self.sources.is_empty() { row.get("flushed")? } else { "0/0".into() };
        let replication = Replication::start(&self.address, &encoding, &slot.name, &from).await?;
        // If the slot is past the position that was asked for, Postgres starts there and reports no error. So look again.
        let start = status::read(&self.store).await?.slot.ok_or_else(stale)?.confirmed;
        let publication = self.publication().await?;
        let is_joined = |source: &Source| {
            let member =
                publication.as_ref().and_then(|publication| publication.members.get(&source.table.id));
            source.attachment.is_some_and(|(lsn, membership)| start <= lsn && member == Some(&membership))
        };
        if !self.sources.iter().all(is_joined) {
            return Err(stale());
        }
        Ok(Stream {
            replication,
            publication,
            outbox: self.outbox_id().await?,
            has_escapes,
            layouts: HashMap::new(),
            base_types: HashMap::new(),
            commit: 0,
            silent_checks: 0,
            start: (start, Instant::now()),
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
        let frame = self.replication.next().await?;
        self.silent_checks = 0;
        match frame {
            Frame::Message(Message::Begin { id, commit }) => {
                (self.transaction, self.commit) = (Some(self.recent.widen(id)), commit);
                self.pending.iter_mut().for_each(|(rows, _)| *rows = 0);
            }
            Frame::Idle(_) if self.transaction.is_some() => {}
            Frame::Message(Message::Commit(position)) | Frame::Idle(position) => {
                (self.transaction, self.position) = (None, self.position.max(position));
                self.replication.note_received(self.position);
            }
            Frame::Message(Message::Relation { id, columns }) => {
                self.layouts.remove(&id);
                self.relations.insert(id, columns);
            }
            Frame::Message(Message::Type { id, name }) => _ = self.base_types.insert(id, name),
            Frame::Message(Message::Insert { relation, values }) => return self.insert(relation, &values),
            Frame::Message(Message::Other) => {}
        }
        Ok(None)
    }

    fn insert(&mut self, relation: u32, values: &[Option<Bytes>]) -> Result<Option<Change>> {
        let early = || corrupt("the WAL has a row before its table or its transaction");
        let (transaction, written) = self.transaction.zip(self.relations.get(&relation)).ok_or_else(early)?;
        if relation == self.outbox {
            let value = |name: &str| values.get(written.iter().position(|column| column.name == name)?);
            return Ok(Some(Change {
                transaction,
                values: OUTBOX_COLUMNS.map(|name| value(name)?.clone()).into(),
                has_escapes: self.has_escapes,
            }));
        }
        let mut sources = self.capturer.sources.iter().zip(&mut self.pending);
        let owed = sources.find(|(source, _)| source.table.id == relation && !source.done.sees(transaction));
        let Some((source, (rows, batches))) = owed else { return Ok(None) };
        *rows += 1;
        let last_row = (self.commit, *rows);
        if last_row <= source.last_row {
            return Ok(None);
        }
        let layout = match self.layouts.entry(relation) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(Layout::of(&source.table, &source.column_names, written, &self.base_types)?.into())
            }
        };
        if !batches.last().is_some_and(|batch| Arc::ptr_eq(&batch.layout, layout)) {
            let columns = vec![Vec::new(); layout.positions.len()];
            batches.push(Batch {
                layout: layout.clone(),
                last_row,
                columns,
                transactions: Vec::new(),
                numbers: Vec::new(),
            });
        }
        let batch = batches.last_mut().expect("there is one now");
        for (position, list) in layout.positions.iter().zip(&mut batch.columns) {
            let value = values.get(*position).ok_or_else(early)?;
            self.pending_bytes += value.as_ref().map_or(0, Bytes::len);
            list.push(value.as_deref().map(Vec::from));
        }
        batch.transactions.push(transaction as i64);
        batch.numbers.push(*rows);
        batch.last_row = last_row;
        Ok(None)
    }

    /// Call it once a second. Postgres is also silent while it skips a huge transaction, so a stream that falls
    /// silent at the same place again gets twice as long.
    pub fn check_silence(&mut self) -> Result<()> {
        let again = self.capturer.silenced_at.filter(|(position, _)| *position == self.position);
        self.silent_checks += 1;
        if self.silent_checks < again.map_or(DEADLINE.as_secs(), |(_, checks)| 2 * checks) {
            return Ok(());
        }
        self.capturer.silenced_at = Some((self.position, self.silent_checks));
        Err(unavailable(format!("the WAL's stream has been silent for {} s", self.silent_checks)))
    }

    pub fn is_in_a_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    /// How many of the sources' rows wait for [`Self::import`].
    fn pending_rows(&self) -> usize {
        self.pending.iter().flat_map(|(_, batches)| batches).map(|batch| batch.numbers.len()).sum()
    }

    pub fn is_full(&self) -> bool {
        self.pending_bytes >= BATCH_BYTES || self.pending_rows() >= BATCH_ROWS
    }

    pub async fn import(&mut self) -> Result<()> {
        for index in 0..self.pending.len() {
            for batch in std::mem::take(&mut self.pending[index].1) {
                let mut gap = VISIBILITY_GAP;
                while !self.capturer.sources[index].import(&self.capturer.store, &batch).await? {
                    // The slot grows for as long as this waits.
                    self.check().await?;
                    tokio::time::sleep(gap).await;
                    gap = (2 * gap).min(100 * VISIBILITY_GAP);
                }
                self.has_imported = true;
                CrashPoint::SourceRowsCopied.reach();
            }
        }
        self.pending_bytes = 0;
        Ok(())
    }

    /// The WAL brings only inserts, and a row may get its unsent status by an update.
    pub async fn may_have_missed_rows(&self) -> Result<bool> {
        for source in self.capturer.sources.iter().filter(|source| source.table.status.is_some()) {
            if source.may_have_unread(&self.capturer.store).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Takes a barrier that has been reached, so that inserts still come in the order of their commits.
    pub async fn scan_missed_rows(&mut self, barrier: &Barrier) -> Result<()> {
        self.import().await?;
        let PostgresCapturer { store, sources, .. } = &mut *self.capturer;
        for source in sources.iter_mut().filter(|source| source.table.status.is_some()) {
            source.scan_updated(store, &barrier.snapshot).await?;
        }
        Ok(())
    }

    /// Once the stream has reached its position, the end of each transaction that its snapshot sees
    /// is on disk, so a crash cannot make Postgres reuse one of those ids.
    pub async fn barrier(&mut self, last: Option<&Snapshot>) -> Result<Barrier> {
        let ask = sql!(
            "SELECT pg_current_snapshot()::text AS snapshot, (pg_current_wal_insert_lsn() - '0/0')::bigint AS position,
                 coalesce(sum(events), 0)::bigint AS events, current_setting('synchronous_standby_names') <> '' AS has_standby
             FROM estorno.window_blocks(coalesce($1::pg_snapshot, pg_current_snapshot()), pg_current_snapshot(), 0, 0)",
            last.map(Snapshot::text)
        );
        let mut row = self.capturer.store.read(ask).await?.one()?;
        self.recent = Arc::new(row.get("snapshot")?);
        let barrier = Barrier {
            snapshot: self.recent.clone(),
            position: row.get("position")?,
            events: row.get("events")?,
        };
        // A commit is visible before a standby has it if its wait was cancelled, or the server restarted. A later one
        // returns only once the standby has both.
        if row.get("has_standby")? && barrier.events > 0 {
            self.flush_wal().await?;
        }
        Ok(barrier)
    }

    /// Commits a write, which sends on the WAL that an open transaction has left in Postgres's memory.
    pub async fn flush_wal(&self) -> Result<()> {
        self.capturer
            .store
            .write_flushed(sql!("UPDATE estorno.capture SET flushes = flushes + 1"))
            .await
            .map(drop)
    }

    /// Lets Postgres forget the WAL that is no longer needed. It says false if the stream must end for that.
    pub async fn free_wal(&self) -> Result<bool> {
        // The outbox's own rows are safe in the table.
        let needless = if self.pending.is_empty() { self.position } else { self.stored };
        if !self.capturer.would_be_a_standby().await? {
            self.replication.confirm(needless);
            return Ok(true);
        }
        let held = needless.saturating_sub(self.start.0);
        let age = self.start.1.elapsed();
        let is_much = held >= WORTH_RECONNECTING.min(self.capturer.config.max_retained_wal / 4);
        Ok(!(is_much || (held >= WORTH_STORING && age >= LONGEST_UNFREED)))
    }

    /// Whether it is time for a barrier and a write of the sources' progress. One is due now and then even with no
    /// rows, since the WAL's 32-bit transaction ids can be widened only from a recent snapshot.
    pub fn has_progress(&self) -> bool {
        let is_draining = self.capturer.sources.iter().any(|source| source.is_draining);
        self.has_imported || is_draining || self.position >= self.stored + WORTH_STORING
    }

    /// Stores the sources' progress at a barrier that has been reached.
    pub async fn store_progress(&mut self, barrier: &Barrier) -> Result<()> {
        self.import().await?;
        if !self.pending.is_empty() {
            self.check().await?;
        }
        let PostgresCapturer { store, sources, .. } = &mut *self.capturer;
        for source in sources {
            source.advance(store, &barrier.snapshot, self.position).await?;
        }
        (self.stored, self.has_imported) = (self.position, false);
        Ok(())
    }

    /// Fails if the slot or the publication is no longer what this stream began with, or must be given up.
    pub async fn check(&self) -> Result<CaptureStatus> {
        let status = status::read(&self.capturer.store).await?;
        let publication = self.capturer.publication().await?;
        let is_read = status.slot.as_ref().is_some_and(|slot| slot.active);
        let is_sound =
            publication == self.publication && self.capturer.fault(&status, publication.as_ref()).is_none();
        let store = &self.capturer.store;
        let tables = Vec::from_iter(self.capturer.sources.iter().map(|source| &source.table));
        let names = Vec::from_iter(tables.iter().map(|table| (table.id, &*table.name)));
        if is_read
            && is_sound
            && is_whole_in_the_wal(store, &names).await?
            && are_unchanged(store, &tables).await?
        {
            Ok(status)
        } else {
            Err(stale())
        }
    }

    pub fn capturer(&self) -> &PostgresCapturer<'_> {
        self.capturer
    }
}

impl Change {
    /// `None` if it is not in the form that was asked for.
    pub fn into_event(self) -> Option<Event> {
        let text_of = |value: Bytes| {
            self.has_escapes.then(|| unescaped(&value)).flatten().unwrap_or_else(|| value.to_vec())
        };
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
        ] = <[_; 12]>::try_from(self.values).ok()?.map(|value| value.map(text_of));
        let binary = match binary {
            Some(binary) => Some(hex::decode(binary.strip_prefix(b"\\x")?).ok()?),
            None => None,
        };
        let has_both_payloads = text.is_some() && binary.is_some();
        let payload = text.or(binary);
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
