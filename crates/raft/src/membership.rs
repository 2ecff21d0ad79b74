//! Membership changes and leadership transfer. The leader does all of this, and every step is safe to repeat.
//!
//! A server joins and leaves as a learner, which receives the log but has no vote. A new server is therefore
//! in no quorum until it has caught up. A server that leaves learns of its demotion, and starts no election
//! afterwards.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{ClientWriteError, RaftError};
use openraft::{ChangeMembers, LogIdOptionExt};
use tokio::time::{sleep, timeout};

use crate::bootstrap::{check_members, in_other_cluster};
use crate::member::KeyTerms;
use crate::server::Server;
use crate::status::PeerStatus;
use crate::types::MemberInfo;
use crate::{Error, Member, Role, ServerId};

const STATUS_TIMEOUT: Duration = Duration::from_secs(1);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

type Change = ChangeMembers<ServerId, MemberInfo>;

impl Server {
    /// The members whose votes count. During a change, these are the voters of both the old and the new
    /// membership.
    pub fn voters(&self) -> BTreeSet<ServerId> {
        self.membership().voter_ids().collect()
    }

    pub async fn status_of(&self, member: &Member) -> Result<PeerStatus, Error> {
        if member.id == self.me.id {
            return self.check_bootstrapped().map(|()| self.status());
        }
        self.peers.get(member).report(STATUS_TIMEOUT).await.map_err(|failure| failure.to_error(member))
    }

    pub async fn add_learner(&self, new_member: Member) -> Result<Option<Member>, Error> {
        let _exclusive = self.membership_lock.lock().await;
        self.check_leading()?;
        if self.member(new_member.id).as_ref() == Some(&new_member) {
            // A member refuses every call if it runs on a copy of its directory from before it was bound.
            if self.status_of(&new_member).await.is_err() {
                self.bind_new_member(&new_member).await.ok();
            }
            return Ok(None);
        }
        let Member { id, name, peer_address, .. } = &new_member;
        let (conflicts, mut members): (Vec<_>, Vec<_>) = self
            .members()
            .into_iter()
            .partition(|other| other.id == *id || other.name == *name || other.peer_address == *peer_address);
        members.push(new_member.clone());
        for other in &conflicts {
            let is_same_server = other.id == *id && other.peer_address == *peer_address;
            if !is_same_server && self.status_of(other).await.is_ok() {
                let Member { name, peer_address, .. } = other;
                return Err(refused!(
                    "{name} is running at {peer_address}; stop it first, or give the new server an empty \
                     directory and a name of its own"
                ));
            }
        }
        check_members(&members, &new_member)?;
        self.bind_new_member(&new_member).await?;

        let mut replaced = None;
        for other in conflicts.into_iter().filter(|other| other.id != *id) {
            self.demote_and_remove(&other).await?;
            replaced = Some(other);
        }
        // This is also safe for a member whose address has changed, because every call names the server that
        // it is meant for.
        self.change(Change::SetNodes(BTreeMap::from([(new_member.id, new_member.into())]))).await?;
        Ok(replaced)
    }

    async fn bind_new_member(&self, new_member: &Member) -> Result<(), Error> {
        let binding = self.identity.binding().cloned().ok_or(Error::NotBootstrapped)?;
        let peer = self.peers.uncached(new_member);
        let inspection = peer.inspect().await.map_err(|failure| failure.to_error(new_member))?;
        let claimed = inspection.binding.map(|bound| bound.cluster).or(inspection.required_cluster);
        if let Some(other) = claimed.filter(|&claimed| claimed != binding.cluster) {
            return Err(in_other_cluster(new_member, other));
        }
        // A cluster from release 0.1 has no key in common until `share_key`.
        let has_old_peers = self.keys.has_old_peers();
        let terms = KeyTerms { key: (!has_old_peers).then(|| self.keys.current()), has_old_peers };
        let actual = self.peers.bind(new_member, binding.clone(), &terms).await?;
        ensure!(actual.cluster == binding.cluster, in_other_cluster(new_member, actual.cluster));
        // After a recovery, the two logs disagree about what was committed.
        let same_history = actual.initial_members == binding.initial_members;
        let name = &new_member.name;
        ensure!(same_history, refused!("{name} is from before a recovery; empty its directory first"));
        Ok(())
    }

