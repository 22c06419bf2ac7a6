//! Opening a replication connection, which tokio-postgres cannot do. The crates that can bring their own TLS
//! provider and roots, and this one must trust exactly what the pool does.

use std::{io, sync::Arc};

use bytes::{Buf, Bytes, BytesMut};
use estorno_core::text::one_line;
use postgres_protocol::{
    authentication::{
        md5_hash,
        sasl::{ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256},
    },
    message::{backend::Header, frontend},
};
use rustls::ClientConfig;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpStream, UnixStream},
};
use tokio_postgres::{
    config::{self, Config, Host, SslMode, SslNegotiation},
    error::SqlState,
};
use tokio_rustls::TlsConnector;

use crate::postgres::driver::{Address, end_point};

const READ_BYTES: usize = 64 << 10;
const HEADER_BYTES: usize = 5;

pub(super) trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for T {}

pub(super) struct Wire<S> {
    pub socket: S,
    pub buffer: BytesMut,
}

impl<S: AsyncRead + Unpin> Wire<S> {
    /// A message's tag and body. An error from Postgres is `InvalidInput`. Dropping the future loses nothing.
    pub async fn receive(&mut self) -> io::Result<(u8, Bytes)> {
        loop {
            let header = Header::parse(&self.buffer)?.map(|header| (header.tag(), header.len() as usize + 1));
            let Some((tag, size)) = header.filter(|(_, size)| *size <= self.buffer.len()) else {
                self.buffer.reserve(READ_BYTES);
                match self.socket.read_buf(&mut self.buffer).await? {
                    0 => return Err(io::Error::other("the connection was closed")),
                    _ => continue,
                }
            };
            let body = self.buffer.split_to(size).freeze().split_off(HEADER_BYTES);
            if tag != b'E' {
                return Ok((tag, body));
            }
            let field = |tag: &[u8]| {
                String::from_utf8_lossy(
                    body.split(|&byte| byte == 0)
                        .find_map(|field| field.strip_prefix(tag))
                        .unwrap_or_default(),
                )
            };
            let refused =
                Refused { code: SqlState::from_code(&field(b"C")), message: one_line(&field(b"M")) };
            return Err(io::Error::new(io::ErrorKind::InvalidInput, refused));
        }
    }
}

impl Wire<Box<dyn Socket>> {
    pub async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> io::Result<()> {
        let mut message = BytesMut::new();
        write(&mut message)?;
        self.socket.write_all(&message).await?;
        self.socket.flush().await
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Refused {
    code: SqlState,
    message: String,
}

/// The code with which the server refused, if it did.
pub(super) fn sql_state(error: &io::Error) -> Option<&SqlState> {
    Some(&error.get_ref()?.downcast_ref::<Refused>()?.code)
}

fn refusal(cause: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, cause)
}

type Logged = Wire<Box<dyn Socket>>;

/// Returns once a server that is not a standby is ready for a command. Values come in the `encoding`.
pub(super) async fn log_in(address: &Address, encoding: &str) -> io::Result<Logged> {
    let tls =
        Arc::new(address.tls.config().map_err(|cause| io::Error::new(io::ErrorKind::InvalidInput, cause))?);
    let mut failure = None::<io::Error>;
    for ways in address.ways() {
        for config in &ways.configs {
            let attempt = tokio::time::timeout(address.timeout, log_in_to(config, &tls, encoding)).await;
            let error = match attempt.unwrap_or_else(|late| Err(late.into())) {
                Ok(wire) => return Ok(wire),
                Err(error) => error,
            };
            // The handshake failed, or `pg_hba.conf` has no line for this way.
            let may_work_the_other_way = error.kind() == io::ErrorKind::InvalidData
                || sql_state(&error) == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION);
            failure = failure.filter(|earlier| earlier.kind() == io::ErrorKind::InvalidInput).or(Some(error));
            if !may_work_the_other_way {
                break;
            }
        }
    }
    Err(failure.expect("an address has a host"))
}

