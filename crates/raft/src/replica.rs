use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::membership::not_a_member;
use crate::peer::Failure;
use crate::server::Server;
use crate::{
    Applied, ClusterId, Config, Error, Handler, Leadership, MAX_CALL_BYTES, Machine, Member, MemberStatus,
    OpenError, ServerId,
};

/// One server's copy of the replicated log. Clones share it, and it stops when the last of them is dropped.
#[derive(Clone)]
pub struct Replica {
    server: Arc<Server>,
    _stop: Arc<StopOnDrop>,
}

struct StopOnDrop(Arc<Server>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.lifecycle.stop();
    }
}

impl Replica {
    /// Opens the directory, or creates it, and starts to serve peers. On return the machine holds the snapshot and
    /// every later entry that this server knew to be committed. An empty server waits until a founder binds it.
    pub async fn open(
        config: Config,
        peer_listener: TcpListener,
        machine: Box<dyn Machine>,
        handler: Arc<dyn Handler>,
    ) -> Result<Self, OpenError> {
        let server = Server::start(config, peer_listener, machine, handler).await?;
        Ok(Self { _stop: Arc::new(StopOnDrop(server.clone())), server })
    }

    /// This server, with the addresses in its configuration.
    pub fn me(&self) -> Member {
        self.server.me.clone()
    }

    /// The cluster to which the directory is bound.
    pub fn cluster(&self) -> Option<ClusterId> {
        self.server.identity.cluster()
    }

    /// The members in the order of their names. Empty until word of the founding reaches this server.
    pub fn members(&self) -> Vec<Member> {
        let mut members = self.server.members();
        members.sort_by(|a, b| a.name.cmp(&b.name));
        members
    }

    /// Founds a cluster of these members, this server among them. No member is bound unless all of them answer and
    /// are free. It is safe to repeat, on any of them, and succeeds if they already form a cluster.
    pub async fn bootstrap(&self, members: Vec<Member>) -> Result<ClusterId, Error> {
        self.unless_stopped(self.server.found(members)).await
    }

    /// Has a proposal applied, whichever server leads, waiting about two seconds for one to do so. It is never sent
    /// twice if it may have been written. On a follower, the local machine may not have applied it yet on return.
    pub async fn propose(&self, proposal: Bytes) -> Result<Applied, Error> {
        self.server.propose(proposal).await
    }

    /// Has a proposal applied if this server leads, and fails at once with [`Error::NotLeader`] if not. On return the
    /// machine has published it. Proposals enter the log in the order in which their futures were first polled.
    pub async fn propose_here(&self, proposal: Bytes) -> Result<Applied, Error> {
        self.server.propose_here(proposal).await
    }

    /// Waits until the local machine has published everything that any server acknowledged before the call, and
    /// returns the index that it has published. Fails with [`Error::Busy`] if this server is too far behind.
    pub async fn read_barrier(&self) -> Result<u64, Error> {
        self.unless_stopped(self.server.barrier()).await
    }

    /// Calls a member's [`Handler`], directly if it is this server. After [`Error::Unreachable`], which includes a
    /// timeout, the handler may or may not have run.
    pub async fn call(&self, to: ServerId, request: Bytes, timeout: Duration) -> Result<Bytes, Error> {
        let server = &self.server;
        Error::check_size(request.len(), MAX_CALL_BYTES)?;
        self.unless_stopped(async {
            if to == server.me.id {
                let reply = tokio::time::timeout(timeout, server.handle(request)).await;
                return reply.map_err(|_| Failure::timed_out().about(&server.me))?;
            }
            server.check_founded()?;
            let peer = server.peer(to).ok_or_else(|| not_a_member(to))?;
            peer.call(request, timeout).await.map_err(|failure| failure.about(&peer.member))?
        })
        .await
    }

    /// Follows who leads. It ends with no leader and no spell when the replica stops.
    pub fn leadership(&self) -> watch::Receiver<Leadership> {
        self.server.leadership.subscribe()
    }

    /// The members whose votes count: those of the old membership and of the new, while it changes.
    pub fn voters(&self) -> BTreeSet<ServerId> {
        self.server.voters()
    }

    /// Hands this server's leadership to that voter, or to any that is fit, without the wait of a failover. Returns
    /// who leads. Like the three calls below, it fails with [`Error::NotLeader`] where the new leader should be asked.
    pub async fn transfer_leadership(&self, heir: Option<ServerId>) -> Result<ServerId, Error> {
        self.unless_stopped(self.server.hand_over(heir)).await
    }

    /// Binds an empty server and makes it a learner, or records a member's new addresses. A member that has its name
    /// or its peer address, and does not answer, is removed and returned.
    pub async fn add_learner(&self, newcomer: Member) -> Result<Option<Member>, Error> {
        self.unless_stopped(self.server.enrol(newcomer)).await
    }

    /// Gives a learner its vote if it has caught up. Returns whether it has one.
    pub async fn promote(&self, id: ServerId) -> Result<bool, Error> {
        self.unless_stopped(self.server.promote(id)).await
    }

    /// Removes a member, unless the rest would have no quorum. The member stops when it finds out.
    pub async fn remove_member(&self, id: ServerId) -> Result<(), Error> {
        self.unless_stopped(self.server.dismiss(id)).await
    }

    /// Asks every member how it stands, which takes a second at most and needs no quorum.
    pub async fn member_statuses(&self) -> Vec<MemberStatus> {
        let ask = |member: Member| async move {
            let standing = self.server.standing_of(&member).await.ok();
            let (role, applied) = standing.map(|standing| (standing.role, standing.applied)).unzip();
            MemberStatus { member, role, applied: applied.flatten() }
        };
        join_all(self.members().into_iter().map(ask)).await
    }

    /// Resolves with the cause when a storage error, a panic or an error of the machine has stopped the replica.
    /// Never resolves after a plain shutdown.
    pub async fn failed(&self) -> String {
        self.server.lifecycle.stopping().await;
        match self.server.lifecycle.fault() {
            Some(cause) => cause.to_owned(),
            None => std::future::pending().await,
        }
    }

    /// Stops the replica. On return its directory and its port are free, and its machine has been dropped.
    pub async fn shutdown(&self) {
        self.server.lifecycle.stop();
        self.server.closed.cancelled().await;
    }

    async fn unless_stopped<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        self.server.lifecycle.unless_stopped(work).await.unwrap_or(Err(Error::Stopped))
    }
}
