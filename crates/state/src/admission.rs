//! Jobs that a limit on running jobs keeps waiting, and the counts that those limits bind.

use std::cmp::Reverse;
use std::sync::Arc;

use allot_model::{JobId, Name, QueueId};
use imbl::OrdSet;

use crate::{CompactMap, IdMap, Job, Queues};

/// A leaf, a user, and the order of that user's jobs there.
pub type AdmissionKey = (QueueId, Name, Reverse<i32>, JobId);

/// A limit on running jobs that has been reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobLimit {
    pub queue: QueueId,
    pub per_user: bool,
    pub limit: u32,
}

/// A job runs, in this sense, from its admission until it finishes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Admission {
    waiting: OrdSet<AdmissionKey>,
    /// By subtree.
    admitted: IdMap<QueueId, Arc<Admitted>>,
}

/// No zeros.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Admitted {
    all: u32,
    by_user: CompactMap<Name, u32>,
}

fn key(job: &Job) -> AdmissionKey {
    (job.queue, job.user.clone(), Reverse(job.spec.priority), job.id)
}

impl Admission {
    pub fn waiting(&self) -> &OrdSet<AdmissionKey> {
        &self.waiting
    }

    /// Whether this is the very same version, which takes no time to tell.
    pub fn ptr_eq(&self, other: &Self) -> bool {
        self.waiting.ptr_eq(&other.waiting) && self.admitted.ptr_eq(&other.admitted)
    }

    pub fn admitted(&self, queue: QueueId, user: Option<&Name>) -> u32 {
        let jobs = self.admitted.get(&queue);
        jobs.and_then(|jobs| user.map_or(Some(&jobs.all), |user| jobs.by_user.get(user)))
            .copied()
            .unwrap_or(0)
    }

    /// The limit that keeps out one more of the user's jobs in `leaf`.
    pub fn limit_reached(&self, queues: &Queues, leaf: QueueId, user: &Name) -> Option<JobLimit> {
        queues
            .job_limits(leaf, user)
            .find(|limit| self.admitted(limit.queue, limit.per_user.then_some(user)) >= limit.limit)
    }

    /// Lets a waiting job in. The policy does this on a copy, to see what follows.
    pub fn admit(&mut self, job: &Job, queues: &Queues) {
        self.waiting.remove(&key(job));
        self.count(job, queues, 1);
    }

    pub(crate) fn add(&mut self, job: &Job, queues: &Queues) {
        if job.admitted {
            self.count(job, queues, 1);
        } else if job.awaits.is_empty() {
            self.waiting.insert(key(job));
        }
    }

    pub(crate) fn remove(&mut self, job: &Job, queues: &Queues) {
        if job.admitted {
            self.count(job, queues, -1);
        } else {
            self.waiting.remove(&key(job));
        }
    }

    fn count(&mut self, job: &Job, queues: &Queues, change: i32) {
        for queue in queues.ancestors(job.queue) {
            let jobs = Arc::make_mut(self.admitted.or_insert_with(queue.id, Arc::default));
            let own = jobs.by_user.or_default(&job.user);
            *own = own.saturating_add_signed(change);
            jobs.all = jobs.all.saturating_add_signed(change);
            if *own == 0 {
                jobs.by_user.remove(&job.user);
            }
            if jobs.all == 0 {
                self.admitted.remove(&queue.id);
            }
        }
    }
}
