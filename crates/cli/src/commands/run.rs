//! `estorno run`.

use std::{io::IsTerminal, sync::Arc, time::Duration};

use estorno_engine::{
    Engine,
    files::{self, Project},
};
use estorno_store::Error;
use hyper_util::service::TowerToHyperService;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tokio_util::sync::CancellationToken;
use tracing_subscriber::EnvFilter;

use crate::{
    Options, api,
    failure::{Doing, Failure, Outcome},
};

/// How long the API's last answers may take, once the engine has stopped.
const LAST_ANSWERS: Duration = Duration::from_secs(1);

pub async fn run(options: &Options) -> Outcome {
    let environment = files::environment();
    let project = Project::load(&options.config, &environment)?;
    let config = project.config.clone();
    // Logs go to stderr, since stdout belongs to `stdout:` routes. Brokers' clients would flood them in an outage.
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .with_env_filter(EnvFilter::try_from_env("ESTORNO_LOG").unwrap_or_else(|_| "off,estorno=info".into()))
        .init();

    estorno_transport::make_room_for_connections();
    let stop = stop_on_signal()?;
    let engine = Arc::new(
        Engine::new(project, environment, stop.clone()).map_err(|error| Failure::usage(error.to_string()))?,
    );
    let listener = TcpListener::bind(config.listen)
        .await
        .doing(format_args!("listen on {} (the key `listen`)", config.listen))?;
    tracing::info!("listening on http://{}", listener.local_addr().doing("read the address")?);
    let service = TowerToHyperService::new(api::router(engine.clone(), &config));
    let server = tokio::spawn(estorno_transport::serve(
        estorno_transport::Listener::Api,
        listener,
        service,
        stop.clone(),
    ));

    let ended = engine.run().await;
    stop.cancel();
    let _ = tokio::time::timeout(LAST_ANSWERS, server).await;
    match ended {
        Err(Error::Refused(message)) => Err(Failure::usage(message)),
        ended => Ok(ended.inspect(|()| tracing::info!("stopped"))?),
    }
}

/// The first SIGTERM or SIGINT cancels the token. A second one ends the process at once, which loses nothing.
pub fn stop_on_signal() -> Outcome<CancellationToken> {
    let listen = |kind| signal(kind).doing("listen for signals");
    let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    let stop = CancellationToken::new();
    let stopping = stop.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            if stopping.is_cancelled() {
                std::process::exit(1);
            }
            tracing::info!("stopping once the work in flight has ended");
            stopping.cancel();
        }
    });
    Ok(stop)
}
