//! One node: how it starts, which loops it runs, and how it stops.

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

use estorno_core::{
    config::{Config, Destination, Route},
    environment::Environment,
    error::{Kind, Recovery},
    invalid,
    leases::{flow_lease, route_lease, shard_lease},
    saga::Definition,
    text::stable_hash,
};
use estorno_store::{DEADLINE, Result, Share, Store};
use estorno_transport::HttpClient;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::{
    capture,
    context::{Context, DATABASE_PAUSE, GRACE, Handler, LAST_COMMIT},
    files::{self, Flows, Project},
    flows,
    leases::Leases,
    node::Node,
    orchestrator::{Function, Orchestrator},
    proxy, relay, retention,
    services::Services,
    tables,
    throttle::Throttle,
    troubles::Troubles,
};

/// One node: everything that a configuration asks for, except the API.
pub struct Engine {
    config: Arc<Config>,
    context: Context,
    orchestrator: Arc<Orchestrator>,
    handlers: HashMap<String, Handler>,
    flows: Flows,
    services: Arc<Services>,
}

impl Engine {
    /// Nothing runs until [`Self::run`], which ends gracefully once `stop` is cancelled.
    pub fn new(project: Project, environment: Environment, stop: CancellationToken) -> Result<Self> {
        let store = Store::open(&project.config.database, &environment)?;
        let context = Context {
            store,
            leases: Leases::default(),
            client: HttpClient::default(),
            environment: environment.into(),
            troubles: Troubles::default(),
            rejoined: Arc::default(),
            stop: stop.child_token(),
        };
        Ok(Self {
            orchestrator: Orchestrator::new(
                context.for_work(Share::Sagas),
                project.config.clone(),
                project.sagas,
            ),
            services: Services::new(
                &project.config.service,
                context.store.clone(),
                &project.config.peers,
                &context.environment,
            )
            .into(),
            flows: project.flows,
            config: project.config,
            context,
            handlers: HashMap::new(),
        })
    }

    pub fn add_handler(&mut self, name: &str, handler: Handler) -> Result<()> {
        if self.config.routes.iter().all(|route| handler_name(route) != Some(name)) {
            return Err(invalid!("no route has `to = \"handler:{name}\"`"));
        }
        match self.handlers.insert(name.to_owned(), handler) {
            Some(_) => Err(invalid!("there is a handler named `{name}` already")),
            None => Ok(()),
        }
    }

    /// Adds a saga defined in Rust.
    pub fn add_saga(
        &self,
        name: &str,
        definition: Definition,
        functions: HashMap<String, Function>,
    ) -> Result<()> {
        files::check_loops(&self.config, name, &definition)?;
        self.orchestrator.catalog.add(name, definition, functions)
    }

    /// A route to a handler is left to the processes that have it.
    fn can_run(&self, route: &Route) -> bool {
        handler_name(route).is_none_or(|name| self.handlers.contains_key(name))
    }

