//! Runs sagas: one task for each that is live, and one commit for all their pending transitions.

mod live;
mod start;
mod task;
mod view;

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock, Mutex},
    time::Duration,
};

use estorno_core::{saga::Definition, source::Source};
use estorno_store::{Error, Result, SHARDS, SagaKey, SagaWrite, Store, StoredSaga};
use jiff::Timestamp;
pub use start::{NewSaga, StartError, enqueue};
use tokio::{sync::oneshot, time::sleep};
use tokio_util::task::TaskTracker;
pub use view::SagaView;

use self::{live::Live, task::Task};
use crate::{Context, committer::Committer, files::Definitions, throttle::Throttle};

const POLL_GAP: Duration = Duration::from_millis(100);

static SHARD_LEASES: LazyLock<Vec<String>> =
    LazyLock::new(|| (0..SHARDS).map(|shard| format!("sagas:{shard}")).collect());

pub(crate) fn lease_names() -> impl Iterator<Item = String> {
    SHARD_LEASES.iter().cloned()
}

fn lease_name(shard: i64) -> &'static str {
    &SHARD_LEASES[shard as usize]
}

pub struct Orchestrator {
    context: Context,
    /// What new sagas start on, by name.
    current: Definitions,
    /// What running sagas started on, by hash.
    pinned: Mutex<HashMap<String, Arc<Definition>>>,
    committer: Committer<SagaWrite>,
    live: Arc<Live>,
    tasks: TaskTracker,
    throttle: Throttle,
}

impl Orchestrator {
    pub(crate) fn new(context: Context, current: Definitions) -> Arc<Self> {
        Arc::new(Self {
            pinned: Mutex::new(
                current.values().map(|definition| (definition.hash.clone(), definition.clone())).collect(),
            ),
            committer: Committer::spawn(context.store.clone()),
            live: Arc::default(),
            tasks: TaskTracker::new(),
            throttle: Throttle::default(),
            context,
            current,
        })
    }

    /// Makes a saga durable, or finds it there already.
    pub async fn start(
        self: &Arc<Self>,
        new: NewSaga<'_>,
    ) -> std::result::Result<Arc<StoredSaga>, StartError> {
        let Context { store, leases, stop, .. } = &self.context;
        if !leases.has_started() {
            return Err(Error::Unavailable("this node has not reached it yet".into()).into());
        }
        if !self.current.contains_key(new.name) {
            return new.find_without_definition(store, &self.current).await;
        }
        let (mut stored, definition) = new.prepare(&self.current)?;
        let owned = (0..SHARDS)
            .map(|offset| (stored.shard + offset) % SHARDS)
            .find_map(|shard| Some((shard, leases.get(lease_name(shard))?)));
        if let Some((shard, token)) = owned.filter(|_| !stop.is_cancelled())
            && let Some(slot) = self.live.admit_new(stored.key())
        {
            // The insert carries the first intent, which saves a commit. It runs in the saga's own task, so
            // a caller that hangs up cannot leave an intent with no call.
            stored.shard = shard;
            let (report, inserted) = oneshot::channel();
            self.tasks.spawn(Task::new(self.clone(), slot, token).begin(stored.clone(), definition, report));
            if let Some(saga) = inserted.await.unwrap_or(Ok(None))? {
                return Ok(saga);
            }
            if let Some(saga) = start::find_same(store, &stored).await? {
                return Ok(saga);
            }
        }
        let stored = Arc::new(stored);
        let inserted = self.committer.write(SagaWrite { saga: stored.clone(), fence: None }).await?;
        start::settle(store, stored, inserted).await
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

    /// Picks up the sagas that are due and not live: after a crash, a takeover, a long wait or a backlog.
    pub(crate) async fn run(self: Arc<Self>) {
        let polls = async {
            loop {
                if let Err(error) = self.pick_up().await {
                    self.throttle.warn(format_args!("cannot look for sagas to resume: {error}"));
                }
                let _ = tokio::time::timeout(POLL_GAP, self.live.room_for_backlog()).await;
            }
        };
        self.context.stop.run_until_cancelled(polls).await;
        self.tasks.close();
        self.tasks.wait().await;
    }

    async fn pick_up(self: &Arc<Self>) -> Result<()> {
        let Context { store, leases, .. } = &self.context;
        let shards: Vec<_> = (0..SHARDS).filter(|&shard| leases.get(lease_name(shard)).is_some()).collect();
        let due = store.due_sagas(&shards, Timestamp::now(), live::LIMIT + 1).await?;
        self.live.set_backlog(due.len() > live::LIMIT);
        for (key, shard) in due {
            if let Some(token) = leases.get(lease_name(shard))
                && let Some(slot) = self.live.admit(key)
            {
                self.tasks.spawn(Task::new(self.clone(), slot, token).resume());
            }
        }
        Ok(())
    }

    async fn pinned_definition(&self, hash: &str) -> Result<Arc<Definition>> {
        let cache = || self.pinned.lock().expect("no panic holds this lock");
        if let Some(definition) = cache().get(hash) {
            return Ok(definition.clone());
        }
        let text = self.context.store.definition_text(hash).await?;
        let definition = Definition::parse_pinned(Source { path: hash, text: &text });
        let definition = Arc::new(definition.map_err(|problem| Error::Corrupt(problem.to_string()))?);
        cache().insert(hash.to_owned(), definition.clone());
        Ok(definition)
    }
}

/// Polls until the saga has ended, for a caller that is not running it. `None` if there is no such saga.
pub async fn wait_in_store(store: &Store, key: &SagaKey) -> Result<Option<Arc<StoredSaga>>> {
    let mut gap = Duration::from_millis(10);
    loop {
        match store.saga(key).await? {
            Some(saga) if !saga.progress.state.has_ended() => sleep(gap).await,
            ended => return Ok(ended.map(Arc::new)),
        }
        gap = (gap * 2).min(Duration::from_millis(250));
    }
}
