//! `estorno.toml`.

mod broker;
mod capture;
pub mod conninfo;
mod database;
mod orchestrator;
mod others;
mod proxy;
mod route;
mod shape;

use std::{
    collections::HashSet,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

pub use broker::{Broker, BrokerKind};
pub use capture::{Capture, Converter, Mapping};
pub use database::Database;
pub use orchestrator::{Capacity, origin_of};
pub use others::{BUDGET, Consumer, Others, Peer, Probe, ProbeTarget, check_known};
pub use proxy::{OnUnknown, Proxy};
pub use route::{Destination, Intake, Route, Start};
use serde::Deserialize;
pub use shape::{Shape, Shaped};
use toml::Spanned;

use crate::{
    environment::{Environment, Unresolved},
    limits,
    source::{Problem, Source, parse_duration},
    text::normalized,
};

const DAY: Duration = Duration::from_secs(24 * 3600);

type Text = Spanned<String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    database: Text,
    service: Option<Text>,
    listen: Option<Text>,
    token: Option<Text>,
    read_token: Option<Text>,
    sagas: Option<Text>,
    flows: Option<Text>,
    lease: Option<Text>,
    stalled_after: Option<Text>,
    #[serde(default)]
    outbox: OutboxTable,
    #[serde(default)]
    retention: RetentionTable,
    #[serde(default)]
    orchestrator: orchestrator::OrchestratorTable,
    #[serde(default)]
    participant: Vec<orchestrator::ParticipantTable>,
    #[serde(default)]
    route: Vec<route::RouteTable>,
    #[serde(default)]
    proxy: Vec<proxy::ProxyTable>,
    #[serde(default)]
    source: Vec<capture::SourceTable>,
    #[serde(default)]
    peer: Vec<others::PeerTable>,
    #[serde(default)]
    consumer: Vec<others::ConsumerTable>,
    #[serde(default)]
    probe: Vec<others::ProbeTable>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct OutboxTable {
    capture: Option<Text>,
    wal_database: Option<Text>,
    max_retained_wal: Option<Text>,
    retention: Option<Text>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct RetentionTable {
    inbox: Option<Text>,
    sagas: Option<Text>,
    steps: Option<Text>,
    idempotency: Option<Text>,
}

/// The part of the configuration that an operator's command needs, so it runs without the other secrets.
pub struct Basics {
    pub database: Database,
    pub sagas: Folder,
    pub flows: Folder,
    pub service: String,
    pub others: Others,
    pub route_names: Vec<String>,
    pub capture: Capture,
    pub retention: Retention,
    /// Work that is owed and has not moved for this long is reported.
    pub stalled_after: Duration,
}

#[derive(Clone)]
pub struct Folder {
    pub path: PathBuf,
    /// The default folder may be absent; one that the file names may not.
    pub named: bool,
}

pub struct Config {
    pub database: Database,
    pub sagas: Folder,
    pub flows: Folder,
    pub others: Others,
    pub service: String,
    pub listen: SocketAddr,
    pub token: Option<String>,
    pub read_token: Option<String>,
    pub lease: Duration,
    pub stalled_after: Duration,
    pub retention: Retention,
    pub capture: Capture,
    pub capacity: Capacity,
    pub routes: Vec<Route>,
    pub proxies: Vec<Proxy>,
}

#[derive(Debug, Clone, Copy)]
pub struct Retention {
    pub outbox: Duration,
    pub inbox: Duration,
    pub sagas: Duration,
    pub steps: Option<Duration>,
    pub idempotency: Duration,
}

/// Reads strings with their `${NAME}`s resolved.
#[derive(Clone, Copy)]
struct Reader<'a> {
    source: Source<'a>,
    environment: &'a Environment,
}

impl Reader<'_> {
    fn read<T>(&self, value: &Text, convert: impl FnOnce(String) -> Result<T, String>) -> Result<T, Problem> {
        self.source.read(value, |text| match text.strip_prefix('$') {
            Some(name) if self.environment.get(name).is_ok() => {
                Err(format!("to read a variable, write `${{{name}}}`"))
            }
            _ => convert(Unresolved::parse(text)?.resolve(self.environment)?),
        })
    }

    fn optional<T>(
        &self,
        value: &Option<Text>,
        convert: impl FnOnce(String) -> Result<T, String>,
    ) -> Result<Option<T>, Problem> {
        value.as_ref().map(|value| self.read(value, convert)).transpose()
    }

    fn duration(&self, value: &Option<Text>) -> Result<Option<Duration>, Problem> {
        self.optional(value, |text| parse_duration(&text))
    }
}

fn not_empty(text: String) -> Result<String, String> {
    if text.trim().is_empty() { Err("this value is empty".to_owned()) } else { Ok(text) }
}

impl Basics {
    /// Relative paths start from `folder`.
    pub fn parse(source: Source, folder: &Path, environment: &Environment) -> Result<Self, Problem> {
        Self::read(&source.parse()?, Reader { source, environment }, folder)
    }

