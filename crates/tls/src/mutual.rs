//! Mutual TLS between servers.

use std::path::Path;

use crate::{Acceptor, Credentials, Error, Trust};

/// Both ends of connections between peers, each of which presents a certificate from the same CA.
#[derive(Clone, Debug)]
pub struct MutualTls {
    pub acceptor: Acceptor,
    pub trust: Trust,
}

impl MutualTls {
    pub fn load(own: &Credentials, ca: &Path) -> Result<Self, Error> {
        Ok(Self { acceptor: Acceptor::for_peers(own, ca)?, trust: Trust::as_peer(own, ca)? })
    }
}
