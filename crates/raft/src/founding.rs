//! Making a cluster out of empty servers.
//!
//! Every member is inspected, then every member is bound, and only then is the first entry written. Members are
//! bound in the order of their ids, and the first one's answer settles the cluster's id. So a repeat after a
//! failure, or a simultaneous founding from another server, finishes the same cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use openraft::errors::{InitializeError, RaftError};

use crate::consensus::Contact;
use crate::lifecycle::blocking;
use crate::peer;
use crate::server::Server;
use crate::store::Binding;
use crate::{ClusterId, Error, Member, ServerId};

const MAX_MEMBERS: usize = 64;
const MAX_FIELD_BYTES: usize = 1024;
const FIRST_ENTRY_WAIT: Duration = Duration::from_secs(10);

/// What a server says when it is inspected.
pub struct Allegiance {
    pub name: String,
    pub binding: Option<Binding>,
    pub required_cluster: Option<ClusterId>,
}

impl Server {
    pub async fn found(&self, mut members: Vec<Member>) -> Result<ClusterId, Error> {
        members.sort_by_key(|member| member.id);
        check_list(&members, &self.me).map_err(Error::Refused)?;
        let founders: Vec<ServerId> = members.iter().map(|member| member.id).collect();
        let present = self.members();
        if let Some(cluster) = self.identity.cluster().filter(|_| !present.is_empty()) {
            let same = present.iter().map(|member| member.id).eq(founders);
            let refusal =
                || format!("{} belongs to cluster {cluster}, which has other members", self.me.name);
            return if same { Ok(cluster) } else { Err(Error::Refused(refusal())) };
        }

        let cluster = self.inspect_all(&members, &founders).await?;
        let mut binding = Binding { cluster: cluster.unwrap_or_else(|| ClusterId(rand::random())), founders };
        for (position, member) in members.iter().enumerate() {
            let held = self.bind_member(member, binding.clone()).await?;
            if held.founders != binding.founders || (position > 0 && held.cluster != binding.cluster) {
                return Err(foreign(member, held.cluster));
            }
            binding = held;
        }

        let contacts: BTreeMap<_, _> =
            members.into_iter().map(|member| (member.id, Contact::from(member))).collect();
        match self.raft.initialize(contacts).await {
            // Not allowed if another founder has got there first, with the same members.
            Ok(()) | Err(RaftError::APIError(InitializeError::NotAllowed(_))) => {}
            Err(RaftError::APIError(error)) => return Err(Error::Refused(error.to_string())),
            Err(RaftError::Fatal(_)) => return Err(Error::Stopped),
        }
        let wait = self.raft.wait(Some(FIRST_ENTRY_WAIT));
        let known = wait.metrics(|now| now.membership_config.log_id().is_some(), "the first entry").await;
        known.map(|_| binding.cluster).map_err(|_| Error::NoLeader)
    }

    /// Checks that every member is free to take part. Returns the cluster id to which some are already tied.
    async fn inspect_all(
        &self,
        members: &[Member],
        founders: &[ServerId],
    ) -> Result<Option<ClusterId>, Error> {
        let inspect = async |member: &Member| {
            if member.id == self.me.id {
                return Ok(self.allegiance());
            }
            self.peers.stranger(member).inspect().await.map_err(|failure| failure.about(member))
        };
        let mut cluster = None;
        for (member, allegiance) in members.iter().zip(join_all(members.iter().map(inspect)).await) {
            let Allegiance { name, binding, required_cluster } = allegiance?;
            if name != member.name {
                let Member { peer_address, name: expected, .. } = member;
                return Err(Error::Refused(format!(
                    "the server at {peer_address} is {name}, not {expected}"
                )));
            }
            if let Some(binding) = binding.as_ref().filter(|binding| binding.founders != founders) {
                return Err(foreign(member, binding.cluster));
            }
            if let Some(tied) = binding.map(|binding| binding.cluster).or(required_cluster)
                && *cluster.get_or_insert(tied) != tied
            {
                return Err(foreign(member, tied));
            }
        }
        Ok(cluster)
    }

    async fn bind_member(&self, member: &Member, binding: Binding) -> Result<Binding, Error> {
        if member.id == self.me.id {
            return self.bind(binding).await;
        }
        self.peers.stranger(member).bind(binding).await.map_err(|failure| failure.about(member))
    }

    pub fn allegiance(&self) -> Allegiance {
        let binding = self.identity.binding().cloned();
        Allegiance { name: self.me.name.clone(), binding, required_cluster: self.config.cluster }
    }

    /// Binds this server's directory unless it is bound already, and returns the binding that holds.
    pub async fn bind(&self, binding: Binding) -> Result<Binding, Error> {
        if let Some(required) = self.config.cluster.filter(|&required| required != binding.cluster) {
            return Err(foreign(&self.me, required));
        }
        let identity = self.identity.clone();
        blocking(move || identity.bind(binding)).await.map_err(|error| {
            self.lifecycle.fail(format_args!("cannot write to {}: {error}", self.config.dir.display()));
            Error::Stopped
        })
    }
}

pub fn check_list(members: &[Member], me: &Member) -> Result<(), String> {
    if members.len() > MAX_MEMBERS {
        return Err(format!("a cluster has at most {MAX_MEMBERS} servers"));
    }
    if !members.iter().any(|member| member.id == me.id) {
        return Err(format!("{} cannot found a cluster that leaves it out", me.name));
    }
    let mut ids = BTreeSet::new();
    let mut names = BTreeSet::new();
    let mut addresses = BTreeSet::new();
    for Member { id, name, peer_address, client_address } in members {
        if [name, peer_address, client_address].iter().any(|field| field.len() > MAX_FIELD_BYTES) {
            return Err(format!("a server's name and addresses are at most {MAX_FIELD_BYTES} bytes each"));
        }
        if !ids.insert(id) {
            return Err(format!(
                "{name} is listed twice; list each server once, and give each a directory that is no copy"
            ));
        }
        if !names.insert(name) {
            return Err(format!(
                "two servers are named {name}; restart each with a name of its own, as in `--name s1`"
            ));
        }
        if !addresses.insert(peer_address) {
            return Err(format!("two servers have the address {peer_address}"));
        }
        peer::endpoint(peer_address).map_err(|problem| format!("{name}: {problem}"))?;
    }
    Ok(())
}

pub fn foreign(member: &Member, cluster: ClusterId) -> Error {
    Error::Refused(format!("{} belongs to another cluster, {cluster}", member.name))
}
