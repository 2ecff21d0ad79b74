//! Decides when finished jobs and empty queues are removed.

use std::time::Duration;

use allot_model::{JobId, Timestamp};
use allot_state::{Decision, State};

use crate::ledger::non_empty;

const PURGED_AT_ONCE: usize = 4096;
/// The limit on the memory of finished jobs. Above it, the oldest jobs are removed
/// early.
const KEPT_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retention {
    pub age: Duration,
    /// With more finished jobs than this, the oldest are removed early.
    pub count: usize,
}

impl Retention {
    pub const DEFAULT_COUNT: usize = 100_000;

    /// The next batch of jobs or queues to remove at wall time `now`. From cluster version 2, servers archive
    /// finished jobs instead.
    pub fn sweep(&self, state: &State, now: Timestamp) -> Option<Decision> {
        let empty = state.queues().expiries().filter(|(_, due)| *due <= state.clock_at(now));
        let queues = empty.map(|(queue, _)| queue).collect();
        let jobs = if state.version() < 2 { self.expired(state, now) } else { Vec::new() };
        non_empty(jobs, Decision::PurgeJobs).or_else(|| non_empty(queues, Decision::Retire))
    }

    fn expired(&self, state: &State, now: Timestamp) -> Vec<JobId> {
        let finished = state.jobs().finished();
        let excess = finished.len().saturating_sub(self.count);
        let mut bytes = state.jobs().finished_bytes();
        let due = finished.iter().enumerate().take_while(|(at, (time, job))| {
            let is_due = *at < excess || bytes > KEPT_BYTES || now.since(*time) >= self.age;
            bytes -= state.jobs().get(*job).map_or(0, |job| job.cost());
            is_due
        });
        due.take(PURGED_AT_ONCE).map(|(_, (_, job))| *job).collect()
    }
}
