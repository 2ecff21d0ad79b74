//! Answers calls from other servers. The listener has checked that each call is addressed to this server.

mod key_socket;
mod listener;

use std::fmt::Display;
use std::sync::Arc;

use openraft::raft::{AppendEntriesRequest, VoteRequest};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tonic::{Request, Response, Status, Streaming};

use crate::peer::proto::founding_server::Founding;
use crate::peer::proto::peer_server::Peer;
use crate::peer::proto::{self, Empty};
use crate::peer::transfer;
use crate::rollback;
use crate::server::{LeaderContact, Server};
use crate::types::Types;
pub use key_socket::offer_key;
pub use listener::serve;

type Reply<T> = Result<Response<T>, Status>;

struct Service {
    server: Arc<Server>,
    /// Only one snapshot is received at a time, which bounds the disk space that incoming snapshots take.
    snapshot_slot: Semaphore,
}

impl Service {
    /// Runs `work` unless the replica stops first, so that no call delays a shutdown.
    async fn finish<T>(&self, work: impl Future<Output = T>) -> Result<T, Status> {
        self.server.lifecycle.unless_stopped(work).await.ok_or_else(|| aborted("it is stopping"))
    }

    /// Stops this server if the leader's log lacks an entry that is committed here.
    fn check_history(&self, request: &AppendEntriesRequest<Types>) -> Result<(), Status> {
        let (vote, committed) = self.server.log.vote_and_commit();
        // If this server was alone when it wrote its last entry, no other can have become its leader since. The
        // two logs may then have different entries under the same ids, so comparing ids is not enough.
        let wrote_alone = Some(request.vote) >= vote
            && self.server.log.last_id().is_some_and(|last| last.leader_id.node_id == self.server.me.id)
            && self.server.membership().nodes().map(|(id, _)| *id).eq([self.server.me.id]);
        if !wrote_alone && !committed.is_some_and(|committed| rollback::contradicts(request, vote, committed))
        {
            return Ok(());
        }
        self.server.lifecycle.fail(format_args!(
            "this server has committed entries that the leader lacks, so it or another server was started on \
             an older copy of its directory; keep a copy of {}, and then either empty it and run `allot \
             cluster add`, or continue from it with `allot cluster recover`",
            self.server.config.dir.display()
        ));
        Err(aborted("it has another history"))
    }
}

fn aborted(cause: impl Display) -> Status {
    Status::aborted(cause.to_string())
}

fn reply<T>(message: impl Into<T>) -> Reply<T> {
    Ok(Response::new(message.into()))
}

#[tonic::async_trait]
impl Founding for Service {
    async fn inspect(&self, _: Request<Empty>) -> Reply<proto::Allegiance> {
        reply(self.server.inspection())
    }

    async fn bind(&self, request: Request<proto::BindRequest>) -> Reply<proto::Binding> {
        let (binding, terms) = request.into_inner().parse()?;
        reply(self.server.bind(binding, terms).await.map_err(aborted)?)
    }
}

#[tonic::async_trait]
impl Peer for Service {
    async fn append(&self, request: Request<proto::AppendRequest>) -> Reply<proto::AppendReply> {
        let request = AppendEntriesRequest::<Types>::try_from(request.into_inner())?;
        self.check_history(&request)?;
        self.server.known_commit.raise(request.leader_commit);
        // Record the contact first, because the answer may wait for the disk.
        self.server.leader_contact.send_if_modified(|leader_contact| {
            let current = leader_contact.is_none_or(|leader_contact| request.vote >= leader_contact.vote);
            if current {
                *leader_contact = Some(LeaderContact { vote: request.vote, at: Instant::now() });
            }
            current
        });
        reply(self.finish(self.server.raft.append_entries(request)).await?.map_err(aborted)?)
    }

    async fn request_vote(&self, request: Request<proto::VoteRequest>) -> Reply<proto::VoteReply> {
        let request = VoteRequest::<Types>::try_from(request.into_inner())?;
        if let Some(refusal) = self.finish(self.server.known_commit.refusal(&request)).await? {
            return reply(refusal);
        }
        reply(self.finish(self.server.raft.vote(request)).await?.map_err(aborted)?)
    }

    async fn request_pre_vote(&self, request: Request<proto::VoteRequest>) -> Reply<proto::VoteReply> {
        let request = VoteRequest::<Types>::try_from(request.into_inner())?;
        if let Some(refusal) = self.finish(self.server.known_commit.refusal(&request)).await? {
            return reply(refusal);
        }
        reply(self.finish(self.server.raft.pre_vote(request)).await?.map_err(aborted)?)
    }

    async fn install_snapshot(
        &self,
        request: Request<Streaming<proto::SnapshotChunk>>,
    ) -> Reply<proto::Vote> {
        let Server { snapshots, lifecycle, .. } = &*self.server;
        let _slot =
            self.snapshot_slot.try_acquire().map_err(|_| aborted("it is taking in another snapshot"))?;
        let receive = transfer::receive(snapshots.clone(), request.into_inner(), lifecycle);
        let (vote, snapshot) = self.finish(receive).await??;
        let index = snapshot.meta.last_log_id.map(|id| id.index);
        let install = self.server.raft.install_full_snapshot(vote, snapshot.into());
        let answer = self.finish(install).await?.map_err(aborted)?;
        metrics::counter!("allot_raft_snapshots_total", "source" => "leader").increment(1);
        tracing::info!(index, "received a snapshot");
        reply(answer.vote)
    }

    async fn transfer_leader(&self, request: Request<proto::TransferRequest>) -> Reply<Empty> {
        let transfer = self.server.raft.handle_transfer_leader(request.into_inner().try_into()?);
        self.finish(transfer).await?.map_err(aborted)?.map_err(aborted)?;
        reply(Empty {})
    }

    async fn forward(&self, request: Request<proto::ForwardRequest>) -> Reply<proto::ForwardReply> {
        let outcomes = self.server.accept_forwarded(request.into_inner().proposals).await;
        reply(proto::ForwardReply { verdicts: outcomes.into_iter().map(Into::into).collect() })
    }

    async fn read_index(&self, _: Request<Empty>) -> Reply<proto::ReadIndexReply> {
        reply(proto::ReadIndexReply { index: self.finish(self.server.read_index_here()).await? })
    }

    async fn report(&self, _: Request<Empty>) -> Reply<proto::Standing> {
        reply(self.server.status())
    }

    async fn call(&self, request: Request<proto::CallRequest>) -> Reply<proto::CallReply> {
        reply(self.finish(self.server.handle(request.into_inner().body)).await?)
    }
}
