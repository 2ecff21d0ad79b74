//! Checks which attempts ran at the same time: repeated starts, overfilled nodes and exceeded caps.

use std::collections::BTreeMap;

use super::{Checker, Property};
use crate::history::{Attempt, Call, Job, NEVER, Queue, Reply, Time};

impl<'a> Checker<'a> {
    pub(super) fn job_of(&self, attempt: &Attempt) -> Option<&'a Job> {
        self.jobs.get(attempt.origin.job.as_str()).map(|(job, _)| *job)
    }

    /// Returns each task's attempts, in the order in which they started.
    pub(super) fn tasks(&self) -> impl Iterator<Item = Vec<&'a Attempt>> + use<'a> {
        let mut tasks = BTreeMap::<_, Vec<_>>::new();
        for attempt in &self.history.attempts {
            tasks
                .entry((&attempt.origin.job, attempt.origin.id, attempt.origin.index))
                .or_default()
                .push(attempt);
        }
        tasks.into_values()
    }

    pub(super) fn check_repeats(&mut self) {
        for attempts in self.tasks() {
            for (position, later) in attempts.iter().enumerate() {
                for earlier in &attempts[..position] {
                    if earlier.origin.attempt == later.origin.attempt {
                        self.report(
                            Property::StartsOnce,
                            later.from,
                            format!("{earlier}, and again {later}"),
                        );
                    } else if later.from < earlier.to && self.job_of(later).is_some_and(|job| job.stop) {
                        self.report(
                            Property::StopNeverOverlaps,
                            later.from,
                            format!("{later} began beside {earlier}"),
                        );
                    }
                }
            }
        }
    }

    /// Checks usage at each start of an attempt, since usage only rises then.
    pub(super) fn check_capacity(&mut self) {
        let mut alive: Vec<(&Attempt, &Job)> = Vec::new();
        for new in &self.history.attempts {
            let Some(job) = self.job_of(new) else { continue };
            alive.retain(|(attempt, _)| attempt.to > new.from);
            alive.push((new, job));

            // This applies even to a lost node, which takes no work until its old processes are gone.
            let here = alive.iter().filter(|(attempt, _)| attempt.origin.node == new.origin.node);
            let used: u32 = here.map(|(_, job)| job.cpus).sum();
            if used > self.history.setup.node_cpus {
                self.report(
                    Property::NodeNotOverfilled,
                    new.from,
                    format!("{used} CPUs are in use with {new}"),
                );
            }

            // A lost node's tasks run on, and no longer count against their queue.
            let counted = |(attempt, job): &&(&Attempt, &Job)| {
                job.queue == Queue::Capped && !self.node_may_be_lost(attempt, new.from)
            };
            let capped: Vec<_> = alive.iter().filter(counted).map(|(_, job)| job).collect();
            let used: u32 = capped.iter().map(|job| job.cpus).sum();
            // Lowering a cap stops no task. But the last of these tasks was placed beside the others after
            // all were submitted, so some cap since then must have allowed them all.
            let since = capped.iter().map(|job| self.jobs[job.name.as_str()].1.from).max();
            if let Some(cap) = since.and_then(|since| self.highest_cap(since, new.from))
                && job.queue == Queue::Capped
                && used > cap
            {
                self.report(
                    Property::CapNotExceeded,
                    new.from,
                    format!("{used} CPUs of {cap} are in use with {new}"),
                );
            }
        }
    }

    /// Returns the highest cap that may have been in force at some time between `from` and `to`.
    fn highest_cap(&self, from: Time, to: Time) -> Option<u32> {
        let changes = self.history.ops.iter().filter_map(|op| match op.call {
            Call::ApplyQueues { cap, .. } => Some((cap, op)),
            _ => None,
        });
        let settled = changes.clone().filter(|(_, op)| op.reply == Reply::Done && op.to < from);
        let settled = settled.map(|(_, op)| op.from).max().unwrap_or(-NEVER);
        let possible =
            changes.filter(|(_, op)| op.from <= to && (op.to >= settled || op.reply != Reply::Done));
        possible.map(|(cap, _)| cap).max()
    }
}
