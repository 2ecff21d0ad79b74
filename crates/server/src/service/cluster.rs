//! Founding a cluster, and showing its servers.

use std::collections::BTreeMap;

use allot_api::proto;
use allot_model::{ClusterView, ServerIdentity, ServerRole, ServerView, check_identifier};
use allot_raft::{Error as RaftError, Member, MemberStatus, Role, ServerId};
use allot_state::{Command, Rejection};
use futures_util::future::join_all;

use crate::auth::Caller;
use crate::error::{Error, Result};
use crate::grpc::token_hash;
use crate::peer_proto::Release;
use crate::server::Server;

impl Server {
    pub(crate) fn cluster_id(&self) -> Result<String> {
        self.replica.cluster().map(|id| id.to_string()).ok_or_else(|| Error::from(RaftError::NotBootstrapped))
    }

    pub(crate) async fn identify(&self, _: proto::IdentifyRequest) -> Result<proto::ServerIdentity> {
        let Member { id, name, peer_address, client_address } = self.replica.me();
        Ok(ServerIdentity {
            id: id.0,
            name,
            address: client_address,
            peer_address,
            cluster: self.cluster_id().ok(),
            version: allot_model::format::LATEST,
        }
        .into())
    }

    /// The cluster is founded by its first token, so a founding that broke off can be done again.
    pub(crate) async fn init(&self, request: proto::InitRequest) -> Result<proto::InitResponse> {
        let token = token_hash(&request.token_sha256)?;
        check_identifier("user", &request.user)?;
        let state = self.state();
        if state.is_bootstrapped() && state.tokens().find(&token).is_none() {
            return Err(Rejection::AlreadyBootstrapped.into());
        }
        let member = |server: proto::ServerIdentity| Member {
            id: ServerId(server.id),
            name: server.name,
            peer_address: server.peer_address,
            client_address: server.address,
        };
        let cluster = match self.replica.bootstrap(request.servers.into_iter().map(member).collect()).await {
            Err(error @ (RaftError::Refused(_) | RaftError::Unreachable(_))) => {
                Err(Error::failed_precondition(error))
            }
            result => result.map_err(Error::from),
        }?;
        self.commit(&Command::Bootstrap { admin: request.user.into(), token }).await?;
        // So that the first job can use every feature. If this fails, the leader tries again by itself.
        self.raise_version().await;
        Ok(proto::InitResponse { cluster: cluster.to_string() })
    }

    pub(crate) async fn get_cluster(&self, _: Caller, _: proto::GetClusterRequest) -> Result<proto::Cluster> {
        let releases = self
            .replica
            .members()
            .into_iter()
            .map(async |member| (member.id, self.release_of(member.id).await));
        let (survey, releases) = tokio::join!(self.replica.member_statuses(), join_all(releases));
        let mut releases = BTreeMap::from_iter(releases);
        let view = |status: MemberStatus| server_view(releases.remove(&status.member.id).flatten(), status);
        let servers: Vec<_> = survey.into_iter().map(view).collect();
        // For a moment after an election, the leader before may not know yet. It is the one behind.
        let leaders = servers.iter().filter(|server| server.role == ServerRole::Leader);
        let leader = leaders.max_by_key(|server| server.applied).map(|server| server.name.clone());
        Ok(ClusterView { id: self.cluster_id()?, leader, version: self.state().version(), servers }.into())
    }
}

fn server_view(release: Option<Release>, MemberStatus { member, role, applied }: MemberStatus) -> ServerView {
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
        version: release.as_ref().map(|release| release.version),
        release: release.map(|release| release.name),
    }
}
