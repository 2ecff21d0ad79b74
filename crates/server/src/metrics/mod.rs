//! The Prometheus metrics that `/metrics` serves.

mod catalogue;
mod event_counters;
mod gauges;

use std::sync::Arc;
use std::time::Duration;

use allot_state::State;
pub use event_counters::EventCounters;
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::sync::{Mutex, watch};

use crate::clock;
use crate::observer::Observer;
use crate::readiness::Readiness;
use crate::threads::run_blocking;

/// How long a scrape waits for new figures of the queues before it uses the previous ones.
const REFRESH_WAIT: Duration = Duration::from_millis(40);

/// A process has one recorder, so only the first server in a process has metrics.
pub fn install() -> anyhow::Result<PrometheusHandle> {
    let recorder = allot_telemetry::recorder()?;
    let handle = recorder.handle();
    if metrics::set_global_recorder(recorder).is_err() {
        tracing::warn!("another recorder has this process's metrics");
    }
    allot_telemetry::declare(catalogue::RECORDED);
    metrics::gauge!("allot_build_info", "release" => env!("CARGO_PKG_VERSION")).set(1);
    Ok(handle)
}

/// Answers scrapes, with the recorded metrics and those that are read from the state.
pub struct Exporter {
    pub recorded: PrometheusHandle,
    pub states: watch::Receiver<Arc<State>>,
    pub readiness: Arc<Readiness>,
    pub observer: Arc<Observer>,
    pub counters: EventCounters,
    /// The metrics that were last read from the state, as text.
    pub from_state: watch::Sender<Option<Arc<str>>>,
    pub refreshing: Mutex<()>,
}

impl Exporter {
    pub async fn scrape(self: Arc<Self>) -> String {
        let mut texts = self.from_state.subscribe();
        tokio::spawn(self.clone().refresh());
        let _ = tokio::time::timeout(REFRESH_WAIT, texts.changed()).await;
        let from_state = texts.wait_for(Option::is_some).await.ok().and_then(|text| text.clone());
        metrics::gauge!("allot_raft_lag_seconds").set(self.readiness.lag());
        self.recorded.render() + from_state.as_deref().unwrap_or_default()
    }

    async fn refresh(self: Arc<Self>) {
        let Ok(_guard) = self.refreshing.try_lock() else { return };
        let text = self.render_state().await;
        let text = text.inspect_err(|error| tracing::warn!("cannot measure the queues: {error}"));
        self.from_state.send_replace(Some(text.unwrap_or_default().into()));
    }

    async fn render_state(&self) -> anyhow::Result<String> {
        let queues = self.observer.cached_queues(Duration::MAX).await?;
        let state = self.states.borrow().clone();
        let counters = self.counters.clone();
        let now = clock::now(&self.observer.clock);
        run_blocking(move || {
            let recorder = allot_telemetry::recorder()?;
            metrics::with_local_recorder(&recorder, || {
                allot_telemetry::describe(catalogue::FROM_STATE);
                gauges::record(&state, &queues, now);
                counters.record(&state);
            });
            Ok(recorder.handle().render())
        })
        .await?
    }
}
