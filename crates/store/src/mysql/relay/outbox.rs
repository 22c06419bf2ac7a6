//! Reading the outbox in the order of positions.

use async_trait::async_trait;
use estorno_core::{
    error::{Kind, Result},
    event::Event,
    limits,
    relay::Unread,
};

use crate::{
    mysql::{
        conditions::{is_up_to, matches, owed, start_of},
        database::MySql,
        sequencer::Sequencer,
    },
    relay::{
        Cursor, KIND, OutboxStore, Owner, PageQuery, PageRow, Polled, ROW_SIZE, Selection, Window,
        event_columns, outbox_event, unread,
    },
    sql::{Connection, FromRow, sql},
};

/// SQL: the route `$1` owes the event `o`, whose position is beyond `$2` and whose key is within the limit.
fn is_unread() -> String {
    format!(
        "r.id = $1 AND NOT {} AND {} AND coalesce(octet_length(o.key), 1) BETWEEN 1 AND {}",
        is_up_to("$2"),
        owed(),
        limits::ATTRIBUTE_BYTES
    )
}

#[async_trait]
impl OutboxStore for MySql {
    async fn reopen(&self, cursor: &Cursor) -> Result<Window> {
        Ok(Window::finished(cursor.clone()))
    }

    /// A poll that finds events raises the reader's version. A replica that is promoted without those positions then
    /// lacks that version too, so the reader starts again from its stored cursor.
    async fn poll(&self, owner: Owner, cursor: &Cursor) -> Result<Polled> {
        let (table, revision) = owner.reader.table_and_revision();
        let columns = Sequencer::COLUMNS;
        let look = sql!(
            "SELECT {revision} AS revision, {columns}, (SELECT min(position) FROM estorno.positions WHERE position > $3) AS next_position
             FROM {table} r, estorno.sequencer s WHERE r.id = $1 AND r.version = $2",
            owner.id, owner.version, cursor.position
        );
        let mut row = self.read(look).await?.one()?;
        let revision = row.get("revision")?;
        let sequencer = Sequencer::from_row(&mut row)?;
        let raise = sql!(
            "UPDATE {table} SET version = version + 1 WHERE id = $1 AND version = $2",
            owner.id,
            owner.version
        )
        .required();
        let range = if let Some(first) = row.get("next_position")? {
            self.write(raise).await?;
            Some((first, sequencer.last_position))
        } else if let Ok(mut examined_at) = self.numbering.try_lock() {
            match self.number_next(&sequencer, Some(raise), &mut examined_at).await {
                Err(error) if error.is(Kind::Stale) => None,
                last => last?.map(|last| (sequencer.last_position + 1, last)),
            }
        } else {
            None
        };
        Ok(Polled {
            version: owner.version + i64::from(range.is_some()),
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
            Selection::Topics(topics) => matches(topics, &mut page),
            Selection::Kind(kind) => format!("{KIND} = {}", page.bind(kind.as_str())),
        };
        let rows = format!(
            "estorno.positions n FORCE INDEX (PRIMARY) STRAIGHT_JOIN estorno.outbox o ON o.seq = n.seq
             WHERE {is_selected} AND ($5 IS NULL OR o.created_at >= $5) AND n.position BETWEEN $1 AND $2"
        );
        let sizes = format!("SELECT n.position, {ROW_SIZE} AS size FROM {rows} ORDER BY n.position LIMIT $4");
        // Most pages fit, so the running total is worked out only for one that does not.
        page.sql = format!(
            "SELECT n.position, {ROW_SIZE} AS size, {} FROM {rows} AND n.position <= CASE
                 WHEN (SELECT coalesce(sum(size), 0) FROM ({sizes}) sizes) < $3 THEN $2
                 ELSE (SELECT min(position) FROM (SELECT position, sum(size) OVER (ORDER BY position) AS total FROM ({sizes}) sizes) totals
                       WHERE total >= $3) END
             ORDER BY n.position LIMIT $4",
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
        let is_unread = is_unread();
        let key = start_of("o.key", limits::ATTRIBUTE_BYTES);
        let select = sql!(
            "SELECT {key} AS key, max(o.seq) AS seq FROM estorno.routes r STRAIGHT_JOIN estorno.outbox o FORCE INDEX (PRIMARY)
             WHERE {is_unread} AND o.seq BETWEEN $3 AND $4 GROUP BY 1, if(o.key IS NULL, o.seq, NULL)",
            route, cursor.position, range.0, range.1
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
        let is_unread = is_unread();
        let select = sql!(
            "SELECT o.key, o.seq FROM estorno.routes r STRAIGHT_JOIN estorno.outbox o
             WHERE {is_unread} AND o.key = ANY ($3) ORDER BY o.seq + 0 LIMIT {limit}",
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
        if self.read(sql!("SELECT 1 FROM estorno.replays WHERE route = $1 LIMIT 1", route)).await?.is_empty()
        {
            return Ok(Vec::new());
        }
        // `+ 0` keeps the plan on the index of keys.
        let select = sql!(
            "SELECT o.key, o.seq FROM estorno.outbox o WHERE o.key = ANY ($2) AND o.seq + 0 > $3
                 AND EXISTS (SELECT 1 FROM estorno.replays p WHERE p.route = $1 AND p.seq = o.seq)
             ORDER BY o.seq + 0 LIMIT {limit}",
            route,
            keys,
            after
        );
        self.read(select).await?.decode(unread)
    }
}
