//! Declares a node lost when its heartbeats stop, as after a crash or a network partition.
//!
//! A node is lost after one node timeout without a heartbeat. The exception is a suspected partition: more
//! than a third of the nodes, and more than one, are silent together. The fault is then more likely in the
//! network than in the nodes. Their tasks are probably still running, and the rest of the cluster has little
//! capacity to run them again. So these nodes are lost later, and in batches.
//!
//! The attempts of a lost node that have a lease are replaced only after [`crate::Leases`] expires them.

use std::cmp::Reverse;
use std::time::Duration;

use allot_model::NodeId;
use allot_state::{ReadyPeriod, State};
use rustc_hash::FxHashMap;

/// During a suspected partition, a node is lost only after this many timeouts.
const PARTITION_TIMEOUTS: u32 = 4;
/// The nodes are then lost in this many batches, one timeout apart.
const BATCHES: usize = 10;

/// Measures how long each node has been silent, counting only the time in which this leader was listening.
///
/// A node starts at zero when its ready period is first seen here, so a new leader gives every node a full
/// timeout. The caller advances time in steps, so a leader that was itself frozen does not blame its nodes.
#[derive(Default)]
pub struct FailureDetector {
    silent_for: FxHashMap<NodeId, (ReadyPeriod, Duration)>,
    partition: Option<Partition>,
}

/// A suspected network partition.
#[derive(Default)]
struct Partition {
    /// How many nodes are lost at a time.
    batch: usize,
    until_next_batch: Duration,
    /// The time since too many nodes were last silent. Nodes return one by one, so the last ones get one more
    /// full timeout.
    recovered_for: Duration,
}

#[derive(Debug, Default, PartialEq)]
pub struct Losses {
    pub lost: Vec<ReadyPeriod>,
    /// How many more nodes would be lost if no partition were suspected.
    pub deferred: usize,
}

impl FailureDetector {
    pub fn record_heartbeats(&mut self, nodes: &[NodeId]) {
        for node in nodes {
            self.silent_for.remove(node);
        }
    }

    /// Advances time by `step`, and returns the nodes and adapters that are now lost.
    pub fn step(&mut self, state: &State, step: Duration, timeout: Duration) -> Losses {
        let before = std::mem::take(&mut self.silent_for);
        let mut lost = Vec::new();
        let mut overdue = Vec::new();
        let mut working = 0_usize;
        let mut quiet = 0;
        let mut count = |period: ReadyPeriod| {
            let same = before.get(&period.node).filter(|(seen, _)| *seen == period);
            let silent = same.map_or(Duration::ZERO, |(_, silent)| *silent + step);
            self.silent_for.insert(period.node, (period, silent));
            silent
        };
        // The loss of an adapter ends no task, so it is never deferred. An adapter reports for its nodes, so
        // they are skipped below.
        let adapters = state.adapter_leases().map(|(_, lease)| lease.ready_period);
        lost.extend(adapters.filter(|period| count(*period) >= timeout));
        for node in state.nodes().all().values().filter(|node| node.spec.adapter.is_none()) {
            let Some(period) = node.ready_period() else { continue };
            let silent = count(period);
            // Drained nodes are often switched off together, and losing them does no harm.
            if node.drain.is_some() && node.attempts.is_empty() {
                lost.extend((silent >= timeout).then_some(period));
                continue;
            }
            working += 1;
            // Half a timeout is used because nodes that are partitioned together sent their last heartbeats
            // at different times.
            quiet += usize::from(silent >= timeout / 2);
            overdue.extend((silent >= timeout).then_some((silent, period)));
        }
        let is_suspected = quiet > 1 && quiet * 3 > working;
        if is_suspected {
            self.partition
                .get_or_insert(Partition { batch: working.div_ceil(BATCHES), ..Partition::default() });
        }
        let mut due = overdue.len();
        if let Some(partition) = &mut self.partition {
            partition.recovered_for =
                if is_suspected { Duration::ZERO } else { partition.recovered_for + step };
            if partition.recovered_for >= timeout {
                self.partition = None;
            } else {
                due = partition.pace(&mut overdue, step, timeout);
            }
        }
        lost.extend(overdue.drain(..due).map(|(_, period)| period));
        Losses { lost, deferred: overdue.len() }
    }
}

impl Partition {
    /// Sorts `overdue` by longest silence, and returns how many of the first are lost now.
    fn pace(&mut self, overdue: &mut [(Duration, ReadyPeriod)], step: Duration, timeout: Duration) -> usize {
        self.until_next_batch = self.until_next_batch.saturating_sub(step);
        if !self.until_next_batch.is_zero() || !self.recovered_for.is_zero() {
            return 0;
        }
        overdue.sort_by_key(|(silent, _)| Reverse(*silent));
        let delay = timeout.saturating_mul(PARTITION_TIMEOUTS);
        let due = overdue.partition_point(|(silent, _)| *silent >= delay).min(self.batch);
        if due > 0 {
            self.until_next_batch = timeout;
        }
        due
    }
}
