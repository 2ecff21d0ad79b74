//! Tasks' output. It stays on the nodes, and is read by offset over each agent's own stream, so a
//! read holds no state on any server and can be repeated on another. What a node no longer gives
//! may be in the cache, if it was drained.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::{Code, Error, Result};
use allot_api::proto::log_chunk::Status as Chunk;
use allot_api::proto::{self, AttemptOutput, LogChunk, LogRead, OutputReply, OutputRequest};
use allot_model::{AttemptId, End, JobId, JobRef, NodeId, TaskId, Values};
use allot_state::{AttemptLocation, Job, State};
use futures_util::future::{join_all, select_ok};
use futures_util::{FutureExt, StreamExt, stream};

use crate::auth::Caller;
use crate::server::Server;

const READS_IN_A_CALL: usize = 512;
const BYTES_IN_A_REPLY: usize = 512 << 10;
/// Of one task, which are for its label.
const VALUE_BYTES: usize = 1 << 10;

/// A read that only the node can answer.
struct NodeRead {
    /// In the call.
    position: usize,
    read: proto::OutputRead,
    /// The attempt's process ran, so the node once had a record of it.
    certainly_ran: bool,
}

impl Server {
    pub(crate) async fn read_logs(
        &self,
        caller: Caller,
        request: proto::ReadLogsRequest,
    ) -> Result<proto::ReadLogsResponse> {
        let job = caller.managed_job(Ok(JobRef::Id(JobId(request.job))))?;
        if job.spec.driven {
            return Err(Error::failed_precondition(format!(
                "job {} is driven by an adapter, so Allot has none of its output; for pods, use `kubectl logs`",
                job.id
            )));
        }
        if request.reads.len() > READS_IN_A_CALL {
            return Err(Error::invalid_argument(format!("more than {READS_IN_A_CALL} reads in one call")));
        }
        let attached_job = request.attached.then_some(job.id.0);
        if request.attached && request.reads.is_empty() {
            self.announce_reader(&job).await;
        }
        // The state is read before the nodes are. An attempt that has ended in it wrote its last byte before that.
        let mut chunks = Vec::new();
        let mut by_node = BTreeMap::<NodeId, Vec<NodeRead>>::new();
        let mut has_values = true;
        for (position, read) in request.reads.into_iter().enumerate() {
            let (mut chunk, remote) = locate(&job, position, read)?;
            if read.with_values && has_values && chunk.status() != Chunk::Pending {
                let task = read.task.unwrap_or_default();
                // A finished job's list may have been evicted.
                chunk.values = self
                    .values_of(&job, task.group, task.index)
                    .await
                    .inspect_err(|_| has_values = false)
                    .map(cut)
                    .unwrap_or_default();
            }
            chunks.push(chunk);
            if let Some((node, read)) = remote {
                by_node.entry(node).or_default().push(read);
            }
        }
        let max_bytes = (BYTES_IN_A_REPLY / by_node.len().max(1)) as u32;
        let replies = join_all(by_node.iter().map(|(node, reads)| {
            let reads = reads.iter().map(|read| read.read).collect();
            self.read_kept(
                &caller.state,
                &job,
                *node,
                OutputRequest { id: 0, reads, max_bytes, attached_job },
            )
        }));
        let replies = replies.await;
        for ((node, reads), outputs) in by_node.iter().zip(replies) {
            for (read, output) in reads.iter().zip(outputs?) {
                fill(&mut chunks[read.position], read, &caller.state, *node, output);
            }
        }
        Ok(proto::ReadLogsResponse { chunks })
    }

    /// One for each read: from the node, which may have more than it saved, or else from the cache.
    async fn read_kept(
        &self,
        state: &State,
        job: &Job,
        node: NodeId,
        request: OutputRequest,
    ) -> Result<Vec<Option<AttemptOutput>>> {
        let mut outputs = vec![None; request.reads.len()];
        if state.nodes().get(node).is_some() {
            let answers = self.read_output(node, request.clone()).await.unwrap_or_default().outputs;
            outputs.iter_mut().zip(answers).for_each(|(output, answer)| *output = Some(answer));
        }
        let lacks = |output: &Option<AttemptOutput>| output.as_ref().is_none_or(|output| output.missing);
        let blob = job.logs.get(&node).and_then(|digest| Some((*digest, state.blobs().get(*digest)?.size)));
        let Some(blob) = blob.filter(|_| outputs.iter().any(lacks)) else { return Ok(outputs) };
        let (reads, gaps): (Vec<_>, Vec<_>) =
            request.reads.into_iter().zip(&mut outputs).filter(|(_, output)| lacks(output)).unzip();
        match self.read_saved(blob, reads.into_iter(), request.max_bytes.into()).await {
            Ok(saved) => gaps.into_iter().zip(saved).for_each(|(gap, saved)| *gap = saved.or(gap.take())),
            Err(error) if error.code == Code::Unavailable => return Err(error),
            Err(error) => tracing::warn!(job = %job.id, "cannot read saved output: {}", error.message),
        }
        Ok(outputs)
    }

