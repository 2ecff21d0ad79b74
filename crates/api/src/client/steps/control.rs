//! A step's lifetime, its signals and its terminal's size.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allot_model::{AttemptId, Signal, TerminalSize};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tokio::sync::Mutex;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::StepId;
use super::stream::{Relay, unexpected_reply};
use crate::client::{Error, Result};
use crate::proto;
use crate::proto::step_reply::Outcome;
use crate::proto::step_request::Operation;

/// A node hangs up a step after about a minute without a request.
const KEEP_ALIVE_EVERY: Duration = Duration::from_secs(10);
/// If the step cannot be closed in this time, it is left for the node to hang up.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct InputState {
    /// The bytes that the node has taken.
    pub received: u64,
    /// The bytes that the process has read. For a task's first process, this is above 0 only once it is certain that
    /// the task will not run again.
    pub consumed: u64,
    /// The process will read no more, and `consumed` is final.
    pub closed: bool,
}

impl InputState {
    pub(super) fn of(outcome: Outcome) -> Result<Self> {
        let Outcome::Input(state) = outcome else { return Err(unexpected_reply()) };
        Ok(Self { received: state.received, consumed: state.consumed, closed: state.closed })
    }
}

/// A request that waits until more than this many bytes are consumed.
type Watch = (u64, Shared<BoxFuture<'static, Result<InputState>>>);

/// Names a step in requests.
#[derive(Clone)]
pub struct Address {
    relay: Arc<Relay>,
    attempt: AttemptId,
    id: StepId,
}

impl Address {
    pub async fn ask(&self, operation: Operation) -> Result<Outcome> {
        self.relay.ask(self.attempt, self.id, operation).await
    }

    /// How many steps share the stream.
    pub fn open_steps(&self) -> usize {
        self.relay.open_steps.load(Relaxed)
    }

    /// A caller that does not read output for a long time, as when it feeds a pager, is still there.
    async fn keep_alive(self) {
        loop {
            sleep(KEEP_ALIVE_EVERY).await;
            // A failure shows in the caller's own next request.
            let _ = self.ask(Operation::Read(proto::StepRead::default())).await;
        }
    }

    async fn close(self) {
        let _ = timeout(CLOSE_TIMEOUT, self.ask(Operation::Close(proto::StepClose {}))).await;
    }
}

/// What a step's parts share. Dropping it closes the step.
pub struct Handle {
    pub address: Address,
    keep_alive: AbortHandle,
    is_closed: AtomicBool,
    /// The number of the last signal. It is locked for resizes too, since requests may overtake each other.
    signals: Mutex<u64>,
    /// A wait that is cancelled goes on at the node, so the next one takes it over, and they do not pile up.
    watch: parking_lot::Mutex<Option<Watch>>,
}

impl Handle {
    pub async fn open(
        relay: Arc<Relay>,
        attempt: AttemptId,
        id: StepId,
        opening: Operation,
    ) -> Result<Arc<Self>> {
        relay.open_steps.fetch_add(1, Relaxed);
        let address = Address { relay, attempt, id };
        let keep_alive = tokio::spawn(address.clone().keep_alive()).abort_handle();
        // The handle exists before the request, so that a caller who stops waiting leaves no process behind.
        let handle =
            Self { address, keep_alive, is_closed: false.into(), signals: Mutex::new(0), watch: None.into() };
        let opened = handle.address.ask(opening).await;
        handle.is_closed.store(matches!(opened, Err(Error::Refused { .. } | Error::Invalid(_))), Relaxed);
        opened.map(|_| Arc::new(handle))
    }

    pub async fn consumed_past(&self, consumed: u64) -> Result<InputState> {
        loop {
            let watch = {
                let mut current = self.watch.lock();
                current.take_if(|(past, watch)| *past > consumed || watch.peek().is_some());
                let begin = || {
                    let (step, watch) = (self.address.clone(), proto::StepWatchInput { consumed });
                    let asking = async move { InputState::of(step.ask(Operation::WatchInput(watch)).await?) };
                    (consumed, asking.boxed().shared())
                };
                current.get_or_insert_with(begin).1.clone()
            };
            let state = watch.await?;
            if state.consumed > consumed || state.closed {
                return Ok(state);
            }
        }
    }

    /// Returns the work of closing the step, unless it has been closed.
    fn close(&self) -> Option<impl Future<Output = ()> + use<>> {
        self.keep_alive.abort();
        (!self.is_closed.swap(true, Relaxed)).then(|| self.address.clone().close())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.address.relay.open_steps.fetch_sub(1, Relaxed);
        if let (Some(closing), Ok(runtime)) = (self.close(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(closing);
        }
    }
}

/// Controls a step. Clones are cheap.
#[derive(Clone)]
pub struct StepControl {
    handle: Arc<Handle>,
}

impl StepControl {
    pub(super) fn new(handle: Arc<Handle>) -> Self {
        Self { handle }
    }

    pub fn attempt(&self) -> AttemptId {
        self.handle.address.attempt
    }

    /// The same as [`StepInput::consumed_past`](super::StepInput::consumed_past), for use while a write is under way.
    pub async fn consumed_past(&self, bytes: u64) -> Result<InputState> {
        self.handle.consumed_past(bytes).await
    }

    /// Changes the size of the step's terminal.
    pub async fn resize(&self, size: TerminalSize) -> Result<()> {
        let _in_order = self.handle.signals.lock().await;
        self.handle.address.ask(Operation::Resize(size.into())).await.map(drop)
    }

    /// Signals the step's process group, once.
    pub async fn signal(&self, signal: Signal) -> Result<()> {
        let mut sequence = self.handle.signals.lock().await;
        *sequence += 1;
        let signal = proto::StepSignal { signal: signal.0.into(), sequence: *sequence };
        self.handle.address.ask(Operation::Signal(signal)).await.map(drop)
    }

    /// Frees the step, and hangs it up if it still runs. Dropping the step does the same in the background, so a
    /// program needs this only before it exits. It takes at most 2 s.
    pub async fn close(&self) {
        if let Some(closing) = self.handle.close() {
            closing.await;
        }
    }
}
