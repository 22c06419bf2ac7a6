//! Brings the slot and the sources in line with the configuration.

use std::time::Duration;

use estorno_core::{config::Capture, environment::Environment, error::Kind, leases::Offer};
use estorno_store::{Error, Result, Store};

use super::LEASE;
use crate::context::Context;

/// How long `migrate` may keep a node from capturing, if it is killed.
const SETUP_LEASE: Duration = Duration::from_secs(20);

/// Registers the sources and makes the slot, unless a running node has that job. Returns a warning, if there is one.
pub async fn set_up(store: &Store, config: &Capture, environment: &Environment) -> Result<Option<Error>> {
    let Some(capture) = store.capture().filter(|_| config.is_active()) else { return Ok(None) };
    let mut capturer = capture.capturer(config, environment)?;
    let node = uuid::Uuid::new_v4().to_string();
    capture.check_tables(config).await?;
    store.join(&node, &Offer::default(), SETUP_LEASE).await?;
    let prepared = async {
        if store.acquire(LEASE, &node).await?.is_some() { capturer.prepare().await } else { Ok(()) }
    };
    prepared.await.and(store.leave(&node).await)?;
    Ok(capture.capture_status().await?.warning())
}

/// Before a node says that it runs. Once the WAL has been read, trouble with it no longer stops a start.
pub(crate) async fn start(context: &Context, config: &Capture) -> Result<()> {
    let Some(capture) = context.store.capture() else { return Ok(()) };
    let mut capturer = capture.capturer(config, &context.environment)?;
    capture.check_tables(config).await?;
    if context.leases.token(LEASE).is_none() {
        return Ok(());
    }
    let is_first_time = !capture.capture_status().await?.has_had_a_slot();
    let prepared = async {
        capturer.prepare().await?;
        if config.reads_wal && is_first_time { capturer.try_wal().await } else { Ok(()) }
    };
    let Err(error) = prepared.await else { return Ok(()) };
    let stops_the_start = match error.kind() {
        Kind::Refused => true,
        Kind::Setup => is_first_time,
        // Until there is a slot nothing keeps the deleted rows, so the node must not say that it runs.
        Kind::Blocked => is_first_time && config.sources.iter().any(|source| source.deleted_by_application),
        _ => false,
    };
    if stops_the_start { Err(error) } else { Ok(()) }
}
