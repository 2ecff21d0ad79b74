//! The stream that carries the requests of many steps, and moves to another server when its own fails.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use allot_model::{AttemptId, Invalid, limits};
use prost::Message;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Request, Status, Streaming};

use super::StepId;
use crate::client::failover::{FIRST_BACKOFF, Kind, LONGEST_BACKOFF, NOTABLE_DELAY, Rpc};
use crate::client::{Client, Error, Result, Server};
use crate::proto::step_reply::Outcome;
use crate::proto::step_request::Operation;
use crate::proto::{StepRead, StepReply, StepRequest};

const WAIT_MS: u32 = 5000;
/// A server answers every request well within this time. Pings find a frozen server sooner.
const LONGEST_SILENCE: Duration = Duration::from_secs(20);

type Call = (StepRequest, oneshot::Sender<Result<Outcome>>);

pub struct Relay {
    client: Client,
    /// Each caller waits for its reply, so the callers bound this queue.
    calls: OnceLock<mpsc::UnboundedSender<Call>>,
    pub open_steps: AtomicUsize,
}

impl Relay {
    pub fn new(client: &Client) -> Self {
        let client = Client {
            servers: client.servers.iter().map(Server::for_stream).collect(),
            preferred: Arc::new(client.preferred.load(Relaxed).into()),
            ..client.clone()
        };
        Self { client, calls: OnceLock::new(), open_steps: AtomicUsize::new(0) }
    }

    /// Repeats the request until it succeeds or is refused. The outcome is never a failure.
    pub async fn ask(&self, attempt: AttemptId, step: StepId, operation: Operation) -> Result<Outcome> {
        // Only these keep a person waiting who has seen nothing yet.
        let is_first =
            matches!(operation, Operation::Start(_) | Operation::Connect(_) | Operation::SignalTask(_));
        let mut on_delay = self.client.on_delay.as_ref().filter(|_| is_first);
        let wait_ms =
            if matches!(operation, Operation::Read(StepRead { max_bytes: 0, .. })) { 0 } else { WAIT_MS };
        let request = StepRequest {
            id: 0,
            attempt: Some(attempt.into()),
            step: step.into(),
            wait_ms,
            operation: Some(operation),
        };
        // A server would end the stream, and with it every other step's requests.
        if request.encoded_len() > limits::MESSAGE_BYTES / 2 {
            return Err(Invalid("the step's command and variables are too large".into()).into());
        }
        let began = Instant::now();
        let mut backoff = Backoff::new();
        loop {
            let failure = match self.ask_once(request.clone()).await? {
                Outcome::Failure(failure) => failure,
                outcome => return Ok(outcome),
            };
            let code = Code::from(failure.code);
            if code != Code::Unavailable {
                return Err(Error::Refused { code, message: failure.message });
            }
            if let Some(hook) = on_delay.take_if(|_| began.elapsed() >= NOTABLE_DELAY) {
                hook(&failure.message);
            }
            backoff.wait().await;
        }
    }

    async fn ask_once(&self, request: StepRequest) -> Result<Outcome> {
        let calls = self.calls.get_or_init(|| {
            let (calls, queued) = mpsc::unbounded_channel();
            let client = self.client.clone();
            tokio::spawn(Driver { client, queued, unanswered: BTreeMap::new(), last_id: 0 }.run());
            calls
        });
        let (reply, answer) = oneshot::channel();
        let _ = calls.send((request, reply));
        answer.await.map_err(|_| stopped())?
    }
}

/// The runtime is shutting down.
pub fn stopped() -> Error {
    Error::Refused { code: Code::Cancelled, message: "the client has stopped".into() }
}

pub fn unexpected_reply() -> Error {
    Error::BadReply(Invalid("it is not the reply to that request".into()))
}

struct Backoff(Duration);

impl Backoff {
    fn new() -> Self {
        Self(FIRST_BACKOFF)
    }

    async fn wait(&mut self) {
        sleep(self.0.mul_f64(rand::random_range(0.5..1.0))).await;
        self.0 = (self.0 * 2).min(LONGEST_BACKOFF);
    }
}

