//! This node's membership, and the leases that it holds.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use estorno_store::{Result, Store, Token};
use tokio::sync::watch;

use crate::{DATABASE_PAUSE, throttle::Throttle};

/// How often a node looks for leases that another has let go.
const STANDBY_POLL: Duration = Duration::from_millis(250);

/// What the node's loops see of its leases.
#[derive(Clone, Default)]
pub(crate) struct Leases(watch::Sender<Held>);

#[derive(Default)]
struct Held {
    tokens: HashMap<String, Token>,
    node: Option<String>,
    /// No other node can have taken over before this. `None` until the node has started.
    trusted_until: Option<Instant>,
}

impl Leases {
    pub fn has_started(&self) -> bool {
        self.0.borrow().trusted_until.is_some()
    }

    /// The start of every id under which this node joins, while it is a member.
    pub fn node(&self) -> Option<String> {
        self.0.borrow().node.clone()
    }

    pub fn get(&self, name: &str) -> Option<Token> {
        self.0.borrow().tokens.get(name).copied()
    }

    pub async fn acquired(&self, name: &str) -> Token {
        self.wait_for(|held| held.tokens.get(name).copied()).await
    }

    pub async fn lost(&self, name: &str, token: Token) {
        self.wait_for(|held| (held.tokens.get(name) != Some(&token)).then_some(())).await;
    }

    /// Whether the lease is still held. After a freeze or an outage, it waits for a renewal to tell.
    pub async fn confirm(&self, name: &str, token: Token) -> bool {
        self.wait_for(|held| match held.tokens.get(name) == Some(&token) {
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
}

pub(crate) struct Node {
    store: Store,
    leases: Leases,
    wanted: Vec<String>,
    lease: Duration,
    /// Outlasts a lost lease, as the proxy's requests do.
    process: String,
    /// The id under which it has joined, and when it last asked to stay.
    member: Option<(String, Instant)>,
}

impl Node {
    pub fn new(store: Store, leases: Leases, wanted: Vec<String>, lease: Duration) -> Self {
        Self { store, leases, wanted, lease, process: uuid::Uuid::new_v4().to_string(), member: None }
    }

    /// Joins, or renews the membership if that is due. An expired node joins as a new one.
    pub async fn join(&mut self) -> Result<(String, Instant)> {
        let asked = Instant::now();
        if let Some((id, renewed)) = &mut self.member {
            if renewed.elapsed() < self.lease / 4 {
                return Ok((id.clone(), *renewed));
            }
            if self.store.renew(id, self.lease).await? {
                *renewed = asked;
                return Ok((id.clone(), asked));
            }
            tracing::warn!("this node's lease ran out; it drops its work and joins again");
            self.member = None;
            self.leases.0.send_modify(|held| (held.tokens, held.node) = (HashMap::new(), None));
        }
        let id = format!("{}/{}", self.process, uuid::Uuid::new_v4());
        self.store.join(&id, self.lease).await?;
        Ok(self.member.insert((id, asked)).clone())
    }

    /// Takes every wanted lease that is free, and publishes what the node holds.
    pub async fn refresh(&mut self) -> Result<()> {
        let (id, renewed) = self.join().await?;
        let holders = self.store.holders().await?;
        let mut tokens = HashMap::new();
        for name in &self.wanted {
            let token = match holders.iter().find(|holder| holder.lease == *name) {
                Some(holder) => (holder.node == id).then_some(holder.token),
                None => self.store.acquire(name, &id).await?,
            };
            tokens.extend(token.map(|token| (name.clone(), token)));
        }
        let (had, started) = (self.leases.0.borrow().tokens.len(), self.leases.has_started());
        if tokens.len() < self.wanted.len() && !started {
            tracing::info!(
                "another node holds work; this one takes over when that one stops or its lease runs out"
            );
        } else if tokens.len() > had && started {
            tracing::info!(leases = tokens.len() - had, "took over work");
        }
        self.leases.0.send_replace(Held {
            tokens,
            node: Some(self.process.clone()),
            trusted_until: Some(renewed + self.lease),
        });
        Ok(())
    }

    /// Never returns.
    pub async fn keep_leases(&mut self) {
        let throttle = Throttle::default();
        loop {
            let holds_all = self.leases.0.borrow().tokens.len() == self.wanted.len();
            tokio::time::sleep(if holds_all { self.lease / 4 } else { STANDBY_POLL }).await;
            while let Err(error) = self.refresh().await {
                throttle.warn(format_args!("cannot renew the lease: {error}"));
                tokio::time::sleep(DATABASE_PAUSE.min(self.lease / 4)).await;
            }
        }
    }

    /// Lets another node take over at once. If this fails, the leases run out by themselves.
    pub async fn leave(self) {
        if let Some((id, _)) = self.member {
            let _ = self.store.leave(&id).await;
        }
    }
}
