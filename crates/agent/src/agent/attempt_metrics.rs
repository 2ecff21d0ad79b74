//! The agent's metrics, and a span for each attempt that it starts.

use std::collections::HashMap;

use allot_api::proto::Group;
use allot_model::{AttemptId, End};
use allot_telemetry::Kind::{Counter, Gauge, LabelledCounter};
use allot_telemetry::Metric;
use tracing::Span;
use tracing::field::Empty;

use crate::protocol::KeeperState;

#[rustfmt::skip]
const METRICS: &[Metric] = &[
    Metric("allot_agent_connected", Gauge, "Whether the agent has a stream to a server."),
    Metric("allot_agent_faulty", Gauge, "Whether the node cannot start tasks."),
    Metric("allot_agent_heartbeats_total", Counter, "Heartbeats sent."),
    Metric("allot_agent_keeper_losses_total", Counter, "Times that the agent lost its keeper."),
    Metric("allot_agent_streams_lost_total", Counter, "Streams to a server that ended."),
    Metric("allot_agent_tasks", Gauge, "Attempts that run on the node."),
    Metric("allot_agent_tasks_ended_total", LabelledCounter, "Attempts that ended, by reason."),
    Metric("allot_agent_tasks_started_total", Counter, "Attempts that the keeper was told to start."),
];

pub struct AttemptMetrics {
    node: String,
    running: HashMap<AttemptId, Span>,
}

impl AttemptMetrics {
    pub fn new(node: String) -> Self {
        allot_telemetry::declare(METRICS);
        Self { node, running: HashMap::new() }
    }

    pub fn started(&mut self, id: AttemptId, group: &Group) {
        let job = id.task.job.0;
        let request = &group.request_id;
        let span = tracing::info_span!(parent: None, "attempt", job, attempt = %id, request, node = self.node, end = Empty);
        allot_telemetry::continue_trace(&span, group.trace.as_deref());
        span.in_scope(|| tracing::debug!("started"));
        self.running.insert(id, span);
        metrics::counter!("allot_agent_tasks_started_total").increment(1);
        self.update_gauge();
    }

    pub fn ended(&mut self, id: AttemptId, end: End) {
        let span = self.running.remove(&id).unwrap_or_else(Span::none);
        span.record("end", end.reason()).in_scope(|| tracing::debug!(attempt = %id, "{end}"));
        metrics::counter!("allot_agent_tasks_ended_total", "reason" => end.reason()).increment(1);
        self.update_gauge();
    }

    /// An attempt that an earlier agent started gets no span.
    pub fn sync_with_keeper(&mut self, state: &KeeperState) {
        let mut known = std::mem::take(&mut self.running);
        let live = state.attempts.iter().filter(|(_, end)| end.is_none());
        self.running.extend(live.map(|(id, _)| (*id, known.remove(id).unwrap_or_else(Span::none))));
        self.update_gauge();
    }

    fn update_gauge(&self) {
        metrics::gauge!("allot_agent_tasks").set(self.running.len() as f64);
    }
}
