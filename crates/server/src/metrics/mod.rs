//! What `/metrics` serves.

mod catalogue;
mod counts;
mod gauges;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use counts::EventCounters;
use metrics_exporter_prometheus::PrometheusHandle;

use crate::server::Server;
use crate::service::aside;

/// After this, a scrape makes do with the last figures of the queues.
const PATIENCE: Duration = Duration::from_millis(40);

/// The recorder is the process's, so only its first server has metrics.
pub(crate) fn install() -> anyhow::Result<PrometheusHandle> {
    let recorder = allot_telemetry::recorder()?;
    let handle = recorder.handle();
    if metrics::set_global_recorder(recorder).is_err() {
        tracing::warn!("another recorder has this process's metrics");
    }
    allot_telemetry::declare(catalogue::RUNNING);
    metrics::gauge!("allot_build_info", "release" => env!("CARGO_PKG_VERSION")).set(1);
    Ok(handle)
}

pub(crate) async fn scrape(server: Arc<Server>, running: PrometheusHandle) -> String {
    let mut gauges = server.outlook.gauges.subscribe();
    if let Ok(only) = server.outlook.gauging.clone().try_lock_owned() {
        let server = server.clone();
        tokio::spawn(async move { (refresh(server).await, only) });
    }
    let _ = tokio::time::timeout(PATIENCE, gauges.changed()).await;
    let read = gauges.wait_for(Option::is_some).await.ok().and_then(|text| text.clone());
    metrics::gauge!("allot_raft_lag_seconds").set(server.readiness.lag().unwrap_or_default());
    running.render() + read.as_deref().unwrap_or_default()
}

async fn refresh(server: Arc<Server>) {
    let rendered = async {
        let queues = server.recent_queues(Duration::MAX).await?;
        let state = server.state();
        let counts = server.counts.clone();
        aside(move || {
            let recorder = allot_telemetry::recorder()?;
            metrics::with_local_recorder(&recorder, || {
                allot_telemetry::describe(catalogue::READ);
                gauges::record(&state, &queues);
                counts.record(&state);
            });
            anyhow::Ok(recorder.handle().render())
        })
        .await?
    };
    let text = rendered
        .await
        .inspect_err(|error| tracing::warn!("cannot measure the queues: {error}"))
        .unwrap_or_default();
    server.outlook.gauges.send_replace(Some(text.into()));
}
