//! Applies retention and looks for unrouted events, on one node at a time.

use std::time::{Duration, Instant};

use estorno_core::config::Retention;

use crate::{context::Context, throttle::Throttle, troubles::Subject};

/// The name is stored, and `status` shows it.
pub(crate) const LEASE: &str = "janitor";
/// A pass over a large backlog that cannot be deleted yet takes at most this share of the time.
const REST_PER_WORK: u32 = 10;
const SCAN_GAP: Duration = Duration::from_secs(5);

pub(crate) async fn run(context: Context, retention: Retention) {
    let shortest = retention.outbox.min(retention.idempotency).min(retention.steps.unwrap_or(Duration::MAX));
    let gap = (shortest / 4).clamp(Duration::from_millis(500), Duration::from_secs(60));
    let throttle = Throttle::default();
    let [purging, scanning] = ["retention", "survey"].map(|work| Subject::new(work, "", Some(LEASE)));
    let passes = async {
        loop {
            // No fence is needed: each delete checks its own conditions.
            drop(context.leases.hold(LEASE).await);
            let started = Instant::now();
            let purged = context.store.purge(retention).await;
            context.troubles.note(&purging, &purged);
            let rest = match purged {
                Ok(0) => started.elapsed() * REST_PER_WORK,
                Ok(_) => started.elapsed(),
                Err(error) => {
                    throttle.warn(format_args!("cannot apply retention: {error}"));
                    tokio::time::sleep(gap.min(SCAN_GAP)).await;
                    continue;
                }
            };
            tokio::time::sleep(rest.max(gap)).await;
        }
    };
    let scans = async {
        loop {
            drop(context.leases.hold(LEASE).await);
            let started = Instant::now();
            let scanned = context.store.refresh_unrouted_scan().await;
            context.troubles.note(&scanning, &scanned);
            if let Err(error) = scanned {
                throttle.warn(format_args!("cannot look for unrouted events: {error}"));
            }
            tokio::time::sleep(SCAN_GAP.max(started.elapsed() * REST_PER_WORK)).await;
        }
    };
    context.stop.run_until_cancelled(async { tokio::join!(passes, scans) }).await;
}
