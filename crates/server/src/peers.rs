//! What servers ask of each other outside the log.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use allot_api::digest;
use allot_api::proto::{
    FindBlobsRequest, FindBlobsResponse, OutputReply, OutputRequest, ReadBlobRequest, ServerChange,
    UploadBlobRequest, UploadBlobResponse,
};
use allot_model::{Digest, NodeId, TokenId};
use allot_raft::ServerId;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use prost::Message;

use crate::agents::{Exits, Lessees};
use crate::blobs::{Piece, Receipt};
use crate::checkpoints;
use crate::error::{Error, Result};
use crate::grpc::request_id;
use crate::membership::Reshape;
use crate::server::Server;
use crate::version::Release;

const TIMEOUT: Duration = Duration::from_secs(2);
/// For a call that may have to flush.
const DISK_TIMEOUT: Duration = Duration::from_secs(5);
const RESHAPE_TIMEOUT: Duration = Duration::from_secs(30);
/// `cluster status` waits for it.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(1);

fn text(error: impl ToString) -> String {
    error.to_string()
}

/// Protobuf, so that servers of different releases understand each other.
#[derive(Message)]
struct Call {
    #[prost(oneof = "Ask", tags = "1, 2, 3, 4, 5, 6, 10, 11, 12, 20")]
    ask: Option<Ask>,
}

#[derive(prost::Oneof)]
enum Ask {
    #[prost(message, tag = "1")]
    Heard(Heard),
    #[prost(message, tag = "2")]
    ReadOutput(ReadOutput),
    #[prost(message, tag = "3")]
    StorePiece(StorePiece),
    #[prost(message, tag = "4")]
    ReadPiece(ReadBlobRequest),
    #[prost(message, tag = "5")]
    Absent(FindBlobsRequest),
    #[prost(message, tag = "6")]
    Exits(Exits),
    #[prost(message, tag = "10")]
    Release(()),
    /// Of the state at the checkpoint with this index.
    #[prost(uint64, tag = "11")]
    Digest(u64),
    #[prost(message, tag = "12")]
    Reshape(ToLeader),
    #[prost(message, tag = "20")]
    Renew(Lessees),
}

#[derive(Message)]
struct ToLeader {
    #[prost(oneof = "Reshape", tags = "1, 2, 3")]
    reshape: Option<Reshape>,
    /// The admin who asks.
    #[prost(string, tag = "4")]
    by: String,
}

/// With no `change`, the status of the refusal.
#[derive(Message)]
struct FromLeader {
    #[prost(message, tag = "1")]
    change: Option<ServerChange>,
    #[prost(int32, tag = "2")]
    code: i32,
    #[prost(string, tag = "3")]
    message: String,
}

/// To the leader: these nodes' agents are alive.
#[derive(Message)]
struct Heard {
    #[prost(uint32, repeated, tag = "1")]
    nodes: Vec<u32>,
}

/// To a server that may hold the node's stream.
#[derive(Message)]
struct ReadOutput {
    #[prost(uint32, tag = "1")]
    node: u32,
    #[prost(message, required, tag = "2")]
    request: OutputRequest,
}

/// A client's piece, passed on. The answer's `stored` is about the peer's own disk.
#[derive(Message)]
struct StorePiece {
    #[prost(uint64, tag = "1")]
    author: u64,
    #[prost(message, required, tag = "2")]
    piece: UploadBlobRequest,
}

impl Server {
    pub(crate) async fn report_heard(
        &self,
        leader: ServerId,
        nodes: impl Iterator<Item = NodeId>,
    ) -> Option<()> {
        self.ask(leader, Ask::Heard(Heard { nodes: nodes.map(|node| node.0).collect() })).await.map(drop)
    }

    pub(crate) async fn report_exits(&self, leader: ServerId, exits: Exits) -> Option<()> {
        self.ask(leader, Ask::Exits(exits)).await.map(drop)
    }

    /// Returns those whose leases the leader has renewed.
    pub(crate) async fn ask_for_leases(&self, leader: ServerId, lessees: Lessees) -> Option<Lessees> {
        Lessees::decode(self.ask(leader, Ask::Renew(lessees)).await?).ok()
    }

    pub(crate) async fn read_output_through(
        &self,
        peer: ServerId,
        node: NodeId,
        request: OutputRequest,
    ) -> Option<OutputReply> {
        OutputReply::decode(self.ask(peer, Ask::ReadOutput(ReadOutput { node: node.0, request })).await?).ok()
    }

    pub(crate) async fn send_piece(&self, peer: ServerId, piece: Piece) -> Result<Receipt, String> {
        let Piece { upload, author, digest, size, offset, data } = piece;
        let request_id = upload.0.to_le_bytes().into();
        let sha256 = digest.0.into();
        let piece = UploadBlobRequest { request_id, sha256, size, offset, data, purpose: None };
        let reply =
            self.call(peer, Ask::StorePiece(StorePiece { author: author.0, piece }), DISK_TIMEOUT).await?;
        let reply = UploadBlobResponse::decode(reply).map_err(text)?;
        Ok(Receipt { received: reply.received, whole: reply.stored })
    }

    pub(crate) async fn read_from(
        &self,
        peer: ServerId,
        digest: Digest,
        offset: u64,
    ) -> Result<Bytes, String> {
        let request = ReadBlobRequest { sha256: digest.0.into(), offset, outputs_of: None };
        self.call(peer, Ask::ReadPiece(request), TIMEOUT).await
    }

