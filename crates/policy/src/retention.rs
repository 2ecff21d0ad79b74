//! How long finished jobs and empty queues are kept.

use std::time::Duration;

use allot_model::{JobId, Timestamp};
use allot_state::{Decision, State};

use crate::ledger::some;

const FORGOTTEN_AT_ONCE: usize = 4096;
/// Of finished jobs' commands and environments. Past it, too, the oldest go early.
const KEPT_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retention {
    pub age: Duration,
    /// Past this many, the oldest go early.
    pub count: usize,
}

impl Retention {
    pub const DEFAULT_COUNT: usize = 100_000;

    /// Some of what is due to go at wall time `now`.
    pub fn sweep(&self, state: &State, now: Timestamp) -> Option<Decision> {
        let empty = state.queues().expiries().filter(|(_, due)| *due <= state.clock_at(now));
        let queues = empty.map(|(queue, _)| queue).collect();
        some(self.expired(state, now), Decision::PurgeJobs).or_else(|| some(queues, Decision::Retire))
    }

    fn expired(&self, state: &State, now: Timestamp) -> Vec<JobId> {
        let finished = state.jobs().finished();
        let excess = finished.len().saturating_sub(self.count);
        let mut bytes = state.jobs().finished_bytes();
        let due = finished.iter().enumerate().take_while(|(at, (time, job))| {
            let is_due = *at < excess || bytes > KEPT_BYTES || now.since(*time) >= self.age;
            bytes -= state.jobs().get(*job).map_or(0, |job| job.spec.launch_bytes());
            is_due
        });
        due.take(FORGOTTEN_AT_ONCE).map(|(_, (_, job))| *job).collect()
    }
}
