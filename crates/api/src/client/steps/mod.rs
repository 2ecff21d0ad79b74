//! Steps: processes inside running attempts, and connections to their ports.
//!
//! The attempt's node holds each step, and every request names its byte offsets. So when a server fails, `stream`
//! repeats the unanswered requests on another, and no byte is lost or doubled.

mod chunk_size;
mod control;
mod input;
mod output;
mod stream;

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_model::{AttemptId, Signal, SignalTarget, TerminalSize};
use futures_util::future::join_all;
use tokio::sync::Semaphore;

use self::control::Handle;
pub use self::control::{InputState, StepControl};
pub use self::input::StepInput;
pub use self::output::{StepEnd, StepEvent, StepOutput};
use self::stream::Relay;
use super::{Client, Result};
use crate::proto::step_request::Operation;
use crate::proto::{self, FIRST_PROCESS};

/// A server would refuse many more at once, and they would all be sent again and again.
const SIGNALS_AT_ONCE: usize = 2048;

type StepId = [u8; 16];

/// What a step runs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StepSpec {
    /// The program and its arguments. No shell interprets them.
    pub command: Vec<String>,
    /// These are added to the task's variables, and replace any of the same name.
    pub env: BTreeMap<String, String>,
    /// The task's variables that the step does not get.
    pub unset: Vec<String>,
    /// A relative path starts at the directory in which the task runs, which is the default.
    pub workdir: Option<String>,
    /// Runs the step on a new terminal of this size. All its output is then standard output.
    pub terminal: Option<TerminalSize>,
    /// Without this or a terminal, standard input is `/dev/null`.
    pub has_input: bool,
}

/// A process in an attempt, or a connection to one of its ports. Each part may move to another task.
///
/// When all the parts have been dropped, a process that still runs gets SIGHUP, and is then killed.
pub struct Step {
    pub input: StepInput,
    pub output: StepOutput,
    pub control: StepControl,
}

/// Starts steps, which share one stream to a server. Clones are cheap and share it too.
///
/// A server's failure and a change of leader are hidden. Calls wait while an attempt has yet to start or its node
/// does not answer, and fail with [`Code::FailedPrecondition`](crate::Code) once it has ended or its node is lost.
/// While no server answers, they give up as [`Client::retrying_for`] says.
///
/// ```no_run
/// # async fn example(client: allot_api::Client, job: allot_model::JobId) -> allot_api::Result<()> {
/// use allot_api::{StepEvent, StepSpec, TaskFilter};
///
/// let attempts = client.attempts(job, &TaskFilter::default()).await?;
/// let spec = StepSpec { command: vec!["hostname".into()], ..StepSpec::default() };
/// let mut step = client.steps().start(attempts[0].id, &spec).await?;
/// while let StepEvent::Output(_, bytes) = step.output.next().await? {
///     print!("{}", String::from_utf8_lossy(&bytes));
/// }
/// step.control.close().await;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Steps {
    relay: Arc<Relay>,
    /// Makes all the connections to one port a single entry of the audit log.
    forward: StepId,
}

impl Client {
    /// No connection is made until the first step.
    pub fn steps(&self) -> Steps {
        Steps { relay: Arc::new(Relay::new(self)), forward: rand::random() }
    }
}

impl Steps {
    /// Starts a process in the attempt. A program that cannot be started is no error: the step says why on its
    /// standard error, and ends with [`End::CouldNotStart`](allot_model::End).
    pub async fn start(&self, attempt: AttemptId, spec: &StepSpec) -> Result<Step> {
        self.open(attempt, rand::random(), start(spec.clone())).await
    }

    /// Starts the steps of one command at once, and returns them in the same order. An attempt may have several.
    pub async fn start_all(
        &self,
        steps: impl IntoIterator<Item = (AttemptId, StepSpec)>,
    ) -> Vec<Result<Step>> {
        // Steps with the same id are one entry of the audit log, but one attempt's steps must differ.
        let first = rand::random::<u128>();
        let mut earlier = BTreeMap::<AttemptId, u128>::new();
        let starts = Vec::from_iter(steps.into_iter().map(|(attempt, spec)| {
            let count = earlier.entry(attempt).or_default();
            *count += 1;
            self.open(attempt, first.wrapping_add(*count).to_le_bytes(), start(spec))
        }));
        join_all(starts).await
    }

    /// Takes the input or the terminal of the task's first process, if its job asked for either. The attempt may
    /// have just ended.
    pub async fn attach(&self, attempt: AttemptId, terminal: Option<TerminalSize>) -> Result<Step> {
        let attach = proto::StepAttach { terminal: terminal.map(Into::into) };
        self.open(attempt, FIRST_PROCESS, Operation::Attach(attach)).await
    }

    /// Connects to the attempt's port of this name. What the port sends is standard output, and the step ends when
    /// the port has no more to send.
    pub async fn connect(&self, attempt: AttemptId, port: &str) -> Result<Step> {
        let connect = proto::StepConnect { port: port.into(), forward: self.forward.into() };
        self.open(attempt, rand::random(), Operation::Connect(connect)).await
    }

    /// Signals each attempt once, and returns the outcomes in the same order.
    pub async fn signal_tasks(
        &self,
        attempts: impl IntoIterator<Item = AttemptId>,
        signal: Signal,
        target: SignalTarget,
    ) -> Vec<Result<()>> {
        let id = rand::random();
        let signal =
            proto::TaskSignal { signal: signal.0.into(), target: proto::SignalTarget::from(target).into() };
        let turns = &Semaphore::new(SIGNALS_AT_ONCE);
        let send = |attempt| async move {
            let _turn = turns.acquire().await;
            self.relay.ask(attempt, id, Operation::SignalTask(signal)).await.map(drop)
        };
        join_all(Vec::from_iter(attempts.into_iter().map(send))).await
    }

    async fn open(&self, attempt: AttemptId, id: StepId, operation: Operation) -> Result<Step> {
        let handle = Handle::open(self.relay.clone(), attempt, id, operation).await?;
        Ok(Step {
            input: StepInput::new(handle.clone()),
            output: StepOutput::new(handle.clone()),
            control: StepControl::new(handle),
        })
    }
}

fn start(StepSpec { command, env, unset, workdir, terminal, has_input }: StepSpec) -> Operation {
    let terminal = terminal.map(Into::into);
    Operation::Start(proto::StepStart { command, env, unset, workdir, terminal, has_input })
}
