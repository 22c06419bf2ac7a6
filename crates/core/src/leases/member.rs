//! One node's membership, and what it does about each lease. Times are on the node's own steady clock.

use std::{collections::BTreeMap, time::Duration};

use super::{Roster, Token, is_shard};

/// How often a node with company looks for leases that have come free.
const LOOK_GAP: Duration = Duration::from_millis(250);
const LONE_LOOK_GAP: Duration = Duration::from_secs(1);
const DRAIN_LOOK_GAP: Duration = Duration::from_millis(25);
/// A shard starts no call while it drains, and cutting a call short would put its step in doubt. So one with a call
/// longer than the default timeout goes back to work after this, and tries again after a rest.
const SHARD_PATIENCE: Duration = Duration::from_secs(12);
const SHARD_REST: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Move {
    Acquire(String),
    Release(String, Token),
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Open {
        stays_until: Duration,
    },
    Draining {
        since: Duration,
    },
    /// A release may still commit, so the lease is never used again.
    Released,
}

pub struct Member {
    lease: Duration,
    /// The id under which it has joined, and when it last asked to stay.
    joined: Option<(String, Duration)>,
    held: BTreeMap<String, (Token, Phase)>,
    has_company: bool,
}

impl Member {
    pub fn new(lease: Duration) -> Self {
        Self { lease, joined: None, held: BTreeMap::new(), has_company: false }
    }

    fn look_gap(&self) -> Duration {
        LOOK_GAP.min(self.lease / 10)
    }

    /// How long a renewal lasts. The rest of `lease` is for the others to notice.
    pub fn term(&self) -> Duration {
        self.lease - self.look_gap()
    }

    pub fn id(&self) -> Option<&str> {
        self.joined.as_ref().map(|(id, _)| id.as_str())
    }

    pub fn must_renew(&self, now: Duration) -> bool {
        self.joined.as_ref().is_none_or(|(_, asked)| now >= *asked + self.lease / 4)
    }

    /// `asked` is from before the statement was sent.
    pub fn renewed(&mut self, id: String, asked: Duration) {
        self.joined = Some((id, asked));
    }

    /// It must drop its work, and join under a new id.
    pub fn expired(&mut self) {
        *self = Self::new(self.lease);
    }

    /// No other node can have taken over before this.
    pub fn trusted_until(&self) -> Duration {
        self.joined.as_ref().map_or(Duration::ZERO, |(_, asked)| *asked + self.term())
    }

    /// Each lease, and whether new work may begin under it.
    pub fn held(&self) -> impl Iterator<Item = (&String, Token, bool)> {
        self.held.iter().map(|(name, &(token, phase))| (name, token, matches!(phase, Phase::Open { .. })))
    }

    /// How long to wait before the next review.
    pub fn rest(&self) -> Duration {
        match self.held().all(|(.., is_open)| is_open) {
            false => DRAIN_LOOK_GAP,
            true if self.has_company => self.look_gap(),
            true => LONE_LOOK_GAP.min(self.lease / 4),
        }
    }

    /// Tell the loops of [`Self::held`] before making the moves. A move's outcome shows in a later roster.
    pub fn review(&mut self, roster: &Roster, now: Duration, is_idle: impl Fn(&str) -> bool) -> Vec<Move> {
        let Some((id, _)) = &self.joined else { return Vec::new() };
        let shares = roster.shares();
        let earlier = std::mem::take(&mut self.held);
        let mut moves = Vec::new();
        self.has_company = roster.nodes.len() > 1;
        for (name, holder) in roster.holders.iter().filter(|(_, holder)| holder.node == *id) {
            let is_offered = roster.nodes.get(id).is_some_and(|offer| offer.leases.contains_key(name));
            let is_ours = shares.get(name.as_str()) == Some(&id.as_str());
            let known = earlier.get(name).filter(|(token, _)| *token == holder.token);
            let phase = match known.map_or(Phase::Open { stays_until: now }, |(_, phase)| *phase) {
                Phase::Open { stays_until } if !is_offered || (!is_ours && now >= stays_until) => {
                    Phase::Draining { since: now }
                }
                Phase::Draining { .. } if is_ours => Phase::Open { stays_until: now },
                Phase::Draining { .. } if is_idle(name) => Phase::Released,
                Phase::Draining { since }
                    if is_offered && is_shard(name) && now >= since + SHARD_PATIENCE =>
                {
                    Phase::Open { stays_until: now + SHARD_REST }
                }
                phase => phase,
            };
            moves.extend((phase == Phase::Released).then(|| Move::Release(name.clone(), holder.token)));
            self.held.insert(name.clone(), (holder.token, phase));
        }
        let free = shares.iter().filter(|(name, node)| *node == id && !roster.holders.contains_key(**name));
        moves.extend(free.map(|(name, _)| Move::Acquire((*name).to_owned())));
        moves
    }
}
