//! Reading back the events that a route has set aside.

use std::collections::HashMap;

use estorno_core::{
    event::Event,
    relay::{HeldLane, HeldRow, HeldState, Load, Loaded},
};

use super::{RouteSession, within_budget};
use crate::{
    Result, Store,
    copies::{COPIED_EVENT, COPY_SIZE, WITH_COPY, take_copy},
    outbox::{event_columns, row_size, take_event},
    sql::{Param, Rows, sql},
};

const LANES_AT_ONCE: usize = 64;

impl Store {
    /// One event for each of `seqs`, in that order.
    pub(crate) async fn events_of_route(
        &self,
        route: i64,
        reads_a_broker: bool,
        seqs: &[i64],
    ) -> Result<Vec<Event>> {
        let backend = &*self.0;
        let list = Param::ints(seqs.iter().copied());
        let events = if reads_a_broker {
            let wanted = backend.is_in("h.seq", "$1");
            // `+ 0` keeps the plan off the indexes that start with the route, which would scan all its rows.
            let copies = sql!(
                "SELECT {COPIED_EVENT} FROM estorno.held h {WITH_COPY} WHERE {wanted} AND h.route + 0 = $2",
                list,
                route
            );
            backend.read(copies).await?.decode(take_copy)?
        } else {
            let (columns, wanted) = (event_columns(backend), backend.is_in("o.seq", "$1"));
            backend
                .read(sql!("SELECT {columns} FROM estorno.outbox o WHERE {wanted}", list))
                .await?
                .decode(take_event)?
        };
        let by_seq: HashMap<_, _> = events.into_iter().map(|event| (event.seq, event)).collect();
        Ok(seqs.iter().map(|&seq| by_seq.get(&seq).cloned().unwrap_or_else(|| Event::missing(seq))).collect())
    }
}

impl RouteSession {
    /// The lanes that have held rows, and the first free position.
    pub async fn held_lanes(&self) -> Result<(Vec<HeldLane>, i64)> {
        let (backend, route, mut lanes) = (&*self.store.0, self.owner.route, Vec::new());
        // It hops from lane to lane through the index, however many rows each has.
        let hop = |after: &str| {
            format!(
                "(SELECT lane FROM estorno.held WHERE route = $1 AND lane > {after} ORDER BY lane LIMIT 1)"
            )
        };
        let (first, next, mut after) = (hop("$2"), hop("last.lane"), i64::MIN);
        loop {
            let ids = sql!(
                "WITH RECURSIVE lanes (lane) AS (
                     SELECT {first} UNION ALL SELECT {next} FROM lanes last WHERE last.lane IS NOT NULL
                 ) SELECT lane FROM lanes WHERE lane IS NOT NULL LIMIT {LANES_AT_ONCE}",
                route,
                after
            );
            let loads =
                backend.read(ids).await?.decode(|row| Ok(Load { lane: row.take()?, after: 0, rows: 1 }))?;
            let Some(last) = loads.last() else { break };
            after = last.lane;
            let mut heads = sql!("", route);
            heads.sql = format!(
                "SELECT lane, state = 'parked', retry_at FROM {} h",
                backend.first_held(&loads, &mut heads)
            );
            for mut row in backend.read(heads).await? {
                lanes.push(HeldLane { lane: row.take()?, parked: row.take()?, retry_at: row.take()? });
            }
        }
        let next = sql!(
            "SELECT coalesce(max(position), 0) + 1 FROM estorno.held WHERE route = $1 AND position > 0",
            route
        );
        Ok((lanes, backend.read(next).await?.one()?.take()?))
    }

    /// The first held rows of each lane, with their events, as far as `bytes` allows.
    pub async fn load(&self, loads: &[Load], bytes: usize) -> Result<Vec<Loaded>> {
        if loads.is_empty() {
            return Ok(Vec::new());
        }
        let mut select = sql!("", self.owner.route);
        let held = self.store.0.first_held(loads, &mut select);
        let size = match self.broker_group {
            Some(_) => format!(
                "{COPY_SIZE} FROM estorno.copies o WHERE o.route = h.route AND o.position = h.position"
            ),
            None => format!("{} FROM estorno.outbox o WHERE o.seq = h.seq", row_size()),
        };
        select.sql = format!(
            "SELECT h.position, h.lane, h.seq, h.attempts, h.replayed, h.state = 'parked', coalesce((SELECT {size}), 0)
             FROM {held} h ORDER BY h.position"
        );
        let rows = self.store.0.read(select).await?.decode(|row| {
            let (position, lane, seq, attempts, replayed) =
                (row.take()?, row.take()?, row.take()?, row.take()?, row.take()?);
            let state = if row.take()? { HeldState::Parked } else { HeldState::Waiting };
            Ok((
                HeldRow { position, lane, seq, state, attempts, retry_at: None, error: None, replayed },
                row.take()?,
            ))
        })?;
        let mut lanes = HashMap::<_, (usize, Vec<_>)>::new();
        rows.iter().for_each(|(row, _)| lanes.entry(row.lane).or_default().0 += 1);
        let rows = within_budget(rows, bytes);
        let events = self.events(&Vec::from_iter(rows.iter().map(|row| row.seq))).await?;
        for (event, row) in events.into_iter().zip(rows) {
            lanes.entry(row.lane).or_default().1.push((event, row));
        }
        let answer = |load: &Load| {
            let (found, rows) = lanes.remove(&load.lane).unwrap_or_default();
            Loaded { lane: load.lane, has_more: found == load.rows || rows.len() < found, rows }
        };
        Ok(loads.iter().map(answer).collect())
    }

    pub(super) async fn events(&self, seqs: &[i64]) -> Result<Vec<Event>> {
        self.store.events_of_route(self.owner.route, self.broker_group.is_some(), seqs).await
    }
}