    /// Returns whether the member is now a voter.
    pub async fn promote(&self, id: ServerId) -> Result<bool, Error> {
        let _exclusive = self.membership_lock.lock().await;
        self.check_leading()?;
        let learner = self.member(id).ok_or_else(|| not_a_member(id))?;
        if !self.voters().contains(&id) {
            if !self.catches_up(&learner).await? {
                return Ok(false);
            }
            let mut voters = self.voters();
            voters.insert(id);
            self.check_quorum(&voters, &format!("adding {}", learner.name)).await?;
        }
        self.change(Change::AddVoterIds(BTreeSet::from([id]))).await.map(|()| true)
    }

    /// Whether the member applies, within one lease, everything that this server has applied by now.
    async fn catches_up(&self, member: &Member) -> Result<bool, Error> {
        let goal = self.progress.borrow().published;
        let reached = async {
            while self.status_of(member).await?.applied < goal {
                sleep(self.config.heartbeat / 2).await;
            }
            Ok(true)
        };
        timeout(self.config.lease(), reached).await.unwrap_or(Ok(false))
    }

    pub async fn remove_member(&self, id: ServerId) -> Result<(), Error> {
        let _exclusive = self.membership_lock.lock().await;
        self.check_leading()?;
        let Some(member) = self.member(id) else { return Ok(()) };
        self.demote_and_remove(&member).await
    }

    async fn demote_and_remove(&self, member: &Member) -> Result<(), Error> {
        let mut voters = self.voters();
        let removed = BTreeSet::from([member.id]);
        if voters.remove(&member.id) {
            self.check_quorum(&voters, &format!("removing {}", member.name)).await?;
            if member.id == self.me.id {
                self.transfer_leadership(None).await?;
                return Err(Error::NotLeader);
            }
            self.change(Change::RemoveVoters(removed.clone())).await?;
        }
        // Give a running member time to learn that it has no vote, while it still receives the log.
        self.catches_up(member).await.ok();
        self.finish_change().await?;
        self.change(Change::RemoveNodes(removed)).await?;
        self.peers.forget(member.id);
        Ok(())
    }

    /// Refuses a change that would leave these voters, unless a majority of them answers.
    async fn check_quorum(&self, voters: &BTreeSet<ServerId>, change: &str) -> Result<(), Error> {
        ensure!(!voters.is_empty(), refused!("{change} would leave the cluster with no server"));
        let members: Vec<_> = voters.iter().filter_map(|&id| self.member(id)).collect();
        let answers = join_all(members.iter().map(|member| self.status_of(member))).await;
        let silent = members.iter().zip(answers).filter(|(_, answer)| answer.is_err());
        let mut silent: Vec<_> = silent.map(|(member, _)| member.name.as_str()).collect();
        if silent.len() * 2 < voters.len() {
            return Ok(());
        }
        silent.sort_unstable();
        let silent = silent.join(" and ");
        let voters = voters.len();
        Err(refused!(
            "{change} would lose the quorum: of the {voters} servers that would vote, {silent} cannot be reached"
        ))
    }

