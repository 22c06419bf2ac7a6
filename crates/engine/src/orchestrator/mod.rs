//! Runs sagas: one task for each that is live, and one commit for all their pending transitions.

mod cached;
mod caller;
mod catalog;
mod live;
mod participants;
mod picker;
mod placement;
mod post;
mod repair;
mod saga_files;
mod signal_routes;
mod start;
mod task;
mod transition;
mod view;

use std::{
    sync::{Arc, RwLock, atomic::AtomicBool},
    time::Duration,
};

use estorno_core::{config::Config, saga::Definition};
use estorno_store::{Letter, Result, SagaKey, SagaWrite, Share, Store, StoredSaga};
use tokio::{sync::Semaphore, time::sleep};
use tokio_util::task::TaskTracker;

use self::{
    catalog::Catalog, live::Live, participants::Participants, picker::Activity, signal_routes::SignalRoutes,
};
use crate::{committer::Committer, context::Context, files::Definitions, throttle::Throttle};

pub use catalog::Function;
pub use post::{PostError, Replied};
pub use repair::{Receipt, Repair, RepairResult};
pub use start::{NewSaga, StartError, enqueue};
pub use view::{SagaView, StepView};

const LOADING: usize = 6;

pub struct Orchestrator {
    context: Context,
    pub(crate) catalog: Catalog,
    participants: Participants,
    committer: Committer<SagaWrite>,
    /// For transitions that write to the outbox, so that a lock on it holds no others.
    emitter: Committer<SagaWrite>,
    /// With the routes' connections, for the same reason.
    outbox: Store,
    /// Bounds the sagas that have been read and not yet weighed.
    loading: Semaphore,
    activity: Activity,
    mailer: Committer<Letter>,
    live: Arc<Live>,
    signal_routes: SignalRoutes,
    /// What the routes of the outbox match, to tell whether one asks for a saga's news.
    topics: RwLock<Vec<String>>,
    is_overloaded: AtomicBool,
    tasks: TaskTracker,
    throttle: Throttle,
}

impl Orchestrator {
    pub(crate) fn new(context: Context, files: Definitions) -> Arc<Self> {
        let participants = Participants::new(context.clone());
        let outbox = context.for_work(Share::Routes).store;
        Arc::new(Self {
            emitter: Committer::spawn(outbox.clone()),
            outbox,
            loading: Semaphore::new(LOADING),
            activity: Activity::default(),
            catalog: Catalog::new(context.store.clone(), files, context.config().retention.sagas),
            committer: Committer::spawn(context.store.clone()),
            mailer: Committer::spawn(context.store.clone()),
            live: Live::new(participants.at_participants()),
            signal_routes: SignalRoutes::default(),
            topics: RwLock::default(),
            is_overloaded: AtomicBool::new(false),
            tasks: TaskTracker::new(),
            throttle: Throttle::default(),
            participants,
            context,
        })
    }

    /// Comes before any saga runs.
    pub(crate) async fn prepare(&self) -> Result<()> {
        self.catalog.publish_all().await?;
        self.refresh().await
    }

    pub(crate) async fn run(self: Arc<Self>) {
        let reload = self.catalog.follow_files(&self.context);
        let pin = self.catalog.keep_pinning(&self.context);
        let loops = futures_util::future::join4(self.keep_picking(), self.keep_refreshing(), reload, pin);
        self.context.stop.run_until_cancelled(loops).await;
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Calls in flight, and sagas that wait in memory for a permit, keep the settings that they began with.
    pub(crate) fn reconfigure(&self, config: &Config) {
        self.participants.reconfigure(&config.capacity);
    }

    /// What new sagas of this name start on.
    pub async fn present_definition(&self, name: &str) -> Result<Option<Arc<Definition>>> {
        self.catalog.named(name).await
    }

    /// The saga once it has ended, or as it stands after `patience`.
    pub async fn wait(&self, key: &SagaKey, patience: Duration) -> Result<Option<Arc<StoredSaga>>> {
        let store = &self.context.store;
        if !patience.is_zero() {
            let ended = async {
                match self.live.ended(key).await {
                    Some(saga) => Ok(Some(saga)),
                    None => wait_in_store(store, key).await,
                }
            };
            if let Some(Ok(ended)) =
                self.context.stop.run_until_cancelled(tokio::time::timeout(patience, ended)).await
            {
                return ended;
            }
        }
        Ok(store.saga(key).await?.map(Arc::new))
    }
}

/// The pauses of one who polls for something that is likely to happen soon.
fn growing_gaps() -> impl Iterator<Item = Duration> {
    std::iter::successors(Some(Duration::from_millis(5)), |gap| {
        Some((*gap * 3 / 2).min(Duration::from_millis(250)))
    })
}

/// Polls until the saga has ended, for a caller that is not running it. `None` if there is no such saga.
pub async fn wait_in_store(store: &Store, key: &SagaKey) -> Result<Option<Arc<StoredSaga>>> {
    let mut gaps = growing_gaps();
    loop {
        match store.saga(key).await? {
            Some(saga) if !saga.progress.state.has_ended() => sleep(gaps.next().unwrap_or_default()).await,
            ended => return Ok(ended.map(Arc::new)),
        }
    }
}
