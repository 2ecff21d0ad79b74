//! Starts a server, and runs it until it is told to stop or fails.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use allot_raft::{OpenError, Replica};
use allot_scheduler::supervise;
use allot_tls::{Acceptor, MutualTls};
use anyhow::{Context, anyhow, bail};
use futures_util::FutureExt;
use tokio::net::TcpListener;

use crate::blob_store::BlobStore;
use crate::peers::PeerHandler;
use crate::server::Server;
use crate::service::login::provider_of;
use crate::state_machine::StateMachine;
use crate::threads::DedicatedThread;
use crate::{
    Config, agents, archive, cache, client_port, consistency, estimates, history, leadership, metrics,
    previous_release, secrets, version,
};

/// Closing has a time limit, because a log that has failed may never close.
const CLOSE_WAIT: Duration = Duration::from_secs(5);

/// Runs a server. `stop` resolves at each request to stop: the first starts a graceful shutdown, and a second
/// cuts it short.
pub async fn run(config: Config, mut stop: impl AsyncFnMut()) -> anyhow::Result<()> {
    config.check()?;
    let oidc = provider_of(&config)?;
    let metrics = metrics::install()?;
    let tls = config.credentials.as_ref().map(Acceptor::load).transpose()?;
    let clients = bind(config.listen).await?;
    let peers = bind(config.peer_listen).await?;
    let log_config = log_config(&config, clients.local_addr()?, peers.local_addr()?)?;
    let (machine, states, events) = StateMachine::new();
    let checks = machine.consistency_checks.clone();
    let counts = machine.counts.clone();
    let handler = Arc::new(PeerHandler::default());
    let raft = DedicatedThread::start("raft")?;
    let scheduler = DedicatedThread::start("scheduler")?;
    let peers = peers.into_std()?;
    let raft_handler = handler.clone();
    let opening = async move {
        Replica::open(log_config, TcpListener::from_std(peers)?, Box::new(machine), raft_handler)
            .await
            .map_err(advise)
    };
    let replica = raft.handle.spawn(opening).await??;
    // The blob store opens after the log, because the log's lock proves that no other server uses the
    // directory.
    let blob_store = BlobStore::open(&config)?;
    let server = Server::new(config, replica.clone(), states, events, checks, counts, blob_store);
    let server = Arc::new(Server { oidc, ..server });
    server.secret_keys.load()?;
    handler.serve(&server);

    tracing::info!(name = server.config.name, address = replica.me().client_address, "listening");
    if replica.cluster().is_none() {
        tracing::info!(
            "this server is in no cluster yet; create one with `allot cluster init`, or join one with `allot cluster add`"
        );
    }
    let mut tasks = tokio::task::JoinSet::new();
    tasks.spawn_on(leadership::schedule_while_leading(server.clone()), &scheduler.handle);
    tasks.spawn_on(server.readiness.clone().track(), &raft.handle);
    tasks.spawn(agents::wake_sessions(server.clone()));
    tasks.spawn(agents::relay_heartbeats(server.clone()));
    tasks.spawn_on(agents::relay_exits(server.clone()), &raft.handle);
    tasks.spawn(version::raise_while_leading(server.clone()));
    tasks.spawn(previous_release::require_proof_once_upgraded(server.clone()));
    tasks.spawn(consistency::propose_while_leading(server.clone()));
    tasks.spawn(agents::relay_renewals(server.clone()));
    tasks.spawn(supervise(|| cache::CacheActor, server.clone()).map(|never| match never {}));
    tasks.spawn(estimates::make_when_asked(server.clone()));
    tasks.spawn(secrets::keep_keys(server.clone()));
    tasks.spawn(cache::measure_capacity(server.clone()));
    tasks.spawn(cache::move_while_leading(server.clone()));
    tasks.spawn(archive::archive_while_leading(server.clone()));
    tasks.spawn(history::record(server.history.clone(), server.states.clone(), replica.clock().clone()));
    let routes = client_port::routes(&server, metrics.clone())?;
    let serving = client_port::serve(server.clone(), clients, tls, routes, metrics);
    // The listener ends during a graceful shutdown, which must not be taken for a failure.
    tasks.spawn(serving.then(|()| std::future::pending()));
    let stopped = async {
        stop().await;
        tokio::select! {
            () = server.shut_down() => {}
            () = stop() => {}
        }
    };
    let outcome = tokio::select! {
        () = stopped => Ok(()),
        cause = replica.failed() => Err(anyhow!(cause)),
        cause = consistency::compare_with_peers(&server) => Err(cause),
        cause = cache::missing_store_setting(&server) => Err(cause),
        ended = tasks.join_next() => Err(anyhow!("a part of the server stopped: {ended:?}")),
    };
    tasks.shutdown().await;
    let _ = tokio::time::timeout(CLOSE_WAIT, replica.shutdown()).await;
    outcome
}

fn advise(error: OpenError) -> anyhow::Error {
    match error {
        OpenError::Damaged { .. } | OpenError::Hole { .. } => anyhow!(
            "{error}; if a majority of the servers is healthy, start this one with an empty directory and run \
             `allot cluster add`"
        ),
        other => other.into(),
    }
}

async fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    match TcpListener::bind(address).await {
        Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {
            bail!("cannot listen on {address}: port {} is already in use", address.port())
        }
        result => result.with_context(|| format!("cannot listen on {address}")),
    }
}

fn log_config(config: &Config, clients: SocketAddr, peers: SocketAddr) -> anyhow::Result<allot_raft::Config> {
    let peer_address = config.peer_advertise.clone().unwrap_or_else(|| peers.to_string());
    let scheme = if config.credentials.is_some() { "https" } else { "http" };
    let client_address = config.advertise.clone().unwrap_or_else(|| format!("{scheme}://{clients}"));
    Ok(allot_raft::Config {
        cluster: config.cluster.as_deref().map(str::parse).transpose().context("cluster")?,
        tls: config.peer_tls().map(|(own, ca)| MutualTls::load(own, ca)).transpose()?,
        snapshot_after_bytes: config.snapshot_after_bytes,
        ..allot_raft::Config::new(config.dir.clone(), config.name.clone(), peer_address, client_address)
    })
}
