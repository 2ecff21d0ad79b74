//! A step's output and its end.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use allot_model::End;
use bytes::Bytes;
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tonic::Code;

use super::chunk_size::ChunkSize;
use super::control::Handle;
use super::stream::{stopped, unexpected_reply};
use crate::client::{Error, Result, Stream};
use crate::proto::step_reply::Outcome;
use crate::proto::step_request::Operation;
use crate::{proto, required};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StepEvent {
    /// The bytes are never empty.
    Output(Stream, Bytes),
    Ended(StepEnd),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepEnd {
    pub end: End,
    /// The step was killed because its attempt ended.
    pub with_attempt: bool,
}

/// Reads a step's output, at most one chunk ahead of the caller. A process whose output is not read blocks.
pub struct StepOutput {
    handle: Arc<Handle>,
    /// The offsets of standard output and standard error.
    offsets: [u64; 2],
    chunk: ChunkSize,
    /// The read that is under way, which also says how long it took.
    reading: Option<JoinHandle<(Result<Outcome>, Duration)>>,
    ready: VecDeque<(Stream, Bytes)>,
    end: Option<StepEnd>,
}

impl StepOutput {
    pub(super) fn new(handle: Arc<Handle>) -> Self {
        Self {
            handle,
            offsets: [0; 2],
            chunk: ChunkSize::new(),
            reading: None,
            ready: VecDeque::new(),
            end: None,
        }
    }

    /// Waits for the next event. [`StepEvent::Ended`] comes after all the output, and then repeats. It is
    /// cancel-safe.
    pub async fn next(&mut self) -> Result<StepEvent> {
        loop {
            if let Some((stream, bytes)) = self.ready.pop_front() {
                return Ok(StepEvent::Output(stream, bytes));
            }
            if let Some(end) = self.end {
                return Ok(StepEvent::Ended(end));
            }
            let read = self.read().await;
            self.reading = None;
            let (outcome, took) = read.map_err(|_| stopped())?;
            let Outcome::Output(output) = outcome? else { return Err(unexpected_reply()) };
            self.accept(output, took)?;
            if self.end.is_none() {
                // The next chunk travels while the caller handles this one.
                self.read();
            }
        }
    }

    /// Begins a read, unless one is under way.
    fn read(&mut self) -> &mut JoinHandle<(Result<Outcome>, Duration)> {
        self.reading.get_or_insert_with(|| {
            let step = self.handle.address.clone();
            let [stdout_offset, stderr_offset] = self.offsets;
            let max_bytes = self.chunk.among(step.open_steps()) as u32;
            tokio::spawn(async move {
                let began = Instant::now();
                let read = proto::StepRead { stdout_offset, stderr_offset, max_bytes };
                (step.ask(Operation::Read(read)).await, began.elapsed())
            })
        })
    }

    fn accept(&mut self, output: proto::StepOutput, took: Duration) -> Result<()> {
        let mut carried = 0;
        let pieces = [(Stream::Stdout, output.stdout), (Stream::Stderr, output.stderr)];
        for ((stream, piece), offset) in pieces.into_iter().zip(&mut self.offsets) {
            let Some(piece) = piece else { continue };
            if piece.offset > *offset {
                let message = "another client has read this output".into();
                return Err(Error::Refused { code: Code::Aborted, message });
            }
            if !piece.data.is_empty() {
                *offset += piece.data.len() as u64;
                carried += piece.data.len();
                self.ready.push_back((stream, piece.data));
            }
        }
        self.chunk.record(carried, took);
        if let Some(proto::StepEnd { end, with_attempt }) = output.end {
            self.end = Some(StepEnd { end: required(end, "end").map_err(Error::BadReply)?, with_attempt });
        }
        Ok(())
    }
}

impl Drop for StepOutput {
    fn drop(&mut self) {
        if let Some(reading) = &self.reading {
            reading.abort();
        }
    }
}
