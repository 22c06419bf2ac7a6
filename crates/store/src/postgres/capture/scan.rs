//! Copying a source's rows from its table into the outbox, in the same commit as the record of how far that has come.

use estorno_core::error::Result;

use super::{
    copy::Doubts,
    mapping::{is_unlinked, is_written_after},
    source::Source,
};
use crate::{
    access::{Access, LONGEST_DEADLINE},
    error::stale,
    postgres::{database::Postgres, tail::Snapshot},
    sql::{Connection, Rows, Statement, sql},
};

/// The rows of a backlog that one statement copies.
const PIECE: usize = 10_000;
/// A larger backlog gets larger pieces, since with no index each piece reads all of it.
const MOST_PIECES: usize = 200;

impl Source {
    /// Copies all that the table has and the outbox lacks, and says whether there was any. It writes nothing
    /// otherwise, unless there is an `attachment` to store.
    pub async fn scan(&mut self, store: &Postgres, attachment: Option<(u64, i64)>) -> Result<bool> {
        let mut had_backlog = false;
        while self.copy_backlog(store).await? {
            had_backlog = true;
        }
        let mapping = &self.table.mapping;
        let mut statement = self.statement();
        let copy = self.table.copy();
        let marks_rows = mapping.marks_rows();
        let is_as_loaded = self.table.is_as_loaded();
        let events = self.owed_events("true");
        // The WAL may hold rows that this snapshot would see, had the application not deleted them.
        let (done, is_stamped) = match mapping.deleted_by_application {
            true => ("done", false),
            false => ("pg_current_snapshot()", self.table.has_txid),
        };
        let must_write = had_backlog || attachment.is_some() || is_stamped != self.is_stamped;
        let attachment = attachment.or(self.attachment);
        let lsn = statement.bind(attachment.map(|(lsn, _)| lsn as i64));
        let membership = statement.bind(attachment.map(|(_, membership)| membership));
        statement.sql = format!(
            "WITH found AS MATERIALIZED (
                 SELECT * FROM ({events}) e WHERE {marks_rows} OR NOT is_repeat
             ), owned AS (
                 UPDATE estorno.sources SET version = version + 1, done = {done}, stamped = {is_stamped}, lsn = {lsn},
                     membership = {membership}, scanned = pg_current_snapshot(), last_commit = 0, last_number = 0
                 WHERE id = $1 AND version = $2 AND {is_as_loaded} AND ({must_write} OR EXISTS (SELECT FROM found)) RETURNING done
             ), {copy}
             SELECT EXISTS (SELECT FROM found) AS found, (SELECT done::text FROM owned) AS done FROM estorno.sources
             WHERE id = $1 AND version = $2 AND {is_as_loaded}"
        );
        let mut row = self.write(store, statement).await?.one()?;
        let found = row.get("found")?;
        match row.get("done")? {
            Some(done) => {
                (self.done, self.version, self.is_stamped, self.attachment) =
                    (done, self.version + 1, is_stamped, attachment);
                self.last_row = (0, 0);
            }
            None if found || must_write => return Err(stale()),
            None => {}
        }
        Ok(found || had_backlog)
    }

    /// Copies the whole pieces of a marked table's backlog, each in a commit of its own, and says whether it copied any.
    async fn copy_backlog(&mut self, store: &Postgres) -> Result<bool> {
        let mapping = &self.table.mapping;
        let is_marked = mapping.marks_rows() && !mapping.deleted_by_application;
        let Some((column, its_type)) = self.table.first_order().filter(|_| is_marked) else {
            return Ok(false);
        };
        let unread = self.unread_rows();
        let ends = sql!(
            "SELECT value::text, pg_current_snapshot()::text AS seen FROM (
                 SELECT {column} AS value, row_number() OVER (ORDER BY {column}) AS place, count(*) OVER () AS total
                 FROM {unread} AND {column} IS NOT NULL
             ) rows WHERE place % greatest({PIECE}, total / {MOST_PIECES}) = 0 ORDER BY place",
            self.id
        );
        let ends = store.read(ends).await.map_err(|error| self.blame(error))?;
        let ends: Vec<(String, String)> = ends.decode(|row| Ok((row.get("value")?, row.get("seen")?)))?;
        let mut has_copied = false;
        let mut last_end = None;
        for (end, seen) in &ends {
            let mut statement = self.statement();
            let is_up_to_end = format!("{column} <= {}::text::{its_type}", statement.bind(end.as_str()));
            if let Some(last_end) = last_end.replace(end) {
                let mut statement = statement.clone();
                let is_in_piece = format!(
                    "{column} > {}::text::{its_type} AND {is_up_to_end}",
                    statement.bind(last_end.as_str())
                );
                let is_late =
                    self.table.is_new(&format!("{}::pg_snapshot", statement.bind(seen.as_str())), false);
                let (name, is_unsent) = (&self.table.name, self.table.is_unsent());
                let is_on_time = format!(
                    "NOT EXISTS (SELECT FROM {name} t WHERE {is_unsent} AND {is_in_piece} AND {is_late})"
                );
                let events = self.owed_events(&format!("{is_in_piece} AND {is_on_time}"));
                if self.copy_some(store, statement, events).await? {
                    has_copied = true;
                    continue;
                }
            }
            // A row that committed late may follow another of its key in a piece that is done, so this reads from the start.
            // Rows from before the added sequence have no number, and come first.
            let is_unnumbered = format!("{} AND {column} IS NULL", self.table.is_ordered_by_seq());
            let events = self.owed_events(&format!("({is_up_to_end} OR {is_unnumbered})"));
            has_copied |= self.copy_some(store, statement, events).await?;
        }
        Ok(has_copied)
    }

    /// Whether the table has an unsent row that has not been copied.
    pub async fn may_have_unread(&self, store: &Postgres) -> Result<bool> {
        let unread = self.unread_rows();
        let find = sql!("SELECT 1 FROM {unread} LIMIT 1", self.id);
        Ok(!store.read(find).await.map_err(|error| self.blame(error))?.is_empty())
    }

    /// Copies the unsent rows that the WAL did not bring, though it has brought every insert that `seen` sees.
    pub async fn scan_updated(&mut self, store: &Postgres, seen: &Snapshot) -> Result<()> {
        let mut statement = self.statement();
        let seen = format!("{}::pg_snapshot", statement.bind(seen.text()));
        let table = &self.table;
        let missed = format!("{} AND NOT {}", table.is_unsent(), is_written_after(&seen));
        let events = table.identified(&table.events(&table.rows(&missed, true)), Doubts::default());
        self.copy_some(store, statement, events).await.map(drop)
    }

    /// What follows `FROM`: the rows `t` of a marked table that are unsent, and have not been copied or skipped.
    fn unread_rows(&self) -> String {
        let id = &self.table.row_key().expect("a table that is marked has an id").quoted;
        let is_unlinked = is_unlinked(&format!("t.{id}::text"));
        format!("{} t WHERE {} AND {is_unlinked}", self.table.name, self.table.is_unsent())
    }

    /// The events of the rows `t` that may be owed and meet `condition`.
    fn owed_events(&self, condition: &str) -> String {
        let table = &self.table;
        let marks_rows = table.mapping.marks_rows();
        let only_keeps_rows = !marks_rows && !table.mapping.deleted_by_application;
        let ids_may_repeat = table.row_role() == Some("row");
        // A row that has been read is listed in `imports` until it is deleted, and a stamp tells exactly what is new.
        // Where ids may repeat, a row that is like an earlier one is still a new row.
        let is_listed = table.mapping.delete_when_sent || (marks_rows && ids_may_repeat);
        let is_unread = is_listed || (only_keeps_rows && self.is_stamped && self.last_row == (0, 0));
        let doubts = Doubts {
            may_be_updated: only_keeps_rows && !self.is_stamped && !ids_may_repeat,
            may_be_forgotten: is_listed && self.is_before_first_scan(),
        };
        let condition = format!("{} AND {condition}", self.owed("$7::pg_snapshot"));
        table.identified(&table.events(&table.rows(&condition, is_unread)), doubts)
    }

    /// Copies `events`, which are not all that is owed, and so leaves `done` as it is. Says whether it copied any.
    async fn copy_some(
        &mut self,
        store: &Postgres,
        mut statement: Statement,
        events: String,
    ) -> Result<bool> {
        let (copy, is_as_loaded) = (self.table.copy(), self.table.is_as_loaded());
        statement.sql = format!(
            "WITH found AS MATERIALIZED ({events}), owned AS (
                 UPDATE estorno.sources SET version = version + 1, scanned = pg_current_snapshot()
                 WHERE id = $1 AND version = $2 AND {is_as_loaded} AND EXISTS (SELECT FROM found) RETURNING 1
             ), {copy}
             SELECT count(*) FROM owned"
        );
        let commits: i64 = self.write(store, statement).await?.value()?;
        self.version += commits;
        Ok(commits > 0)
    }

    async fn write(&self, store: &Postgres, statement: Statement) -> Result<Rows> {
        // A first statement may copy the table's whole history.
        let patient = (self.version == 0)
            .then(|| store.for_work(Access { deadline: LONGEST_DEADLINE, ..store.client.access }));
        patient.as_ref().unwrap_or(store).write(statement).await.map_err(|error| self.blame(error))
    }
}
