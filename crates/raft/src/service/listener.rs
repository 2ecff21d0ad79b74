//! The peer port. It accepts connections from callers that prove themselves, and refuses calls that are meant
//! for another server or cluster.

use std::convert::Infallible;
use std::future::ready;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use allot_tls::Stream;
use futures_util::{StreamExt, stream};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tonic::service::interceptor::InterceptedService;
use tonic::{Request, Status};

use super::Service;
use crate::peer::proto::founding_server::FoundingServer;
use crate::peer::proto::peer_server::PeerServer;
use crate::peer::{CLUSTER_KEY, PING_AFTER, PING_TIMEOUT, SERVER_KEY};
use crate::server::Server;
use crate::{ClusterId, ServerId};

pub(super) const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const HANDSHAKES: usize = 512;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);
/// The first byte of a TLS connection. HTTP/2 in plain text starts with another.
const TLS_HANDSHAKE: u8 = 0x16;
/// A server that resumes after a freeze finds many cancelled calls, which HTTP/2's default limit would treat
/// as an attack.
const MAX_ABANDONED_CALLS: usize = 4096;

/// Serves until the replica stops, closes the port at once, and then waits for the peers to disconnect.
pub async fn serve(server: Arc<Server>, listener: TcpListener) {
    let lifecycle = server.lifecycle.clone();
    let connections = stream::unfold((listener, lifecycle.clone()), |(listener, lifecycle)| async {
        let connection = lifecycle.unless_stopped(accept(&listener)).await?;
        Some((connection, (listener, lifecycle)))
    });
    let this = server.clone();
    let connections = connections
        .map(move |connection| secure(this.clone(), connection))
        .buffer_unordered(HANDSHAKES)
        .filter_map(|secured| ready(secured.map(Ok::<_, Infallible>)));
    let service = Arc::new(Service { server: server.clone(), snapshot_slot: Semaphore::new(1) });
    let this = server.clone();
    let bootstrap = InterceptedService::new(FoundingServer::from_arc(service.clone()), move |request| {
        check_recipient(&this, request)
    });
    let peer = InterceptedService::new(PeerServer::from_arc(service), move |request| {
        check_cluster(&server, check_recipient(&server, request)?)
    });
    let served = tonic::transport::Server::builder()
        .http2_keepalive_interval(Some(PING_AFTER))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
        .http2_max_pending_accept_reset_streams(Some(MAX_ABANDONED_CALLS))
        .add_service(bootstrap)
        .add_service(peer)
        // The end of the stream of connections is the shutdown signal.
        .serve_with_incoming_shutdown(connections, std::future::pending());
    if let Err(error) = served.await {
        lifecycle.fail(format_args!("cannot serve peers: {error}"));
    }
}

async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((connection, _)) if connection.set_nodelay(true).is_ok() => return connection,
            Ok(_) => {}
            // The error is usually temporary, such as having no file descriptor left.
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn secure(server: Arc<Server>, connection: TcpStream) -> Option<Stream> {
    let from = connection.peer_addr().ok()?;
    let handshake = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake(&server, connection));
    let note = |cause: &std::io::Error| {
        metrics::counter!("allot_raft_refused_handshakes_total").increment(1);
        tracing::debug!("refused {from} on the peer port: {cause}");
    };
    server.lifecycle.unless_stopped(handshake).await?.ok()?.inspect_err(note).ok()
}

async fn handshake(server: &Server, connection: TcpStream) -> std::io::Result<Stream> {
    if let Some(tls) = &server.config.tls {
        return tls.acceptor.accept(connection).await;
    }
    let mut first = [0];
    if server.keys.has_old_peers() && connection.peek(&mut first).await? > 0 && first != [TLS_HANDSHAKE] {
        return Ok(Stream::plain_while(connection, server.keys.has_old_peers.clone()));
    }
    server.keys.current().accept(connection).await
}

fn named<T: FromStr>(request: &Request<()>, key: &str) -> Option<T> {
    request.metadata().get(key)?.to_str().ok()?.parse().ok()
}

/// A server that has lost its directory has a new id, so this check stops it from voting under its old id.
fn check_recipient(server: &Server, request: Request<()>) -> Result<Request<()>, Status> {
    let crate::Member { name, id, .. } = &server.me;
    ensure!(!server.lifecycle.is_stopping(), Status::failed_precondition("it is stopping"));
    if named::<ServerId>(&request, SERVER_KEY) != Some(*id) {
        return Err(Status::failed_precondition(format!("another server is there: {name}, with id {id}")));
    }
    Ok(request)
}

fn check_cluster(server: &Server, request: Request<()>) -> Result<Request<()>, Status> {
    let cluster =
        server.identity.cluster().ok_or_else(|| Status::failed_precondition("it belongs to no cluster"))?;
    let is_same = named::<ClusterId>(&request, CLUSTER_KEY) == Some(cluster);
    ensure!(is_same, Status::failed_precondition(format!("it belongs to another cluster, {cluster}")));
    Ok(request)
}
