//! Calling other servers.

use std::collections::HashMap;
use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use allot_tls::{MutualTls, Trust};
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Response, Status};

use super::dialer::Dialer;
use super::proto::founding_client::FoundingClient;
use super::proto::peer_client::PeerClient;
use super::proto::{self, Empty};
use super::wire::required;
use super::{CLUSTER_KEY, PING_AFTER, PING_TIMEOUT, SERVER_KEY};
use crate::member::{Binding, Inspection, KeyTerms};
use crate::queue::Outcome;
use crate::status::PeerStatus;
use crate::store::{Identity, Keys};
use crate::{Error, Member, ServerId};

/// The timeout of a call that waits for a disk. Pings detect a dead or frozen peer much sooner.
pub(super) const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// This is enough for the state machine's replies to a whole forwarded batch.
const MAX_REPLY_BYTES: usize = 64 << 20;

/// Why a call got no answer.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The call had no effect: there was no connection, or the server was not the one addressed.
    #[error("{0}")]
    Undelivered(String),
    /// The call may or may not have taken effect.
    #[error("{0}")]
    Unanswered(String),
}

impl Failure {
    pub fn timed_out() -> Self {
        Self::Unanswered("no answer in time".into())
    }

    pub fn to_error(&self, member: &Member) -> Error {
        Error::Unreachable(format!("cannot reach {} at {}: {self}", member.name, member.peer_address))
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        let causes = || std::iter::successors(status.source(), |&cause| cause.source());
        let reason = causes().last().map_or_else(|| status.message().to_owned(), ToString::to_string);
        let never_connected = causes().any(|cause| cause.is::<tonic::ConnectError>());
        let had_no_effect = never_connected || status.code() == Code::FailedPrecondition;
        if had_no_effect { Self::Undelivered(reason) } else { Self::Unanswered(reason) }
    }
}

pub fn endpoint(scheme: &str, address: &str) -> Result<Endpoint, String> {
    let is_host_and_port = |endpoint: &Endpoint| {
        let authority = endpoint.uri().authority();
        authority.is_some_and(|it| it == address && !it.host().is_empty() && it.port().is_some())
    };
    let endpoint = Endpoint::from_shared(format!("{scheme}://{address}")).ok().filter(is_host_and_port);
    endpoint.ok_or_else(|| format!("the peer address {address:?} is not host:port"))
}

/// The connections to other servers, which all of a replica's work shares.
pub struct Peers {
    identity: Arc<Identity>,
    keys: Arc<Keys>,
    certificates: Option<Trust>,
    connect_timeout: Duration,
    /// The replica's own runtime. Connections run on it, whichever runtime first asks for them.
    runtime: Handle,
    known: Mutex<HashMap<ServerId, Arc<Peer>>>,
}

impl Peers {
    pub fn new(identity: Arc<Identity>, keys: Arc<Keys>, tls: Option<&MutualTls>, timeout: Duration) -> Self {
        Self {
            identity,
            keys,
            certificates: tls.map(|tls| tls.trust.clone()),
            // A TLS handshake takes two more round trips, and some work at each end.
            connect_timeout: timeout * 3,
            runtime: Handle::current(),
            known: Mutex::default(),
        }
    }

    pub fn get(&self, member: &Member) -> Arc<Peer> {
        let mut known = self.known.lock();
        if let Some(peer) = known.get(&member.id).filter(|peer| peer.member == *member) {
            return peer.clone();
        }
        let peer = self.uncached(member);
        known.insert(member.id, peer.clone());
        peer
    }

    /// Returns a peer that is not cached, because it may never become a member.
    pub fn uncached(&self, member: &Member) -> Arc<Peer> {
        self.open(member, false)
    }

    /// Binds a server's directory, on a connection that is fit for the key if `terms` has one.
    pub async fn bind(&self, member: &Member, binding: Binding, terms: &KeyTerms) -> Result<Binding, Error> {
        let peer = self.open(member, terms.key.is_some());
        peer.bind(proto::BindRequest::new(binding, terms)).await.map_err(|failure| failure.to_error(member))
    }

    fn open(&self, member: &Member, carries_key: bool) -> Arc<Peer> {
        let _runtime = self.runtime.enter();
        let dialer = Dialer {
            certificates: self.certificates.clone(),
            keys: self.keys.clone(),
            recipient: member.id,
            carries_key,
            timeout: self.connect_timeout,
        };
        let scheme = if self.certificates.is_some() { "https" } else { "http" };
        let channels = endpoint(scheme, &member.peer_address).map(|endpoint| {
            let endpoint = endpoint.http2_keep_alive_interval(PING_AFTER).keep_alive_timeout(PING_TIMEOUT);
            std::array::from_fn(|_| endpoint.connect_with_connector_lazy(dialer.clone()))
        });
        let address = Address { identity: self.identity.clone(), recipient: member.id };
        Arc::new(Peer { member: member.clone(), address, channels, reachable: watch::Sender::new(true) })
    }

    pub fn forget(&self, id: ServerId) {
        self.known.lock().remove(&id);
    }

    pub fn disconnect(&self) {
        self.known.lock().clear();
    }
}

/// Each kind of traffic has its own connection, opened on first use, so that small calls never queue behind
/// large ones.
#[derive(Clone, Copy, PartialEq)]
pub enum Traffic {
    Control,
    Log,
    Bulk,
    /// Bytes that a server passes on for its clients, who decide how many there are.
    Relay,
}

/// Adds the ids of the cluster and the recipient to every call.
#[derive(Clone)]
pub(super) struct Address {
    identity: Arc<Identity>,
    recipient: ServerId,
}

