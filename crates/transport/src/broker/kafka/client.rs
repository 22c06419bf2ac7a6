//! What producers and consumers share: librdkafka's settings, its errors, and its blocking calls.

use std::{
    ops::Deref,
    sync::{Arc, Mutex},
    time::Duration,
};

use estorno_core::{
    config::Broker,
    error::{Error, Kind, Result},
    invalid,
};
use rdkafka::{
    ClientConfig, ClientContext,
    client::Client,
    consumer::ConsumerContext,
    error::{KafkaError, RDKafkaErrorCode},
};

use crate::broker::errors::{no_answer, unavailable};

/// What a route's settings may not change, since an acknowledgement would then mean less.
const FIXED: [&str; 11] = [
    "acks",
    "request.required.acks",
    "enable.idempotence",
    "transactional.id",
    "delivery.report.only.error",
    "group.id",
    "auto.offset.reset",
    "enable.auto.commit",
    "auto.commit.enable",
    "enable.auto.offset.store",
    "enable.partition.eof",
];

/// The route's settings outrank `own`.
pub(super) fn configure(broker: &Broker, own: &[(&str, &str)]) -> Result<ClientConfig> {
    let servers = broker.url.trim_start_matches("kafka://").trim_end_matches('/');
    if servers.is_empty() || servers.contains(['@', '/', '?', ' ']) {
        return Err(Kind::Invalid
            .error("a Kafka URL is kafka://host:port,host:port; put the rest under [route.kafka]"));
    }
    let settings = broker.settings.iter().map(|(name, value)| (&**name, &**value));
    if let Some((name, _)) =
        settings.clone().find(|(name, _)| FIXED.contains(&name.trim_start_matches("topic.")))
    {
        let why = match name {
            "group.id" => "use the route's `group`",
            "auto.offset.reset" => "use the route's `start`",
            _ => "Estorno's promises rest on it",
        };
        return Err(Kind::Invalid.error(format!("the Kafka setting `{name}` cannot be changed: {why}")));
    }
    // By default a missing topic is reported only after 30 s.
    let shared = [
        ("bootstrap.servers", servers),
        ("client.id", "estorno"),
        ("topic.metadata.propagation.max.ms", "1000"),
    ];
    let mut config = ClientConfig::new();
    // The bundled OpenSSL reads these variables, but does not know where this system keeps its authorities.
    let is_named = ["SSL_CERT_FILE", "SSL_CERT_DIR"].iter().any(|name| std::env::var_os(name).is_some());
    if !is_named && !settings.clone().any(|(name, _)| name.starts_with("ssl.ca")) {
        config.set("ssl.ca.location", "probe");
    }
    for (name, value) in shared.into_iter().chain(own.iter().copied()).chain(settings) {
        config.set(name, value);
    }
    config.create_native_config().map_err(describe)?;
    Ok(config)
}

/// Leaves out the setting's value, which may be a secret.
pub(super) fn describe(error: KafkaError) -> Error {
    match error {
        KafkaError::ClientConfig(_, cause, name, _) => invalid!("the Kafka setting `{name}`: {cause}"),
        other => unavailable(other),
    }
}

/// The client reports why it cannot connect only through this.
#[derive(Clone, Default)]
pub(super) struct LastError(Arc<Mutex<Option<String>>>);

impl LastError {
    pub fn take(&self) -> Option<String> {
        self.0.lock().expect("no panic holds this lock").take()
    }
}

impl ConsumerContext for LastError {}

impl ClientContext for LastError {
    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) {
            // The end tells how long it took, which would make one cause look like many.
            let cause = reason.rsplit_once(" (after ").map_or(reason, |(cause, _)| cause);
            *self.0.lock().expect("no panic holds this lock") = Some(cause.to_owned());
        }
    }
}

/// Blocks until the cluster answers.
pub(super) fn reach<C: ClientContext>(
    client: &Client<C>,
    timeout: Duration,
    last_error: impl FnOnce() -> Option<String>,
) -> Result<()> {
    // It must give up before the route does, or the cause would be lost.
    let patience = timeout / 2;
    match client.fetch_cluster_id(patience) {
        Some(_) => Ok(()),
        None => Err(last_error().map_or_else(|| no_answer(patience), |cause| Kind::Unavailable.error(cause))),
    }
}

/// On a thread that the runtime does not wait for when it shuts down.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (done, result) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || done.send(work()));
    result.await.map_err(unavailable)?
}

/// A client that is destroyed on another thread, since that blocks while its own threads end.
pub(super) struct Apart<T: Send + 'static>(Option<T>);

impl<T: Send> Apart<T> {
    pub fn new(client: T) -> Self {
        Self(Some(client))
    }

    pub async fn destroy(mut self) {
        let client = self.0.take();
        let _ = blocking(move || Ok(client.map(drop))).await;
    }
}

impl<T: Send> Deref for Apart<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is present until dropped")
    }
}

impl<T: Send> Drop for Apart<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        std::thread::spawn(move || drop(client));
    }
}
