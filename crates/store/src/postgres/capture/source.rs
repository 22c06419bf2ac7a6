//! One source, and the record of how far it has been read.

use std::collections::BTreeMap;

use estorno_core::{
    config::Start,
    error::{Error, Kind, Result},
};
use jiff::Timestamp;

use super::catalog::Table;
use crate::{
    capture::{blame, maybe_renamed, misfit},
    postgres::{database::Postgres, tail::Snapshot},
    sql::{Connection, Param, Statement, sql, to_json},
};

const NAMES_KEPT: usize = 8;
/// The snapshot that sees no transaction.
const NOTHING: &str = "1:1:";

#[derive(Clone)]
pub(super) struct Source {
    pub table: Table,
    pub id: i64,
    pub version: i64,
    salt: String,
    start_at: Option<Timestamp>,
    pub done: Snapshot,
    pub is_stamped: bool,
    /// Its `lsn` and `membership`, if the WAL has all that `done` lacks.
    pub attachment: Option<(u64, i64)>,
    pub gap: Option<String>,
    /// The application has stopped deleting rows, and the WAL may still hold some that it deleted.
    pub is_draining: bool,
    /// By role, the names that its column has had, from the newest. The WAL may still hold rows with an older one.
    pub column_names: BTreeMap<String, Vec<String>>,
    /// The last row that was copied from the WAL since the last scan: its commit's position, and its number.
    pub last_row: (u64, i64),
    /// One of its rows has had an id that was taken, so others may.
    pub reuses_ids: bool,
}

impl Source {
    /// `left` names a source that has left the configuration.
    pub async fn load(store: &Postgres, table: Table, left: Option<&str>) -> Result<Self> {
        let deletes = table.mapping.deleted_by_application;
        let find = || {
            sql!(
                "SELECT id, version, salt, start_at, done::text, stamped, lsn, membership, gap, column_names,
                     last_commit, last_number, deleted_by_application, table_oid, is_from_a_copy
                 FROM estorno.sources WHERE name = $1",
                table.name.as_str()
            )
        };
        let mut row = match (store.read(find()).await?.first(), left) {
            (Some(row), _) => row,
            (None, None) => {
                Self::register(store, &table).await?;
                store.read(find()).await?.one()?
            }
            (None, Some(left)) => return Err(maybe_renamed(&table.name, left)),
        };
        let mut source = Self {
            id: row.get("id")?,
            version: row.get("version")?,
            salt: row.get("salt")?,
            start_at: row.get("start_at")?,
            done: row.get("done")?,
            is_stamped: row.get::<bool>("stamped")? && table.has_txid,
            attachment: Option::zip(row.get("lsn")?, row.get("membership")?),
            gap: row.get("gap")?,
            is_draining: false,
            column_names: row.json("column_names")?,
            last_row: (row.get("last_commit")?, row.get("last_number")?),
            reuses_ids: false,
            table,
        };
        let deleted: bool = row.get("deleted_by_application")?;
        let table_oid: u32 = row.get("table_oid")?;
        let is_from_a_copy: bool = row.get("is_from_a_copy")?;
        // Reading such a table again would repeat its whole history, which no inbox remembers.
        if is_from_a_copy && !source.table.mapping.marks_rows() && !deleted {
            return Err(Kind::Blocked.error(format!(
                "the source {0} cannot tell which rows it has read, since the database is a copy. Take it out of the \
                 configuration, run `estorno sources forget '{0}'`, and put it back with a `start` before the copy",
                source.table.name
            )));
        }
        source.is_draining = deleted && !deletes && source.attachment.is_some();
        source.table.mapping.deleted_by_application |= source.is_draining;
        let deletes = source.table.mapping.deleted_by_application;
        if table_oid != source.table.id {
            source.gap = Some("its table was replaced or restored".to_owned());
        }
        source.keep_row_key()?;
        // Only a source of format 1 has been read and has no names of columns.
        if source.column_names.is_empty() && source.version > 0 && source.table.mapping.marks_rows() {
            let list = Statement { sql: source.table.list_skipped(), ..source.statement() };
            let tidy = sql!(
                "DELETE FROM estorno.imports WHERE source = $1 AND event_id IS NULL AND digest IS NULL",
                source.id
            );
            store.transact(vec![list, tidy]).await.map_err(|error| source.blame(error))?;
        }
        let has_new_names = source.note_column_names();
        if is_from_a_copy || has_new_names || (deleted, table_oid) != (deletes, source.table.id) {
            let change = sql!(
                "UPDATE estorno.sources SET deleted_by_application = $2, table_oid = $3, gap = $4, is_from_a_copy = false,
                     column_names = $5
                 WHERE id = $1",
                source.id,
                deletes,
                i64::from(source.table.id),
                source.gap.as_deref(),
                to_json(&source.column_names)
            );
            store.write(change).await?;
        }
        Ok(source)
    }

