//! Membership changes and leadership transfer, on the leader.
//!
//! Raft protects the quorum. This module also makes sure that every blob and the secrets' keys stay on a majority of
//! the servers, and that a new server knows the cluster version.

use std::collections::BTreeSet;
use std::time::Duration;

use allot_api::proto::{AddServerRequest, ServerChange, TransferLeadershipRequest};
use allot_model::limits::BLOBS_IN_A_QUERY;
use allot_model::{AdminAction, Digest, check_identifier, plural};
use allot_raft::{Error as RaftError, Member, ServerId};
use allot_state::Command;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use crate::error::{Error, Result};
use crate::peer_proto::membership_change::Change;
use crate::server::Server;

/// How long one call waits for a server to fetch its missing blobs. Blobs that are uploaded meanwhile are not
/// counted, or the wait would never end in a busy cluster.
const FETCH_WAIT: Duration = Duration::from_secs(3);
const FETCH_POLL: Duration = Duration::from_millis(100);

/// An unreachable member is for the operator to fix, so the client should not retry on another server.
fn refusal(error: RaftError) -> Error {
    match error {
        RaftError::Refused(why) | RaftError::Unreachable(why) => Error::failed_precondition(why),
        other => Error::from(other),
    }
}

impl Server {
    pub async fn change_membership(&self, change: Change, by: &str) -> Result<ServerChange> {
        let done = ServerChange { leader: self.config.name.clone(), ..ServerChange::default() };
        match change {
            Change::Add(request) => {
                let id = ServerId(request.id);
                let name = request.name.clone();
                let was_member = self.replica.members().iter().any(|member| member.id == id);
                let replaced = self.add_learner(request).await?.map(|member| member.name);
                if let Some(name) = &replaced {
                    self.audit(AdminAction::RemovedServer(name.as_str().into()), by).await;
                }
                if !was_member && self.replica.members().iter().any(|member| member.id == id) {
                    self.audit(AdminAction::AddedServer(name.into()), by).await;
                }
                // A replacement is reported at once, because a failure of the promotion would hide it.
                let pending = match &replaced {
                    Some(name) => Some(format!("taking the place of {name}")),
                    None => self.promote(id).await?,
                };
                Ok(ServerChange { pending, replaced, ..done })
            }
            Change::Remove(request) => {
                Ok(ServerChange { pending: self.remove_member(&request.name, by).await?, ..done })
            }
            Change::Transfer(TransferLeadershipRequest { name: None, from: Some(from) })
                if from != done.leader =>
            {
                Ok(done)
            }
            Change::Transfer(TransferLeadershipRequest { name, .. }) => {
                let find = |name: String| {
                    self.member_named(&name)
                        .ok_or_else(|| Error::not_found(format!("there is no server {name}")))
                };
                let target = name.map(find).transpose()?.map(|member| member.id);
                let target = self.replica.transfer_leadership(target).await.map_err(refusal)?;
                let target = self.replica.members().into_iter().find(|member| member.id == target);
                let leader = target.map(|member| member.name).unwrap_or_default();
                if leader != done.leader {
                    self.audit(AdminAction::TransferredLeadership(leader.as_str().into()), by).await;
                }
                Ok(ServerChange { leader, ..done })
            }
        }
    }

    async fn add_learner(&self, request: AddServerRequest) -> Result<Option<Member>> {
        let AddServerRequest { id, name, address, peer_address, version } = request;
        check_identifier("the server's name", &name)?;
        let needed = self.fresh_state().await?.version();
        if version < needed {
            return Err(Error::failed_precondition(format!(
                "{name} runs a release that knows cluster version {version}, and this cluster has {needed}; upgrade it"
            )));
        }
        let member = Member { id: ServerId(id), name, peer_address, client_address: address };
        self.replica.add_learner(member).await.map_err(refusal)
    }

    /// Makes a learner a voter. Returns what the promotion is waiting for, or `None` if it is done.
    async fn promote(&self, id: ServerId) -> Result<Option<String>> {
        if !self.replica.voters().contains(&id)
            && let Some(missing @ 1..) = self.count_missing_blobs(id).await
        {
            return Ok(Some(format!("it has yet to fetch {}", plural(missing as u64, "blob"))));
        }
        self.give_secret_keys_to(&BTreeSet::from([id])).await?;
        match self.replica.promote(id).await {
            Ok(votes) => Ok((!votes).then(|| "it is catching up with the log".to_owned())),
            // The learner may be busy installing a snapshot.
            Err(RaftError::Unreachable(why)) => Err(Error::unavailable(why)),
            Err(error) => Err(refusal(error)),
        }
    }

    /// Returns what the removal is waiting for, or `None` if it is done. It waits until a majority of the
    /// remaining servers has every blob.
    async fn remove_member(&self, name: &str, by: &str) -> Result<Option<String>> {
        let Some(member) = self.member_named(name) else { return Ok(None) };
        let mut staying = self.replica.voters();
        if staying.remove(&member.id) {
            let answers = join_all(staying.iter().map(|&id| self.count_missing_blobs(id))).await;
            let (complete, behind): (Vec<_>, Vec<_>) =
                answers.into_iter().flatten().partition(|&count| count == 0);
            // If too few servers answer, Raft refuses the removal with a more accurate message.
            if complete.len() * 2 <= staying.len() && (complete.len() + behind.len()) * 2 > staying.len() {
                return Ok(Some(format!("{} must first fetch blobs", plural(behind.len() as u64, "server"))));
            }
            if complete.len() * 2 > staying.len() {
                self.give_secret_keys_to(&staying).await?;
            }
        }
        self.replica.remove_member(member.id).await.map_err(refusal)?;
        self.audit(AdminAction::RemovedServer(name.into()), by).await;
        Ok(None)
    }

    /// Counts the blobs that `server` lacks and another server has, after giving it a short time to fetch
    /// them. `None` if it does not answer.
    async fn count_missing_blobs(&self, server: ServerId) -> Option<usize> {
        let index = self.state().blobs().all().clone();
        let mut missing: Vec<Digest> =
            index.iter().filter(|(_, blob)| blob.object.is_none()).map(|(digest, _)| *digest).collect();
        let deadline = Instant::now() + FETCH_WAIT;
        loop {
            let mut still_missing = Vec::new();
            for batch in missing.chunks(BLOBS_IN_A_QUERY) {
                let mut absent = self.missing_at(server, batch).await?;
                let (lost, _) = self.lost_among(Vec::from_iter(absent.iter().copied())).await;
                absent.retain(|digest| !lost.contains(digest));
                still_missing.extend(absent);
            }
            if still_missing.is_empty() || Instant::now() >= deadline {
                return Some(still_missing.len());
            }
            missing = still_missing;
            sleep(FETCH_POLL).await;
        }
    }

    /// Adds the action to the events. The action has already happened, so a failure here is only logged.
    async fn audit(&self, act: AdminAction, by: &str) {
        if let Err(error) = self.commit(&Command::Record { act: act.clone(), by: by.into() }).await {
            tracing::warn!("{act:?}, by {by}, may be missing from the events: {}", error.message);
        }
    }

    fn member_named(&self, name: &str) -> Option<Member> {
        self.replica.members().into_iter().find(|member| member.name == name)
    }
}
