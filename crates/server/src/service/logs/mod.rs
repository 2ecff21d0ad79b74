//! Reading what tasks have printed.
//!
//! A log whose end is in the cluster is read from there. Any other is read from its node, over the agent's stream,
//! and if that fails, from what the cluster has of it. A read names its offsets, so it keeps no state on a server, and
//! can be repeated on another.

mod masking;
mod reading;
mod stored;

use std::collections::BTreeSet;

pub use allot_api::proto::Output;
use allot_api::proto::{AttemptOutput, OutputRead, OutputReply, OutputRequest};
use allot_model::{AttemptId, End, JobId, NodeId, TaskId, Values};
use allot_state::{AttemptLocation, Job, State};
use futures_util::future::select_ok;
use futures_util::{FutureExt, StreamExt, stream};
use schemars::JsonSchema;
use serde::Serialize;

use self::reading::Reading;
use super::TaskPosition;
use crate::auth::Caller;
use crate::error::{Code, Error, Result};
use crate::server::Server;

const READS_IN_A_CALL: usize = 512;
/// A task's sweep values only label its output, so they are cut to this size.
const VALUE_BYTES: usize = 1 << 10;

/// Asks for the output of one attempt.
pub struct LogRead {
    pub task: TaskPosition,
    /// 0 means the latest attempt.
    pub attempt: u32,
    pub stdout_offset: u64,
    pub stderr_offset: u64,
    /// Reads each stream from no further back than this from its end.
    pub tail_bytes: Option<u32>,
    pub with_values: bool,
}

pub struct LogChunk {
    pub status: LogStatus,
    pub attempt: u32,
    /// The task is finished, and this is its last attempt.
    pub last: bool,
    pub stdout: Output,
    pub stderr: Output,
    /// Why the output is unreachable or gone.
    pub cause: Option<String>,
    pub values: Values,
}

#[derive(Clone, Copy, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LogStatus {
    /// The attempt has not started, but may.
    Pending,
    /// The task is finished and never had it.
    Never,
    Running,
    Ended,
    /// Its node does not answer just now.
    Unreachable,
    Gone,
}

/// A read that the state alone cannot answer.
struct OpenRead {
    /// `None` if the state no longer says where the attempt ran.
    node: Option<NodeId>,
    /// The read's position in the call.
    position: usize,
    read: OutputRead,
    is_live: bool,
    /// How the attempt ended, if the state says.
    end: Option<End>,
}

impl Caller {
    /// Returns one chunk for each read. `attached` says that the caller is the reader that the job's attached
    /// tasks wait for.
    pub async fn read_logs(&self, job: JobId, reads: Vec<LogRead>, attached: bool) -> Result<Vec<LogChunk>> {
        let job = self.managed_job(&job.into()).await?;
        if job.spec.driven {
            return Err(Error::failed_precondition(format!(
                "job {} is driven by an adapter, so Allot has none of its output; for pods, use `kubectl logs`",
                job.id
            )));
        }
        // The node keeps what an attached reader has yet to read, even past the limit or the job's `keep`.
        if !attached {
            self.check_not_expired(&job)?;
        }
        if reads.len() > READS_IN_A_CALL {
            return Err(Error::invalid_argument(format!("more than {READS_IN_A_CALL} reads in one call")));
        }
        if attached && reads.is_empty() {
            self.server().announce_reader(&job).await;
        }
        let mut chunks = self.read_chunks(&job, &reads, attached).await?;
        if self.check_may_enter(&job).is_err() {
            self.mask_credentials(&job, &reads, &mut chunks).await;
        }
        Ok(chunks)
    }

    async fn read_chunks(&self, job: &Job, reads: &[LogRead], attached: bool) -> Result<Vec<LogChunk>> {
        // The state is read before the nodes are. So if the state says that an attempt has ended, the node
        // already has the attempt's last byte.
        let mut chunks = Vec::new();
        let mut open = Vec::new();
        let mut has_values = true;
        for (position, read) in reads.iter().enumerate() {
            let (mut chunk, remote) = locate(job, position, read)?;
            if read.with_values && has_values && chunk.status != LogStatus::Pending {
                // A finished job's list may have been evicted.
                let values = self.server().values_of(job, read.task.0, read.task.1).await;
                has_values = values.is_ok();
                chunk.values = truncate_values(values.unwrap_or_default());
            }
            chunks.push(chunk);
            open.extend(remote);
        }

        let mut reading = Reading::new(self, job, chunks);
        if !attached {
            open = reading.read_whole_logs(open).await;
        }
        let failed = reading.read_from_nodes(open, attached).await?;
        if !failed.is_empty() {
            self.check_not_expired(job)?;
            reading.fall_back_to_cluster(failed).await?;
        }
        Ok(reading.chunks)
    }
}

