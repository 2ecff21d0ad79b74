//! Sets up where a process's log events and spans go.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Result, anyhow};
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

/// The Raft library is silenced, since it logs every unanswered heartbeat as an error. Allot logs what matters once.
const DEFAULT_FILTER: &str = "warn,allot=info,openraft=off";
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Options {
    /// The service's name in traces, such as `allot-server`.
    pub service: &'static str,
    pub json: bool,
    /// The URL of a collector that takes OTLP over gRPC.
    pub otlp: Option<String>,
}

/// Sends the last spans when it is dropped.
#[must_use]
pub struct Logging(Option<SdkTracerProvider>);

impl Logging {
    /// Logs to standard error, filtered by `ALLOT_LOG`. It must be called inside a multi-threaded runtime.
    pub fn start(options: &Options) -> Result<Self> {
        let directives = std::env::var("ALLOT_LOG").ok().filter(|text| !text.is_empty());
        let filter = EnvFilter::try_new(directives.as_deref().unwrap_or(DEFAULT_FILTER))
            .map_err(|error| anyhow!("ALLOT_LOG: {error}"))?;
        // Otherwise the layer would report a closed standard error on standard error, and panic.
        let lines = fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
        let lines = if options.json {
            lines.json().flatten_event(true).with_span_list(false).boxed()
        } else {
            lines.with_ansi(std::io::stderr().is_terminal()).boxed()
        };
        let provider =
            options.otlp.as_deref().map(|url| crate::traces::provider(options.service, url)).transpose()?;
        let tracer = provider.as_ref().map(|provider| provider.tracer("allot"));
        let spans = tracer.map(|tracer| tracing_opentelemetry::layer().with_tracer(tracer));
        tracing_subscriber::registry().with(lines).with(spans).with(filter).try_init()?;
        Ok(Self(provider))
    }
}

impl Drop for Logging {
    fn drop(&mut self) {
        let Some(provider) = &self.0 else { return };
        if let Err(error) = provider.shutdown_with_timeout(SHUTDOWN_TIMEOUT) {
            tracing::warn!("the last spans were not exported: {error}");
        }
    }
}
