//! The writes of the node that owns a route.

use std::collections::{BTreeMap, HashMap};

use async_trait::async_trait;
use estorno_core::{
    error::Result,
    leases::Token,
    relay::{Checkpoint, Repairs},
};
use jiff::Timestamp;

use super::{
    cursor::Cursor,
    event_rows::ROW_SIZE,
    filter::Chunk,
    held::HeldStore,
    outbox::{Owner, Reader},
};
use crate::{
    cluster::ClusterStore,
    sql::{Param, Row, from_row, sql, to_json},
};

pub(crate) const REPAIRS_AT_ONCE: usize = 1024;
/// Past this, only the log has a gap's further causes.
const GAP_CHARS: usize = 2000;

/// A route's row, as its new owner finds it.
pub struct ClaimedRoute {
    pub owner: Owner,
    pub revision: i64,
    pub paused: bool,
    pub error: Option<String>,
    pub start_at: Option<Timestamp>,
    pub broker_group: Option<String>,
    pub places: BTreeMap<String, String>,
    pub upgraded_at: Option<Timestamp>,
    pub topics: Vec<String>,
    pub cursor: Cursor,
}

impl ClaimedRoute {
    pub(crate) const COLUMNS: &str = "id, version, revision, paused, error, start_at, broker_group, coalesce(places, '{}') AS places, upgraded_at, topics";

    pub(crate) fn read(row: &mut Row, token: Token, cursor: Cursor) -> Result<Self> {
        Ok(Self {
            owner: Owner { reader: Reader::Route, id: row.get("id")?, token, version: row.get("version")? },
            revision: row.get("revision")?,
            paused: row.get("paused")?,
            error: row.get("error")?,
            start_at: row.get("start_at")?,
            broker_group: row.get("broker_group")?,
            places: row.json("places")?,
            upgraded_at: row.get("upgraded_at")?,
            topics: row.json("topics")?,
            cursor,
        })
    }
}

/// What operators have done to a route.
pub struct OperatorState {
    pub revision: i64,
    /// It is paused or renamed.
    pub must_halt: bool,
    pub has_repairs: bool,
}

from_row!(OperatorState { revision, must_halt, has_repairs });

#[async_trait]
pub trait RelayStore: HeldStore + ClusterStore {
    /// Raises the route's version under the fence, and returns its row. Being a write, it waits for any commit of an
    /// earlier session whose outcome is unknown, and makes every later one fail.
    async fn claim_route(&self, name: &str, token: Token) -> Result<ClaimedRoute>;

    /// Commits the cursor, the held rows, the finished replays and the route's error, all or nothing. An event that
    /// the cursor passes undelivered must have its held row in the same commit, or a crash would lose it.
    ///
    /// It needs the owner's fence and version, adds one to the version, and returns the count of operators' changes.
    async fn checkpoint(
        &self,
        owner: Owner,
        checkpoint: Checkpoint<Cursor>,
        error: Option<&str>,
    ) -> Result<i64>;

    /// Queues a replay of each event in the chunk that the cursor has passed, and that only the new topics match. If
    /// the topics before the last change matched it and had reached it, it was sent then. It is safe to repeat.
    async fn replay_for_new_topics(&self, route: i64, topics: &[String], chunk: &Chunk) -> Result<()>;

    /// Stores the topics under the owner's fence. `patterns` are those that apply to the outbox.
    async fn set_topics(&self, owner: Owner, topics: &[String], patterns: &[String]) -> Result<()>;

    /// Fails as stale unless the version is the owner's.
    async fn operator_state(&self, owner: Owner, name: &str) -> Result<OperatorState> {
        let select = sql!(
            "SELECT revision, paused OR name <> $3 AS must_halt, EXISTS (SELECT 1 FROM estorno.repairs WHERE route = $1) AS has_repairs
             FROM estorno.routes WHERE id = $1 AND version = $2",
            owner.id,
            owner.version,
            name
        );
        self.read(select).await?.only()
    }

