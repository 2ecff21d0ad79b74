//! Gives a job the defaults of its queue, and keeps it under the queue's `max_time_limit`.
//!
//! This happens whenever a job enters a queue or is given a new time limit. A later queue file does not change the jobs
//! that were accepted before it.

use std::sync::Arc;
use std::time::Duration;

use allot_model::{AttemptId, GroupSpec, JobSpec, QueuePath, QueueSettings};

use crate::constants::GRACE_ALWAYS_ALLOWED;
use crate::queues::Destination;
use crate::{CeilingRefusal, Rejection, State};

/// A task that ignores SIGTERM runs for its whole grace period, so a ceiling must bound that too.
fn longest_grace(max_time_limit: Duration) -> Duration {
    max_time_limit.max(GRACE_ALWAYS_ALLOWED)
}

impl State {
    /// The grace period of an attempt that is cancelled with `asked`. A cancellation is never refused for its grace.
    pub(super) fn allowed_grace(&self, id: AttemptId, asked: Duration) -> Duration {
        let queue = self.jobs.get(id.task.job).and_then(|job| self.queues.get(job.queue));
        let longest = queue.and_then(|queue| queue.settings.max_time_limit).map_or(asked, longest_grace);
        self.grace_within_reservations(id, asked.min(longest))
    }
}

impl Destination {
    /// The queue's path, and settings that have its defaults and its ceiling.
    fn limits(&self) -> (&QueuePath, &QueueSettings) {
        match self {
            Self::Existing(queue) => (&queue.path, &queue.settings),
            Self::New { path, parent } => {
                (path, parent.template.as_ref().map_or(&parent.settings, |template| &template.settings))
            }
        }
    }

    /// Prepares a new job for this queue. An adapter's own system sizes and stops the tasks of a driven job.
    pub(super) fn accept_job(&self, spec: &mut Arc<JobSpec>) -> Result<(), Rejection> {
        let (_, settings) = self.limits();
        if spec.driven || settings.time_limit_if_none().is_none() && settings.default_memory_per_cpu.is_none()
        {
            return Ok(());
        }
        Arc::make_mut(spec).groups.iter_mut().try_for_each(|group| self.accept_group(group))
    }

    /// The group must have no live attempt and no nomination, since its request may change.
    pub(super) fn accept_group(&self, group: &mut GroupSpec) -> Result<(), Rejection> {
        group.take_defaults_from(self.limits().1);
        self.check_ceiling(group)
    }

    pub(super) fn check_ceiling(&self, group: &GroupSpec) -> Result<(), Rejection> {
        let (queue, settings) = self.limits();
        let Some(most) = settings.max_time_limit else { return Ok(()) };
        let longest_grace = longest_grace(most);
        let refusal = match group.time_limit {
            Some(asked) if asked > most => CeilingRefusal::TimeLimit { queue: queue.clone(), asked, most },
            _ if group.grace > longest_grace => {
                CeilingRefusal::Grace { queue: queue.clone(), asked: group.grace, most: longest_grace }
            }
            _ => return Ok(()),
        };
        Err(Rejection::OverCeiling(refusal.into()))
    }
}
