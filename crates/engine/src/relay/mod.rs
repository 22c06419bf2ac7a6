//! Moves events from the outbox or a broker to one route's destination.

mod broker;
mod outbox;
mod pace;
mod route_loop;
mod sagas;
mod scrub;
mod sender;

use std::sync::Arc;

use estorno_core::{
    config::{Config, Route},
    error::Kind,
    leases::route_lease,
    limits,
    relay::{Dispatcher, Feed, Planner},
};
use estorno_store::Result;
use tokio::sync::Notify;

use self::{broker::BrokerFeed, outbox::OutboxFeed, pace::REFRESH_GAP, route_loop::RouteLoop};
use crate::{
    context::{Context, DATABASE_PAUSE, Handler},
    leases::Hold,
    orchestrator::Orchestrator,
    throttle::Throttle,
    troubles::Subject,
};

pub(crate) use self::{scrub::fit_to_show, sender::EventSender};

/// Runs the route whenever this node holds its lease. After any error it starts again from the database.
pub(crate) async fn run(
    context: Context,
    config: Arc<Config>,
    index: usize,
    orchestrator: Arc<Orchestrator>,
    handler: Option<Handler>,
) {
    let route = &config.routes[index];
    let sender = EventSender::new(&context, route, &config.service, orchestrator, handler);
    let lease = route_lease(&route.name);
    let throttle = Throttle::default();
    while let Some(hold) = context.stop.run_until_cancelled(context.leases.hold(&lease)).await {
        let ended = tokio::select! {
            ended = own(&context, &config, route, &hold, &sender, &throttle) => ended,
            () = context.leases.lost(&lease, hold.token) => Ok(()),
        };
        drop(hold);
        if let Err(mut error) = ended {
            if error.is(Kind::Stale) {
                error = error.reword(|_| "another node took it over, an operator renamed or forgot it, or the database failed over".to_owned());
            }
            throttle.warn(format_args!("route `{}` is reloading: {error}", route.name));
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
    sender: &EventSender<'_>,
    throttle: &Throttle,
) -> Result<()> {
    let token = hold.token;
    let stop = &hold.closing;
    let mut session = context.store.open_route(route, token).await?;
    if !session.paused {
        let arrived = Arc::new(Notify::new());
        let (held, next_position) = session.held_lanes().await?;
        let Some(intake) = &route.from else {
            session.subscribe(&arrived);
            let feed = OutboxFeed::new(context, route, session, token);
            let dispatcher = Dispatcher::new(route.retry, route.concurrency, held, next_position);
            let planner = Planner::new(dispatcher, pace::OUTBOX, feed.now());
            return RouteLoop::new(context, route, planner, throttle)
                .run(feed, &arrived, sender, stop)
                .await
                .map(drop);
        };
        let feed =
            BrokerFeed::open(context, (config, route, intake), (session, token), throttle, arrived.clone())
                .await?;
        let dispatcher = Dispatcher::new(route.retry, route.concurrency, held, next_position)
            .with_window(limits::UNACKNOWLEDGED / 2);
        let planner = Planner::new(dispatcher, pace::BROKER, feed.now());
        RouteLoop::new(context, route, planner, throttle)
            .run(feed, &arrived, sender, stop)
            .await?
            .close()
            .await;
        return Ok(());
    }
    context.troubles.mend(&Subject::leased(&route_lease(&route.name)));
    session.outdated = false;
    while !session.outdated && stop.run_until_cancelled(tokio::time::sleep(REFRESH_GAP)).await.is_some() {
        session.refresh().await?;
    }
    Ok(())
}