    pub(crate) async fn absent_at(&self, peer: ServerId, digests: Vec<Digest>) -> Option<BTreeSet<Digest>> {
        let request = FindBlobsRequest { sha256: digests.iter().map(|digest| digest.0.into()).collect() };
        let reply = FindBlobsResponse::decode(self.ask(peer, Ask::Absent(request)).await?).ok()?;
        reply.missing.iter().map(|bytes| digest(bytes).ok()).collect()
    }

    pub(crate) async fn release_of(&self, peer: ServerId) -> Option<Release> {
        Release::decode(self.call(peer, Ask::Release(()), RELEASE_TIMEOUT).await.ok()?).ok()
    }

    pub(crate) async fn digest_of(&self, peer: ServerId, index: u64) -> Option<Digest> {
        digest(&self.call(peer, Ask::Digest(index), checkpoints::PATIENCE).await.ok()?).ok()
    }

    pub(crate) async fn reshape_through(
        &self,
        leader: ServerId,
        reshape: Reshape,
        by: &str,
    ) -> Result<ServerChange> {
        let ask = Ask::Reshape(ToLeader { reshape: Some(reshape), by: by.into() });
        let reply = self.call(leader, ask, RESHAPE_TIMEOUT).await;
        let reply =
            reply.and_then(|reply| FromLeader::decode(reply).map_err(text)).map_err(Error::unavailable)?;
        reply.change.ok_or_else(|| tonic::Status::new(reply.code.into(), reply.message).into())
    }

    async fn ask(&self, peer: ServerId, ask: Ask) -> Option<Bytes> {
        self.call(peer, ask, TIMEOUT).await.ok()
    }

    async fn call(&self, peer: ServerId, ask: Ask, timeout: Duration) -> Result<Bytes, String> {
        self.replica.call(peer, Call { ask: Some(ask) }.encode_to_vec().into(), timeout).await.map_err(text)
    }

    async fn answer(&self, call: Call) -> Result<Bytes, String> {
        match call.ask.ok_or("this release does not know that call")? {
            Ask::Heard(heard) => {
                self.scheduler.report_heartbeats(heard.nodes.into_iter().map(NodeId).collect()).await;
                Ok(Bytes::new())
            }
            Ask::Exits(exits) => {
                self.scheduler.report_exits(exits.read().map_err(text)?).await;
                Ok(Bytes::new())
            }
            Ask::Renew(lessees) => {
                Ok(self.renew_leases(lessees).await.unwrap_or_default().encode_to_vec().into())
            }
            Ask::StorePiece(StorePiece { author, piece }) => {
                let upload = request_id(&piece.request_id).map_err(text)?;
                let digest = digest(&piece.sha256).map_err(text)?;
                let UploadBlobRequest { size, offset, data, .. } = piece;
                let piece = Piece { upload, author: TokenId(author), digest, size, offset, data };
                let Receipt { received, whole } = self.accept_piece(piece).await.map_err(text)?;
                Ok(UploadBlobResponse { received, stored: whole }.encode_to_vec().into())
            }
            Ask::ReadPiece(read) => {
                self.read_here(digest(&read.sha256).map_err(text)?, read.offset).await.map_err(text)
            }
            Ask::Absent(asked) => {
                let digests =
                    asked.sha256.iter().map(|bytes| digest(bytes)).collect::<Result<_, _>>().map_err(text)?;
                let missing = self
                    .absent_here(digests)
                    .await
                    .map_err(text)?
                    .iter()
                    .map(|digest| digest.0.into())
                    .collect();
                Ok(FindBlobsResponse { missing }.encode_to_vec().into())
            }
            Ask::Release(()) => Ok(Release::own().encode_to_vec().into()),
            Ask::Digest(index) => {
                let digest = self.checkpoints.digest(index).await.ok_or("it has no such checkpoint")?;
                Ok(Bytes::copy_from_slice(&digest.0))
            }
            Ask::Reshape(ToLeader { reshape, by }) => {
                let reshape = reshape.ok_or("this release does not know that change")?;
                let reply = match self.reshape_here(reshape, &by).await.map_err(tonic::Status::from) {
                    Ok(change) => FromLeader { change: Some(change), ..FromLeader::default() },
                    Err(status) => FromLeader {
                        change: None,
                        code: status.code().into(),
                        message: status.message().into(),
                    },
                };
                Ok(reply.encode_to_vec().into())
            }
            Ask::ReadOutput(read) => {
                let reply = self.sessions.read_output(NodeId(read.node), read.request).await;
                Ok(reply.ok_or("the node's agent does not answer here")?.encode_to_vec().into())
            }
        }
    }
}

/// Is given to the log before the server that answers can be made.
#[derive(Default)]
pub(crate) struct PeerHandler(OnceLock<Weak<Server>>);

impl PeerHandler {
    pub(crate) fn serve(&self, server: &Arc<Server>) {
        self.0.get_or_init(|| Arc::downgrade(server));
    }
}

impl allot_raft::Handler for PeerHandler {
    fn handle(&self, request: Bytes) -> BoxFuture<'static, Result<Bytes, String>> {
        let server = self.0.get().and_then(Weak::upgrade);
        Box::pin(async move {
            let call = Call::decode(request).map_err(|error| error.to_string())?;
            server.ok_or("the server is starting or stopping")?.answer(call).await
        })
    }
}
