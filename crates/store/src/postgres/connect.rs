//! From a URL to a pool of connections.

use std::{ops::Deref, sync::Arc, time::Duration};

use deadpool_postgres::{Manager, Object, Pool, PoolError, Runtime};
use estorno_core::environment::Environment;
use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{self, CryptoProvider},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
};
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::{Error, Result};

const CONNECTIONS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a silent network can hold a statement.
const DEAD_PEER: Duration = Duration::from_secs(15);

pub(crate) struct Address {
    pub config: tokio_postgres::Config,
    pub tls: ClientConfig,
    pub timeout: Duration,
}

pub(crate) fn address(url: &str, environment: &Environment) -> Result<Address> {
    let invalid =
        |cause: &dyn std::fmt::Display| Error::Setup(format!("the database URL is invalid: {cause}"));
    // The driver knows neither `sslrootcert` nor the verifying modes.
    let (base, query) = url.split_once('?').unwrap_or((url, ""));
    let (tls, rest): (Vec<_>, Vec<_>) =
        query.split('&').partition(|pair| pair.starts_with("sslmode=") || pair.starts_with("sslrootcert="));
    let tls = tls.join("&");
    let setting = |name| {
        url::form_urlencoded::parse(tls.as_bytes())
            .find(|(key, _)| key == name)
            .map(|(_, value)| value.into_owned())
    };
    let mut config = format!("{base}?{}", rest.join("&"))
        .parse::<tokio_postgres::Config>()
        .map_err(|error| invalid(std::error::Error::source(&error).unwrap_or(&error)))?;

    let (mode, verifies) = match setting("sslmode").as_deref().unwrap_or("prefer") {
        "disable" => (SslMode::Disable, false),
        "allow" | "prefer" => (SslMode::Prefer, false),
        "require" => (SslMode::Require, setting("sslrootcert").is_some()),
        "verify-ca" | "verify-full" => (SslMode::Require, true),
        _ => return Err(invalid(&"`sslmode` is disable, prefer, require, verify-ca or verify-full")),
    };
    config.ssl_mode(mode).keepalives_idle(DEAD_PEER).tcp_user_timeout(DEAD_PEER);
    if config.get_application_name().is_none() {
        config.application_name("estorno");
    }
    if let (None, Ok(password)) = (config.get_password(), environment.get("PGPASSWORD")) {
        config.password(password);
    }
    // A host that is gone must leave time for the next.
    let for_each_host = config.get_connect_timeout().copied().unwrap_or(CONNECT_TIMEOUT);
    let timeout = for_each_host * config.connect_timeout(for_each_host).get_hosts().len().max(1) as u32;
    Ok(Address { config, tls: tls_config(verifies, setting("sslrootcert"))?, timeout })
}

pub(super) fn pool(url: &str, environment: &Environment) -> Result<Pool> {
    let Address { config, tls, timeout } = address(url, environment)?;
    let manager = Manager::new(config, MakeRustlsConnect::new(tls));
    let builder =
        Pool::builder(manager).max_size(CONNECTIONS).runtime(Runtime::Tokio1).create_timeout(Some(timeout));
    builder.build().map_err(|error| Error::Setup(error.to_string()))
}

fn tls_config(verify: bool, root_file: Option<String>) -> Result<ClientConfig> {
    #[allow(deprecated, reason = "ring builds with a C compiler alone")]
    let provider = Arc::new(crypto::ring::default_provider());
    let builder = ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions();
    let builder = builder.expect("ring supports the default versions");
    if !verify {
        return Ok(builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyServer(provider)))
            .with_no_client_auth());
    }
    let certificates = match root_file.filter(|file| file != "system") {
        None => rustls_native_certs::load_native_certs().certs,
        Some(file) => CertificateDer::pem_file_iter(&file)
            .and_then(Iterator::collect)
            .map_err(|error| Error::Setup(format!("cannot read `sslrootcert` {file}: {error}")))?,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

/// libpq's `prefer` and `require`: encrypt, and take the server's word for who it is.
#[derive(Debug)]
struct AnyServer(Arc<CryptoProvider>);

type Verified<T> = std::result::Result<T, rustls::Error>;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Verified<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        crypto::verify_tls12_signature(
            message,
            certificate,
            signed,
            &self.0.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        crypto::verify_tls13_signature(
            message,
            certificate,
            signed,
            &self.0.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.signature_verification_algorithms.supported_schemes()
    }
}

/// Closed when dropped, unless it is put back. So an error or a cancelled future never returns a connection
/// to the pool with a transaction open or a statement running.
pub(super) struct Connection(Option<Object>);

impl Connection {
    pub async fn take(pool: &Pool) -> Result<Self> {
        match pool.get().await {
            Ok(object) => Ok(Self(Some(object))),
            Err(PoolError::Backend(error)) => Err(error.into()),
            Err(PoolError::Timeout(_)) => Err(Error::Unavailable("timed out while connecting".into())),
            Err(error) => Err(Error::Unavailable(error.to_string())),
        }
    }

    pub fn put_back(mut self) {
        self.0.take();
    }
}

impl Deref for Connection {
    type Target = tokio_postgres::Client;

    fn deref(&self) -> &Self::Target {
        self.0.as_ref().expect("it is present until put back or dropped")
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        drop(self.0.take().map(Object::take));
    }
}
