//! Implements openraft's network traits.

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

use super::client::{Failure, Peer, Peers, Traffic, WRITE_TIMEOUT};
use super::{PING_TIMEOUT, proto, transfer};
use crate::ServerId;
use crate::lifecycle::Lifecycle;
use crate::rollback::KnownCommit;
use crate::store::{Snapshot, SnapshotFile};
use crate::types::{MemberInfo, Types, Vote};

const RETRY_PAUSE: Duration = Duration::from_millis(25);
/// Each try at replication reads from the log, so tries for an unreachable peer are rare until a heartbeat
/// reaches it again.
const UNREACHABLE_PEER_PAUSE: Duration = Duration::from_secs(1);

pub struct Network {
    pub peers: Arc<Peers>,
    pub known_commit: KnownCommit,
    pub lifecycle: Lifecycle,
}

impl Network {
    fn link(&self, id: ServerId, info: &MemberInfo, traffic: Traffic) -> Link {
        let peer = self.peers.get(&info.member(id));
        Link {
            peer,
            traffic,
            known_commit: self.known_commit.clone(),
            lifecycle: self.lifecycle.clone(),
            failing: false,
            has_lost_entries: false,
        }
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, id: ServerId, info: &MemberInfo) -> Link {
        self.link(id, info, Traffic::Log)
    }

    async fn new_heartbeat_client(&mut self, id: ServerId, info: &MemberInfo) -> Link {
        self.link(id, info, Traffic::Control)
    }
}

pub struct Link {
    peer: Arc<Peer>,
    /// The connection for appends. On the control connection, they are heartbeats.
    traffic: Traffic,
    known_commit: KnownCommit,
    lifecycle: Lifecycle,
    /// Whether the last try at replication failed.
    failing: bool,
    /// Whether the peer answered the last heartbeat with a conflict.
    has_lost_entries: bool,
}

impl Link {
    /// openraft waits for only one heartbeat interval. The call keeps running after that, so that a slow
    /// follower still hears from its leader and a frozen follower is detected.
    async fn heartbeat(&self, request: proto::AppendRequest) -> Result<proto::AppendReply, Failure> {
        let peer = self.peer.clone();
        let mut client = self.peer.client(Traffic::Control)?;
        let (answer, answered) = oneshot::channel();
        self.lifecycle.spawn("a heartbeat", async move {
            let reply = peer.send(PING_TIMEOUT, client.append(request)).await;
            answer.send(reply.inspect_err(|failure| peer.note_unreachable(failure))).ok();
        });
        answered.await.unwrap_or_else(|_| Err(Failure::timed_out()))
    }

    /// A heartbeat names the last entry that the peer has acknowledged, so a conflict means that it lost it.
    fn note_lost_entries(&mut self, is_conflict: bool) {
        if is_conflict && !self.has_lost_entries {
            let name = &self.peer.member.name;
            metrics::counter!("allot_raft_rollbacks_total").increment(1);
            tracing::warn!(
                "{name} has lost entries that it had stored, as on an older copy of its directory; sending \
                 them again"
            );
        }
        self.has_lost_entries = is_conflict;
    }

    /// Sends entries or a snapshot. If that fails although the peer is reachable, it logs one warning.
    async fn replicate<T>(&mut self, send: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        if self.failing {
            self.peer.await_reachable(UNREACHABLE_PEER_PAUSE).await;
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
        let reply = if self.traffic == Traffic::Control {
            self.heartbeat(request).await?
        } else {
            let peer = self.peer.clone();
            let mut client = self.peer.client(self.traffic)?;
            self.replicate(peer.send(WRITE_TIMEOUT, client.append(request))).await?
        };
        let response = AppendEntriesResponse::<Types>::try_from(reply).map_err(Failure::from)?;
        if self.traffic == Traffic::Control {
            self.note_lost_entries(matches!(response, AppendEntriesResponse::Conflict));
        }
        Ok(response)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        if let Some(refusal) = self.known_commit.refusal(&request).await {
            return Ok(refusal);
        }
        let mut client = self.peer.client(Traffic::Control)?;
        let call = client.request_vote(proto::VoteRequest::from(request));
        Ok(self.peer.send(option.hard_ttl(), call).await?.try_into().map_err(Failure::from)?)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        if let Some(refusal) = self.known_commit.refusal(&request).await {
            return Ok(refusal);
        }
        let mut client = self.peer.client(Traffic::Control)?;
        let call = client.request_pre_vote(proto::VoteRequest::from(request));
        Ok(self.peer.send(option.hard_ttl(), call).await?.try_into().map_err(Failure::from)?)
    }

    /// This has no deadline, because a snapshot can be of any size. Pings end a transfer to a peer that has
    /// gone.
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
            let outcome =
                peer.send(Duration::MAX, peer.client(Traffic::Bulk)?.install_snapshot(chunks)).await;
            if let Err(Failure::Unanswered(_)) = outcome {
                // Pause, because the whole file is about to be sent again, perhaps to a disk that is still
                // full.
                tokio::time::sleep(UNREACHABLE_PEER_PAUSE).await;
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
        let mut client = self.peer.client(Traffic::Control)?;
        let call = client.transfer_leader(proto::TransferRequest::from(request));
        self.peer.send(option.hard_ttl(), call).await?;
        Ok(Ok(()))
    }

    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(RETRY_PAUSE)))
    }
}
