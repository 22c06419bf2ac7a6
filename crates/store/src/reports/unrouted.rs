//! Finds the events that no route matches, without reading the whole outbox each time.
//!
//! The outbox has no index on `topic`, which every writer would pay for. So the older events are scanned once, and the
//! result is kept in the table `survey` until a route's topics change.

use async_trait::async_trait;
use estorno_core::error::Result;

use crate::sql::{Connection, Rows, sql, to_json};

/// A scan is worth storing once this many events have come since the last.
const SCAN_EVERY: usize = 20_000;
/// Unrouted events are counted up to this.
pub(crate) const MOST_UNROUTED: usize = 100_000;
/// SQL: a text that changes with any route's topics.
pub(crate) const ALL_PATTERNS: &str =
    "(SELECT coalesce(string_agg(CAST(patterns AS text), '' ORDER BY id), '') FROM estorno.routes)";

pub struct UnroutedScan {
    /// The routes' topics at the time.
    pub patterns: String,
    /// The database's own number for how far the scan reached. Every event that commits later is beyond it.
    pub mark: i64,
    pub unrouted: Vec<i64>,
}

impl UnroutedScan {
    /// `all_patterns` is the SQL for a text that changes with any route's topics.
    pub(crate) async fn stored(database: &(impl Connection + ?Sized), all_patterns: &str) -> Result<Self> {
        let select = sql!(
            "SELECT now.patterns, coalesce(s.mark, 0) AS mark, coalesce(s.unrouted, '[]') AS unrouted
             FROM (SELECT {all_patterns} AS patterns) now LEFT JOIN estorno.survey s ON s.patterns = now.patterns"
        );
        let mut row = database.read(select).await?.one()?;
        Ok(Self { patterns: row.get("patterns")?, mark: row.get("mark")?, unrouted: row.json("unrouted")? })
    }

    /// The scan that follows this one, from rows that each have its `mark` or the `seq` of an unrouted event.
    pub(crate) fn next(&self, rows: Rows) -> Result<Option<Self>> {
        let mut mark = None;
        let mut unrouted = Vec::new();
        for mut row in rows.into_rows() {
            mark = mark.or(row.get("mark")?);
            unrouted.extend(row.get::<Option<i64>>("seq")?);
        }
        Ok(mark.map(|mark| Self { patterns: self.patterns.clone(), mark, unrouted }))
    }
}

#[async_trait]
pub trait UnroutedReports: Connection {
    /// Among the events that `last` found and those beyond its mark.
    async fn count_unrouted_since(&self, last: &UnroutedScan) -> Result<u64>;

    /// Whether the mark can move, and over this many events are beyond it.
    async fn has_events_beyond(&self, mark: i64, events: usize) -> Result<bool>;

    /// Reads the new mark and the unrouted events at one moment. `None` if the routes' topics have changed.
    async fn scan_unrouted(&self, last: &UnroutedScan) -> Result<Option<UnroutedScan>>;

    /// An empty one, if there is none for the present routes.
    async fn last_unrouted_scan(&self) -> Result<UnroutedScan> {
        UnroutedScan::stored(self, ALL_PATTERNS).await
    }

    async fn count_unrouted(&self) -> Result<u64> {
        self.count_unrouted_since(&self.last_unrouted_scan().await?).await
    }

    /// Stores a new scan, if enough has been written since the last.
    async fn refresh_unrouted_scan(&self) -> Result<()> {
        let last = self.last_unrouted_scan().await?;
        if self.has_events_beyond(last.mark, SCAN_EVERY).await?
            && let Some(scan) = self.scan_unrouted(&last).await?
            && scan.unrouted.len() < MOST_UNROUTED
        {
            let insert = sql!(
                "INSERT INTO estorno.survey (mark, patterns, unrouted) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
                scan.mark,
                scan.patterns,
                to_json(&scan.unrouted)
            );
            self.transact(vec![sql!("DELETE FROM estorno.survey"), insert]).await?;
        }
        Ok(())
    }
}
