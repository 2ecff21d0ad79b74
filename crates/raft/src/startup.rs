//! Starts a replica's tasks, and stops them in order.

use std::sync::Arc;
use std::time::Duration;

use openraft::Raft;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::clock::{Clock, Tracker};
use crate::lifecycle::Lifecycle;
use crate::peer::{Network, Peers};
use crate::queue::{self, Budget};
use crate::rollback::KnownCommit;
use crate::server::Server;
use crate::store::Store;
use crate::{Config, Handler, Leadership, Member, OpenError, StateMachine};
use crate::{compaction, leadership, membership, proposals, reads, service, survey};

/// How long peers get to close their connections when this server stops. A frozen peer never does.
const DISCONNECT_WAIT: Duration = Duration::from_millis(500);

pub async fn start(
    config: Config,
    listener: TcpListener,
    machine: Box<dyn StateMachine>,
    handler: Arc<dyn Handler>,
) -> Result<Arc<Server>, OpenError> {
    let raft_config = Arc::new(config.for_openraft()?);
    let lifecycle = Lifecycle::default();
    let preamble = machine.preamble();
    let store_config = config.clone();
    let store_lifecycle = lifecycle.clone();
    let store = tokio::task::spawn_blocking(move || Store::open(&store_config, machine, &store_lifecycle))
        .await
        // sled panics on some kinds of damage.
        .map_err(|panic| OpenError::damaged(&config.dir, &panic.to_string()))??;

    let identity = store.identity.clone();
    let keys = store.keys.clone();
    let peers = Arc::new(Peers::new(
        identity.clone(),
        keys.clone(),
        config.tls.as_ref(),
        config.election_timeout.start,
    ));
    let known_commit = KnownCommit::default();
    let network =
        Network { peers: peers.clone(), known_commit: known_commit.clone(), lifecycle: lifecycle.clone() };
    let state_machine = store.state_machine.clone();
    let raft = match Raft::new(identity.id, raft_config, network, store.log.clone(), state_machine).await {
        Ok(raft) => raft,
        Err(fatal) => {
            let cause = lifecycle.fault().map_or_else(|| fatal.to_string(), str::to_owned);
            store.close(&lifecycle).await;
            return Err(OpenError::Replay { path: config.dir, cause });
        }
    };
    // Once the main loop has answered, its metrics show what was loaded.
    raft.is_initialized().await.ok();

    let (to_log, writes) = queue::channel();
    let (to_leader, forwards) = queue::channel();
    let (readers, waiting_readers) = mpsc::channel(reads::MAX_WAITING);
    let Config { name, peer_address, client_address, .. } = config.clone();
    let server = Arc::new(Server {
        config,
        me: Member { id: identity.id, name, peer_address, client_address },
        identity,
        keys,
        log: store.log.clone(),
        snapshots: store.snapshots.clone(),
        raft,
        peers,
        clock: Clock::default(),
        known_commit,
        progress: store.state_machine.progress.clone(),
        leadership: watch::Sender::default(),
        leader_contact: watch::Sender::default(),
        general_budget: Budget::default(),
        leader_budget: Budget::default(),
        to_log,
        to_leader,
        readers,
        membership_lock: tokio::sync::Mutex::new(()),
        lifecycle: lifecycle.clone(),
        closed: CancellationToken::new(),
        handler: Mutex::new(Some(handler)),
    });
    if let Some(recorded) = server.member(server.me.id).filter(|recorded| *recorded != server.me) {
        let Member { peer_address, client_address, .. } = recorded;
        tracing::warn!(
            "the cluster still knows this server at {peer_address} and {client_address}; tell it with \
             `allot cluster add {}`",
            server.me.client_address
        );
    }

    let compaction = compaction::run(server.clone());
    lifecycle.spawn("compaction", async { compaction.await.unwrap_or_default() });
    let last_stamp_ms = server.progress.borrow().stamp_ms;
    let tracker = Tracker::new(
        server.clock.clone(),
        server.config.dir.clone(),
        store.saved_time.clone(),
        last_stamp_ms,
        lifecycle.clone(),
    );
    lifecycle.spawn("the survey", survey::run(server.clone(), tracker));
    lifecycle.spawn("the leadership monitor", leadership::monitor(server.clone()));
    lifecycle.spawn("the proposer", proposals::write_batches(server.clone(), writes, preamble));
    lifecycle.spawn("the forwarder", proposals::forward_batches(server.clone(), forwards));
    lifecycle.spawn("the reader", reads::serve_rounds(server.clone(), waiting_readers));
    lifecycle.spawn("the membership watch", membership::watch(server.clone()));
    service::offer_key(&server);
    tokio::spawn(serve_until_stopped(server.clone(), listener, store));
    Ok(server)
}

async fn serve_until_stopped(server: Arc<Server>, listener: TcpListener, store: Store) {
    let _closed = server.closed.clone().drop_guard();
    let mut serving = tokio::spawn(service::serve(server.clone(), listener));
    server.lifecycle.stopping().await;
    server.leadership.send_replace(Leadership::default());
    server.handler.lock().take();
    server.raft.shutdown().await.ok();
    store.close(&server.lifecycle).await;
    // The leadership monitor may have published once more before it ended.
    server.leadership.send_if_modified(|now| std::mem::take(now) != Leadership::default());
    server.peers.disconnect();
    if timeout(DISCONNECT_WAIT, &mut serving).await.is_err() {
        serving.abort();
    }
}
