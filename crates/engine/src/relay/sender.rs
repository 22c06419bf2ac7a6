//! One attempt to deliver one event on a route.

use std::{
    panic::AssertUnwindSafe,
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use estorno_core::{
    config::{Destination, Route, Shaped},
    environment::Environment,
    error::{Kind, Result},
    event::{Event, TRACEPARENT},
    expression::briefly,
    relay::{Failure, Fault},
};
use estorno_transport::{Envelope, HttpClient, Stdout, Transport, Webhook, publisher};
use futures_util::FutureExt;
use opentelemetry::trace::SpanKind;

use super::{
    fit_to_show,
    sagas::{ToReplies, ToSaga},
};
use crate::{
    context::{Context, Handler},
    effort,
    orchestrator::Orchestrator,
    telemetry::{RouteMeters, Span},
};

pub(crate) struct EventSender<'a> {
    route: &'a Route,
    service: &'a str,
    environment: &'a Environment,
    transport: Box<dyn Transport + 'a>,
    meters: RouteMeters,
}

impl<'a> EventSender<'a> {
    pub(super) fn new(
        context: &'a Context,
        route: &'a Route,
        service: &'a str,
        orchestrator: Arc<Orchestrator>,
        handler: Option<Handler>,
    ) -> Self {
        let transport: Box<dyn Transport> = match &route.to {
            Destination::Handler { .. } => Box::new(HandlerCaller {
                handler: handler.expect("a node runs only the routes whose handlers it has"),
                timeout: route.timeout,
            }),
            Destination::Stdout => Box::new(Stdout { timeout: route.timeout }),
            Destination::Saga { name, id, signal } => {
                Box::new(ToSaga { orchestrator, name, id: id.as_ref(), signal: signal.as_deref() })
            }
            Destination::Replies { to } => Box::new(ToReplies { orchestrator, to: to.as_ref() }),
            Destination::Http { .. } | Destination::Broker(_) => {
                return Self::outward(route, service, &context.environment, &context.client)
                    .expect("it leads out");
            }
        };
        Self {
            route,
            service,
            environment: &context.environment,
            transport,
            meters: RouteMeters::new(&route.name),
        }
    }

    /// For a route to HTTP or to a broker, which needs no node.
    pub fn outward(
        route: &'a Route,
        service: &'a str,
        environment: &'a Environment,
        client: &HttpClient,
    ) -> Option<Self> {
        let transport: Box<dyn Transport> = match &route.to {
            Destination::Broker(broker) => {
                publisher(broker, route.timeout).expect("loading the project tried it")
            }
            Destination::Http { url, signing_key } => Box::new(Webhook {
                client: client.clone(),
                url: url.clone(),
                signing_key: signing_key.clone(),
                timeout: route.timeout,
            }),
            _ => return None,
        };
        Some(Self { route, service, environment, transport, meters: RouteMeters::new(&route.name) })
    }

    /// A failure's message is fit to store and to log.
    pub async fn deliver(&self, event: &Event, is_replay: bool) -> Result<(), Failure> {
        let started = Instant::now();
        let span = Span::begin(SpanKind::Producer, event.header(TRACEPARENT), || {
            let attributes = [
                ("estorno.route", self.route.name.clone()),
                ("messaging.destination.name", event.topic.clone()),
                ("messaging.message.id", event.id.clone()),
                ("messaging.message.conversation_id", event.correlation_id.clone()),
            ];
            (format!("deliver {}", self.route.name), attributes)
        });
        let sent = self.send(event, is_replay, span.as_ref().and_then(Span::traceparent)).await;
        self.meters.note(event, is_replay, sent.is_ok(), started.elapsed());
        sent.map_err(|failure| {
            let message = fit_to_show(&failure.message, self.route, self.environment);
            span.iter().for_each(|span| span.fail(&message));
            Failure { message, ..failure }
        })
    }

    async fn shape<'e>(&'e self, event: &'e Event) -> Result<Shaped<'e>> {
        if let Some(defect) = &event.defect {
            return Err(Kind::Invalid.error(&defect.message));
        }
        if let Some(shaped) = briefly(|| self.route.shape.apply(event, self.environment)) {
            return shaped;
        }
        let shape = self.route.shape.clone();
        let event = event.clone();
        let environment = self.environment.clone();
        Box::pin(effort::apart(move || shape.apply(&event, &environment).map(Shaped::into_owned))).await
    }

    async fn send(
        &self,
        written: &Event,
        is_replay: bool,
        traceparent: Option<String>,
    ) -> Result<(), Failure> {
        let Shaped { event, header_values, exchange, routing_key } =
            self.shape(written).await.map_err(|cause| Failure::new(Fault::Unsendable, cause))?;
        let mut headers = Vec::from_iter(self.route.shape.header_names().zip(header_values));
        if let Some(traceparent) = traceparent {
            // Under the event's own spelling, since brokers tell upper case from lower.
            let spelt = written.headers.iter().find(|(name, _)| name.eq_ignore_ascii_case(TRACEPARENT));
            headers.insert(0, (spelt.map_or(TRACEPARENT, |(name, _)| name), traceparent));
        }
        let envelope = Envelope {
            event: &event,
            written,
            source: self.service,
            // A saga sends a command again under the same id, which no broker may drop as a repeat.
            is_replay: is_replay || written.header("saga-attempt").is_some_and(|attempt| attempt != "1"),
            headers,
            exchange,
            routing_key,
        };
        self.transport.send(envelope).await
    }
}

/// `handler:NAME`.
struct HandlerCaller {
    handler: Handler,
    timeout: Duration,
}

#[async_trait]
impl Transport for HandlerCaller {
    async fn send(&self, Envelope { event, source, .. }: Envelope<'_>) -> Result<(), Failure> {
        let mut event = event.clone();
        event.source.get_or_insert_with(|| source.to_owned());
        let handled = AssertUnwindSafe(async { (self.handler)(event).await }).catch_unwind();
        match tokio::time::timeout(self.timeout, handled).await {
            Ok(Ok(result)) => result,
            Ok(Err(_)) => Err(Failure::new(Fault::Failed, "the handler panicked")),
            Err(_) => {
                Err(Failure::new(Fault::Unavailable, format!("the handler took over {:?}", self.timeout)))
            }
        }
    }
}
