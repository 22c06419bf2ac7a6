//! The instances of flows.
//!
//! A flow finds its start events with a cursor of its own: a row of `routes` that has no topics, so that no event is
//! owed to it, and that bears the name of its lease.

use std::time::Duration;

use estorno_core::{
    flow::{Flow, FlowState, Instance},
    leases::flow_lease,
    text::stable_hash,
};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use crate::{
    Bookmark, Error, Listed, Result, Store, Token,
    outbox::KIND,
    sql::{Param, Row, Rows, Statement, millis, sql, to_json},
};

/// SQL: the row `r` of `routes` is a route, and not a flow's cursor.
pub(crate) const IS_A_ROUTE: &str = "r.name NOT LIKE 'flow:%'";
const COLUMNS: &str =
    "flow, correlation_id, state, start_event, key, started_at, deadline_at, ended_at, seen, note";

#[derive(Debug, Default)]
pub struct FlowFilter {
    pub flow: Option<String>,
    pub state: Option<FlowState>,
    pub correlation_ids: Vec<String>,
    /// Only those that have not ended, and whose deadline is before this.
    pub due_before: Option<Timestamp>,
    pub after: Option<Bookmark>,
}

impl Listed for Instance {
    fn bookmark(&self) -> Bookmark {
        Bookmark::at(self.started_at, [&self.correlation_id, &self.flow])
    }
}

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct FlowStatus {
    pub name: String,
    pub open: u64,
    pub overdue: u64,
    /// Why its instances cannot be judged.
    pub error: Option<String>,
}

/// When the services were asked, and how long an outbox keeps its events.
#[derive(Debug, Clone, Copy)]
pub struct Look {
    pub now: Timestamp,
    pub retention: Duration,
}

fn take_instance(row: &mut Row) -> Result<Instance> {
    let (flow, correlation_id, state) = (row.take()?, row.take()?, row.take::<String>()?);
    let state = FlowState::ALL.into_iter().find(|known| known.as_str() == state);
    Ok(Instance {
        flow,
        correlation_id,
        state: state.ok_or_else(|| Error::Corrupt("a flow's state is unknown".into()))?,
        start_event: row.take()?,
        key: row.take()?,
        started_at: row.take()?,
        deadline_at: row.take()?,
        ended_at: row.take()?,
        seen: row.take_json()?,
        note: row.take()?,
    })
}

/// The rows of a `VALUES` list, with [`COLUMNS`] and `look_at`.
fn values(instances: &[Instance], Look { now, retention }: Look, statement: &mut Statement) -> String {
    statement.bind_rows(instances.iter().map(|each| {
        [
            each.flow.as_str().into(),
            each.correlation_id.as_str().into(),
            each.state.as_str().into(),
            each.start_event.as_str().into(),
            each.key.as_deref().into(),
            each.started_at.into(),
            each.deadline_at.into(),
            each.ended_at.into(),
            to_json(&each.seen).into(),
            each.note.as_deref().into(),
            each.next_look(now, retention).into(),
        ]
    }))
}

impl Store {
    /// A new flow begins with the instances that are still within their deadline, since it is too late to undo the others.
    pub async fn register_flow(&self, flow: &Flow) -> Result<()> {
        let insert = sql!(
            "INSERT INTO estorno.routes (name, topics, patterns, start_at) VALUES ($1, '[]', $2, estorno.clock($3))
             ON CONFLICT DO NOTHING",
            flow_lease(&flow.name),
            Param::Texts(Vec::new()),
            -millis(flow.deadline)
        );
        self.0.write(insert).await.map(drop)
    }

    /// One that is there already stays as it is.
    pub async fn add_instances(&self, instances: &[Instance], look: Look) -> Result<()> {
        let mut insert = sql!("");
        let rows = values(instances, look, &mut insert);
        insert.sql =
            format!("INSERT INTO estorno.flows ({COLUMNS}, look_at) VALUES {rows} ON CONFLICT DO NOTHING");
        self.0.write(insert).await.map(drop)
    }

