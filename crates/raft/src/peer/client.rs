//! Calling other servers.

use std::collections::HashMap;
use std::error::Error as _;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use allot_tls::{Connector, Mutual, Trust};
use bytes::Bytes;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Response, Status};

use super::proto::founding_client::FoundingClient;
use super::proto::peer_client::PeerClient;
use super::proto::{self, Empty};
use super::wire::required;
use super::{CLUSTER_KEY, PING_AFTER, PING_TIMEOUT, SERVER_KEY};
use crate::founding::Allegiance;
use crate::membership::Standing;
use crate::queue::Outcome;
use crate::store::{Binding, Identity, lock};
use crate::{Error, Member, ServerId};

/// For a call that waits on a disk. A dead or frozen peer is noticed much sooner, by pings.
pub(super) const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// Room for the machine's replies to a whole forwarded batch.
const MAX_REPLY_BYTES: usize = 64 << 20;

/// Why a call brought no answer.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// It had no effect: there was no connection, or the server was not the one addressed.
    #[error("{0}")]
    Undelivered(String),
    /// It may have had any effect.
    #[error("{0}")]
    Unanswered(String),
}

impl Failure {
    pub fn timed_out() -> Self {
        Self::Unanswered("no answer in time".into())
    }

    pub fn about(&self, member: &Member) -> Error {
        Error::Unreachable(format!("cannot reach {} at {}: {self}", member.name, member.peer_address))
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        let causes = || std::iter::successors(status.source(), |&cause| cause.source());
        let reason = causes().last().map_or_else(|| status.message().to_owned(), ToString::to_string);
        if status.code() == Code::FailedPrecondition
            || causes().any(|cause| cause.is::<tonic::ConnectError>())
        {
            Self::Undelivered(reason)
        } else {
            Self::Unanswered(reason)
        }
    }
}

pub fn endpoint(address: &str) -> Result<Endpoint, String> {
    endpoint_over("http", address)
}

fn endpoint_over(scheme: &str, address: &str) -> Result<Endpoint, String> {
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
    scheme: &'static str,
    connector: Connector,
    /// The replica's own, on which the connections run whoever first asks for them.
    runtime: Handle,
    known: Mutex<HashMap<ServerId, Arc<Peer>>>,
}

impl Peers {
    pub fn new(identity: Arc<Identity>, tls: Option<&Mutual>, timeout: Duration) -> Self {
        let (scheme, connector) = match tls {
            // A handshake is two more trips, and some work at each end.
            Some(tls) => ("https", Connector { trust: tls.trust.clone(), timeout: timeout * 3 }),
            None => ("http", Connector { trust: Trust::default(), timeout }),
        };
        Self { identity, scheme, connector, runtime: Handle::current(), known: Mutex::default() }
    }

    pub fn get(&self, member: &Member) -> Arc<Peer> {
        let mut known = lock(&self.known);
        if let Some(peer) = known.get(&member.id).filter(|peer| peer.member == *member) {
            return peer.clone();
        }
        let peer = self.stranger(member);
        known.insert(member.id, peer.clone());
        peer
    }

    /// A peer that is not remembered, since it may never become a member.
    pub fn stranger(&self, member: &Member) -> Arc<Peer> {
        let _there = self.runtime.enter();
        let lanes = endpoint_over(self.scheme, &member.peer_address).map(|endpoint| {
            let endpoint = endpoint.http2_keep_alive_interval(PING_AFTER).keep_alive_timeout(PING_TIMEOUT);
            std::array::from_fn(|_| endpoint.connect_with_connector_lazy(self.connector.clone()))
        });
        let address = Address { identity: self.identity.clone(), recipient: member.id };
        Arc::new(Peer { member: member.clone(), address, lanes, reachable: watch::Sender::new(true) })
    }

    pub fn forget(&self, id: ServerId) {
        lock(&self.known).remove(&id);
    }

    pub fn disconnect(&self) {
        lock(&self.known).clear();
    }
}

/// Each lane is a connection of its own, opened when first used, so that small calls never queue behind large ones.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Lane {
    Control,
    Log,
    Bulk,
}

/// Writes the cluster and the recipient on every call.
#[derive(Clone)]
pub(super) struct Address {
    identity: Arc<Identity>,
    recipient: ServerId,
}

impl Interceptor for Address {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let cluster = self.identity.cluster().map(|cluster| (CLUSTER_KEY, cluster.to_string()));
        for (key, id) in cluster.into_iter().chain([(SERVER_KEY, self.recipient.to_string())]) {
            request
                .metadata_mut()
                .insert(key, id.parse().map_err(|_| Status::internal("an id is not text"))?);
        }
        Ok(request)
    }
}

