//! What the keeper knows of an attempt that still has processes.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use allot_model::{AttemptId, End, Spent};

use super::lingering::Linger;
use super::pmi::PmiSocket;
use crate::keeper::capture::Capture;
use crate::keeper::isolation::Namespace;
use crate::keeper::process_tree::ProcessTree;
use crate::keeper::spawn::Start;
use crate::protocol::ProcessSpec;

pub struct Attempt {
    pub id: AttemptId,
    /// Its environment is complete, as the first process got it.
    pub spec: Box<ProcessSpec>,
    pub namespace: Namespace,
    pub pmi: Option<PmiSocket>,
    /// The inodes of listening sockets that are known to be the attempt's.
    pub listeners: Vec<u64>,
    pub tree: ProcessTree,
    /// This is kept until the main process is known to have passed `exec`.
    pub start: Option<Start>,
    pub output: [Capture; 2],
    pub temp_dir: Option<PathBuf>,
    /// Where inputs are mounted in the attempt's directory.
    pub mounted: Vec<PathBuf>,
    /// Whether the attempt has been killed for filling the disk.
    pub is_evicted: bool,
    pub end: Option<End>,
    /// Whether another attempt may replace this one without waiting for it to end.
    pub is_lost: bool,
    /// This is the time limit until the exit reason is decided, then the next check of `linger`, and after that the
    /// time for SIGKILL.
    pub deadline: Option<Instant>,
    pub linger: Option<Linger>,
    /// This is the time for the early signal until the exit reason is decided, and then for a SIGTERM that follows it.
    pub signal_at: Option<Instant>,
    pub has_had_early_signal: bool,
    /// A line that explains the attempt's end, for its standard error.
    pub note: Option<String>,
    pub warned: bool,
    pub started: Instant,
    pub time_limit: Option<Duration>,
    pub paused_at: Option<Instant>,
    /// The length of the pauses that are over.
    pub paused_for: Duration,
    /// The usage of the processes that the keeper has reaped, and of those that they reaped.
    pub spent: Spent,
    /// For an attached attempt, the time at which its reader counts as gone.
    pub reader_until: Option<Instant>,
}

impl Attempt {
    /// Whether the first process has yet to pass `exec`, or has failed to.
    pub fn is_starting(&self) -> bool {
        self.start.as_ref().is_some_and(|start| start.process.is_pending() || start.process.error().is_some())
    }

    pub fn has_open_pipe(&self) -> bool {
        self.output.iter().any(Capture::is_open)
    }

    pub fn waits_for_reader(&self) -> bool {
        self.output.iter().any(|capture| capture.is_blocked)
    }

    /// Blocks or unblocks the pipes, and forgets a reader that has gone. Returns whether a pipe is blocked.
    pub fn apply_backpressure(&mut self) -> bool {
        let Some(until) = self.reader_until else { return false };
        let gone = Instant::now() >= until;
        for capture in &mut self.output {
            if gone {
                capture.writer.stop_keeping();
            }
            capture.apply_backpressure();
        }
        self.waits_for_reader()
    }

    /// How much of the time limit is left, while that is counting down. A pause does not count.
    pub fn time_left(&self) -> Option<Duration> {
        let limit = self.time_limit.filter(|_| self.paused_at.is_none())?;
        Some(limit.saturating_sub(self.started.elapsed().saturating_sub(self.paused_for)))
    }
}
