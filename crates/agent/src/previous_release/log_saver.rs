//! A cluster of version 1 keeps no logs. There, a drain saves the output of the node's tasks in the cache, as one blob
//! for each job.

use std::collections::BTreeMap;
use std::io::{self, Seek};
use std::time::Duration;

use allot_api::{Client, Code, Error, Purpose, proto};
use allot_model::{AttemptId, JobId, NodeId, plural};
use futures_util::{StreamExt, stream};
use tokio::task::JoinSet;

use super::log_archive::{archive, longest_within};
use crate::blocking::blocking;
use crate::directory::Directory;
use crate::output::kept_lengths;
use crate::protocol::one_line;

/// Above these limits, the longest streams are truncated from the start.
const MAX_BYTES_PER_NODE: u64 = 1 << 30;
const MAX_BYTES_PER_JOB: u64 = 256 << 20;
/// This bounds the index that each read of the saved logs must scan.
const MAX_ATTEMPTS_PER_JOB: usize = 100_000;
const CONCURRENT_UPLOADS: usize = 8;
/// How long to retry when no server accepts an upload.
const RETRY_FOR: Duration = Duration::from_secs(300);

pub struct LogSaver {
    directory: Directory,
    client: Client,
    /// The drain that the last desired state named.
    drain: Option<u64>,
    /// At most one task, which returns a description of what could not be saved.
    work: JoinSet<Option<String>>,
    /// The outcome for the heartbeats, once the upload has finished.
    pub saved: Option<proto::LogsSaved>,
}

impl LogSaver {
    pub fn new(directory: Directory, client: Client) -> Self {
        let client = client.retrying_for(RETRY_FOR);
        Self { directory, client, drain: None, work: JoinSet::new(), saved: None }
    }

    /// Starts or abandons the upload, as the desired state asks.
    pub fn follow(&mut self, drain: Option<u64>, node: NodeId) {
        if drain != self.drain {
            self.drain = drain;
            self.work = JoinSet::new();
            self.saved = None;
            if drain.is_some() {
                self.work.spawn(save(self.directory.clone(), self.client.clone(), node));
            }
        }
    }

    /// Resolves once for each drain. It is safe to cancel.
    pub async fn finished(&mut self) {
        let Some(outcome) = self.work.join_next().await else { return std::future::pending().await };
        let unsaved =
            outcome.unwrap_or_else(|error| Some(format!("its tasks' output is not saved: {error}")));
        match &unsaved {
            Some(unsaved) => tracing::warn!("this node is drained, but {unsaved}"),
            None => tracing::info!("this node is drained, and its tasks' output is saved"),
        }
        self.saved =
            self.drain.map(|drain| proto::LogsSaved { drain, unsaved: unsaved.as_deref().map(one_line) });
    }
}

/// One job's attempts on this node, and how many bytes from the end of each stream are saved.
struct JobLogs {
    job: JobId,
    attempts: Vec<AttemptId>,
    max_length: u64,
    is_truncated: bool,
}

/// Returns what could not be saved.
async fn save(directory: Directory, client: Client, node: NodeId) -> Option<String> {
    let to_scan = directory.clone();
    let all_logs = match blocking(move || plan(&to_scan)).await {
        Ok(all_logs) => all_logs,
        Err(error) => return Some(format!("its tasks' output cannot be read: {error}")),
    };
    let mut unsaved = all_logs.len() as u64;
    let uploads = all_logs.into_iter().map(|logs| upload(directory.clone(), client.clone(), node, logs));
    let mut uploads = stream::iter(uploads).buffer_unordered(CONCURRENT_UPLOADS);
    let mut truncated = 0_u64;
    let mut cause = None;
    while let Some(outcome) = uploads.next().await {
        match outcome {
            Ok(is_truncated) => {
                unsaved -= 1;
                truncated += u64::from(is_truncated);
            }
            // Each remaining upload would wait just as long and fail too.
            Err(error) if matches!(error.downcast_ref(), Some(Error::Unavailable { .. })) => {
                cause = Some(error);
                break;
            }
            Err(error) => cause = cause.or(Some(error)),
        }
    }
    match cause {
        Some(cause) => Some(format!("the output of {} is not saved: {cause:#}", plural(unsaved, "job"))),
        None => (truncated > 0).then(|| {
            format!("only the end of the output of {} is saved, for its size", plural(truncated, "job"))
        }),
    }
}

/// Lists the newest jobs first, in case the cache fills up. Blocks.
fn plan(directory: &Directory) -> io::Result<Vec<JobLogs>> {
    let mut jobs = BTreeMap::<JobId, BTreeMap<AttemptId, [u64; 2]>>::new();
    for id in directory.attempts()? {
        jobs.entry(id.task.job).or_default().insert(id, kept_lengths(&directory.attempt(id)));
    }
    let lengths = |attempts: &BTreeMap<_, [u64; 2]>| attempts.values().flatten().copied().collect::<Vec<_>>();
    let node_max_length = longest_within(jobs.values().flat_map(lengths).collect(), MAX_BYTES_PER_NODE);
    let all_logs = jobs.iter().rev().map(|(job, attempts)| {
        let max_length = longest_within(lengths(attempts), MAX_BYTES_PER_JOB).min(node_max_length);
        let excess = attempts.len().saturating_sub(MAX_ATTEMPTS_PER_JOB);
        let is_truncated = excess > 0 || lengths(attempts).iter().any(|length| *length > max_length);
        let attempts = attempts.keys().copied().skip(excess).collect();
        JobLogs { job: *job, attempts, max_length, is_truncated }
    });
    Ok(all_logs.collect())
}

/// Returns whether output was left out, for a job that the servers still know.
async fn upload(directory: Directory, client: Client, node: NodeId, logs: JobLogs) -> anyhow::Result<bool> {
    let JobLogs { job, attempts, max_length, is_truncated } = logs;
    let packed = blocking(move || {
        let mut file = tempfile::tempfile_in(directory.root())?;
        archive(&directory, &attempts, max_length, &file)?;
        file.rewind()?;
        io::Result::Ok((allot_cache::checksum(&file, drop)?, file))
    });
    let (blob, file) = packed.await?;
    match client.upload(file, blob, Purpose::Logs { job, node }, drop).await {
        // The servers have forgotten the job.
        Err(Error::Refused { code: Code::NotFound, .. }) => Ok(false),
        uploaded => Ok(uploaded.map(|()| is_truncated)?),
    }
}
