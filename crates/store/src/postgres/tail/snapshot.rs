//! Postgres's `pg_snapshot`: the transactions that had ended at one moment.

use crate::sql::{Cell, FromCell};

#[derive(Debug, Clone, PartialEq)]
pub struct Snapshot {
    text: String,
    /// No transaction from this one on had ended.
    end: u64,
    running: Vec<u64>,
}

impl Snapshot {
    pub fn parse(text: &str) -> Option<Self> {
        let (end, running) = text.split_once(':')?.1.split_once(':')?;
        let running = running.split_terminator(',').map(|id| id.parse().ok()).collect::<Option<_>>()?;
        Some(Self { text: text.to_owned(), end: end.parse().ok()?, running })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn sees(&self, transaction: u64) -> bool {
        transaction < self.end && self.running.binary_search(&transaction).is_err()
    }

    /// It sees all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        self.end >= other.end && !self.running.iter().any(|&transaction| other.sees(transaction))
    }

    /// The WAL has only the low 32 bits of an id. Postgres keeps every id in use within 2^31 of the newest.
    pub fn widen(&self, low: u32) -> u64 {
        self.end.wrapping_add_signed((low.wrapping_sub(self.end as u32) as i32).into())
    }
}

impl FromCell for Snapshot {
    fn from_cell(cell: Cell) -> Option<Self> {
        Self::parse(&String::from_cell(cell)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_snapshot_covers_an_earlier_one_even_with_the_same_end() {
        let [earlier, later] = ["10:20:10,14", "14:20:14"].map(|text| Snapshot::parse(text).unwrap());
        assert_eq!([9, 10, 14, 19, 20].map(|id| later.sees(id)), [true, true, false, true, false]);
        assert!(later.covers(&earlier) && later.covers(&later) && !earlier.covers(&later));
    }

    #[test]
    fn an_id_is_widened_across_a_wraparound() {
        let now = Snapshot::parse("4294967300:4294967300:").unwrap();
        assert_eq!([u32::MAX, 3, 9].map(|low| now.widen(low)), [(1 << 32) - 1, (1 << 32) + 3, (1 << 32) + 9]);
    }
}
