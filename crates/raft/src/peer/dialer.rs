//! Opens a connection to a peer, on which both ends have proved that they are servers of this cluster.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use allot_tls::{ClusterKey, Connector, Stream, Trust, dial};
use futures_util::future::BoxFuture;
use hyper_util::rt::TokioIo;
use tonic::transport::Uri;
use tower_service::Service;

use crate::ServerId;
use crate::store::Keys;

/// This server's key, the recipient's own, and the one that a simultaneous bootstrap has just given it.
const KEYS_TO_TRY: usize = 3;
const NO_KEY: &str = "it does not have this cluster's key; unless it is on this machine and runs as the same \
    user, it needs a certificate (`peer_ca`) or a copy of cluster.key from this server's directory";

#[derive(Clone)]
pub struct Dialer {
    /// With certificates, the cluster's key is not used.
    pub certificates: Option<Trust>,
    pub keys: Arc<Keys>,
    pub recipient: ServerId,
    /// Whether the connection is for sending the cluster's key.
    pub carries_key: bool,
    pub timeout: Duration,
}

impl Service<Uri> for Dialer {
    type Response = TokioIo<Stream>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<TokioIo<Stream>>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        if let Some(trust) = &self.certificates {
            return Connector { trust: trust.clone(), timeout: self.timeout }.call(url);
        }
        let connecting = tokio::time::timeout(self.timeout, self.clone().connect(url));
        let timed_out = |_| io::Error::new(ErrorKind::TimedOut, "connection timed out");
        Box::pin(async move { connecting.await.map_err(timed_out)?.map(TokioIo::new) })
    }
}

impl Dialer {
    async fn connect(self, url: Uri) -> io::Result<Stream> {
        let mut key = self.keys.current();
        let mut failure = io::Error::other(NO_KEY);
        for _ in 0..KEYS_TO_TRY {
            match key.connect(dial(&url).await?).await {
                Ok(stream) => return Ok(stream),
                Err(error) if error.kind() == ErrorKind::InvalidData => {}
                Err(error) => failure = error,
            }
            match self.recipients_key().await {
                Some(other) if other.pem() != key.pem() => key = other,
                _ => break,
            }
        }
        if !self.keys.has_old_peers() {
            return Err(failure);
        }
        // Two servers from release 0.1 on different machines have no secret in common, so the key has to go by
        // their addresses, on the network that `plain_text` says is trusted. On one machine the kernel is asked.
        let connection = dial(&url).await?;
        let there = connection.peer_addr()?.ip().to_canonical();
        if self.carries_key && (there.is_loopback() || there == connection.local_addr()?.ip().to_canonical())
        {
            return Err(failure);
        }
        Ok(Stream::plain_while(connection, self.keys.has_old_peers.clone()))
    }

    /// A server on this machine that runs as this user, or as root, could read this server's directory anyway.
    async fn recipients_key(&self) -> Option<ClusterKey> {
        let (key, uid) = ClusterKey::of_local_server(self.recipient.0).await.ok()?;
        is_own_user_or_root(uid).then_some(key)
    }
}

pub fn is_own_user_or_root(uid: u32) -> bool {
    uid == 0 || uid == rustix::process::geteuid().as_raw()
}