    pub async fn instances_to_look_at(
        &self,
        flow: &str,
        now: Timestamp,
        limit: usize,
    ) -> Result<Vec<Instance>> {
        let select = sql!(
            "SELECT {COLUMNS} FROM estorno.flows WHERE flow = $1 AND look_at <= $2 ORDER BY look_at LIMIT $3",
            flow,
            now,
            limit
        );
        self.0.read(select).await?.decode(take_instance)
    }

    /// Stores what was found. Each instance that goes from open to overdue gets its event in the same commit, unless it
    /// went unwatched for so long that its end may have been purged.
    pub async fn store_instances(
        &self,
        flow: &Flow,
        instances: &[Instance],
        look: Look,
        token: Token,
    ) -> Result<()> {
        let fence = self.0.fence("$1");
        let mut statements = vec![sql!("SELECT 1 WHERE {fence}", token.0).required()];
        let overdue =
            Vec::from_iter(instances.iter().filter(|instance| instance.state == FlowState::Overdue));
        if !overdue.is_empty() {
            let mut emit = sql!("", flow.name.as_str(), flow.overdue_topic(), look.now - look.retention);
            let rows = emit.bind_rows(overdue.into_iter().map(|instance| {
                let id =
                    format!("{}-{:016x}-overdue", flow.name, stable_hash(instance.start_event.as_bytes()));
                let mut payload = json!(instance);
                payload["awaited"] = json!(flow.awaited(instance));
                [instance.correlation_id.as_str().into(), id.into(), payload.to_string().into()]
            }));
            emit.sql = format!(
                "WITH late (correlation_id, id, payload) AS (VALUES {rows})
                 INSERT INTO estorno.outbox (id, topic, key, correlation_id, causation_id, payload)
                 SELECT late.id, $2, f.key, f.correlation_id, f.start_event, late.payload
                 FROM late JOIN estorno.flows f ON f.correlation_id = late.correlation_id
                 WHERE f.flow = $1 AND f.state = 'open' AND f.look_at > $3 ON CONFLICT DO NOTHING"
            );
            statements.push(emit);
        }
        let mut update = sql!("");
        let rows = values(instances, look, &mut update);
        update.sql = format!(
            "WITH found ({COLUMNS}, look_at) AS (VALUES {rows})
             UPDATE estorno.flows AS f SET state = found.state, ended_at = found.ended_at, seen = found.seen, look_at = found.look_at
             FROM found WHERE f.correlation_id = found.correlation_id AND f.flow = found.flow AND f.look_at IS NOT NULL"
        );
        statements.push(update);
        self.0.transact(statements).await.map(drop)
    }

    /// The newest first.
    pub async fn instances(&self, filter: &FlowFilter, limit: usize) -> Result<Vec<Instance>> {
        let (mut select, mut conditions) = (sql!("", limit), vec!["1 = 1".to_owned()]);
        conditions.extend(filter.flow.as_deref().map(|flow| format!("flow = {}", select.bind(flow))));
        conditions.extend(
            filter
                .due_before
                .map(|time| format!("deadline_at <= {} AND look_at IS NOT NULL", select.bind(time))),
        );
        if !filter.correlation_ids.is_empty() {
            conditions
                .push(self.0.is_in("correlation_id", &select.bind(Param::texts(&filter.correlation_ids))));
        }
        if let Some(Bookmark { time, names: [id, flow], .. }) = &filter.after {
            let last = select.bind_rows([[(*time).into(), id.as_str().into(), flow.as_str().into()]]);
            conditions.push(format!("(started_at, correlation_id, flow) < {last}"));
        }
        let is_in = |state: FlowState| format!("state = '{}'", state.as_str());
        let ranges = match (&filter.flow, filter.state) {
            // Most are done, so the newest are found sooner by time. `|| ''` keeps the plan off the index of states.
            (None, Some(FlowState::Done)) => vec!["state || '' = 'done'".to_owned()],
            (_, Some(state)) => vec![is_in(state)],
            (Some(_), None) if filter.due_before.is_none() && filter.correlation_ids.is_empty() => {
                FlowState::ALL.map(is_in).into()
            }
            _ => vec!["1 = 1".to_owned()],
        };
        let (conditions, order) =
            (conditions.join(" AND "), "ORDER BY started_at DESC, correlation_id DESC, flow DESC LIMIT $1");
        let ranges = ranges.iter().map(|range| {
            format!("SELECT * FROM (SELECT {COLUMNS} FROM estorno.flows WHERE {range} AND {conditions} {order}) part")
        });
        select.sql = format!("SELECT * FROM ({}) merged {order}", Vec::from_iter(ranges).join(" UNION ALL "));
        self.0.read(select).await?.decode(take_instance)
    }

