//! For a database that shows no snapshot: the values of `seq` under which an event may still appear without a position.

/// The sequencer's statement names every gap, so past this many it joins neighbours. That only makes it look at more rows.
const MOST_GAPS: usize = 512;

/// Both ends are included.
type Gap = (i64, i64);

#[derive(Debug, Clone, PartialEq)]
pub struct Unseen {
    /// In order, and below `highest`. Each was taken by a transaction that is open, or by one that rolled back.
    pub gaps: Vec<Gap>,
    /// The highest `seq` that has a position. All above it are unseen.
    pub highest: i64,
}

impl Unseen {
    /// `highest` falls when retention deletes the newest events. A restored database may then give their numbers out
    /// again, and those count as unseen.
    pub fn new(mut gaps: Vec<Gap>, highest: i64) -> Self {
        gaps.retain_mut(|(first, last)| {
            *last = highest.min(*last);
            first <= last
        });
        Self { gaps, highest }
    }

    pub fn has(&self, seq: i64) -> bool {
        let at = self.gaps.partition_point(|(_, last)| *last < seq);
        seq > self.highest || self.gaps.get(at).is_some_and(|(first, _)| *first <= seq)
    }

    /// Once these events, which are in order, have their positions.
    pub fn without(&self, numbered: &[i64]) -> Self {
        let highest = numbered.last().map_or(self.highest, |last| self.highest.max(*last));
        let mut numbered = numbered.iter().copied().peekable();
        let mut gaps = Vec::new();
        for (mut first, last) in self.gaps.iter().copied().chain([(self.highest + 1, highest)]) {
            while let Some(seq) = numbered.next_if(|seq| *seq <= last) {
                gaps.extend((first < seq).then_some((first, seq - 1)));
                first = first.max(seq + 1);
            }
            gaps.extend((first <= last).then_some((first, last)));
        }
        Self { gaps: bounded(gaps), highest }
    }

    /// Once it is proven that, of the gaps' numbers up to `examined`, only `taken` can still appear.
    pub fn keeping(&self, taken: &[i64], examined: i64) -> Self {
        let mut gaps: Vec<Gap> = Vec::new();
        for &seq in taken {
            match gaps.last_mut() {
                Some((_, last)) if *last + 1 == seq => *last = seq,
                _ => gaps.push((seq, seq)),
            }
        }
        let rest = self.gaps.iter().filter(|(_, last)| *last > examined);
        gaps.extend(rest.map(|&(first, last)| (first.max(examined + 1), last)));
        Self { gaps: bounded(gaps), highest: self.highest }
    }
}

/// Joins the gaps that are closest together, and no more than it must.
fn bounded(gaps: Vec<Gap>) -> Vec<Gap> {
    if gaps.len() <= MOST_GAPS {
        return gaps;
    }
    let distance = |at: usize| (gaps[at].0 - gaps[at - 1].1, at);
    let mut distances = Vec::from_iter((1..gaps.len()).map(distance));
    let (_, &mut farthest, _) = distances.select_nth_unstable(gaps.len() - MOST_GAPS - 1);
    let mut joined: Vec<Gap> = Vec::new();
    for (at, &gap) in gaps.iter().enumerate() {
        match joined.last_mut() {
            Some((_, end)) if distance(at) <= farthest => *end = gap.1,
            _ => joined.push(gap),
        }
    }
    joined
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

    use super::*;

    #[test]
    fn no_number_that_may_still_commit_is_given_up_and_the_gaps_stay_few() {
        for seed in 0..40 {
            let mut dice = Xoshiro256PlusPlus::seed_from_u64(seed);
            let mut unseen = Unseen::new(Vec::new(), 0);
            let mut open = BTreeSet::new();
            for round in 0..10 {
                open.extend(round * 2000 + 1..=(round + 1) * 2000);
                let mut ended = Vec::from_iter(open.extract_if(.., |_| dice.random_bool(0.7)));
                ended.retain(|_| dice.random_bool(0.6));
                unseen = unseen.without(&ended);
                if dice.random() {
                    let examined = dice.random_range(0..=unseen.highest);
                    unseen = unseen.keeping(&Vec::from_iter(open.range(..=examined).copied()), examined);
                }
                assert!(
                    open.iter().all(|seq| unseen.has(*seq)) && unseen.gaps.len() <= MOST_GAPS,
                    "seed {seed}"
                );
            }
            assert_eq!(unseen.keeping(&[], i64::MAX).gaps, []);
        }
    }
}
