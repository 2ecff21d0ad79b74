//! Reading what tasks have printed.
//!
//! The output stays on the nodes, and is read by offset over each agent's stream. A read therefore keeps no state
//! on a server, and can be repeated on another. A node that was drained has saved its output in the cache, which
//! is read if the node no longer has it.

use std::collections::{BTreeMap, BTreeSet};

pub use allot_api::proto::Output;
use allot_api::proto::{AttemptOutput, OutputRead, OutputReply, OutputRequest};
use allot_model::{AttemptId, End, JobId, NodeId, TaskId, Values};
use allot_state::{AttemptLocation, Job, State};
use futures_util::future::{join_all, select_ok};
use futures_util::{FutureExt, StreamExt, stream};
use schemars::JsonSchema;
use serde::Serialize;

use super::TaskPosition;
use crate::auth::Caller;
use crate::error::{Code, Error, Result};
use crate::server::Server;

const READS_IN_A_CALL: usize = 512;
const BYTES_IN_A_REPLY: usize = 512 << 10;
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

/// A read that only the node can answer.
struct NodeRead {
    node: NodeId,
    /// The read's position in the call.
    position: usize,
    read: OutputRead,
    /// The attempt's process ran, so the node once had a record of it.
    certainly_ran: bool,
}

impl Caller {
    /// Returns one chunk for each read. `attached` says that the caller is the reader that the job's attached
    /// tasks wait for.
    pub async fn read_logs(&self, job: JobId, reads: Vec<LogRead>, attached: bool) -> Result<Vec<LogChunk>> {
        let server = self.server();
        let job = self.managed_job(&job.into()).await?;
        if job.spec.driven {
            return Err(Error::failed_precondition(format!(
                "job {} is driven by an adapter, so Allot has none of its output; for pods, use `kubectl logs`",
                job.id
            )));
        }
        if reads.len() > READS_IN_A_CALL {
            return Err(Error::invalid_argument(format!("more than {READS_IN_A_CALL} reads in one call")));
        }
        if attached && reads.is_empty() {
            server.announce_reader(&job).await;
        }
        // The state is read before the nodes are. So if the state says that an attempt has ended, the node
        // already has the attempt's last byte.
        let mut chunks = Vec::new();
        let mut by_node = BTreeMap::<NodeId, Vec<NodeRead>>::new();
        let mut has_values = true;
        for (position, read) in reads.iter().enumerate() {
            let (mut chunk, remote) = locate(&job, position, read)?;
            if read.with_values && has_values && chunk.status != LogStatus::Pending {
                // A finished job's list may have been evicted.
                let values = server.values_of(&job, read.task.0, read.task.1).await;
                has_values = values.is_ok();
                chunk.values = truncate_values(values.unwrap_or_default());
            }
            chunks.push(chunk);
            if let Some(read) = remote {
                by_node.entry(read.node).or_default().push(read);
            }
        }
        let max_bytes = (BYTES_IN_A_REPLY / by_node.len().max(1)) as u32;
        let attached_job = attached.then_some(job.id.0);
        let replies = join_all(by_node.iter().map(|(node, reads)| {
            let reads = reads.iter().map(|read| read.read).collect();
            let request = OutputRequest { id: 0, reads, max_bytes, attached_job, measure: Vec::new() };
            server.read_node_or_cache(&self.state, &job, *node, request)
        }));
        for (outputs, reads) in replies.await.into_iter().zip(by_node.values()) {
            for (read, output) in reads.iter().zip(outputs?) {
                fill(&mut chunks[read.position], read, &self.state, output);
            }
        }
        Ok(chunks)
    }
}

impl Server {
    /// Returns one answer for each read. The node is asked first, because it may have more than it saved.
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

/// Returns what the state says about a read, and what is left to ask a node.
fn locate(job: &Job, position: usize, read: &LogRead) -> Result<(LogChunk, Option<NodeRead>)> {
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
    let (chunk, node, certainly_ran) = match location {
        AttemptLocation::Pending => return Ok((chunk(LogStatus::Pending, read.attempt, false), None)),
        AttemptLocation::Never => return Ok((chunk(LogStatus::Never, read.attempt, false), None)),
        AttemptLocation::Forgotten => {
            let cause = Some("the attempt is no longer on record".into());
            return Ok((LogChunk { cause, ..chunk(LogStatus::Gone, read.attempt, false) }, None));
        }
        AttemptLocation::Live { attempt, node } => (chunk(LogStatus::Running, attempt, false), node, false),
        AttemptLocation::Ended { outcome, last } => {
            let certainly_ran = matches!(
                outcome.end,
                End::Exited(_) | End::Signalled(_) | End::TimedOut | End::OutOfMemory { .. }
            );
            (chunk(LogStatus::Ended, outcome.attempt, last), outcome.node, certainly_ran)
        }
    };
    let attempt = AttemptId { task: TaskId { job: job.id, group, index }, number: chunk.attempt };
    let read = OutputRead { attempt: Some(attempt.into()), stdout_offset, stderr_offset, tail_bytes };
    Ok((chunk, Some(NodeRead { node, position, read, certainly_ran })))
}

/// Completes a chunk with the node's answer, or with the reason why there is none.
fn fill(chunk: &mut LogChunk, read: &NodeRead, state: &State, output: Option<AttemptOutput>) {
    let (status, cause) = match (output, state.nodes().get(read.node)) {
        (None, None) => (LogStatus::Gone, "has been removed"),
        (None, Some(node)) if node.is_ready() => (LogStatus::Unreachable, "does not answer"),
        (None, Some(_)) => (LogStatus::Gone, "is lost"),
        (Some(output), _) if output.missing && read.certainly_ran => (LogStatus::Gone, "no longer keeps it"),
        (Some(output), _) if output.missing => return,
        (Some(output), _) => {
            chunk.stdout = output.stdout.unwrap_or_else(|| chunk.stdout.clone());
            chunk.stderr = output.stderr.unwrap_or_else(|| chunk.stderr.clone());
            return;
        }
    };
    let name = state.nodes().name_of(read.node).map_or_else(|| read.node.to_string(), ToString::to_string);
    chunk.status = status;
    chunk.cause = Some(format!("node {name} {cause}"));
}
