//! How far the routes that send signals have come. A saga asks before it lets a wait for a signal time out.

use estorno_core::{
    config::{Destination, Route},
    event::Event,
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Result, Store,
    copies::COPY_SIZE,
    outbox::row_size,
    sql::{Row, Rows, sql, to_json},
};

/// It is stored with the route, since the node that runs a saga may not have that route in its configuration.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SignalTarget {
    pub saga: String,
    pub signal: String,
    /// The expression that finds the saga's id in an event.
    pub saga_id: String,
}

#[derive(Debug, Clone)]
pub struct SignalRoute {
    id: i64,
    pub name: String,
    pub target: SignalTarget,
    pub reads_a_broker: bool,
    /// From a broker: it has delivered or set aside all that was sent before this.
    pub caught_up_at: Option<Timestamp>,
}

/// An event that a route has set aside. A broker route uses a `seq` again, so the time is part of its identity.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct HeldEvent {
    pub seq: i64,
    created_at: Option<Timestamp>,
    pub size: usize,
}

/// Before what time all events have passed something.
#[derive(Debug, Clone, Copy)]
pub struct Horizon {
    pub at: Timestamp,
    pub is_held_by_sources: bool,
}

impl Store {
    pub(crate) async fn register_signal(&self, route: &Route) -> Result<()> {
        let target = match &route.to {
            Destination::Saga { name, id: Some(id), signal: Some(signal) } => Some(to_json(&SignalTarget {
                saga: name.clone(),
                signal: signal.clone(),
                saga_id: id.source().to_owned(),
            })),
            _ => None,
        };
        let is_other = "name = $1 AND signal IS DISTINCT FROM $2";
        let (name, target) = (route.name.as_str(), target.as_deref());
        if !self.0.read(sql!("SELECT 1 FROM estorno.routes WHERE {is_other}", name, target)).await?.is_empty()
        {
            self.0
                .write(sql!("UPDATE estorno.routes SET signal = $2 WHERE {is_other}", name, target))
                .await?;
        }
        Ok(())
    }

    pub async fn signal_routes(&self) -> Result<Vec<SignalRoute>> {
        let select = sql!(
            "SELECT id, name, signal, broker_group IS NOT NULL, caught_up_at FROM estorno.routes WHERE signal IS NOT NULL"
        );
        self.0.read(select).await?.decode(|row| {
            Ok(SignalRoute {
                id: row.take()?,
                name: row.take()?,
                target: row.take_json()?,
                reads_a_broker: row.take()?,
                caught_up_at: row.take()?,
            })
        })
    }

    /// These routes of the outbox have delivered or set aside every event that committed before this horizon.
    pub async fn outbox_horizon(&self, routes: &[&str]) -> Result<Horizon> {
        let mut horizon = Horizon { at: Timestamp::now(), is_held_by_sources: false };
        if routes.is_empty() {
            return Ok(horizon);
        }
        // The sources come first, since their rows move on to the outbox.
        let sources = self.0.sources_caught_up().await?;
        let mut oldest = Timestamp::MAX;
        for route in routes {
            oldest = oldest.min(self.oldest_unread(route).await?.unwrap_or(Timestamp::MAX));
        }
        horizon.at = horizon.at.min(oldest);
        Ok(match sources {
            // A copied row may bear the time of its copy, so its own time says nothing until the route has passed it.
            Some((_, copied_at)) if oldest < copied_at => Horizon { at: Timestamp::UNIX_EPOCH, ..horizon },
            Some((at, _)) if at < horizon.at => Horizon { at, is_held_by_sources: true },
            _ => horizon,
        })
    }

    async fn oldest_unread(&self, route: &str) -> Result<Option<Timestamp>> {
        let (ahead, owed) = (self.0.ahead(), self.owed());
        let select = sql!(
            "SELECT min(oldest) FROM (
                 SELECT min(o.created_at) AS oldest FROM estorno.routes r, estorno.outbox o
                 WHERE r.name = $1 AND {ahead} AND {owed}
                     AND NOT EXISTS (SELECT 1 FROM estorno.held h WHERE h.route = r.id AND h.seq = o.seq)
                 UNION ALL
                 SELECT min(o.created_at) FROM estorno.routes r JOIN estorno.replays p ON p.route = r.id
                     JOIN estorno.outbox o ON o.seq = p.seq WHERE r.name = $1
             ) unread",
            route
        );
        // An event whose time is no time is parked when the route reaches it.
        Ok(self.0.read(select).await?.one()?.take().unwrap_or(Some(Timestamp::UNIX_EPOCH)))
    }

    /// At most `limit` of those that the route still owes.
    pub async fn held_by(&self, route: &SignalRoute, limit: usize) -> Result<Vec<HeldEvent>> {
        let (size, with_event) = match route.reads_a_broker {
            true => (COPY_SIZE.to_owned(), crate::copies::WITH_COPY),
            false => (row_size(), "JOIN estorno.outbox o ON o.seq = h.seq"),
        };
        let select = sql!(
            "SELECT h.seq, o.created_at, {size} FROM estorno.held h {with_event}
             WHERE h.route = $1 AND h.state <> 'discarded' LIMIT $2",
            route.id,
            limit
        );
        let take = |row: &mut Row| {
            Ok(HeldEvent { seq: row.take()?, created_at: row.take().ok(), size: row.take()? })
        };
        self.0.read(select).await?.decode(take)
    }

    /// One event for each of `held`, in that order.
    pub async fn load_held(&self, route: &SignalRoute, held: &[HeldEvent]) -> Result<Vec<Event>> {
        let seqs = Vec::from_iter(held.iter().map(|event| event.seq));
        self.events_of_route(route.id, route.reads_a_broker, &seqs).await
    }
}
