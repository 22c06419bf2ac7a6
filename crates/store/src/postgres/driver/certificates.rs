//! Checks a server's certificate as libpq does.
//!
//! rustls follows the rules of the web, and so refuses what the recipes in Postgres's manual make: a certificate of
//! X.509 version 1, one that is its own authority, and one whose only name is its Common Name. Those are checked here.

use std::sync::Arc;

use estorno_core::error::{Kind, Result};
use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{self, CryptoProvider},
    pki_types::{
        CertificateDer, CertificateRevocationListDer, ServerName, SignatureVerificationAlgorithm, UnixTime,
    },
};
use sha2::{Digest, Sha256, Sha384, Sha512};
use x509_cert::{
    Certificate, Version,
    der::{
        Decode, Encode,
        oid::{
            AssociatedOid,
            db::{rfc4519::CN, rfc5912},
        },
    },
    ext::pkix::{BasicConstraints, KeyUsage, NameConstraints, SubjectAltName, name::GeneralName},
    spki::AlgorithmIdentifierOwned,
};

const LONGEST_CHAIN: u8 = 8;

#[derive(Debug)]
pub(super) struct Verifier {
    pub trust: Option<Trust>,
    pub provider: Arc<CryptoProvider>,
}

#[derive(Debug)]
pub(super) struct Trust {
    web: Arc<WebPkiServerVerifier>,
    roots: Vec<CertificateDer<'static>>,
    has_revocations: bool,
    checks_name: bool,
}

type Algorithms<'a> = &'a [&'static dyn SignatureVerificationAlgorithm];

impl Trust {
    pub fn new(
        roots: Vec<CertificateDer<'static>>,
        revocations: Vec<CertificateRevocationListDer<'static>>,
        checks_name: bool,
        provider: &Arc<CryptoProvider>,
    ) -> Result<Self> {
        let mut store = RootCertStore::empty();
        let has_revocations = !revocations.is_empty();
        store.add_parsable_certificates(roots.iter().cloned());
        let web = WebPkiServerVerifier::builder_with_provider(store.into(), provider.clone())
            .with_crls(revocations)
            .enforce_revocation_expiration()
            .build()
            .map_err(|error| Kind::Invalid.because("cannot use `sslrootcert` or `sslcrl`", error))?;
        Ok(Self { web, roots, has_revocations, checks_name })
    }

    fn check(
        &self,
        (own, intermediates): (&CertificateDer, &[CertificateDer]),
        name: &ServerName,
        now: UnixTime,
        algorithms: Algorithms,
    ) -> Result<(), Error> {
        let (is_signed, refusal) = match self.web.verify_server_cert(own, intermediates, name, &[], now) {
            Ok(_) => return Ok(()),
            // rustls checks the name last.
            Err(
                error @ Error::InvalidCertificate(
                    CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
                ),
            ) => (true, error),
            Err(error) => (false, error),
        };
        let parse_all =
            |list: &[CertificateDer]| Vec::from_iter(list.iter().filter_map(|der| parse(der).ok()));
        let own = parse(own)?;
        let roots = parse_all(&self.roots);
        let intermediates = parse_all(intermediates);
        if !is_signed {
            let is_own_authority = roots.contains(&own);
            if !is_own_authority && own.tbs_certificate.version != Version::V1 {
                return Err(refusal);
            } else if self.has_revocations {
                return Err(Error::General(
                    "`sslcrl` needs a server certificate of X.509 version 3 from an authority".into(),
                ));
            } else if !is_current(&own, now) {
                return Err(CertificateError::Expired.into());
            } else if !is_own_authority && !leads_to_a_root(&own, &intermediates, &roots, now, algorithms) {
                return Err(CertificateError::UnknownIssuer.into());
            }
        }
        // Limits on an authority's names are checked only for alternative names.
        let is_limited = roots
            .iter()
            .chain(&intermediates)
            .any(|issuer| !matches!(issuer.tbs_certificate.get::<NameConstraints>(), Ok(None)));
        match !self.checks_name || (!is_limited && is_named(&own, name)) {
            true => Ok(()),
            false if is_signed => Err(refusal),
            false => Err(CertificateError::NotValidForName.into()),
        }
    }
}

fn parse(der: &CertificateDer) -> Result<Certificate, Error> {
    Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding.into())
}

fn is_current(certificate: &Certificate, now: UnixTime) -> bool {
    let validity = certificate.tbs_certificate.validity;
    (validity.not_before.to_unix_duration().as_secs()..=validity.not_after.to_unix_duration().as_secs())
        .contains(&now.as_secs())
}

fn leads_to_a_root<'a>(
    mut certificate: &'a Certificate,
    intermediates: &'a [Certificate],
    roots: &[Certificate],
    now: UnixTime,
    algorithms: Algorithms,
) -> bool {
    for depth in 0..LONGEST_CHAIN {
        let has_issued =
            |issuer: &Certificate| is_current(issuer, now) && has_signed(issuer, certificate, algorithms);
        let is_old_root = |root: &Certificate| root.tbs_certificate.version == Version::V1;
        if roots.iter().any(|root| has_issued(root) && (is_old_root(root) || may_issue(root, depth))) {
            return true;
        }
        match intermediates.iter().find(|issuer| has_issued(issuer) && may_issue(issuer, depth)) {
            Some(issuer) => certificate = issuer,
            None => break,
        }
    }
    false
}

