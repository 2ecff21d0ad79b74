//! The calls that servers make to each other outside the Raft log. `proto/peer_calls.proto` defines them.
//!
//! From cluster version 2, both ends of every call have proved that they are servers, and the call is encrypted.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use allot_api::digest;
use allot_api::proto::{
    FindBlobsRequest, FindBlobsResponse, OutputReply, OutputRequest, ReadBlobRequest, ServerChange,
    StepReply, StepRequest, UploadBlobRequest,
};
use allot_model::{Digest, NodeId, TokenId, format};
use allot_raft::ServerId;
use allot_state::ObjectId;
use anyhow::Context;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use prost::Message;
use tonic::Status;

use crate::blob_store::{Piece, Streamed, UploadProgress};
use crate::error::{Code, Error, Result};
use crate::grpc::request_id;
use crate::peer_proto::call::Request;
use crate::peer_proto::{
    self as proto, Exits, Leases, Release, StorePieceReply, StreamPieceReply, membership_change,
};
use crate::server::Server;
use crate::{agents, consistency, previous_release};

const TIMEOUT: Duration = Duration::from_secs(2);
/// For a call that may have to flush a file to disk.
const DISK_TIMEOUT: Duration = Duration::from_secs(5);
const MEMBERSHIP_TIMEOUT: Duration = Duration::from_secs(30);
/// This is short because `cluster status` waits for every server's release.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(1);

/// The caller's side.
impl Server {
    /// The other members. The leader comes first, since it is known to be up.
    pub fn peers(&self) -> Vec<ServerId> {
        let me = self.replica.me().id;
        let leader = self.replica.leadership().borrow().leader;
        let mut peers: Vec<_> =
            self.replica.members().iter().map(|member| member.id).filter(|id| *id != me).collect();
        peers.sort_by_key(|peer| Some(*peer) != leader);
        peers
    }

    pub async fn send_heartbeats(&self, leader: ServerId, nodes: impl Iterator<Item = NodeId>) -> Result<()> {
        let nodes = nodes.map(|node| node.0).collect();
        self.call(leader, Request::Heartbeats(proto::Heartbeats { nodes }), TIMEOUT).await
    }

    pub async fn send_exits(&self, leader: ServerId, exits: Exits) -> Result<()> {
        self.call(leader, Request::Exits(exits), TIMEOUT).await
    }

    /// Returns the leases that the leader has renewed.
    pub async fn request_leases(&self, leader: ServerId, leases: Leases) -> Result<Leases> {
        self.call(leader, Request::RenewLeases(leases), TIMEOUT).await
    }

    pub async fn read_output_through(
        &self,
        peer: ServerId,
        node: NodeId,
        request: OutputRequest,
    ) -> Option<OutputReply> {
        let read = proto::ReadOutput { node: node.0, request: Some(request) };
        self.call(peer, Request::ReadOutput(read), TIMEOUT).await.ok()
    }

    /// Steps have a connection of their own, so that their bytes delay no heartbeat or lease.
    pub async fn relay_step_through(
        &self,
        peer: ServerId,
        node: NodeId,
        owner: u64,
        request: StepRequest,
        timeout: Duration,
    ) -> Option<StepReply> {
        self.require_proof_if_upgraded();
        let step = proto::RelayStep { node: node.0, owner, request: Some(request) };
        let call = encode(proto::Call { request: Some(Request::RelayStep(step)) });
        StepReply::decode(self.replica.relay(peer, call, timeout).await.ok()?).ok()
    }

    /// Fails with [`Code::ResourceExhausted`] if the peer's disk is full.
    pub async fn send_piece(&self, peer: ServerId, piece: Piece) -> Result<UploadProgress> {
        match self.call(peer, Request::StorePiece(piece.into()), DISK_TIMEOUT).await {
            Ok(StorePieceReply { disk_full: Some(message), .. }) => Err(Error::resource_exhausted(message)),
            Ok(StorePieceReply { received, complete, .. }) => Ok(UploadProgress { received, complete }),
            Err(error) if previous_release::refusal_means_disk_full(&error.message) => {
                Err(Error::resource_exhausted(error))
            }
            Err(error) => Err(error),
        }
    }

    /// `None` if the peer is not passing the upload on to S3, or does not answer.
    pub async fn stream_piece_at(&self, peer: ServerId, piece: Piece) -> Option<Streamed> {
        let StreamPieceReply { received, object } =
            self.call(peer, Request::StreamPiece(piece.into()), DISK_TIMEOUT).await.ok()?;
        Some(object.map_or(Streamed::Received(received), |id| Streamed::Written(ObjectId(id))))
    }

