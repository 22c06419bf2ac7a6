//! The pool of connections.

use std::{error::Error as _, ops::Deref};

use deadpool::managed::{self, Metrics, Object, PoolError, RecycleError, RecycleResult};
use tokio_postgres::{Client, Config, config::SslMode, error::SqlState};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

use super::{
    address::{Address, Ways},
    charset::Charset,
};
use crate::{Error, Result};

const CONNECTIONS: usize = 10;

pub(super) type Pool = managed::Pool<Connector>;

pub(super) fn pool(address: Address) -> Pool {
    Pool::builder(Connector(address))
        .max_size(CONNECTIONS)
        .build()
        .expect("it has no timeout that needs a runtime")
}

pub(super) struct Connector(Address);

pub(super) struct Session {
    pub client: Client,
    pub charset: Charset,
    _driver: AbortOnDropHandle<()>,
}

impl managed::Manager for Connector {
    type Type = Session;
    type Error = Error;

    /// Of several hosts' errors, one that waiting cannot mend says the most.
    async fn create(&self) -> Result<Session> {
        let (tls, mut failure) = (MakeRustlsConnect::new(self.0.tls.config().map_err(Error::Setup)?), None);
        for ways in self.0.ways() {
            let late = || Err(Error::Unavailable("timed out while connecting".into()));
            match tokio::time::timeout(self.0.timeout, connect_to_host(&ways, &tls))
                .await
                .unwrap_or_else(|_| late())
            {
                Ok(session) => return Ok(session),
                Err(_) if matches!(failure, Some(Error::Setup(_))) => {}
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.expect("an address has a host"))
    }

    async fn recycle(&self, session: &mut Session, _: &Metrics) -> RecycleResult<Error> {
        if session.client.is_closed() { Err(RecycleError::message("it was closed")) } else { Ok(()) }
    }
}

async fn connect_to_host(ways: &Ways, tls: &MakeRustlsConnect) -> Result<Session> {
    let mut connected = open(&ways.configs[0], tls).await;
    if let Some(other) = ways.configs.get(1).filter(|_| connected.as_ref().is_err_and(may_work_the_other_way))
    {
        connected = match (open(other, tls).await, connected) {
            // What went wrong with TLS is the more likely cause.
            (Err(_), first) if other.get_ssl_mode() == SslMode::Disable => first,
            (second, _) => second,
        };
    }
    connected.map_err(|error| match (error.into(), &ways.warning) {
        (Error::Setup(cause), Some(warning)) => Error::Setup(format!("{cause}; {warning}")),
        (Error::Setup(cause), None) if cause.ends_with("password missing") => Error::Setup(
            "Postgres asks for a password: put it in the URL, in `PGPASSWORD` or in ~/.pgpass".into(),
        ),
        (error, _) => error,
    })
}

/// The handshake failed, or `pg_hba.conf` has no line for this way.
fn may_work_the_other_way(error: &tokio_postgres::Error) -> bool {
    let of_socket = error.source().and_then(|cause| cause.downcast_ref::<std::io::Error>()?.get_ref());
    error.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION)
        || of_socket.is_some_and(|cause| cause.is::<rustls::Error>())
}

async fn open(
    config: &Config,
    tls: &MakeRustlsConnect,
) -> std::result::Result<Session, tokio_postgres::Error> {
    let (client, connection) = config.connect(tls.clone()).await?;
    let charset = Charset::named(connection.parameter("server_encoding").unwrap_or_default());
    let _driver = AbortOnDropHandle::new(tokio::spawn(async { drop(connection.await) }));
    if let Charset::Bytes = charset {
        client.batch_execute("SET client_encoding = 'SQL_ASCII'").await?;
    }
    Ok(Session { client, charset, _driver })
}

/// Closed when dropped, unless it is put back. So an error or a cancelled future never returns a connection
/// to the pool with a transaction open or a statement running.
pub(super) struct Connection(Option<Object<Connector>>);

impl Connection {
    pub async fn take(pool: &Pool) -> Result<Self> {
        match pool.get().await {
            Ok(object) => Ok(Self(Some(object))),
            Err(PoolError::Backend(error)) => Err(error),
            Err(error) => Err(Error::Unavailable(error.to_string())),
        }
    }

    pub fn put_back(mut self) {
        self.0.take();
    }
}

impl Deref for Connection {
    type Target = Session;

    fn deref(&self) -> &Session {
        self.0.as_ref().expect("it is present until put back or dropped")
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        drop(self.0.take().map(Object::take));
    }
}
