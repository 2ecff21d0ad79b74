//! Reads what tasks print. The client keeps the offsets, so a failover loses nothing and repeats nothing.

mod cursor;
mod reader;
mod tail;

use std::convert::Infallible;
use std::time::Duration;

use allot_model::{AttemptId, Invalid, JobId, JobView, Labels, TaskId};
use bytes::Bytes;
pub use reader::LogReader;

use super::failover::{Kind, call};
use super::{Client, Error, Result};
use crate::proto;

/// A server has to ask the nodes, and may wait this long for a node that does not answer.
const NODE_WAIT: Duration = Duration::from_secs(3);
const ATTACHED_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// Something that an attempt printed, or a notice about its output.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogItem {
    pub attempt: AttemptId,
    pub event: LogEvent,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LogEvent {
    /// The task's values in its sweep, if it has any. They come just before `Began`.
    Values(Labels),
    Began,
    /// The next bytes of a stream. They may start and end anywhere in a line.
    Output(Stream, Bytes),
    /// This many bytes of a stream are skipped, since they are not kept.
    Dropped(Stream, u64),
    /// The rest of the output is unavailable, for this reason.
    Missing(String),
    /// The attempt's last item.
    Done,
}

/// A group is named by its position in the job.
#[derive(Clone, Debug, Default)]
pub enum LogTasks {
    #[default]
    All,
    Group(u32),
    /// Each task is given by its group and index.
    These(Vec<(u32, u32)>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Attempts {
    #[default]
    All,
    Latest,
    Only(u32),
}

#[derive(Clone, Debug, Default)]
pub struct LogOptions {
    /// Reads all tasks concurrently until they end. Otherwise the tasks are read one after another, each as
    /// far as it has got.
    pub follow: bool,
    pub tasks: LogTasks,
    pub attempts: Attempts,
    /// Limits what a task has already printed to this many last lines of each stream of its latest attempt.
    pub tail: Option<u32>,
    /// This is the reader for which the job's attached tasks wait. See [`Client::stay_attached`].
    pub attached: bool,
}

impl Client {
    /// Reads the output of `job`, as [`Self::job`] returned it, from the start.
    pub fn logs(&self, job: JobView, options: LogOptions) -> LogReader {
        LogReader::new(self.clone(), job, options)
    }

    /// Keeps the job's attached tasks waiting for this reader, however long it is busy between reads.
    pub async fn stay_attached(&self, job: JobId) -> Infallible {
        loop {
            tokio::time::sleep(ATTACHED_INTERVAL).await;
            // If the failure lasts, the reads report it.
            let _ = self.read_logs(job, Vec::new(), true).await;
        }
    }

    /// Returns the last `bytes` that a task's latest attempt wrote to standard error. The result is empty if
    /// the output is unavailable.
    pub async fn stderr_tail(&self, task: TaskId, bytes: u32) -> Result<Bytes> {
        let read = proto::LogRead {
            task: Some(proto::TaskPosition { group: task.group, index: task.index }),
            tail_bytes: Some(bytes),
            ..Default::default()
        };
        let chunk = self.read_logs(task.job, vec![read], false).await?.pop();
        Ok(chunk.and_then(|chunk| chunk.stderr).map(|output| output.data).unwrap_or_default())
    }

    async fn read_logs(
        &self,
        job: JobId,
        reads: Vec<proto::LogRead>,
        attached: bool,
    ) -> Result<Vec<proto::LogChunk>> {
        let asked = reads.len();
        let request = proto::ReadLogsRequest { job: job.0, reads, attached };
        let chunks = call!(self, Kind::Slow(NODE_WAIT), read_logs, request).await?.chunks;
        if chunks.len() != asked {
            return Err(Error::BadReply(Invalid(format!("{} answers to {asked} reads", chunks.len()))));
        }
        Ok(chunks)
    }
}