    pub async fn capacity_of(&self, peer: ServerId) -> Option<u64> {
        self.call(peer, Request::GetCapacity(()), TIMEOUT).await.ok()
    }

    pub async fn marker_seen_by(&self, peer: ServerId) -> Option<Bytes> {
        self.call_for_bytes(peer, Request::GetStoreMarker(()), DISK_TIMEOUT).await.ok()
    }

    pub async fn read_piece_from(&self, peer: ServerId, digest: Digest, offset: u64) -> Result<Bytes> {
        let read = ReadBlobRequest { sha256: digest.0.into(), offset, ..Default::default() };
        self.call_for_bytes(peer, Request::ReadPiece(read), TIMEOUT).await
    }

    /// The blobs among `digests` of which the peer has no copy. `None` if the peer does not answer.
    pub async fn missing_at(&self, peer: ServerId, digests: &[Digest]) -> Option<BTreeSet<Digest>> {
        let find = FindBlobsRequest { sha256: digests.iter().map(|digest| digest.0.into()).collect() };
        let reply: FindBlobsResponse = self.call(peer, Request::FindBlobs(find), TIMEOUT).await.ok()?;
        reply.missing.iter().map(|bytes| digest(bytes).ok()).collect()
    }

    pub async fn release_of(&self, peer: ServerId) -> Option<Release> {
        self.call(peer, Request::GetRelease(()), RELEASE_TIMEOUT).await.ok()
    }

    pub async fn digest_of(&self, peer: ServerId, index: u64) -> Option<Digest> {
        digest(&self.call_for_bytes(peer, Request::GetDigest(index), consistency::DIGEST_TIMEOUT).await.ok()?)
            .ok()
    }

    pub async fn request_membership_change(
        &self,
        leader: ServerId,
        change: membership_change::Change,
        by: &str,
    ) -> Result<ServerChange> {
        let request =
            Request::ChangeMembership(proto::MembershipChange { change: Some(change), by: by.into() });
        let reply: proto::MembershipChangeReply = self.call(leader, request, MEMBERSHIP_TIMEOUT).await?;
        reply.change.ok_or_else(|| Status::new(reply.code.into(), reply.message).into())
    }

    pub async fn call<T: Message + Default>(
        &self,
        peer: ServerId,
        request: Request,
        timeout: Duration,
    ) -> Result<T> {
        T::decode(self.call_for_bytes(peer, request, timeout).await?).map_err(Error::unavailable)
    }

    async fn call_for_bytes(&self, peer: ServerId, request: Request, timeout: Duration) -> Result<Bytes> {
        self.require_proof_if_upgraded();
        let call = encode(proto::Call { request: Some(request) });
        self.replica.call(peer, call, timeout).await.map_err(Error::unavailable)
    }
}