    /// `imports` lists rows by one column, so a new or dropped index must not make it another.
    fn keep_row_key(&mut self) -> Result<()> {
        let marks_rows = self.table.mapping.marks_rows();
        let columns = &mut self.table.columns;
        let kept = match (self.column_names.get("row"), columns.contains_key("row")) {
            (Some(names), false) => columns
                .get("order")
                .filter(|order| {
                    (order.is_key() || (order.is_counter && !marks_rows)) && names.contains(&order.name)
                })
                .cloned(),
            (None, true) if !self.column_names.is_empty() => None,
            _ => return Ok(()),
        };
        let cause =
            "the column by which its rows are found again is no longer unique and NOT NULL: make it so again";
        columns.insert("row".into(), kept.ok_or_else(|| misfit(&self.table.name, cause))?);
        Ok(())
    }

    /// Says whether any is new.
    fn note_column_names(&mut self) -> bool {
        let before = self.column_names.clone();
        for (role, column) in &self.table.columns {
            let names = self.column_names.entry(role.to_string()).or_default();
            names.retain(|name| *name != column.name);
            names.insert(0, column.name.clone());
            names.truncate(NAMES_KEPT);
        }
        before != self.column_names
    }

    /// It lists the rows from before the start that a scan would otherwise take for new.
    async fn register(store: &Postgres, table: &Table) -> Result<()> {
        let start = table.mapping.start;
        let source = Self {
            table: table.clone(),
            id: 0,
            version: 0,
            salt: format!("{:032x}", rand::random::<u128>()),
            start_at: if let Start::At(time) = start { Some(time) } else { None },
            done: Snapshot::parse(NOTHING).expect("it is a snapshot"),
            is_stamped: false,
            attachment: None,
            gap: None,
            is_draining: false,
            column_names: BTreeMap::new(),
            last_row: (0, 0),
            reuses_ids: false,
        };
        let (done, skipped) = match start {
            Start::Now => ("pg_current_snapshot()", source.owed("pg_current_snapshot()")),
            Start::At(_) => (
                "$7::pg_snapshot",
                format!("{} AND {}", source.owed("pg_current_snapshot()"), table.is_before("$6")),
            ),
            Start::Earliest => ("$7::pg_snapshot", "false".into()),
        };
        let mut statement = source.statement();
        let skipped = table.events(&table.rows(&skipped, false));
        let name = statement.bind(table.name.as_str());
        let deletes = statement.bind(table.mapping.deleted_by_application);
        let table_oid = statement.bind(i64::from(table.id));
        statement.sql = format!(
            "WITH new AS (
                 INSERT INTO estorno.sources (name, table_oid, salt, start_at, deleted_by_application, done, began)
                 VALUES ({name}, {table_oid}, $3, $6, {deletes}, {done}, pg_current_snapshot()) ON CONFLICT DO NOTHING RETURNING id
             )
             INSERT INTO estorno.imports (source, row_id, digest, xid) SELECT new.id, s.row_id, s.digest, s.xid
             FROM new, ({skipped}) s ON CONFLICT DO NOTHING"
        );
        store.write(statement).await.map(drop)
    }

    /// With the parameters that the mapping's SQL takes.
    pub fn statement(&self) -> Statement {
        let mapping = &self.table.mapping;
        sql!(
            "",
            self.id,
            self.version,
            self.salt.as_str(),
            mapping.topic.as_str(),
            Param::texts(&mapping.payload_key),
            self.start_at,
            self.done.text(),
            self.table.bare_name.as_str(),
            Param::texts(mapping.header_columns.keys()),
            Param::texts(&mapping.header_key)
        )
    }

    /// SQL over the table `t`: the row may have yet to be sent.
    pub fn owed(&self, done: &str) -> String {
        match self.table.mapping.marks_rows() {
            true => self.table.is_unsent(),
            false => self.table.is_new(done, self.is_stamped),
        }
    }

    /// No scan has been finished, so the table may have rows that a forgotten source has read.
    pub fn is_before_first_scan(&self) -> bool {
        self.version == 0 || (self.done.text() == NOTHING && self.attachment.is_none())
    }

    /// Records that the WAL has brought all that `done` sees, and all before `lsn`.
    pub async fn advance(&mut self, store: &Postgres, done: &Snapshot, lsn: u64) -> Result<()> {
        // The slot is told next, and never goes back.
        let advance = sql!(
            "UPDATE estorno.sources SET version = version + 1, done = $3::pg_snapshot, lsn = $4,
                 stamped = $5, deleted_by_application = deleted_by_application AND NOT $6
             WHERE id = $1 AND version = $2",
            self.id,
            self.version,
            done.text(),
            lsn as i64,
            self.table.has_txid,
            self.is_draining
        );
        store.write_flushed(advance).await?.changed_one()?;
        self.table.mapping.deleted_by_application &= !std::mem::take(&mut self.is_draining);
        (self.done, self.version, self.is_stamped) = (done.clone(), self.version + 1, self.table.has_txid);
        self.attachment = self.attachment.map(|(_, membership)| (lsn, membership));
        Ok(())
    }

    pub fn blame(&self, error: Error) -> Error {
        blame(&self.table.name, error)
    }
}
