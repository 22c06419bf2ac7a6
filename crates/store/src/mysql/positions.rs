//! The table `positions`, in which one row stands for a run of events whose `seq`s and positions both follow each other.
//!
//! A run outlives its events, and a restore may give the numbers of the newest deleted ones out again. So a run above
//! the highest anchor is void: the sequencer drops it, and numbers whatever is there anew. Estorno's own deletes keep
//! the newest run that has events anchored, so only a delete by hand makes it repeat any.

use std::collections::HashSet;

use estorno_core::error::Result;

use super::database::MySql;
use crate::sql::{Connection, Statement, from_row, sql};

/// A run is within one block of this many `seq`s. The migration names it too.
pub(super) const BLOCK: i64 = 32;
/// SQL: the highest `seq` that has a position.
pub(super) const HIGHEST: &str = "coalesce((SELECT max(anchor) FROM estorno.positions), 0)";
/// SQL: some run is void.
pub(super) const HAS_VOID: &str = "coalesce((SELECT anchor IS NULL FROM estorno.positions FORCE INDEX (block) ORDER BY block DESC, first_seq DESC LIMIT 1), 0)";
/// The server tries a row against each range in turn, so a list is faster than many.
const MOST_RANGES: usize = 16;
const PURGED_AT_ONCE: usize = 512;
const VOID_AT_ONCE: usize = 8192;

struct Run {
    position: i64,
    first_seq: i64,
    last_seq: i64,
}

from_row!(Run { position, first_seq, last_seq });

/// SQL: the event `o` has a position, and it is at most `mark`.
pub(super) fn is_up_to(mark: &str) -> String {
    format!(
        "(o.seq <= {HIGHEST} AND EXISTS (SELECT 1 FROM estorno.positions n FORCE INDEX (block) WHERE n.block = o.seq DIV {BLOCK}
             AND o.seq BETWEEN n.first_seq AND n.last_seq AND n.position + o.seq - n.first_seq <= {mark}))"
    )
}

pub(super) fn has_a_position() -> String {
    is_up_to(&i64::MAX.to_string())
}

/// SQL: what follows `FROM` to give the events `o` beyond the position `mark`, with their runs as `later`.
pub(super) fn events_beyond(mark: &str) -> String {
    format!(
        "estorno.positions later FORCE INDEX (PRIMARY)
         STRAIGHT_JOIN json_table(concat('[0', repeat(',0', later.last_seq - later.first_seq), ']'), '$[*]' COLUMNS (nth FOR ORDINALITY)) its
         STRAIGHT_JOIN estorno.outbox o FORCE INDEX (PRIMARY) ON o.seq = later.first_seq + its.nth - 1
         WHERE later.position > {mark} - {BLOCK} AND later.position + its.nth - 1 > {mark} AND later.last_seq <= {HIGHEST}"
    )
}

/// SQL: the `seq` of the event `o` is one of these.
pub(super) fn is_among(seqs: impl IntoIterator<Item = i64>) -> String {
    let mut seqs = Vec::from_iter(seqs);
    seqs.sort_unstable();
    let ranges = Vec::from_iter(seqs.chunk_by(|a, b| a + 1 == *b));
    if ranges.len() > MOST_RANGES {
        return format!("o.seq IN ({})", Vec::from_iter(seqs.iter().map(i64::to_string)).join(","));
    }
    let ranges =
        ranges.iter().map(|range| format!("o.seq BETWEEN {} AND {}", range[0], range[range.len() - 1]));
    format!("({})", Vec::from_iter(ranges.chain(["false".to_owned()])).join(" OR "))
}

/// Gives these events, which are in order, the positions from `position` on.
pub(super) fn insert_runs(mut position: i64, seqs: &[i64]) -> Statement {
    let rows = seqs.chunk_by(|a, b| a + 1 == *b && a / BLOCK == b / BLOCK).map(|run| {
        let (first, last) = (run[0], run[run.len() - 1]);
        let row = format!("({position},{first},{last},{},{last})", first / BLOCK);
        position += last - first + 1;
        row
    });
    let rows = Vec::from_iter(rows).join(",");
    sql!("INSERT INTO estorno.positions (position, first_seq, last_seq, block, anchor) VALUES {rows}")
}

