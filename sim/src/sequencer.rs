//! MySQL's cursor: sequencers that race each other, and writers that commit late or roll back.
//!
//! Each turn is one statement of `store/mysql/sequencer.rs`, or one moment of a writer's transaction.

use std::collections::{BTreeMap, BTreeSet};

use estorno_core::relay::Unseen;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::{scenario::Violation, world::Tally};

const TURNS: usize = 400;
/// Small, so that many reads are cut short.
const ROWS_AT_ONCE: usize = 3;

#[derive(Default)]
struct Database {
    last_seq: i64,
    /// Those that a dirty read sees.
    rows: BTreeSet<i64>,
    /// In the order of their commits.
    committed: Vec<i64>,
    /// For each number: how many events had committed when it was taken.
    earlier: BTreeMap<i64, usize>,
    running_inserts: usize,
    positions: Vec<i64>,
    gaps: Vec<(i64, i64)>,
    version: u64,
    tally: Tally,
}

#[derive(Default)]
struct Writer {
    /// A running insert has taken this number, and has yet to write its row.
    taken: Option<i64>,
    written: Vec<i64>,
}

#[derive(Default)]
enum Sequencer {
    #[default]
    Idle,
    Loaded(u64, Unseen),
    SawNoInsert(u64, Unseen),
    Examined(u64, Unseen),
    Selected(u64, Unseen, Vec<i64>),
}

impl Database {
    fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    fn write(&mut self, writer: &mut Writer, goes_on: bool, commits: bool) {
        if let Some(seq) = writer.taken.take() {
            self.rows.insert(seq);
            self.running_inserts -= 1;
            writer.written.push(seq);
        } else if goes_on {
            self.last_seq += 1;
            self.running_inserts += 1;
            self.earlier.insert(self.last_seq, self.committed.len());
            writer.taken = Some(self.last_seq);
        } else if commits {
            if writer.written.first().is_some_and(|first| self.positions.last() > Some(first)) {
                self.count("late commit");
            }
            self.committed.append(&mut writer.written);
        } else {
            for seq in writer.written.drain(..) {
                self.rows.remove(&seq);
                self.count("rollback");
            }
        }
    }

    fn advance(&mut self, sequencer: Sequencer) -> Sequencer {
        match sequencer {
            Sequencer::Idle => {
                let highest = self.positions.iter().copied().max().unwrap_or(0);
                Sequencer::Loaded(self.version, Unseen::new(self.gaps.clone(), highest))
            }
            Sequencer::Loaded(version, unseen) if self.running_inserts == 0 => {
                Sequencer::SawNoInsert(version, unseen)
            }
            Sequencer::Loaded(version, unseen) => Sequencer::Examined(version, unseen),
            Sequencer::SawNoInsert(version, unseen) => {
                let in_gaps = self.rows.range(..=unseen.highest).copied().filter(|seq| unseen.has(*seq));
                let mut taken = Vec::from_iter(in_gaps.take(ROWS_AT_ONCE));
                let examined = taken.get(ROWS_AT_ONCE - 1).copied().unwrap_or(i64::MAX);
                taken.retain(|seq| !self.positions.contains(seq));
                Sequencer::Examined(version, unseen.keeping(&taken, examined))
            }
            Sequencer::Examined(version, unseen) => {
                let visible = BTreeSet::from_iter(self.committed.iter().copied());
                let new = visible.into_iter().filter(|seq| unseen.has(*seq) && !self.positions.contains(seq));
                let seqs = Vec::from_iter(new.take(ROWS_AT_ONCE));
                Sequencer::Selected(version, unseen, seqs)
            }
            Sequencer::Selected(version, unseen, seqs) => {
                if version == self.version {
                    self.version += 1;
                    self.gaps = unseen.without(&seqs).gaps;
                    self.positions.extend(seqs);
                } else {
                    self.count("lost numbering");
                }
                Sequencer::Idle
            }
        }
    }

    fn broken_promise(&self) -> Option<String> {
        let position = |seq: &i64| self.positions.iter().position(|other| other == seq);
        if let Some(seq) = self.committed.iter().find(|seq| position(seq).is_none()) {
            return Some(format!("event {seq} never got a position"));
        }
        if self.positions.len() != self.committed.len() || !self.gaps.is_empty() {
            return Some(format!("the positions are {:?}, and the gaps {:?}", self.positions, self.gaps));
        }
        let overtook = |seq: &&i64| {
            self.committed[..self.earlier[seq]].iter().any(|earlier| position(earlier) > position(seq))
        };
        self.committed
            .iter()
            .find(overtook)
            .map(|seq| format!("event {seq} overtook one that committed before it"))
    }
}

pub fn run(seed: u64) -> Result<Tally, Violation> {
    let mut dice = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut database = Database::default();
    let mut writers: [Writer; 3] = Default::default();
    let mut sequencers: [Sequencer; 2] = Default::default();
    for _ in 0..TURNS {
        if dice.random_bool(0.4) {
            database.write(
                &mut writers[dice.random_range(0..3)],
                dice.random_bool(0.4),
                dice.random_bool(0.7),
            );
        } else {
            let sequencer = &mut sequencers[dice.random_range(0..2)];
            let crashes = dice.random_bool(0.03);
            *sequencer = if crashes { Sequencer::Idle } else { database.advance(std::mem::take(sequencer)) };
        }
    }
    for writer in &mut writers {
        database.write(writer, false, true);
        database.write(writer, false, true);
    }
    (0..TURNS).fold(Sequencer::Idle, |sequencer, _| database.advance(sequencer));
    match database.broken_promise() {
        Some(broken) => Err(Violation { seed, broken }),
        None => Ok(database.tally),
    }
}