async fn log_in_to(config: &Config, tls: &Arc<ClientConfig>, encoding: &str) -> io::Result<Logged> {
    let (socket, end_point) = connect(config, tls).await?;
    let mut wire = Wire { socket, buffer: BytesMut::new() };
    let parameters = [
        ("user", config.get_user()),
        ("database", config.get_dbname()),
        ("replication", Some("database")),
        ("application_name", config.get_application_name()),
        ("options", config.get_options()),
        ("client_encoding", Some(encoding)),
        ("DateStyle", Some("ISO")),
        ("bytea_output", Some("hex")),
    ];
    let parameters = parameters.into_iter().filter_map(|(name, value)| Some((name, value?)));
    wire.send(|out| frontend::startup_message(parameters, out)).await?;
    authenticate(&mut wire, config, end_point).await?;
    loop {
        match wire.receive().await? {
            (b'Z', _) => return Ok(wire),
            (b'S', setting) if setting[..] == *b"in_hot_standby\0on\0" => {
                return Err(io::Error::other("the server is a standby"));
            }
            _ => {}
        }
    }
}

/// The codes are those of "Message Formats" in Postgres's manual.
async fn authenticate(wire: &mut Logged, config: &Config, end_point: Option<Vec<u8>>) -> io::Result<()> {
    let user = config.get_user().unwrap_or_default();
    let password = config.get_password().unwrap_or_default();
    let (code, mut request) = next_request(wire).await?;
    let is_offered =
        code == 10 && request.split(|&byte| byte == 0).any(|name| name == SCRAM_SHA_256_PLUS.as_bytes());
    let (mechanism, binding) = match (end_point, config.get_channel_binding()) {
        (Some(hash), config::ChannelBinding::Prefer | config::ChannelBinding::Require) if is_offered => {
            (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(hash))
        }
        (_, config::ChannelBinding::Require) => {
            return Err(refusal("the server does not use channel binding"));
        }
        // This lets the server notice that its offer was removed on the way.
        (Some(_), config::ChannelBinding::Prefer) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
        _ => (SCRAM_SHA_256, ChannelBinding::unsupported()),
    };
    match code {
        0 => return Ok(()),
        3 => wire.send(|out| frontend::password_message(password, out)).await?,
        5 => {
            let hash = md5_hash(user.as_bytes(), password, request.try_get_u32()?.to_be_bytes());
            wire.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
        }
        10 => {
            let mut scram = ScramSha256::new(password, binding);
            wire.send(|out| frontend::sasl_initial_response(mechanism, scram.message(), out)).await?;
            scram.update(&expect_request(wire, 11).await?)?;
            wire.send(|out| frontend::sasl_response(scram.message(), out)).await?;
            scram.finish(&expect_request(wire, 12).await?)?;
        }
        _ => return Err(refusal("the server asks for something other than a password or a certificate")),
    }
    expect_request(wire, 0).await.map(drop)
}

async fn next_request(wire: &mut Logged) -> io::Result<(i32, Bytes)> {
    match wire.receive().await? {
        (b'R', mut body) => Ok((body.try_get_i32()?, body)),
        _ => Err(refusal("the server left the login unfinished")),
    }
}

async fn expect_request(wire: &mut Logged, code: i32) -> io::Result<Bytes> {
    let (found, body) = next_request(wire).await?;
    if found == code { Ok(body) } else { Err(refusal("the server did not prove that it knows the password")) }
}

/// With TLS, it also gives the hash of the server's certificate.
async fn connect(config: &Config, tls: &Arc<ClientConfig>) -> io::Result<(Box<dyn Socket>, Option<Vec<u8>>)> {
    let port = config.get_ports()[0];
    let host = match &config.get_hosts()[0] {
        Host::Unix(folder) => {
            return Ok((Box::new(UnixStream::connect(folder.join(format!(".s.PGSQL.{port}"))).await?), None));
        }
        Host::Tcp(host) => host,
    };
    let address = config.get_hostaddrs().first().map_or(host.clone(), ToString::to_string);
    let mut socket = TcpStream::connect((address, port)).await?;
    match config.get_ssl_mode() {
        SslMode::Disable => return Ok((Box::new(socket), None)),
        _ if config.get_ssl_negotiation() == SslNegotiation::Direct => {}
        mode => {
            let mut request = BytesMut::new();
            frontend::ssl_request(&mut request);
            socket.write_all(&request).await?;
            match socket.read_u8().await? {
                b'S' => {}
                _ if mode == SslMode::Prefer => return Ok((Box::new(socket), None)),
                _ => return Err(refusal("the server does not offer TLS")),
            }
        }
    }
    let name = host.clone().try_into().map_err(io::Error::other)?;
    let socket = TlsConnector::from(tls.clone()).connect(name, socket).await?;
    let hash = socket.get_ref().1.peer_certificates().and_then(|chain| end_point(chain.first()?));
    Ok((Box::new(socket), hash))
}
