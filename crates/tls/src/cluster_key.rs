//! The key by which servers that have no certificates know each other.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rcgen::{CertificateParams, KeyPair};
use rustls::pki_types::{PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{Error, SigningKey, Stream, accept, connect, provider};

/// The name in the certificate, which is the same on every server.
const NAME: &str = "server.allot.invalid";
const KEY_BYTES: u64 = 16 << 10;
const LOCAL_TIMEOUT: Duration = Duration::from_secs(3);

/// A private key that all the servers of a cluster have. Each signs a certificate for itself with the key, and
/// trusts only that certificate. A TLS handshake then succeeds only if both ends have the key, never sends it, and
/// is of no use on another connection.
#[derive(Clone)]
pub struct ClusterKey {
    pem: Arc<str>,
    der: Arc<[u8]>,
    signing_key: SigningKey,
    server: Arc<ServerConfig>,
    client: Arc<ClientConfig>,
}

/// The abstract Unix socket on which the server with this id gives its key to its own user and to root. Unlike a
/// port on loopback, it is never reached through a load balancer, so the kernel names the real caller.
pub fn key_socket(server: u64) -> String {
    format!("\0allot-server-{server:016x}")
}

impl ClusterKey {
    pub fn generate() -> Result<Self, Error> {
        Self::from_pem(&KeyPair::generate()?.serialize_pem())
    }

    pub fn from_pem(pem: &str) -> Result<Self, Error> {
        let pair = KeyPair::from_pem(pem).map_err(|_| Error("not a private key in PEM".into()))?;
        let mut params = CertificateParams::new([NAME.to_owned()])?;
        // Servers must reach each other whatever their clocks show.
        params.not_before = rcgen::date_time_ymd(1970, 1, 1);
        let cert = params.self_signed(&pair)?.der().clone();
        let secret = PrivateKeyDer::try_from(pair.serialize_der()).map_err(|cause| Error(cause.into()))?;
        let certified = CertifiedKey::from_der(vec![cert.clone()], secret, &provider())?;
        let signing_key = SigningKey(certified.key.clone());
        let own = Arc::new(SingleCertAndKey::from(certified));

        let mut roots = RootCertStore::empty();
        roots.add(cert)?;
        let clients = WebPkiClientVerifier::builder_with_provider(roots.clone().into(), provider()).build();
        let server = accept::configure(own.clone(), clients.map_err(|cause| Error(cause.to_string()))?)?;
        let client = connect::for_grpc(connect::builder(roots)?.with_client_cert_resolver(own));
        let der = pair.serialize_der().into();
        Ok(Self { pem: pem.into(), der, signing_key, server: server.into(), client: client.into() })
    }

    /// Asks a server on this machine for its key. Also returns the user who answered, which may be anyone if that
    /// server is not running.
    pub async fn of_local_server(server: u64) -> io::Result<(Self, u32)> {
        let ask = async {
            let socket = UnixStream::connect(key_socket(server)).await?;
            let uid = socket.peer_cred()?.uid();
            let mut pem = String::new();
            socket.take(KEY_BYTES).read_to_string(&mut pem).await?;
            Self::from_pem(&pem).map(|key| (key, uid)).map_err(io::Error::other)
        };
        tokio::time::timeout(LOCAL_TIMEOUT, ask).await?
    }

    pub fn pem(&self) -> &str {
        &self.pem
    }

    /// The key's bytes, from which to derive other keys. Unlike the PEM, they do not depend on how a file was copied.
    pub fn secret(&self) -> &Arc<[u8]> {
        &self.der
    }

    pub fn signing_key(&self) -> &SigningKey {
        &self.signing_key
    }

    /// Waits for as long as the other end does, so the caller must set a timeout.
    pub async fn accept(&self, connection: TcpStream) -> io::Result<Stream> {
        TlsAcceptor::from(self.server.clone()).accept(connection).await.map(Stream::new)
    }

    /// Waits for as long as the other end does, so the caller must set a timeout.
    pub async fn connect(&self, connection: TcpStream) -> io::Result<Stream> {
        let name = ServerName::try_from(NAME).map_err(io::Error::other)?;
        TlsConnector::from(self.client.clone()).connect(name, connection).await.map(Stream::new)
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    async fn handshake(client: &ClusterKey, server: &ClusterKey) -> [bool; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let connection = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (accepted, _) = listener.accept().await.unwrap();
        let (connected, accepted) = tokio::join!(client.connect(connection), server.accept(accepted));
        [connected.is_ok(), accepted.is_ok()]
    }

    #[tokio::test]
    async fn both_ends_need_the_key() {
        let key = ClusterKey::generate().unwrap();
        let other = ClusterKey::generate().unwrap();
        assert_eq!(handshake(&key, &ClusterKey::from_pem(key.pem()).unwrap()).await, [true, true]);
        assert_eq!(handshake(&other, &key).await, [false, false]);
        let copy = ClusterKey::from_pem(&format!("{}\n", key.pem().replace('\n', "\r\n"))).unwrap();
        assert!(copy.secret() == key.secret() && other.secret() != key.secret());
        assert!(ClusterKey::from_pem("a password").is_err());
    }
}
