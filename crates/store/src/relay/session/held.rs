//! Reading back the events that a route has set aside.

use std::collections::HashMap;

use estorno_core::{
    error::Result,
    event::Event,
    relay::{HeldLane, HeldState, LaneId, Load, Loaded},
};

use super::state::{RouteSession, within_budget};
use crate::relay::held::SizedRow;

const LANES_AT_ONCE: usize = 64;

impl RouteSession {
    /// The lanes that have held rows, and the first free position.
    pub async fn held_lanes(&self) -> Result<(Vec<HeldLane>, i64)> {
        let route = self.owner.id;
        let mut lanes = Vec::new();
        let mut ids = self.store.lanes_after(route, LaneId::MIN, LANES_AT_ONCE).await?;
        while let Some(&last) = ids.last() {
            let loads = Vec::from_iter(ids.into_iter().map(|lane| Load { lane, after: 0, rows: 1 }));
            for SizedRow { row, .. } in self.store.first_held(route, self.medium, &loads).await? {
                lanes.push(HeldLane {
                    lane: row.lane,
                    parked: row.state == HeldState::Parked,
                    retry_at: row.retry_at,
                });
            }
            ids = self.store.lanes_after(route, last, LANES_AT_ONCE).await?;
        }
        Ok((lanes, self.store.next_held_position(route).await?))
    }

    /// The first held rows of each lane, with their events, as far as `bytes` allows.
    pub async fn load(&self, loads: &[Load], bytes: usize) -> Result<Vec<Loaded>> {
        if loads.is_empty() {
            return Ok(Vec::new());
        }
        let rows = self.store.first_held(self.owner.id, self.medium, loads).await?;
        let rows = Vec::from_iter(rows.into_iter().map(|SizedRow { row, size }| (row, size)));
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
        self.store.events_of_route(self.owner.id, self.medium, seqs).await
    }
}
