//! The client's end of a connection.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use hyper_util::rt::TokioIo;
use rustls::client::WantsClientCert;
use rustls::pki_types::ServerName;
use rustls::{CertificateError, ClientConfig, ConfigBuilder, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tonic::transport::Uri;

use crate::pem::Pem;
use crate::reload::Reloading;
use crate::{Credentials, Error, Stream, provider, socket_owner};

/// The CAs that a client trusts to identify a server. The default is the system's CAs.
#[derive(Clone, Debug, Default)]
pub struct Trust {
    config: Option<Arc<Reloading<ClientConfig>>>,
    server_uid: Option<u32>,
}

impl Trust {
    /// Trusts only the CAs in this PEM file.
    pub fn of(ca: &Path) -> Result<Self, Error> {
        Reloading::new(&[ca], |files| anonymous(files[0].roots()?)).map(Self::with_config)
    }

    /// Makes a connection in plain text on loopback fail unless a process of this user has accepted it.
    pub fn served_by(self, uid: u32) -> Self {
        Self { server_uid: Some(uid), ..self }
    }

    pub fn server_uid(&self) -> Option<u32> {
        self.server_uid
    }

    fn with_config(config: Arc<Reloading<ClientConfig>>) -> Self {
        Self { config: Some(config), server_uid: None }
    }

    pub(crate) fn as_peer(own: &Credentials, ca: &Path) -> Result<Self, Error> {
        let build = |files: &[Pem]| {
            Ok(for_grpc(builder(files[2].roots()?)?.with_client_cert_resolver(files[0].with_key(&files[1])?)))
        };
        Reloading::new(&[&own.cert, &own.key, ca], build).map(Self::with_config)
    }

    fn config(&self) -> Result<Arc<ClientConfig>, Error> {
        static SYSTEM: LazyLock<Result<Arc<ClientConfig>, Error>> = LazyLock::new(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            anonymous(roots).map(Arc::new)
        });
        self.config.as_ref().map_or_else(|| SYSTEM.clone(), |config| Ok(config.current()))
    }
}

pub fn builder(roots: RootCertStore) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>, Error> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots))
}

fn anonymous(roots: RootCertStore) -> Result<ClientConfig, Error> {
    Ok(for_grpc(builder(roots)?.with_no_client_auth()))
}

pub fn for_grpc(mut config: ClientConfig) -> ClientConfig {
    config.alpn_protocols = vec![b"h2".into()];
    config
}

/// Connects for a tonic `Endpoint`, over TLS if its URL starts with `https`. The timeout is here and not on the
/// endpoint, so that tonic reports it as a failure to connect.
#[derive(Clone, Debug)]
pub struct Connector {
    pub trust: Trust,
    pub timeout: Duration,
}

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<Stream>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<TokioIo<Stream>>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        let connecting = tokio::time::timeout(self.timeout, connect(self.trust.clone(), url));
        let timed_out = |_| io::Error::new(ErrorKind::TimedOut, "connection timed out");
        Box::pin(async move { connecting.await.map_err(timed_out)?.map(TokioIo::new) })
    }
}

fn host(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn is_tls(url: &Uri) -> bool {
    url.scheme_str() == Some("https")
}

/// Opens a TCP connection to the URL's host and port.
pub async fn dial(url: &Uri) -> io::Result<TcpStream> {
    let port = url.port_u16().unwrap_or(if is_tls(url) { 443 } else { 80 });
    let connection = TcpStream::connect((host(url), port)).await?;
    connection.set_nodelay(true)?;
    Ok(connection)
}

async fn connect(trust: Trust, url: Uri) -> io::Result<Stream> {
    let connection = dial(&url).await?;
    if !is_tls(&url) {
        if let Some(expected) = trust.server_uid
            && let Some(found) = socket_owner::of_other_end(&connection).await?
            && found != expected
        {
            let message = format!("another user (uid {found}) has this port now, so the token was not sent");
            return Err(io::Error::new(ErrorKind::PermissionDenied, Error(message)));
        }
        return Ok(Stream::plain(connection));
    }
    let name = ServerName::try_from(host(&url).to_owned()).map_err(io::Error::other)?;
    let config = trust.config().map_err(io::Error::other)?;
    TlsConnector::from(config).connect(name, connection).await.map(Stream::new).map_err(explain)
}

fn explain(error: io::Error) -> io::Error {
    use CertificateError::{BadSignature, UnknownIssuer};
    let message = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature)) => {
            "its certificate is not from a trusted authority; `ca` names the file of those that are"
        }
        Some(rustls::Error::InvalidCertificate(reason)) => &format!("its certificate is refused: {reason}"),
        Some(rustls::Error::InvalidMessage(_)) => "it does not speak TLS; plain text is written http://",
        _ => return error,
    };
    io::Error::new(ErrorKind::InvalidData, Error(message.to_owned()))
}

/// Whether connecting again would fail in the same way until somebody changes a setting or a certificate.
pub fn is_permanent(error: &(dyn std::error::Error + 'static)) -> bool {
    std::iter::successors(Some(error), |&error| error.source())
        .filter_map(|cause| cause.downcast_ref::<io::Error>()?.get_ref())
        .any(|cause| cause.is::<Error>())
}
