//! Standard Webhooks signatures.

use base64::{Engine, prelude::BASE64_STANDARD};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// It has no `Debug`, because it is a secret.
#[derive(Clone)]
pub struct SigningKey(Hmac<Sha256>);

#[derive(Debug, thiserror::Error)]
pub enum BadSecret {
    /// The decoder's error is left out, because it quotes a byte of the secret.
    #[error("the secret after `whsec_` is not base64")]
    NotBase64,
    #[error("the secret is empty")]
    Empty,
}

impl SigningKey {
    /// The standard writes a key as `whsec_` and base64. Any other secret is the key as it stands.
    pub fn parse(secret: &str) -> Result<Self, BadSecret> {
        let key = secret.strip_prefix("whsec_").map_or(Ok(secret.into()), |key| BASE64_STANDARD.decode(key));
        match key {
            Err(_) => Err(BadSecret::NotBase64),
            Ok(key) if key.trim_ascii().is_empty() => Err(BadSecret::Empty),
            Ok(key) => Ok(Self(Hmac::new_from_slice(&key).expect("HMAC takes a key of any length"))),
        }
    }

    fn mac(&self, id: &str, timestamp: i64, body: &[u8]) -> Hmac<Sha256> {
        self.0.clone().chain_update(format!("{id}.{timestamp}.")).chain_update(body)
    }

    /// The three headers of a signed message. `timestamp` is in Unix seconds.
    pub fn headers(&self, id: &str, timestamp: i64, body: &[u8]) -> [(String, String); 3] {
        let signature = BASE64_STANDARD.encode(self.mac(id, timestamp, body).finalize().into_bytes());
        [
            ("id", id.to_owned()),
            ("timestamp", timestamp.to_string()),
            ("signature", format!("v1,{signature}")),
        ]
        .map(|(name, value)| (format!("webhook-{name}"), value))
    }

    /// Whether any signature in a `webhook-signature` header is this key's. It compares in constant time.
    pub fn has_signed(&self, id: &str, timestamp: i64, body: &[u8], signatures: &str) -> bool {
        let mac = self.mac(id, timestamp, body);
        let mut sent =
            signatures.split(' ').filter_map(|each| BASE64_STANDARD.decode(each.strip_prefix("v1,")?).ok());
        sent.any(|signature| mac.clone().verify_slice(&signature).is_ok())
    }
}
