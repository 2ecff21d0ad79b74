//! Finds the attempts in which to start steps.

use std::time::Duration;

use allot_model::{AttemptId, Invalid, JobRef};

use super::failover::{Kind, call};
use super::{Client, LONG_POLL, Result, decode_all};
use crate::{proto, required};

/// Chooses among a job's tasks. The default is all of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TaskFilter {
    /// The name of a group.
    pub group: Option<String>,
    pub index: Option<u32>,
}

/// An attempt, and where it runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskAttempt {
    pub id: AttemptId,
    /// The name of the task's group.
    pub group: String,
    pub node: String,
    /// The address at which other nodes reach the node.
    pub address: String,
    /// The task's rank, if it is in a gang.
    pub rank: Option<u32>,
    /// The names of the task's ports.
    pub ports: Vec<String>,
}

impl TryFrom<proto::TaskAttempt> for TaskAttempt {
    type Error = Invalid;

    fn try_from(wire: proto::TaskAttempt) -> Result<Self, Invalid> {
        let proto::TaskAttempt { attempt, group, node, address, rank, ports } = wire;
        Ok(Self { id: required(attempt, "attempt")?, group, node, address, rank, ports })
    }
}

impl Client {
    /// The live attempts of these tasks, sorted by group and index. It is refused unless the caller may start
    /// steps in the job.
    pub async fn attempts(&self, job: impl Into<JobRef>, tasks: &TaskFilter) -> Result<Vec<TaskAttempt>> {
        decode_all(self.list_attempts(&job.into(), tasks, None, Duration::ZERO).await?.attempts)
    }

    /// Waits until the first of these tasks has an attempt whose number is above `after`, and returns its latest,
    /// which may have ended already. `None` if the task finishes without one.
    pub async fn next_attempt(
        &self,
        job: impl Into<JobRef>,
        tasks: &TaskFilter,
        after: u32,
    ) -> Result<Option<TaskAttempt>> {
        let job = job.into();
        loop {
            let reply = self.list_attempts(&job, tasks, Some(after), LONG_POLL).await?;
            if reply.finished || !reply.attempts.is_empty() {
                return Ok(decode_all(reply.attempts)?.pop());
            }
        }
    }

    async fn list_attempts(
        &self,
        job: &JobRef,
        tasks: &TaskFilter,
        after: Option<u32>,
        wait: Duration,
    ) -> Result<proto::ListAttemptsResponse> {
        let request = proto::ListAttemptsRequest {
            job: Some(job.into()),
            group: tasks.group.clone(),
            index: tasks.index,
            after,
            wait_ms: wait.as_millis() as u32,
        };
        call!(self, Kind::Slow(wait), list_attempts, request).await
    }
}