impl Server {
    /// Returns one answer for each read, from the node or else from what it saved at a drain below cluster version 2.
    async fn read_node_or_cache(
        &self,
        state: &State,
        job: &Job,
        node: NodeId,
        request: OutputRequest,
    ) -> Result<Vec<Option<AttemptOutput>>> {
        let mut outputs = Vec::new();
        if state.nodes().get(node).is_some()
            && let Some(reply) = self.read_output(node, request.clone()).await
        {
            outputs.extend(reply.outputs.into_iter().map(Some));
        }
        outputs.resize(request.reads.len(), None);
        let is_missing = |output: &Option<AttemptOutput>| output.as_ref().is_none_or(|output| output.missing);
        let blob = job.logs.get(&node).and_then(|digest| Some((*digest, state.blobs().get(*digest)?.size)));
        let Some(blob) = blob.filter(|_| outputs.iter().any(is_missing)) else { return Ok(outputs) };
        let (reads, gaps): (Vec<_>, Vec<_>) =
            request.reads.into_iter().zip(&mut outputs).filter(|(_, output)| is_missing(output)).unzip();
        match self.read_saved(blob, reads, request.max_bytes.into()).await {
            Ok(saved) => gaps.into_iter().zip(saved).for_each(|(gap, saved)| *gap = saved.or(gap.take())),
            Err(error) if error.code == Code::Unavailable => return Err(error),
            Err(error) => tracing::warn!(job = %job.id, "cannot read saved output: {error}"),
        }
        Ok(outputs)
    }

    /// Tells the job's nodes that its attached reader is still there.
    async fn announce_reader(&self, job: &Job) {
        let nodes: BTreeSet<_> = job.live_attempts().map(|(_, attempt)| attempt.node).collect();
        let request = OutputRequest { attached_job: Some(job.id.0), ..OutputRequest::default() };
        let tell = |node| self.read_output(node, request.clone()).map(drop);
        stream::iter(nodes).for_each_concurrent(READS_IN_A_CALL, tell).await;
    }

    /// Asks every server, because any of them may have the node's stream, and a stream may be dead.
    pub async fn read_output(&self, node: NodeId, request: OutputRequest) -> Option<OutputReply> {
        let ask = |peer| self.read_output_through(peer, node, request.clone()).map(|reply| reply.ok_or(()));
        let asked = Vec::from_iter(self.replica.members().iter().map(|member| ask(member.id).boxed()));
        if asked.is_empty() { None } else { select_ok(asked).await.ok().map(|(reply, _)| reply) }
    }
}

fn truncate_values(mut values: Values) -> Values {
    let mut left = VALUE_BYTES;
    values.retain(|name, value| {
        left = left.saturating_sub(name.len());
        let is_kept = left > 0;
        value.truncate(value.floor_char_boundary(left));
        left -= value.len();
        is_kept
    });
    values
}

/// Returns what the state says about a read, and what is left to find out.
fn locate(job: &Job, position: usize, read: &LogRead) -> Result<(LogChunk, Option<OpenRead>)> {
    let &LogRead { task: (group, index), stdout_offset, stderr_offset, tail_bytes, .. } = read;
    let Some(location) = job.attempt_location(group, index, read.attempt) else {
        return Err(Error::not_found(format!("job {} has no task {index} in that group", job.id)));
    };
    let nothing_at = |offset| Output { offset, written: offset, ..Output::default() };
    let chunk = |status, attempt, last| LogChunk {
        status,
        attempt,
        last,
        stdout: nothing_at(stdout_offset),
        stderr: nothing_at(stderr_offset),
        cause: None,
        values: Values::new(),
    };
    let (chunk, node, end) = match location {
        AttemptLocation::Pending => return Ok((chunk(LogStatus::Pending, read.attempt, false), None)),
        AttemptLocation::Never => return Ok((chunk(LogStatus::Never, read.attempt, false), None)),
        AttemptLocation::Forgotten => (chunk(LogStatus::Ended, read.attempt, false), None, None),
        AttemptLocation::Live { attempt, node } => {
            (chunk(LogStatus::Running, attempt, false), Some(node), None)
        }
        AttemptLocation::Ended { outcome, last } => {
            (chunk(LogStatus::Ended, outcome.attempt, last), Some(outcome.node), Some(outcome.end))
        }
    };
    let attempt = AttemptId { task: TaskId { job: job.id, group, index }, number: chunk.attempt };
    let read = OutputRead { attempt: Some(attempt.into()), stdout_offset, stderr_offset, tail_bytes };
    let is_live = chunk.status == LogStatus::Running;
    Ok((chunk, Some(OpenRead { node, position, read, is_live, end })))
}
