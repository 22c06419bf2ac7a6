//! The writes of a route's owner, and its held rows.

use async_trait::async_trait;
use estorno_core::{
    error::Result,
    event::Medium,
    leases::Token,
    relay::{Checkpoint, LaneId, Load, Repairs},
};

use super::routes::insert_patterns;
use crate::{
    cluster::ClusterStore,
    mysql::{
        conditions::{MATCHED, MATCHES, matches, passed, since_start},
        database::MySql,
        positions::is_up_to,
    },
    relay::{
        Chunk, ClaimedRoute, Cursor, HELD_COLUMNS, HeldStore, MESSAGE_COLUMNS, Owner, REPAIRS_AT_ONCE,
        RelayStore, SizedRow, message_attributes, message_id,
    },
    sql::{Connection, Param, Statement, sql, to_json},
};

#[async_trait]
impl HeldStore for MySql {
    async fn first_held(&self, route: i64, medium: Medium, loads: &[Load]) -> Result<Vec<SizedRow>> {
        let lanes = Vec::from_iter(loads.iter().map(|Load { lane, after, rows }| {
            format!(
                "(SELECT position FROM estorno.held FORCE INDEX (lane)
                  WHERE route = $1 AND lane = {lane} AND position > {after} AND state <> 'discarded' ORDER BY position LIMIT {rows})"
            )
        }));
        let lanes = lanes.join(" UNION ALL ");
        let columns = SizedRow::columns(medium);
        let select = sql!(
            "SELECT {columns} FROM ({lanes}) chosen STRAIGHT_JOIN estorno.held h ON h.route = $1 AND h.position = chosen.position ORDER BY h.position",
            route
        );
        self.read(select).await?.all()
    }

    async fn held_ahead_of_cursor(&self, route: i64) -> Result<Vec<i64>> {
        let passed = passed();
        let select = sql!(
            "SELECT o.seq FROM estorno.held o JOIN estorno.routes r ON r.id = o.route WHERE o.route = $1 AND o.seq > 0 AND NOT {passed}",
            route
        );
        self.read(select).await?.values()
    }

    /// The server skips from one value to the next by itself.
    async fn lanes_after(&self, route: i64, after: LaneId, limit: usize) -> Result<Vec<LaneId>> {
        let select = sql!(
            "SELECT DISTINCT route, lane FROM estorno.held FORCE INDEX (lane) WHERE route = $1 AND lane > $2 ORDER BY route, lane LIMIT $3",
            route,
            after,
            limit
        );
        self.read(select).await?.decode(|row| row.get("lane"))
    }
}

#[async_trait]
impl RelayStore for MySql {
    async fn claim_route(&self, name: &str, token: Token) -> Result<ClaimedRoute> {
        let columns = ClaimedRoute::COLUMNS;
        let claim = sql!("UPDATE estorno.routes SET version = version + 1 WHERE name = $1", name);
        let select = sql!("SELECT last_position, {columns} FROM estorno.routes WHERE name = $1", name);
        let mut row = self.transact_fenced(token, vec![claim, select]).await?.remove(1).one()?;
        let cursor = Cursor::after(row.get("last_position")?);
        ClaimedRoute::read(&mut row, token, cursor)
    }

    async fn checkpoint(
        &self,
        owner: Owner,
        checkpoint: Checkpoint<Cursor>,
        error: Option<&str>,
    ) -> Result<i64> {
        let cursor = sql!(
            "UPDATE estorno.routes SET version = version + 1, error = $3, last_position = coalesce($4, last_position),
                 delivered = delivered + $5, moved_at = if($6, estorno.clock(0), moved_at)
             WHERE id = $1 AND version = $2",
            owner.id, owner.version, error, checkpoint.mark.as_ref().map(|cursor| cursor.position), checkpoint.delivered, checkpoint.has_progress()
        );
        let mut statements =
            vec![cursor.required(), sql!("SELECT revision FROM estorno.routes WHERE id = $1", owner.id)];
        statements.extend(write_rows(owner.id, &checkpoint));
        self.transact_fenced(owner.token, statements).await?.remove(1).value()
    }

    async fn replay_for_new_topics(&self, route: i64, topics: &[String], chunk: &Chunk) -> Result<()> {
        let mut insert = sql!("", route);
        insert.sql = format!(
            "INSERT INTO estorno.replays (route, seq) SELECT r.id, o.seq FROM estorno.routes r, estorno.outbox o
             WHERE r.id = $1 AND {} AND {} AND {} AND NOT {MATCHES} AND {} AND NOT ({MATCHED} AND {}) ON CONFLICT DO NOTHING",
            chunk.condition(&mut insert), passed(), matches(topics, &mut insert), since_start(), is_up_to("r.former_mark")
        );
        self.write(insert).await.map(drop)
    }

