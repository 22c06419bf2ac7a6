//! The work of this node that keeps failing. The node publishes it, so that `status` can name each last error.

use std::{
    collections::BTreeMap,
    fmt::Display,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use estorno_core::{
    leases::{Trouble, is_saga_work},
    text::one_line,
};
use jiff::Timestamp;

/// Beyond this, a further saga's trouble is left out until one of these ends.
const SAGAS: usize = 32;
/// Most failures pass sooner, and are not worth a write.
const WORTH_TELLING: Duration = Duration::from_secs(1);
/// Between two failures of work that is tried again at once: a wait for a connection, and one for a statement.
const LONGEST_GAP: Duration = Duration::from_secs(35);

/// One thing that can fail and recover.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Subject {
    work: String,
    /// Tells apart the sagas of one name, or two loops of one job.
    part: String,
    /// The trouble ends here when this node no longer holds it.
    lease: Option<String>,
}

impl Subject {
    /// Work that is named like its lease.
    pub fn leased(lease: &str) -> Self {
        Self::new(lease, "", Some(lease))
    }

    pub fn new(work: &str, part: &str, lease: Option<&str>) -> Self {
        Self { work: work.to_owned(), part: part.to_owned(), lease: lease.map(str::to_owned) }
    }

    fn is_saga(&self) -> bool {
        is_saga_work(&self.work)
    }
}

/// With when it is forgotten, unless it fails again.
type Entry = (Trouble, Option<Instant>);

#[derive(Clone, Default)]
pub(crate) struct Troubles(Arc<Mutex<BTreeMap<Subject, Entry>>>);

impl Troubles {
    fn all(&self) -> MutexGuard<'_, BTreeMap<Subject, Entry>> {
        self.0.lock().expect("no panic holds this lock")
    }

    /// The error must hold no secret.
    pub fn fail(&self, subject: &Subject, error: impl Display) {
        let all = self.all();
        let is_crowded = subject.is_saga() && all.keys().filter(|known| known.is_saga()).count() >= SAGAS;
        let since = all.get(subject).map(|(known, _)| known.since);
        drop(all);
        if let Some(since) = since.or_else(|| (!is_crowded).then(Timestamp::now)) {
            self.fail_since(subject, since, error);
        }
    }

    pub fn fail_since(&self, subject: &Subject, since: Timestamp, error: impl Display) {
        let trouble = Trouble { work: subject.work.clone(), since, error: one_line(&error.to_string()) };
        self.all().insert(subject.clone(), (trouble, None));
    }

    /// For a failure after which the work may turn out to be done, so that nothing would mend it.
    pub fn fail_for_now(&self, subject: &Subject, error: impl Display) {
        self.fail(subject, error);
        self.all()
            .get_mut(subject)
            .into_iter()
            .for_each(|(_, end)| *end = Some(Instant::now() + LONGEST_GAP));
    }

    pub fn is_empty(&self) -> bool {
        self.all().is_empty()
    }

    pub fn mend(&self, subject: &Subject) {
        self.all().remove(subject);
    }

    pub fn note<T>(&self, subject: &Subject, result: &Result<T, impl Display>) {
        match result {
            Ok(_) => self.mend(subject),
            Err(error) => self.fail(subject, error),
        }
    }

    /// The oldest of each work.
    pub fn to_publish(&self, is_held: impl Fn(&str) -> bool) -> Vec<Trouble> {
        let mut all = self.all();
        all.retain(|subject, (_, end)| {
            subject.lease.as_deref().is_none_or(&is_held) && end.is_none_or(|end| Instant::now() < end)
        });
        let lasting = all
            .values()
            .map(|(trouble, _)| trouble)
            .filter(|trouble| trouble.since + WORTH_TELLING <= Timestamp::now());
        let mut troubles = Vec::from_iter(lasting.cloned());
        troubles.sort_by(|a, b| (&a.work, a.since).cmp(&(&b.work, b.since)));
        troubles.dedup_by(|later, first| later.work == first.work);
        troubles
    }
}
