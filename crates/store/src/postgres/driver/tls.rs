//! What libpq's `ssl` parameters mean.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use estorno_core::{environment::Environment, error::Result, invalid};
use rustls::{
    ClientConfig, SupportedProtocolVersion,
    crypto::{self, CryptoProvider},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
    version::{TLS12, TLS13},
};
use tokio_postgres::config::SslMode;

use super::{
    certificates::{Trust, Verifier},
    conninfo::Parameters,
    parameters::in_home,
};

pub(crate) struct Tls {
    /// In the order to try.
    pub modes: &'static [SslMode],
    authorities: Authorities,
    checks_name: bool,
    revocations: Option<PathBuf>,
    /// The client's certificate and key.
    identity: Option<(PathBuf, PathBuf)>,
    versions: Vec<&'static SupportedProtocolVersion>,
    sends_name: bool,
}

enum Authorities {
    /// The connection is encrypted, and the server is taken at its word.
    None,
    File(PathBuf),
    System(Vec<CertificateDer<'static>>),
}

impl Tls {
    pub(super) fn new(parameters: &Parameters, environment: &Environment) -> Result<Self> {
        let text = |key: &str| parameters.get(key).map(String::as_str);
        let file = |key: &str, usual: &str| {
            let usual = || in_home(environment, &format!(".postgresql/{usual}")).filter(|path| path.exists());
            text(key).map(PathBuf::from).or_else(usual)
        };
        let certificate = file("sslcert", "postgresql.crt");
        let key = file("sslkey", "postgresql.key");
        // Prisma's `sslcert` is the server's authority. For libpq, one with no key is an error.
        let prismas_root = text("sslcert").filter(|_| key.is_none() && text("sslrootcert").is_none());
        let root = prismas_root.map(PathBuf::from).or(file("sslrootcert", "root.crt"));
        let trusts_system = text("sslrootcert") == Some("system");
        let mode = text("sslmode").unwrap_or(if trusts_system { "verify-full" } else { "prefer" });
        let modes: &[_] = match mode {
            "require" | "verify-ca" | "verify-full" => &[SslMode::Require],
            _ if trusts_system => return Err(invalid!("`sslrootcert=system` needs `sslmode=verify-full`")),
            "disable" => &[SslMode::Disable],
            "allow" => &[SslMode::Disable, SslMode::Require],
            "prefer" => &[SslMode::Prefer, SslMode::Disable],
            _ => {
                return Err(invalid!(
                    "`sslmode` is disable, allow, prefer, require, verify-ca or verify-full"
                ));
            }
        };
        let authorities = match root.filter(|_| !trusts_system && mode != "disable") {
            Some(file) => Authorities::File(file),
            None if trusts_system || mode.starts_with("verify") => {
                Authorities::System(rustls_native_certs::load_native_certs().certs)
            }
            None => Authorities::None,
        };
        let identity = match (certificate.filter(|_| prismas_root.is_none()), key) {
            _ if mode == "disable" || text("sslcertmode") == Some("disable") => None,
            (Some(_), None) => return Err(invalid!("the client's certificate needs its `sslkey`")),
            (certificate, key) => certificate.zip(key),
        };
        let tls = Self {
            modes,
            // Anyone can get a certificate from a public authority, so only its name means anything.
            checks_name: mode == "verify-full" || matches!(authorities, Authorities::System(_)),
            authorities,
            revocations: file("sslcrl", "root.crl"),
            identity,
            versions: versions(text("ssl_min_protocol_version"), text("ssl_max_protocol_version"))?,
            sends_name: text("sslsni") != Some("0"),
        };
        tls.config().map(|_| tls)
    }

    /// It reads the files again, so that a renewed certificate needs no restart.
    pub fn config(&self) -> Result<ClientConfig> {
        #[allow(deprecated, reason = "ring builds with a C compiler alone")]
        let provider = Arc::new(crypto::ring::default_provider());
        let roots = match &self.authorities {
            Authorities::None => None,
            Authorities::File(file) => Some(read_all("sslrootcert", file)?),
            Authorities::System(roots) => Some(roots.clone()),
        };
        let trust = |roots| {
            let revocations = self.revocations.as_ref().map(|file| read_all("sslcrl", file)).transpose()?;
            Trust::new(roots, revocations.unwrap_or_default(), self.checks_name, &provider)
        };
        let verifier = Verifier { trust: roots.map(trust).transpose()?, provider: provider.clone() };
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&self.versions)
            .map_err(|_| invalid!("no version of TLS is left: Estorno speaks 1.2 and 1.3"))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match &self.identity {
            Some((certificate, key)) => {
                builder.with_client_cert_resolver(identity(certificate, key, &provider)?)
            }
            None => builder.with_no_client_auth(),
        };
        config.enable_sni = self.sends_name;
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(config)
    }
}

fn read_all<T: PemObject>(key: &str, file: &Path) -> Result<Vec<T>> {
    match T::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<T>, _>>) {
        Ok(items) if items.is_empty() => {
            Err(invalid!("`{key}` names {}, which has nothing of that kind in PEM form", file.display()))
        }
        found => found.map_err(|error| invalid!("cannot read `{key}` {}: {error}", file.display())),
    }
}

/// rustls's usual way would refuse a certificate of X.509 version 1, which the server may well take.
fn identity(certificate: &Path, key: &Path, provider: &CryptoProvider) -> Result<Arc<SingleCertAndKey>> {
    let unusable = |cause: &dyn std::fmt::Display| {
        invalid!(
            "cannot use `sslkey` {} ({cause}): it must be PEM with no password, as `openssl pkey` writes it",
            key.display()
        )
    };
    let key = PrivateKeyDer::from_pem_file(key).map_err(|error| unusable(&error))?;
    let key = provider.key_provider.load_private_key(key).map_err(|error| unusable(&error))?;
    Ok(Arc::new(CertifiedKey::new(read_all("sslcert", certificate)?, key).into()))
}

fn versions(lowest: Option<&str>, highest: Option<&str>) -> Result<Vec<&'static SupportedProtocolVersion>> {
    let rank = |name: &str| {
        let rank = ["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"]
            .iter()
            .position(|known| known.eq_ignore_ascii_case(name));
        rank.ok_or_else(|| invalid!("a version of TLS is TLSv1.2 or TLSv1.3"))
    };
    let allowed = rank(lowest.unwrap_or("TLSv1.2"))?..=rank(highest.unwrap_or("TLSv1.3"))?;
    Ok([(2, &TLS12), (3, &TLS13)]
        .into_iter()
        .filter(|(rank, _)| allowed.contains(rank))
        .map(|(_, version)| version)
        .collect())
}
