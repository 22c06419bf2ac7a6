//! What a handle on the database is for, and how long it waits.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard},
    time::{Duration, Instant},
};

use estorno_core::{error::Result, text::stable_hash};

use crate::error::unavailable;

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

    /// Fails unless `job`, which runs `sql`, ends in time.
    pub async fn limit<T>(&self, sql: &str, usual: Duration, job: impl Future<Output = T>) -> Result<T> {
        let deadline = self.of(sql, usual);
        let started = Instant::now();
        let Ok(outcome) = tokio::time::timeout(deadline, job).await else {
            self.extend(sql, deadline);
            return Err(unavailable(format!(
                "no answer within {deadline:.0?}: a lock may be in the way, or the connection has gone silent"
            )));
        };
        if deadline > usual && started.elapsed() < usual / 2 {
            self.extended().remove(&stable_hash(sql.as_bytes()));
        }
        Ok(outcome)
    }

    fn extend(&self, sql: &str, missed: Duration) {
        let mut extended = self.extended();
        if extended.len() >= REMEMBERED {
            extended.clear();
        }
        extended.insert(stable_hash(sql.as_bytes()), LONGEST_DEADLINE.min(2 * missed));
    }
}
