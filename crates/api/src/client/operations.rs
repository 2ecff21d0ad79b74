//! Calls that change, check, back up and restore the cluster. All are for admins.

use std::time::Duration;

use allot_model::limits::RESTORE_PIECE;
use allot_model::{Digest, Invalid, ServerIdentity, Timestamp};
use bytes::Bytes;
use tokio::time::{sleep, timeout};

use super::failover::{Kind, call};
use super::{Client, Error, Result, request_id};
use crate::proto::restore_request::{Finish, Piece, Step};
use crate::{digest, proto};

/// How long a server may work on one of these calls.
const SERVER_WAIT: Duration = Duration::from_secs(10);
const STEP_PAUSE: Duration = Duration::from_millis(100);
const BACKUP_TRIES: usize = 5;

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ServerChange {
    /// The member that the new server replaced.
    pub replaced: Option<String>,
    pub leader: String,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Verification {
    pub index: u64,
    /// Each server's name, and the digest of its state at that index if it answered.
    pub servers: Vec<(String, Option<Digest>)>,
}

/// The cluster's state at one moment.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Backup {
    pub cluster: String,
    pub taken_at: Timestamp,
    pub jobs: u64,
    pub state: Vec<u8>,
    /// The blobs that the state refers to, with their sizes.
    pub blobs: Vec<(Digest, u64)>,
}

impl Client {
    /// Makes an empty server a member, and returns once it is a voter. `on_wait` is told what the change is
    /// waiting for.
    pub async fn add_server(
        &self,
        server: ServerIdentity,
        on_wait: impl FnMut(&str),
    ) -> Result<ServerChange> {
        let ServerIdentity { id, name, address, peer_address, version, .. } = server;
        let request = proto::AddServerRequest { id, name, address, peer_address, version };
        step_by_step(|| call!(self, Kind::Slow(SERVER_WAIT), add_server, request.clone()), on_wait).await
    }

    /// Removes a member. This also succeeds if there is no such member.
    pub async fn remove_server(&self, name: &str, on_wait: impl FnMut(&str)) -> Result<ServerChange> {
        let request = proto::RemoveServerRequest { name: name.to_owned() };
        step_by_step(|| call!(self, Kind::Slow(SERVER_WAIT), remove_server, request.clone()), on_wait).await
    }

    /// Makes the server `to` the leader. Without a name, any server other than the current leader may take
    /// over.
    pub async fn transfer_leadership(&self, to: Option<&str>) -> Result<ServerChange> {
        let from = if to.is_none() { self.cluster().await?.leader } else { None };
        let request = proto::TransferLeadershipRequest { name: to.map(str::to_owned), from };
        step_by_step(|| call!(self, Kind::Read, transfer_leadership, request.clone()), |_| {}).await
    }

    pub async fn verify(&self) -> Result<Verification> {
        let reply = call!(self, Kind::Slow(SERVER_WAIT), verify, proto::VerifyRequest {}).await?;
        let servers = reply.servers.into_iter().map(|server| {
            Ok((server.name, server.sha256.as_deref().map(digest).transpose().map_err(Error::BadReply)?))
        });
        Ok(Verification { index: reply.index, servers: servers.collect::<Result<_>>()? })
    }

    /// Takes a backup that has every change acknowledged before the call. Fetch its blobs with
    /// [`Self::download`].
    pub async fn backup(&self) -> Result<Backup> {
        let mut cause = String::new();
        for _ in 0..BACKUP_TRIES {
            match receive(call!(self, Kind::Slow(SERVER_WAIT), backup, proto::BackupRequest {}).await?).await
            {
                Ok(backup) => return Ok(backup),
                Err(Invalid(why)) => cause = why,
            }
        }
        Err(Error::Unavailable { after: SERVER_WAIT, causes: cause, outcome_unknown: false })
    }

    /// Fails as [`Self::restore`] would if the cluster is not new, so that no blob is uploaded in vain.
    pub async fn begin_restore(&self) -> Result<()> {
        self.restore_step(Step::Piece(Piece::default())).await
    }

    /// Replaces a new cluster's state with a backup's, whose blobs must have been uploaded.
    pub async fn restore(&self, cluster: &str, state: Bytes, skip_ids: u32) -> Result<()> {
        for (number, data) in state.chunks(RESTORE_PIECE).enumerate() {
            let piece = Piece { offset: (number * RESTORE_PIECE) as u64, data: state.slice_ref(data) };
            self.restore_step(Step::Piece(piece)).await?;
        }
        let state_sha256 = Digest::of(&state).0.into();
        self.restore_step(Step::Finish(Finish { cluster: cluster.to_owned(), state_sha256, skip_ids })).await
    }

    async fn restore_step(&self, step: Step) -> Result<()> {
        let request = proto::RestoreRequest { request_id: request_id(), step: Some(step) };
        call!(self, Kind::Slow(SERVER_WAIT), restore, request).await.map(drop)
    }
}

async fn step_by_step<F: Future<Output = Result<proto::ServerChange>>>(
    step: impl Fn() -> F,
    mut on_wait: impl FnMut(&str),
) -> Result<ServerChange> {
    let mut replaced = None;
    loop {
        let change = step().await?;
        replaced = replaced.or(change.replaced);
        match change.pending {
            Some(pending) => on_wait(&pending),
            None => return Ok(ServerChange { replaced, leader: change.leader }),
        }
        sleep(STEP_PAUSE).await;
    }
}

async fn receive(mut parts: tonic::Streaming<proto::BackupPart>) -> Result<Backup, Invalid> {
    let broken = |cause: &str| Invalid(format!("the backup broke off: {cause}"));
    let mut manifest = None;
    let mut blobs = Vec::new();
    let mut state = Vec::new();
    loop {
        let part = timeout(SERVER_WAIT, parts.message()).await.map_err(|_| broken("no answer"))?;
        let Some(part) = part.map_err(|status| broken(status.message()))? else { break };
        manifest = manifest.or(part.manifest);
        state.extend_from_slice(&part.state);
        for blob in part.blobs {
            blobs.push((digest(&blob.sha256)?, blob.size));
        }
    }
    let manifest = manifest.filter(|manifest| manifest.state_sha256 == Digest::of(&state).0);
    let manifest = manifest.ok_or_else(|| broken("it does not match its checksum"))?;
    let taken_at = Timestamp(manifest.taken_at_ms);
    let jobs = manifest.jobs;
    Ok(Backup { cluster: manifest.cluster, taken_at, jobs, state, blobs })
}
