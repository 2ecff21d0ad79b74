//! Reading what tasks have printed.
//!
//! A log whose end is in the cluster is read from there. Any other is read from its node, over the agent's stream,
//! and if that fails, from what the cluster has of it. A read names its offsets, so it keeps no state on a server, and
//! can be repeated on another.

mod stored;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub use allot_api::proto::Output;
use allot_api::proto::{AttemptOutput, OutputRead, OutputReply, OutputRequest};
use allot_model::{AttemptId, End, JobId, NodeId, TaskId, Values};
use allot_state::{AttemptLocation, Job, State};
use futures_util::future::{join_all, select_ok};
use futures_util::{FutureExt, StreamExt, stream};
use schemars::JsonSchema;
use serde::Serialize;

use self::stored::{Budget, StoredLog};
use super::TaskPosition;
use crate::auth::Caller;
use crate::error::{Code, Error, Result};
use crate::server::Server;

const READS_IN_A_CALL: usize = 512;
const BYTES_FROM_NODES: usize = 512 << 10;
/// If the store takes longer than this, the nodes are asked instead.
const STORE_WAIT: Duration = Duration::from_millis(1500);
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
    /// The attempt's process ran, so the node once had a record of it.
    certainly_ran: bool,
}

/// What a node said of a log that it did not give.
#[derive(Clone, Copy, PartialEq)]
enum Failure {
    NoAnswer,
    Missing,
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
        self.check_not_expired(&job)?;
        if reads.len() > READS_IN_A_CALL {
            return Err(Error::invalid_argument(format!("more than {READS_IN_A_CALL} reads in one call")));
        }
        if attached && reads.is_empty() {
            server.announce_reader(&job).await;
        }
        // The state is read before the nodes are. So if the state says that an attempt has ended, the node
        // already has the attempt's last byte.
        let mut chunks = Vec::new();
        let mut open = Vec::new();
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
            open.extend(remote);
        }

        let mut budget = Budget::default();
        // The node keeps what an attached reader has yet to read, even past the limit.
        if !attached {
            let ended: Vec<_> = open.extract_if(.., |read| !read.is_live).collect();
            let reads = Vec::from_iter(ended.iter().map(|read| read.read));
            let stored =
                tokio::time::timeout(STORE_WAIT, server.read_stored(&job, &reads, true, &mut budget)).await;
            let mut stored = stored.ok().and_then(Result::ok).unwrap_or_default().into_iter();
            for read in ended {
                match stored.next().flatten() {
                    Some(log) => chunks[read.position].fill_from_cluster(log, &read),
                    None => open.push(read),
                }
            }
            open.sort_by_key(|read| read.position);
        }

        let failed = self.read_from_nodes(&job, open, attached, &mut chunks).await?;
        let reads = Vec::from_iter(failed.iter().map(|(read, _)| read.read));
        let stored = server.read_stored(&job, &reads, false, &mut budget).await;
        for (read, failure) in &failed {
            chunks[read.position].explain(read, *failure, &self.state, false);
        }
        match stored {
            Ok(stored) => {
                for ((read, failure), log) in failed.iter().zip(stored) {
                    let Some(log) = log else { continue };
                    if !log.has_end {
                        chunks[read.position].explain(read, *failure, &self.state, true);
                    }
                    chunks[read.position].fill_from_cluster(log, read);
                }
            }
            Err(error) => {
                // The client asks again for a log whose node may yet answer.
                let is_final = |read: &&OpenRead| chunks[read.position].status != LogStatus::Unreachable;
                let without_copy: Vec<_> = failed.iter().map(|(read, _)| read).filter(is_final).collect();
                for read in without_copy {
                    if !matches!(error.code, Code::NotFound | Code::DataLoss) {
                        return Err(error);
                    }
                    chunks[read.position].status = LogStatus::Gone;
                    chunks[read.position].cause = Some(format!("the cluster cannot read it: {error}"));
                }
            }
        }
        Ok(chunks)
    }

    /// Fills the chunks that the nodes can answer, and returns the other reads in order.
    async fn read_from_nodes(
        &self,
        job: &Job,
        reads: Vec<OpenRead>,
        attached: bool,
        chunks: &mut [LogChunk],
    ) -> Result<Vec<(OpenRead, Failure)>> {
        let mut failed = Vec::new();
        let mut by_node = BTreeMap::<NodeId, Vec<OpenRead>>::new();
        for read in reads {
            match read.node {
                Some(node) => by_node.entry(node).or_default().push(read),
                None => failed.push((read, Failure::NoAnswer)),
            }
        }
        let max_bytes = (BYTES_FROM_NODES / by_node.len().max(1)) as u32;
        let attached_job = attached.then_some(job.id.0);
        let replies = join_all(by_node.iter().map(|(node, reads)| {
            let reads = reads.iter().map(|read| read.read).collect();
            let request = OutputRequest { id: 0, reads, max_bytes, attached_job, measure: Vec::new() };
            self.server().read_node_or_cache(&self.state, job, *node, request)
        }))
        .await;
        for (outputs, reads) in replies.into_iter().zip(by_node.into_values()) {
            for (read, output) in reads.into_iter().zip(outputs?) {
                match output {
                    None => failed.push((read, Failure::NoAnswer)),
                    // The attempt is about to start.
                    Some(output) if output.missing && read.is_live => {}
                    Some(output) if output.missing => failed.push((read, Failure::Missing)),
                    Some(output) => chunks[read.position].fill(output),
                }
            }
        }
        failed.sort_by_key(|(read, _)| read.position);
        Ok(failed)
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
    let (chunk, node, certainly_ran) = match location {
        AttemptLocation::Pending => return Ok((chunk(LogStatus::Pending, read.attempt, false), None)),
        AttemptLocation::Never => return Ok((chunk(LogStatus::Never, read.attempt, false), None)),
        AttemptLocation::Forgotten => (chunk(LogStatus::Ended, read.attempt, false), None, false),
        AttemptLocation::Live { attempt, node } => {
            (chunk(LogStatus::Running, attempt, false), Some(node), false)
        }
        AttemptLocation::Ended { outcome, last } => {
            let certainly_ran = matches!(
                outcome.end,
                End::Exited(_)
                    | End::Signalled(_)
                    | End::TimedOut
                    | End::OutOfMemory { .. }
                    | End::OutputsNotSaved
                    | End::OutputMissing(_)
            );
            (chunk(LogStatus::Ended, outcome.attempt, last), Some(outcome.node), certainly_ran)
        }
    };
    let attempt = AttemptId { task: TaskId { job: job.id, group, index }, number: chunk.attempt };
    let read = OutputRead { attempt: Some(attempt.into()), stdout_offset, stderr_offset, tail_bytes };
    let is_live = chunk.status == LogStatus::Running;
    Ok((chunk, Some(OpenRead { node, position, read, is_live, certainly_ran })))
}

