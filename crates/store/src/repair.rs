//! An operator's retries, discards and replays. Each goes in pieces, and tells the routes' owners of each piece.

use std::collections::BTreeMap;

use estorno_core::relay::discard_position;

use crate::{
    DeliveryState, Error, EventFilter, Result, Store,
    backend::{HELD_COLUMNS, IS_REPLAYING},
    copies::WITH_COPY,
    events::{HAS_NO_ROW_ASIDE, HELD, HELD_ID, WITH_OUTBOX},
    flows::IS_A_ROUTE,
    pieces::{PIECE, Piece},
    sql::{Param, Rows, Statement, sql},
};

const AFRESH: &str = "state = 'waiting', attempts = 0, retry_at = NULL";

/// Goes first in its transaction: owners too lock the route before its rows, so there is no deadlock.
fn tell_owner(route: i64) -> Statement {
    sql!(
        "UPDATE estorno.routes SET revision = revision + 1, moved_at = estorno.clock(0) WHERE id = $1",
        route
    )
}

fn by_route(rows: &[(i64, i64)]) -> BTreeMap<i64, Vec<i64>> {
    let mut routes = BTreeMap::<_, Vec<_>>::new();
    rows.iter().for_each(|&(route, number)| routes.entry(route).or_default().push(number));
    routes
}

impl Store {
    /// Gives held and parked events a fresh allowance of attempts, starting now. Returns how many.
    pub async fn retry_events(&self, filter: &EventFilter) -> Result<usize> {
        let states = [DeliveryState::Held, DeliveryState::Parked];
        self.change_held(filter, &[WITH_OUTBOX, WITH_COPY], AFRESH, &states).await
    }

    /// Gives up on the events in these states. Returns how many.
    ///
    /// The newest go first, or a route would send those behind an event as soon as that one was discarded.
    pub async fn discard_events(&self, filter: &EventFilter, states: &[DeliveryState]) -> Result<usize> {
        let pending =
            if states.contains(&DeliveryState::Pending) { self.discard_pending(filter).await? } else { 0 };
        let change = "state = 'discarded', retry_at = NULL";
        Ok(pending + self.change_held(filter, &[WITH_OUTBOX, WITH_COPY], change, states).await?)
    }

    async fn discard_pending(&self, filter: &EventFilter) -> Result<usize> {
        let (passed, owed, mut count) = (self.0.passed(), self.owed(), 0);
        let is_pending =
            format!("{IS_A_ROUTE} AND {HAS_NO_ROW_ASIDE} AND (({owed} AND NOT {passed}) OR {IS_REPLAYING})");
        let position = discard_position(1);
        for piece in self.pieces(filter).await?.iter().rev() {
            for (route, seqs) in self.find_in_piece(piece, filter, &is_pending).await? {
                let (seqs, listed) = (Param::ints(seqs), self.0.is_in("o.seq", "$2"));
                let rows = format!(
                    "FROM estorno.routes r, estorno.outbox o WHERE r.id = $1 AND {listed} AND {is_pending}"
                );
                let tell = sql!(
                    "INSERT INTO estorno.repairs (route, lane, seq) SELECT r.id, 0, o.seq {rows} ON CONFLICT DO NOTHING",
                    route,
                    seqs.clone()
                );
                let discard = sql!(
                    "INSERT INTO estorno.held ({HELD_COLUMNS})
                     SELECT r.id, {position} * o.seq, 0, o.seq, 'discarded', 0, NULL, NULL, false {rows} RETURNING 1",
                    route,
                    seqs.clone()
                );
                let cancel =
                    sql!("DELETE FROM estorno.replays AS o WHERE o.route = $1 AND {listed}", route, seqs);
                count += self.0.transact(vec![tell_owner(route), tell, discard, cancel]).await?[2].len();
            }
        }
        Ok(count)
    }

    /// By route `r`, the `seq`s of the piece's events `o` that fit the filter and the condition.
    async fn find_in_piece(
        &self,
        piece: &Piece,
        filter: &EventFilter,
        condition: &str,
    ) -> Result<BTreeMap<i64, Vec<i64>>> {
        let mut select = sql!("");
        let chosen = self.chosen_in(piece, filter, &mut select).await?;
        select.sql = format!(
            "SELECT r.id, o.seq FROM estorno.routes r, estorno.outbox o WHERE {chosen} AND {condition}"
        );
        Ok(by_route(&self.0.read(select).await?.decode(|row| Ok((row.take()?, row.take()?)))?))
    }

    async fn chosen_in(
        &self,
        piece: &Piece,
        filter: &EventFilter,
        statement: &mut Statement,
    ) -> Result<String> {
        let EventFilter { route, topic, key, since, until, .. } = filter;
        let (route, topic, key) = (route.clone(), topic.clone(), key.clone());
        let rest = EventFilter { route, topic, key, since: *since, until: *until, ..EventFilter::default() };
        let in_piece = piece.condition(&*self.0, statement);
        Ok(format!("{in_piece} AND {}", self.conditions(&rest, "o.id", statement).await?))
    }

