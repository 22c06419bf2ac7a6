//! One attempt to deliver one event on a route.

use std::{cell::LazyCell, sync::Arc};

use async_trait::async_trait;
use estorno_core::{
    config::{Destination, Route},
    environment::Environment,
    event::Event,
    expression::Expression,
    relay::{Failure, Fault},
    text::one_line,
};
use estorno_transport::{Envelope, Stdout, Transport, Webhook};

use crate::{
    Context,
    orchestrator::{NewSaga, Orchestrator, StartError},
};

pub(super) struct Courier<'a> {
    route: &'a Route,
    service: &'a str,
    environment: &'a Environment,
    transport: Box<dyn Transport + 'a>,
}

impl<'a> Courier<'a> {
    pub fn new(
        context: &'a Context,
        route: &'a Route,
        service: &'a str,
        orchestrator: Arc<Orchestrator>,
    ) -> Self {
        let transport: Box<dyn Transport> = match &route.to {
            Destination::Stdout => Box::new(Stdout),
            Destination::Saga { name, id } => Box::new(SagaStarter { orchestrator, name, id: id.as_ref() }),
            Destination::Http { url, signing_key } => Box::new(Webhook {
                client: context.client.clone(),
                url: url.clone(),
                signing_key: signing_key.clone(),
                timeout: route.timeout,
            }),
        };
        Self { route, service, environment: &context.environment, transport }
    }

    /// A failure's message is fit to store and to log.
    pub async fn deliver(&self, event: &Event) -> Result<(), Failure> {
        let sent = match self.envelope(event) {
            Ok(envelope) => self.transport.send(envelope).await,
            Err(cause) => Err(Failure::new(Fault::Unsendable, cause)),
        };
        sent.map_err(|failure| {
            let message =
                self.environment.scrub(&failure.message, self.route.variables.iter().map(String::as_str));
            Failure { message: one_line(&message), ..failure }
        })
    }

    fn envelope<'e>(&'e self, event: &'e Event) -> Result<Envelope<'e>, String> {
        if let Some(defect) = &event.defect {
            return Err(defect.clone());
        }
        let scope = LazyCell::new(|| event.scope());
        let headers = self.route.headers.iter().map(|(name, template)| {
            let value = template.render_line(|| &scope).map_err(|failed| failed.message)?;
            Ok((name.as_str(), value.resolve(self.environment)?))
        });
        Ok(Envelope { event, source: self.service, headers: headers.collect::<Result<_, String>>()? })
    }
}

/// `saga:NAME`. A repeated event finds its saga already there.
struct SagaStarter<'a> {
    orchestrator: Arc<Orchestrator>,
    name: &'a str,
    id: Option<&'a Expression>,
}

#[async_trait]
impl Transport for SagaStarter<'_> {
    async fn send(&self, Envelope { event, .. }: Envelope<'_>) -> Result<(), Failure> {
        let id = self.id.map_or_else(|| Ok(event.id.clone()), |id| id.text(&event.scope()));
        let id = id.map_err(|failed| Failure::new(Fault::Unsendable, format!("`saga_id`: {failed}")))?;
        let saga = NewSaga {
            name: self.name,
            id: &id,
            input: &event.body(),
            correlation_id: Some(&event.correlation_id),
        };
        self.orchestrator.start(saga).await.map(drop).map_err(|error| {
            let fault = match error {
                StartError::Store(estorno_store::Error::Rejected(_)) => Fault::Failed,
                StartError::Store(_) => Fault::Unreachable,
                _ => Fault::Unsendable,
            };
            Failure::new(fault, error.to_string())
        })
    }
}