    fn read(file: &File, reader: Reader, folder: &Path) -> Result<Self, Problem> {
        let beside = |value: &Option<Text>, default: &str| {
            let named = reader.optional(value, not_empty)?;
            Ok(Folder { path: folder.join(named.as_deref().unwrap_or(default)), named: named.is_some() })
        };
        let database = reader.read(&file.database, |url| Database::parse(&url, folder))?;
        let stalled_after = reader.optional(&file.stalled_after, |text| match parse_duration(&text)? {
            patience if patience >= Duration::from_secs(1) => Ok(patience),
            _ => Err("`stalled_after` must be at least 1s".to_owned()),
        })?;
        Ok(Self {
            stalled_after: stalled_after.unwrap_or(Duration::from_secs(60)),
            capture: Capture::read(file, reader, &database)?,
            // Only a label here, so an unset variable is no reason to fail.
            service: reader
                .optional(&file.service, not_empty)
                .ok()
                .flatten()
                .unwrap_or_else(|| database.name()),
            database,
            sagas: beside(&file.sagas, "sagas")?,
            flows: beside(&file.flows, "flows")?,
            others: Others::read(file, reader, folder)?,
            retention: Retention::read(file, reader)?,
            route_names: file.route.iter().map(|route| normalized(route.name.get_ref())).collect(),
        })
    }
}

impl Config {
    /// Relative paths start from `folder`.
    pub fn parse(source: Source, folder: &Path, environment: &Environment) -> Result<Self, Problem> {
        let file: File = source.parse()?;
        let reader = Reader { source, environment };
        let Basics { database, sagas, flows, others, retention, capture, stalled_after, .. } =
            Basics::read(&file, reader, folder)?;
        capture.wal_database.as_ref().map_err(Problem::clone)?;
        others.peers.iter().try_for_each(|peer| peer.database.as_ref().map(drop).map_err(Problem::clone))?;

        let token = reader.optional(&file.token, parse_token)?;
        let read_token = reader.optional(&file.read_token, |text| match &token {
            Some(token) if *token != text => parse_token(text),
            Some(_) => Err("`read_token` must differ from `token`".to_owned()),
            None => Err("`read_token` needs a `token` too".to_owned()),
        })?;
        let listen = reader.optional(&file.listen, |text| match parse_address(&text)? {
            address if address.ip().is_loopback() || token.is_some() => Ok(address),
            _ => Err("listening beyond loopback needs a `token`".to_owned()),
        })?;
        let lease = reader.optional(&file.lease, |text| match parse_duration(&text)? {
            lease if lease >= Duration::from_secs(1) => Ok(lease),
            _ => Err("`lease` must be at least 1s".to_owned()),
        })?;

        if let Some(route) = file.route.get(limits::ROUTES) {
            return Err(source
                .problem_at(route.name.span(), format!("there may be at most {} routes", limits::ROUTES)));
        }
        let mut names = HashSet::new();
        if let Some(route) = file.route.iter().find(|route| !names.insert(normalized(route.name.get_ref()))) {
            return Err(source.problem_at(route.name.span(), "two routes have this name"));
        }
        let service = reader.optional(&file.service, not_empty)?.unwrap_or_else(|| database.name());
        Ok(Self {
            listen: listen.unwrap_or(SocketAddr::from(([127, 0, 0, 1], 7070))),
            lease: lease.unwrap_or(Duration::from_secs(10)),
            retention,
            stalled_after,
            capacity: Capacity::read(&file, reader)?,
            proxies: (1..)
                .zip(&file.proxy)
                .map(|(place, proxy)| proxy.read(reader, place))
                .collect::<Result<_, _>>()?,
            routes: file.route.iter().map(|route| route.read(reader, &service)).collect::<Result<_, _>>()?,
            service,
            capture,
            database,
            sagas,
            flows,
            others,
            token,
            read_token,
        })
    }
}

/// One that ends in a line break, as a mounted secret may, could never be sent.
fn parse_token(text: String) -> Result<String, String> {
    match not_empty(text)? {
        text if text.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(text),
        _ => Err("a token has only visible ASCII characters: no space and no line break".to_owned()),
    }
}

fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let numeric = text.replace("localhost:", "127.0.0.1:");
    numeric.parse().map_err(|_| "not an address and port such as \"127.0.0.1:7070\"".to_owned())
}

impl Retention {
    fn read(file: &File, reader: Reader) -> Result<Self, Problem> {
        let outbox = reader.duration(&file.outbox.retention)?.unwrap_or(7 * DAY);
        let outliving_repeats = |key: &str, value: &Option<Text>| {
            let kept = reader.duration(value)?.unwrap_or(30 * DAY);
            match value.as_ref().or(file.outbox.retention.as_ref()) {
                Some(blamed) if kept < outbox => Err(reader.source.problem_at(
                    blamed.span(),
                    format!(
                        "`retention.{key}` ({}) is shorter than `outbox.retention` ({}), so a replayed event could \
                         take effect twice; raise `{key}` under [retention]",
                        value.as_ref().map_or("30d", |text| text.get_ref()),
                        file.outbox.retention.as_ref().map_or("7d", |text| text.get_ref()),
                    ),
                )),
                _ => Ok(kept),
            }
        };
        Ok(Self {
            outbox,
            inbox: outliving_repeats("inbox", &file.retention.inbox)?,
            sagas: outliving_repeats("sagas", &file.retention.sagas)?,
            steps: reader.duration(&file.retention.steps)?,
            idempotency: reader.duration(&file.retention.idempotency)?.unwrap_or(DAY),
        })
    }
}

#[cfg(test)]
mod tests;
