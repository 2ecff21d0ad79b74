//! Bootstrapping a cluster, showing and changing its servers, and comparing their states.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_api::proto::ServerChange;
use allot_model::{
    ClusterView, Digest, Name, ServerIdentity, ServerRole, ServerView, TokenHash, check_identifier, format,
};
use allot_raft::{CLOCK_TOLERANCE, ClusterId, Error as RaftError, Member, MemberStatus, Role, ServerId};
use allot_state::{Command, Rejection, Reply};
use allot_tls::Proof;
use futures_util::future::join_all;

use crate::auth::Caller;
use crate::error::{Error, Result, Unready};
use crate::peer_proto::Release;
use crate::peer_proto::membership_change::Change as MembershipChange;
use crate::server::Server;

const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_PROOFS: usize = 4;
const NO_PROOF: &str = "initialising a server takes proof that it is yours. Put the CA's key beside --ca, as ca.key \
    beside ca.pem; or call the first server on loopback, as its user or root; or give --key, with that server's \
    TLS key or the cluster.key in its directory";

/// These operations need no token.
impl Server {
    pub fn identify(&self) -> ServerIdentity {
        let Member { id, name, peer_address, client_address: address } = self.replica.me();
        let cluster = self.cluster_id().ok();
        ServerIdentity { id: id.0, name, address, peer_address, cluster, version: format::LATEST }
    }

    /// Bootstraps a cluster of `servers`. The cluster counts as bootstrapped only once it has the first admin's
    /// token, so a call that was interrupted can be made again. One of `proofs` must sign `request`.
    pub async fn init(
        &self,
        servers: Vec<ServerIdentity>,
        admin: Name,
        token: TokenHash,
        request: &[u8],
        proofs: &[Proof],
    ) -> Result<ClusterId> {
        check_identifier("user", &admin)?;
        let state = self.state();
        if state.is_bootstrapped() && state.tokens().find(&token).is_none() {
            return Err(Rejection::AlreadyBootstrapped.into());
        }
        if !proofs.iter().take(MAX_PROOFS).any(|proof| self.is_operators(proof, request)) {
            return Err(Error::permission_denied(NO_PROOF));
        }
        let member = |ServerIdentity { id, name, peer_address, address, .. }| Member {
            id: ServerId(id),
            name,
            peer_address,
            client_address: address,
        };
        let cluster = match self.replica.bootstrap(servers.into_iter().map(member).collect()).await {
            Err(error @ (RaftError::Refused(_) | RaftError::Unreachable(_))) => {
                return Err(Error::failed_precondition(error));
            }
            result => result?,
        };
        // The version rises first, because the first version has no audit log.
        self.raise_version().await?;
        self.commit(&Command::Bootstrap { admin, token }).await?;
        self.log_first_store_settings().await;
        Ok(cluster)
    }

    /// Whoever has one of these keys could act as this server anyway.
    fn is_operators(&self, proof: &Proof, request: &[u8]) -> bool {
        let mut certificates = self.config.credentials.iter().chain(&self.config.peer_credentials);
        self.replica.signing_keys().iter().any(|key| proof.is_by(key, request))
            || certificates.any(|own| proof.is_by_holder_or_issuer_of(&own.cert, request))
    }
}

impl Caller {
    /// Works even without a quorum.
    pub async fn get_cluster(&self) -> Result<ClusterView> {
        let server = self.server();
        let members = server.replica.members().into_iter();
        let releases = members.map(async |member| (member.id, server.release_of(member.id).await));
        // Clients check the version before they use a new feature, so a version that has just risen must show.
        let catch_up = async {
            if server.state().version() < format::LATEST {
                let _ = tokio::time::timeout(CATCH_UP_TIMEOUT, server.fresh_state()).await;
            }
        };
        let (statuses, releases, ()) =
            tokio::join!(server.replica.member_statuses(), join_all(releases), catch_up);
        let mut releases = BTreeMap::from_iter(releases);
        let newest = statuses.iter().filter_map(|status| status.applied).max().unwrap_or(0);
        let view =
            |status: MemberStatus| server_view(releases.remove(&status.member.id).flatten(), status, newest);
        let servers: Vec<_> = statuses.into_iter().map(view).collect();
        // Just after an election, the old leader may still claim to lead. The new leader has applied more.
        let leaders = servers.iter().filter(|server| server.role == ServerRole::Leader);
        let leader = leaders.max_by_key(|server| server.applied).map(|server| server.name.clone());
        let delay_ms = server.replica.clock().read().map_or(0, |time| time.now_ms - time.deletion_ms);
        Ok(ClusterView {
            id: server.cluster_id()?,
            leader,
            version: server.state().version(),
            servers,
            deletion_delay_seconds: delay_ms / 1000,
        })
    }

    /// Forwards a membership change or a transfer of leadership to the leader. The change and its result are
    /// protobuf messages, because they pass between servers of different releases.
    pub async fn change_membership(self, change: MembershipChange) -> Result<ServerChange> {
        let auth = self.release_state();
        let leader = auth.server.replica.leadership().borrow().leader.ok_or(Unready::NoQuorum)?;
        auth.server.request_membership_change(leader, change, &auth.token.identity.user).await
    }

    /// Runs a consistency check. Returns its index in the log, and the digest of each server that answered.
    pub async fn verify(&self) -> Result<(u64, Vec<(Member, Option<Digest>)>)> {
        match self.server().commit(&Command::ConsistencyCheck).await? {
            Reply::ConsistencyCheck(index) => Ok((index, self.server().digests_at(index).await)),
            other => Err(Error::unexpected(&other)),
        }
    }
}

/// `newest` is the highest index that any server has applied.
fn server_view(release: Option<Release>, status: MemberStatus, newest: u64) -> ServerView {
    let MemberStatus { member, role, applied, clock_offset_ms } = status;
    let behind = role.map(|_| newest - applied.unwrap_or(0));
    let role = match role {
        Some(Role::Leader) => ServerRole::Leader,
        Some(Role::Follower) => ServerRole::Follower,
        Some(Role::Candidate) => ServerRole::Candidate,
        Some(Role::Learner) => ServerRole::Learner,
        None => ServerRole::Unreachable,
    };
    ServerView {
        name: member.name,
        address: member.client_address,
        peer_address: member.peer_address,
        role,
        applied,
        behind,
        clock_offset_seconds: clock_offset_ms.map(|offset| offset as f64 / 1000.0),
        clock_is_wrong: clock_offset_ms
            .is_some_and(|offset| Duration::from_millis(offset.unsigned_abs()) > CLOCK_TOLERANCE),
        version: release.as_ref().map(|release| release.version),
        release: release.map(|release| release.name),
    }
}
