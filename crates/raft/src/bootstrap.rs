//! Bootstraps a cluster from empty servers.
//!
//! Every member is inspected, then every member is bound to the cluster, and only then is the first entry
//! written. Members are bound in order of id, and the first member's answer determines the cluster's id. A
//! retry after a failure, or a simultaneous bootstrap from another server, therefore completes the same
//! cluster. The first member's key becomes the cluster's, for the same reason.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_tls::ClusterKey;
use futures_util::future::join_all;
use openraft::errors::{InitializeError, RaftError};
use tokio::time::{Instant, sleep};

use crate::lifecycle::blocking;
use crate::member::{Binding, Inspection, KeyTerms};
use crate::server::Server;
use crate::types::MemberInfo;
use crate::{ClusterId, Error, Member, ServerId, peer};

const MAX_MEMBERS: usize = 64;
const MAX_FIELD_BYTES: usize = 1024;
const FIRST_ENTRY_WAIT: Duration = Duration::from_secs(10);
const RETRY_FOR: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

impl Server {
    /// A handshake fails if a simultaneous bootstrap replaces either end's key during it, so a quick failure to reach
    /// a member is tried again.
    pub async fn bootstrap(&self, members: Vec<Member>) -> Result<ClusterId, Error> {
        let began = Instant::now();
        loop {
            match self.try_bootstrap(members.clone()).await {
                Err(Error::Unreachable(_)) if began.elapsed() < RETRY_FOR => sleep(RETRY_PAUSE).await,
                outcome => return outcome,
            }
        }
    }

    async fn try_bootstrap(&self, mut members: Vec<Member>) -> Result<ClusterId, Error> {
        members.sort_by_key(|member| member.id);
        check_members(&members, &self.me)?;
        let initial_members: Vec<ServerId> = members.iter().map(|member| member.id).collect();
        let present = self.members();
        if let Some(cluster) = self.identity.cluster().filter(|_| !present.is_empty()) {
            let same = present.iter().map(|member| member.id).eq(initial_members);
            ensure!(same, refused!("{} belongs to cluster {cluster}, which has other members", self.me.name));
            return Ok(cluster);
        }

        let (cluster, key) = self.inspect_all(&members, &initial_members).await?;
        let terms = KeyTerms { key, has_old_peers: false };
        let mut binding =
            Binding { cluster: cluster.unwrap_or_else(|| ClusterId(rand::random())), initial_members };
        for (position, member) in members.iter().enumerate() {
            let actual = self.bind_member(member, binding.clone(), &terms).await?;
            let same_members = actual.initial_members == binding.initial_members;
            let same_cluster = position == 0 || actual.cluster == binding.cluster;
            ensure!(same_members && same_cluster, in_other_cluster(member, actual.cluster));
            binding = actual;
        }

        let members = members.into_iter().map(|member| (member.id, MemberInfo::from(member)));
        match self.raft.initialize(BTreeMap::from_iter(members)).await {
            // `NotAllowed` means that another server has bootstrapped the same members first.
            Ok(()) | Err(RaftError::APIError(InitializeError::NotAllowed(_))) => {}
            Err(RaftError::APIError(error)) => return Err(Error::Refused(error.to_string())),
            Err(RaftError::Fatal(_)) => return Err(Error::Stopped),
        }
        let wait = self.raft.wait(Some(FIRST_ENTRY_WAIT));
        let known = wait.metrics(|now| now.membership_config.log_id().is_some(), "the first entry").await;
        known.map(|_| binding.cluster).map_err(|_| Error::NoLeader)
    }

