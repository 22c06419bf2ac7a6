//! Making one call of a saga.

use std::{panic::AssertUnwindSafe, sync::Arc};

use estorno_core::{
    config::origin_of,
    leases::{Token, shard_lease},
    limits,
    saga::{Call, Invocation, Outcome, Saga},
};
use futures_util::{FutureExt, future::Either};
use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use super::{Function, Orchestrator, participants::Participant};
use crate::GRACE;

impl Orchestrator {
    pub(super) fn participant(&self, saga: &str, call: &Call) -> Arc<Participant> {
        let name = match &call.function {
            Some(function) => Some(format!("{saga}/{function}")),
            None => call.address.resolve(&self.context.environment).ok().and_then(|url| origin_of(&url)),
        };
        self.participants.named(&name.unwrap_or_default())
    }

    /// `None` if the node lost the saga or ran out of time to stop. The next owner then finds the step in doubt.
    pub(super) fn call(
        self: &Arc<Self>,
        saga: &Saga,
        call: &Call,
        shard: i64,
        token: Token,
    ) -> impl Future<Output = Option<Outcome>> + use<> {
        let prepared = match &call.function {
            None => saga.request(call, &self.context.environment, Timestamp::now()).map(Either::Left),
            Some(name) => match self.catalog.function(&saga.run.name, name) {
                Some(function) => Ok(Either::Right((function, saga.invocation(call)))),
                None => Err(format!("this process has no function for `{name}`, which the saga began with")),
            },
        };
        let orchestrator = self.clone();
        async move {
            let context = &orchestrator.context;
            let send = async {
                context.leases.confirm(&shard_lease(shard), token).await.then_some(())?;
                Some(match prepared {
                    Ok(Either::Left(request)) => context.client.send(request, limits::RESPONSE_BYTES).await,
                    Ok(Either::Right((function, invocation))) => invoke(function, invocation).await,
                    Err(cause) => Outcome::NotSent(cause),
                })
            };
            tokio::select! {
                outcome = send => outcome,
                () = async { context.stop.cancelled().await; sleep(GRACE).await } => None,
            }
        }
    }
}

async fn invoke(function: Function, invocation: Invocation) -> Outcome {
    let patience = invocation.timeout;
    match timeout(patience, AssertUnwindSafe(async move { function(invocation).await }).catch_unwind()).await
    {
        Ok(Ok(outcome)) => outcome,
        Ok(Err(_)) => Outcome::Unanswered("the function panicked".to_owned()),
        Err(_) => Outcome::Unanswered(format!("timed out: no answer within {patience:?}")),
    }
}
