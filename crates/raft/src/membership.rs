//! Changing who the members are, and which of them leads. All of it is the leader's work, and every step is safe to
//! repeat.
//!
//! A server enters and leaves as a learner, which gets the log and has no vote. So a newcomer is no part of any
//! quorum until it has caught up, and one that leaves hears of it and stands in no election afterwards.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{ClientWriteError, RaftError};
use openraft::{ChangeMembers, LogIdOptionExt};
use tokio::time::{sleep, timeout};

use crate::consensus::Contact;
use crate::founding::{check_list, foreign};
use crate::leadership::until;
use crate::server::Server;
use crate::{Error, Member, Role, ServerId};

const SURVEY_TIMEOUT: Duration = Duration::from_secs(1);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

type Change = ChangeMembers<ServerId, Contact>;

/// One member's answer when it is asked how it stands.
#[derive(Clone, Debug)]
pub struct Standing {
    pub role: Role,
    /// The last index that it published.
    pub applied: Option<u64>,
    pub members: Vec<ServerId>,
}

impl Server {
    /// Those whose votes count, under the old membership and the new while it changes.
    pub fn voters(&self) -> BTreeSet<ServerId> {
        self.raft.metrics().borrow_watched().membership_config.voter_ids().collect()
    }

    pub async fn standing_of(&self, member: &Member) -> Result<Standing, Error> {
        if member.id == self.me.id {
            return self.check_founded().map(|()| self.standing());
        }
        self.peers.get(member).report(SURVEY_TIMEOUT).await.map_err(|failure| failure.about(member))
    }

    pub async fn enrol(&self, newcomer: Member) -> Result<Option<Member>, Error> {
        let _alone = self.reshaping.lock().await;
        self.check_leading()?;
        let members = self.members();
        let known = self.member(newcomer.id);
        if known.as_ref() == Some(&newcomer) {
            return Ok(None);
        }
        let (rivals, mut future): (Vec<_>, Vec<_>) = members.into_iter().partition(|member| {
            member.id == newcomer.id
                || member.name == newcomer.name
                || member.peer_address == newcomer.peer_address
        });
        future.push(newcomer.clone());
        for rival in &rivals {
            let stays_put = (rival.id, &rival.peer_address) == (newcomer.id, &newcomer.peer_address);
            if !stays_put && self.standing_of(rival).await.is_ok() {
                let Member { name, peer_address, .. } = rival;
                return Err(Error::Refused(format!(
                    "{name} is running at {peer_address}; stop it first, or give the new server an empty \
                     directory and a name of its own"
                )));
            }
        }
        check_list(&future, &newcomer).map_err(Error::Refused)?;
        self.bind_newcomer(&newcomer).await?;

        let mut replaced = None;
        for rival in rivals.into_iter().filter(|rival| rival.id != newcomer.id) {
            self.expel(&rival).await?;
            replaced = Some(rival);
        }
        // Safe for one that has moved too, since every call names the server that it is meant for.
        self.change(Change::SetNodes(BTreeMap::from([(newcomer.id, newcomer.into())]))).await?;
        Ok(replaced)
    }

    async fn bind_newcomer(&self, newcomer: &Member) -> Result<(), Error> {
        let binding = self.identity.binding().cloned().ok_or(Error::NotBootstrapped)?;
        let peer = self.peers.stranger(newcomer);
        let allegiance = peer.inspect().await.map_err(|failure| failure.about(newcomer))?;
        let tied = allegiance.binding.map(|held| held.cluster).or(allegiance.required_cluster);
        if let Some(other) = tied.filter(|&tied| tied != binding.cluster) {
            return Err(foreign(newcomer, other));
        }
        let held = peer.bind(binding.clone()).await.map_err(|failure| failure.about(newcomer))?;
        if held.cluster != binding.cluster {
            return Err(foreign(newcomer, held.cluster));
        }
        // The two logs disagree about what was committed.
        if held.founders != binding.founders {
            let name = &newcomer.name;
            return Err(Error::Refused(format!(
                "{name} is from before a recovery; empty its directory first"
            )));
        }
        Ok(())
    }

