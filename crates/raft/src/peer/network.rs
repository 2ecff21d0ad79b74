//! The network as openraft sees it.

use std::sync::Arc;
use std::time::Duration;

use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{RaftNetworkFactory, RaftNetworkV2};
use tokio::sync::oneshot;

use super::client::{Failure, Lane, Peer, Peers, WRITE_TIMEOUT};
use super::{PING_TIMEOUT, proto, transfer};
use crate::ServerId;
use crate::consensus::{Contact, Snapshot, Types, Vote};
use crate::lifecycle::Lifecycle;
use crate::store::SnapshotFile;

const RETRY_PAUSE: Duration = Duration::from_millis(25);
/// Each try at replication reads from the log, so for a lost peer they are rare until a heartbeat finds it again.
const LOST_PEER_PAUSE: Duration = Duration::from_secs(1);

pub struct Network {
    peers: Arc<Peers>,
    lifecycle: Lifecycle,
}

impl Network {
    pub fn new(peers: Arc<Peers>, lifecycle: Lifecycle) -> Self {
        Self { peers, lifecycle }
    }

    fn link(&self, id: ServerId, contact: &Contact, lane: Lane) -> Link {
        Link {
            peer: self.peers.get(&contact.member(id)),
            lane,
            lifecycle: self.lifecycle.clone(),
            failing: false,
        }
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, id: ServerId, contact: &Contact) -> Link {
        self.link(id, contact, Lane::Log)
    }

    async fn new_heartbeat_client(&mut self, id: ServerId, contact: &Contact) -> Link {
        self.link(id, contact, Lane::Control)
    }
}

pub struct Link {
    peer: Arc<Peer>,
    /// The lane for appends, which are heartbeats if it is the control lane.
    lane: Lane,
    lifecycle: Lifecycle,
    /// Whether the last try at replication failed.
    failing: bool,
}

impl Link {
    /// openraft waits for one heartbeat interval only. The call is left to run, so that a slow follower still hears
    /// from its leader, and a frozen one is noticed.
    async fn heartbeat(&self, request: proto::AppendRequest) -> Result<proto::AppendReply, Failure> {
        let peer = self.peer.clone();
        let mut client = self.peer.client(Lane::Control)?;
        let (answer, answered) = oneshot::channel();
        self.lifecycle.spawn("a heartbeat", async move {
            let reply = peer.send(PING_TIMEOUT, client.append(request)).await;
            answer.send(reply.inspect_err(|failure| peer.note_unreachable(failure))).ok();
        });
        answered.await.unwrap_or_else(|_| Err(Failure::timed_out()))
    }

    /// Sends entries or a snapshot. Says once if that fails although the peer is there.
    async fn replicate<T>(&mut self, send: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        if self.failing {
            self.peer.await_return(LOST_PEER_PAUSE).await;
        }
        let outcome = send.await;
        if let (Err(Failure::Unanswered(reason)), false) = (&outcome, self.failing) {
            tracing::warn!("cannot replicate to {}: {reason}", self.peer.member.name);
        }
        self.failing = outcome.is_err();
        outcome
    }
}

impl From<Failure> for RPCError<Types> {
    fn from(failure: Failure) -> Self {
        Self::Unreachable(Unreachable::new(&failure))
    }
}

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = SnapshotFile;

    /// Ignores openraft's deadline, which at one heartbeat interval is too short for a large batch.
    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let request = proto::AppendRequest::try_from(request).map_err(|error| Unreachable::new(&error))?;
        let reply = if self.lane == Lane::Control {
            self.heartbeat(request).await?
        } else {
            let peer = self.peer.clone();
            let mut client = self.peer.client(self.lane)?;
            self.replicate(peer.send(WRITE_TIMEOUT, client.append(request))).await?
        };
        Ok(reply.try_into().map_err(Failure::from)?)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let mut client = self.peer.client(Lane::Control)?;
        let call = client.request_vote(proto::VoteRequest::from(request));
        Ok(self.peer.send(option.hard_ttl(), call).await?.try_into().map_err(Failure::from)?)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let mut client = self.peer.client(Lane::Control)?;
        let call = client.request_pre_vote(proto::VoteRequest::from(request));
        Ok(self.peer.send(option.hard_ttl(), call).await?.try_into().map_err(Failure::from)?)
    }

    /// Has no deadline, since a snapshot has no largest size; pings end a transfer to a peer that is gone.
    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let peer = self.peer.clone();
        let lifecycle = self.lifecycle.clone();
        let send = async {
            let chunks = transfer::chunks(vote, &snapshot.snapshot, lifecycle);
            let outcome = peer.send(Duration::MAX, peer.client(Lane::Bulk)?.install_snapshot(chunks)).await;
            if let Err(Failure::Unanswered(_)) = outcome {
                // The whole file would be sent again, perhaps to a disk that is still full.
                tokio::time::sleep(LOST_PEER_PAUSE).await;
            }
            outcome
        };
        tokio::select! {
            closed = cancel => Err(closed.into()),
            outcome = self.replicate(send) => match outcome {
                Ok(vote) => Ok(SnapshotResponse::new(vote.into())),
                Err(failure) => Err(Unreachable::new(&failure).into()),
            },
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        option: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let mut client = self.peer.client(Lane::Control)?;
        self.peer
            .send(option.hard_ttl(), client.transfer_leader(proto::TransferRequest::from(request)))
            .await?;
        Ok(Ok(()))
    }

    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(RETRY_PAUSE)))
    }
}
