//! Reading the outbox in the order of `seq`.

use std::fs::File;

use async_trait::async_trait;
use estorno_core::{error::Result, event::Event, limits, relay::Unread};

use crate::{
    error::unavailable,
    relay::{
        Cursor, KIND, OutboxStore, Owner, PageQuery, PageRow, Polled, ROW_SIZE, Selection, Window,
        event_columns, outbox_event, unread,
    },
    sql::{Connection, sql},
    sqlite::{
        conditions::{matches, owed, patterns, start_of},
        database::Sqlite,
        driver::blocking,
    },
};

impl Sqlite {
    /// With `synchronous = NORMAL`, an application's commit is visible before it is on disk. SQLite keeps no lock on
    /// this file, so closing it frees none.
    async fn flush_wal(&self) -> Result<()> {
        let path = self.connections.file.beside("-wal");
        let failed = |error: std::io::Error| {
            unavailable(format_args!("cannot flush the WAL to disk: {error}")).caused_by(error)
        };
        blocking(move || path.and_then(File::open).and_then(|file| file.sync_data()).map_err(failed)).await
    }
}

/// SQL: the events `o` beyond the `seq` `$2` that the route `$1` owes, unless their key is over the limit.
fn unread_rows() -> String {
    format!(
        "estorno.routes r, estorno.outbox o
         WHERE r.id = $1 AND o.seq + 0 > $2 AND {} AND coalesce(octet_length(o.key), 1) BETWEEN 1 AND {}",
        owed(),
        limits::ATTRIBUTE_BYTES
    )
}

#[async_trait]
impl OutboxStore for Sqlite {
    async fn reopen(&self, cursor: &Cursor) -> Result<Window> {
        Ok(Window::finished(cursor.clone()))
    }

    async fn poll(&self, owner: Owner, cursor: &Cursor) -> Result<Polled> {
        let (table, revision) = owner.reader.table_and_revision();
        let poll = sql!(
            "SELECT {revision} AS revision, (SELECT min(seq) FROM estorno.outbox WHERE seq > $3) AS first_seq,
                 (SELECT max(seq) FROM estorno.outbox) AS last_seq
             FROM {table} WHERE id = $1 AND version = $2",
            owner.id,
            owner.version,
            cursor.position
        );
        let mut row = self.read(poll).await?.one()?;
        let revision = row.get("revision")?;
        let range = Option::zip(row.get("first_seq")?, row.get("last_seq")?);
        if range.is_some() {
            self.flush_wal().await?;
        }
        Ok(Polled {
            version: owner.version,
            revision,
            window: Window::new(cursor.clone(), Vec::from_iter(range), None),
        })
    }

    async fn read_page(
        &self,
        PageQuery { range, selection, start_at, room, .. }: PageQuery<'_>,
    ) -> Result<Vec<PageRow>> {
        let mut page = sql!("", range.0, range.1, room.bytes, room.events, start_at);
        let is_selected = match selection {
            Selection::Topics(topics) => matches(&page.bind(patterns(topics))),
            Selection::Kind(kind) => format!("{KIND} = {}", page.bind(kind.as_str())),
        };
        let rows = format!(
            "estorno.outbox o WHERE {is_selected} AND ($5 IS NULL OR o.created_at >= $5) AND o.seq BETWEEN $1 AND $2"
        );
        page.sql = format!(
            "SELECT o.seq AS position, {ROW_SIZE} AS size, {} FROM {rows} AND o.seq <= coalesce((
                 SELECT seq FROM (
                     SELECT o.seq, sum({ROW_SIZE}) OVER (ORDER BY o.seq ROWS UNBOUNDED PRECEDING) AS total
                     FROM {rows} ORDER BY o.seq LIMIT $4
                 ) WHERE total >= $3 ORDER BY seq LIMIT 1), $2)
             ORDER BY o.seq LIMIT $4",
            event_columns(start_of)
        );
        self.read(page).await?.all()
    }

    async fn events_by_seq(&self, seqs: &[i64]) -> Result<Vec<Event>> {
        let columns = event_columns(start_of);
        self.read(sql!("SELECT {columns} FROM estorno.outbox o WHERE o.seq = ANY ($1)", seqs))
            .await?
            .decode(outbox_event)
    }

    async fn seqs_with_key(&self, key: &str) -> Result<Vec<i64>> {
        self.read(sql!("SELECT seq FROM estorno.outbox WHERE key = $1", key)).await?.values()
    }

    async fn newest_unread(&self, route: i64, cursor: &Cursor, range: (i64, i64)) -> Result<Vec<Unread>> {
        let rows = unread_rows();
        let select = sql!(
            "SELECT o.key, max(o.seq) AS seq FROM {rows} AND o.seq BETWEEN $3 AND $4 GROUP BY o.key, iif(o.key IS NULL, o.seq, NULL)",
            route,
            cursor.position,
            range.0,
            range.1
        );
        self.read(select).await?.decode(unread)
    }

    async fn unread_of_keys(
        &self,
        route: i64,
        cursor: &Cursor,
        keys: &[String],
        limit: usize,
    ) -> Result<Vec<Unread>> {
        let rows = unread_rows();
        let select = sql!(
            "SELECT o.key, o.seq FROM {rows} AND o.key = ANY ($3) ORDER BY o.seq + 0 LIMIT {limit}",
            route,
            cursor.position,
            keys
        );
        self.read(select).await?.decode(unread)
    }

    async fn replays_of_keys(
        &self,
        route: i64,
        keys: &[String],
        after: i64,
        limit: usize,
    ) -> Result<Vec<Unread>> {
        // `+ 0` keeps the plan on the index of keys.
        let select = sql!(
            "SELECT o.key, o.seq FROM estorno.outbox o
             WHERE EXISTS (SELECT 1 FROM estorno.replays WHERE route = $1) AND o.key = ANY ($2) AND o.seq + 0 > $3
                 AND (SELECT 1 FROM estorno.replays p WHERE p.route = $1 AND p.seq = o.seq) = 1
             ORDER BY o.seq + 0 LIMIT {limit}",
            route,
            keys,
            after
        );
        self.read(select).await?.decode(unread)
    }
}