    /// Tells the job's nodes that its attached reader is still there.
    async fn announce_reader(&self, job: &Job) {
        let nodes: BTreeSet<_> = job.live_attempts().map(|(_, attempt)| attempt.node).collect();
        let word = OutputRequest { attached_job: Some(job.id.0), ..OutputRequest::default() };
        let tell = |node| self.read_output(node, word.clone()).map(drop);
        stream::iter(nodes).for_each_concurrent(READS_IN_A_CALL, tell).await;
    }

    /// Asks every server, since any may hold the node's stream and one may hold a dead one.
    pub(crate) async fn read_output(&self, node: NodeId, request: OutputRequest) -> Option<OutputReply> {
        let asked: Vec<_> = (self.replica.members().into_iter())
            .map(|member| {
                let request = request.clone();
                Box::pin(async move { self.read_output_through(member.id, node, request).await.ok_or(()) })
            })
            .collect();
        if asked.is_empty() { None } else { select_ok(asked).await.ok().map(|(reply, _)| reply) }
    }
}

fn cut(mut values: Values) -> Values {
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

/// All that the state says of a read, and what is left to ask of a node.
fn locate(job: &Job, position: usize, read: LogRead) -> Result<(LogChunk, Option<(NodeId, NodeRead)>)> {
    let proto::TaskPosition { group, index } = read.task.unwrap_or_default();
    let whereabouts = job.attempt_location(group, index, read.attempt);
    let whereabouts = whereabouts
        .ok_or_else(|| Error::not_found(format!("job {} has no task {index} in that group", job.id)))?;
    let nothing_at = |offset| Some(proto::Output { offset, written: offset, ..proto::Output::default() });
    let chunk = |status: Chunk, attempt, last| LogChunk {
        status: status.into(),
        attempt,
        last,
        stdout: nothing_at(read.stdout_offset),
        stderr: nothing_at(read.stderr_offset),
        cause: String::new(),
        values: Values::new(),
    };
    let (chunk, node, certainly_ran) = match whereabouts {
        AttemptLocation::Pending => return Ok((chunk(Chunk::Pending, read.attempt, false), None)),
        AttemptLocation::Never => return Ok((chunk(Chunk::Never, read.attempt, false), None)),
        AttemptLocation::Forgotten => {
            let cause = "the attempt is no longer on record".into();
            return Ok((LogChunk { cause, ..chunk(Chunk::Gone, read.attempt, false) }, None));
        }
        AttemptLocation::Live { attempt, node } => (chunk(Chunk::Running, attempt, false), node, false),
        AttemptLocation::Ended { outcome, last } => {
            let certainly_ran = matches!(
                outcome.end,
                End::Exited(_) | End::Signalled(_) | End::TimedOut | End::OutOfMemory { .. }
            );
            (chunk(Chunk::Ended, outcome.attempt, last), outcome.node, certainly_ran)
        }
    };
    let attempt = AttemptId { task: TaskId { job: job.id, group, index }, number: chunk.attempt };
    let LogRead { stdout_offset, stderr_offset, tail_bytes, .. } = read;
    let read = proto::OutputRead { attempt: Some(attempt.into()), stdout_offset, stderr_offset, tail_bytes };
    Ok((chunk, Some((node, NodeRead { position, read, certainly_ran }))))
}

fn fill(chunk: &mut LogChunk, read: &NodeRead, state: &State, node: NodeId, output: Option<AttemptOutput>) {
    let name = state.nodes().name_of(node).map_or_else(|| node.to_string(), ToString::to_string);
    let node = state.nodes().get(node);
    let (status, cause) = match output {
        None if node.is_none() => (Chunk::Gone, format!("node {name} has been removed")),
        None if node.is_some_and(|node| node.is_ready()) => {
            (Chunk::Unreachable, format!("node {name} does not answer"))
        }
        None => (Chunk::Gone, format!("node {name} is lost")),
        Some(output) if output.missing && read.certainly_ran => {
            (Chunk::Gone, format!("node {name} no longer keeps it"))
        }
        Some(output) if output.missing => return,
        Some(output) => {
            chunk.stdout = output.stdout.or(chunk.stdout.take());
            chunk.stderr = output.stderr.or(chunk.stderr.take());
            return;
        }
    };
    chunk.status = status.into();
    chunk.cause = cause;
}