    /// Those that a node has watched.
    pub async fn flow_names(&self) -> Result<Vec<String>> {
        let select = sql!(
            "SELECT replace(name, 'flow:', '') FROM estorno.routes r WHERE NOT ({IS_A_ROUTE}) ORDER BY name"
        );
        self.0.read(select).await?.decode(Row::take)
    }

    /// `None` if no node has watched it yet.
    pub async fn flow_status(&self, flow: &str) -> Result<Option<FlowStatus>> {
        let select = sql!(
            "SELECT open, overdue, error FROM estorno.routes, (
                 SELECT count(*) FILTER (WHERE state = 'open') AS open, count(*) FILTER (WHERE state = 'overdue') AS overdue
                 FROM estorno.flows WHERE flow = $1 AND look_at IS NOT NULL) counts
             WHERE name = $2",
            flow,
            flow_lease(flow)
        );
        let status = |row: &mut Row| {
            Ok(FlowStatus {
                name: flow.to_owned(),
                open: row.take()?,
                overdue: row.take()?,
                error: row.take()?,
            })
        };
        Ok(self.0.read(select).await?.decode(status)?.pop())
    }

    /// Whether an instance is past its deadline that no node has yet noticed starting.
    pub async fn is_flow_neglected(&self, flow: &Flow) -> Result<bool> {
        let (ahead, since_start) = (self.0.ahead(), self.since_start());
        let select = sql!(
            "SELECT 1 FROM estorno.routes r, estorno.outbox o
             WHERE r.name = $1 AND {ahead} AND {since_start} AND {KIND} = $2 AND o.created_at < estorno.clock($3) LIMIT 1",
            flow_lease(&flow.name),
            flow.start.as_str(),
            -millis(flow.deadline)
        );
        Ok(!self.0.read(select).await?.is_empty())
    }

    /// Drops a flow's cursor and its instances. False if there was no such flow.
    pub async fn forget_flow(&self, flow: &str) -> Result<bool> {
        self.check_not_running(&flow_lease(flow), &format!("flow `{flow}`")).await?;
        let cursor = sql!("DELETE FROM estorno.routes WHERE name = $1 RETURNING 1", flow_lease(flow));
        Ok(!self.0.transact(vec![cursor, sql!("DELETE FROM estorno.flows WHERE flow = $1", flow)]).await?[0]
            .is_empty())
    }

    /// An operator's word on how an instance ended. False if there is no such instance that has not ended.
    pub async fn resolve_instance(
        &self,
        flow: &str,
        correlation_id: &str,
        state: FlowState,
        note: &str,
    ) -> Result<bool> {
        let update = sql!(
            "UPDATE estorno.flows SET state = $3, note = $4, ended_at = estorno.clock(0), look_at = NULL
             WHERE flow = $1 AND correlation_id = $2 AND ended_at IS NULL RETURNING 1",
            flow,
            correlation_id,
            state.as_str(),
            note
        );
        Ok(!self.0.write(update).await?.is_empty())
    }
}
