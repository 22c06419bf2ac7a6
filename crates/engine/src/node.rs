//! Keeps this node a member, and makes the moves that bring it to its share of the leases.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use estorno_core::leases::{Member, Move, Offer, Roster};
use estorno_store::{Error, Result};
use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use crate::{Context, DATABASE_PAUSE, orchestrator::Orchestrator, throttle::Throttle};

pub(crate) struct Node {
    context: Context,
    orchestrator: Arc<Orchestrator>,
    member: Member,
    offer: Offer,
    lease: Duration,
    /// Outlasts a lost lease, as the proxy's requests do.
    process: String,
    epoch: Instant,
    /// How many nodes there were, and how many leases this one had, when it last said so.
    reported: (usize, usize),
}

impl Node {
    pub fn new(
        context: Context,
        orchestrator: Arc<Orchestrator>,
        leases: BTreeMap<String, u64>,
        lease: Duration,
    ) -> Self {
        let name = format!("{}:{}", rustix::system::uname().nodename().to_string_lossy(), std::process::id());
        Self {
            reported: (1, leases.len()),
            offer: Offer { name, started_at: Timestamp::now(), leases, abilities: orchestrator.abilities() },
            member: Member::new(lease),
            process: uuid::Uuid::new_v4().to_string(),
            epoch: Instant::now(),
            context,
            orchestrator,
            lease,
        }
    }

    /// Joins, or renews the membership if that is due. An expired node joins as a new one.
    pub async fn join(&mut self) -> Result<String> {
        let (store, asked, term) = (&self.context.store, self.epoch.elapsed(), self.member.term());
        let id = match self.member.id().map(str::to_owned) {
            Some(id) if !self.member.must_renew(asked) => return Ok(id),
            Some(id) if store.renew(&id, term).await? => id,
            expired => {
                if expired.is_some() {
                    tracing::warn!("this node's lease ran out; it drops its work and joins again");
                    self.member.expired();
                    self.publish(Roster::default());
                }
                let id = format!("{}/{}", self.process, uuid::Uuid::new_v4());
                store.join(&id, &self.offer, term).await.map(|()| id)?
            }
        };
        self.member.renewed(id.clone(), asked);
        Ok(id)
    }

    fn publish(&self, roster: Roster) {
        self.context.leases.publish(&self.member, roster, self.epoch, &self.context.stop);
    }

    /// Makes the moves that are due, and then looks at what came of them.
    pub async fn refresh(&mut self) -> Result<()> {
        let moves = self.review().await?;
        for change in &moves {
            let (id, store) = (self.join().await?, &self.context.store);
            match change {
                Move::Acquire(name) => store.acquire(name, &id).await.map(drop)?,
                Move::Release(name, token) => store.release(name, *token).await?,
            }
        }
        if moves.is_empty() { Ok(()) } else { self.review().await.map(drop) }
    }

    async fn review(&mut self) -> Result<Vec<Move>> {
        let id = self.join().await?;
        let Context { store, leases, stop, .. } = &self.context;
        let (abilities, must_withdraw) =
            (self.orchestrator.abilities(), stop.is_cancelled() && !self.offer.leases.is_empty());
        if must_withdraw || abilities != self.offer.abilities {
            let mut offer = Offer { abilities, ..self.offer.clone() };
            offer.leases.retain(|_, _| !must_withdraw);
            store.change_offer(&id, &offer).await?;
            self.offer = offer;
        }
        let roster = store.roster().await?;
        let moves = self.member.review(&roster, self.epoch.elapsed(), |name| leases.is_idle(name));
        let share = (roster.nodes.len(), self.member.held().count());
        self.publish(roster);
        let is_settled =
            moves.is_empty() && self.member.held().all(|(.., is_open)| is_open) && !stop.is_cancelled();
        if is_settled && std::mem::replace(&mut self.reported, share) != share {
            tracing::info!(
                node = %self.offer.name,
                nodes = share.0,
                "this node holds {} of {} leases",
                share.1,
                self.offer.leases.len()
            );
        }
        Ok(moves)
    }

    pub async fn keep_leases(&mut self) -> Infallible {
        let (throttle, stop) = (Throttle::default(), self.context.stop.clone());
        loop {
            tokio::select! {
                () = sleep(self.member.rest()) => {}
                () = stop.cancelled(), if !self.offer.leases.is_empty() => {}
            }
            // Dropping the statement closes its connection, which may lead nowhere any more.
            let timed_out = |_| Err(Error::Unavailable("timed out".into()));
            while let Err(error) = timeout(self.lease, self.refresh()).await.unwrap_or_else(timed_out) {
                throttle.warn(format_args!("cannot renew the lease: {error}"));
                sleep(DATABASE_PAUSE.min(self.lease / 4)).await;
            }
        }
    }

    /// Lets another node take over at once. If this fails, the leases run out by themselves.
    pub async fn leave(self) {
        if let Some(id) = self.member.id() {
            let _ = self.context.store.leave(id).await;
        }
    }
}
