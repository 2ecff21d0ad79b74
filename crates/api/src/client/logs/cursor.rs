//! How far one task's output has been read.

use std::collections::BTreeSet;
use std::time::Duration;

use allot_model::{AttemptId, Invalid, Labels, TaskId};
use tokio::time::Instant;

use super::tail::Tail;
use super::{Attempts, LogEvent, LogItem, Stream};
use crate::client::{Error, Result};
use crate::proto::{self, log_chunk::Status};

pub(super) struct TaskCursor {
    attempt: AttemptId,
    began: bool,
    /// The next offsets to read in standard output and standard error.
    offsets: [u64; 2],
    /// A reader that does not follow stops at these offsets. Otherwise it could chase a running task for
    /// ever.
    stop_at: Option<[u64; 2]>,
    unreachable_since: Option<Instant>,
    /// The previous attempt's output is missing, and no later attempt has replaced it yet.
    previous_missing: bool,
    tail: Option<Tail>,
}

/// What a task needs after a read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Next {
    /// There is more to read at once.
    More,
    /// There is more to read, but other tasks filled the reply.
    NoSpace,
    Later,
    Finished,
}

/// The settings and findings that all of a reader's tasks share.
pub(super) struct ReadContext {
    pub follow: bool,
    pub attempts: Attempts,
    pub attached: bool,
    pub only_stderr: bool,
    pub job_finished: bool,
    /// How long to wait for a node that cannot be reached.
    pub unreachable_timeout: Duration,
    /// The causes that have already lasted for `unreachable_timeout`. A node's other tasks fail with the same
    /// cause, and need not each wait again.
    pub timed_out_causes: BTreeSet<String>,
    pub incomplete: bool,
}

impl TaskCursor {
    pub fn new(task: TaskId, attempts: Attempts, tail: Option<u32>) -> Self {
        // The server takes attempt 0 to mean the latest attempt, and replies with its number.
        let number = match attempts {
            Attempts::Only(number) => number,
            Attempts::All if tail.is_none() => 1,
            _ => 0,
        };
        Self { tail: tail.map(Tail::new), ..Self::at(AttemptId { task, number }) }
    }

    fn at(attempt: AttemptId) -> Self {
        Self {
            attempt,
            began: false,
            offsets: [0; 2],
            stop_at: None,
            unreachable_since: None,
            previous_missing: false,
            tail: None,
        }
    }

    pub fn request(&self, context: &ReadContext) -> proto::LogRead {
        let AttemptId { task, number } = self.attempt;
        proto::LogRead {
            task: Some(proto::TaskPosition { group: task.group, index: task.index }),
            attempt: number,
            stdout_offset: if context.only_stderr { u64::MAX } else { self.offsets[0] },
            stderr_offset: self.offsets[1],
            tail_bytes: self.tail.as_ref().and_then(Tail::bytes),
            with_values: !self.began,
        }
    }

    /// Processes the answer to [`Self::request`], and adds what is new in it to `items`.
    pub fn advance(
        &mut self,
        mut chunk: proto::LogChunk,
        context: &mut ReadContext,
        items: &mut Vec<LogItem>,
    ) -> Result<Next> {
        chunk.last |= context.attempts != Attempts::All;
        let unreachable_since = self.unreachable_since.take();
        // A restore skips attempt numbers.
        self.attempt.number = self.attempt.number.max(chunk.attempt);
        if context.only_stderr {
            chunk.stdout = None;
        }
        // When the node cannot be read, the chunk has what the cluster has of the log. That comes first.
        if matches!(chunk.status(), Status::Gone | Status::Unreachable) {
            let written = written(&chunk);
            if !self.has_reached(written) {
                let before = self.offsets;
                self.take_output(&mut chunk, context, items);
                if !self.has_reached(written) {
                    self.unreachable_since = unreachable_since;
                    return Ok(if self.offsets == before { Next::NoSpace } else { Next::More });
                }
            }
        }
        Ok(match chunk.status() {
            Status::Unspecified => return Err(Error::BadReply(Invalid("unknown status of a log".into()))),
            Status::Pending if context.follow => {
                self.tail = None;
                self.attempt.number = self.attempt.number.max(1);
                Next::Later
            }
            Status::Pending | Status::Never => {
                context.incomplete |= self.previous_missing;
                Next::Finished
            }
            Status::Running | Status::Ended => self.read(chunk, context, items),
            Status::Gone => self.give_up(chunk, context, items),
            Status::Unreachable => {
                let since = *self.unreachable_since.insert(unreachable_since.unwrap_or_else(Instant::now));
                // The node of a live attempt will either return or be declared lost.
                let may_be_live = context.follow && !context.job_finished && !chunk.last;
                if may_be_live
                    || since.elapsed() < context.unreachable_timeout
                        && !context.timed_out_causes.contains(&chunk.cause)
                {
                    return Ok(Next::Later);
                }
                if !context.follow || context.job_finished {
                    context.timed_out_causes.insert(chunk.cause.clone());
                }
                self.give_up(chunk, context, items)
            }
        })
    }

