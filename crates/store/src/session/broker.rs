//! What a route from a broker stores beside its held messages.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::RouteSession;
use crate::{
    Result,
    backend::Owner,
    sql::{Rows, sql, to_json},
};

/// Past this, only the log has a gap's further causes.
const GAP_CHARS: usize = 2000;

impl RouteSession {
    /// A number below that of every held event, from which to count down those that a broker gives.
    pub async fn first_free_seq(&self) -> Result<i64> {
        let lowest =
            sql!("SELECT coalesce(min(seq), 0) - 1 FROM estorno.held WHERE route = $1", self.owner.route);
        self.store.0.read(lowest).await?.one()?.take()
    }

    /// Whether the route has set aside fewer events than this.
    pub async fn holds_fewer_than(&self, events: usize) -> Result<bool> {
        let beyond =
            sql!("SELECT 1 FROM estorno.held WHERE route = $1 LIMIT 1 OFFSET $2", self.owner.route, events);
        Ok(self.store.0.read(beyond).await?.is_empty())
    }

    /// Records how many messages wait in the broker, for `status`.
    pub async fn note_backlog(&self, messages: u64) -> Result<()> {
        let Owner { route, version, .. } = self.owner;
        let note = sql!(
            "UPDATE estorno.routes SET backlog = $3, moved_at = CASE WHEN backlog = 0 THEN estorno.clock(0) ELSE moved_at END
             WHERE id = $1 AND version = $2",
            route,
            version,
            messages as usize
        );
        self.store.0.write(note).await.map(drop)
    }

    /// A gap that an operator has yet to accept gains each further cause.
    pub async fn note_places(&mut self, places: BTreeMap<String, String>, gap: Option<&str>) -> Result<()> {
        let (Owner { route, version, .. }, flushed) = (self.owner, self.store.0.flushed());
        let note = sql!(
            "UPDATE estorno.routes SET places = $3, gap = coalesce(CASE WHEN gap <> $4 AND length(gap) < {GAP_CHARS} THEN gap || ', and ' || $4 END, gap, $4)
             WHERE id = $1 AND version = $2 RETURNING {flushed}",
            route,
            version,
            to_json(&places),
            gap
        );
        self.store.0.write(note).await?.one()?;
        self.places = places;
        Ok(())
    }

    /// Records that a route from a broker has delivered or set aside all that was sent before `time`.
    pub async fn note_caught_up(&self, time: Timestamp) -> Result<()> {
        let Owner { route, version, .. } = self.owner;
        let note = sql!(
            "UPDATE estorno.routes SET caught_up_at = $3 WHERE id = $1 AND version = $2",
            route,
            version,
            time
        );
        self.store.0.write(note).await.map(drop)
    }
}
