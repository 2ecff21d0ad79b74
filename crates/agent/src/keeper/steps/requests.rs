//! The requests for a step that exists. steps.proto says what each means.

use std::time::Instant;

use allot_api::proto::step_request::Operation;
use allot_api::proto::{self, STEP_CHUNK_BYTES, StepReply};
use allot_model::{AttemptId, TerminalSize};
use rustix::process::Signal;
use tonic::Code;

use super::step::{Wait, Waiting};
use super::{StepId, Steps};

/// A client has a read, a write and a watch under way, and leaves them behind each time that it reconnects.
const WAITING_PER_STEP: usize = 6;

pub struct Refusal(pub Code, pub String);

impl Refusal {
    pub fn no_step() -> Self {
        Self(Code::NotFound, "the step was closed, or its client was silent for a minute".into())
    }

    pub fn reply(self, request: u64) -> StepReply {
        StepReply::failure(request, self.0, self.1)
    }
}

/// Takes any of Linux's signals, including the real-time ones.
#[expect(unsafe_code)]
pub fn signal_of(number: u32) -> Result<Signal, Refusal> {
    if !(1..=64).contains(&number) {
        return Err(Refusal(Code::InvalidArgument, format!("{number} is not a signal")));
    }
    // SAFETY: the number is that of a signal, and it is only ever sent to other processes.
    Ok(unsafe { Signal::from_raw_unchecked(number as i32) })
}

pub fn size_of_terminal(size: proto::TerminalSize) -> TerminalSize {
    let narrow = |cells: u32| cells.try_into().unwrap_or(u16::MAX);
    TerminalSize { rows: narrow(size.rows), columns: narrow(size.columns) }
}

impl Steps {
    /// Carries out a request, which may wait for its reply `until` that time. Returns false if there is no such step,
    /// and the request then has no reply yet.
    pub fn handle(
        &mut self,
        request: u64,
        (attempt, id): (AttemptId, StepId),
        operation: Operation,
        until: Instant,
    ) -> bool {
        let token = self.names.get(&(attempt, id)).copied();
        if let Operation::Close(_) = operation {
            match token {
                Some(token) => self.close(token, Instant::now()),
                // The request to start the step may still be on its way.
                None => _ = self.finished.insert(attempt, id, Instant::now()),
            }
            self.replies.push(StepReply::done(request));
            return true;
        }
        let Some((token, step)) = token.and_then(|token| Some((token, self.steps.get_mut(&token)?))) else {
            return false;
        };
        self.due.insert(token);
        step.silence = 0;
        let wait = match operation {
            Operation::Write(write) if write.offset > step.streams.input.state().received => {
                Err(Refusal(Code::InvalidArgument, "the write would leave a gap in the input".into()))
            }
            Operation::Write(write) => {
                let room = self.budget.room_for_input(&step.user, step.streams.input.buffered());
                step.streams.input.append(write.offset, &write.data, write.end, room);
                Ok(Some(Wait::Room))
            }
            Operation::WatchInput(watch) => {
                step.streams.input.is_reported |= watch.consumed > 0;
                Ok(Some(Wait::Consumed(watch.consumed)))
            }
            Operation::Read(read) => {
                step.streams.output[0].acknowledge(read.stdout_offset);
                step.streams.output[1].acknowledge(read.stderr_offset);
                Ok(Some(Wait::Output((read.max_bytes as usize).min(STEP_CHUNK_BYTES))))
            }
            Operation::Resize(size) | Operation::Attach(proto::StepAttach { terminal: Some(size) }) => {
                step.streams.resize(size_of_terminal(size));
                Ok(None)
            }
            Operation::Signal(proto::StepSignal { signal, sequence }) if sequence > step.last_signal => {
                step.last_signal = sequence;
                signal_of(signal).map(|signal| step.signal(signal)).map(|()| None)
            }
            // The rest are repeats, or need nothing done.
            _ => Ok(None),
        };
        match wait {
            Ok(Some(wait)) => {
                // The oldest request is the one that is likeliest to have lost its client.
                if let Some(oldest) = step.waiting.iter_mut().rev().nth(WAITING_PER_STEP - 1) {
                    oldest.until = Instant::now();
                }
                step.waiting.push(Waiting { request, until, wait });
            }
            Ok(None) => self.replies.push(StepReply::done(request)),
            Err(refusal) => self.replies.push(refusal.reply(request)),
        }
        true
    }
}