    async fn set_topics(&self, owner: Owner, topics: &[String], of_outbox: &[String]) -> Result<()> {
        let update = sql!(
            "UPDATE estorno.routes SET topics = $2, former_mark = last_position, moved_at = estorno.clock(0) WHERE id = $1",
            owner.id,
            to_json(&topics)
        );
        let mut statements = vec![
            update.required(),
            sql!("DELETE FROM estorno.patterns WHERE route = $1 AND is_former", owner.id),
            sql!("UPDATE estorno.patterns SET is_former = true WHERE route = $1", owner.id),
        ];
        statements.extend(insert_patterns(&owner.id.to_string(), of_outbox));
        self.transact_fenced(owner.token, statements).await.map(drop)
    }

    /// An operator locks the route's row too, so the repairs cannot change between these statements.
    async fn take_repairs(&self, owner: Owner) -> Result<Repairs> {
        let lock = sql!(
            "UPDATE estorno.routes SET revision = revision WHERE id = $1 AND version = $2",
            owner.id,
            owner.version
        );
        let first =
            format!("FROM estorno.repairs WHERE route = $1 ORDER BY lane, seq LIMIT {REPAIRS_AT_ONCE}");
        // The route may have set an event aside while the operator discarded it as pending.
        let twins = format!(
            "FROM (SELECT seq {first}) chosen STRAIGHT_JOIN estorno.held h ON h.seq = chosen.seq WHERE h.route + 0 = $1 AND h.state <> 'discarded'"
        );
        let statements = vec![
            lock.required(),
            sql!("SELECT h.lane, 0 AS seq {twins} UNION ALL (SELECT lane, seq {first})", owner.id),
            sql!("DELETE h {twins}", owner.id),
            sql!("DELETE {first}", owner.id),
        ];
        let mut repairs = Repairs::default();
        for mut row in self.transact_fenced(owner.token, statements).await?.remove(1).into_rows() {
            match row.get("seq")? {
                0 => repairs.lanes.push(row.get("lane")?),
                seq => repairs.discarded.push(seq),
            }
        }
        Ok(repairs)
    }
}

fn write_rows(route: i64, checkpoint: &Checkpoint<Cursor>) -> Vec<Statement> {
    let mut statements = Vec::new();
    if !checkpoint.finished_replays.is_empty() {
        statements.push(sql!(
            "DELETE FROM estorno.replays WHERE route = $1 AND seq = ANY ($2)",
            route,
            &checkpoint.finished_replays[..]
        ));
    }
    let deleted = Vec::from_iter(
        checkpoint.held.iter().filter(|(_, row)| row.is_none()).map(|(position, _)| *position),
    );
    if !deleted.is_empty() {
        statements.push(sql!(
            "DELETE FROM estorno.held WHERE route = $1 AND position = ANY ($2)",
            route,
            &deleted[..]
        ));
    }
    if deleted.len() < checkpoint.held.len() {
        let mut upsert = sql!("");
        let rows = upsert.bind_rows(checkpoint.held.values().flatten().map(|row| {
            [
                route.into(),
                row.position.into(),
                row.lane.into(),
                row.seq.into(),
                row.state.as_str().into(),
                i64::from(row.attempts).into(),
                row.retry_at.into(),
                row.error.as_deref().into(),
                row.replayed.into(),
            ]
        }));
        // An operator's discard outranks what the owner last knew. Assignments apply in order, so `state` comes last.
        let assignments = ["attempts", "retry_at", "error", "state"]
            .map(|column| format!("{column} = if(state = 'discarded', {column}, VALUES({column}))"));
        upsert.sql = format!(
            "INSERT INTO estorno.held ({HELD_COLUMNS}) VALUES {rows} ON DUPLICATE KEY UPDATE {}",
            assignments.join(", ")
        );
        statements.push(upsert);
    }
    statements.extend(checkpoint.messages.iter().map(|(&position, event)| {
        sql!(
            "INSERT INTO estorno.copies ({MESSAGE_COLUMNS}) VALUES ($1, $2, estorno.clock(0), $3, $4, $5, $6, $7)",
            route, position, message_id(event), event.topic.as_str(), event.key.as_deref(), message_attributes(event), Param::Blob(event.payload.as_deref().map(Vec::from))
        )
    }));
    statements
}