    /// Removes some of the operators' repairs from the queue. A crash loses none, since `held` has their effects.
    async fn take_repairs(&self, owner: Owner) -> Result<Repairs> {
        let lock = sql!(
            "UPDATE estorno.routes SET revision = revision WHERE id = $1 AND version = $2",
            owner.id,
            owner.version
        );
        let first = format!(
            "SELECT lane, seq FROM estorno.repairs WHERE route = $1 ORDER BY lane, seq LIMIT {REPAIRS_AT_ONCE}"
        );
        // The route may have set an event aside while the operator discarded it as pending.
        let twins = sql!(
            "DELETE FROM estorno.held WHERE route + 0 = $1 AND state <> 'discarded' AND seq IN (SELECT seq FROM ({first}) chosen)
             RETURNING lane, 0 AS seq",
            owner.id
        );
        let take = sql!(
            "DELETE FROM estorno.repairs WHERE route = $1 AND (lane, seq) IN ({first}) RETURNING lane, seq",
            owner.id
        );
        let results = self.transact_fenced(owner.token, vec![lock.required(), twins, take]).await?;
        let mut repairs = Repairs::default();
        for mut row in results.into_iter().flat_map(|rows| rows.into_rows()) {
            match row.get("seq")? {
                0 => repairs.lanes.push(row.get("lane")?),
                seq => repairs.discarded.push(seq),
            }
        }
        Ok(repairs)
    }

    /// The next events that the route is to replay, each as its `seq` and its size.
    async fn replays_after(&self, route: i64, after: i64, limit: usize) -> Result<Vec<(i64, usize)>> {
        let select = sql!(
            "SELECT p.seq, coalesce((SELECT {ROW_SIZE} FROM estorno.outbox o WHERE o.seq = p.seq), 0) AS size
             FROM estorno.replays p WHERE p.route = $1 AND p.seq > $2 ORDER BY p.seq LIMIT $3",
            route,
            after,
            limit
        );
        self.read(select).await?.decode(|row| Ok((row.get("seq")?, row.get("size")?)))
    }

    /// Records how many messages wait in the broker, for `status`.
    async fn set_backlog(&self, owner: Owner, messages: usize) -> Result<()> {
        let update = sql!(
            "UPDATE estorno.routes SET backlog = $3, moved_at = CASE WHEN backlog = 0 THEN estorno.clock(0) ELSE moved_at END
             WHERE id = $1 AND version = $2",
            owner.id,
            owner.version,
            messages
        );
        self.write(update).await.map(drop)
    }

    /// Stores the route's places in its broker, and adds `gap` to any that an operator has yet to accept. It is
    /// flushed, since the reader moves past the gap next and could not find it again.
    async fn set_places(
        &self,
        owner: Owner,
        places: &BTreeMap<String, String>,
        gap: Option<&str>,
    ) -> Result<()> {
        let update = sql!(
            "UPDATE estorno.routes SET places = $3,
                 gap = coalesce(CASE WHEN gap <> $4 AND length(gap) < {GAP_CHARS} THEN gap || ', and ' || $4 END, gap, $4)
             WHERE id = $1 AND version = $2",
            owner.id,
            owner.version,
            to_json(places),
            gap
        );
        self.write_flushed(update).await?.changed_one()
    }

    /// Records that a route from a broker has delivered or set aside all that was sent before `time`.
    async fn set_caught_up(&self, owner: Owner, time: Timestamp) -> Result<()> {
        let update = sql!(
            "UPDATE estorno.routes SET caught_up_at = $3 WHERE id = $1 AND version = $2",
            owner.id,
            owner.version,
            time
        );
        self.write(update).await.map(drop)
    }

    /// Gives each id to its producer, unless another has sent it to this destination before. Returns who has each id.
    /// The claims are flushed, so that a repeat after a crash gets the same answer.
    async fn claim_ids(
        &self,
        destination: &str,
        producers: &BTreeMap<&str, &str>,
    ) -> Result<HashMap<String, String>> {
        let mut claim = sql!("");
        // In order of id, so that two routes never wait for each other.
        let now = Timestamp::now();
        let rows = claim.bind_rows(
            producers.iter().map(|(&id, &source)| [destination.into(), id.into(), source.into(), now.into()]),
        );
        claim.sql = format!(
            "INSERT INTO estorno.producers (destination, event_id, source, seen_at) VALUES {rows} ON CONFLICT DO NOTHING"
        );
        self.write_flushed(claim).await?;
        let find = sql!(
            "SELECT event_id, source FROM estorno.producers WHERE destination = $1 AND event_id = ANY ($2)",
            destination,
            Param::texts(producers.keys().copied())
        );
        let firsts = self.read(find).await?.decode(|row| Ok((row.get("event_id")?, row.get("source")?)))?;
        Ok(firsts.into_iter().collect())
    }
}
