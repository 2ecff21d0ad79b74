//! Connections over TLS, with certificates that are made offline and reloaded while in use.

mod accept;
mod ca;
mod cluster_key;
mod connect;
mod mutual;
mod pem;
mod proof;
mod reload;
mod socket_owner;
mod stream;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use accept::Acceptor;
pub use ca::{CertAndKey, CertificateAuthority};
pub use cluster_key::{ClusterKey, key_socket};
pub use connect::{Connector, Trust, dial, is_permanent};
pub use mutual::MutualTls;
pub use pem::hosts_in;
pub use proof::{Proof, SigningKey};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
pub use socket_owner::is_from_this_user;
pub use stream::Stream;

/// The message is written for the operator, and never quotes a key.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    fn in_file(path: &Path, cause: impl std::fmt::Display) -> Self {
        Self(format!("{}: {cause}", path.display()))
    }
}

impl From<rustls::Error> for Error {
    fn from(error: rustls::Error) -> Self {
        Self(error.to_string())
    }
}

/// The paths of two PEM files: a certificate followed by any intermediates, and its key.
#[derive(Clone, Debug, PartialEq)]
pub struct Credentials {
    pub cert: PathBuf,
    pub key: PathBuf,
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}
