//! `[orchestrator]` and `[[participant]]`.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{File, Reader};
use crate::{
    error::Result,
    invalid, limits,
    source::Problem,
    spanned::{Spanned, Text},
};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct OrchestratorTable {
    /// Calls in flight to each participant. Default: 64
    #[schemars(range(min = 1, max = limits::PARTICIPANT_CONCURRENCY))]
    concurrency: Option<Spanned<usize>>,
    /// Sagas waiting for their turn, past which starts get 429. Default: 100000
    #[schemars(range(min = 1))]
    backlog: Option<Spanned<usize>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ParticipantTable {
    /// Its scheme, host and port
    url: Text,
    /// Calls in flight
    #[schemars(range(min = 1, max = limits::PARTICIPANT_CONCURRENCY))]
    concurrency: Spanned<usize>,
}

/// How much work the orchestrator takes on.
#[derive(Clone)]
pub struct Capacity {
    /// Sagas that could move and wait for their turn, past which starts are refused.
    pub backlog: usize,
    default: usize,
    by_origin: HashMap<String, usize>,
}

/// The scheme, host and port that make one participant.
pub fn origin_of(url: &str) -> Option<String> {
    let origin = url::Url::parse(url).ok()?.origin();
    origin.is_tuple().then(|| origin.ascii_serialization())
}

impl Capacity {
    pub(super) fn read(file: &File, reader: Reader) -> Result<Self, Problem> {
        let source = reader.source;
        let table = &file.orchestrator;
        let concurrency = |&calls: &usize| match calls {
            1..=limits::PARTICIPANT_CONCURRENCY => Ok(calls),
            _ => Err(invalid!("`concurrency` must be from 1 to {}", limits::PARTICIPANT_CONCURRENCY)),
        };
        let mut by_origin = HashMap::new();
        for participant in &file.participant {
            let origin = reader.read(&participant.url, |url| match origin_of(&url) {
                Some(origin) if by_origin.contains_key(&origin) => {
                    Err(invalid!("two participants have this host and port"))
                }
                origin => origin.ok_or_else(|| invalid!("not a URL such as \"https://payments.example\"")),
            })?;
            by_origin.insert(origin, source.read(&participant.concurrency, concurrency)?);
        }
        let backlog = source.read_optional(&table.backlog, |&sagas| match sagas {
            0 => Err(invalid!("`backlog` must be at least 1")),
            _ => Ok(sagas),
        })?;
        Ok(Self {
            backlog: backlog.unwrap_or(100_000),
            default: source.read_optional(&table.concurrency, concurrency)?.unwrap_or(64),
            by_origin,
        })
    }

    /// The most calls that one node has in flight to a participant.
    pub fn concurrency(&self, participant: &str) -> usize {
        self.by_origin.get(participant).copied().unwrap_or(self.default)
    }
}
