//! Where a database is, and each way in which to try it. The pool and the replication connection share this.

use std::{net::IpAddr, path::PathBuf, str::FromStr, time::Duration};

use estorno_core::{
    environment::Environment,
    error::{Error, Kind, Result},
    invalid,
};
use rand::seq::SliceRandom;
use tokio_postgres::{
    Config,
    config::{ChannelBinding, SslMode, SslNegotiation, TargetSessionAttrs},
};

use super::{
    conninfo::Parameters,
    parameters::{gather, in_home, password_in},
    tls::Tls,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a silent network can hold a statement.
const DEAD_PEER: Duration = Duration::from_secs(15);
/// Where Debian's and Postgres's own builds put the server's socket.
const SOCKET_FOLDERS: &str = "/var/run/postgresql,/tmp";

pub(crate) struct Address {
    /// All but the host and its password.
    shared: Config,
    hosts: Vec<(String, Option<IpAddr>, u16)>,
    shuffles_hosts: bool,
    password_file: Option<PathBuf>,
    pub tls: Tls,
    /// For each host, so that one that is gone leaves time for the next.
    pub timeout: Duration,
}

/// One host, without TLS or with it, in the order to try.
pub(crate) struct Ways {
    pub configs: Vec<Config>,
    /// Why a password file was passed over.
    pub warning: Option<String>,
}

impl Address {
    pub fn parse(url: &str, environment: &Environment) -> Result<Self> {
        gather(url, environment).and_then(|parameters| Self::new(&parameters, environment)).map_err(|error| {
            error.context("the database URL or a `PG` variable is invalid").with_kind(Kind::Setup)
        })
    }

    fn new(parameters: &Parameters, environment: &Environment) -> Result<Self> {
        let text = |key: &str| parameters.get(key).map(String::as_str);
        let number = |key: &str| {
            Ok::<_, Error>(
                text(key).map(|value| parse::<u32>(key, value)).transpose()?.filter(|value| *value > 0),
            )
        };
        let seconds = |key: &str| Ok::<_, Error>(number(key)?.map(|value| Duration::from_secs(value.into())));
        let user = match text("user") {
            Some(user) => user.to_owned(),
            None => whoami::username().map_err(|_| invalid!("it names no user"))?,
        };
        let timeout = seconds("connect_timeout")?.unwrap_or(CONNECT_TIMEOUT);
        let mut shared = Config::new();
        shared
            .dbname(text("dbname").unwrap_or(&user))
            .user(user)
            .application_name(
                text("application_name").or(text("fallback_application_name")).unwrap_or("estorno"),
            )
            .connect_timeout(timeout)
            .keepalives(text("keepalives") != Some("0"))
            .keepalives_idle(seconds("keepalives_idle")?.unwrap_or(DEAD_PEER))
            .tcp_user_timeout(
                number("tcp_user_timeout")?.map_or(DEAD_PEER, |millis| Duration::from_millis(millis.into())),
            )
            .channel_binding(match text("channel_binding").unwrap_or("prefer") {
                "disable" => ChannelBinding::Disable,
                "prefer" => ChannelBinding::Prefer,
                "require" => ChannelBinding::Require,
                _ => return Err(invalid!("`channel_binding` is disable, prefer or require")),
            })
            .target_session_attrs(match text("target_session_attrs").unwrap_or("any") {
                "any" | "prefer-standby" => TargetSessionAttrs::Any,
                "read-write" | "primary" => TargetSessionAttrs::ReadWrite,
                "read-only" | "standby" => TargetSessionAttrs::ReadOnly,
                _ => {
                    return Err(invalid!(
                        "`target_session_attrs` is any, read-write, primary, read-only or standby"
                    ));
                }
            })
            .ssl_negotiation(match text("sslnegotiation").unwrap_or("postgres") {
                "postgres" => SslNegotiation::Postgres,
                "direct" => SslNegotiation::Direct,
                _ => return Err(invalid!("`sslnegotiation` is postgres or direct")),
            });
        text("password").map(|password| shared.password(password));
        text("options").map(|options| shared.options(options));
        seconds("keepalives_interval")?.map(|gap| shared.keepalives_interval(gap));
        number("keepalives_count")?.map(|count| shared.keepalives_retries(count));
        let tls = Tls::new(parameters, environment)?;
        if shared.get_ssl_negotiation() == SslNegotiation::Direct && tls.modes != [SslMode::Require] {
            return Err(invalid!("`sslnegotiation=direct` needs `sslmode=require` or stronger"));
        }
        Ok(Self {
            shared,
            hosts: hosts(text("host"), text("hostaddr"), text("port"))?,
            shuffles_hosts: text("load_balance_hosts") == Some("random"),
            password_file: text("passfile").map(PathBuf::from).or(in_home(environment, ".pgpass")),
            tls,
            timeout,
        })
    }

    pub fn application_name(&self) -> &str {
        self.shared.get_application_name().unwrap_or_default()
    }

    /// For each host. It reads the password file again, so that a rotated password needs no restart.
    pub fn ways(&self) -> Vec<Ways> {
        let mut ways = Vec::from_iter(
            self.hosts.iter().map(|(host, address, port)| self.ways_to(host, *address, *port)),
        );
        if self.shuffles_hosts {
            ways.shuffle(&mut rand::rng());
        }
        ways
    }

    fn ways_to(&self, host: &str, address: Option<IpAddr>, port: u16) -> Ways {
        let mut config = self.shared.clone();
        let mut warning = None;
        config.host(host).port(port);
        address.map(|address| config.hostaddr(address));
        let is_socket = host.starts_with('/') && address.is_none();
        if let Some(file) = self.password_file.as_ref().filter(|_| config.get_password().is_none()) {
            let is_default = SOCKET_FOLDERS.split(',').any(|folder| folder == host);
            let [name, user] =
                [self.shared.get_dbname(), self.shared.get_user()].map(Option::unwrap_or_default);
            match password_in(
                file,
                [if is_default { "localhost" } else { host }, &port.to_string(), name, user],
            ) {
                Ok(found) => _ = found.map(|password| config.password(password)),
                Err(cause) => warning = Some(cause.to_string()),
            }
        }
        let modes = if is_socket { &[SslMode::Disable] } else { self.tls.modes };
        Ways { configs: modes.iter().map(|mode| config.clone().ssl_mode(*mode).clone()).collect(), warning }
    }
}

fn parse<T: FromStr>(key: &str, value: &str) -> Result<T> {
    value.trim().parse().map_err(|_| invalid!("the value of `{key}` is invalid"))
}

fn hosts(
    names: Option<&str>,
    addresses: Option<&str>,
    ports: Option<&str>,
) -> Result<Vec<(String, Option<IpAddr>, u16)>> {
    let names = Vec::from_iter(names.or(addresses).unwrap_or(SOCKET_FOLDERS).split(','));
    let addresses = Vec::from_iter(addresses.into_iter().flat_map(|list| list.split(',')));
    let ports = Vec::from_iter(ports.unwrap_or_default().split(','));
    if ![0, names.len()].contains(&addresses.len()) || ![1, names.len()].contains(&ports.len()) {
        return Err(invalid!("`host`, `hostaddr` and `port` list different numbers of servers"));
    }
    let host = |(index, name): (usize, &str)| {
        let address = addresses.get(index).filter(|address| !address.is_empty());
        let port = match *ports.get(index).unwrap_or(&ports[0]) {
            "" => 5432,
            port => parse("port", port)?,
        };
        Ok((name.to_owned(), address.map(|address| parse("hostaddr", address)).transpose()?, port))
    };
    names.into_iter().enumerate().map(host).collect()
}
