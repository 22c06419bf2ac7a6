//! `[orchestrator]` and `[[participant]]`.

use std::collections::HashMap;

use serde::Deserialize;
use toml::Spanned;

use super::{File, Reader, Text};
use crate::{limits, source::Problem};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct OrchestratorTable {
    concurrency: Option<Spanned<usize>>,
    backlog: Option<Spanned<usize>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ParticipantTable {
    url: Text,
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
        let (source, table) = (reader.source, &file.orchestrator);
        let concurrency = |&calls: &usize| match calls {
            1..=limits::PARTICIPANT_CONCURRENCY => Ok(calls),
            _ => Err(format!("`concurrency` must be from 1 to {}", limits::PARTICIPANT_CONCURRENCY)),
        };
        let mut by_origin = HashMap::new();
        for participant in &file.participant {
            let origin = reader.read(&participant.url, |url| match origin_of(&url) {
                Some(origin) if by_origin.contains_key(&origin) => {
                    Err("two participants have this host and port".into())
                }
                origin => origin.ok_or("not a URL such as \"https://payments.example\"".to_owned()),
            })?;
            by_origin.insert(origin, source.read(&participant.concurrency, concurrency)?);
        }
        let backlog = source.read_optional(&table.backlog, |&sagas| match sagas {
            0 => Err("`backlog` must be at least 1".to_owned()),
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
