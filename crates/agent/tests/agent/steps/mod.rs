//! Steps, first processes that have a client, ports and signals, as the keeper carries them out.

mod input;
mod ports;
mod processes;
mod signals;
mod terminals;

use std::sync::atomic::{AtomicU64, Ordering};

use allot_api::proto::step_reply::Outcome;
use allot_api::proto::step_request::Operation;
use allot_api::proto::{self, StepInputState, StepOutput, StepRequest, StepStart};
use allot_model::{AttemptId, End};
use tonic::Code;

use crate::server::{Peer, Task};
use crate::soon;

/// A client's view of one step.
struct Step {
    attempt: AttemptId,
    id: [u8; 16],
    output: [Vec<u8>; 2],
    written: u64,
    end: Option<proto::StepEnd>,
}

fn shell(script: &str) -> StepStart {
    StepStart { command: ["sh", "-c", script].map(String::from).into(), ..Default::default() }
}

fn with_stdin(mut task: Task, stdin: proto::Stdin) -> Task {
    task.launch.stdin = stdin.into();
    task.launch.terminal_size = Some(proto::TerminalSize { rows: 24, columns: 80 });
    task
}

/// Runs a script as a step that must succeed, and returns what it printed.
async fn run(peer: &mut Peer, task: &Task, script: &str) -> String {
    let mut step = Step::start(peer, task, shell(script)).await;
    assert_eq!(step.finish(peer).await, End::Exited(0), "{}", step.text(1));
    step.text(0)
}

impl Step {
    fn first(task: &Task) -> Self {
        Self { attempt: task.id, id: proto::FIRST_PROCESS, output: Default::default(), written: 0, end: None }
    }

    fn new(task: &Task) -> Self {
        static LAST: AtomicU64 = AtomicU64::new(1);
        Self { id: u128::from(LAST.fetch_add(1, Ordering::Relaxed)).to_le_bytes(), ..Self::first(task) }
    }

    async fn start(peer: &mut Peer, task: &Task, start: StepStart) -> Self {
        let step = Self::new(task);
        step.done(peer, Operation::Start(start)).await;
        step
    }

    async fn call_within(&self, peer: &mut Peer, wait_ms: u32, operation: Operation) -> Outcome {
        let (attempt, operation) = (Some(self.attempt.into()), Some(operation));
        peer.send_step(StepRequest { id: 1, attempt, step: self.id.into(), wait_ms, operation }).await;
        peer.step_reply().await.outcome.unwrap()
    }

    async fn call(&self, peer: &mut Peer, operation: Operation) -> Outcome {
        self.call_within(peer, 10_000, operation).await
    }

    async fn done(&self, peer: &mut Peer, operation: Operation) {
        assert_eq!(self.call(peer, operation).await, Outcome::Done(proto::StepDone {}));
    }

    async fn refusal(&self, peer: &mut Peer, operation: Operation) -> (Code, String) {
        match self.call(peer, operation).await {
            Outcome::Failure(failure) => (failure.code.into(), failure.message),
            other => panic!("{other:?}"),
        }
    }

    async fn close(&self, peer: &mut Peer) {
        self.done(peer, Operation::Close(proto::StepClose {})).await;
    }

    async fn input(&self, peer: &mut Peer, wait_ms: u32, operation: Operation) -> StepInputState {
        match self.call_within(peer, wait_ms, operation).await {
            Outcome::Input(state) => state,
            other => panic!("{other:?}"),
        }
    }

    /// Does not wait for room, so the step may take only a part.
    async fn write(&mut self, peer: &mut Peer, data: impl AsRef<[u8]>, end: bool) -> StepInputState {
        let write = proto::StepWrite { offset: self.written, data: data.as_ref().to_vec().into(), end };
        let state = self.input(peer, 0, Operation::Write(write)).await;
        self.written = state.received;
        state
    }

    async fn consumed_past(&self, peer: &mut Peer, consumed: u64) -> StepInputState {
        self.input(peer, 10_000, Operation::WatchInput(proto::StepWatchInput { consumed })).await
    }

    async fn peek(&self, peer: &mut Peer, max_bytes: u32) -> StepOutput {
        let [stdout_offset, stderr_offset] = self.output.each_ref().map(|it| it.len() as u64);
        let read = proto::StepRead { stdout_offset, stderr_offset, max_bytes };
        match self.call(peer, Operation::Read(read)).await {
            Outcome::Output(output) => output,
            other => panic!("{other:?}"),
        }
    }

    async fn read(&mut self, peer: &mut Peer) {
        let StepOutput { stdout, stderr, end } = self.peek(peer, 1 << 20).await;
        for (kept, piece) in self.output.iter_mut().zip([stdout.unwrap(), stderr.unwrap()]) {
            assert_eq!(piece.offset, kept.len() as u64);
            kept.extend(piece.data);
        }
        self.end = end;
    }

    async fn read_until(&mut self, peer: &mut Peer, text: &str) {
        soon(text, async {
            while !self.text(0).contains(text) {
                assert_eq!(self.end, None, "no {text:?} in {:?}", self.text(0));
                self.read(peer).await;
            }
        })
        .await;
    }

    async fn finish(&mut self, peer: &mut Peer) -> End {
        soon("a step to end", async {
            while self.end.is_none() {
                self.read(peer).await;
            }
        })
        .await;
        self.end.unwrap().end.unwrap().try_into().unwrap()
    }

    fn text(&self, stream: usize) -> String {
        String::from_utf8_lossy(&self.output[stream]).into()
    }
}
