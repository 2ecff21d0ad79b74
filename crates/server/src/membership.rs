//! The leader's part in adding and removing servers, and in handing over. The log sees to the quorum; here blobs and
//! the cluster version are minded too.

use std::time::Duration;

use allot_api::proto::{AddServerRequest, RemoveServerRequest, ServerChange, TransferLeadershipRequest};
use allot_model::limits::BLOBS_IN_A_QUERY;
use allot_model::{Act, Digest, check_identifier, plural};
use allot_raft::{Error as RaftError, Member, ServerId};
use allot_state::Command;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use crate::error::{Error, Result};
use crate::server::Server;

/// How long one step waits for a server to fetch blobs. Those that arrive meanwhile are not counted, or a busy
/// cluster would never be done.
const FETCH_WAIT: Duration = Duration::from_secs(3);
const FETCH_POLL: Duration = Duration::from_millis(100);

#[derive(prost::Oneof)]
pub(crate) enum Reshape {
    #[prost(message, tag = "1")]
    Add(AddServerRequest),
    #[prost(message, tag = "2")]
    Remove(RemoveServerRequest),
    #[prost(message, tag = "3")]
    Transfer(TransferLeadershipRequest),
}

/// A server that cannot be reached is the operator's to see to, and no reason to ask another.
fn refusal(error: RaftError) -> Error {
    match error {
        RaftError::Refused(why) | RaftError::Unreachable(why) => Error::failed_precondition(why),
        other => Error::from(other),
    }
}

impl Server {
    pub(crate) async fn reshape_here(&self, reshape: Reshape, by: &str) -> Result<ServerChange> {
        let done = ServerChange { leader: self.config.name.clone(), ..ServerChange::default() };
        match reshape {
            Reshape::Add(request) => {
                let id = ServerId(request.id);
                let name = request.name.clone();
                let was_member = self.replica.members().iter().any(|member| member.id == id);
                let replaced = self.enrol(request).await?.map(|member| member.name);
                if let Some(name) = &replaced {
                    self.record(Act::RemovedServer(name.as_str().into()), by).await;
                }
                if !was_member && self.replica.members().iter().any(|member| member.id == id) {
                    self.record(Act::AddedServer(name.into()), by).await;
                }
                // Said at once, since a later failure would lose it.
                let pending = match &replaced {
                    Some(name) => Some(format!("taking the place of {name}")),
                    None => self.promote(id).await?,
                };
                Ok(ServerChange { pending, replaced, ..done })
            }
            Reshape::Remove(request) => {
                Ok(ServerChange { pending: self.dismiss(&request.name, by).await?, ..done })
            }
            Reshape::Transfer(TransferLeadershipRequest { name: None, from: Some(from) })
                if from != done.leader =>
            {
                Ok(done)
            }
            Reshape::Transfer(TransferLeadershipRequest { name, .. }) => {
                let find = |name: String| {
                    self.member_named(&name)
                        .ok_or_else(|| Error::not_found(format!("there is no server {name}")))
                };
                let heir = name.map(find).transpose()?.map(|member| member.id);
                let heir = self.replica.transfer_leadership(heir).await.map_err(refusal)?;
                let heir = self.replica.members().into_iter().find(|member| member.id == heir);
                let leader = heir.map(|member| member.name).unwrap_or_default();
                if leader != done.leader {
                    self.record(Act::MovedLeadership(leader.as_str().into()), by).await;
                }
                Ok(ServerChange { leader, ..done })
            }
        }
    }

    async fn enrol(&self, request: AddServerRequest) -> Result<Option<Member>> {
        let AddServerRequest { id, name, address, peer_address, version } = request;
        check_identifier("the server's name", &name)?;
        let needed = self.fresh_state().await?.version();
        if version < needed {
            return Err(Error::failed_precondition(format!(
                "{name} runs a release that knows cluster version {version}, and this cluster has {needed}; upgrade it"
            )));
        }
        let newcomer = Member { id: ServerId(id), name, peer_address, client_address: address };
        self.replica.add_learner(newcomer).await.map_err(refusal)
    }

    /// Returns what it waits for.
    async fn promote(&self, id: ServerId) -> Result<Option<String>> {
        if !self.replica.voters().contains(&id)
            && let Some(lacking @ 1..) = self.blobs_lacking_at(id).await
        {
            return Ok(Some(format!("it has yet to fetch {}", plural(lacking as u64, "blob"))));
        }
        match self.replica.promote(id).await {
            Ok(votes) => Ok((!votes).then(|| "it is catching up with the log".to_owned())),
            // It may be busy with a snapshot.
            Err(RaftError::Unreachable(why)) => Err(Error::unavailable(why)),
            Err(error) => Err(refusal(error)),
        }
    }

    /// Returns what it waits for: every blob must stay on a majority.
    async fn dismiss(&self, name: &str, by: &str) -> Result<Option<String>> {
        let Some(member) = self.member_named(name) else { return Ok(None) };
        let mut staying = self.replica.voters();
        if staying.remove(&member.id) {
            let answers = join_all(staying.iter().map(|&id| self.blobs_lacking_at(id))).await;
            let (whole, behind): (Vec<_>, Vec<_>) =
                answers.into_iter().flatten().partition(|&count| count == 0);
            // Where too few answer, the log refuses the removal in better words.
            if whole.len() * 2 <= staying.len() && (whole.len() + behind.len()) * 2 > staying.len() {
                return Ok(Some(format!("{} must first fetch blobs", plural(behind.len() as u64, "server"))));
            }
        }
        self.replica.remove_member(member.id).await.map_err(refusal)?;
        self.record(Act::RemovedServer(name.into()), by).await;
        Ok(None)
    }

    /// How many it lacks that another has, after a short wait. `None` if it does not answer.
    async fn blobs_lacking_at(&self, server: ServerId) -> Option<usize> {
        let mut lacking: Vec<Digest> = self.state().blobs().all().keys().copied().collect();
        let deadline = Instant::now() + FETCH_WAIT;
        loop {
            let mut still = Vec::new();
            for some in lacking.chunks(BLOBS_IN_A_QUERY) {
                let mut absent = self.absent_at(server, some.to_vec()).await?;
                let (lost, _) = self.lost_among(Vec::from_iter(absent.iter().copied())).await;
                lost.iter().for_each(|digest| _ = absent.remove(digest));
                still.extend(absent);
            }
            if still.is_empty() || Instant::now() >= deadline {
                return Some(still.len());
            }
            lacking = still;
            sleep(FETCH_POLL).await;
        }
    }

    /// The act has been done, so failing to record it does not fail it.
    async fn record(&self, act: Act, by: &str) {
        if let Err(error) = self.commit(&Command::Record { act: act.clone(), by: by.into() }).await {
            tracing::warn!("{act:?}, by {by}, may be missing from the events: {}", error.message);
        }
    }

    fn member_named(&self, name: &str) -> Option<Member> {
        self.replica.members().into_iter().find(|member| member.name == name)
    }
}
