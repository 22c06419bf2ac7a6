//! Brings the slot and the sources in line with the configuration.

use std::time::Duration;

use estorno_core::{config::Capture, environment::Environment, leases::Offer};
use estorno_store::{Capturer, Error, Result, Store};

use super::LEASE;
use crate::Context;

/// How long `migrate` may keep a node from capturing, if it is killed.
const SETUP_LEASE: Duration = Duration::from_secs(20);

/// Registers the sources and makes the slot, unless a running node has that job. Returns a warning, if there is one.
pub async fn set_up(
    store: &Store,
    config: &Capture,
    environment: &Environment,
) -> Result<Option<&'static str>> {
    if !config.is_active() {
        return Ok(None);
    }
    let (mut capturer, node) = (Capturer::new(store, config, environment)?, uuid::Uuid::new_v4().to_string());
    store.check_tables(config).await?;
    store.join(&node, &Offer::default(), SETUP_LEASE).await?;
    let prepared = async {
        if store.acquire(LEASE, &node).await?.is_some() {
            prepare(&mut capturer, config).await
        } else {
            Ok(())
        }
    };
    prepared.await.and(store.leave(&node).await)?;
    Ok(store.capture_status().await?.warning())
}

/// Before a node says that it runs. Once the WAL has been read, trouble with it no longer stops a start.
pub(crate) async fn start(context: &Context, config: &Capture) -> Result<()> {
    let mut capturer = Capturer::new(&context.store, config, &context.environment)?;
    context.store.check_tables(config).await?;
    if context.leases.token(LEASE).is_none() {
        return Ok(());
    }
    let is_first_time = !context.store.capture_status().await?.has_had_a_slot();
    let prepared = async {
        prepare(&mut capturer, config).await?;
        if config.reads_wal && is_first_time { capturer.stream().await.map(drop) } else { Ok(()) }
    };
    match prepared.await {
        Err(error @ Error::Refused(_)) => Err(error),
        Err(error @ Error::Setup(_)) if is_first_time => Err(error),
        // Until there is a slot nothing keeps the deleted rows, so the node must not say that it runs.
        Err(error @ Error::Waiting(_))
            if is_first_time && config.sources.iter().any(|source| source.deleted_by_application) =>
        {
            Err(error)
        }
        _ => Ok(()),
    }
}

/// The slot is guarded and the sound sources are loaded, whatever else fails.
pub(super) async fn prepare(capturer: &mut Capturer<'_>, config: &Capture) -> Result<()> {
    let guarded = match config.reads_wal {
        true => capturer.guard().await.map(|loss| {
            loss.iter().for_each(|cause| {
                tracing::error!("{cause}; carrying on from the tables until there is a new slot")
            });
        }),
        false => leave_wal(capturer).await,
    };
    capturer.load().await.and(guarded)?;
    if config.reads_wal { capturer.prepare_wal().await } else { Ok(()) }
}

pub(super) async fn leave_wal(capturer: &Capturer<'_>) -> Result<()> {
    if capturer.leave_wal().await? {
        tracing::info!("dropped the replication slot, since `capture` is \"poll\"");
    }
    Ok(())
}
