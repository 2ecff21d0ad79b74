//! Declares metrics, and exports them to Prometheus.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusRecorder};

/// The bounds of histogram buckets, in seconds.
const LATENCIES: &[f64] = &[0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0];
const WAITS: &[f64] = &[0.01, 0.1, 1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0, 14_400.0, 86_400.0];

#[derive(Clone, Copy)]
pub enum Kind {
    Counter,
    Gauge,
    Histogram,
    /// A labelled metric has no series until its first event supplies the labels.
    LabelledCounter,
    LabelledGauge,
}

/// A metric's name, kind and help text.
pub struct Metric(pub &'static str, pub Kind, pub &'static str);

fn builder() -> Result<PrometheusBuilder> {
    Ok(PrometheusBuilder::new()
        .set_buckets(LATENCIES)?
        .set_buckets_for_metric(Matcher::Suffix("wait_seconds".into()), WAITS)?)
}

pub fn recorder() -> Result<PrometheusRecorder> {
    Ok(builder()?.build_recorder())
}

/// Installs the process's recorder, which serves the metrics on a port of its own.
pub fn serve(address: SocketAddr) -> Result<()> {
    let installed = builder()?.with_http_listener(address).install();
    installed.with_context(|| format!("cannot serve metrics on {address}"))
}

pub fn describe(measures: &[Metric]) {
    for &Metric(name, kind, help) in measures {
        match kind {
            Kind::Counter | Kind::LabelledCounter => metrics::describe_counter!(name, help),
            Kind::Gauge | Kind::LabelledGauge => metrics::describe_gauge!(name, help),
            Kind::Histogram => metrics::describe_histogram!(name, help),
        }
    }
}

/// Describes the metrics, and makes those without labels read zero before their first event instead of being absent.
pub fn declare(measures: &[Metric]) {
    describe(measures);
    for &Metric(name, kind, _) in measures {
        match kind {
            Kind::Counter => metrics::counter!(name).increment(0),
            Kind::Gauge => metrics::gauge!(name).increment(0),
            Kind::Histogram => drop(metrics::histogram!(name)),
            Kind::LabelledCounter | Kind::LabelledGauge => {}
        }
    }
}
