//! Making one connection.

use std::time::Duration;

use estorno_core::error::{Error, Kind, Result};
use tokio_postgres::{Client, Config, SimpleQueryMessage, config::SslMode, error::SqlState};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

use super::{
    address::{Address, Ways},
    charset::Charset,
    errors::{failure_to_connect, is_about_tls},
};
use crate::{error::unavailable, pool};

pub(super) struct Connector(pub Address);

pub(crate) struct Session {
    pub client: Client,
    pub(super) charset: Charset,
    /// Otherwise each statement needs a transaction that says so, since a pooler would pass a setting on to others.
    pub is_read_committed: bool,
    tls: MakeRustlsConnect,
    _driver: AbortOnDropHandle<()>,
}

impl pool::Connector for Connector {
    type Session = Session;

    fn is_closed(session: &Session, _: Duration) -> bool {
        session.client.is_closed()
    }

    /// The server would not notice that the connection is closed until the statement had ended.
    async fn cancel(session: Session) {
        if !session.client.is_closed() {
            let _ = session.client.cancel_token().cancel_query(session.tls.clone()).await;
        }
    }

    /// If every host fails, it prefers an error that waiting cannot fix.
    async fn connect(&self) -> Result<Session> {
        let tls = MakeRustlsConnect::new(self.0.tls.config().map_err(|error| error.with_kind(Kind::Setup))?);
        let mut failure: Option<Error> = None;
        for ways in self.0.ways() {
            let late = || Err(unavailable("timed out while connecting"));
            match tokio::time::timeout(self.0.timeout, connect_to_host(&ways, &tls))
                .await
                .unwrap_or_else(|_| late())
            {
                Ok(session) => return Ok(session),
                Err(_) if failure.as_ref().is_some_and(|earlier| earlier.is(Kind::Setup)) => {}
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.expect("an address has a host"))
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
    connected.map_err(|error| {
        let config = &ways.configs[0];
        let may_lack_a_password = config.get_password().is_none() && error.code().is_none() && !is_about_tls(&error);
        match (failure_to_connect(error), &ways.warning) {
            (error, _) if !error.is(Kind::Setup) => error,
            (error, Some(warning)) => error.reword(|cause| format!("{cause}; {warning}")),
            (error, None) if may_lack_a_password => error.reword(|cause| {
                format!("{cause}. No password was given: if Postgres needs one, put it in the URL, in `PGPASSWORD` or in ~/.pgpass")
            }),
            (error, None) => error,
        }
    })
}

/// The handshake failed, or `pg_hba.conf` has no line for this way.
fn may_work_the_other_way(error: &tokio_postgres::Error) -> bool {
    error.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION) || is_about_tls(error)
}

async fn open(config: &Config, tls: &MakeRustlsConnect) -> Result<Session, tokio_postgres::Error> {
    let (client, connection) = config.connect(tls.clone()).await?;
    let charset = Charset::named(connection.parameter("server_encoding").unwrap_or_default());
    let _driver = AbortOnDropHandle::new(tokio::spawn(async { drop(connection.await) }));
    if let Charset::Bytes = charset {
        client.batch_execute("SET client_encoding = 'SQL_ASCII'").await?;
    }
    let is_usual = |message: &SimpleQueryMessage| matches!(message, SimpleQueryMessage::Row(row) if row.get(0) == Some("read committed"));
    let is_read_committed =
        client.simple_query("SHOW default_transaction_isolation").await?.iter().any(is_usual);
    Ok(Session { client, charset, is_read_committed, tls: tls.clone(), _driver })
}
