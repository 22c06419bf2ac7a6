//! Marks the sources' rows as sent, and prunes them.

use std::{convert::Infallible, sync::Arc, time::Duration};

use estorno_store::{Error, SourceCleanup};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::{LEASE, REST_PER_WORK, RETRY_GAP};
use crate::{
    throttle::Throttle,
    troubles::{Subject, Troubles},
};

const MARK_GAP: Duration = Duration::from_millis(200);

pub(super) async fn clean_up(
    current: watch::Receiver<Option<Arc<dyn SourceCleanup>>>,
    throttle: &Throttle,
    troubles: &Troubles,
) -> Infallible {
    let mut next_prune = Instant::now();
    let subject = Subject::new("sources", "", Some(LEASE));
    loop {
        let cleanup = current.borrow().clone();
        let started = Instant::now();
        let done = async {
            let Some(cleanup) = cleanup else { return Ok(false) };
            // A source whose marking fails must not stop the pruning of others.
            let marked = cleanup.mark_sent().await;
            let mut has_more = false;
            if let Some(retention) = cleanup.retention().filter(|_| started >= next_prune) {
                match cleanup.prune().await? {
                    true => has_more = true,
                    false => {
                        next_prune = Instant::now()
                            + (retention / 4).clamp(RETRY_GAP, 60 * RETRY_GAP).max(started.elapsed() * 20)
                    }
                }
            }
            Ok::<_, Error>(marked? || has_more)
        };
        let done =
            done.await.inspect_err(|error| throttle.warn(format_args!("cannot mark or prune rows: {error}")));
        troubles.note(&subject, &done);
        sleep(if let Ok(true) = done {
            started.elapsed()
        } else {
            MARK_GAP.max(started.elapsed() * REST_PER_WORK)
        })
        .await;
    }
}
