//! Finding and changing the events that an operator names.

use async_trait::async_trait;
use estorno_core::error::Result;

use crate::{
    postgres::{
        conditions::{IS_ROUTED, MATCHES, fits, owed, passed},
        database::Postgres,
    },
    relay::{
        Chunk, EventFilter, HAS_NO_HELD_ROW, HELD_ID, HeldQuery, IS_HELD, IS_REPLAYING, RepairStore,
        RouteRow, discard_where, held_events,
    },
    sql::{Connection, Statement, sql},
};

fn is_pending() -> String {
    format!("{HAS_NO_HELD_ROW} AND (({} AND NOT {}) OR {IS_REPLAYING})", owed(), passed())
}

fn select_in_chunk(chunk: &Chunk, filter: &EventFilter, condition: &str) -> Statement {
    let mut select = sql!("");
    let in_chunk = chunk.condition(&mut select);
    let fits = fits(filter, None, &mut select);
    select.sql = format!(
        "SELECT r.id AS route, o.seq AS number FROM estorno.routes r, estorno.outbox o WHERE {in_chunk} AND {fits} AND {condition}"
    );
    select
}

#[async_trait]
impl RepairStore for Postgres {
    async fn find_pending(&self, chunk: &Chunk, filter: &EventFilter) -> Result<Vec<RouteRow>> {
        self.read(select_in_chunk(chunk, filter, &is_pending())).await?.all()
    }

    async fn discard_pending(&self, route: i64, seqs: &[i64]) -> Result<usize> {
        discard_where(self, route, seqs, &is_pending()).await
    }

    async fn find_finished(
        &self,
        chunk: &Chunk,
        filter: &EventFilter,
        outcome: &str,
    ) -> Result<Vec<RouteRow>> {
        let is_for_the_route = if filter.route.is_some() { MATCHES.into() } else { owed() };
        let is_finished = format!(
            "{} AND {is_for_the_route} AND {outcome} AND NOT {IS_REPLAYING} AND NOT EXISTS (
                 SELECT 1 FROM estorno.held h WHERE h.route + 0 = r.id AND h.seq = o.seq AND h.state <> 'discarded')", passed()
        );
        self.read(select_in_chunk(chunk, filter, &is_finished)).await?.all()
    }

    async fn find_held(
        &self,
        HeldQuery { filter, medium, states, before, limit }: HeldQuery<'_>,
    ) -> Result<Vec<RouteRow>> {
        let mut select = sql!("", before.route, before.number, states, limit);
        let fits = fits(filter, Some(HELD_ID), &mut select);
        select.sql = format!(
            "SELECT h.route, h.position AS number FROM {} WHERE (h.route, h.position) < ($1, $2) AND h.state = ANY ($3) AND {fits}
             ORDER BY h.route DESC, h.position DESC LIMIT $4",
            held_events(medium)
        );
        self.read(select).await?.all()
    }

    async fn delete_unrouted(&self, chunk: &Chunk, filter: &EventFilter) -> Result<usize> {
        let mut delete = sql!("");
        let in_chunk = chunk.condition(&mut delete);
        let fits = fits(filter, None, &mut delete);
        delete.sql = format!(
            "DELETE FROM estorno.outbox AS o WHERE {in_chunk} AND {fits} AND NOT {IS_ROUTED} AND NOT {IS_HELD}"
        );
        Ok(self.write(delete).await?.count())
    }
}
