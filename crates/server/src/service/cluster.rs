//! Founding a cluster, and showing its servers.

use std::collections::BTreeMap;

use allot_api::proto;
use allot_model::{ClusterView, ServerIdentity, ServerRole, ServerView, check_identifier};
use allot_raft::{Error, Member, MemberStatus, Role, ServerId};
use allot_state::{Command, Rejection};
use futures_util::future::join_all;
use tonic::Status;

use crate::gate::{Caller, token_hash};
use crate::server::Server;
use crate::status;
use crate::version::Release;

impl Server {
    pub(crate) fn cluster_id(&self) -> Result<String, Status> {
        self.replica.cluster().map(|id| id.to_string()).ok_or_else(|| status::of_log(Error::NotBootstrapped))
    }

    pub(super) async fn identify(&self, _: proto::IdentifyRequest) -> Result<proto::ServerIdentity, Status> {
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
    pub(super) async fn init(&self, request: proto::InitRequest) -> Result<proto::InitResponse, Status> {
        let token = token_hash(&request.token_sha256)?;
        check_identifier("user", &request.user).map_err(status::invalid)?;
        let state = self.state();
        if state.is_bootstrapped() && state.tokens().find(&token).is_none() {
            return Err(status::of_rejection(&Rejection::AlreadyBootstrapped, &state));
        }
        let member = |server: proto::ServerIdentity| Member {
            id: ServerId(server.id),
            name: server.name,
            peer_address: server.peer_address,
            client_address: server.address,
        };
        let cluster = match self.replica.bootstrap(request.servers.into_iter().map(member).collect()).await {
            Err(error @ (Error::Refused(_) | Error::Unreachable(_))) => {
                Err(Status::failed_precondition(error.to_string()))
            }
            result => result.map_err(status::of_log),
        }?;
        self.commit(&Command::Bootstrap { admin: request.user.into(), token }).await?;
        // So that the first job can use every feature. If this fails, the leader tries again by itself.
        self.raise_version().await;
        Ok(proto::InitResponse { cluster: cluster.to_string() })
    }

    pub(crate) async fn get_cluster(
        &self,
        _: Caller,
        _: proto::GetClusterRequest,
    ) -> Result<proto::Cluster, Status> {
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
