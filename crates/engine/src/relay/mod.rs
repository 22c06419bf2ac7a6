//! Moves events from the outbox or a broker to one route's destination.

mod broker;
mod courier;
mod feed;
mod outbox;
mod pump;
mod sagas;

use std::{sync::Arc, time::Duration};

use estorno_core::{
    config::{Config, Route},
    environment::Environment,
    text::one_line,
};
use estorno_store::{Error, Result, Token};
use tokio::sync::Notify;

use self::{broker::BrokerFeed, courier::Courier, outbox::OutboxFeed, pump::Pump};
use crate::{Context, DATABASE_PAUSE, Handler, orchestrator::Orchestrator, throttle::Throttle};

/// How soon a route that is not polling notices an operator's command.
const REFRESH_GAP: Duration = Duration::from_millis(250);

pub(crate) fn lease_name(route: &str) -> String {
    format!("route:{route}")
}

/// Makes a cause fit to store and to log.
fn fit_to_show(cause: &str, route: &Route, environment: &Environment) -> String {
    one_line(&environment.scrub(cause, route.variables.iter().map(String::as_str)))
}

/// Runs the route whenever this node holds its lease. After any error it starts again from the database.
pub(crate) async fn run(
    context: Context,
    config: Arc<Config>,
    index: usize,
    orchestrator: Arc<Orchestrator>,
    handler: Option<Handler>,
) {
    let route = &config.routes[index];
    let courier = Courier::new(&context, route, &config.service, orchestrator, handler);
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
        let (arrived, stop) = (Arc::new(Notify::new()), &context.stop);
        let Some(intake) = &route.from else {
            context.tail.subscribe(&arrived);
            let feed = OutboxFeed::new(context, route, (session, token));
            return Pump::new(route, &feed, throttle).await?.run(feed, &arrived, courier, stop).await;
        };
        let feed =
            BrokerFeed::open(context, (route, intake), (session, token), throttle, arrived.clone()).await?;
        return Pump::new(route, &feed, throttle).await?.run(feed, &arrived, courier, stop).await;
    }
    while !session.outdated
        && context.stop.run_until_cancelled(tokio::time::sleep(REFRESH_GAP)).await.is_some()
    {
        session.refresh().await?;
    }
    Ok(())
}