    /// Returns the new leader.
    pub async fn transfer_leadership(&self, transferee: Option<ServerId>) -> Result<ServerId, Error> {
        self.check_leading()?;
        if transferee == Some(self.me.id) {
            return Ok(self.me.id);
        }
        // A transfer cannot be cancelled, so a transfer to a dead or lagging server would cost a whole
        // election.
        let transferee = match transferee {
            Some(id) => self.check_transferee(id).await?,
            None => {
                let others = self.voters().into_iter().filter(|&id| id != self.me.id);
                let checks: Vec<_> = others.map(|id| Box::pin(self.check_transferee(id))).collect();
                ensure!(!checks.is_empty(), refused!("there is no other server to lead"));
                futures_util::future::select_ok(checks).await?.0
            }
        };
        self.raft.trigger().transfer_leader(transferee.id).await.map_err(|_| Error::Stopped)?;
        let succeeded = self.wait_for_leadership(|now| now.leader.is_some_and(|leader| leader != self.me.id));
        match timeout(self.leader_wait(), succeeded).await {
            Ok(now) if now.leader == Some(transferee.id) => Ok(transferee.id),
            _ => Err(Error::NotLeader),
        }
    }

    async fn check_transferee(&self, id: ServerId) -> Result<Member, Error> {
        let transferee = self.member(id).ok_or_else(|| not_a_member(id))?;
        ensure!(self.voters().contains(&id), refused!("{} is a learner, and cannot lead", transferee.name));
        self.status_of(&transferee).await?;
        let goal = self.raft.metrics().borrow_watched().last_log_index;
        let has_the_log = |now: &openraft::RaftMetrics<_>| {
            now.replication.as_ref().and_then(|all| all.get(&id)).is_some_and(|log| log.index() >= goal)
        };
        let waited = self.raft.wait(Some(STATUS_TIMEOUT)).metrics(has_the_log, "the transferee's log").await;
        ensure!(waited.is_ok(), Error::Unreachable(format!("{} is too far behind to lead", transferee.name)));
        Ok(transferee)
    }

    fn check_leading(&self) -> Result<(), Error> {
        self.check_bootstrapped()?;
        self.leadership().leader_period.map(drop).ok_or(Error::NotLeader)
    }

    async fn change(&self, change: Change) -> Result<(), Error> {
        let changed = timeout(self.leader_wait(), self.raft.change_membership(change, true)).await;
        match changed.map_err(|_| Error::Unknown)? {
            Ok(_) => Ok(()),
            Err(RaftError::APIError(ClientWriteError::ForwardToLeader(_))) => Err(Error::NotLeader),
            // An earlier change is still under way.
            Err(RaftError::APIError(_)) => Err(Error::Busy),
            Err(RaftError::Fatal(_)) => Err(Error::Stopped),
        }
    }

    /// Leaves joint consensus. A change takes two entries, and the leader that wrote the first may have died
    /// before writing the second.
    async fn finish_change(&self) -> Result<(), Error> {
        if self.membership().membership().get_joint_config().len() < 2 {
            return Ok(());
        }
        self.change(Change::AddVoterIds(BTreeSet::new())).await
    }

    /// Whether this server was certainly a member, and a leader that has applied at least as much says that
    /// it no longer is.
    async fn was_removed(&self) -> bool {
        let published = self.progress.borrow().published;
        // The entry that adds a learner may still be overwritten, and then the learner will be added again.
        if !self.voters().contains(&self.me.id) && published < self.membership().log_id().index() {
            return false;
        }
        let members = self.members();
        let answers = join_all(members.iter().map(|member| self.status_of(member))).await;
        answers.into_iter().flatten().any(|PeerStatus { role, applied, members, .. }| {
            role == Role::Leader && applied >= published && !members.contains(&self.me.id)
        })
    }
}

/// Finishes a change that a dead leader began, and stops this server once it has been removed.
pub async fn watch(server: Arc<Server>) {
    loop {
        sleep(WATCH_INTERVAL).await;
        let now = server.leadership();
        if now.leader_period.is_some() {
            let _exclusive = server.membership_lock.lock().await;
            server.finish_change().await.ok();
        } else if now.leader.is_none() && server.was_removed().await {
            return server.lifecycle.fail(format_args!(
                "this server has been removed from the cluster; to add it again, empty {} first",
                server.config.dir.display()
            ));
        }
    }
}

pub fn not_a_member(id: ServerId) -> Error {
    refused!("server {id} is not a member of the cluster")
}
