//! Follows what the jobs in memory cost, and chooses what the archiver moves out.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_model::{JobId, Timestamp};
use allot_state::{IdMap, Job, State};

/// Beyond either of these, the oldest finished jobs are archived before `keep_jobs_for` has passed.
pub(super) const FINISHED_JOBS: usize = 4096;
const FINISHED_BYTES: u64 = 64 << 20;
pub(super) const JOBS_IN_A_SEGMENT: usize = 4096;
const BYTES_IN_A_SEGMENT: u64 = 16 << 20;
/// A job waits past `keep_jobs_for` for a tenth as long again, and at most this long, so that others join it.
const LONGEST_DELAY: Duration = Duration::from_secs(3600);
/// A command may need many jobs, so recalled jobs stay until there has been no recall for a while.
const QUIET_AFTER_RECALLS: Duration = Duration::from_secs(3);
const LONGEST_RECALL: Duration = Duration::from_secs(60);
/// A job's records and log parts are flushed at this weight. Beyond the total, lighter jobs' are too.
const JOB_WEIGHT: u64 = 1 << 20;
const TOTAL_WEIGHT: u64 = 128 << 20;
const FAR_BEHIND_BYTES: u64 = 512 << 20;

#[derive(Default)]
pub struct Backlog {
    seen: IdMap<JobId, Arc<Job>>,
    highest_seen: JobId,
    by_weight: BTreeSet<(u64, JobId)>,
    by_expiry: BTreeSet<(Timestamp, JobId)>,
    weight: u64,
    finished_weight: u64,
    recalled_at: HashMap<JobId, Instant>,
}

fn weight(job: &Job) -> u64 {
    job.attempts.weight() + job.results.logs.weight()
}

impl Backlog {
    /// Takes time in proportion to the jobs that have changed since the last call.
    pub fn follow(&mut self, state: &State) {
        let before = std::mem::replace(&mut self.seen, state.jobs().all().clone());
        for id in self.seen.changed_since(&before) {
            if let Some(job) = before.get(&id) {
                self.by_weight.remove(&(weight(job), id));
                self.weight -= weight(job);
                self.finished_weight -= if job.is_live() { 0 } else { weight(job) };
                if let Some(time) = job.results.expires_at {
                    self.by_expiry.remove(&(time, id));
                }
            } else if id <= self.highest_seen {
                self.recalled_at.insert(id, Instant::now());
            }
            if let Some(job) = self.seen.get(&id) {
                self.by_weight.extend((weight(job) > 0).then(|| (weight(job), id)));
                self.weight += weight(job);
                self.finished_weight += if job.is_live() { 0 } else { weight(job) };
                self.by_expiry.extend(job.results.expires_at.map(|time| (time, id)));
            }
        }
        let is_quiet =
            self.recalled_at.values().max().is_none_or(|last| last.elapsed() >= QUIET_AFTER_RECALLS);
        self.recalled_at.retain(|_, time| !is_quiet && time.elapsed() < LONGEST_RECALL);
        self.highest_seen = state.jobs().last_id();
    }

    pub fn is_far_behind(&self, state: &State) -> bool {
        self.weight + state.jobs().finished_bytes() as u64 > FAR_BEHIND_BYTES
    }

    /// The jobs whose records or log parts should be flushed, heaviest first.
    pub fn heavy_jobs(&self) -> impl Iterator<Item = &Arc<Job>> {
        let is_due = |(weight, _): &&(u64, JobId)| *weight >= JOB_WEIGHT || self.weight > TOTAL_WEIGHT;
        self.by_weight.iter().rev().take_while(is_due).filter_map(|(_, id)| self.seen.get(id))
    }

    /// The jobs of the next segment. A job whose results have expired goes at once, since that deletes them.
    pub fn jobs_to_archive(&self, state: &State, keep_for: Duration, now: Timestamp) -> Vec<Arc<Job>> {
        let jobs = state.jobs();
        let is_crowded = jobs.finished().len() > FINISHED_JOBS
            || self.finished_weight + jobs.finished_bytes() as u64 > FINISHED_BYTES;
        let is_old = |(time, _): &&(Timestamp, JobId)| is_crowded || now.since(*time) >= keep_for;
        let mut old = jobs.finished().iter().take_while(is_old).peekable();
        let mut expired = self.by_expiry.iter().take_while(|(time, _)| *time <= now).peekable();
        let mut needed = BTreeSet::new();
        if old.peek().is_some() || expired.peek().is_some() {
            needed = awaited_by_schedules(state);
        }
        let mut old = old.filter(|(_, id)| !needed.contains(id)).peekable();
        let overdue_at = |time: Timestamp| time + keep_for + (keep_for / 10).min(LONGEST_DELAY);
        let is_overdue = old.peek().is_some_and(|(time, _)| is_crowded || overdue_at(*time) <= now);
        let expired = expired.filter(|(_, id)| !needed.contains(id));

        let mut chosen = BTreeSet::new();
        let mut bytes = 0;
        for (_, id) in expired.chain(old.take_while(|_| is_overdue)) {
            if let Some(job) = jobs.get(*id).filter(|_| !self.recalled_at.contains_key(id)) {
                chosen.insert(*id);
                bytes += weight(job) + job.cost() as u64;
            }
            if chosen.len() == JOBS_IN_A_SEGMENT || bytes >= BYTES_IN_A_SEGMENT {
                break;
            }
        }
        chosen.into_iter().filter_map(|id| jobs.get(id).cloned()).collect()
    }
}

/// A schedule's dependencies are resolved in `apply` at each firing, so those jobs must stay in memory.
fn awaited_by_schedules(state: &State) -> BTreeSet<JobId> {
    let awaited = state.schedules().all().flat_map(|schedule| {
        let named =
            schedule.spec.after.iter().map(|dependency| &dependency.on).chain(&schedule.spec.after_each);
        named.filter_map(|job| state.jobs().find(job, &schedule.owner.user).ok())
    });
    awaited.map(|job| job.id).collect()
}
