//! Failover: tries a call on one server after another, with exponential back-off between rounds.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error as StdError;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allot_model::Invalid;
use tokio::time::{Instant, sleep, timeout_at};
use tonic::transport::Channel;
use tonic::{Code, Request, Response, Status};

use super::{Client, Error, Result, Server};
use crate::proto::allot_client::AllotClient;
use crate::proto::{NO_QUORUM_REASON, REASON_KEY};

pub(super) const FIRST_BACKOFF: Duration = Duration::from_millis(10);
pub(super) const LONGEST_BACKOFF: Duration = Duration::from_millis(250);
const REQUEST_ID_LIFETIME: Duration = Duration::from_secs(60);
/// A delay is reported only after this long, so that an ordinary election goes unmentioned.
pub(super) const NOTABLE_DELAY: Duration = Duration::from_secs(4);
/// If no server can even be connected to, the cause is no election, and it is reported sooner.
const NOTABLE_ABSENCE: Duration = Duration::from_secs(1);
const LARGEST_REPLY_BYTES: usize = 64 << 20;

pub(super) type Rpc = AllotClient<Channel>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Read,
    /// A call that the server may take this much longer to answer, such as a long poll.
    Slow(Duration),
    Change,
}

/// Calls the named method of the service through [`Client::call`].
macro_rules! call {
    ($client:expr, $kind:expr, $method:ident, $message:expr) => {
        $client.call($kind, $message, |mut rpc, request| async move { rpc.$method(request).await })
    };
}
pub(super) use call;

enum Failure {
    Final(Error),
    /// Nothing was sent.
    NoConnection(String),
    /// Nothing was sent, because TLS failed in a way that a retry cannot fix.
    Untrusted(String),
    /// The request may have arrived.
    NoResult(String),
    /// The request arrived at a server that cannot reach a majority.
    NoQuorum(String),
    TimedOut,
}

impl Client {
    pub(super) async fn call<M: Clone, R, F>(
        &self,
        kind: Kind,
        message: M,
        send: impl Fn(Rpc, Request<M>) -> F,
    ) -> Result<R>
    where
        F: Future<Output = Result<Response<R>, Status>>,
    {
        let (server_wait, retry_for) = match kind {
            Kind::Read => (Duration::ZERO, self.retry_for),
            Kind::Slow(server_wait) => (server_wait, self.retry_for),
            Kind::Change => (Duration::ZERO, self.retry_for.min(REQUEST_ID_LIFETIME)),
        };
        // Every try has the same token, because a request id counts only together with its token.
        let authorization = self.current_authorization()?;
        let start = Instant::now();
        let first = self.preferred.load(Relaxed);
        let mut try_timeout = self.try_timeout;
        let mut backoff = FIRST_BACKOFF;
        let mut on_delay = self.on_delay.as_ref();
        let mut causes = BTreeMap::new();
        let mut sent = false;
        let mut without_quorum = BTreeSet::new();
        let mut untrusted = BTreeSet::new();
        loop {
            let mut timed_out = 0;
            let mut unconnected = 0;
            for position in (first..self.servers.len()).chain(0..first) {
                let server = &self.servers[position];
                let left = retry_for.saturating_sub(start.elapsed());
                // Even the last try is long enough for a server to find that it has no quorum, and say so.
                let deadline =
                    Instant::now() + server_wait + try_timeout.min(left.max(self.try_timeout * 2 / 3));
                let mut request = Request::new(message.clone());
                if let Some(authorization) = &authorization {
                    request.metadata_mut().insert("authorization", authorization.clone());
                }
                let failure = match self.try_once(server, deadline, request, &send).await {
                    Ok(reply) => {
                        self.preferred.store(position, Relaxed);
                        return Ok(reply);
                    }
                    Err(failure) => failure,
                };
                let connected = !matches!(failure, Failure::NoConnection(_) | Failure::Untrusted(_));
                sent |= connected;
                unconnected += usize::from(!connected);
                // A load balancer has many servers behind one address, and a later failure of another of them
                // must not hide that there is no quorum.
                let keeps_cause = without_quorum.contains(&position);
                let cause = match failure {
                    Failure::Final(error) => return Err(error),
                    Failure::NoConnection(cause) | Failure::NoResult(cause) => cause,
                    Failure::Untrusted(cause) => {
                        untrusted.insert(position);
                        cause
                    }
                    Failure::NoQuorum(cause) => {
                        without_quorum.insert(position);
                        cause
                    }
                    Failure::TimedOut => {
                        timed_out += 1;
                        "no answer".to_owned()
                    }
                };
                server.disconnect();
                if !keeps_cause {
                    causes.insert(server.url(), cause);
                }
                if untrusted.len() == self.servers.len() && !sent {
                    return Err(Invalid(describe(&causes)).into());
                }
                // Even with no time to retry, each server is asked once.
                if start.elapsed() >= retry_for && causes.len() == self.servers.len() {
                    let outcome_unknown = sent && kind == Kind::Change;
                    return Err(Error::Unavailable {
                        after: retry_for,
                        causes: describe(&causes),
                        outcome_unknown,
                    });
                }
                let notable = if unconnected == self.servers.len() { NOTABLE_ABSENCE } else { NOTABLE_DELAY };
                if let Some(hook) = on_delay.take_if(|_| start.elapsed() >= notable) {
                    hook(&describe(&causes));
                }
            }
            // When most servers time out, they are more likely slow than frozen.
            if timed_out * 2 > self.servers.len() {
                try_timeout = (try_timeout * 2).min(self.try_timeout * 4);
            }
            sleep(backoff.mul_f64(rand::random_range(0.5..1.0))).await;
            backoff = (backoff * 2).min(LONGEST_BACKOFF);
        }
    }

