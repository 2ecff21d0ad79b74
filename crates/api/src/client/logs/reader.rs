//! Decides which tasks to read next, and when.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use allot_model::{JobView, TaskId};
use tokio::time::{Instant, sleep, sleep_until};

use super::cursor::{Next, TaskCursor, Terms};
use super::{LogItem, LogOptions, LogTasks};
use crate::client::{Client, LONG_POLL, Result};
use crate::proto;

const READS_PER_CALL: usize = 512;
/// Tasks past this many wait, unread, until earlier ones have ended.
const OPEN_TASKS: usize = 1 << 16;
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// The counts of a job of many short tasks change all the time; this gathers the changes into batches.
const BUSY_JOB_PERIOD: Duration = Duration::from_millis(25);
/// How long a reader that does not follow waits for a node.
const SHORT_PATIENCE: Duration = Duration::from_secs(5);

/// A job's output, from [`Client::logs`]. Each task's attempts come in order.
pub struct LogReader {
    client: Client,
    job: JobView,
    /// Those that are left, if the tasks were named.
    named: Option<std::vec::IntoIter<(u32, u32)>>,
    tail: Option<u32>,
    /// For each group, how many tasks had started when the reader came.
    started_before: Vec<u32>,
    attached: bool,
    terms: Terms,
    /// For each group, how many of its tasks have been opened or passed over.
    unopened: Vec<u32>,
    /// The open tasks that are still to be read in this pass over them all.
    due: VecDeque<TaskCursor>,
    /// Those for the next pass.
    served: VecDeque<TaskCursor>,
    /// Whether some task of the next pass is known to have more.
    backlog: bool,
    pass_began: Instant,
    pause: Duration,
    /// How many tasks to ask for at once when reading in order.
    window: usize,
}

impl LogReader {
    pub(super) fn new(
        client: Client,
        job: JobView,
        LogOptions { follow, tasks, attempts, tail, attached }: LogOptions,
    ) -> Self {
        let patience = if follow { client.retry_for } else { client.retry_for.min(SHORT_PATIENCE) };
        let is_left_out = |at: u32| matches!(tasks, LogTasks::Group(only) if only != at);
        let unopened =
            (0..job.groups.len() as u32).map(|at| if is_left_out(at) { u32::MAX } else { 0 }).collect();
        Self {
            named: if let LogTasks::These(tasks) = tasks { Some(tasks.into_iter()) } else { None },
            tail,
            started_before: job.groups.iter().map(|group| group.started).collect(),
            attached,
            terms: Terms {
                follow,
                attempts,
                job_finished: job.state.is_finished(),
                patience,
                hopeless: BTreeSet::new(),
                incomplete: false,
            },
            unopened,
            due: VecDeque::new(),
            served: VecDeque::new(),
            backlog: true,
            pass_began: Instant::now(),
            pause: SHORTEST_PAUSE,
            window: READS_PER_CALL,
            client,
            job,
        }
    }

    /// The job as it was last seen. After following all of its tasks to the end, it is finished.
    pub fn job(&self) -> &JobView {
        &self.job
    }

    /// Whether output that the caller should have had is missing. That leaves out the start of a stream that
    /// was past its node's limit before a reader that does not follow came, and an attempt that was
    /// replaced before any of its standard output was read.
    pub fn is_incomplete(&self) -> bool {
        self.terms.incomplete
    }

