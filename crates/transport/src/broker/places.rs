//! What a route remembers of its place in a broker, in its own database. A broker that loses messages loses its record
//! of them too, so only this can show the gap.

use std::{collections::BTreeMap, str::FromStr, sync::Mutex};

use tokio::sync::watch;

pub struct Places {
    /// Starts each key, since another group has other places.
    group: String,
    known: Mutex<BTreeMap<String, String>>,
    /// One that the route has yet to store.
    gap: watch::Sender<Option<String>>,
}

impl Places {
    pub fn new(group: &str, known: BTreeMap<String, String>) -> Self {
        Self { group: group.to_owned(), known: known.into(), gap: watch::Sender::new(None) }
    }

    pub fn all(&self) -> BTreeMap<String, String> {
        self.known().clone()
    }

    /// The text may quote a secret.
    pub fn unstored_gap(&self) -> Option<String> {
        self.gap.borrow().clone()
    }

    pub fn note_gap_stored(&self) {
        self.gap.send_replace(None);
    }

    pub(super) fn get<T: FromStr>(&self, key: &str) -> Option<T> {
        self.known().get(&format!("{} {key}", self.group))?.parse().ok()
    }

    pub(super) fn set(&self, key: &str, place: impl ToString) {
        self.known().insert(format!("{} {key}", self.group), place.to_string());
    }

    pub(super) fn remove(&self, key: &str) {
        self.known().remove(&format!("{} {key}", self.group));
    }

    /// Returns once the gap is stored. Only then may the reader move past it, which leaves no trace in the broker.
    pub(super) async fn report_gap(&self, cause: String) {
        self.gap.send_modify(|gap| _ = gap.get_or_insert(cause));
        let _ = self.gap.subscribe().wait_for(Option::is_none).await;
    }

    fn known(&self) -> std::sync::MutexGuard<'_, BTreeMap<String, String>> {
        self.known.lock().expect("no panic holds this lock")
    }
}
