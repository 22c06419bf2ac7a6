//! Notices that the tables have changed under a node: upgraded by a newer version, or copied to another cluster.

use std::time::Duration;

use estorno_core::error::{Kind, Recovery};
use estorno_store::{Result, Share, Store};

use crate::{context::Context, throttle::Throttle};

const CHECK_GAP: Duration = Duration::from_secs(2);
/// It may rewrite the whole outbox.
const ADOPTION_DEADLINE: Duration = Duration::from_secs(3600);

/// Fails unless the tables are the ones that this version expects. It carries on in a copy of them.
pub(crate) async fn check(store: &Store) -> Result<()> {
    match store.check_schema().await {
        Err(error) if error.is(Kind::Copied) => {
            tracing::warn!(
                "this database is a copy: finding each route's place in it. Some events may repeat"
            );
            store.for_work(Share::Upkeep, ADOPTION_DEADLINE).adopt_copy().await.map(drop)
        }
        checked => checked,
    }
}

/// Stops the node, and says why, if the tables become newer than it knows, or unsafe to use.
pub(crate) async fn watch(context: Context) -> Result<()> {
    let throttle = Throttle::default();
    let checks = async {
        loop {
            tokio::time::sleep(CHECK_GAP).await;
            let Err(error) = check(&context.store).await else { continue };
            match error.recovery() {
                Recovery::Stop => return error,
                // The lease's renewal reports that.
                Recovery::Retry => {}
                Recovery::Reload => throttle.warn(format_args!("cannot check the tables: {error}")),
            }
        }
    };
    let refusal = context.stop.run_until_cancelled(checks).await;
    context.stop.cancel();
    refusal.map_or(Ok(()), Err)
}
