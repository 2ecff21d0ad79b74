//! A step's standard input.

use std::sync::Arc;

use allot_model::Invalid;
use bytes::{Buf, Bytes};
use tokio::time::Instant;
use tonic::Code;

use super::chunk_size::ChunkSize;
use super::control::{Handle, InputState};
use super::stream::unexpected_reply;
use crate::client::{Error, Result};
use crate::proto;
use crate::proto::step_request::Operation;

/// Writes a step's input. Dropping this does not end the input, so a failure never looks like the end of the data.
pub struct StepInput {
    handle: Arc<Handle>,
    state: InputState,
    chunk: ChunkSize,
    /// A write has begun and not finished, so it is unknown how much the node has.
    is_broken: bool,
}

impl StepInput {
    pub(super) fn new(handle: Arc<Handle>) -> Self {
        Self { handle, state: InputState::default(), chunk: ChunkSize::new(), is_broken: false }
    }

    /// Returns when the node has all the data, or the input is closed. The node's buffer is small, so this waits
    /// for a process that reads slowly. After a write has failed or been cancelled, every later one fails.
    pub async fn write(&mut self, mut data: Bytes) -> Result<InputState> {
        while !data.is_empty() && !self.state.closed {
            let size = self.chunk.among(self.handle.address.open_steps()).min(data.len());
            let began = Instant::now();
            let taken = self.send(data.slice(..size), false).await?;
            self.chunk.record(taken, began.elapsed());
            data.advance(taken);
        }
        Ok(self.state)
    }

    /// Ends the input.
    pub async fn finish(&mut self) -> Result<InputState> {
        self.send(Bytes::new(), true).await.map(|_| self.state)
    }

    /// Waits until the process has read more than this many bytes, or its input is closed. It is cancel-safe.
    pub async fn consumed_past(&self, bytes: u64) -> Result<InputState> {
        self.handle.consumed_past(bytes).await
    }

    /// Returns how many of the bytes the node took.
    async fn send(&mut self, data: Bytes, end: bool) -> Result<usize> {
        if std::mem::replace(&mut self.is_broken, true) {
            return Err(Invalid("an earlier write to the step did not finish".into()).into());
        }
        let (offset, size) = (self.state.received, data.len() as u64);
        let write = proto::StepWrite { offset, data, end };
        let state = InputState::of(self.handle.address.ask(Operation::Write(write)).await?)?;
        let taken = state.received.checked_sub(offset).ok_or_else(unexpected_reply)?;
        if taken > size {
            let message = "another client has written to this input".into();
            return Err(Error::Refused { code: Code::Aborted, message });
        }
        (self.state, self.is_broken) = (state, false);
        Ok(taken as usize)
    }
}
