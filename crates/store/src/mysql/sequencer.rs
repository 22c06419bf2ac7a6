//! Gives committed events consecutive positions, in the table `positions`.
//!
//! An event's `seq` is taken at its insert, so a lower one may commit later. The sequencer remembers each `seq` that it
//! has not seen, and looks for those and for new events in one statement. So if one transaction committed before
//! another wrote, its events get the earlier positions.
//!
//! Whoever polls does the numbering. Its commit applies only on the version of the sequencer's row that it read.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use estorno_core::{
    error::{Kind, Result},
    relay::Unseen,
};

use super::{
    conditions::{is_in_a_gap, is_unnumbered},
    database::MySql,
    positions::{HAS_VOID, HIGHEST, delete_void_runs, has_a_position, insert_runs},
};
use crate::{
    error::stale,
    sql::{Connection, FromRow, Row, Statement, sql, to_json},
};

const NUMBERED_AT_ONCE: usize = 8192;
const EXAMINED_AT_ONCE: usize = 50_000;
/// Gaps are examined this often, and in each round once there are many.
const EXAMINE_EVERY: Duration = Duration::from_secs(1);
const MANY_GAPS: usize = 64;

pub(super) struct Sequencer {
    version: i64,
    pub last_position: i64,
    pub unseen: Unseen,
    /// The highest `seq` that has committed.
    newest: i64,
    pub has_void: bool,
}

impl Sequencer {
    /// SQL: what is read of the sequencer's row `s`.
    pub fn columns() -> String {
        format!(
            "s.version AS sequencer_version, s.last_position AS numbered, s.gaps, {HIGHEST} AS highest, {HAS_VOID} AS has_void,
             coalesce((SELECT max(seq) FROM estorno.outbox), 0) AS newest"
        )
    }

    /// Fails as stale if the sequencer's row has changed since it was read.
    fn store(&self, last_position: i64, unseen: &Unseen) -> Statement {
        sql!("UPDATE estorno.sequencer SET version = version + 1, last_position = $2, gaps = $3 WHERE version = $1", self.version, last_position, to_json(&unseen.gaps)).required()
    }
}

impl FromRow for Sequencer {
    fn from_row(row: &mut Row) -> Result<Self> {
        Ok(Self {
            version: row.get("sequencer_version")?,
            last_position: row.get("numbered")?,
            unseen: Unseen::new(row.json("gaps")?, row.get("highest")?),
            newest: row.get("newest")?,
            has_void: row.get("has_void")?,
        })
    }
}

impl MySql {
    pub async fn sequencer(&self) -> Result<Sequencer> {
        let columns = Sequencer::columns();
        self.read(sql!("SELECT {columns} FROM estorno.sequencer s")).await?.only()
    }

    /// Numbers the next events. If there are any, it commits `beside` with their positions, and returns the last of
    /// those. It fails as stale if another process has numbered them first, or if it had to drop void runs.
    pub async fn number_next(
        &self,
        sequencer: &Sequencer,
        beside: Option<Statement>,
        examined_at: &mut Option<Instant>,
    ) -> Result<Option<i64>> {
        let mut unseen = sequencer.unseen.clone();
        if sequencer.has_void {
            self.transact(vec![
                sequencer.store(sequencer.last_position, &unseen),
                delete_void_runs(unseen.highest),
            ])
            .await?;
            return Err(stale());
        }
        let is_due =
            unseen.gaps.len() >= MANY_GAPS || examined_at.is_none_or(|at| at.elapsed() >= EXAMINE_EVERY);
        if is_due && !unseen.gaps.is_empty() {
            *examined_at = Some(Instant::now());
            unseen = self.without_rollbacks(unseen).await?;
        }
        let mut seqs: Vec<i64> = Vec::new();
        if sequencer.newest > unseen.highest || !unseen.gaps.is_empty() {
            let is_unnumbered = is_unnumbered(&unseen);
            let select = sql!(
                "SELECT o.seq FROM estorno.outbox o FORCE INDEX (PRIMARY) WHERE {is_unnumbered} ORDER BY o.seq LIMIT {NUMBERED_AT_ONCE}"
            );
            seqs = self.read(select).await?.values()?;
        }
        let unseen = unseen.without(&seqs);
        if seqs.is_empty() && unseen == sequencer.unseen {
            return Ok(None);
        }
        let last = sequencer.last_position + seqs.len() as i64;
        let mut statements = Vec::from_iter(beside.filter(|_| !seqs.is_empty()));
        statements.push(sequencer.store(last, &unseen));
        statements.extend((!seqs.is_empty()).then(|| insert_runs(sequencer.last_position + 1, &seqs)));
        self.transact(statements).await?;
        Ok((!seqs.is_empty()).then_some(last))
    }

    /// Returns once every event that had committed at the call has a position.
    pub async fn number_all(&self) -> Result<()> {
        let mut examined_at = self.numbering.lock().await;
        loop {
            let sequencer = self.sequencer().await?;
            match self.number_next(&sequencer, None, &mut examined_at).await {
                Ok(last)
                    if last.is_none_or(|last| last - sequencer.last_position < NUMBERED_AT_ONCE as i64) =>
                {
                    return Ok(());
                }
                Err(error) if !error.is(Kind::Stale) => return Err(error),
                _ => {}
            }
        }
    }

    /// Gives up the numbers that are proven to have rolled back.
    ///
    /// Neither time nor a dirty read is proof, since a running statement may have taken a number and not yet written
    /// its row. But `SHOW OPEN TABLES` counts the statements that have the table open. If there is none, every number
    /// in a gap has its row by now or never will, and a dirty read then tells which. This takes no lock.
    async fn without_rollbacks(&self, unseen: Unseen) -> Result<Unseen> {
        let in_use = sql!("SHOW OPEN TABLES WHERE `Database` = database() AND `Table` = 'estorno_outbox'");
        let in_use = self.read(in_use).await?.decode(|row| row.get::<i64>("In_use"))?;
        if in_use != [0] {
            return Ok(unseen);
        }
        let is_in_a_gap = is_in_a_gap(&unseen, "seq");
        let first = format!("{is_in_a_gap} ORDER BY seq LIMIT {EXAMINED_AT_ONCE}");
        let has_a_position = has_a_position();
        let statements = [
            sql!("SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED"),
            sql!("SELECT seq FROM estorno.outbox FORCE INDEX (PRIMARY) WHERE {first}"),
            // This one is not dirty, since another process's numbering may yet roll back.
            sql!("SELECT seq FROM estorno.outbox o FORCE INDEX (PRIMARY) WHERE {has_a_position} AND {first}"),
        ];
        let mut results = self.client.run(&statements, false).await?;
        let numbered = HashSet::<i64>::from_iter(results.remove(2).values()?);
        let mut taken: Vec<i64> = results.remove(1).values()?;
        let examined = taken.get(EXAMINED_AT_ONCE - 1).copied().unwrap_or(i64::MAX);
        taken.retain(|seq| !numbered.contains(seq));
        Ok(unseen.keeping(&taken, examined))
    }
}
