//! The writes of a route's owner, and its held rows.

use async_trait::async_trait;
use estorno_core::{
    error::Result,
    event::{Event, Medium},
    leases::Token,
    relay::{Checkpoint, HeldRow, Load},
};

use crate::{
    relay::{
        Chunk, ClaimedRoute, Cursor, HELD_COLUMNS, HELD_UPSERT, HeldStore, MESSAGE_COLUMNS, Owner,
        RelayStore, SizedRow, message_attributes, message_id,
    },
    sql::{Connection, Param, Statement, sql, to_json},
    sqlite::{
        conditions::{AHEAD, MATCHES, PASSED, SINCE_START, fence, matches, patterns},
        database::Sqlite,
    },
};

#[async_trait]
impl HeldStore for Sqlite {
    async fn first_held(&self, route: i64, medium: Medium, loads: &[Load]) -> Result<Vec<SizedRow>> {
        let mut select = sql!("", route);
        let lanes = Vec::from_iter(loads.iter().map(|load| {
            let [lane, after, rows] = [load.lane, load.after, load.rows as i64].map(|value| select.bind(value));
            format!(
                "SELECT * FROM (SELECT * FROM estorno.held INDEXED BY estorno_held_lane
                 WHERE route = $1 AND lane = {lane} AND position > {after} AND state <> 'discarded' ORDER BY position LIMIT {rows})"
            )
        }));
        select.sql = format!(
            "SELECT {} FROM ({}) h ORDER BY h.position",
            SizedRow::columns(medium),
            lanes.join(" UNION ALL ")
        );
        self.read(select).await?.all()
    }

    async fn held_ahead_of_cursor(&self, route: i64) -> Result<Vec<i64>> {
        let select = sql!(
            "SELECT o.seq FROM estorno.held o JOIN estorno.routes r ON r.id = o.route WHERE o.route = $1 AND {AHEAD}",
            route
        );
        self.read(select).await?.values()
    }
}

#[async_trait]
impl RelayStore for Sqlite {
    async fn claim_route(&self, name: &str, token: Token) -> Result<ClaimedRoute> {
        let fence = fence("$2");
        let columns = ClaimedRoute::COLUMNS;
        let claim = sql!(
            "UPDATE estorno.routes SET version = version + 1 WHERE name = $1 AND {fence} RETURNING last_seq, {columns}",
            name,
            token.0
        );
        let mut row = self.write(claim).await?.one()?;
        let cursor = Cursor::after(row.get("last_seq")?);
        ClaimedRoute::read(&mut row, token, cursor)
    }

    async fn checkpoint(
        &self,
        owner: Owner,
        checkpoint: Checkpoint<Cursor>,
        error: Option<&str>,
    ) -> Result<i64> {
        let fence = fence("$3");
        let cursor = sql!(
            "UPDATE estorno.routes SET version = version + 1, error = $4, last_seq = coalesce($5, last_seq),
                 delivered = delivered + $6, moved_at = iif($7, estorno.clock(0), moved_at)
             WHERE id = $1 AND version = $2 AND {fence} RETURNING revision",
            owner.id,
            owner.version,
            owner.token.0,
            error,
            checkpoint.mark.as_ref().map(|cursor| cursor.position),
            checkpoint.delivered,
            checkpoint.has_progress()
        );
        let replays = sql!(
            "DELETE FROM estorno.replays WHERE route = $1 AND seq = ANY ($2)",
            owner.id,
            &checkpoint.finished_replays[..]
        );
        let mut statements = vec![cursor.required(), replays];
        statements.extend(
            checkpoint.held.iter().map(|(&position, row)| write_held_row(owner.id, position, row.as_ref())),
        );
        statements.extend(
            checkpoint.messages.iter().map(|(&position, event)| write_message(owner.id, position, event)),
        );
        self.transact(statements).await?.swap_remove(0).value()
    }

    async fn replay_for_new_topics(&self, route: i64, topics: &[String], chunk: &Chunk) -> Result<()> {
        let mut insert = sql!("", route, patterns(topics));
        let in_chunk = chunk.condition(&mut insert);
        insert.sql = format!(
            "INSERT INTO estorno.replays (route, seq) SELECT r.id, o.seq FROM estorno.routes r, estorno.outbox o
             WHERE r.id = $1 AND {in_chunk} AND {PASSED} AND {} AND NOT {MATCHES} AND {SINCE_START}
                 AND NOT ({} AND o.seq <= r.former_mark)
             ON CONFLICT DO NOTHING",
            matches("$2"),
            matches("r.former_patterns")
        );
        self.write(insert).await.map(drop)
    }

    async fn set_topics(&self, owner: Owner, topics: &[String], of_outbox: &[String]) -> Result<()> {
        let fence = fence("$4");
        let update = sql!(
            "UPDATE estorno.routes SET patterns = $2, topics = $3, former_patterns = patterns, former_mark = last_seq,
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

/// With no row, it deletes the one at that position.
fn write_held_row(route: i64, position: i64, row: Option<&HeldRow>) -> Statement {
    let Some(row) = row else {
        return sql!("DELETE FROM estorno.held WHERE route = $1 AND position = $2", route, position);
    };
    sql!(
        "INSERT INTO estorno.held AS h ({HELD_COLUMNS}) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) {HELD_UPSERT}",
        route,
        position,
        row.lane,
        row.seq,
        row.state.as_str(),
        i64::from(row.attempts),
        row.retry_at,
        row.error.as_deref(),
        row.replayed
    )
}

fn write_message(route: i64, position: i64, event: &Event) -> Statement {
    sql!(
        "INSERT INTO estorno.copies ({MESSAGE_COLUMNS}) VALUES ($1, $2, estorno.clock(0), $3, $4, $5, $6, $7)",
        route,
        position,
        message_id(event),
        event.topic.as_str(),
        event.key.as_deref(),
        message_attributes(event),
        Param::Blob(event.payload.as_deref().map(Vec::from))
    )
}
