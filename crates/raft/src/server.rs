//! The state that the tasks of a running replica share.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use openraft::ServerState;
use openraft::async_runtime::WatchReceiver;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::clock::{self, Clock};
use crate::lifecycle::Lifecycle;
use crate::peer::{Peer, Peers};
use crate::queue::{Budget, Queue};
use crate::rollback::KnownCommit;
use crate::status::PeerStatus;
use crate::store::{Identity, Keys, Log, Progress, Snapshots, StateMachineHandle};
use crate::types::{StoredMembership, Types, Vote};
use crate::{Config, Error, Handler, Leadership, MAX_CALL_BYTES, Member, Role, ServerId};

const LEADER_WAIT: Duration = Duration::from_secs(2);

/// When this server last heard from the leader with the highest vote.
#[derive(Clone, Copy)]
pub struct LeaderContact {
    pub vote: Vote,
    pub at: Instant,
}

pub struct Server {
    pub config: Config,
    pub me: Member,
    pub identity: Arc<Identity>,
    pub keys: Arc<Keys>,
    pub log: Log,
    pub snapshots: Arc<Snapshots>,
    pub raft: openraft::Raft<Types, StateMachineHandle>,
    pub peers: Arc<Peers>,
    pub clock: Clock,
    pub known_commit: KnownCommit,
    pub progress: watch::Receiver<Progress>,
    pub leadership: watch::Sender<Leadership>,
    pub leader_contact: watch::Sender<Option<LeaderContact>>,
    /// The budget for proposals that can come through any server.
    pub general_budget: Budget,
    /// The leader's own proposals have a separate budget, so that a flood of others cannot shut them out.
    pub leader_budget: Budget,
    pub to_log: Queue,
    pub to_leader: Queue,
    /// Each reader is sent the read index, or is dropped if the leader did not give one.
    pub readers: mpsc::Sender<oneshot::Sender<u64>>,
    /// This is locked during a membership change, so that the change's checks are still true when it is made.
    pub membership_lock: tokio::sync::Mutex<()>,
    pub lifecycle: Lifecycle,
    /// Cancelled once everything has stopped and the directory is free.
    pub closed: CancellationToken,
    /// This is dropped when the replica stops, because the handler may own a clone of the replica.
    pub handler: Mutex<Option<Arc<dyn Handler>>>,
}

impl Server {
    pub fn membership(&self) -> Arc<StoredMembership> {
        self.raft.metrics().borrow_watched().membership_config.clone()
    }

    /// The members in order of id.
    pub fn members(&self) -> Vec<Member> {
        self.membership().nodes().map(|(&id, info)| info.member(id)).collect()
    }

    pub fn member(&self, id: ServerId) -> Option<Member> {
        Some(self.membership().get_node(&id)?.member(id))
    }

    pub fn peer(&self, id: ServerId) -> Option<Arc<Peer>> {
        Some(self.peers.get(&self.member(id)?))
    }

    pub fn leadership(&self) -> Leadership {
        *self.leadership.borrow()
    }

    /// Resolves once the leadership meets a condition.
    pub async fn wait_for_leadership(&self, is_met: impl FnMut(&Leadership) -> bool) -> Leadership {
        self.leadership.subscribe().wait_for(is_met).await.map(|now| *now).unwrap_or_default()
    }

    pub fn status(&self) -> PeerStatus {
        let state = self.raft.metrics().borrow_watched().state;
        let role = match state {
            ServerState::Leader if self.leadership().leader_period.is_some() => Role::Leader,
            ServerState::Leader | ServerState::Candidate => Role::Candidate,
            ServerState::Follower => Role::Follower,
            ServerState::Learner | ServerState::Shutdown => Role::Learner,
        };
        let members = self.members().iter().map(|member| member.id).collect();
        PeerStatus {
            role,
            applied: self.progress.borrow().published,
            members,
            committed: self.log.vote_and_commit().1,
            wall_clock_ms: Some(clock::wall_clock_ms()),
            cluster_time_ms: self.clock.read().map(|time| time.now_ms),
        }
    }

    /// Answers a call with this server's [`Handler`].
    pub async fn handle(&self, request: Bytes) -> Result<Bytes, Error> {
        let handler = self.handler.lock().clone().ok_or(Error::Stopped)?;
        let reply = handler.handle(request).await.map_err(Error::Refused)?;
        Error::check_size(reply.len(), MAX_CALL_BYTES).map(|()| reply)
    }

    pub fn check_bootstrapped(&self) -> Result<(), Error> {
        ensure!(!self.lifecycle.is_stopping(), Error::Stopped);
        self.identity.cluster().map(drop).ok_or(Error::NotBootstrapped)
    }

    /// How long a request waits for a leader. It is enough for a failover, even with long election timeouts.
    pub fn leader_wait(&self) -> Duration {
        LEADER_WAIT.max(2 * self.config.lease())
    }

    /// Calls `attempt` whenever there is a leader to try, until it returns anything other than
    /// [`Error::NotLeader`].
    pub async fn through_leader<T, F>(&self, attempt: impl Fn(Leadership) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        self.check_bootstrapped()?;
        let deadline = Instant::now() + self.leader_wait();
        while Instant::now() < deadline {
            let led = timeout_at(deadline, self.wait_for_leadership(|now| now.leader.is_some()));
            let Ok(tried) = self.lifecycle.unless_stopped(led).await.ok_or(Error::Stopped)? else { break };
            match attempt(tried).await {
                Err(Error::NotLeader) => {}
                outcome => return outcome,
            }
            // The wait is limited, because a leader can regain its quorum without any change that is visible
            // here.
            timeout(self.config.heartbeat, self.wait_for_leadership(|now| *now != tried)).await.ok();
        }
        Err(if self.members().is_empty() { Error::NotBootstrapped } else { Error::NoLeader })
    }
}
