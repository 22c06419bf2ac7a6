//! Where each lane waits. The queues take turns, so that no kind of work holds up another.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap, HashSet, VecDeque},
};

use jiff::Timestamp;

use super::LaneId;

/// Where an attempt comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Queue {
    OldestUntried,
    NewestUntried,
    Replays,
    /// The first event has failed, and that may have been the destination's fault. The lane with the fewest tries
    /// goes first, and then the newest. So a healthy key that failed once is soon tried again.
    Doubted,
    /// The same lanes, by how long they have waited. Without it, new failing keys could keep an older key waiting for ever.
    OldestDoubted,
    Blamed,
}

impl Queue {
    pub fn is_retry(self) -> bool {
        matches!(self, Self::Doubted | Self::OldestDoubted | Self::Blamed)
    }
}

/// A lane is in at most one of these.
#[derive(Default)]
pub(super) struct Queues {
    /// Each with the time at which it joined.
    pub untried: VecDeque<(LaneId, Timestamp)>,
    pub replays: VecDeque<LaneId>,
    /// Each has every doubted lane, with its tries and the time at which it joined.
    doubted: BTreeSet<(Reverse<u32>, Timestamp, LaneId)>,
    doubted_by_age: BTreeSet<(Timestamp, Reverse<u32>, LaneId)>,
    pub blamed: VecDeque<LaneId>,
    pub sleeping: BinaryHeap<Reverse<(Timestamp, LaneId)>>,
    pub to_load: VecDeque<LaneId>,
    /// They have their turn and wait only for their first event, or may end an outage.
    pub to_load_at_once: Vec<LaneId>,
    /// They have their turn and their first event.
    pub ready: VecDeque<LaneId>,
}

impl Queues {
    pub fn has(&self, queue: Queue) -> bool {
        match queue {
            Queue::OldestUntried | Queue::NewestUntried => !self.untried.is_empty(),
            Queue::Replays => !self.replays.is_empty(),
            Queue::Doubted | Queue::OldestDoubted => !self.doubted.is_empty(),
            Queue::Blamed => !self.blamed.is_empty(),
        }
    }

    pub fn pop(&mut self, queue: Queue) -> Option<LaneId> {
        match queue {
            Queue::OldestUntried => self.untried.pop_front().map(|(lane, _)| lane),
            Queue::NewestUntried => self.untried.pop_back().map(|(lane, _)| lane),
            Queue::Replays => self.replays.pop_front(),
            Queue::Doubted => self.doubted.pop_last().map(|(tries, since, lane)| {
                self.doubted_by_age.remove(&(since, tries, lane));
                lane
            }),
            Queue::OldestDoubted => self.doubted_by_age.pop_first().map(|(since, tries, lane)| {
                self.doubted.remove(&(tries, since, lane));
                lane
            }),
            Queue::Blamed => self.blamed.pop_front(),
        }
    }

    pub fn push_doubted(&mut self, lane: LaneId, tries: u32, now: Timestamp) {
        self.doubted.insert((Reverse(tries), now, lane));
        self.doubted_by_age.insert((now, Reverse(tries), lane));
    }

    pub fn count_untried(&self) -> usize {
        self.untried.len() + self.replays.len()
    }

    pub fn remove(&mut self, lanes: &HashSet<LaneId>) {
        let stays = |lane: &LaneId| !lanes.contains(lane);
        self.untried.retain(|(lane, _)| stays(lane));
        self.doubted.retain(|(.., lane)| stays(lane));
        self.doubted_by_age.retain(|(.., lane)| stays(lane));
        self.sleeping.retain(|Reverse((_, lane))| stays(lane));
        self.to_load_at_once.retain(stays);
        for queue in [&mut self.replays, &mut self.blamed, &mut self.to_load, &mut self.ready] {
            queue.retain(stays);
        }
    }
}
