//! Reading an operator's replays beside the live events.
//!
//! A live event must not overtake a replay of its own key, or its consumer would end on the older state. So a live
//! page is withheld until the unread replays of its keys have been given out. Other replays come at their own pace.

use std::collections::{HashSet, VecDeque};

use estorno_core::{
    event::Event,
    relay::{Origin, Room, Unread},
};

use super::{Page, RouteSession, within_budget};
use crate::{
    Result,
    outbox::row_size,
    sql::{Param, Rows, sql},
};

const FOUND_AT_ONCE: usize = 50_000;
const GIVEN_AT_ONCE: usize = 2048;
const REMEMBERED_KEYS: usize = 20_000;

pub(super) struct Replays {
    /// `None` once every request has been read.
    read_up_to: Option<i64>,
    /// Given out, and not yet committed as finished.
    taken: HashSet<i64>,
    /// Those that have no unread replay.
    clear_keys: HashSet<String>,
    withheld: Option<Page>,
    /// For the withheld page: the replays to give out first, and how far they have been looked for.
    ahead: VecDeque<Unread>,
    searched_up_to: i64,
}

impl Default for Replays {
    fn default() -> Self {
        Self {
            read_up_to: Some(0),
            taken: HashSet::new(),
            clear_keys: HashSet::new(),
            withheld: None,
            ahead: VecDeque::new(),
            searched_up_to: 0,
        }
    }
}

impl Replays {
    pub fn look_again(&mut self) {
        *self = Self {
            taken: std::mem::take(&mut self.taken),
            withheld: self.withheld.take(),
            ..Self::default()
        };
    }

    pub fn finish(&mut self, seqs: &[i64]) {
        seqs.iter().for_each(|seq| _ = self.taken.remove(seq));
    }

    pub fn is_withholding(&self) -> bool {
        self.withheld.is_some()
    }

    pub fn withhold(&mut self, page: Page) {
        (self.withheld, self.searched_up_to) = (Some(page), 0);
    }

    pub fn drop_withheld(&mut self, discarded: &[i64]) {
        if let Some(page) = &mut self.withheld {
            page.events.retain(|(event, _)| !discarded.contains(&event.seq));
        }
    }
}

impl RouteSession {
    pub fn has_unread_replays(&self) -> bool {
        self.replays.read_up_to.is_some() && !self.replays.is_withholding()
    }

    /// While it is, live events must come from [`Self::read`].
    pub fn is_replaying(&self) -> bool {
        self.replays.read_up_to.is_some() || self.replays.is_withholding()
    }

    /// The next replays, the oldest first.
    pub async fn read_replays<M>(&mut self, room: Room) -> Result<Vec<(Event, Origin<M>)>> {
        let Some(after) = self.replays.read_up_to.filter(|_| self.has_unread_replays()) else {
            return Ok(Vec::new());
        };
        let size = row_size();
        let requests = sql!(
            "SELECT p.seq, coalesce((SELECT {size} FROM estorno.outbox o WHERE o.seq = p.seq), 0) FROM estorno.replays p
             WHERE p.route = $1 AND p.seq > $2 ORDER BY p.seq LIMIT $3",
            self.owner.route,
            after,
            room.events
        );
        let requests =
            self.store.0.read(requests).await?.decode(|row| Ok((row.take::<i64>()?, row.take()?)))?;
        let mut seqs = within_budget(requests, room.bytes);
        self.replays.read_up_to = seqs.last().copied();
        seqs.retain(|seq| self.replays.taken.insert(*seq));
        if seqs.is_empty() {
            return Ok(Vec::new());
        }
        Ok(self.events(&seqs).await?.into_iter().zip(seqs.into_iter().map(Origin::Replay)).collect())
    }

    /// The withheld page, or else some of the replays that must come before it.
    pub(super) async fn read_behind_replays(&mut self) -> Result<Page> {
        let (backend, replays) = (&*self.store.0, &mut self.replays);
        if let Some(read_up_to) =
            replays.read_up_to.filter(|_| replays.ahead.is_empty() && self.kind.is_none())
        {
            let keys = replays
                .withheld
                .iter()
                .flat_map(|page| &page.events)
                .filter_map(|(event, _)| event.key.clone());
            let keys = HashSet::<_>::from_iter(keys.filter(|key| !replays.clear_keys.contains(key)));
            let searched = replays.searched_up_to;
            let has_key = backend.is_in_hashed("o.key", "$2");
            // `+ 0` keeps the plan on the index of keys.
            let select = sql!(
                "SELECT o.key, o.seq FROM estorno.outbox o
                 WHERE EXISTS (SELECT 1 FROM estorno.replays WHERE route = $1) AND {has_key} AND o.seq + 0 > $3
                     AND (SELECT 1 FROM estorno.replays p WHERE p.route = $1 AND p.seq = o.seq) = 1
                 ORDER BY o.seq + 0 LIMIT {FOUND_AT_ONCE}",
                self.owner.route,
                Param::texts(&keys),
                read_up_to.max(replays.searched_up_to)
            );
            if !keys.is_empty() {
                replays.ahead =
                    backend.read(select).await?.decode(|row| Ok((row.take()?, row.take()?)))?.into();
            }
            match replays.ahead.back() {
                Some((_, last)) => replays.searched_up_to = *last,
                None if replays.clear_keys.len() < REMEMBERED_KEYS => replays.clear_keys.extend(keys),
                None => {}
            }
            replays.ahead.retain(|(_, seq)| !replays.taken.contains(seq));
            if replays.ahead.is_empty() && replays.searched_up_to > searched {
                return Ok(Page { has_more: true, ..Page::default() });
            }
        }
        if replays.ahead.is_empty() {
            return Ok(replays.withheld.take().unwrap_or_default());
        }
        let replays_ahead = Vec::from_iter(replays.ahead.drain(..replays.ahead.len().min(GIVEN_AT_ONCE)));
        replays.taken.extend(replays_ahead.iter().map(|(_, seq)| *seq));
        Ok(Page { replays_ahead, has_more: true, ..Page::default() })
    }
}
