//! The writes of a route's owner, and its held rows.

use async_trait::async_trait;
use estorno_core::{
    error::Result,
    event::Medium,
    leases::Token,
    relay::{Checkpoint, Load},
};

use crate::{
    postgres::{
        conditions::{MATCHES, SINCE_START, fence, passed, patterns},
        cursor,
        database::Postgres,
    },
    relay::{
        Chunk, ClaimedRoute, Cursor, HELD_COLUMNS, HELD_UPSERT, HeldStore, MESSAGE_COLUMNS, Owner,
        RelayStore, SizedRow, message_attributes, message_id,
    },
    sql::{Connection, Param, Statement, sql, to_json},
};

#[async_trait]
impl HeldStore for Postgres {
    async fn first_held(&self, route: i64, medium: Medium, loads: &[Load]) -> Result<Vec<SizedRow>> {
        let columns = SizedRow::columns(medium);
        let select = sql!(
            "SELECT {columns} FROM estorno.first_held($1, $2, $3, $4) h ORDER BY h.position",
            route,
            Param::ints(loads.iter().map(|load| load.lane)),
            Param::ints(loads.iter().map(|load| load.after)),
            Param::ints(loads.iter().map(|load| load.rows as i64))
        );
        self.read(select).await?.all()
    }

    async fn held_ahead_of_cursor(&self, route: i64) -> Result<Vec<i64>> {
        let passed = passed();
        let select = sql!(
            "SELECT h.seq FROM estorno.held h JOIN estorno.routes r ON r.id = h.route
             JOIN estorno.outbox o ON o.seq = h.seq WHERE h.route = $1 AND NOT {passed}",
            route
        );
        self.read(select).await?.values()
    }
}

#[async_trait]
impl RelayStore for Postgres {
    async fn claim_route(&self, name: &str, token: Token) -> Result<ClaimedRoute> {
        let fence = fence("$2");
        let columns = format!("{}, {}", ClaimedRoute::COLUMNS, cursor::COLUMNS);
        let claim = sql!(
            "UPDATE estorno.routes SET version = version + 1 WHERE name = $1 AND {fence} RETURNING {columns}",
            name,
            token.0
        );
        let mut row = self.write(claim).await?.one()?;
        let cursor = cursor::read(&mut row)?;
        ClaimedRoute::read(&mut row, token, cursor)
    }

    async fn checkpoint(
        &self,
        owner: Owner,
        checkpoint: Checkpoint<Cursor>,
        error: Option<&str>,
    ) -> Result<i64> {
        let delivered =
            checkpoint.held.iter().filter(|(_, row)| row.is_none()).map(|(position, _)| *position);
        let mut statement = sql!(
            "",
            owner.id,
            owner.version,
            owner.token.0,
            error,
            checkpoint.delivered,
            checkpoint.has_progress(),
            Param::ints(delivered),
            &checkpoint.finished_replays[..]
        );
        let fence = fence("$3");
        let cursor = cursor::store(checkpoint.mark.as_ref(), &mut statement);
        let held = write_held_rows(&checkpoint, &mut statement);
        let messages = write_messages(&checkpoint, &mut statement);
        statement.sql = format!(
            "WITH owned AS (
                 UPDATE estorno.routes SET version = version + 1, error = $4, {cursor},
                     delivered = delivered + $5, moved_at = CASE WHEN $6 THEN estorno.clock(0) ELSE moved_at END
                 WHERE id = $1 AND version = $2 AND {fence} RETURNING id, revision
             ){held}{messages}
             SELECT revision, CASE WHEN cardinality($7) + cardinality($8) > 0 THEN estorno.settle(id, $7, $8) END FROM owned"
        );
        self.write(statement).await?.one()?.get("revision")
    }

    async fn replay_for_new_topics(&self, route: i64, topics: &[String], chunk: &Chunk) -> Result<()> {
        let mut insert = sql!("", route, patterns(topics));
        let in_chunk = chunk.condition(&mut insert);
        insert.sql = format!(
            "INSERT INTO estorno.replays (route, seq) SELECT r.id, o.seq FROM estorno.routes r, estorno.outbox o
             WHERE r.id = $1 AND {in_chunk} AND {} AND o.topic LIKE ANY ($2) AND NOT {MATCHES} AND {SINCE_START}
                 AND NOT (o.topic LIKE ANY (r.former_patterns) AND pg_visible_in_snapshot(o.txid, r.former_mark))
             ON CONFLICT DO NOTHING",
            passed()
        );
        self.write(insert).await.map(drop)
    }

    async fn set_topics(&self, owner: Owner, topics: &[String], of_outbox: &[String]) -> Result<()> {
        let fence = fence("$4");
        let update = sql!(
            "UPDATE estorno.routes SET patterns = $2, topics = $3, former_patterns = patterns, former_mark = done_snapshot,
                 moved_at = estorno.clock(0)
             WHERE id = $1 AND {fence}",
            owner.id,
            patterns(of_outbox),
            to_json(&topics),
            owner.token.0
        );
        self.write(update).await?.changed_one()
    }
}

/// The next part of a `WITH` that has `owned`.
fn write_held_rows(checkpoint: &Checkpoint<Cursor>, statement: &mut Statement) -> String {
    let rows = || checkpoint.held.values().flatten();
    let columns = [
        Param::ints(rows().map(|row| row.position)),
        Param::ints(rows().map(|row| row.lane)),
        Param::ints(rows().map(|row| row.seq)),
        Param::texts(rows().map(|row| row.state.as_str())),
        Param::ints(rows().map(|row| i64::from(row.attempts))),
        Param::Times(rows().map(|row| row.retry_at).collect()),
        Param::Texts(rows().map(|row| row.error.clone()).collect()),
        Param::Bools(rows().map(|row| row.replayed).collect()),
    ];
    let columns = columns.map(|column| statement.bind(column)).join(", ");
    format!(
        ", set_aside AS (
             INSERT INTO estorno.held AS h ({HELD_COLUMNS}) SELECT owned.id, new.* FROM owned, unnest({columns}) new {HELD_UPSERT})"
    )
}

/// The same for the messages of those rows, if there are any.
fn write_messages(checkpoint: &Checkpoint<Cursor>, statement: &mut Statement) -> String {
    if checkpoint.messages.is_empty() {
        return String::new();
    }
    let events = || checkpoint.messages.values();
    let columns = [
        Param::ints(checkpoint.messages.keys().copied()),
        Param::Texts(events().map(|event| message_id(event).map(Into::into)).collect()),
        Param::texts(events().map(|event| &event.topic)),
        Param::Texts(events().map(|event| event.key.clone()).collect()),
        Param::texts(events().map(|event| message_attributes(event))),
        Param::Blobs(events().map(|event| event.payload.as_deref().map(Vec::from)).collect()),
    ];
    let columns = columns.map(|column| statement.bind(column)).join(", ");
    format!(
        ", stored AS (
             INSERT INTO estorno.copies ({MESSAGE_COLUMNS})
             SELECT owned.id, position, estorno.clock(0), new.id, topic, key, attributes, payload
             FROM owned, unnest({columns}) new (position, id, topic, key, attributes, payload))"
    )
}
