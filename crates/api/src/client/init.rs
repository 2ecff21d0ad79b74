//! Bootstraps a cluster. No token exists yet, so the caller proves its right with a key.

use allot_model::{Invalid, TokenHash};
use allot_tls::{ClusterKey, Proof, SigningKey};

use super::failover::{Kind, call};
use super::{Client, Result};
use crate::proto::{self, InitRequest};

impl InitRequest {
    /// What a proof signs. It has the servers' random ids and the token's hash, so the proof serves for no other
    /// cluster and no other admin.
    pub fn signed_message(&self) -> Vec<u8> {
        let mut message = b"allot.v1.Allot/Init".to_vec();
        let mut append = |field: &[u8]| {
            message.extend((field.len() as u64).to_be_bytes());
            message.extend(field);
        };
        append(&self.token_sha256);
        append(self.user.as_bytes());
        for server in &self.servers {
            append(&server.id.to_be_bytes());
            for field in [&server.name, &server.address, &server.peer_address] {
                append(field.as_bytes());
            }
        }
        message
    }
}

impl Client {
    /// Bootstraps a cluster of this client's servers, and returns its id. `user` becomes the first admin, and
    /// `token`, from [`new_token`](super::new_token), becomes that admin's token. The call can safely be repeated
    /// with the same token. The first server must be on loopback, and this process must be its user's or root's.
    pub async fn init(&self, user: &str, token: &str) -> Result<String> {
        self.init_with_key(user, token, None).await
    }

    /// Like [`Self::init`], for a first server that may be anywhere. `key` is the private key of its certificate,
    /// that of the CA which issued the certificate, or its `cluster.key`.
    pub async fn init_with_key(&self, user: &str, token: &str, key: Option<&SigningKey>) -> Result<String> {
        allot_model::check_identifier("user", user)?;
        let mut request = InitRequest {
            servers: self.identify().await?.into_iter().map(Into::into).collect(),
            token_sha256: TokenHash::of(token).0.into(),
            user: user.to_owned(),
            proofs: Vec::new(),
        };
        let local_key = match request.servers.first().filter(|_| self.servers[0].is_on_loopback()) {
            Some(first) => ClusterKey::of_local_server(first.id).await.ok().map(|(key, _)| key),
            None => None,
        };
        let message = request.signed_message();
        for key in key.into_iter().chain(local_key.as_ref().map(ClusterKey::signing_key)) {
            let Proof { public_key, signature } =
                key.sign(&message).map_err(|error| Invalid(error.to_string()))?;
            request.proofs.push(proto::KeyProof { public_key, signature });
        }
        let first = self.pinned_to(0);
        Ok(call!(first, Kind::Change, init, request).await?.cluster)
    }
}
