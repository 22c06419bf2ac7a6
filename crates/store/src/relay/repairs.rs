//! An operator's retries, discards and replays. Each goes in chunks, and tells the routes' owners of each chunk.

use std::collections::BTreeMap;

use async_trait::async_trait;
use estorno_core::{
    error::{Kind, Result},
    event::Medium,
    relay::discard_position,
};

use super::{
    HELD_COLUMNS,
    event_rows::is_erased,
    filter::{Chunk, DeliveryState, EventFilter},
    filtered::IS_FILTERED,
    outbox::OutboxStore,
    routes::RouteStore,
};
use crate::sql::{Connection, Statement, from_row, sql};

const MEDIA: [Medium; 2] = [Medium::Outbox, Medium::Broker];

/// A route's id, with an event's `seq` or a held row's position.
#[derive(Clone, Copy)]
pub struct RouteRow {
    pub route: i64,
    pub number: i64,
}

from_row!(RouteRow { route, number });

pub struct HeldQuery<'a> {
    pub filter: &'a EventFilter,
    pub medium: Medium,
    /// The names of the states.
    pub states: &'a [String],
    pub before: RouteRow,
    pub limit: usize,
}

#[derive(Clone, Copy)]
pub enum HeldChange {
    Retry,
    Discard,
    Replay,
}

impl HeldChange {
    fn assignments(self) -> &'static str {
        match self {
            Self::Retry => "state = 'waiting', attempts = 0, retry_at = NULL",
            Self::Discard => "state = 'discarded', retry_at = NULL",
            Self::Replay => "state = 'waiting', attempts = 0, retry_at = NULL, error = NULL, replayed = true",
        }
    }
}

/// It goes first in its transaction. Owners too lock the route before its rows, so there is no deadlock.
fn tell_owner(route: i64) -> Statement {
    sql!(
        "UPDATE estorno.routes SET revision = revision + 1, moved_at = estorno.clock(0) WHERE id = $1",
        route
    )
}

/// [`RepairStore::discard_pending`], given the database's SQL for an event `o` that is pending on a route `r`.
pub(crate) async fn discard_where(
    store: &impl Connection,
    route: i64,
    seqs: &[i64],
    is_pending: &str,
) -> Result<usize> {
    let rows =
        format!("estorno.routes r, estorno.outbox o WHERE r.id = $1 AND o.seq = ANY ($2) AND {is_pending}");
    let position = discard_position(1);
    let statements = vec![
        tell_owner(route),
        sql!(
            "INSERT INTO estorno.repairs (route, lane, seq) SELECT r.id, 0, o.seq FROM {rows} ON CONFLICT DO NOTHING",
            route,
            seqs
        ),
        sql!(
            "INSERT INTO estorno.held ({HELD_COLUMNS})
             SELECT r.id, {position} * o.seq, 0, o.seq, 'discarded', 0, NULL, NULL, false FROM {rows}",
            route,
            seqs
        ),
        sql!("DELETE FROM estorno.replays WHERE route = $1 AND seq = ANY ($2)", route, seqs),
    ];
    Ok(store.transact(statements).await?[2].count())
}

fn by_route(rows: &[RouteRow]) -> BTreeMap<i64, Vec<i64>> {
    let mut routes = BTreeMap::<_, Vec<_>>::new();
    rows.iter().for_each(|row| routes.entry(row.route).or_default().push(row.number));
    routes
}

/// The searches in a chunk ignore the filter's ids, since the chunk holds only those.
#[async_trait]
pub trait RepairStore: RouteStore + OutboxStore {
    /// The events that a route has yet to reach or to replay, and has not set aside.
    async fn find_pending(&self, chunk: &Chunk, filter: &EventFilter) -> Result<Vec<RouteRow>>;

    /// Gives each of these that is still pending a discarded row, cancels its replay and queues a repair for the owner,
    /// in one commit. That row is what makes any later owner skip the event. Returns how many.
    async fn discard_pending(&self, route: i64, seqs: &[i64]) -> Result<usize>;

    /// The events that a route is done with, and for which the SQL `outcome` holds. Those from before its start count
    /// only if the filter names it.
    async fn find_finished(
        &self,
        chunk: &Chunk,
        filter: &EventFilter,
        outcome: &str,
    ) -> Result<Vec<RouteRow>>;

