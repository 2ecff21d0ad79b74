//! The crate's public handle.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use allot_tls::SigningKey;
use bytes::Bytes;
use futures_util::future::join_all;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::DropGuard;

use crate::membership::not_a_member;
use crate::peer::{Failure, Traffic};
use crate::server::Server;
use crate::status::PeerStatus;
use crate::{
    Applied, Clock, ClusterId, Config, Error, Handler, Leadership, MAX_CALL_BYTES, Member, MemberStatus,
    OpenError, ServerId, StateMachine, startup,
};

/// One server's copy of the replicated log. Clones share it, and it stops when the last of them is dropped.
#[derive(Clone)]
pub struct Replica {
    server: Arc<Server>,
    _stop: Arc<DropGuard>,
}

impl Replica {
    /// Opens or creates the directory, and starts to serve peers. On return, the state machine has restored
    /// the snapshot and applied every later entry that this server knew to be committed. An empty server
    /// waits until it is bootstrapped or added to a cluster.
    pub async fn open(
        config: Config,
        peer_listener: TcpListener,
        machine: Box<dyn StateMachine>,
        handler: Arc<dyn Handler>,
    ) -> Result<Self, OpenError> {
        let server = startup::start(config, peer_listener, machine, handler).await?;
        Ok(Self { _stop: Arc::new(server.lifecycle.stop_on_drop()), server })
    }

    /// This server, with the addresses in its configuration.
    pub fn me(&self) -> Member {
        self.server.me.clone()
    }

    /// The cluster to which the directory is bound.
    pub fn cluster(&self) -> Option<ClusterId> {
        self.server.identity.cluster()
    }

    /// The time on which the servers agree, and with which entries are stamped.
    pub fn clock(&self) -> &Clock {
        &self.server.clock
    }

    /// The members in order of name. The list is empty until the first membership entry reaches this server.
    pub fn members(&self) -> Vec<Member> {
        let mut members = self.server.members();
        members.sort_by(|a, b| a.name.cmp(&b.name));
        members
    }

    /// Bootstraps a cluster of these members, which must include this server. No member is bound unless all
    /// of them answer and none belongs to another cluster. The call is safe to repeat on any of them, and
    /// succeeds if they already form a cluster.
    pub async fn bootstrap(&self, members: Vec<Member>) -> Result<ClusterId, Error> {
        self.unless_stopped(self.server.bootstrap(members)).await
    }

    /// The keys with which a caller can show that it may bootstrap this server.
    pub fn signing_keys(&self) -> [SigningKey; 2] {
        self.server.keys.signing_keys()
    }

    /// A secret that only the servers know. It is the same on all of them once [`Self::has_old_peers`] is false.
    pub fn shared_secret(&self) -> Arc<[u8]> {
        self.server.keys.current().secret().clone()
    }

    /// Whether the cluster was made by release 0.1, and [`Self::require_proof`] has not been called since. Unless
    /// it has certificates, such a server speaks with peers that do not prove themselves.
    pub fn has_old_peers(&self) -> bool {
        self.server.keys.has_old_peers()
    }

    /// Gives every member the key of this server, which must lead.
    pub async fn share_key(&self) -> Result<(), Error> {
        self.unless_stopped(self.server.share_key()).await
    }

    /// Permanently ends and refuses connections to and from peers that have not proved themselves. Call it on
    /// every member once [`Self::share_key`] has succeeded.
    pub fn require_proof(&self) {
        self.server.keys.require_proof();
    }

    /// Commits a proposal through whichever server leads, waiting about two seconds for there to be a leader.
    /// A proposal that may have been written is never sent again. On a follower, the local state machine may
    /// not have applied it yet on return.
    pub async fn propose(&self, proposal: Bytes) -> Result<Applied, Error> {
        self.server.propose(proposal).await
    }

    /// Commits a proposal if this server leads, and otherwise fails at once with [`Error::NotLeader`]. On
    /// return, the state machine has published it. Proposals enter the log in the order in which their
    /// futures were first polled.
    pub async fn propose_here(&self, proposal: Bytes) -> Result<Applied, Error> {
        self.server.propose_here(proposal).await
    }

    /// Waits until the local state machine has published everything that any server acknowledged before the
    /// call, and returns the published index. Fails with [`Error::Busy`] if this server is too far behind.
    pub async fn read_barrier(&self) -> Result<u64, Error> {
        self.unless_stopped(self.server.read_barrier()).await
    }

