//! The cursors of flows.

use async_trait::async_trait;
use estorno_core::{error::Result, flow::Flow, leases::Token};

use super::{
    conditions::{AHEAD, fence},
    database::Sqlite,
};
use crate::{
    flows::{ClaimedFlow, FlowStore},
    relay::{Cursor, KIND, Owner},
    sql::{Connection, millis, sql},
};

#[async_trait]
impl FlowStore for Sqlite {
    async fn claim_flow(&self, name: &str, token: Token) -> Result<ClaimedFlow> {
        let fence = fence("$2");
        let columns = ClaimedFlow::COLUMNS;
        let claim = sql!(
            "UPDATE estorno.flow_cursors SET version = version + 1 WHERE name = $1 AND {fence} RETURNING last_seq, {columns}",
            name,
            token.0
        );
        let mut row = self.write(claim).await?.one()?;
        let cursor = Cursor::after(row.get("last_seq")?);
        ClaimedFlow::read(&mut row, token, cursor)
    }

    async fn commit_flow(&self, owner: Owner, cursor: Option<&Cursor>, error: Option<&str>) -> Result<()> {
        let fence = fence("$3");
        let update = sql!(
            "UPDATE estorno.flow_cursors SET version = version + 1, error = $4, last_seq = coalesce($5, last_seq)
             WHERE id = $1 AND version = $2 AND {fence}",
            owner.id,
            owner.version,
            owner.token.0,
            error,
            cursor.map(|cursor| cursor.position)
        );
        self.write(update).await?.changed_one()
    }

    async fn is_flow_neglected(&self, flow: &Flow) -> Result<bool> {
        let select = sql!(
            "SELECT 1 FROM estorno.flow_cursors r, estorno.outbox o
             WHERE r.name = $1 AND {AHEAD} AND {KIND} = $2 AND o.created_at >= r.start_at AND o.created_at < estorno.clock($3) LIMIT 1",
            flow.name.as_str(),
            flow.start.as_str(),
            -millis(flow.deadline)
        );
        Ok(!self.read(select).await?.is_empty())
    }
}
