//! What the tasks of a running replica share, and how they start and stop.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use openraft::ServerState;
use openraft::async_runtime::WatchReceiver;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::consensus::Raft;
use crate::leadership::{self, Heard, until};
use crate::lifecycle::Lifecycle;
use crate::membership::{self, Standing};
use crate::peer::{self, Network, Peer, Peers};
use crate::proposals::{self, Proposals};
use crate::reads::{self, Reader};
use crate::store::{Identity, Progress, Snapshots, Store, lock};
use crate::{
    Config, Error, Handler, Leadership, MAX_CALL_BYTES, Machine, Member, OpenError, Role, ServerId,
    compaction,
};

const LEADER_WAIT: Duration = Duration::from_secs(2);
/// How long peers get to hang up when this server stops. A frozen one never does.
const HANG_UP_WAIT: Duration = Duration::from_millis(500);

pub struct Server {
    pub config: Config,
    pub me: Member,
    pub identity: Arc<Identity>,
    pub snapshots: Arc<Snapshots>,
    pub raft: Raft,
    pub peers: Arc<Peers>,
    pub progress: watch::Receiver<Progress>,
    pub leadership: watch::Sender<Leadership>,
    pub heard: watch::Sender<Option<Heard>>,
    pub proposals: Proposals,
    pub readers: mpsc::Sender<Reader>,
    /// Held for a change of the members, so that its checks still stand when it is made.
    pub reshaping: tokio::sync::Mutex<()>,
    pub lifecycle: Lifecycle,
    /// Cancelled once everything has stopped and the directory is free.
    pub closed: CancellationToken,
    /// Let go of on stopping, since it may well hold the replica.
    handler: Mutex<Option<Arc<dyn Handler>>>,
}

impl Server {
    pub async fn start(
        config: Config,
        listener: TcpListener,
        machine: Box<dyn Machine>,
        handler: Arc<dyn Handler>,
    ) -> Result<Arc<Self>, OpenError> {
        let tuning = Arc::new(config.for_openraft()?);
        let lifecycle = Lifecycle::default();
        let opening = (config.clone(), lifecycle.clone());
        let store = tokio::task::spawn_blocking(move || Store::open(&opening.0, machine, &opening.1))
            .await
            // sled panics on some kinds of damage.
            .map_err(|panic| OpenError::damaged(&config.dir, &panic.to_string()))??;

        let identity = store.identity.clone();
        let peers =
            Arc::new(Peers::new(identity.clone(), config.tls.as_ref(), config.election_timeout.start));
        let network = Network::new(peers.clone(), lifecycle.clone());
        let raft =
            match Raft::new(identity.id, tuning, network, store.log.clone(), store.state_machine()).await {
                Ok(raft) => raft,
                Err(fatal) => {
                    let cause = lifecycle.fault().map_or_else(|| fatal.to_string(), str::to_owned);
                    store.close(&lifecycle).await;
                    return Err(OpenError::Replay { path: config.dir, cause });
                }
            };
        // Once the main loop has answered, its metrics show what was loaded.
        raft.is_initialized().await.ok();

        let (proposals, writes, forwards) = Proposals::new();
        let (readers, waiting_readers) = mpsc::channel(reads::MAX_WAITING);
        let Config { name, peer_address, client_address, .. } = config.clone();
        let server = Arc::new(Self {
            config,
            me: Member { id: identity.id, name, peer_address, client_address },
            identity,
            snapshots: store.snapshots.clone(),
            raft,
            peers,
            progress: store.state_machine().progress(),
            leadership: watch::Sender::default(),
            heard: watch::Sender::default(),
            proposals,
            readers,
            reshaping: tokio::sync::Mutex::new(()),
            lifecycle: lifecycle.clone(),
            closed: CancellationToken::new(),
            handler: Mutex::new(Some(handler)),
        });
        server.warn_if_moved();

        let compaction =
            compaction::run(server.raft.clone(), server.progress.clone(), server.config.snapshot_after_bytes);
        lifecycle.spawn("compaction", async { compaction.await.unwrap_or_default() });
        lifecycle.spawn("the leadership monitor", leadership::monitor(server.clone()));
        lifecycle.spawn("the proposer", proposals::write_batches(server.clone(), writes));
        lifecycle.spawn("the forwarder", proposals::forward_batches(server.clone(), forwards));
        lifecycle.spawn("the reader", reads::serve_rounds(server.clone(), waiting_readers));
        lifecycle.spawn("the membership watch", membership::watch(server.clone()));
        tokio::spawn(server.clone().serve_until_stopped(listener, store));
        Ok(server)
    }