pub(super) fn delete_void_runs(highest: i64) -> Statement {
    sql!(
        "DELETE FROM estorno.positions WHERE block >= $1 AND first_seq > $2 LIMIT {VOID_AT_ONCE}",
        highest / BLOCK,
        highest
    )
}

impl MySql {
    /// The positions in this range, in order, each with its `seq`. Some of those events may be gone.
    pub async fn positions_in(&self, (first, last): (i64, i64)) -> Result<Vec<(i64, i64)>> {
        let select = sql!(
            "SELECT position, first_seq, last_seq FROM estorno.positions WHERE position > $1 AND position <= $2 ORDER BY position",
            first - BLOCK,
            last
        );
        let runs: Vec<Run> = self.read(select).await?.all()?;
        let events = runs.into_iter().flat_map(|run| (run.position..).zip(run.first_seq..=run.last_seq));
        Ok(events.filter(|(position, _)| (first..=last).contains(position)).collect())
    }

    /// Deletes those of these events for which `condition` holds, with `after` in the same commit. A range would wait
    /// for the application's open inserts in it.
    pub async fn delete_events(
        &self,
        seqs: &[i64],
        condition: &str,
        after: Option<Statement>,
    ) -> Result<usize> {
        let mut statements = vec![
            sql!("SELECT {HIGHEST} INTO @highest"),
            sql!("DELETE FROM estorno.outbox AS o FORCE INDEX (PRIMARY) WHERE o.seq = ANY ($1) AND {condition}", seqs),
            sql!(
                "SELECT (SELECT o.seq FROM estorno.outbox o FORCE INDEX (PRIMARY) WHERE o.seq <= @highest AND EXISTS (
                     SELECT 1 FROM estorno.positions n FORCE INDEX (block) WHERE n.block = o.seq DIV {BLOCK} AND o.seq BETWEEN n.first_seq AND n.last_seq)
                 ORDER BY o.seq DESC LIMIT 1) INTO @kept"
            ),
            sql!(
                "UPDATE estorno.positions FORCE INDEX (block) SET last_seq = @kept, anchor = @kept
                 WHERE block = @kept DIV {BLOCK} AND @kept BETWEEN first_seq AND last_seq AND anchor IS NULL"
            ),
        ];
        statements.extend(after);
        Ok(self.transact(statements).await?[1].count())
    }

    pub async fn purge_empty_runs(&self) -> Result<()> {
        let mut after = 0;
        loop {
            let select = sql!(
                "SELECT position, first_seq, last_seq FROM estorno.positions FORCE INDEX (anchor)
                 WHERE anchor IS NULL AND position > $1 ORDER BY position LIMIT {PURGED_AT_ONCE}",
                after
            );
            let runs: Vec<Run> = self.read(select).await?.all()?;
            let Some(last) = runs.last() else { return Ok(()) };
            after = last.position;
            let is_theirs = is_among(runs.iter().flat_map(|run| run.first_seq..=run.last_seq));
            let select = sql!("SELECT o.seq FROM estorno.outbox o FORCE INDEX (PRIMARY) WHERE {is_theirs}");
            let kept = HashSet::<i64>::from_iter(self.read(select).await?.values()?);
            let empty =
                runs.iter().filter(|run| !(run.first_seq..=run.last_seq).any(|seq| kept.contains(&seq)));
            let empty = Vec::from_iter(empty.map(|run| run.position));
            if !empty.is_empty() {
                self.write(sql!(
                    "DELETE FROM estorno.positions AS n FORCE INDEX (PRIMARY) WHERE position = ANY ($1)",
                    &empty[..]
                ))
                .await?;
            }
        }
    }
}
