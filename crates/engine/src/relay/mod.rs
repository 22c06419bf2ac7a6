//! Moves events from the outbox to one route's destination.

mod courier;
mod pump;

use std::{sync::Arc, time::Duration};

use estorno_core::config::{Config, Route};
use estorno_store::{Error, Result, Token};

use self::{courier::Courier, pump::Pump};
use crate::{Context, DATABASE_PAUSE, orchestrator::Orchestrator, throttle::Throttle};

/// How soon a route that is not polling notices an operator's command.
const REFRESH_GAP: Duration = Duration::from_millis(250);

pub(crate) fn lease_name(route: &str) -> String {
    format!("route:{route}")
}

/// Runs the route whenever this node holds its lease. After any error it starts again from the database.
pub(crate) async fn run(
    context: Context,
    config: Arc<Config>,
    index: usize,
    orchestrator: Arc<Orchestrator>,
) {
    let route = &config.routes[index];
    let courier = Courier::new(&context, route, &config.service, orchestrator);
    let (lease, throttle) = (lease_name(&route.name), Throttle::default());
    while let Some(token) = context.stop.run_until_cancelled(context.leases.acquired(&lease)).await {
        let ended = tokio::select! {
            ended = own(&context, route, token, &courier, &throttle) => ended,
            () = context.leases.lost(&lease, token) => Ok(()),
        };
        if let Err(error) = ended {
            let hint = if matches!(error, Error::Stale) {
                " (a takeover, a failover, a rename or a forget)"
            } else {
                ""
            };
            throttle.warn(format_args!("route `{}` is reloading: {error}{hint}", route.name));
            context.stop.run_until_cancelled(tokio::time::sleep(DATABASE_PAUSE)).await;
        }
    }
}

/// Returns when the node stops, or an operator has changed the route.
async fn own(
    context: &Context,
    route: &Route,
    token: Token,
    courier: &Courier<'_>,
    throttle: &Throttle,
) -> Result<()> {
    let mut session = context.store.open_route(route, token).await?;
    if !session.paused {
        return Pump::new(route, &session, throttle).await?.run(session, courier, &context.stop).await;
    }
    while !session.outdated
        && context.stop.run_until_cancelled(tokio::time::sleep(REFRESH_GAP)).await.is_some()
    {
        session.refresh().await?;
    }
    Ok(())
}