    /// From the newest row to the oldest.
    async fn change_held(
        &self,
        filter: &EventFilter,
        kinds: &[&str],
        change: &str,
        states: &[DeliveryState],
    ) -> Result<usize> {
        let states = Vec::from_iter(states.iter().map(|state| state.as_str())).join("', '");
        let (is_in_state, limit) = (format!("h.state IN ('{states}')"), filter.ids.len().max(8 * PIECE));
        let mut count = 0;
        for with_event in kinds {
            let mut before = Some((i64::MAX, 0_i64));
            while let Some((route, position)) = before {
                let mut select = sql!("", route, position, limit);
                let conditions = self.conditions(filter, HELD_ID, &mut select).await?;
                select.sql = format!(
                    "SELECT h.route, h.position FROM {HELD} {with_event}
                     WHERE (h.route, h.position) < ($1, $2) AND {is_in_state} AND {conditions}
                     ORDER BY h.route DESC, h.position DESC LIMIT $3"
                );
                let rows = self.0.read(select).await?.decode(|row| Ok((row.take()?, row.take()?)))?;
                before = rows.get(limit - 1).copied();
                for (route, positions) in rows.chunks(PIECE).flat_map(by_route) {
                    let (listed, positions) = (self.0.is_in("h.position", "$2"), Param::ints(positions));
                    let chosen = format!("h.route = $1 AND {listed} AND {is_in_state}");
                    let tell = sql!(
                        "INSERT INTO estorno.repairs (route, lane, seq) SELECT DISTINCT h.route, h.lane, 0 FROM estorno.held h
                         WHERE {chosen} ON CONFLICT DO NOTHING",
                        route,
                        positions.clone()
                    );
                    let update = sql!(
                        "UPDATE estorno.held AS h SET {change} WHERE {chosen} RETURNING 1",
                        route,
                        positions
                    );
                    count += self.0.transact(vec![tell_owner(route), tell, update]).await?[2].len();
                }
            }
        }
        Ok(count)
    }

    /// Deletes events that match no route. Returns how many.
    pub async fn discard_unrouted(&self, filter: &EventFilter) -> Result<usize> {
        if filter.route.is_some() {
            return Err(Error::Refused("an unrouted event has no route to filter by".into()));
        }
        let (routed, mut count) = (self.routed(), 0);
        for piece in self.pieces(filter).await? {
            let mut delete = sql!("");
            let chosen = self.chosen_in(&piece, filter, &mut delete).await?;
            delete.sql = format!(
                "DELETE FROM estorno.outbox AS o WHERE {chosen} AND NOT {routed}
                     AND NOT EXISTS (SELECT 1 FROM estorno.held h WHERE h.seq = o.seq AND h.state <> 'discarded')
                 RETURNING 1"
            );
            count += self.0.write(delete).await?.len();
        }
        Ok(count)
    }

    /// Sends delivered or discarded events again. Returns how many deliveries that makes.
    pub async fn replay_events(&self, filter: &EventFilter) -> Result<usize> {
        // A route gets what is from before its start only if it is named.
        let matches = if filter.route.is_some() { self.0.topic_matches("r.patterns") } else { self.owed() };
        let is_done = format!(
            "{IS_A_ROUTE} AND {} AND {matches} AND NOT {IS_REPLAYING} AND NOT EXISTS (
                 SELECT 1 FROM estorno.held h WHERE h.route + 0 = r.id AND h.seq = o.seq AND h.state <> 'discarded')",
            self.0.passed()
        );
        let mut count = 0;
        for piece in self.pieces(filter).await? {
            for (route, seqs) in self.find_in_piece(&piece, filter, &is_done).await? {
                let (seqs, listed) = (Param::ints(seqs), self.0.is_in("o.seq", "$2"));
                let statements = [
                    format!(
                        "INSERT INTO estorno.replays (route, seq) SELECT $1, o.seq FROM estorno.outbox o WHERE {listed}
                         ON CONFLICT DO NOTHING RETURNING 1"
                    ),
                    format!("DELETE FROM estorno.held AS o WHERE o.route + 0 = $1 AND {listed} AND state = 'discarded'"),
                    format!("DELETE FROM estorno.repairs AS o WHERE o.route = $1 AND lane = 0 AND {listed}"),
                ];
                let statements = statements.map(|text| sql!("{text}", route, seqs.clone()));
                count += self.0.transact([tell_owner(route)].into_iter().chain(statements).collect()).await?
                    [1]
                .len();
            }
        }
        let afresh = format!("{AFRESH}, error = NULL, replayed = true");
        Ok(count + self.change_held(filter, &[WITH_COPY], &afresh, &[DeliveryState::Discarded]).await?)
    }
}