    /// Returns whether it votes now.
    pub async fn promote(&self, id: ServerId) -> Result<bool, Error> {
        let _alone = self.reshaping.lock().await;
        self.check_leading()?;
        let learner = self.member(id).ok_or_else(|| not_a_member(id))?;
        if !self.voters().contains(&id) {
            if !self.keeps_up(&learner).await? {
                return Ok(false);
            }
            let mut voters = self.voters();
            voters.insert(id);
            self.check_quorum(&voters, &format!("adding {}", learner.name)).await?;
        }
        self.change(Change::AddVoterIds(BTreeSet::from([id]))).await.map(|()| true)
    }

    /// Whether it applies, within a lease, all that this server has applied by now.
    async fn keeps_up(&self, member: &Member) -> Result<bool, Error> {
        let goal = self.progress.borrow().published;
        let reached = async {
            while self.standing_of(member).await?.applied < goal {
                sleep(self.config.heartbeat / 2).await;
            }
            Ok(true)
        };
        timeout(self.config.lease(), reached).await.unwrap_or(Ok(false))
    }

    pub async fn dismiss(&self, id: ServerId) -> Result<(), Error> {
        let _alone = self.reshaping.lock().await;
        self.check_leading()?;
        let Some(member) = self.member(id) else { return Ok(()) };
        self.expel(&member).await
    }

    async fn expel(&self, member: &Member) -> Result<(), Error> {
        let mut voters = self.voters();
        let leaver = BTreeSet::from([member.id]);
        if voters.remove(&member.id) {
            self.check_quorum(&voters, &format!("removing {}", member.name)).await?;
            if member.id == self.me.id {
                self.hand_over(None).await?;
                return Err(Error::NotLeader);
            }
            self.change(Change::RemoveVoters(leaver.clone())).await?;
        }
        // So that one that is up learns that it has no vote, while it is still sent the log.
        self.keeps_up(member).await.ok();
        self.finish_change().await?;
        self.change(Change::RemoveNodes(leaver)).await?;
        self.peers.forget(member.id);
        Ok(())
    }

    /// Refuses a change that would leave these voters, unless a majority of them answers.
    async fn check_quorum(&self, voters: &BTreeSet<ServerId>, change: &str) -> Result<(), Error> {
        if voters.is_empty() {
            return Err(Error::Refused(format!("{change} would leave the cluster with no server")));
        }
        let members: Vec<_> = voters.iter().filter_map(|&id| self.member(id)).collect();
        let answers = join_all(members.iter().map(|member| self.standing_of(member))).await;
        let silent = members.iter().zip(answers).filter(|(_, answer)| answer.is_err());
        let mut silent: Vec<_> = silent.map(|(member, _)| member.name.as_str()).collect();
        if silent.len() * 2 < voters.len() {
            return Ok(());
        }
        silent.sort_unstable();
        Err(Error::Refused(format!(
            "{change} would lose the quorum: of the {} servers that would vote, {} cannot be reached",
            voters.len(),
            silent.join(" and ")
        )))
    }

    /// Returns the leader.
    pub async fn hand_over(&self, heir: Option<ServerId>) -> Result<ServerId, Error> {
        self.check_leading()?;
        if heir == Some(self.me.id) {
            return Ok(self.me.id);
        }
        // A transfer cannot be called off, so one to a dead or lagging server would cost a whole election.
        let heir = match heir {
            Some(id) => self.check_heir(id).await?,
            None => {
                let others = self.voters().into_iter().filter(|&id| id != self.me.id);
                let checks: Vec<_> = others.map(|id| Box::pin(self.check_heir(id))).collect();
                if checks.is_empty() {
                    return Err(Error::Refused("there is no other server to lead".into()));
                }
                futures_util::future::select_ok(checks).await?.0
            }
        };
        self.raft.trigger().transfer_leader(heir.id).await.map_err(|_| Error::Stopped)?;
        let succeeded = until(&self.leadership, |now| now.leader.is_some_and(|leader| leader != self.me.id));
        match timeout(self.patience(), succeeded).await {
            Ok(now) if now.leader == Some(heir.id) => Ok(heir.id),
            _ => Err(Error::NotLeader),
        }
    }

