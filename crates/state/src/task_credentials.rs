//! What a task may do with its credential. It acts as the job's owner, but never as an admin, and controls only its
//! own job and the jobs that descend from it.

use allot_model::{AttemptId, Identity, JobId, Name, RequestId, Role, TokenId};
use serde::{Deserialize, Serialize};

use crate::{Change, Job, State};

/// A change that a task asked for with its credential. This type is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskRequest {
    pub id: RequestId,
    /// The request changes nothing unless the attempt is still live when the entry is applied.
    pub attempt: AttemptId,
    pub change: Change,
}

/// Why a task's request is refused. This type is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum TaskRefusal {
    #[error("a task's credential may not do that; it may only query, submit jobs, and control its own")]
    NotAllowed,
    #[error("a task's credential controls only its own job and those submitted from it, and not job {0}")]
    NotItsJob(JobId),
    #[error(
        "a job that a task submits may use only the secrets that the task has, and {0} is not one of them"
    )]
    NotItsSecret(Name),
}

/// Who a task is, when it calls with its credential.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskAuthor {
    /// No real token has this id. All of a user's tasks share it, and so share one limit on changes.
    pub token: TokenId,
    pub identity: Identity,
}

impl Job {
    /// The job whose task submitted this one.
    pub fn parent(&self) -> Option<JobId> {
        self.ancestors.first().copied()
    }
}

impl State {
    /// Returns None unless the attempt is live and its job's owner is still a user.
    pub fn task_author(&self, attempt: AttemptId) -> Option<TaskAuthor> {
        let job = self.jobs.get(attempt.task.job).filter(|job| job.attempt(attempt).is_some())?;
        let has_credential = self.version() >= 2 && !job.spec.driven && !self.users.has_removed_owner(job);
        has_credential.then(|| TaskAuthor {
            token: TokenId(u64::MAX - job.user_number),
            identity: Identity { role: Role::User, ..Identity::clone(&job.owner) },
        })
    }

    /// Whether `job` is the attempt's own job, or descends from it.
    pub fn task_controls(&self, attempt: AttemptId, job: &Job) -> bool {
        job.id == attempt.task.job || job.ancestors.contains(&attempt.task.job)
    }

    /// Whether the user may run steps in the job, signal it and reach its ports. An admin of its queue may not, since
    /// a step has the owner's account and secrets.
    pub fn may_access(&self, user: &Identity, job: &Job) -> bool {
        user.is_admin() || user.person() == Some(&job.user) && !self.users.has_removed_owner(job)
    }
}
