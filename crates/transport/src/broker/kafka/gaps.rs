//! Notices what a group has missed. Where an offset is gone, the client goes on from the oldest one and says nothing.

use std::collections::{BTreeMap, BTreeSet};

use super::observer::{Extent, Partition};
use crate::broker::Places;

/// How far this member has read.
#[derive(Default)]
pub(super) struct Trail {
    pub next: BTreeMap<Partition, i64>,
    /// The first offset of each stretch that it was not given. Compaction and transactions leave those too.
    pub jumps: Vec<(Partition, i64)>,
    /// Messages that it has read and not acknowledged.
    pub open: usize,
}

fn name((topic, number): &Partition) -> String {
    format!("partition {number} of `{topic}`")
}

pub(super) fn removed(partition: &Partition, from: i64, first: i64) -> String {
    format!("Kafka removed the offsets {from} to {} in {} before they were read", first - 1, name(partition))
}

fn key((topic, number): &Partition) -> String {
    format!("{topic} {number}")
}

/// The group has lost its offset in some partition, or has one that the partition never reached.
pub(super) fn lost_position(extents: &BTreeMap<Partition, Extent>, places: &Places) -> Option<String> {
    let is_lost = |(partition, extent): &(&Partition, &Extent)| match extent.committed {
        Some(committed) => committed > extent.end,
        None => places.get::<bool>(&key(partition)).is_some(),
    };
    let (partition, _) = extents.iter().find(is_lost)?;
    Some(format!(
        "Kafka lost the group's place in {}, as when a topic is deleted and made again",
        name(partition)
    ))
}

pub(super) fn remember(extents: &BTreeMap<Partition, Extent>, places: &Places) {
    for (partition, extent) in extents {
        match extent.committed {
            Some(_) => places.set(&key(partition), true),
            None => places.remove(&key(partition)),
        }
    }
}

impl Trail {
    pub fn pass(&mut self, partition: &Partition, offset: i64) {
        let next = self.next.get(partition).copied().unwrap_or(offset);
        self.jumps.extend((offset > next).then(|| (partition.clone(), next)));
        self.next.insert(partition.clone(), next.max(offset + 1));
        self.open += 1;
    }

    /// Moves on to where the partitions and the group now are, and says what that skips.
    pub fn catch_up(
        &mut self,
        extents: &BTreeMap<Partition, Extent>,
        assigned: &BTreeSet<Partition>,
    ) -> Option<String> {
        let mut gap = None;
        for (partition, extent) in extents {
            let next = self.next.entry(partition.clone()).or_insert(extent.next());
            if extent.committed > Some(*next) {
                let is_anothers = !assigned.is_empty() && !assigned.contains(partition);
                gap = gap.or(is_anothers.then(|| {
                    format!("another member of the group has taken messages of {}", name(partition))
                }));
            } else if extent.first > *next {
                gap = gap.or(Some(removed(partition, *next, extent.first)));
            }
            *next = extent.next().max(*next);
        }
        gap
    }
}
