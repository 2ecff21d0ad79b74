//! Exports spans, and links the spans of different processes by the W3C `traceparent` header.

use std::collections::HashMap;
use std::time::Duration;

use allot_tls::{Connector, Trust};
use anyhow::{Context, Result};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry_otlp::{SpanExporter, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tonic::transport::Endpoint;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

const HEADER: &str = "traceparent";
const TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) fn provider(service: &'static str, url: &str) -> Result<SdkTracerProvider> {
    let endpoint = Endpoint::from_shared(url.to_owned()).context("otlp")?.timeout(TIMEOUT);
    let channel =
        endpoint.connect_with_connector_lazy(Connector { trust: Trust::default(), timeout: TIMEOUT });
    let exporter = SpanExporter::builder().with_tonic().with_channel(channel).build()?;
    let resource = Resource::builder().with_service_name(service).build();
    Ok(SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build())
}

/// Makes a span the child of another process's span. The span must not have been entered yet.
pub fn continue_trace(span: &Span, traceparent: Option<&str>) {
    if let Some(parent) = traceparent {
        let headers = HashMap::from([(HEADER.to_owned(), parent.to_owned())]);
        // This fails harmlessly when spans are not exported.
        let _ = span.set_parent(TraceContextPropagator::new().extract(&headers));
    }
}

/// The span's `traceparent`, if spans are exported.
pub fn trace_of(span: &Span) -> Option<String> {
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject_context(&span.context(), &mut headers);
    headers.remove(HEADER)
}