/// The task that owns the stream. It ends when the [`Relay`] is dropped.
struct Driver {
    client: Client,
    queued: mpsc::UnboundedReceiver<Call>,
    unanswered: BTreeMap<u64, Call>,
    last_id: u64,
}

struct Connection {
    requests: mpsc::UnboundedSender<StepRequest>,
    replies: Streaming<StepReply>,
    has_answered: bool,
}

impl Driver {
    async fn run(mut self) {
        while let Some(call) = self.queued.recv().await {
            self.add(call);
            let Err(error) = self.serve().await else { continue };
            while let Ok(call) = self.queued.try_recv() {
                self.add(call);
            }
            for (_, caller) in std::mem::take(&mut self.unanswered).into_values() {
                let _ = caller.send(Err(error.clone()));
            }
        }
    }

    fn add(&mut self, (request, caller): Call) -> StepRequest {
        self.last_id += 1;
        let request = StepRequest { id: self.last_id, ..request };
        self.unanswered.insert(request.id, (request.clone(), caller));
        request
    }

    /// Serves calls on one stream after another. It returns when a stream ends while no call waits, and fails if no
    /// server will do.
    async fn serve(&mut self) -> Result<()> {
        let mut failing_since = Instant::now();
        let mut backoff = Backoff::new();
        while !self.queued.is_closed() {
            let mut connection = self.connect().await?;
            let Err(status) = self.exchange(&mut connection).await else { break };
            // A stream outlives the token that opened it. If the client has no valid one, the next is refused.
            let causes = match status.code() {
                Code::Unauthenticated if self.client.token_source.is_some() => status.message().to_owned(),
                _ => self.client.leave_server(&status)?,
            };
            self.unanswered.retain(|_, (_, caller)| !caller.is_closed());
            if self.unanswered.is_empty() {
                break;
            }
            if connection.has_answered {
                (failing_since, backoff) = (Instant::now(), Backoff::new());
            } else if failing_since.elapsed() >= self.client.retry_for {
                return Err(Error::Unavailable {
                    after: self.client.retry_for,
                    causes,
                    outcome_unknown: false,
                });
            }
            backoff.wait().await;
        }
        Ok(())
    }

    async fn connect(&self) -> Result<Connection> {
        let open = |mut rpc: Rpc, request: Request<()>| async move {
            let (requests, mut queued) = mpsc::unbounded_channel();
            let body = futures_util::stream::poll_fn(move |context| queued.poll_recv(context));
            let response = rpc.relay_steps(request.map(|()| body)).await?;
            Ok(response.map(|replies| Connection { requests, replies, has_answered: false }))
        };
        self.client.call(Kind::Read, (), open).await
    }

    async fn exchange(&mut self, connection: &mut Connection) -> Result<(), Status> {
        // If a request cannot be sent, the stream of replies fails too, and says why.
        for (request, _) in self.unanswered.values() {
            let _ = connection.requests.send(request.clone());
        }
        let mut heard_at = Instant::now();
        loop {
            let is_idle = self.unanswered.is_empty();
            let left =
                if is_idle { Duration::MAX } else { LONGEST_SILENCE.saturating_sub(heard_at.elapsed()) };
            tokio::select! {
                call = self.queued.recv() => {
                    let Some(call) = call else { return Ok(()) };
                    if is_idle {
                        heard_at = Instant::now();
                    }
                    let _ = connection.requests.send(self.add(call));
                }
                reply = timeout(left, connection.replies.message()) => {
                    let reply = reply.map_err(|_| Status::unavailable("no answer"))??;
                    let reply = reply.ok_or_else(|| Status::unavailable("the server closed the stream"))?;
                    (heard_at, connection.has_answered) = (Instant::now(), true);
                    if let Some((_, caller)) = self.unanswered.remove(&reply.id) {
                        let _ = caller.send(reply.outcome.ok_or_else(unexpected_reply));
                    }
                }
            }
        }
    }
}