    async fn serve_until_stopped(self: Arc<Self>, listener: TcpListener, store: Store) {
        let _closed = self.closed.clone().drop_guard();
        let mut serving = tokio::spawn(peer::serve(self.clone(), listener));
        self.lifecycle.stopping().await;
        self.leadership.send_replace(Leadership::default());
        lock(&self.handler).take();
        self.raft.shutdown().await.ok();
        store.close(&self.lifecycle).await;
        // The monitor may have had one more word before it ended.
        self.leadership.send_if_modified(|now| std::mem::take(now) != Leadership::default());
        self.peers.disconnect();
        if timeout(HANG_UP_WAIT, &mut serving).await.is_err() {
            serving.abort();
        }
    }

    fn warn_if_moved(&self) {
        if let Some(Member { peer_address, client_address, .. }) =
            self.member(self.me.id).filter(|recorded| *recorded != self.me)
        {
            tracing::warn!(
                "the cluster still knows this server at {peer_address} and {client_address}; tell it with \
                 `allot cluster add {}`",
                self.me.client_address
            );
        }
    }

    /// In the order of their ids.
    pub fn members(&self) -> Vec<Member> {
        let membership = self.raft.metrics().borrow_watched().membership_config.clone();
        membership.nodes().map(|(&id, contact)| contact.member(id)).collect()
    }

    pub fn member(&self, id: ServerId) -> Option<Member> {
        Some(self.raft.metrics().borrow_watched().membership_config.get_node(&id)?.member(id))
    }

    pub fn peer(&self, id: ServerId) -> Option<Arc<Peer>> {
        Some(self.peers.get(&self.member(id)?))
    }

    pub fn leadership(&self) -> Leadership {
        *self.leadership.borrow()
    }

    pub fn standing(&self) -> Standing {
        let state = self.raft.metrics().borrow_watched().state;
        let role = match state {
            ServerState::Leader if self.leadership().leader_period.is_some() => Role::Leader,
            ServerState::Leader | ServerState::Candidate => Role::Candidate,
            ServerState::Follower => Role::Follower,
            ServerState::Learner | ServerState::Shutdown => Role::Learner,
        };
        let members = self.members().iter().map(|member| member.id).collect();
        Standing { role, applied: self.progress.borrow().published, members }
    }

    /// Answers a call with this server's [`Handler`].
    pub async fn handle(&self, request: Bytes) -> Result<Bytes, Error> {
        let handler = lock(&self.handler).clone().ok_or(Error::Stopped)?;
        let reply = handler.handle(request).await.map_err(Error::Refused)?;
        Error::check_size(reply.len(), MAX_CALL_BYTES).map(|()| reply)
    }

    pub fn check_founded(&self) -> Result<(), Error> {
        if self.lifecycle.is_stopping() {
            return Err(Error::Stopped);
        }
        self.identity.cluster().map(drop).ok_or(Error::NotBootstrapped)
    }

    /// How long a request waits for a leader: enough for a failover, also where those are configured to be slow.
    pub fn patience(&self) -> Duration {
        LEADER_WAIT.max(2 * self.config.lease())
    }

    /// Makes an attempt whenever there is a leader to try, until one ends in anything but [`Error::NotLeader`].
    pub async fn through_leader<T, F>(&self, attempt: impl Fn(Leadership) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        self.check_founded()?;
        let deadline = Instant::now() + self.patience();
        while Instant::now() < deadline {
            let led = timeout_at(deadline, until(&self.leadership, |now| now.leader.is_some()));
            let Ok(tried) = self.lifecycle.unless_stopped(led).await.ok_or(Error::Stopped)? else { break };
            match attempt(tried).await {
                Err(Error::NotLeader) => {}
                outcome => return outcome,
            }
            // A leader can regain its quorum with no change to be seen from here, hence the limit.
            timeout(self.config.heartbeat, until(&self.leadership, |now| *now != tried)).await.ok();
        }
        Err(if self.members().is_empty() { Error::NotBootstrapped } else { Error::NoLeader })
    }

    /// Followers learn of a new leader half a round trip before its spell begins. This bridges that gap.
    pub async fn await_spell(&self) {
        if self.raft.is_leader() {
            timeout(self.config.heartbeat, until(&self.leadership, |now| now.leader_period.is_some()))
                .await
                .ok();
        }
    }
}
