//! Reading an operator's replays beside the live events.
//!
//! A live event must not overtake a replay of its own key, or its consumer would end on the older state. So a live
//! page is withheld until the unread replays of its keys have been given out. Other replays come at their own pace.

use std::collections::{BTreeSet, HashSet, VecDeque};

use super::{Page, Unread};

const GIVEN_AT_ONCE: usize = 2048;
const REMEMBERED_KEYS: usize = 20_000;

/// How far a feed has read its route's replays. A replay is named by its event's `seq`.
pub struct Replays<M> {
    read_up_to: i64,
    are_all_read: bool,
    /// Given out, and not yet committed as finished.
    taken: HashSet<i64>,
    /// The keys that have no unread replay.
    clear_keys: HashSet<String>,
    /// A page of live events that waits for the replays of its keys.
    withheld: Option<Page<M>>,
    /// For that page: the replays to give out first, and how far they have been looked for.
    ahead: VecDeque<Unread>,
    searched_up_to: i64,
}

/// A question for the database: which are the first replays of these keys beyond `after`?
pub struct ReplaySearch {
    pub keys: Vec<String>,
    pub after: i64,
}

impl<M> Default for Replays<M> {
    fn default() -> Self {
        Self {
            read_up_to: 0,
            are_all_read: false,
            taken: HashSet::new(),
            clear_keys: HashSet::new(),
            withheld: None,
            ahead: VecDeque::new(),
            searched_up_to: 0,
        }
    }
}

impl<M> Replays<M> {
    /// While this holds, no live event may reach the route except through [`Self::withhold`].
    pub fn is_active(&self) -> bool {
        !self.are_all_read || self.is_withholding()
    }

    pub fn is_withholding(&self) -> bool {
        self.withheld.is_some()
    }

    /// The `seq` after which to read the next replays. `None` if none should be read now.
    pub fn unread_after(&self) -> Option<i64> {
        (!self.are_all_read && !self.is_withholding()).then_some(self.read_up_to)
    }

    /// Takes the replays that came after [`Self::unread_after`], and returns those that the route does not have yet.
    pub fn take(&mut self, mut seqs: Vec<i64>) -> Vec<i64> {
        match seqs.last() {
            Some(&last) => self.read_up_to = last,
            None => self.are_all_read = true,
        }
        seqs.retain(|seq| self.taken.insert(*seq));
        seqs
    }

    /// For the replays that a checkpoint deletes.
    pub fn finish(&mut self, seqs: &[i64]) {
        seqs.iter().for_each(|seq| _ = self.taken.remove(seq));
    }

    /// After an operator's change there may be new replays anywhere, so they are read again from the start.
    pub fn restart(&mut self) {
        let Self { taken, withheld, .. } = std::mem::take(self);
        *self = Self { taken, withheld, ..Self::default() };
    }

    pub fn discard(&mut self, seqs: &[i64]) {
        if let Some(page) = &mut self.withheld {
            page.events.retain(|(event, _)| !seqs.contains(&event.seq));
        }
    }

    /// Keeps a live page until [`Self::release`] returns it.
    pub fn withhold(&mut self, page: Page<M>) {
        self.withheld = Some(page);
        self.searched_up_to = 0;
    }

    /// Ask this before each [`Self::release`]. If there is a search, give its result to [`Self::release_after`] instead.
    pub fn search(&self) -> Option<ReplaySearch> {
        let page = self.withheld.as_ref().filter(|_| !self.are_all_read && self.ahead.is_empty())?;
        let keys = page.events.iter().filter_map(|(event, _)| event.key.as_ref());
        let keys = BTreeSet::from_iter(keys.filter(|key| !self.clear_keys.contains(*key)));
        let after = self.read_up_to.max(self.searched_up_to);
        (!keys.is_empty()).then(|| ReplaySearch { keys: keys.into_iter().cloned().collect(), after })
    }

    /// `found` is in order of `seq`.
    pub fn release_after(&mut self, search: ReplaySearch, found: Vec<Unread>) -> Page<M> {
        let Some(&(_, last)) = found.last() else {
            if self.clear_keys.len() < REMEMBERED_KEYS {
                self.clear_keys.extend(search.keys);
            }
            return self.release();
        };
        self.searched_up_to = last;
        self.ahead = found.into_iter().filter(|(_, seq)| !self.taken.contains(seq)).collect();
        self.give_out()
    }

    /// The withheld page, or else some of the replays that must come before it.
    pub fn release(&mut self) -> Page<M> {
        if self.ahead.is_empty() { self.withheld.take().unwrap_or_default() } else { self.give_out() }
    }

    fn give_out(&mut self) -> Page<M> {
        let replays_ahead = Vec::from_iter(self.ahead.drain(..self.ahead.len().min(GIVEN_AT_ONCE)));
        self.taken.extend(replays_ahead.iter().map(|(_, seq)| *seq));
        Page { replays_ahead, has_more: true, ..Page::default() }
    }
}
