//! What Estorno knows of other services: `[[peer]]`, `[[consumer]]` and `[[probe]]`.

use std::{collections::HashSet, path::Path, time::Duration};

use jiff::Timestamp;
use serde::Deserialize;
use toml::Spanned;

use super::{Database, File, Reader, Start, Text, not_empty, route};
use crate::{
    limits,
    source::{Problem, span},
    text::{matches_pattern, nearest, parse_name},
};

/// For a consumer that sets none, and for a route with no consumer.
pub const BUDGET: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PeerTable {
    name: Text,
    database: Text,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ConsumerTable {
    name: Text,
    peer: Option<Text>,
    route: Text,
    topics: Option<Spanned<Vec<String>>>,
    budget: Option<Text>,
    start: Option<Spanned<toml::Value>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ProbeTable {
    name: Text,
    peer: Option<Text>,
    sql: Option<Text>,
    url: Option<Text>,
}

pub struct Others {
    pub peers: Vec<Peer>,
    pub consumers: Vec<Consumer>,
    pub probes: Vec<Probe>,
}

pub struct Peer {
    pub name: String,
    /// An error here fails only the commands that need the peer.
    pub database: Result<Database, Problem>,
}

/// Who should handle a route's events.
pub struct Consumer {
    /// Its name in the inbox.
    pub name: String,
    /// Whose inbox that is, if not this database's.
    pub peer: Option<String>,
    pub route: String,
    pub budget: Duration,
    topics: Option<Vec<String>>,
    start: Option<Timestamp>,
}

pub struct Probe {
    pub name: String,
    /// An error here fails only `rehearse`.
    pub target: Result<ProbeTarget, Problem>,
}

pub enum ProbeTarget {
    Query { peer: Option<String>, sql: String },
    Page(url::Url),
}

impl Consumer {
    pub fn expects(&self, topic: &str, created_at: Timestamp) -> bool {
        let matches = |topics: &Vec<String>| topics.iter().any(|pattern| matches_pattern(pattern, topic));
        self.topics.as_ref().is_none_or(matches) && self.start.is_none_or(|start| created_at >= start)
    }
}

/// `what` is the kind of thing that `name` should be one of.
pub fn check_known<'a>(
    what: &str,
    name: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> Result<String, String> {
    match nearest(name, known) {
        Some(found) if found == name => Ok(name.to_owned()),
        Some(found) => Err(format!("no {what} is named `{name}`; did you mean `{found}`?")),
        None => Err(format!("no {what} is named `{name}`; there is none")),
    }
}

impl Others {
    pub(super) fn read(file: &File, reader: Reader, folder: &Path) -> Result<Self, Problem> {
        let source = reader.source;
        let lists = [
            ("peers", Vec::from_iter(file.peer.iter().map(|peer| &peer.name))),
            ("probes", file.probe.iter().map(|probe| &probe.name).collect()),
        ];
        for (what, names) in lists {
            let mut seen = HashSet::new();
            source.check([
                (
                    names.get(limits::OTHERS).map(|name| name.span()),
                    false,
                    &*format!("there may be at most {} {what}", limits::OTHERS),
                ),
                (
                    names.iter().find(|name| !seen.insert(name.get_ref())).map(|name| name.span()),
                    false,
                    &format!("two {what} have this name"),
                ),
            ])?;
        }
        let peer = |name: &Option<Text>| {
            source.read_optional(name, |name| {
                check_known("peer", name, file.peer.iter().map(|peer| &**peer.name.get_ref()))
            })
        };
        let peers = file.peer.iter().map(|table| {
            let name = source.read(&table.name, |name| parse_name("peer", name))?;
            Ok(Peer { name, database: reader.read(&table.database, |url| Database::parse(&url, folder)) })
        });
        let consumers = file.consumer.iter().map(|table| table.read(file, reader, peer(&table.peer)?));
        let probes = file.probe.iter().map(|table| table.read(reader, peer(&table.peer)?));
        Ok(Self {
            peers: peers.collect::<Result<_, Problem>>()?,
            consumers: consumers.collect::<Result<_, _>>()?,
            probes: probes.collect::<Result<_, _>>()?,
        })
    }
}

impl ConsumerTable {
    fn read(&self, file: &File, reader: Reader, peer: Option<String>) -> Result<Consumer, Problem> {
        let source = reader.source;
        let route = source.read(&self.route, |name| {
            match file.route.iter().find(|route| route.name.get_ref() == name) {
                Some(route) if route.reads_a_broker() => Err(
                    "this route reads a broker: declare its consumer at the service that writes the events"
                        .to_owned(),
                ),
                _ => check_known("route", name, file.route.iter().map(|route| &**route.name.get_ref())),
            }
        })?;
        let start = source.read_optional(&self.start, |start| match route::parse_start(start) {
            Ok(Start::At(time)) => Ok(time),
            _ => Err("a consumer's `start` is a time such as \"2026-01-31T00:00:00Z\"".to_owned()),
        })?;
        Ok(Consumer {
            name: source.read(&self.name, |name| not_empty(name.clone()))?,
            budget: source.duration(&self.budget)?.unwrap_or(BUDGET),
            topics: source.read_optional(&self.topics, |topics| route::check_topics(topics))?,
            peer,
            route,
            start,
        })
    }
}

impl ProbeTable {
    fn read(&self, reader: Reader, peer: Option<String>) -> Result<Probe, Problem> {
        reader.source.check([(span(&self.peer), self.sql.is_some(), "`peer` needs `sql`")])?;
        let target = match (&self.sql, &self.url) {
            (Some(sql), None) => Ok(ProbeTarget::Query { peer, sql: sql.get_ref().clone() }),
            (None, Some(url)) => reader.read(url, |url| match url::Url::parse(&url) {
                Ok(url) if url.scheme().starts_with("http") => Ok(ProbeTarget::Page(url)),
                _ => Err("a probe's `url` starts with http:// or https://".to_owned()),
            }),
            _ => return Err(reader.source.problem_at(self.name.span(), "a probe has either `sql` or `url`")),
        };
        Ok(Probe { name: self.name.get_ref().clone(), target })
    }
}