    async fn check_heir(&self, id: ServerId) -> Result<Member, Error> {
        let heir = self.member(id).ok_or_else(|| not_a_member(id))?;
        if !self.voters().contains(&id) {
            return Err(Error::Refused(format!("{} is a learner, and cannot lead", heir.name)));
        }
        self.standing_of(&heir).await?;
        let goal = self.raft.metrics().borrow_watched().last_log_index;
        let has_the_log = |now: &openraft::RaftMetrics<_>| {
            now.replication
                .as_ref()
                .and_then(|matched| matched.get(&id))
                .is_some_and(|log| log.index() >= goal)
        };
        match self.raft.wait(Some(SURVEY_TIMEOUT)).metrics(has_the_log, "the heir's log").await {
            Ok(_) => Ok(heir),
            Err(_) => Err(Error::Unreachable(format!("{} is too far behind to lead", heir.name))),
        }
    }

    fn check_leading(&self) -> Result<(), Error> {
        self.check_founded()?;
        self.leadership().leader_period.map(drop).ok_or(Error::NotLeader)
    }

    async fn change(&self, change: Change) -> Result<(), Error> {
        let changed = timeout(self.patience(), self.raft.change_membership(change, true)).await;
        match changed.map_err(|_| Error::Unknown)? {
            Ok(_) => Ok(()),
            Err(RaftError::APIError(ClientWriteError::ForwardToLeader(_))) => Err(Error::NotLeader),
            // An earlier change is still under way.
            Err(RaftError::APIError(_)) => Err(Error::Busy),
            Err(RaftError::Fatal(_)) => Err(Error::Stopped),
        }
    }

    /// A change takes two entries, and the leader that wrote the first may not have lived to write the second.
    async fn finish_change(&self) -> Result<(), Error> {
        let membership = self.raft.metrics().borrow_watched().membership_config.clone();
        if membership.membership().get_joint_config().len() < 2 {
            return Ok(());
        }
        self.change(Change::AddVoterIds(BTreeSet::new())).await
    }

    /// Whether this server was a member for certain, and a leader that knows at least as much says that it is none.
    async fn is_dismissed(&self) -> bool {
        let membership = self.raft.metrics().borrow_watched().membership_config.clone();
        let published = self.progress.borrow().published;
        // The entry that makes a newcomer a learner may yet be overwritten, and then it will be added again.
        let is_newcomer = !self.voters().contains(&self.me.id) && published < membership.log_id().index();
        if is_newcomer {
            return false;
        }
        let members = self.members();
        let answers = join_all(members.iter().map(|member| self.standing_of(member))).await;
        answers.into_iter().flatten().any(|Standing { role, applied, members }| {
            role == Role::Leader && applied >= published && !members.contains(&self.me.id)
        })
    }
}

/// Finishes the change that a dead leader began, and stops this server once it has been removed.
pub async fn watch(server: Arc<Server>) {
    loop {
        sleep(WATCH_INTERVAL).await;
        let now = server.leadership();
        if now.leader_period.is_some() {
            let _alone = server.reshaping.lock().await;
            server.finish_change().await.ok();
        } else if now.leader.is_none() && server.is_dismissed().await {
            return server.lifecycle.fail(format_args!(
                "this server has been removed from the cluster; to add it again, empty {} first",
                server.config.dir.display()
            ));
        }
    }
}

pub fn not_a_member(id: ServerId) -> Error {
    Error::Refused(format!("server {id} is not a member of the cluster"))
}
