//! The server's end of a connection.

use std::io;
use std::path::Path;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::SingleCertAndKey;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use crate::pem::Pem;
use crate::reload::Reloading;
use crate::{Credentials, Error, Stream, provider};

#[derive(Clone, Debug)]
pub struct Acceptor(Arc<Reloading<ServerConfig>>);

impl Acceptor {
    /// Accepts any client, without asking for a certificate.
    pub fn load(own: &Credentials) -> Result<Self, Error> {
        let build =
            |files: &[Pem]| configure(files[0].with_key(&files[1])?, WebPkiClientVerifier::no_client_auth());
        Reloading::new(&[&own.cert, &own.key], build).map(Self)
    }

    pub(crate) fn for_peers(own: &Credentials, ca: &Path) -> Result<Self, Error> {
        let build = |files: &[Pem]| {
            let verifier =
                WebPkiClientVerifier::builder_with_provider(files[2].roots()?.into(), provider()).build();
            let verifier = verifier.map_err(|error| Error::in_file(&files[2].path, error))?;
            configure(files[0].with_key(&files[1])?, verifier)
        };
        Reloading::new(&[&own.cert, &own.key, ca], build).map(Self)
    }

    /// Waits for as long as the client does, so the caller must set a timeout.
    pub async fn accept(&self, connection: TcpStream) -> io::Result<Stream> {
        TlsAcceptor::from(self.0.current()).accept(connection).await.map(Stream::new)
    }
}

pub fn configure(
    own: Arc<SingleCertAndKey>,
    clients: Arc<dyn ClientCertVerifier>,
) -> Result<ServerConfig, Error> {
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let mut config = builder.with_client_cert_verifier(clients).with_cert_resolver(own);
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    // A resumed session skips the check of certificates, and connections are long-lived anyway.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(config)
}