impl Interceptor for Address {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let cluster = self.identity.cluster().map(|cluster| (CLUSTER_KEY, cluster.to_string()));
        for (key, id) in cluster.into_iter().chain([(SERVER_KEY, self.recipient.to_string())]) {
            let id = id.parse().map_err(|_| Status::internal("an id is not text"))?;
            request.metadata_mut().insert(key, id);
        }
        Ok(request)
    }
}

type Addressed = InterceptedService<Channel, Address>;

pub struct Peer {
    pub member: Member,
    address: Address,
    /// A channel that has no connection dials on each call, so the next call finds a peer that has come back.
    channels: Result<[Channel; 4], String>,
    reachable: watch::Sender<bool>,
}

impl Peer {
    pub async fn inspect(&self) -> Result<Inspection, Failure> {
        let mut client = FoundingClient::new(self.channel(Traffic::Control)?);
        Ok(within(WRITE_TIMEOUT, client.inspect(Empty {})).await?.into())
    }

    async fn bind(&self, request: proto::BindRequest) -> Result<Binding, Failure> {
        let mut client = FoundingClient::new(self.channel(Traffic::Control)?);
        Ok(within(WRITE_TIMEOUT, client.bind(request)).await?.into())
    }

    pub async fn forward(&self, proposals: Vec<Bytes>) -> Result<Vec<Outcome>, Failure> {
        let mut client = self.client(Traffic::Log)?;
        let reply = self.send(WRITE_TIMEOUT, client.forward(proto::ForwardRequest { proposals })).await?;
        Ok(reply.verdicts.into_iter().map(Into::into).collect())
    }

    pub async fn read_index(&self, timeout: Duration) -> Result<Option<u64>, Failure> {
        Ok(self.send(timeout, self.client(Traffic::Control)?.read_index(Empty {})).await?.index)
    }

    pub async fn report(&self, timeout: Duration) -> Result<PeerStatus, Failure> {
        let status = self.send(timeout, self.client(Traffic::Control)?.report(Empty {})).await?;
        Ok(status.try_into()?)
    }

    pub async fn call(
        &self,
        traffic: Traffic,
        body: Bytes,
        timeout: Duration,
    ) -> Result<Result<Bytes, Error>, Failure> {
        let reply = self.send(timeout, self.client(traffic)?.call(proto::CallRequest { body })).await?;
        Ok(required(reply.outcome)?.into())
    }

    fn channel(&self, traffic: Traffic) -> Result<Addressed, Failure> {
        let channels = self.channels.as_ref().map_err(|problem| Failure::Undelivered(problem.clone()))?;
        Ok(InterceptedService::new(channels[traffic as usize].clone(), self.address.clone()))
    }

    pub(super) fn client(&self, traffic: Traffic) -> Result<PeerClient<Addressed>, Failure> {
        Ok(PeerClient::new(self.channel(traffic)?).max_decoding_message_size(MAX_REPLY_BYTES))
    }

    /// Makes a call, and records whether the peer is reachable. A timeout changes nothing, because the call
    /// itself may be slow.
    pub(super) async fn send<T>(
        &self,
        timeout: Duration,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, Failure> {
        let outcome = within(timeout, call).await;
        match &outcome {
            Ok(_) if self.set_reachable(true) => tracing::info!("{} is reachable again", self.member.name),
            Err(failure @ Failure::Undelivered(_)) => self.note_unreachable(failure),
            Ok(_) | Err(Failure::Unanswered(_)) => {}
        }
        outcome
    }

    pub(super) fn note_unreachable(&self, failure: &Failure) {
        if self.set_reachable(false) {
            metrics::counter!("allot_raft_peer_losses_total", "peer" => self.member.name.clone())
                .increment(1);
            tracing::warn!("{}", failure.to_error(&self.member));
        }
    }

    /// Returns whether the value has changed.
    fn set_reachable(&self, reachable: bool) -> bool {
        self.reachable.send_if_modified(|known| std::mem::replace(known, reachable) != reachable)
    }

    /// Waits, for at most `limit`, until some call gets through to a peer that was unreachable.
    pub(super) async fn await_reachable(&self, limit: Duration) {
        tokio::time::timeout(limit, self.reachable.subscribe().wait_for(|&reachable| reachable)).await.ok();
    }
}

async fn within<T>(
    timeout: Duration,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, Failure> {
    Ok(tokio::time::timeout(timeout, call).await.map_err(|_| Failure::timed_out())??.into_inner())
}

#[cfg(test)]
mod tests {
    use allot_tls::Connector;
    use tokio::io::AsyncReadExt;
    use tokio::net::TcpSocket;

    use super::*;

    /// A proposal is sent again only if its call was undelivered, so this distinction must be right.
    #[tokio::test]
    async fn only_a_call_that_found_no_connection_counts_as_undelivered() {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let connector = Connector { trust: Trust::default(), timeout: WRITE_TIMEOUT };
        let channel = endpoint("http", &socket.local_addr().unwrap().to_string())
            .unwrap()
            .connect_with_connector_lazy(connector);
        let mut client = PeerClient::new(channel);
        let request = || proto::ForwardRequest { proposals: vec!["proposal".into()] };
        let refused = within(WRITE_TIMEOUT, client.forward(request())).await;
        assert!(matches!(refused, Err(Failure::Undelivered(_))), "{refused:?}");

        let listener = socket.listen(1).unwrap();
        let read_and_die = async move {
            let (mut connection, _) = listener.accept().await.unwrap();
            let mut received = Vec::new();
            while !received.windows(8).any(|window| window == b"proposal") {
                assert!(connection.read_buf(&mut received).await.unwrap() > 0);
            }
        };
        let (lost, ()) = tokio::join!(within(WRITE_TIMEOUT, client.forward(request())), read_and_die);
        assert!(matches!(lost, Err(Failure::Unanswered(_))), "{lost:?}");
    }
}
