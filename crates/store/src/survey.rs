//! Finds the events that no route matches, without reading the whole outbox each time.
//!
//! The outbox has no index on `topic`, which every writer would pay for. So the older events are read once, and what
//! was found holds until a route's topics change.

use crate::{
    Result, Store,
    sql::{Param, Row, Rows, Statement, sql, to_json},
};

/// A survey is worth its write once this many events have come since the last.
const STEP: usize = 20_000;
/// Unrouted events are counted up to this.
const MOST_UNROUTED: usize = 100_000;
const PATTERNS: &str =
    "(SELECT coalesce(string_agg(CAST(patterns AS text), '' ORDER BY id), '') FROM estorno.routes)";

#[derive(Default)]
pub(crate) struct Survey {
    patterns: String,
    mark: i64,
    unrouted: Vec<i64>,
}

impl Store {
    /// An empty one, if there is none for the present routes.
    pub(crate) async fn last_survey(&self) -> Result<Survey> {
        let select = sql!(
            "SELECT now.patterns, coalesce(s.mark, 0), coalesce(s.unrouted, '[]')
             FROM (SELECT {PATTERNS} AS patterns) now LEFT JOIN estorno.survey s ON s.patterns = now.patterns"
        );
        let mut row = self.0.read(select).await?.one()?;
        Ok(Survey { patterns: row.take()?, mark: row.take()?, unrouted: row.take_json()? })
    }

    /// SQL: no route matches the event `o`.
    pub(crate) fn is_unrouted(&self, survey: &Survey, statement: &mut Statement) -> String {
        let known = self.0.is_in("o.seq", &statement.bind(Param::ints(survey.unrouted.iter().copied())));
        format!("({known} OR {}) AND NOT {}", self.0.is_after(&statement.bind(survey.mark)), self.routed())
    }

    fn some_unrouted(&self, survey: &Survey, statement: &mut Statement) -> String {
        format!(
            "(SELECT o.seq FROM estorno.outbox o WHERE {} LIMIT {MOST_UNROUTED})",
            self.is_unrouted(survey, statement)
        )
    }

    pub async fn count_unrouted(&self) -> Result<u64> {
        let mut count = sql!("");
        let unrouted = self.some_unrouted(&self.last_survey().await?, &mut count);
        count.sql = format!("SELECT count(*) FROM {unrouted} unrouted");
        self.0.read(count).await?.one()?.take()
    }

    /// Brings the survey up to date, if enough has been written since the last.
    pub async fn survey_outbox(&self) -> Result<()> {
        let (last, end, is_new) = (self.last_survey().await?, self.0.settled_end(), self.0.is_after("$1"));
        let is_due = sql!(
            "SELECT 1 WHERE {end} > $1 AND EXISTS (SELECT 1 FROM estorno.outbox o WHERE {is_new} LIMIT 1 OFFSET {STEP})",
            last.mark
        );
        if self.0.read(is_due).await?.is_empty() {
            return Ok(());
        }
        // One statement, so that the mark, the patterns and the events are of one moment.
        let mut select = sql!("", last.patterns.as_str());
        let unrouted = self.some_unrouted(&last, &mut select);
        select.sql = format!(
            "SELECT {end}, true WHERE {PATTERNS} = $1 UNION ALL SELECT seq, false FROM {unrouted} unrouted"
        );
        let rows: Vec<(Option<i64>, bool)> =
            self.0.read(select).await?.decode(|row: &mut Row| Ok((row.take()?, row.take()?)))?;
        let numbers = |wanted| {
            Vec::from_iter(rows.iter().filter(|(_, is_mark)| *is_mark == wanted).filter_map(|row| row.0))
        };
        let (Some(mark), unrouted) = (numbers(true).pop(), numbers(false)) else { return Ok(()) };
        if unrouted.len() < MOST_UNROUTED {
            let insert = sql!(
                "INSERT INTO estorno.survey (mark, patterns, unrouted) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
                mark,
                last.patterns,
                to_json(&unrouted)
            );
            self.0.transact(vec![sql!("DELETE FROM estorno.survey"), insert]).await?;
        }
        Ok(())
    }
}
