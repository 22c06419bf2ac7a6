//! The operations on a flow's cursor and its instances.

use std::time::Duration;

use async_trait::async_trait;
use estorno_core::{
    error::Result,
    flow::{Flow, FlowState, Instance},
    leases::{Token, flow_lease},
    text::stable_hash,
};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use crate::{
    cluster::ClusterStore,
    error::corrupt,
    page_token::{Listed, PageToken},
    relay::{Cursor, OutboxStore, Owner, Reader},
    sql::{FromRow, Row, Statement, from_row, millis, sql, to_json},
};

const COLUMNS: &str =
    "flow, correlation_id, state, start_event, key, started_at, deadline_at, ended_at, seen, note";

#[derive(Debug, Default)]
pub struct FlowFilter {
    pub flow: Option<String>,
    pub state: Option<FlowState>,
    pub correlation_ids: Vec<String>,
    /// Only those that have not ended, and whose deadline is before this.
    pub due_before: Option<Timestamp>,
    pub after: Option<PageToken>,
}

impl Listed for Instance {
    fn page_token(&self) -> PageToken {
        PageToken::at(self.started_at, [&self.correlation_id, &self.flow])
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
pub struct FlowClock {
    pub now: Timestamp,
    pub retention: Duration,
}

impl FromRow for Instance {
    fn from_row(row: &mut Row) -> Result<Self> {
        let state: String = row.get("state")?;
        let state = FlowState::ALL.into_iter().find(|known| known.as_str() == state);
        Ok(Self {
            state: state.ok_or_else(|| corrupt("a flow's state is unknown"))?,
            flow: row.get("flow")?,
            correlation_id: row.get("correlation_id")?,
            start_event: row.get("start_event")?,
            key: row.get("key")?,
            started_at: row.get("started_at")?,
            deadline_at: row.get("deadline_at")?,
            ended_at: row.get("ended_at")?,
            seen: row.json("seen")?,
            note: row.get("note")?,
        })
    }
}

from_row!(FlowStatus { name, open, overdue, error });

/// A flow's cursor, as its new owner finds it.
pub struct ClaimedFlow {
    pub owner: Owner,
    pub start_at: Option<Timestamp>,
    pub error: Option<String>,
    pub cursor: Cursor,
}

impl ClaimedFlow {
    pub(crate) const COLUMNS: &str = "id, version, start_at, error";

    pub(crate) fn read(row: &mut Row, token: Token, cursor: Cursor) -> Result<Self> {
        let owner = Owner { reader: Reader::Flow, id: row.get("id")?, token, version: row.get("version")? };
        Ok(Self { owner, start_at: row.get("start_at")?, error: row.get("error")?, cursor })
    }
}

/// The rows of a `VALUES` list, with [`COLUMNS`] and `look_at`.
fn values(
    instances: &[Instance],
    FlowClock { now, retention }: FlowClock,
    statement: &mut Statement,
) -> String {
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

/// Its id and its payload.
pub(crate) fn overdue_event(flow: &Flow, instance: &Instance) -> (String, String) {
    let mut payload = json!(instance);
    payload["awaited"] = json!(flow.awaited(instance));
    (
        format!("{}-{:016x}-overdue", flow.name, stable_hash(instance.start_event.as_bytes())),
        payload.to_string(),
    )
}

#[async_trait]
pub trait FlowStore: OutboxStore + ClusterStore {
    /// Raises the version of the flow's cursor under the fence, so that no earlier owner can commit any more.
    async fn claim_flow(&self, name: &str, token: Token) -> Result<ClaimedFlow>;

    /// Stores the cursor, if there is one, and the error. It needs the owner's fence and version, and adds one to the version.
    async fn commit_flow(&self, owner: Owner, cursor: Option<&Cursor>, error: Option<&str>) -> Result<()>;

    /// Whether the flow's cursor has yet to reach a start event whose deadline has passed.
    async fn is_flow_neglected(&self, flow: &Flow) -> Result<bool>;

    /// A new flow begins with the instances that are still within their deadline, since it is too late to undo the others.
    async fn register_flow(&self, flow: &Flow) -> Result<()> {
        let insert = sql!(
            "INSERT INTO estorno.flow_cursors (name, start_at) VALUES ($1, estorno.clock($2)) ON CONFLICT DO NOTHING",
            flow.name.as_str(),
            -millis(flow.deadline)
        );
        self.write(insert).await.map(drop)
    }

    /// One that is there already stays as it is.
    async fn add_instances(&self, instances: &[Instance], clock: FlowClock) -> Result<()> {
        let mut insert = sql!("");
        let rows = values(instances, clock, &mut insert);
        insert.sql =
            format!("INSERT INTO estorno.flows ({COLUMNS}, look_at) VALUES {rows} ON CONFLICT DO NOTHING");
        self.write(insert).await.map(drop)
    }

    async fn instances_to_look_at(&self, flow: &str, now: Timestamp, limit: usize) -> Result<Vec<Instance>> {
        let select = sql!(
            "SELECT {COLUMNS} FROM estorno.flows WHERE flow = $1 AND look_at <= $2 ORDER BY look_at LIMIT $3",
            flow,
            now,
            limit
        );
        self.read(select).await?.all()
    }

    /// Stores what was found. Each instance that goes from open to overdue gets its event in the same commit, unless it
    /// went unwatched for so long that its end may have been purged.
    async fn store_instances(
        &self,
        flow: &Flow,
        instances: &[Instance],
        clock: FlowClock,
        token: Token,
    ) -> Result<()> {
        let mut statements = Vec::new();
        let overdue =
            Vec::from_iter(instances.iter().filter(|instance| instance.state == FlowState::Overdue));
        if !overdue.is_empty() {
            let mut emit = sql!("", flow.name.as_str(), flow.overdue_topic(), clock.now - clock.retention);
            let rows = emit.bind_rows(overdue.into_iter().map(|instance| {
                let (id, payload) = overdue_event(flow, instance);
                [instance.correlation_id.as_str().into(), id.into(), payload.into()]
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
        let rows = values(instances, clock, &mut update);
        update.sql = format!(
            "WITH found ({COLUMNS}, look_at) AS (VALUES {rows})
             UPDATE estorno.flows AS f SET state = found.state, ended_at = found.ended_at, seen = found.seen, look_at = found.look_at
             FROM found WHERE f.correlation_id = found.correlation_id AND f.flow = found.flow AND f.look_at IS NOT NULL"
        );
        statements.push(update);
        self.transact_fenced(token, statements).await.map(drop)
    }

    /// The newest first.
    async fn instances(&self, filter: &FlowFilter, limit: usize) -> Result<Vec<Instance>> {
        let mut select = sql!("", limit);
        let mut conditions = vec!["1 = 1".to_owned()];
        conditions.extend(filter.flow.as_deref().map(|flow| format!("flow = {}", select.bind(flow))));
        conditions.extend(
            filter
                .due_before
                .map(|time| format!("deadline_at <= {} AND look_at IS NOT NULL", select.bind(time))),
        );
        if !filter.correlation_ids.is_empty() {
            conditions.push(format!("correlation_id = ANY ({})", select.bind(&filter.correlation_ids[..])));
        }
        if let Some(PageToken { time, names: [id, flow], .. }) = &filter.after {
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
        let conditions = conditions.join(" AND ");
        let order = "ORDER BY started_at DESC, correlation_id DESC, flow DESC LIMIT $1";
        let ranges = ranges.iter().map(|range| {
            format!("SELECT * FROM (SELECT {COLUMNS} FROM estorno.flows WHERE {range} AND {conditions} {order}) part")
        });
        select.sql = format!("SELECT * FROM ({}) merged {order}", Vec::from_iter(ranges).join(" UNION ALL "));
        self.read(select).await?.all()
    }

    /// Those that a node has watched.
    async fn flow_names(&self) -> Result<Vec<String>> {
        self.read(sql!("SELECT name FROM estorno.flow_cursors ORDER BY name")).await?.values()
    }

    /// `None` if no node has watched it yet.
    async fn flow_status(&self, flow: &str) -> Result<Option<FlowStatus>> {
        let select = sql!(
            "SELECT name, open, overdue, error FROM estorno.flow_cursors, (
                 SELECT count(CASE WHEN state = 'open' THEN 1 END) AS open, count(CASE WHEN state = 'overdue' THEN 1 END) AS overdue
                 FROM estorno.flows WHERE flow = $1 AND look_at IS NOT NULL) counts
             WHERE name = $1",
            flow
        );
        self.read(select).await?.optional()
    }

    /// Drops a flow's cursor and its instances. False if there was no such flow.
    async fn forget_flow(&self, flow: &str) -> Result<bool> {
        self.check_not_running(&flow_lease(flow), &format!("flow `{flow}`")).await?;
        let cursor = sql!("DELETE FROM estorno.flow_cursors WHERE name = $1", flow);
        let instances = sql!("DELETE FROM estorno.flows WHERE flow = $1", flow);
        Ok(!self.transact(vec![cursor, instances]).await?[0].is_empty())
    }

    /// An operator's word on how an instance ended. False if there is no such instance that has not ended.
    async fn resolve_instance(
        &self,
        flow: &str,
        correlation_id: &str,
        state: FlowState,
        note: &str,
    ) -> Result<bool> {
        let update = sql!(
            "UPDATE estorno.flows SET state = $3, note = $4, ended_at = estorno.clock(0), look_at = NULL
             WHERE flow = $1 AND correlation_id = $2 AND ended_at IS NULL",
            flow,
            correlation_id,
            state.as_str(),
            note
        );
        Ok(!self.write(update).await?.is_empty())
    }
}