/// The recipient's side.
impl Server {
    async fn handle_call(&self, call: Bytes) -> anyhow::Result<Bytes> {
        Ok(match proto::Call::decode(call)?.request.context("this release does not know that call")? {
            Request::Heartbeats(heartbeats) => {
                self.scheduler.report_heartbeats(heartbeats.nodes.into_iter().map(NodeId).collect()).await;
                Bytes::new()
            }
            Request::Exits(exits) => {
                // Each exit adds to the leader's memory. Its agent repeats it until there is space.
                anyhow::ensure!(!self.archive.is_far_behind(), "the blob store has long taken no records");
                self.scheduler.report_exits(agents::parse_exits(exits)?).await;
                Bytes::new()
            }
            Request::RenewLeases(leases) => encode(self.renew_leases(leases).await.unwrap_or_default()),
            Request::StorePiece(store) => encode(self.handle_store_piece(store).await?),
            Request::StreamPiece(store) => {
                let piece = Piece::try_from(store)?;
                let stream = self.blobs.streams.get(piece.upload).context("the upload is not here")?;
                encode(match stream.accept(&piece).await?.context("the upload has failed")? {
                    Streamed::Received(received) => StreamPieceReply { received, object: None },
                    Streamed::Written(id) => StreamPieceReply { received: piece.size, object: Some(id.0) },
                })
            }
            Request::GetCapacity(()) => {
                let own = self.blobs.capacities.lock().own;
                encode(own.context("the disk has not been measured")?)
            }
            Request::GetStoreMarker(()) => self.bucket()?.require_marker().await?,
            Request::ReadPiece(read) => self.blobs.read_piece(digest(&read.sha256)?, read.offset).await?,
            Request::FindBlobs(find) => {
                let digests = find.sha256.iter().map(|bytes| digest(bytes)).collect::<Result<_, _>>()?;
                let missing = self.blobs.missing_among(digests).await?;
                encode(FindBlobsResponse { missing: missing.iter().map(|digest| digest.0.into()).collect() })
            }
            Request::GetSecretKeys(()) => encode(self.handle_get_secret_keys().await),
            Request::StoreSecretKeys(store) => encode(self.handle_store_secret_keys(store).await?),
            Request::GetRelease(()) => {
                encode(Release { name: env!("CARGO_PKG_VERSION").into(), version: format::LATEST })
            }
            Request::GetDigest(index) => {
                let digest = self.consistency_checks.digest(index).await;
                Bytes::copy_from_slice(&digest.context("the server has no digest for that entry")?.0)
            }
            Request::ChangeMembership(proto::MembershipChange { change, by }) => {
                let change = change.context("this release does not know that change")?;
                encode(match self.change_membership(change, &by).await.map_err(Status::from) {
                    Ok(change) => proto::MembershipChangeReply { change: Some(change), ..Default::default() },
                    Err(status) => proto::MembershipChangeReply {
                        change: None,
                        code: status.code().into(),
                        message: status.message().into(),
                    },
                })
            }
            Request::RelayStep(proto::RelayStep { node, owner, request }) => {
                let reply = self.ask_own_agent(NodeId(node), owner, request.unwrap_or_default()).await;
                encode(reply.context("the node's agent does not answer here")?)
            }
            Request::ReadOutput(read) => {
                let reply =
                    self.agents.read_output(NodeId(read.node), read.request.unwrap_or_default()).await;
                encode(reply.context("the node's agent does not answer here")?)
            }
        })
    }

    async fn handle_store_piece(&self, store: proto::StorePiece) -> Result<StorePieceReply> {
        let reads_disk_full = store.reads_disk_full;
        match self.blobs.store_piece(store.try_into()?).await {
            Ok(UploadProgress { received, complete }) => {
                Ok(StorePieceReply { received, complete, disk_full: None })
            }
            Err(error) if error.code != Code::ResourceExhausted => Err(error),
            Err(error) if reads_disk_full => {
                Ok(StorePieceReply { disk_full: Some(error.message), ..StorePieceReply::default() })
            }
            Err(_) => Err(Error::unavailable(previous_release::disk_full_refusal(&self.config.name))),
        }
    }
}

impl From<Piece> for proto::StorePiece {
    fn from(Piece { upload, author, digest, size, offset, data }: Piece) -> Self {
        let request_id = upload.0.to_le_bytes().into();
        let piece =
            UploadBlobRequest { request_id, sha256: digest.0.into(), size, offset, data, purpose: None };
        Self { author: author.0, piece: Some(piece), reads_disk_full: true }
    }
}

impl TryFrom<proto::StorePiece> for Piece {
    type Error = Error;

    fn try_from(store: proto::StorePiece) -> Result<Self> {
        let UploadBlobRequest { request_id: id, sha256, size, offset, data, .. } =
            store.piece.unwrap_or_default();
        let author = TokenId(store.author);
        Ok(Self { upload: request_id(&id)?, author, digest: digest(&sha256)?, size, offset, data })
    }
}

fn encode(message: impl Message) -> Bytes {
    message.encode_to_vec().into()
}

/// Passes peers' calls to the server. Raft needs its handler before the server exists, so the server is set later.
#[derive(Default)]
pub struct PeerHandler(OnceLock<Weak<Server>>);

impl PeerHandler {
    pub fn serve(&self, server: &Arc<Server>) {
        self.0.get_or_init(|| Arc::downgrade(server));
    }
}

impl allot_raft::Handler for PeerHandler {
    fn handle(&self, call: Bytes) -> BoxFuture<'static, Result<Bytes, String>> {
        let server = self.0.get().and_then(Weak::upgrade);
        Box::pin(async move {
            let server = server.ok_or("the server is starting or stopping")?;
            let reply = server.handle_call(call).await;
            // If the version has just risen, this keeps the reply from a caller that has not proved itself.
            server.require_proof_if_upgraded();
            reply.map_err(|error| error.to_string())
        })
    }
}
