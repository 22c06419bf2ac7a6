//! Reads the WAL and the application's own outbox tables, on one node at a time. Whenever the WAL cannot be read,
//! it says so and carries on from the tables.

mod cleanup;
mod setup;

use std::{convert::Infallible, sync::Arc, time::Duration};

use estorno_core::{
    config::{Capture, Config},
    error::Kind,
    text::{one_line, stable_hash},
};
use estorno_store::{Capturer, Error, Result, SourceCleanup, Store};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use self::cleanup::clean_up;
use crate::{
    context::{Context, DATABASE_PAUSE},
    throttle::Throttle,
};

pub use self::setup::set_up;
pub(crate) use self::setup::start;

const LEASE: &str = "capture";
const BUSY_POLL: Duration = Duration::from_millis(5);
const IDLE_POLL: Duration = Duration::from_millis(100);
/// Keeps the scans of a large table to a small share of the time.
const REST_PER_WORK: u32 = 5;
/// How long the tables are polled between tries at the WAL.
const RETRY_GAP: Duration = Duration::from_secs(1);

/// In a rollout, it goes to a node that knows the newest sources.
pub(crate) fn offer(config: &Capture) -> Option<(String, u64)> {
    let sources = config.sources.iter().map(|source| (&source.table, source.deleted_by_application));
    let settings = serde_json::json!([config.reads_wal, Vec::from_iter(sources)]).to_string();
    config.is_active().then(|| (LEASE.to_owned(), stable_hash(settings.as_bytes())))
}

pub(crate) async fn run(context: Context, config: Arc<Config>) {
    let Some(capture) = context.store.capture() else { return };
    let mut capturer =
        capture.capturer(&config.capture, &context.environment).expect("making the engine tried its URL");
    let throttle = Throttle::default();
    let work = async {
        if !config.capture.is_active() {
            return tidy(&context.store, &*capturer, &throttle).await;
        }
        loop {
            let hold = context.leases.hold(LEASE).await;
            let cleanup = watch::Sender::new(None);
            tokio::select! {
                never = own(&mut *capturer, &config.capture, &cleanup, &throttle) => match never {},
                never = clean_up(cleanup.subscribe(), &throttle, &context.troubles) => match never {},
                () = hold.closing.cancelled() => {}
            }
        }
    };
    context.stop.run_until_cancelled(work).await;
}

/// For a node that only polls: drops a slot that is left, once no other node would capture.
async fn tidy(store: &Store, capturer: &dyn Capturer, throttle: &Throttle) {
    loop {
        let tidied = async {
            let is_free = !store.roster().await?.is_offered(LEASE);
            if is_free {
                capturer.leave_wal().await?;
                capturer.note_error(None).await?;
            }
            Ok::<_, Error>(is_free)
        };
        match tidied.await {
            Ok(true) => return,
            Ok(false) => {}
            Err(error) => throttle.warn(format_args!("{error}")),
        }
        sleep(RETRY_GAP).await;
    }
}

async fn own(
    capturer: &mut dyn Capturer,
    config: &Capture,
    cleanup: &watch::Sender<Option<Arc<dyn SourceCleanup>>>,
    throttle: &Throttle,
) -> Infallible {
    let mut failures = 0;
    loop {
        let prepared = capturer.prepare().await;
        let started = Instant::now();
        cleanup.send_replace(Some(capturer.cleanup()));
        let Err::<Infallible, _>(error) = async {
            prepared?;
            if config.reads_wal {
                return capturer.follow_wal(&|message| throttle.warn(message)).await;
            }
            loop {
                poll(capturer).await?;
                capturer.note_error(None).await?;
            }
        }
        .await;
        if started.elapsed() > 2 * RETRY_GAP {
            failures = 0;
        }
        if error.is(Kind::Stale) && failures == 0 {
            failures += 1;
            continue;
        }
        let cause = one_line(&error.to_string());
        throttle.warn(format_args!(
            "{}: {cause}",
            if config.reads_wal { "not reading the WAL" } else { "capture" }
        ));
        // A scan may read a whole table, so one failure, or a restart of the database, does not call for it.
        failures = if capturer.note_error(Some(&cause)).await.is_ok() { failures + 1 } else { 0 };
        if failures < 2 || poll(capturer).await.is_err() {
            sleep(DATABASE_PAUSE).await;
        }
    }
}

/// Polls the sources' tables for a while.
async fn poll(capturer: &mut dyn Capturer) -> Result<()> {
    let end = Instant::now() + RETRY_GAP;
    let mut gap = IDLE_POLL;
    let mut unreported = capturer.time_to_report().await?.filter(|_| capturer.scans_all());
    while Instant::now() < end {
        let started = Instant::now();
        let found = capturer.scan().await?;
        if let Some(time) = unreported.take() {
            capturer.note_caught_up(time).await?;
        }
        gap = if found { BUSY_POLL } else { IDLE_POLL.min(gap * 2) };
        sleep(gap.max(started.elapsed() * if found { 1 } else { REST_PER_WORK })).await;
    }
    Ok(())
}