type Addressed = InterceptedService<Channel, Address>;

pub struct Peer {
    pub member: Member,
    address: Address,
    /// A channel that has no connection dials on each call, so a peer that returns is found by the next one.
    lanes: Result<[Channel; 3], String>,
    reachable: watch::Sender<bool>,
}

impl Peer {
    pub async fn inspect(&self) -> Result<Allegiance, Failure> {
        let mut client = FoundingClient::new(self.channel(Lane::Control)?);
        Ok(within(WRITE_TIMEOUT, client.inspect(Empty {})).await?.into())
    }

    pub async fn bind(&self, binding: Binding) -> Result<Binding, Failure> {
        let mut client = FoundingClient::new(self.channel(Lane::Control)?);
        Ok(within(WRITE_TIMEOUT, client.bind(proto::Binding::from(binding))).await?.into())
    }

    pub async fn forward(&self, proposals: Vec<Bytes>) -> Result<Vec<Outcome>, Failure> {
        let mut client = self.client(Lane::Log)?;
        let reply = self.send(WRITE_TIMEOUT, client.forward(proto::ForwardRequest { proposals })).await?;
        Ok(reply.verdicts.into_iter().map(Into::into).collect())
    }

    pub async fn read_index(&self, timeout: Duration) -> Result<Option<u64>, Failure> {
        Ok(self.send(timeout, self.client(Lane::Control)?.read_index(Empty {})).await?.index)
    }

    pub async fn report(&self, timeout: Duration) -> Result<Standing, Failure> {
        let standing = self.send(timeout, self.client(Lane::Control)?.report(Empty {})).await?;
        let role = required(standing.role().into())?;
        let applied = standing.applied;
        Ok(Standing { role, applied, members: standing.members.into_iter().map(ServerId).collect() })
    }

    pub async fn call(&self, body: Bytes, timeout: Duration) -> Result<Result<Bytes, Error>, Failure> {
        let reply = self.send(timeout, self.client(Lane::Bulk)?.call(proto::CallRequest { body })).await?;
        Ok(required(reply.outcome)?.into())
    }

    fn channel(&self, lane: Lane) -> Result<Addressed, Failure> {
        let lanes = self.lanes.as_ref().map_err(|problem| Failure::Undelivered(problem.clone()))?;
        Ok(InterceptedService::new(lanes[lane as usize].clone(), self.address.clone()))
    }

    pub(super) fn client(&self, lane: Lane) -> Result<PeerClient<Addressed>, Failure> {
        Ok(PeerClient::new(self.channel(lane)?).max_decoding_message_size(MAX_REPLY_BYTES))
    }

    /// Makes a call, and notes what it shows of the peer's health. A slow answer shows nothing: the call may be slow.
    pub(super) async fn send<T>(
        &self,
        timeout: Duration,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, Failure> {
        let outcome = within(timeout, call).await;
        match &outcome {
            Ok(_) => self.note_reachable(),
            Err(failure @ Failure::Undelivered(_)) => self.note_unreachable(failure),
            Err(Failure::Unanswered(_)) => {}
        }
        outcome
    }

    fn note_reachable(&self) {
        if self.set_reachable(true) {
            tracing::info!("{} is reachable again", self.member.name);
        }
    }

    pub(super) fn note_unreachable(&self, failure: &Failure) {
        if self.set_reachable(false) {
            metrics::counter!("allot_raft_peer_losses_total", "peer" => self.member.name.clone())
                .increment(1);
            tracing::warn!("{}", failure.about(&self.member));
        }
    }

    /// Returns whether that is news.
    fn set_reachable(&self, reachable: bool) -> bool {
        self.reachable.send_if_modified(|known| std::mem::replace(known, reachable) != reachable)
    }

    /// Waits, for `limit` at most, until some call gets through to a peer that was unreachable.
    pub(super) async fn await_return(&self, limit: Duration) {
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
    use tokio::io::AsyncReadExt;
    use tokio::net::TcpSocket;

    use super::*;

    /// Proposals are sent again on the strength of this difference.
    #[tokio::test]
    async fn only_a_call_that_found_no_connection_counts_as_undelivered() {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let connector = Connector { trust: Trust::default(), timeout: WRITE_TIMEOUT };
        let channel = endpoint(&socket.local_addr().unwrap().to_string())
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
