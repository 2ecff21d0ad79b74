//! Accepts the client port's connections, limits their number, does their TLS handshakes, and closes idle
//! ones.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allot_model::limits;
use allot_tls::{Acceptor, Stream};
use axum::Router;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use crate::readiness::Phase;
use crate::server::Server;

/// A connection is closed unless its first request arrives within this time.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// A client that has gone, or that reads nothing, loses its connection after the sum of these two times.
const PING_AFTER: Duration = Duration::from_secs(20);
const PING_TIMEOUT: Duration = Duration::from_secs(20);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// This many file descriptors are left for the log, blobs and peers.
const SPARE_FILES: u64 = 1024;
const WARN_EVERY: Duration = Duration::from_secs(60);
/// The first byte of a TLS connection. No request in plain text starts with this byte.
const TLS_HANDSHAKE: u8 = 0x16;

/// The routes that are served in plain text, and the routes that are served over TLS.
pub struct Port {
    pub plain: Router,
    pub secure: Option<(Acceptor, Router)>,
}

impl Port {
    /// Returns once the shutdown has closed the port and every connection.
    pub async fn serve(self, listener: TcpListener, server: &Arc<Server>) {
        let port = Arc::new(self);
        let most = connection_limit();
        let permits = Arc::new(Semaphore::new(most));
        let mut connections = JoinSet::new();
        let mut next_warning = Instant::now();
        loop {
            let accepted = tokio::select! {
                biased;
                () = server.readiness.reaches(Phase::ClosingConnections) => break,
                Some(_) = connections.join_next() => continue,
                accepted = listener.accept() => accepted,
            };
            match (accepted, permits.clone().try_acquire_owned()) {
                (Ok((connection, _)), Ok(permit)) => {
                    let port = port.clone();
                    let server = server.clone();
                    connections
                        .spawn(async move { (port.serve_connection(connection, &server).await, permit) });
                }
                (Ok(_), Err(_)) if Instant::now() >= next_warning => {
                    next_warning = Instant::now() + WARN_EVERY;
                    tracing::warn!("closing new connections, at the limit of {most}");
                }
                (Ok(_), Err(_)) => {}
                // The cause is temporary, such as having no file descriptor left.
                (Err(_), _) => sleep(ACCEPT_PAUSE).await,
            }
        }
        drop(listener);
        while connections.join_next().await.is_some() {}
    }

    async fn serve_connection(&self, connection: TcpStream, server: &Server) -> Option<()> {
        let deadline = Instant::now() + FIRST_REQUEST_TIMEOUT;
        let opened = timeout_at(deadline, self.open(connection)).await.ok()?;
        let (stream, router) =
            opened.inspect_err(|error| tracing::debug!("a connection failed: {error}")).ok()?;

        let router = TowerToHyperService::new(router.clone());
        let is_used = AtomicBool::new(false);
        let service = service_fn(|request| {
            is_used.store(true, Relaxed);
            router.call(request)
        });
        let builder = builder();
        let mut serving = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
        let unused = async {
            sleep_until(deadline).await;
            (!is_used.load(Relaxed)).then_some(())
        };
        tokio::select! {
            ended = &mut serving => return ended.ok(),
            Some(()) = unused => return None,
            () = server.readiness.reaches(Phase::ClosingConnections) => serving.as_mut().graceful_shutdown(),
        }
        serving.await.ok()
    }

    async fn open(&self, connection: TcpStream) -> std::io::Result<(Stream, &Router)> {
        // Without this, small replies wait for the peer's delayed acknowledgement.
        connection.set_nodelay(true)?;
        let mut first = [0];
        match &self.secure {
            Some((tls, router)) if connection.peek(&mut first).await? > 0 && first == [TLS_HANDSHAKE] => {
                // The handshake is boxed, or every connection would keep the memory that a handshake needs.
                Ok((Box::pin(tls.accept(connection)).await?, router))
            }
            _ => Ok((Stream::plain(connection), &self.plain)),
        }
    }
}

fn builder() -> Builder<TokioExecutor> {
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(FIRST_REQUEST_TIMEOUT)
        .max_buf_size(64 << 10);
    builder
        .http2()
        .timer(TokioTimer::new())
        .max_concurrent_streams(limits::CALLS_PER_CONNECTION)
        .keep_alive_interval(PING_AFTER)
        .keep_alive_timeout(PING_TIMEOUT);
    builder
}

/// Raises the limit on open files as far as it goes, and returns how many connections fit in it. Clients must
/// not use up the file descriptors that the log needs.
fn connection_limit() -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (files - SPARE_FILES.min(files / 2)).min(limits::CONNECTIONS as u64) as usize
}