    /// Calls a member's [`Handler`], directly if it is this server. After [`Error::Unreachable`], which
    /// includes a timeout, the handler may or may not have run.
    pub async fn call(&self, to: ServerId, request: Bytes, timeout: Duration) -> Result<Bytes, Error> {
        self.call_on(Traffic::Bulk, to, request, timeout).await
    }

    /// As [`Self::call`], but on a connection of its own, so that what clients send delays no other call.
    pub async fn relay(&self, to: ServerId, request: Bytes, timeout: Duration) -> Result<Bytes, Error> {
        self.call_on(Traffic::Relay, to, request, timeout).await
    }

    async fn call_on(
        &self,
        traffic: Traffic,
        to: ServerId,
        request: Bytes,
        timeout: Duration,
    ) -> Result<Bytes, Error> {
        let server = &self.server;
        Error::check_size(request.len(), MAX_CALL_BYTES)?;
        self.unless_stopped(async {
            if to == server.me.id {
                let reply = tokio::time::timeout(timeout, server.handle(request)).await;
                return reply.map_err(|_| Failure::timed_out().to_error(&server.me))?;
            }
            server.check_bootstrapped()?;
            let peer = server.peer(to).ok_or_else(|| not_a_member(to))?;
            peer.call(traffic, request, timeout).await.map_err(|failure| failure.to_error(&peer.member))?
        })
        .await
    }

    /// Watches which server leads. When the replica stops, the last value has no leader and no leader period.
    pub fn leadership(&self) -> watch::Receiver<Leadership> {
        self.server.leadership.subscribe()
    }

    /// The members whose votes count. During a change, these are the voters of both the old and the new
    /// membership.
    pub fn voters(&self) -> BTreeSet<ServerId> {
        self.server.voters()
    }

    /// Transfers this server's leadership to the given voter, or to any that is up to date, without the delay
    /// of a failover. Returns the new leader. Like the next three methods, it fails with [`Error::NotLeader`]
    /// when the caller should ask the new leader.
    pub async fn transfer_leadership(&self, transferee: Option<ServerId>) -> Result<ServerId, Error> {
        self.unless_stopped(self.server.transfer_leadership(transferee)).await
    }

    /// Binds an empty server and adds it as a learner, or records a member's new addresses. A member that has
    /// the same name or peer address, and does not answer, is removed and returned.
    pub async fn add_learner(&self, new_member: Member) -> Result<Option<Member>, Error> {
        self.unless_stopped(self.server.add_learner(new_member)).await
    }

    /// Promotes a learner to a voter if it has caught up. Returns whether it is now a voter.
    pub async fn promote(&self, id: ServerId) -> Result<bool, Error> {
        self.unless_stopped(self.server.promote(id)).await
    }

    /// Removes a member, unless the rest would have no quorum. The member stops when it finds out.
    pub async fn remove_member(&self, id: ServerId) -> Result<(), Error> {
        self.unless_stopped(self.server.remove_member(id)).await
    }

    /// Asks every member for its status. This takes at most a second and needs no quorum.
    pub async fn member_statuses(&self) -> Vec<MemberStatus> {
        let ask = |member: Member| async move {
            let status = self.server.status_of(&member).await.ok();
            let role = status.as_ref().map(|status| status.role);
            let clock_offset_ms = status.as_ref().and_then(PeerStatus::clock_offset_ms);
            MemberStatus { member, role, applied: status.and_then(|status| status.applied), clock_offset_ms }
        };
        join_all(self.members().into_iter().map(ask)).await
    }

    /// Resolves with the cause once a storage error, a panic or an error from the state machine has stopped
    /// the replica. It never resolves after a normal shutdown.
    pub async fn failed(&self) -> String {
        self.server.lifecycle.stopping().await;
        match self.server.lifecycle.fault() {
            Some(cause) => cause.to_owned(),
            None => std::future::pending().await,
        }
    }

    /// Stops the replica. On return, its directory and port are free and its state machine has been dropped.
    pub async fn shutdown(&self) {
        self.server.lifecycle.stop();
        self.server.closed.cancelled().await;
    }

    async fn unless_stopped<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        self.server.lifecycle.unless_stopped(work).await.unwrap_or(Err(Error::Stopped))
    }
}