    /// Held rows by their positions, from the newest.
    async fn find_held(&self, query: HeldQuery<'_>) -> Result<Vec<RouteRow>>;

    /// Deletes the events that no route matches or holds. Returns how many.
    async fn delete_unrouted(&self, chunk: &Chunk, filter: &EventFilter) -> Result<usize>;

    async fn check_filter(&self, filter: &EventFilter) -> Result<()> {
        match &filter.route {
            Some(route) => self.check_route_exists(route).await,
            None => Ok(()),
        }
    }

    /// How many of the events that routes have set aside are in this state.
    async fn count_held(&self, filter: &EventFilter, state: DeliveryState) -> Result<usize> {
        let states = &[state.as_str().to_owned()];
        let before = RouteRow { route: i64::MAX, number: 0 };
        let mut count = 0;
        for medium in MEDIA {
            count +=
                self.find_held(HeldQuery { filter, medium, states, before, limit: usize::MAX }).await?.len();
        }
        Ok(count)
    }

    /// Gives held and parked events a fresh allowance of attempts, starting now. Returns how many.
    async fn retry_events(&self, filter: &EventFilter) -> Result<usize> {
        self.check_filter(filter).await?;
        self.change_held(filter, &MEDIA, HeldChange::Retry, &[DeliveryState::Held, DeliveryState::Parked])
            .await
    }

    /// Gives up on the events in these states. Returns how many.
    ///
    /// The newest go first, or a route would send those behind an event as soon as that one was discarded.
    async fn discard_events(&self, filter: &EventFilter, states: &[DeliveryState]) -> Result<usize> {
        self.check_filter(filter).await?;
        let mut count = 0;
        if states.contains(&DeliveryState::Pending) {
            for chunk in self.chunks(filter).await?.iter().rev() {
                for (route, seqs) in by_route(&self.find_pending(chunk, filter).await?) {
                    count += self.discard_pending(route, &seqs).await?;
                }
            }
        }
        Ok(count + self.change_held(filter, &MEDIA, HeldChange::Discard, states).await?)
    }

    /// Deletes events that match no route. Returns how many.
    async fn discard_unrouted(&self, filter: &EventFilter) -> Result<usize> {
        if filter.route.is_some() {
            return Err(Kind::Refused.error("an unrouted event has no route to filter by"));
        }
        let mut count = 0;
        for chunk in self.chunks(filter).await? {
            count += self.delete_unrouted(&chunk, filter).await?;
        }
        Ok(count)
    }

    /// Sends delivered or discarded events again. Returns how many deliveries that makes.
    async fn replay_events(&self, filter: &EventFilter) -> Result<usize> {
        let count = self.replay_finished(filter, &format!("NOT {IS_FILTERED}")).await?;
        Ok(count
            + self
                .change_held(filter, &[Medium::Broker], HeldChange::Replay, &[DeliveryState::Discarded])
                .await?)
    }

    /// Has the routes judge the events again that they filtered out. Returns how many.
    async fn replay_filtered(&self, filter: &EventFilter) -> Result<usize> {
        self.replay_finished(filter, IS_FILTERED).await
    }

    async fn replay_finished(&self, filter: &EventFilter, outcome: &str) -> Result<usize> {
        self.check_filter(filter).await?;
        let outcome = &format!("{outcome} AND NOT {}", is_erased());
        let mut count = 0;
        for chunk in self.chunks(filter).await? {
            for (route, seqs) in by_route(&self.find_finished(&chunk, filter, outcome).await?) {
                count += self.queue_replays(route, &seqs).await?;
            }
        }
        Ok(count)
    }

    /// It also undoes their discards.
    async fn queue_replays(&self, route: i64, seqs: &[i64]) -> Result<usize> {
        let statements = vec![
            tell_owner(route),
            sql!(
                "INSERT INTO estorno.replays (route, seq) SELECT $1, seq FROM estorno.outbox WHERE seq = ANY ($2) ON CONFLICT DO NOTHING",
                route,
                seqs
            ),
            sql!(
                "DELETE FROM estorno.held WHERE route + 0 = $1 AND seq = ANY ($2) AND state = 'discarded'",
                route,
                seqs
            ),
            sql!("DELETE FROM estorno.repairs WHERE route = $1 AND lane = 0 AND seq = ANY ($2)", route, seqs),
            sql!("DELETE FROM estorno.filtered WHERE route = $1 AND seq = ANY ($2)", route, seqs),
        ];
        Ok(self.transact(statements).await?[1].count())
    }

    /// From the newest row to the oldest. Each commit also queues a repair of its lanes for the owner.
    async fn change_held(
        &self,
        filter: &EventFilter,
        media: &[Medium],
        change: HeldChange,
        states: &[DeliveryState],
    ) -> Result<usize> {
        let states = &Vec::from_iter(states.iter().map(|state| state.as_str().to_owned()))[..];
        let limit = filter.ids.len().max(8 * Chunk::EVENTS);
        let chosen = "route = $1 AND position = ANY ($2) AND state = ANY ($3)";
        let assignments = change.assignments();
        let mut count = 0;
        for &medium in media {
            let mut next = Some(RouteRow { route: i64::MAX, number: 0 });
            while let Some(before) = next {
                let rows = self.find_held(HeldQuery { filter, medium, states, before, limit }).await?;
                next = rows.get(limit - 1).copied();
                for (route, positions) in rows.chunks(Chunk::EVENTS).flat_map(by_route) {
                    let tell = sql!(
                        "INSERT INTO estorno.repairs (route, lane, seq) SELECT DISTINCT route, lane, 0 FROM estorno.held
                         WHERE {chosen} ON CONFLICT DO NOTHING",
                        route,
                        &positions[..],
                        states
                    );
                    let update = sql!(
                        "UPDATE estorno.held SET {assignments} WHERE {chosen}",
                        route,
                        &positions[..],
                        states
                    );
                    count += self.transact(vec![tell_owner(route), tell, update]).await?[2].count();
                }
            }
        }
        Ok(count)
    }
}
