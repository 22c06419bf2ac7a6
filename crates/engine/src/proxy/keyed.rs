//! One request with a key: claim it, forward the request, and store what became of it. That is two commits.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use estorno_core::{
    error::Recovery,
    idempotency::{Fate, Forwarded},
    text::one_line,
};
use estorno_protocol::{
    Problem,
    idempotency::{Earlier, Identity, STORED_BYTES, Stored},
};
use estorno_store::{Claim, CrashPoint, Error, KeyChange, KeyWrite};
use estorno_transport::{Streamed, Undelivered, whole};
use http::{Request, Response};
use tokio::{sync::oneshot, time::timeout};

use super::{Proxy, unavailable};
use crate::context::DATABASE_PAUSE;

/// How long a caller waits for the database, before the upstream's answer and after it.
const DATABASE_PATIENCE: Duration = Duration::from_secs(10);
/// A key that is freed again each time that this many claims fail is as good as running.
const CLAIM_TRIES: usize = 3;

type Answer = Result<Response<Streamed>, Problem>;

impl Proxy {
    pub(super) async fn run_once(
        &self,
        key: String,
        request: Request<Bytes>,
        reply: oneshot::Sender<Answer>,
    ) {
        let Some(node) = self.context.leases.node() else {
            return drop(reply.send(Err(unavailable("this node is waiting for its database"))));
        };
        let namespace = format!("proxy:{}:", self.config.name);
        let head = (request.method(), request.uri(), request.headers());
        let identity = Arc::new(self.config.rules.identify(&namespace, key, head, request.body()));
        let claim = Arc::new(Claim {
            scope: identity.scope.clone(),
            key: identity.key.clone(),
            token: rand::random(),
        });
        let claimed = timeout(DATABASE_PATIENCE, self.claim(&claim, &identity, &request, node)).await;
        let (answer, change) = match claimed.unwrap_or_else(|_| Err(estorno_store::unavailable("timed out")))
        {
            Ok(None) => {
                CrashPoint::KeyClaimed.reach();
                self.forward(request).await
            }
            Ok(Some(earlier)) => return drop(reply.send(Ok(earlier.response().map(whole)))),
            Err(error) => {
                self.throttle.warn(format_args!("proxy {} cannot claim a key: {error}", self.config.name));
                let _ = reply.send(Err(unavailable("the store of idempotency keys is unavailable")));
                // The claim may have committed all the same.
                return self.settle(KeyWrite { claim, change: KeyChange::Release }).await;
            }
        };
        CrashPoint::KeyAnswered.reach();
        if matches!(change, KeyChange::Abandon(_)) {
            self.throttle.warn(format_args!(
                "proxy {}: the outcome of the key `{}` is unknown",
                self.config.name, claim.key
            ));
        }
        // Withholding an answer that cannot be stored yet would only turn a known outcome into an unknown one.
        let mut settled = std::pin::pin!(self.settle(KeyWrite { claim, change }));
        let is_settled = timeout(DATABASE_PATIENCE, &mut settled).await.is_ok();
        CrashPoint::KeySettled.reach();
        let _ = reply.send(answer);
        if !is_settled {
            settled.await;
        }
    }

    /// `None` if the key is now this request's.
    async fn claim(
        &self,
        claim: &Arc<Claim>,
        identity: &Arc<Identity>,
        request: &Request<Bytes>,
        node: String,
    ) -> Result<Option<Earlier>, Error> {
        let take = KeyChange::Take {
            identity: identity.clone(),
            // The query is left out, because it may hold a secret.
            request: one_line(&format!("{} {}", request.method(), request.uri().path())),
            node,
            at_most: self.config.timeout + 2 * DATABASE_PATIENCE,
        };
        for _ in 0..CLAIM_TRIES {
            if self.committer.write(KeyWrite { claim: claim.clone(), change: take.clone() }).await? {
                return Ok(None);
            }
            match self.context.store.earlier_request(identity).await? {
                Some((earlier, theirs)) if self.config.takes_over(&earlier) => {
                    self.committer
                        .write(KeyWrite { claim: theirs.into(), change: KeyChange::Release })
                        .await?;
                }
                Some((earlier, _)) => return Ok(Some(earlier)),
                None => {}
            }
        }
        Ok(Some(Earlier::Running))
    }

    async fn forward(&self, request: Request<Bytes>) -> (Answer, KeyChange) {
        match self.upstream.fetch(request, STORED_BYTES, self.config.timeout).await {
            Ok((head, start, body)) => {
                let has_retry_after = head.headers.contains_key(http::header::RETRY_AFTER);
                let change = match self
                    .config
                    .fate(Forwarded::Answered { status: head.status.as_u16(), has_retry_after })
                {
                    Fate::Store => KeyChange::Finish(Stored::new(&head, &start)),
                    Fate::Release => KeyChange::Release,
                    Fate::Unknown => KeyChange::Abandon(format!("the upstream answered {}", head.status)),
                };
                (Ok(Response::from_parts(head, body)), change)
            }
            Err(failure) => {
                let forwarded = if matches!(failure, Undelivered::NotSent(_)) {
                    Forwarded::NotSent
                } else {
                    Forwarded::Unanswered
                };
                let problem = self.bad_gateway(failure);
                let change = match self.config.fate(forwarded) {
                    Fate::Release => KeyChange::Release,
                    _ => KeyChange::Abandon(one_line(&problem.detail)),
                };
                (Err(problem), change)
            }
        }
    }

    /// Outlasts an outage. If it gives up, the key's outcome becomes unknown, which is safe.
    async fn settle(&self, write: KeyWrite) {
        while let Err(error) = self.committer.write(write.clone()).await {
            self.throttle.warn(format_args!("proxy {} cannot settle a key: {error}", self.config.name));
            if error.recovery() != Recovery::Retry || self.context.stop.is_cancelled() {
                return;
            }
            tokio::time::sleep(DATABASE_PAUSE).await;
        }
    }
}
