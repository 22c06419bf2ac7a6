//! Moves events from the outbox or a broker to one route's destination.

mod broker;
mod courier;
mod feed;
mod job;
mod outbox;
mod pump;
mod sagas;

use std::{sync::Arc, time::Duration};

use estorno_core::{
    config::{Config, Route},
    environment::Environment,
    leases::route_lease,
    text::one_line,
};
use estorno_store::{Error, Result};
use tokio::sync::Notify;

pub(crate) use self::courier::Courier;
use self::{broker::BrokerFeed, outbox::OutboxFeed, pump::Pump};
use crate::{
    Context, DATABASE_PAUSE, Handler, leases::Hold, orchestrator::Orchestrator, throttle::Throttle,
    troubles::Subject,
};

/// How soon a route that is not polling notices an operator's command.
const REFRESH_GAP: Duration = Duration::from_millis(250);

/// Makes a cause fit to store and to log.
pub(crate) fn fit_to_show(cause: &str, route: &Route, environment: &Environment) -> String {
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
    let (lease, throttle) = (route_lease(&route.name), Throttle::default());
    while let Some(hold) = context.stop.run_until_cancelled(context.leases.hold(&lease)).await {
        let ended = tokio::select! {
            ended = own(&context, &config, route, &hold, &courier, &throttle) => ended,
            () = context.leases.lost(&lease, hold.token) => Ok(()),
        };
        drop(hold);
        if let Err(error) = ended {
            let hint = if matches!(error, Error::Stale) {
                " (a takeover, a failover, a rename or a forget)"
            } else {
                ""
            };
            throttle.warn(format_args!("route `{}` is reloading: {error}{hint}", route.name));
            context.troubles.fail(&Subject::leased(&lease), error);
            context.stop.run_until_cancelled(tokio::time::sleep(DATABASE_PAUSE)).await;
        }
    }
}

/// Returns when the lease closes, or an operator has paused, resumed or renamed the route.
async fn own(
    context: &Context,
    config: &Config,
    route: &Route,
    hold: &Hold,
    courier: &Courier<'_>,
    throttle: &Throttle,
) -> Result<()> {
    let (token, stop) = (hold.token, &hold.closing);
    let mut session = context.store.open_route(route, token).await?;
    if !session.paused {
        let arrived = Arc::new(Notify::new());
        let Some(intake) = &route.from else {
            context.tail.subscribe(&arrived);
            let feed = OutboxFeed::new(context, route, (session, token));
            return Pump::new(context, route, &feed, throttle)
                .await?
                .run(feed, &arrived, courier, stop)
                .await;
        };
        let feed =
            BrokerFeed::open(context, (config, route, intake), (session, token), throttle, arrived.clone())
                .await?;
        return Pump::new(context, route, &feed, throttle).await?.run(feed, &arrived, courier, stop).await;
    }
    context.troubles.mend(&Subject::leased(&route_lease(&route.name)));
    session.outdated = false;
    while !session.outdated && stop.run_until_cancelled(tokio::time::sleep(REFRESH_GAP)).await.is_some() {
        session.refresh().await?;
    }
    Ok(())
}
