//! Group commit: whatever gathered during one commit goes into the next.

use std::time::Instant;

use estorno_core::error::Kind;
use estorno_store::{KeyChange, KeyWrite, Letter, Result, SagaWrite, Store, unavailable};
use tokio::sync::{mpsc, oneshot};

use crate::telemetry::note_commit;

const GROUP: usize = 512;
/// A statement is in memory several times over while it is sent.
const GROUP_BYTES: usize = 2 << 20;

type Reply = oneshot::Sender<Result<bool>>;

pub(crate) trait Write: Sized + Send + Sync + 'static {
    fn size(&self) -> usize;
    /// Commits the group, and says of each write whether it applied.
    fn commit(store: &Store, group: &[Self]) -> impl Future<Output = Result<Vec<bool>>> + Send;
}

impl Write for SagaWrite {
    fn size(&self) -> usize {
        self.size()
    }

    async fn commit(store: &Store, group: &[Self]) -> Result<Vec<bool>> {
        store.write_sagas(group).await
    }
}

impl Write for KeyWrite {
    fn size(&self) -> usize {
        if let KeyChange::Finish(stored) = &self.change { stored.body.len() } else { 0 }
    }

    async fn commit(store: &Store, group: &[Self]) -> Result<Vec<bool>> {
        store.write_keys(group).await
    }
}

impl Write for Letter {
    fn size(&self) -> usize {
        self.mail.size()
    }

    async fn commit(store: &Store, group: &[Self]) -> Result<Vec<bool>> {
        Ok(vec![true; store.post(group).await?.len()])
    }
}

pub(crate) struct Committer<W>(mpsc::Sender<(W, Reply)>);

impl<W: Write> Committer<W> {
    /// Its task ends when it is dropped.
    pub fn spawn(store: Store) -> Self {
        let (sender, mut queue) = mpsc::channel::<(W, Reply)>(GROUP);
        tokio::spawn(async move {
            while let Some(first) = queue.recv().await {
                let mut group = Vec::new();
                let mut bytes = 0;
                for queued in std::iter::once(first).chain(std::iter::from_fn(|| queue.try_recv().ok())) {
                    bytes += W::size(&queued.0);
                    group.push(queued);
                    if group.len() == GROUP || bytes >= GROUP_BYTES {
                        break;
                    }
                }
                let (writes, replies): (Vec<_>, Vec<Reply>) = group.into_iter().unzip();
                let started = Instant::now();
                let results = commit(&store, &writes).await;
                note_commit(started.elapsed());
                for (reply, result) in replies.into_iter().zip(results) {
                    let _ = reply.send(result);
                }
            }
        });
        Self(sender)
    }

    /// Whether the write applied. After an error it may have, so the caller must reload.
    pub async fn write(&self, write: W) -> Result<bool> {
        let (reply, result) = oneshot::channel();
        let _ = self.0.send((write, reply)).await;
        result.await.unwrap_or_else(|_| Err(unavailable("this node is stopping")))
    }
}

/// Halves a group that the database rejects, so that one bad value fails no other.
async fn commit<W: Write>(store: &Store, writes: &[W]) -> Vec<Result<bool>> {
    let mut results = Vec::with_capacity(writes.len());
    let mut groups = vec![writes];
    while let Some(group) = groups.pop() {
        match W::commit(store, group).await {
            Ok(applied) => results.extend(applied.into_iter().map(Ok)),
            Err(error) if error.is(Kind::Rejected) && group.len() > 1 => {
                let (first, second) = group.split_at(group.len() / 2);
                groups.extend([second, first]);
            }
            Err(error) => results.extend(std::iter::repeat_n(Err(error), group.len())),
        }
    }
    results
}
