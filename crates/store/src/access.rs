//! What a handle on the database is for, and how long it waits.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use estorno_core::text::stable_hash;

/// For a statement of a running node, and for a free connection.
pub const DEADLINE: Duration = Duration::from_secs(15);
/// For an operator's statement, which may read a whole table and is not tried again.
pub(crate) const LONGEST_DEADLINE: Duration = Duration::from_secs(600);
const REMEMBERED: usize = 1000;

/// A kind of work. Each keeps a connection that the others cannot take.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Share {
    Leases,
    Sagas,
    Proxy,
    /// All that reads or writes the outbox in order to deliver it.
    Routes,
    /// Retention, flows and operators.
    Upkeep,
}

pub(crate) const SHARES: usize = Share::Upkeep as usize + 1;

#[derive(Clone, Copy)]
pub struct Access {
    pub share: Share,
    pub deadline: Duration,
}

impl Default for Access {
    fn default() -> Self {
        Self { share: Share::Upkeep, deadline: LONGEST_DEADLINE }
    }
}

/// A statement that ran out of time gets twice as long on its next try, so one that is only slow ends at last.
#[derive(Default)]
pub(crate) struct Deadlines(Mutex<HashMap<u64, Duration>>);

impl Deadlines {
    fn extended(&self) -> MutexGuard<'_, HashMap<u64, Duration>> {
        self.0.lock().expect("no panic holds this lock")
    }

    pub fn of(&self, sql: &str, usual: Duration) -> Duration {
        let extended = self.extended();
        let own = if extended.is_empty() { None } else { extended.get(&stable_hash(sql.as_bytes())) };
        own.map_or(usual, |own| usual.max(*own))
    }

    pub fn extend(&self, sql: &str, missed: Duration) {
        let mut extended = self.extended();
        if extended.len() >= REMEMBERED {
            extended.clear();
        }
        extended.insert(stable_hash(sql.as_bytes()), LONGEST_DEADLINE.min(2 * missed));
    }

    pub fn reset(&self, sql: &str) {
        self.extended().remove(&stable_hash(sql.as_bytes()));
    }
}
