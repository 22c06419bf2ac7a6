//! How far the routes that send signals have come. A saga asks before it lets a wait for a signal time out.

use async_trait::async_trait;
use estorno_core::{
    error::Result,
    event::{Event, Medium},
    saga::Horizon,
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    event_rows::{MESSAGE_SIZE, ROW_SIZE, WITH_MESSAGE},
    held::HeldStore,
};
use crate::sql::{from_row, sql};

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
    pub medium: Medium,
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

/// Every source's rows from before `caught_up_at` had been copied to the outbox by `copied_at`.
pub struct SourceProgress {
    pub caught_up_at: Timestamp,
    pub copied_at: Timestamp,
}

from_row!(SourceProgress { caught_up_at, copied_at });

#[async_trait]
pub trait SignalRouteStore: HeldStore {
    /// When the oldest event was written that the route has yet to read or to replay.
    async fn oldest_unread(&self, route: &str) -> Result<Option<Timestamp>>;

    /// `None` with no source.
    async fn source_progress(&self) -> Result<Option<SourceProgress>> {
        Ok(None)
    }

    async fn signal_routes(&self) -> Result<Vec<SignalRoute>> {
        let select = sql!(
            "SELECT id, name, signal, broker_group IS NOT NULL AS reads_a_broker, caught_up_at FROM estorno.routes
             WHERE signal IS NOT NULL"
        );
        self.read(select).await?.decode(|row| {
            Ok(SignalRoute {
                id: row.get("id")?,
                name: row.get("name")?,
                target: row.json("signal")?,
                medium: if row.get("reads_a_broker")? { Medium::Broker } else { Medium::Outbox },
                caught_up_at: row.get("caught_up_at")?,
            })
        })
    }

    /// These routes of the outbox have delivered or set aside every event that committed before this horizon.
    async fn outbox_horizon(&self, routes: &[&str]) -> Result<Horizon> {
        let mut horizon = Horizon { at: Timestamp::now(), is_held_by_sources: false };
        if routes.is_empty() {
            return Ok(horizon);
        }
        // The sources come first, since their rows move on to the outbox.
        let sources = self.source_progress().await?;
        let mut oldest = Timestamp::MAX;
        for route in routes {
            oldest = oldest.min(self.oldest_unread(route).await?.unwrap_or(Timestamp::MAX));
        }
        horizon.at = horizon.at.min(oldest);
        Ok(match sources {
            // A copied row may bear the time of its copy, so its own time says nothing until the route has passed it.
            Some(SourceProgress { copied_at, .. }) if oldest < copied_at => {
                Horizon { at: Timestamp::UNIX_EPOCH, ..horizon }
            }
            Some(SourceProgress { caught_up_at: at, .. }) if at < horizon.at => {
                Horizon { at, is_held_by_sources: true }
            }
            _ => horizon,
        })
    }

    /// At most `limit` of those that the route still owes.
    async fn held_by(&self, route: &SignalRoute, limit: usize) -> Result<Vec<HeldEvent>> {
        let (size, with_event) = match route.medium {
            Medium::Broker => (MESSAGE_SIZE, WITH_MESSAGE),
            Medium::Outbox => (ROW_SIZE, "JOIN estorno.outbox o ON o.seq = h.seq"),
        };
        let select = sql!(
            "SELECT abs(h.seq) AS seq, o.created_at, {size} AS size FROM estorno.held h {with_event}
             WHERE h.route = $1 AND h.state <> 'discarded' LIMIT $2",
            route.id,
            limit
        );
        self.read(select).await?.decode(|row| {
            Ok(HeldEvent {
                seq: row.get("seq")?,
                created_at: row.get("created_at").ok(),
                size: row.get("size")?,
            })
        })
    }

    /// One event for each of `held`, in that order.
    async fn load_held(&self, route: &SignalRoute, held: &[HeldEvent]) -> Result<Vec<Event>> {
        let seqs = Vec::from_iter(held.iter().map(|event| event.seq));
        self.events_of_route(route.id, route.medium, &seqs).await
    }
}