impl LogChunk {
    fn fill(&mut self, output: AttemptOutput) {
        self.stdout = output.stdout.unwrap_or_else(|| self.stdout.clone());
        self.stderr = output.stderr.unwrap_or_else(|| self.stderr.clone());
    }

    /// The state may still list an attempt as live when the end of its log has arrived. The reader must then come
    /// back, to learn whether another attempt follows.
    fn fill_from_cluster(&mut self, log: StoredLog, read: &OpenRead) {
        if log.has_end {
            self.status = if read.is_live { LogStatus::Running } else { LogStatus::Ended };
            self.cause = None;
        }
        self.fill(log.output);
    }

    /// Says why the node did not give the log. `has_start` says that the cluster has some of it.
    fn explain(&mut self, read: &OpenRead, failure: Failure, state: &State, has_start: bool) {
        let (status, mut cause) = match read.node {
            None => (LogStatus::Gone, "the attempt is no longer on record".to_owned()),
            Some(id) => {
                let (status, what) = match (failure, state.nodes().get(id)) {
                    (Failure::NoAnswer, None) => (LogStatus::Gone, "has been removed"),
                    (Failure::NoAnswer, Some(node)) if node.is_ready() => {
                        (LogStatus::Unreachable, "does not answer")
                    }
                    (Failure::NoAnswer, Some(_)) => (LogStatus::Gone, "is lost"),
                    // The attempt was stopped before its start.
                    (Failure::Missing, _) if !read.certainly_ran && !has_start => return,
                    (Failure::Missing, _) => (LogStatus::Gone, "no longer keeps it"),
                };
                let name = state.nodes().name_of(id).map_or_else(|| id.to_string(), ToString::to_string);
                (status, format!("node {name} {what}"))
            }
        };
        if has_start {
            cause += ", and the end of the log is not in the cluster";
        }
        self.status = status;
        self.cause = Some(cause);
    }
}
