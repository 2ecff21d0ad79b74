//! Keeps every key that a secret needs on a majority of the servers' disks, and in time on all of them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use allot_api::proto::SecretBytes;
use allot_model::Digest;
use allot_raft::ServerId;
use allot_state::{Ciphertext, State};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};

use super::key::Key;
use crate::error::{Error, Result};
use crate::peer_proto::call::Request;
use crate::peer_proto::{SecretKeys, StoreSecretKeys, StoreSecretKeysReply};
use crate::server::Server;
use crate::threads::run_blocking;

/// This is short because an agent's updates may wait for it.
const ASK_TIMEOUT: Duration = Duration::from_secs(1);
const STORE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a server that the majority does not need is waited for. One that is left behind fetches the key itself.
const SLOW_PEER_WAIT: Duration = Duration::from_millis(500);
const CHECK_EVERY: Duration = Duration::from_secs(1);

/// The caller's side.
impl Server {
    /// Returns once a majority of the servers has the key on disk.
    pub async fn encrypt_secret(
        &self,
        state: &State,
        user: &str,
        name: &str,
        value: &[u8],
    ) -> Result<Ciphertext> {
        let in_use = state.secrets().keys_in_use();
        // A key is made only if no server has one, so that an operator's copy of the file stays complete.
        self.find_secret_keys(&in_use).await?;
        self.ask_for_keys(|| !self.secret_keys.all().is_empty()).await?;
        let known = self.known_keys(&in_use);
        let key = match known.first() {
            Some(key) => key.clone(),
            None => self.secret_keys.oldest_or_new().map_err(Error::internal)?,
        };
        // While some secret lacks its key, an operator is likely to copy an older file over this one.
        let with_spare = known.len() < in_use.len();
        self.store_keys_on(&self.replica.voters(), std::slice::from_ref(&key), with_spare).await?;
        key.encrypt(user, name, value).map_err(|_| Error::internal("cannot encrypt the secret"))
    }

    /// Fetches those of the keys that this server lacks. If it still lacks one after this succeeds, so does a
    /// majority, and the key is taken to be lost.
    pub async fn find_secret_keys(&self, ids: &BTreeSet<Digest>) -> Result<()> {
        self.ask_for_keys(|| ids.iter().all(|id| self.secret_keys.has(*id))).await
    }

    /// Puts the keys that are in use on a majority of `servers`, before a change of membership relies on them.
    pub async fn give_secret_keys_to(&self, servers: &BTreeSet<ServerId>) -> Result<()> {
        let in_use = self.state().secrets().keys_in_use();
        self.find_secret_keys(&in_use).await?;
        let keys = self.known_keys(&in_use);
        if keys.is_empty() || servers.is_empty() {
            return Ok(());
        }
        self.store_keys_on(servers, &keys, false).await
    }

    fn known_keys(&self, ids: &BTreeSet<Digest>) -> Vec<Key> {
        ids.iter().filter_map(|id| self.secret_keys.get(*id)).collect()
    }

    /// Asks every member, this one included, until `is_enough`. Fails if it is not, and no majority has answered.
    async fn ask_for_keys(&self, is_enough: impl Fn() -> bool) -> Result<()> {
        if is_enough() {
            return Ok(());
        }
        let voters = self.replica.voters();
        let mut asking = FuturesUnordered::new();
        for member in self.replica.members() {
            let id = member.id;
            asking.push(async move {
                (id, self.call::<SecretKeys>(id, Request::GetSecretKeys(()), ASK_TIMEOUT).await)
            });
        }
        let mut answers = 0;
        while let Some((member, reply)) = asking.next().await {
            let Ok(keys) = reply.and_then(|reply| decode(&reply.keys)) else { continue };
            self.secret_keys.remember(keys);
            if is_enough() {
                return Ok(());
            }
            answers += usize::from(voters.contains(&member));
        }
        if answers * 2 > voters.len() {
            return Ok(());
        }
        Err(Error::unavailable("this server lacks the secrets' key, and too few others answer"))
    }

    async fn store_keys_on(
        &self,
        servers: &BTreeSet<ServerId>,
        keys: &[Key],
        with_spare: bool,
    ) -> Result<()> {
        let request = StoreSecretKeys { keys: encode(keys), with_spare };
        let mut storing = FuturesUnordered::new();
        for &server in servers {
            let request = Request::StoreSecretKeys(request.clone());
            storing.push(self.call::<StoreSecretKeysReply>(server, request, STORE_TIMEOUT));
        }
        let mut stored = 0;
        let mut failures = Vec::new();
        while let Some(reply) = storing.next().await {
            match reply.map(|reply| reply.failure) {
                Ok(None) => stored += 1,
                Ok(Some(failure)) => failures.push(failure),
                Err(_) => {}
            }
            if stored * 2 > servers.len() {
                let _ = timeout(SLOW_PEER_WAIT, storing.count()).await;
                return Ok(());
            }
        }
        Err(match failures.first() {
            // No retry helps until an operator has mended the files.
            Some(cause) if failures.len() * 2 >= servers.len() => Error::failed_precondition(cause),
            _ => Error::unavailable("too few servers have stored the secrets' key"),
        })
    }
}

/// The recipient's side.
impl Server {
    pub async fn handle_get_secret_keys(&self) -> SecretKeys {
        let file = self.secret_keys.clone();
        // An operator may have just put a file in place. `keep_keys` reports one that cannot be read.
        let _ = run_blocking(move || file.load()).await;
        SecretKeys { keys: encode(&self.secret_keys.all()) }
    }

    pub async fn handle_store_secret_keys(&self, request: StoreSecretKeys) -> Result<StoreSecretKeysReply> {
        let keys = decode(&request.keys)?;
        let file = self.secret_keys.clone();
        let saved = run_blocking(move || file.save(&keys, request.with_spare)).await?;
        let failure = saved.err().map(|error| format!("server {}: {error:#}", self.config.name));
        Ok(StoreSecretKeysReply { failure })
    }
}

/// Fetches the keys that this server lacks, and writes back those that have gone from its file.
pub async fn keep_keys(server: Arc<Server>) {
    let mut reported = None;
    loop {
        sleep(CHECK_EVERY).await;
        let trouble = repair(&server).await.err().map(|error| format!("{error:#}"));
        if let Some(trouble) = trouble.as_ref().filter(|_| trouble != reported) {
            tracing::warn!("{trouble}");
        }
        reported = trouble;
    }
}

async fn repair(server: &Server) -> anyhow::Result<()> {
    let in_use = server.state().secrets().keys_in_use();
    if in_use.is_empty() {
        return Ok(());
    }
    let found = server.find_secret_keys(&in_use).await;
    let keys = server.known_keys(&in_use);
    let is_complete = keys.len() == in_use.len();
    let file = server.secret_keys.clone();
    let save = move || {
        file.load().and_then(|()| if file.contains(&keys) { Ok(()) } else { file.save(&keys, false) })
    };
    run_blocking(save).await??;
    found?;
    anyhow::ensure!(
        is_complete,
        "some secrets are unavailable, since no server has their key; see `allot secret ls --all`, and put the \
         old secrets_key file in place"
    );
    Ok(())
}

fn encode(keys: &[Key]) -> Vec<SecretBytes> {
    keys.iter().map(|key| SecretBytes::from(&key.bytes[..])).collect()
}

fn decode(keys: &[SecretBytes]) -> Result<Vec<Key>> {
    let keys = keys.iter().map(|key| key.data[..].try_into().map(Key::new));
    keys.collect::<Result<_, _>>().map_err(|_| Error::invalid_argument("a key must be 32 bytes"))
}