    pub fn store(&self) -> &Store {
        &self.context.store
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn services(&self) -> &Arc<Services> {
        &self.services
    }

    pub fn orchestrator(&self) -> &Arc<Orchestrator> {
        &self.orchestrator
    }

    /// Why this node cannot take work now, if it cannot.
    pub async fn check_ready(&self) -> Result<()> {
        if self.context.stop.is_cancelled() {
            return Err(Kind::Unavailable.error("this node is shutting down"));
        }
        if !self.context.leases.has_started() {
            return Err(Kind::Unavailable.error("this node is waiting for its database"));
        }
        let store = self.context.store.for_work(Share::Leases, DEADLINE);
        match tokio::time::timeout(Duration::from_secs(2), store.check_schema()).await {
            Ok(Ok(())) => Ok(()),
            _ => Err(Kind::Unavailable.error("the database is unavailable")),
        }
    }

    /// Waits for a database that is down, and fails only on what waiting cannot fix.
    pub async fn run(&self) -> Result<()> {
        let config = &self.config;
        let context = &self.context;
        files::check_started_sagas(config, &self.orchestrator.catalog.current())?;
        let (routes, left): (Vec<_>, Vec<_>) = config.routes.iter().partition(|route| self.can_run(route));
        for route in left {
            tracing::warn!("route `{}` is left to a process that has its handler", route.name);
        }
        // A route that went back and forth between two sets of topics would replay their difference each time.
        let routes = routes
            .iter()
            .map(|route| (route_lease(&route.name), stable_hash(route.topics.join("\n").as_bytes())));
        let others =
            self.orchestrator.catalog.shards().into_iter().map(shard_lease).chain([retention::LEASE.into()]);
        let flows = self
            .flows
            .values()
            .map(|flow| (flow_lease(&flow.name), stable_hash(format!("{flow:?}").as_bytes())));
        let offered =
            routes.chain(flows).chain(others.map(|name| (name, 0))).chain(capture::offer(&config.capture));
        let mut node = Node::new(context.clone(), self.orchestrator.clone(), offered.collect(), config.lease);
        // Requests with no key need no database, so the proxies do not wait for it.
        let proxies = proxy::listen(context, &config.proxies).await?;
        let mut started = context.stop.run_until_cancelled(self.start(&mut node)).await;
        if let Some(Ok(())) = started {
            let work = async {
                let Some(()) = context.stop.run_until_cancelled(self.start_capture()).await.transpose()?
                else {
                    return Ok(());
                };
                tracing::info!(
                    routes = config.routes.len(),
                    sagas = self.orchestrator.catalog.current().len(),
                    "running"
                );
                tokio::join!(self.work(), proxies.join_all(), tables::watch(context.for_work(Share::Leases)))
                    .2
            };
            tokio::select! {
                never = node.keep_leases() => match never {},
                never = self.register_after_each_rejoin() => match never {},
                ended = work => started = Some(ended),
            }
        }
        let _ = tokio::time::timeout(LAST_COMMIT, node.leave()).await;
        started.unwrap_or(Ok(()))
    }

    async fn start(&self, node: &mut Node) -> Result<()> {
        let store = self.context.store.for_work(Share::Routes, DEADLINE);
        let throttle = Throttle::default();
        loop {
            let attempt = async {
                tables::check(&store).await?;
                node.join().await?;
                self.register(&store).await?;
                node.refresh().await
            };
            if is_up(attempt.await, &throttle).await? {
                return Ok(());
            }
        }
    }

    async fn register(&self, store: &Store) -> Result<()> {
        store.register_routes(&self.config.routes).await?;
        for flow in self.flows.values() {
            store.register_flow(flow).await?;
        }
        self.orchestrator.prepare().await
    }

    /// A database that has lost this node's row may be a backup, which lacks its routes and its sagas' definitions too.
    async fn register_after_each_rejoin(&self) -> Infallible {
        let store = self.context.store.for_work(Share::Routes, DEADLINE);
        let throttle = Throttle::default();
        loop {
            self.context.rejoined.notified().await;
            while let Ok(false) = is_up(self.register(&store).await, &throttle)
                .await
                .inspect_err(|error| tracing::warn!("cannot register the routes and sagas again: {error}"))
            {
            }
        }
    }

    /// Apart from [`Self::start`], since leases must be renewed while it copies a table's history.
    async fn start_capture(&self) -> Result<()> {
        let config = &self.config.capture;
        let throttle = Throttle::default();
        let context = self.context.for_work(Share::Routes);
        while config.is_active() && !is_up(capture::start(&context, config).await, &throttle).await? {}
        Ok(())
    }

    /// Installs or upgrades the tables, and sets up capture.
    pub async fn migrate(&self) -> Result<()> {
        self.store().migrate().await?;
        let warning = capture::set_up(self.store(), &self.config.capture, &self.context.environment).await?;
        warning.inspect(|warning| tracing::warn!("{warning}"));
        Ok(())
    }

    async fn work(&self) {
        let config = &self.config;
        let context = &self.context;
        let mut loops = JoinSet::new();
        for (index, route) in config.routes.iter().enumerate().filter(|(_, route)| self.can_run(route)) {
            let handler = handler_name(route).map(|name| self.handlers[name].clone());
            loops.spawn(relay::run(
                context.for_work(Share::Routes),
                config.clone(),
                index,
                self.orchestrator.clone(),
                handler,
            ));
        }
        for flow in self.flows.values() {
            loops.spawn(flows::watcher::run(
                context.for_work(Share::Upkeep),
                self.services.clone(),
                flow.clone(),
                config.retention.outbox,
            ));
        }
        loops.spawn(self.orchestrator.clone().run());
        loops.spawn(retention::run(context.for_work(Share::Upkeep), config.retention));
        loops.spawn(capture::run(context.for_work(Share::Routes), config.clone()));
        let overdue = async {
            context.stop.cancelled().await;
            tokio::time::sleep(GRACE + LAST_COMMIT).await;
        };
        // A panic in a loop ends the process, rather than leaving a node that holds leases and does nothing.
        tokio::select! {
            _ = loops.join_all() => {}
            () = overdue => tracing::warn!("stopping without a last commit; work in flight will be repeated"),
        }
    }
}

/// Pauses, and says no, if the database was down.
async fn is_up(attempt: Result<()>, throttle: &Throttle) -> Result<bool> {
    let Err(error) = attempt else { return Ok(true) };
    if error.recovery() != Recovery::Retry {
        return Err(error);
    }
    throttle.warn(format_args!("{error}; waiting for it"));
    tokio::time::sleep(DATABASE_PAUSE).await;
    Ok(false)
}

fn handler_name(route: &Route) -> Option<&str> {
    if let Destination::Handler { name } = &route.to { Some(name) } else { None }
}
