//! An operator's signal or repair: checked, posted to each saga, and followed until the owner has applied it.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
    time::{Duration, Instant},
};

use estorno_core::{
    invalid, limits,
    saga::{Content, Happening, Mail, Saga, Unfit, Wakeup},
    text::one_line,
};
use estorno_store::{Letter, Result, SagaAddress, SagaKey, Store};
use serde::Serialize;

use super::{Orchestrator, catalog::SHORTEST_PIN, growing_gaps, post::new_mail};

const BATCH: usize = 256;
/// For the owners of one batch.
const PATIENCE: Duration = Duration::from_secs(5);

const PAST_WITHIN: &str = "`retry.within` has passed, so its participant may act twice: check there, and then resolve this saga or retry it by its id";

pub struct Repair {
    mail: Mail,
    /// The operator has not looked at each saga.
    is_by_filter: bool,
}

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct Receipt {
    #[serde(flatten)]
    pub saga: SagaKey,
    pub result: RepairResult,
    /// Why it did not apply, or what follows from a `resolve` or an upgrade.
    pub detail: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = Verdict)]
pub enum RepairResult {
    Applied,
    /// It is stored, and the saga's history will say what came of it.
    Pending,
    Missing,
    Invalid,
    /// It does not apply to the saga as it stands.
    Ignored,
}

impl Receipt {
    fn new(saga: &SagaKey, result: RepairResult, detail: impl Into<Option<String>>) -> Self {
        Self { saga: saga.clone(), result, detail: detail.into() }
    }
}

impl Repair {
    /// How many a filter takes, unless it says.
    pub const USUAL_SAGAS: usize = 10_000;

    pub fn new(content: Content, note: Option<&str>) -> Result<Self> {
        let note = limits::checked_note(note)?;
        if note.is_none() && matches!(content, Content::Resolve { .. }) {
            return Err(invalid!(
                "resolving needs a note that says how you know: `--note`, or `note` over HTTP"
            ));
        }
        Ok(Self { mail: new_mail(content, note.map(one_line)), is_by_filter: false })
    }

    pub fn by_filter(self) -> Self {
        Self { is_by_filter: true, ..self }
    }

    /// A node passes itself, which spares its own sagas the wait for a poll.
    pub async fn send(
        &self,
        store: &Store,
        sagas: &[SagaKey],
        node: Option<&Arc<Orchestrator>>,
    ) -> Result<Vec<Receipt>> {
        let mut receipts = Vec::new();
        let mut definitions = HashMap::new();
        let mut is_worth_waiting = store.live_nodes().await? > 0;
        for batch in sagas.chunks(BATCH) {
            let mut addresses = Vec::new();
            let mut effects = Vec::new();
            for key in batch {
                let Some(stored) = store.saga(key).await? else {
                    receipts.push(Receipt::new(
                        key,
                        RepairResult::Missing,
                        "there is no such saga".to_owned(),
                    ));
                    continue;
                };
                let definition = match definitions.entry(stored.definition.clone()) {
                    Entry::Occupied(known) => Arc::clone(known.get()),
                    Entry::Vacant(new) => {
                        new.insert(Arc::new(store.definition(&stored.definition).await?)).clone()
                    }
                };
                let saga = Saga::new(stored.run, definition, stored.progress);
                let is_blind_retry = self.is_by_filter && matches!(self.mail.content, Content::Retry);
                if is_blind_retry && saga.may_act_twice_on_retry(self.mail.sent_at) {
                    receipts.push(Receipt::new(key, RepairResult::Ignored, PAST_WITHIN.to_owned()));
                    continue;
                }
                let mail = self.mail.clone();
                match crate::effort::evaluate(move || saga.clone().check(&mail)).await {
                    Err(Unfit::Invalid(why)) => receipts.push(Receipt::new(key, RepairResult::Invalid, why)),
                    // A late signal is posted all the same, so that the history shows it.
                    Err(Unfit::Late(why)) if !matches!(self.mail.content, Content::Signal { .. }) => {
                        receipts.push(Receipt::new(key, RepairResult::Ignored, why));
                    }
                    checked => {
                        addresses.push(SagaAddress { key: key.clone(), shard: stored.shard });
                        effects.push(checked.ok().flatten());
                    }
                }
            }
            if addresses.is_empty() {
                continue;
            }
            let letters: Vec<_> = addresses
                .iter()
                .map(|saga| Letter { to: saga.key.clone(), mail: self.mail.clone() })
                .collect();
            if let Content::Upgrade { definition: Some(definition), .. } = &self.mail.content {
                store.pin_definition(definition, SHORTEST_PIN).await?;
            }
            let posted = store.post(&letters).await?;
            node.into_iter()
                .for_each(|node| addresses.iter().for_each(|saga| node.wake(saga.clone(), Wakeup::Mail)));
            is_worth_waiting = is_worth_waiting && is_applied_soon(store, &posted).await?;
            for (SagaAddress { key, .. }, effect) in addresses.iter().zip(effects) {
                receipts.push(self.receipt(store, key, effect).await?);
            }
        }
        Ok(receipts)
    }

    async fn receipt(&self, store: &Store, key: &SagaKey, effect: Option<String>) -> Result<Receipt> {
        let pending = |when: &str| {
            let effect = effect.as_ref().map(|effect| format!(". {effect}")).unwrap_or_default();
            Receipt::new(key, RepairResult::Pending, format!("it is stored, and applies once {when}{effect}"))
        };
        let history = match store.saga(key).await? {
            Some(saga) => store.history(&saga).await?,
            None => Vec::new(),
        };
        let entry = history.into_iter().rfind(|entry| entry.request.as_ref() == Some(&self.mail.id));
        Ok(match entry.map(|entry| (entry.what, entry.detail)) {
            None => pending("a node runs the saga"),
            Some((Happening::Deferred, _)) => pending("the step is free"),
            Some((Happening::Ignored, why)) => Receipt::new(key, RepairResult::Ignored, why),
            Some(_) => Receipt::new(key, RepairResult::Applied, effect),
        })
    }
}

async fn is_applied_soon(store: &Store, posted: &[i64]) -> Result<bool> {
    let started = Instant::now();
    for gap in growing_gaps().take_while(|_| started.elapsed() < PATIENCE) {
        tokio::time::sleep(gap).await;
        if !store.has_mail(posted).await? {
            return Ok(true);
        }
    }
    Ok(false)
}