/// `depth` counts the authorities below it.
fn may_issue(issuer: &Certificate, depth: u8) -> bool {
    let fields = &issuer.tbs_certificate;
    let is_authority = matches!(
        fields.get::<BasicConstraints>(),
        Ok(Some((_, limits))) if limits.ca && limits.path_len_constraint.is_none_or(|most| depth <= most)
    );
    let may_sign =
        fields.get::<KeyUsage>().is_ok_and(|usage| usage.is_none_or(|(_, usage)| usage.key_cert_sign()));
    let mut critical = fields.extensions.iter().flatten().filter(|extension| extension.critical);
    is_authority
        && may_sign
        && critical.all(|extension| [BasicConstraints::OID, KeyUsage::OID].contains(&extension.extn_id))
}

fn has_signed(issuer: &Certificate, certificate: &Certificate, algorithms: Algorithms) -> bool {
    let fits = |algorithm: &&&dyn SignatureVerificationAlgorithm| {
        is_same(&certificate.signature_algorithm, &algorithm.signature_alg_id())
    };
    let algorithms = Vec::from_iter(algorithms.iter().filter(fits).copied());
    certificate.tbs_certificate.issuer == issuer.tbs_certificate.subject
        && certificate
            .tbs_certificate
            .to_der()
            .is_ok_and(|signed| verifies(issuer, &algorithms, &signed, certificate.signature.raw_bytes()))
}

fn verifies(signer: &Certificate, algorithms: Algorithms, message: &[u8], signature: &[u8]) -> bool {
    let key = &signer.tbs_certificate.subject_public_key_info;
    algorithms.iter().any(|algorithm| {
        is_same(&key.algorithm, &algorithm.public_key_alg_id())
            && algorithm.verify_signature(key.subject_public_key.raw_bytes(), message, signature).is_ok()
    })
}

/// rustls gives an algorithm as the contents of its DER sequence.
fn is_same(algorithm: &AlgorithmIdentifierOwned, contents: &[u8]) -> bool {
    algorithm.to_der().is_ok_and(|der| der.get(2..) == Some(contents))
}

/// The Common Name counts only if there is no alternative name of the host's kind.
fn is_named(certificate: &Certificate, host: &ServerName) -> bool {
    let fields = &certificate.tbs_certificate;
    let text = host.to_str();
    let fits = |name: &[u8]| {
        let after_first_label =
            text.find('.').filter(|_| matches!(host, ServerName::DnsName(_))).map(|dot| &text[dot..]);
        name.eq_ignore_ascii_case(text.as_bytes())
            || name
                .strip_prefix(b"*")
                .zip(after_first_label)
                .is_some_and(|(rest, own)| rest.eq_ignore_ascii_case(own.as_bytes()))
    };
    let Ok(alternatives) = fields.get::<SubjectAltName>() else { return false };
    let verdicts =
        alternatives.iter().flat_map(|(_, names)| &names.0).filter_map(|name| match (name, host) {
            (GeneralName::DnsName(name), ServerName::DnsName(_)) => Some(fits(name.as_bytes())),
            (GeneralName::IpAddress(_), ServerName::IpAddress(own)) => {
                Some(*name == std::net::IpAddr::from(*own).into())
            }
            _ => None,
        });
    verdicts.reduce(|one, other| one || other).unwrap_or_else(|| {
        let mut names = fields.subject.0.iter().flat_map(|part| part.0.iter());
        names.find(|name| name.oid == CN).is_some_and(|name| fits(name.value.value()))
    })
}

/// The hash that ties a SCRAM login to this certificate, as RFC 5929 defines it.
pub(crate) fn end_point(der: &CertificateDer) -> Option<Vec<u8>> {
    match parse(der).ok()?.signature_algorithm.oid {
        rfc5912::SHA_1_WITH_RSA_ENCRYPTION
        | rfc5912::SHA_256_WITH_RSA_ENCRYPTION
        | rfc5912::ECDSA_WITH_SHA_256 => Some(Sha256::digest(der).to_vec()),
        rfc5912::SHA_384_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_384 => {
            Some(Sha384::digest(der).to_vec())
        }
        rfc5912::SHA_512_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_512 => {
            Some(Sha512::digest(der).to_vec())
        }
        _ => None,
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let algorithms = self.provider.signature_verification_algorithms.all;
        self.trust.iter().try_for_each(|trust| trust.check((own, intermediates), name, now, algorithms))?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let signer = parse(certificate)?;
        let mut known = self.provider.signature_verification_algorithms.mapping.iter();
        known
            .any(|(scheme, algorithms)| {
                *scheme == signed.scheme && verifies(&signer, algorithms, message, signed.signature())
            })
            .then(HandshakeSignatureValid::assertion)
            .ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = parse(certificate)?.tbs_certificate.subject_public_key_info.to_der();
        let key = key.map_err(|_| CertificateError::BadEncoding)?.into();
        crypto::verify_tls13_signature_with_raw_key(
            message,
            &key,
            signed,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
