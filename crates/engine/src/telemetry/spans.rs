//! OpenTelemetry spans, joined to the application's by W3C `traceparent`s.

use std::{collections::HashMap, sync::OnceLock};

use estorno_core::event::TRACEPARENT;
use opentelemetry::{
    Context, KeyValue,
    propagation::TextMapPropagator,
    trace::{SpanBuilder, SpanKind, Status, TraceContextExt},
};
use opentelemetry_sdk::{propagation::TraceContextPropagator, trace::SdkTracer};

static TRACER: OnceLock<SdkTracer> = OnceLock::new();

pub fn install_tracer(tracer: SdkTracer) {
    let _ = TRACER.set(tracer);
}

fn read(traceparent: Option<&str>) -> Context {
    let headers =
        HashMap::<_, _>::from_iter(traceparent.map(|value| (TRACEPARENT.to_owned(), value.to_owned())));
    TraceContextPropagator::new().extract_with_context(&Context::new(), &headers)
}

fn write(context: &Context) -> Option<String> {
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject_context(context, &mut headers);
    headers.remove(TRACEPARENT)
}

/// `None` for one that is malformed, which the standard says to ignore.
pub(crate) fn sound_traceparent(given: &str) -> Option<String> {
    write(&read(Some(given)))
}

/// It ends when it is dropped.
pub(crate) struct Span(Context);

impl Span {
    /// `None` where spans are not exported. `describe` gives its name and attributes.
    pub fn begin<const N: usize>(
        kind: SpanKind,
        parent: Option<&str>,
        describe: impl FnOnce() -> (String, [(&'static str, String); N]),
    ) -> Option<Self> {
        let (tracer, parent, (name, attributes)) = (TRACER.get()?, read(parent), describe());
        let attributes = attributes.map(|(name, value)| KeyValue::new(name, value));
        let builder = SpanBuilder::from_name(name).with_kind(kind).with_attributes(attributes);
        Some(Self(parent.with_span(builder.start_with_context(tracer, &parent))))
    }

    pub fn traceparent(&self) -> Option<String> {
        write(&self.0)
    }

    /// The cause must hold no secret.
    pub fn fail(&self, cause: &str) {
        self.0.span().set_status(Status::error(cause.to_owned()));
    }
}
