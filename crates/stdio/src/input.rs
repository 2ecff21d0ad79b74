//! Sends standard input to remote processes.
//!
//! A shell loop such as `while read x; do allot run ...; done` shares its input with the client, so the client must
//! not take what the process never reads. It sends a copy of the next bytes, waits for the node to say how many the
//! process has read, and only then takes that many.

use std::cell::Cell;

use allot_api::{StepControl, StepInput};
use futures_util::future::try_join_all;
use tokio::select;
use tokio::sync::Notify;

use crate::source::Source;
use crate::{Error, Result, unless_ended};

/// After a process has read this much, the client reads ahead of it, to save a round trip for each chunk.
const EXACT_BYTES: u64 = 1 << 20;

/// This program's standard input, when it is a file, a pipe or a socket.
pub struct Input {
    source: Source,
    /// These count bytes from the start. `consumed` is the most that any process has read.
    sent: Cell<u64>,
    consumed: Cell<u64>,
    taken: Cell<u64>,
    progress: Notify,
}

impl Input {
    /// Returns `None` if standard input is a terminal, or has nothing to give, like /dev/null.
    pub fn from_stdin() -> Result<Option<Self>> {
        let source = Source::open(std::io::stdin()).map_err(Error::Input)?;
        Ok(source.map(|source| Self {
            source,
            sent: Cell::new(0),
            consumed: Cell::new(0),
            taken: Cell::new(0),
            progress: Notify::new(),
        }))
    }

    /// Waits for a byte, and leaves it there. It returns false if the input ends with none.
    pub async fn wait_for_data(&self) -> bool {
        self.source.peek().await.is_ok_and(|chunk| !chunk.is_empty())
    }

    /// Whether a process has read any of it. If none has, it can be fed to others from its start.
    pub fn is_consumed(&self) -> bool {
        self.consumed.get() > 0
    }

    /// Gives each step the whole input, and returns once none will read any more. After an error the steps have
    /// not seen the end of the input, and must be closed.
    pub async fn feed(&self, steps: Vec<(StepInput, StepControl)>) -> Result<()> {
        self.sent.set(self.taken.get());
        let (inputs, controls): (Vec<_>, Vec<_>) = steps.into_iter().unzip();
        select! {
            watched = try_join_all(controls.iter().map(|control| self.watch(control))) => watched.map(drop),
            Err(error) = self.send(inputs) => Err(error),
        }
    }

    async fn send(&self, mut inputs: Vec<StepInput>) -> Result<()> {
        while !inputs.is_empty() {
            let chunk = self.source.peek().await.map_err(Error::Input)?;
            if chunk.is_empty() {
                try_join_all(inputs.iter_mut().map(async |input| unless_ended(input.finish().await))).await?;
                break;
            }
            self.sent.set(self.sent.get() + chunk.len() as u64);
            self.take_consumed()?;
            let writes = inputs.iter_mut().map(async |input| unless_ended(input.write(chunk.clone()).await));
            let mut states = try_join_all(writes).await?.into_iter();
            inputs.retain(|_| states.next().flatten().is_some_and(|state| !state.closed));
            while self.taken.get() < self.sent.get() {
                self.progress.notified().await;
            }
        }
        Ok(())
    }

    async fn watch(&self, control: &StepControl) -> Result<()> {
        let mut seen = 0;
        while let Some(state) = unless_ended(control.consumed_past(seen).await)? {
            self.consumed.set(self.consumed.get().max(state.consumed));
            self.take_consumed()?;
            if state.closed {
                break;
            }
            seen = if self.reads_ahead() { u64::MAX } else { state.consumed };
        }
        Ok(())
    }

    fn reads_ahead(&self) -> bool {
        self.consumed.get() >= EXACT_BYTES
    }

    fn take_consumed(&self) -> Result<()> {
        let end = if self.reads_ahead() { self.sent.get() } else { self.sent.get().min(self.consumed.get()) };
        let count = end - self.taken.replace(end);
        self.source.skip(count as usize).map_err(Error::Input)?;
        if self.reads_ahead() {
            self.source.enlarge();
        }
        self.progress.notify_one();
        Ok(())
    }
}
