//! What a node's loops see of its leases.

use std::{
    collections::{HashMap, HashSet},
    time::Instant,
};

use estorno_core::leases::{Member, Roster, Token};
use tokio::sync::watch;
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

#[derive(Clone, Default)]
pub(crate) struct Leases(watch::Sender<Held>);

#[derive(Default)]
struct Held {
    leases: HashMap<String, Lease>,
    /// Without this node.
    others: Roster,
    node: Option<String>,
    /// No other node can have taken over before this. `None` until the node has started.
    trusted_until: Option<Instant>,
}

struct Lease {
    token: Token,
    closing: CancellationToken,
    holds: TaskTracker,
}

/// Work under a lease. The node does not hand the lease over until every hold is dropped.
pub(crate) struct Hold {
    pub token: Token,
    /// The node is stopping, or the lease is lost or due to another node. Begin nothing, commit, and drop the hold.
    pub closing: CancellationToken,
    _counted: TaskTrackerToken,
}

impl Held {
    fn token(&self, name: &str) -> Option<Token> {
        self.leases.get(name).map(|lease| lease.token)
    }

    fn try_hold(&self, name: &str) -> Option<Hold> {
        let lease = self.leases.get(name).filter(|lease| !lease.closing.is_cancelled())?;
        Some(Hold { token: lease.token, closing: lease.closing.clone(), _counted: lease.holds.token() })
    }
}

impl Leases {
    pub fn has_started(&self) -> bool {
        self.0.borrow().trusted_until.is_some()
    }

    /// The start of every id under which this node joins, while it is a member.
    pub fn node(&self) -> Option<String> {
        self.0.borrow().node.clone()
    }

    pub fn token(&self, name: &str) -> Option<Token> {
        self.0.borrow().token(name)
    }

    /// The leases of the working nodes that have all these abilities. `None` if there is no such node.
    pub fn of_other_nodes_with(&self, abilities: &[String]) -> Option<HashSet<String>> {
        let roster = &self.0.borrow().others;
        let able = roster.nodes.iter().filter(|(_, offer)| {
            !offer.leases.is_empty() && abilities.iter().all(|ability| offer.abilities.contains(ability))
        });
        let leases: Vec<_> = able.map(|(node, _)| roster.leases_of(node).cloned()).collect();
        (!leases.is_empty()).then(|| leases.into_iter().flatten().collect())
    }

    pub fn try_hold(&self, name: &str) -> Option<Hold> {
        self.0.borrow().try_hold(name)
    }

    pub async fn hold(&self, name: &str) -> Hold {
        self.wait_for(|held| held.try_hold(name)).await
    }

    pub async fn lost(&self, name: &str, token: Token) {
        self.wait_for(|held| (held.token(name) != Some(token)).then_some(())).await;
    }

    /// Whether the lease is still held. After a freeze or an outage, it waits for a renewal to tell.
    pub async fn confirm(&self, name: &str, token: Token) -> bool {
        self.wait_for(|held| match held.token(name) == Some(token) {
            true => (held.trusted_until > Some(Instant::now())).then_some(true),
            false => Some(false),
        })
        .await
    }

    async fn wait_for<T>(&self, answer: impl Fn(&Held) -> Option<T>) -> T {
        let mut changes = self.0.subscribe();
        loop {
            if let Some(answer) = answer(&changes.borrow_and_update()) {
                return answer;
            }
            changes.changed().await.expect("self is the sender");
        }
    }

    pub fn is_idle(&self, name: &str) -> bool {
        self.0.borrow().leases.get(name).is_none_or(|lease| lease.holds.is_empty())
    }

    /// Makes the loops follow what `member` has decided. Its clock began at `epoch`.
    pub fn publish(&self, member: &Member, mut roster: Roster, epoch: Instant, stop: &CancellationToken) {
        self.0.send_modify(|held| {
            let mut earlier = std::mem::take(&mut held.leases);
            for (name, token, is_open) in member.held() {
                let same =
                    earlier.get(name).is_some_and(|lease| lease.token == token).then(|| earlier.remove(name));
                let new = || Lease { token, closing: stop.child_token(), holds: TaskTracker::new() };
                let mut lease = same.flatten().unwrap_or_else(new);
                if !is_open {
                    lease.closing.cancel();
                } else if lease.closing.is_cancelled() {
                    lease.closing = stop.child_token();
                }
                held.leases.insert(name.clone(), lease);
            }
            earlier.values().for_each(|lost| lost.closing.cancel());
            roster.nodes.retain(|id, _| Some(id.as_str()) != member.id());
            held.others = roster;
            held.node = member.id().and_then(|id| id.split('/').next()).map(str::to_owned);
            held.trusted_until = Some(epoch + member.trusted_until());
        });
    }
}
