//! The cursors of flows, and what is found of their instances.

use async_trait::async_trait;
use estorno_core::{
    error::Result,
    flow::{Flow, FlowState, Instance},
    leases::Token,
};

use super::{conditions::beyond, database::MySql};
use crate::{
    cluster::ClusterStore,
    flows::{ClaimedFlow, FlowClock, FlowStore, overdue_event},
    relay::{Cursor, KIND, Owner},
    sql::{Connection, millis, sql, to_json},
};

#[async_trait]
impl FlowStore for MySql {
    async fn claim_flow(&self, name: &str, token: Token) -> Result<ClaimedFlow> {
        let columns = ClaimedFlow::COLUMNS;
        let claim = sql!("UPDATE estorno.flow_cursors SET version = version + 1 WHERE name = $1", name);
        let select = sql!("SELECT last_position, {columns} FROM estorno.flow_cursors WHERE name = $1", name);
        let mut row = self.transact_fenced(token, vec![claim, select]).await?.remove(1).one()?;
        let cursor = Cursor::after(row.get("last_position")?);
        ClaimedFlow::read(&mut row, token, cursor)
    }

    async fn commit_flow(&self, owner: Owner, cursor: Option<&Cursor>, error: Option<&str>) -> Result<()> {
        let update = sql!(
            "UPDATE estorno.flow_cursors SET version = version + 1, error = $3, last_position = coalesce($4, last_position)
             WHERE id = $1 AND version = $2",
            owner.id, owner.version, error, cursor.map(|cursor| cursor.position)
        );
        self.transact_fenced(owner.token, vec![update.required()]).await.map(drop)
    }

    async fn is_flow_neglected(&self, flow: &Flow) -> Result<bool> {
        let is_late = format!(
            "r.name = $1 AND {KIND} = $2 AND o.created_at >= r.start_at AND o.created_at < estorno.clock($3)"
        );
        let late =
            beyond("o.seq", "flow_cursors", "r.last_position", &self.sequencer().await?.unseen, &is_late, 1);
        Ok(!self
            .read(sql!("{late}", flow.name.as_str(), flow.start.as_str(), -millis(flow.deadline)))
            .await?
            .is_empty())
    }

    async fn store_instances(
        &self,
        flow: &Flow,
        instances: &[Instance],
        clock: FlowClock,
        token: Token,
    ) -> Result<()> {
        let is_it = "flow = $1 AND correlation_id = $2";
        let mut statements = Vec::new();
        for instance in instances {
            let name = flow.name.as_str();
            let id = instance.correlation_id.as_str();
            if instance.state == FlowState::Overdue {
                let (event, payload) = overdue_event(flow, instance);
                statements.extend([
                    sql!(
                        "SELECT count(*), max(key), max(start_event) INTO @found, @the_key, @cause FROM estorno.flows
                         WHERE {is_it} AND state = 'open' AND look_at > $3",
                        name, id, clock.now - clock.retention
                    ),
                    sql!("CALL estorno.emit_if(@found, $1, $2, @the_key, NULL, NULL, $3, @cause, $4)", event, flow.overdue_topic(), id, payload),
                ]);
            }
            statements.push(sql!(
                "UPDATE estorno.flows SET state = $3, ended_at = $4, seen = $5, look_at = $6 WHERE {is_it} AND look_at IS NOT NULL",
                name, id, instance.state.as_str(), instance.ended_at, to_json(&instance.seen), instance.next_look(clock.now, clock.retention)
            ));
        }
        self.transact_fenced(token, statements).await.map(drop)
    }
}