    fn read(
        &mut self,
        mut chunk: proto::LogChunk,
        context: &mut ReadContext,
        items: &mut Vec<LogItem>,
    ) -> Next {
        let follow = context.follow;
        let ended = chunk.status() == Status::Ended;
        let before = self.offsets;
        let written = written(&chunk);
        let target = if follow || ended { written } else { *self.stop_at.get_or_insert(written) };
        self.take_output(&mut chunk, context, items);
        if self.tail.is_some() {
            let tail_end = *self.stop_at.get_or_insert(written);
            if self.has_reached(tail_end) {
                if let Some(wider) = self.tail.as_ref().and_then(Tail::widened) {
                    *self = Self { began: true, tail: Some(wider), ..Self::at(self.attempt) };
                    return Next::More;
                }
                self.end_tail(context, items);
            }
        }
        if !self.has_reached(target) {
            if self.offsets == before { Next::NoSpace } else { Next::More }
        } else if follow && !ended {
            Next::Later
        } else {
            self.close(chunk.last || !ended, items)
        }
    }

    fn take_output(
        &mut self,
        chunk: &mut proto::LogChunk,
        context: &mut ReadContext,
        items: &mut Vec<LogItem>,
    ) {
        let starts = self.tail.as_mut().map_or([0; 2], |tail| tail.starts(written(chunk)));
        self.begin(std::mem::take(&mut chunk.values), items);
        for (stream, output) in [(Stream::Stdout, chunk.stdout.take()), (Stream::Stderr, chunk.stderr.take())]
        {
            let Some(output) = output else { continue };
            let offset = self.offsets[stream as usize];
            let skipped = output.offset.saturating_sub(offset.max(starts[stream as usize]));
            self.offsets[stream as usize] =
                offset.max(output.offset.saturating_add(output.data.len() as u64));
            if let Some(tail) = &mut self.tail {
                tail.add(stream, skipped, &output.data);
                continue;
            }
            if skipped > 0 {
                context.incomplete = true;
                self.emit(LogEvent::Dropped(stream, skipped), items);
            }
            if !output.data.is_empty() {
                self.emit(LogEvent::Output(stream, output.data), items);
            }
        }
    }

    fn end_tail(&mut self, context: &mut ReadContext, items: &mut Vec<LogItem>) {
        for event in self.tail.take().map(Tail::into_events).unwrap_or_default() {
            context.incomplete |= matches!(event, LogEvent::Dropped(..));
            self.emit(event, items);
        }
    }

    fn has_reached(&self, target: [u64; 2]) -> bool {
        self.offsets.iter().zip(target).all(|(offset, target)| *offset >= target)
    }

    fn give_up(
        &mut self,
        chunk: proto::LogChunk,
        context: &mut ReadContext,
        items: &mut Vec<LogItem>,
    ) -> Next {
        self.begin(chunk.values, items);
        self.end_tail(context, items);
        self.emit(LogEvent::Missing(chunk.cause), items);
        // An attached reader stands in for the task. For it, a later attempt prints everything again, unless a part
        // has already been passed on.
        context.incomplete |= !context.attached || chunk.last || self.offsets[Stream::Stdout as usize] > 0;
        let next = self.close(chunk.last, items);
        self.previous_missing = true;
        next
    }

    fn begin(&mut self, values: Labels, items: &mut Vec<LogItem>) {
        if !std::mem::replace(&mut self.began, true) {
            if !values.is_empty() {
                self.emit(LogEvent::Values(values), items);
            }
            self.emit(LogEvent::Began, items);
        }
    }

    fn close(&mut self, last: bool, items: &mut Vec<LogItem>) -> Next {
        self.emit(LogEvent::Done, items);
        *self = Self::at(AttemptId { number: self.attempt.number.saturating_add(1), ..self.attempt });
        if last { Next::Finished } else { Next::More }
    }

    fn emit(&self, event: LogEvent, items: &mut Vec<LogItem>) {
        items.push(LogItem { attempt: self.attempt, event });
    }
}

fn written(chunk: &proto::LogChunk) -> [u64; 2] {
    [&chunk.stdout, &chunk.stderr].map(|output| output.as_ref().map_or(0, |output| output.written))
}
