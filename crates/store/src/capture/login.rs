//! Opening a replication connection, which tokio-postgres cannot do. The crates that can bring their own TLS
//! provider and roots, and this one must trust exactly what the pool does.

use std::{io, sync::Arc};

use bytes::{Buf, Bytes, BytesMut};
use estorno_core::text::one_line;
use postgres_protocol::{
    authentication::{
        md5_hash,
        sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256},
    },
    message::{backend::Header, frontend},
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpStream, UnixStream},
};
use tokio_postgres::config::{self, Host, SslMode};
use tokio_rustls::TlsConnector;

use crate::postgres::Address;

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
            let message = body.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"M"));
            return Err(refusal(&one_line(&String::from_utf8_lossy(message.unwrap_or_default()))));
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

fn refusal(cause: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, cause)
}

/// Returns once the server is ready for a command.
pub(super) async fn log_in(
    address: &Address,
    role: &str,
    database: &str,
) -> io::Result<Wire<Box<dyn Socket>>> {
    let mut wire = Wire { socket: connect(address).await?, buffer: BytesMut::new() };
    let (role, password) =
        (address.config.get_user().unwrap_or(role), address.config.get_password().unwrap_or_default());
    let parameters = [
        ("user", role),
        ("database", database),
        ("replication", "database"),
        ("application_name", address.config.get_application_name().unwrap_or_default()),
        ("client_encoding", "UTF8"),
        ("DateStyle", "ISO"),
        ("bytea_output", "hex"),
    ];
    wire.send(|out| frontend::startup_message(parameters, out)).await?;
    let (mut scram, mut owes_proof) = (ScramSha256::new(password, ChannelBinding::unsupported()), false);
    loop {
        let mut body = match wire.receive().await? {
            (b'Z', _) if owes_proof => {
                return Err(refusal("the server did not prove that it knows the password"));
            }
            (b'Z', _) => return Ok(wire),
            (b'R', body) => body,
            _ => continue,
        };
        // The codes are those of "Message Formats" in Postgres's manual.
        match body.try_get_i32()? {
            0 => {}
            3 => wire.send(|out| frontend::password_message(password, out)).await?,
            5 => {
                let hash = md5_hash(role.as_bytes(), password, body.try_get_u32()?.to_be_bytes());
                wire.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
            }
            10 => {
                owes_proof = true;
                wire.send(|out| frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out)).await?;
            }
            11 => {
                scram.update(&body)?;
                wire.send(|out| frontend::sasl_response(scram.message(), out)).await?;
            }
            12 => owes_proof = scram.finish(&body).map(|()| false)?,
            _ => return Err(refusal("the server asks for something other than a password")),
        }
    }
}

async fn connect(Address { config, tls, .. }: &Address) -> io::Result<Box<dyn Socket>> {
    let port = config.get_ports().first().copied().unwrap_or(5432);
    let host = match config.get_hosts() {
        _ if config.get_channel_binding() == config::ChannelBinding::Require => {
            return Err(refusal("set `wal_database` to a URL without `channel_binding=require`"));
        }
        [Host::Unix(folder)] => {
            return Ok(Box::new(UnixStream::connect(folder.join(format!(".s.PGSQL.{port}"))).await?));
        }
        [Host::Tcp(host)] => host,
        _ => return Err(refusal("set `wal_database` to a URL with one host")),
    };
    let mut socket = TcpStream::connect((host.as_str(), port)).await?;
    if config.get_ssl_mode() == SslMode::Disable {
        return Ok(Box::new(socket));
    }
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await?;
    match socket.read_u8().await? {
        b'S' => {
            let name = host.clone().try_into().map_err(io::Error::other)?;
            Ok(Box::new(TlsConnector::from(Arc::new(tls.clone())).connect(name, socket).await?))
        }
        _ if config.get_ssl_mode() == SslMode::Prefer => Ok(Box::new(socket)),
        _ => Err(refusal("the server does not offer TLS")),
    }
}
