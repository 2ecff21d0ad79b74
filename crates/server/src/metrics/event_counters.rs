//! Counts events. Every server applies every event, so each server has the whole cluster's figures since it
//! started.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use allot_model::{AttemptId, Event, Preempted, QueueId, Resource, Rule, limits};
use allot_raft::Clock;
use allot_state::State;
use metrics::counter;
use parking_lot::Mutex;

use crate::clock;

#[derive(Clone)]
pub struct EventCounters {
    /// An older entry is being replayed, and an earlier process has counted its events.
    since: Instant,
    /// This is not set while the server replays its own log.
    clock: Arc<OnceLock<Clock>>,
    started: metrics::Counter,
    waits: metrics::Histogram,
    leaves: Arc<Mutex<HashMap<QueueId, LeafCounters>>>,
}

#[derive(Clone, Copy, Default)]
struct LeafCounters {
    started: u64,
    waited: Duration,
    preempted: u64,
    lost_cpu_seconds: f64,
}

impl EventCounters {
    pub fn new() -> Self {
        for rule in Rule::ALL {
            counter!("allot_preemptions_total", "rule" => rule.as_str()).increment(0);
        }
        Self {
            since: Instant::now(),
            clock: Arc::default(),
            started: counter!("allot_tasks_started_total"),
            waits: metrics::histogram!("allot_task_wait_seconds"),
            leaves: Arc::default(),
        }
    }

    /// Starts counting.
    pub fn start(&self, clock: Clock) {
        self.clock.get_or_init(|| clock);
    }

    /// Counts the events of the entry that led to `state`.
    pub fn note(&self, state: &State, events: &[Event]) {
        let is_new = |clock: &Clock| clock::now(clock).since(state.stamp()) <= self.since.elapsed();
        if events.is_empty() || !self.clock.get().is_some_and(is_new) {
            return;
        }
        let mut leaves = self.leaves.lock();
        for event in events {
            match event {
                Event::JobSubmitted { .. } => counter!("allot_jobs_submitted_total").increment(1),
                Event::JobFinished { state, .. } => {
                    counter!("allot_jobs_finished_total", "state" => state.as_str()).increment(1)
                }
                Event::TaskStarted { attempt, .. } => self.count_start(state, *attempt, &mut leaves),
                Event::TaskEnded { end, .. } => {
                    counter!("allot_tasks_ended_total", "reason" => end.reason()).increment(1)
                }
                Event::TaskPreempted(record) if !record.observed => {
                    count_preemption(state, record, &mut leaves)
                }
                Event::NodeLost { .. } => counter!("allot_nodes_lost_total").increment(1),
                Event::BlobEvicted { size, .. } => {
                    counter!("allot_cache_evictions_total").increment(1);
                    counter!("allot_cache_evicted_bytes_total").increment(*size);
                }
                _ => {}
            }
        }
        if leaves.len() > 2 * limits::QUEUES {
            leaves.retain(|queue, _| state.queues().get(*queue).is_some());
        }
    }

    fn count_start(
        &self,
        state: &State,
        AttemptId { task, .. }: AttemptId,
        leaves: &mut HashMap<QueueId, LeafCounters>,
    ) {
        let Some(job) = state.jobs().get(task.job) else { return };
        let waited = job
            .groups
            .get(task.group as usize)
            .map(|group| state.clock().since(group.waiting_since()))
            .unwrap_or_default();
        let leaf = leaves.entry(job.queue).or_default();
        leaf.started += 1;
        leaf.waited = leaf.waited.saturating_add(waited);
        self.started.increment(1);
        self.waits.record(waited);
    }

    /// Reports the counters of each leaf queue that exists now.
    pub fn record(&self, state: &State) {
        let leaves = self.leaves.lock().clone();
        for queue in state.queues().all().values().filter(|queue| queue.leaf) {
            let leaf = leaves.get(&queue.id).copied().unwrap_or_default();
            let figures = [
                ("allot_queue_tasks_started_total", leaf.started),
                ("allot_queue_wait_seconds_total", leaf.waited.as_secs()),
                ("allot_queue_preemptions_total", leaf.preempted),
                ("allot_queue_preempted_cpu_seconds_total", leaf.lost_cpu_seconds.ceil() as u64),
            ];
            for (name, figure) in figures {
                counter!(name, "queue" => queue.path.to_string()).absolute(figure);
            }
        }
    }
}

fn count_preemption(state: &State, record: &Preempted, leaves: &mut HashMap<QueueId, LeafCounters>) {
    counter!("allot_preemptions_total", "rule" => record.grounds.rule.as_str()).increment(1);
    let Some(job) = state.jobs().get(record.job) else { return };
    let group = job.spec.groups.iter().find(|group| group.name == record.group);
    let millicores = group.map_or(0, |group| group.request.get(&Resource::Cpu));
    let leaf = leaves.entry(job.queue).or_default();
    leaf.preempted += 1;
    leaf.lost_cpu_seconds += millicores as f64 * record.ran_ms as f64 / 1e6;
}