    /// Checks that every member may take part. Returns the cluster id that some are already bound to or
    /// configured for, and the first member's key.
    async fn inspect_all(
        &self,
        members: &[Member],
        initial_members: &[ServerId],
    ) -> Result<(Option<ClusterId>, Option<ClusterKey>), Error> {
        let inspect = async |member: &Member| {
            if member.id == self.me.id {
                return Ok(self.inspection());
            }
            self.peers.uncached(member).inspect().await.map_err(|failure| failure.to_error(member))
        };
        let mut cluster = None;
        let mut keys = Vec::new();
        for (member, inspection) in members.iter().zip(join_all(members.iter().map(inspect)).await) {
            let Inspection { name, binding, required_cluster, key } = inspection?;
            keys.push(key);
            let Member { peer_address, name: expected, .. } = member;
            ensure!(name == *expected, refused!("the server at {peer_address} is {name}, not {expected}"));
            if let Some(other) = binding.as_ref().filter(|binding| binding.initial_members != initial_members)
            {
                return Err(in_other_cluster(member, other.cluster));
            }
            if let Some(claimed) = binding.map(|binding| binding.cluster).or(required_cluster) {
                ensure!(*cluster.get_or_insert(claimed) == claimed, in_other_cluster(member, claimed));
            }
        }
        let key = keys.into_iter().next().flatten().map(|pem| ClusterKey::from_pem(&pem)).transpose();
        Ok((cluster, key.map_err(|error| refused!("the first server's key is unusable: {error}"))?))
    }

    /// Gives every member this server's key.
    pub async fn share_key(&self) -> Result<(), Error> {
        let binding = self.identity.binding().ok_or(Error::NotBootstrapped)?;
        let terms = KeyTerms { key: Some(self.keys.current()), has_old_peers: self.keys.has_old_peers() };
        let mut others = self.members();
        others.retain(|member| member.id != self.me.id);
        for member in &others {
            // Two servers that both did this could leave the members with different keys.
            ensure!(self.leadership().leader_period.is_some(), Error::NotLeader);
            let actual = self.peers.bind(member, binding.clone(), &terms).await?;
            ensure!(actual == *binding, in_other_cluster(member, actual.cluster));
        }
        Ok(())
    }

    async fn bind_member(
        &self,
        member: &Member,
        binding: Binding,
        terms: &KeyTerms,
    ) -> Result<Binding, Error> {
        if member.id == self.me.id {
            return self.bind(binding, terms.clone()).await;
        }
        self.peers.bind(member, binding, terms).await
    }

    pub fn inspection(&self) -> Inspection {
        let binding = self.identity.binding().cloned();
        let key = (!self.keys.has_old_peers()).then(|| self.keys.current().pem().to_owned());
        Inspection { name: self.me.name.clone(), binding, required_cluster: self.config.cluster, key }
    }

    /// Binds this server's directory unless it is bound already, and returns the binding that is in effect.
    pub async fn bind(&self, binding: Binding, terms: KeyTerms) -> Result<Binding, Error> {
        if let Some(required) = self.config.cluster.filter(|&required| required != binding.cluster) {
            return Err(in_other_cluster(&self.me, required));
        }
        let identity = self.identity.clone();
        let keys = self.keys.clone();
        blocking(move || keys.bind(&identity, binding, terms)).await.map_err(|error| {
            self.lifecycle.fail(format_args!("cannot write to {}: {error}", self.config.dir.display()));
            Error::Stopped
        })
    }
}

pub fn check_members(members: &[Member], me: &Member) -> Result<(), Error> {
    ensure!(members.len() <= MAX_MEMBERS, refused!("a cluster has at most {MAX_MEMBERS} servers"));
    let is_listed = members.iter().any(|member| member.id == me.id);
    ensure!(is_listed, refused!("{} cannot initialise a cluster that leaves it out", me.name));
    let mut ids = BTreeSet::new();
    let mut names = BTreeSet::new();
    let mut addresses = BTreeSet::new();
    for Member { id, name, peer_address, client_address } in members {
        let fits = [name, peer_address, client_address].iter().all(|field| field.len() <= MAX_FIELD_BYTES);
        ensure!(fits, refused!("a server's name and addresses are at most {MAX_FIELD_BYTES} bytes each"));
        let advice = "list each server once, and give each a directory that is no copy";
        ensure!(ids.insert(id), refused!("{name} is listed twice; {advice}"));
        let advice = "restart each with a name of its own, as in `--name s1`";
        ensure!(names.insert(name), refused!("two servers are named {name}; {advice}"));
        ensure!(addresses.insert(peer_address), refused!("two servers have the address {peer_address}"));
        peer::endpoint("http", peer_address).map_err(|problem| refused!("{name}: {problem}"))?;
    }
    Ok(())
}

pub fn in_other_cluster(member: &Member, cluster: ClusterId) -> Error {
    refused!("{} belongs to another cluster, {cluster}", member.name)
}