    /// The next items, or `None` once all is read. It returns every few seconds even with no
    /// items, so that the caller can look at [`Self::job`]. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Option<Vec<LogItem>>> {
        let is_open_ended = self.named.is_none()
            && (self.unopened.iter().all(|next| *next < u32::MAX)
                || self
                    .job
                    .groups
                    .iter()
                    .zip(&self.unopened)
                    .any(|(group, next)| *next < u32::MAX && group.tasks.waiting > 0));
        let expects_more_tasks = self.terms.follow && is_open_ended && !self.terms.job_finished;
        if self.due.is_empty() && self.served.is_empty() && !self.has_unopened() && !expects_more_tasks {
            return Ok(None);
        }
        let items =
            if self.terms.follow { self.read_side_by_side().await? } else { self.read_in_order().await? };
        if !items.is_empty() {
            self.pause = SHORTEST_PAUSE;
        }
        Ok(Some(items))
    }

    async fn read_in_order(&mut self) -> Result<Vec<LogItem>> {
        if !self.backlog {
            sleep(self.next_pause()).await;
        }
        self.open(self.window.saturating_sub(self.due.len()));
        let mut items = Vec::new();
        let mut finished = 0;
        self.backlog = true;
        for chunk in self.read_due(self.window).await? {
            let Some(task) = self.due.front_mut() else { break };
            let next = task.advance(chunk, &mut self.terms, &mut items)?;
            // What follows an unfinished task is thrown away, and asked for again in its turn.
            if next != Next::Finished {
                self.backlog = next == Next::More;
                break;
            }
            self.due.pop_front();
            finished += 1;
        }
        self.window = (finished * 2).clamp(1, READS_PER_CALL);
        Ok(items)
    }

    async fn read_side_by_side(&mut self) -> Result<Vec<LogItem>> {
        if self.due.is_empty() {
            self.begin_pass().await?;
        }
        let mut items = Vec::new();
        let mut starved = Vec::new();
        for chunk in self.read_due(READS_PER_CALL).await? {
            let Some(mut task) = self.due.pop_front() else { break };
            match task.advance(chunk, &mut self.terms, &mut items)? {
                Next::Finished => {}
                Next::Starved => starved.push(task),
                next => {
                    self.backlog |= next == Next::More;
                    self.served.push_back(task);
                }
            }
        }
        if items.is_empty() {
            self.served.extend(starved);
        } else {
            // Others filled the reply, so these go first in the next.
            starved.into_iter().rev().for_each(|task| self.due.push_front(task));
        }
        Ok(items)
    }

    /// Waits until there may be something to read. The wait is a long poll, so a task's start or end cuts it short.
    async fn begin_pass(&mut self) -> Result<()> {
        let wait = if self.backlog || self.has_unopened() && self.served.len() < OPEN_TASKS {
            Duration::ZERO
        } else if self.served.is_empty() {
            LONG_POLL
        } else {
            self.next_pause()
        };
        if !self.terms.job_finished {
            if !wait.is_zero() && self.job.tasks.total() > 1 {
                sleep_until(self.pass_began + BUSY_JOB_PERIOD).await;
            }
            self.job = self.client.poll_job(&self.job.id.into(), wait, Some(self.job.tasks)).await?;
            self.terms.job_finished = self.job.state.is_finished();
        } else if !wait.is_zero() {
            sleep(wait).await;
        }
        self.backlog = false;
        self.pass_began = Instant::now();
        std::mem::swap(&mut self.due, &mut self.served);
        self.open(READS_PER_CALL.min(OPEN_TASKS.saturating_sub(self.due.len())));
        Ok(())
    }

    fn next_pause(&mut self) -> Duration {
        let longer = (self.pause * 2).min(LONGEST_PAUSE);
        std::mem::replace(&mut self.pause, longer)
    }

    fn has_unopened(&self) -> bool {
        match &self.named {
            Some(left) => left.len() > 0,
            None => self.job.groups.iter().zip(&self.unopened).any(|(group, next)| *next < group.started),
        }
    }

    /// Opens at most `count` more of the tasks that have started.
    fn open(&mut self, count: usize) {
        let full = self.due.len() + count;
        let job = self.job.id;
        let attempts = self.terms.attempts;
        if let Some(left) = &mut self.named {
            return self
                .due
                .extend(left.take(count).map(|(group, index)| {
                    TaskCursor::new(TaskId { job, group, index }, attempts, self.tail)
                }));
        }
        for ((position, group), next) in (0..).zip(&self.job.groups).zip(&mut self.unopened) {
            let indexes = group.all_indexes();
            while *next < group.started && self.due.len() < full {
                let tail = self.tail.filter(|_| {
                    self.started_before.get(position as usize).is_some_and(|before| *next < *before)
                });
                self.due.extend(
                    indexes
                        .nth(*next)
                        .map(|index| TaskCursor::new(TaskId { job, group: position, index }, attempts, tail)),
                );
                *next += 1;
            }
        }
    }

    async fn read_due(&self, count: usize) -> Result<Vec<proto::LogChunk>> {
        if self.due.is_empty() {
            return Ok(Vec::new());
        }
        self.client
            .read_logs(
                self.job.id,
                self.due.iter().take(count).map(TaskCursor::request).collect(),
                self.attached,
            )
            .await
    }
}