    /// Gives up the server whose stream has failed, so that the next call starts at another. Returns the cause,
    /// or an error if another server would refuse the stream too.
    pub(super) fn leave_server(&self, status: &Status) -> Result<String> {
        let position = self.preferred.load(Relaxed);
        let server = &self.servers[position];
        let cause = match classify(server, status) {
            Failure::Final(error) => return Err(error),
            Failure::NoResult(cause) | Failure::NoQuorum(cause) => cause,
            _ => root_cause(status),
        };
        server.disconnect();
        self.preferred.store((position + 1) % self.servers.len(), Relaxed);
        Ok(describe(&[(server.url(), cause)].into()))
    }

    async fn try_once<M, R, F>(
        &self,
        server: &Server,
        deadline: Instant,
        request: Request<M>,
        send: &impl Fn(Rpc, Request<M>) -> F,
    ) -> Result<R, Failure>
    where
        F: Future<Output = Result<Response<R>, Status>>,
    {
        let channel = timeout_at(deadline, server.connect())
            .await
            .map_err(|_| Failure::NoConnection("connection timed out".into()))?
            .map_err(|error| {
                let cause = root_cause(&error);
                if allot_tls::is_permanent(&error) {
                    Failure::Untrusted(cause)
                } else {
                    Failure::NoConnection(cause)
                }
            })?;
        let rpc = Rpc::new(channel).max_decoding_message_size(LARGEST_REPLY_BYTES);
        let reply = timeout_at(deadline, send(rpc, request)).await.map_err(|_| Failure::TimedOut)?;
        reply.map(Response::into_inner).map_err(|status| classify(server, &status))
    }
}

fn classify(server: &Server, status: &Status) -> Failure {
    // Only a status that was made by this client's transport has a source. Its code is only tonic's guess.
    if status.source().is_some() {
        let cause = root_cause(status);
        let dialling = chain(status).any(|error| error.is::<tonic::ConnectError>());
        return if dialling { Failure::NoConnection(cause) } else { Failure::NoResult(cause) };
    }
    let code = status.code();
    let message = status.message().to_owned();
    match code {
        Code::FailedPrecondition
        | Code::NotFound
        | Code::InvalidArgument
        | Code::AlreadyExists
        | Code::PermissionDenied
        | Code::Unauthenticated
        | Code::ResourceExhausted
        | Code::OutOfRange => Failure::Final(Error::Refused { code, message }),
        Code::Unimplemented => {
            let message = format!(
                "{} is too old for this command, or is not an Allot server's client port",
                server.url()
            );
            Failure::Final(Error::Refused { code, message })
        }
        _ if status.metadata().get(REASON_KEY).is_some_and(|reason| reason == NO_QUORUM_REASON) => {
            Failure::NoQuorum(message)
        }
        _ if message.is_empty() => Failure::NoResult(code.description().to_lowercase()),
        _ => Failure::NoResult(message),
    }
}

fn chain<'a>(error: &'a (dyn StdError + 'static)) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

pub(super) fn root_cause(error: &(dyn StdError + 'static)) -> String {
    let cause = chain(error).last().unwrap_or(error).to_string();
    cause.split_once(" (os error").map(|(cause, _)| cause.to_lowercase()).unwrap_or(cause)
}

/// Lists each cause once, after the addresses of the servers that failed with it.
fn describe(causes: &BTreeMap<&str, String>) -> String {
    let mut servers_by_cause = BTreeMap::<&str, Vec<&str>>::new();
    for (url, cause) in causes {
        servers_by_cause
            .entry(cause)
            .or_default()
            .push(url.split_once("://").map_or(*url, |(_, address)| address));
    }
    let parts = servers_by_cause.iter().map(|(cause, servers)| format!("{}: {cause}", servers.join(", ")));
    parts.collect::<Vec<_>>().join("; ")
}
