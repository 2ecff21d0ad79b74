//! Finds the attempts in which to start steps.

use allot_model::{AttemptId, Invalid, JobRef};
use tonic::Code;

use super::failover::{Kind, call};
use super::{Client, Error, LONG_POLL, Result, decode_all};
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

impl TaskFilter {
    fn request(&self, job: &JobRef) -> proto::ListAttemptsRequest {
        let Self { group, index } = self.clone();
        proto::ListAttemptsRequest { job: Some(job.into()), group, index, ..Default::default() }
    }
}

impl Client {
    /// The live attempts of these tasks, sorted by group and index. It is refused unless the caller may start
    /// steps in the job.
    pub async fn attempts(&self, job: impl Into<JobRef>, tasks: &TaskFilter) -> Result<Vec<TaskAttempt>> {
        let mut request = tasks.request(&job.into());
        let mut attempts: Vec<TaskAttempt> = Vec::new();
        loop {
            let page = self.list_attempts(Kind::Read, request.clone()).await?;
            attempts.extend(decode_all::<TaskAttempt, _>(page.attempts)?);
            let Some(last) = attempts.last().filter(|_| page.more) else { return Ok(attempts) };
            // A key could name another job by the next page.
            request.job = Some((&JobRef::Id(last.id.task.job)).into());
            request.past = Some(last.id.into());
        }
    }

    /// Waits until the first of these tasks has an attempt whose number is above `after`, and returns its latest,
    /// which may have ended already. `None` if the task finishes without one.
    pub async fn next_attempt(
        &self,
        job: impl Into<JobRef>,
        tasks: &TaskFilter,
        after: u32,
    ) -> Result<Option<TaskAttempt>> {
        let wait_ms = LONG_POLL.as_millis() as u32;
        let request =
            proto::ListAttemptsRequest { after: Some(after), wait_ms, ..tasks.request(&job.into()) };
        loop {
            let reply = self.list_attempts(Kind::Slow(LONG_POLL), request.clone()).await?;
            if reply.finished || !reply.attempts.is_empty() {
                return Ok(decode_all(reply.attempts)?.pop());
            }
        }
    }

    async fn list_attempts(
        &self,
        kind: Kind,
        request: proto::ListAttemptsRequest,
    ) -> Result<proto::ListAttemptsResponse> {
        let reply = call!(self, kind, list_attempts, request).await;
        // The version is asked for only to explain a refusal, so that a step starts one round trip sooner.
        if let Err(Error::Refused { code: Code::Unimplemented, .. }) = reply {
            self.require_version("working inside a job", 2).await?;
        }
        reply
    }
}
