//! Changing the servers, and comparing their states.

use allot_api::proto::{self, ServerChange, verification};
use allot_raft::Error as RaftError;
use allot_state::{Command, Reply};

use crate::auth::Caller;
use crate::error::{Error, Result};
use crate::peer_proto::membership_change::Change as MembershipChange;
use crate::server::Server;

impl Server {
    pub(crate) async fn add_server(
        &self,
        caller: Caller,
        request: proto::AddServerRequest,
    ) -> Result<ServerChange> {
        self.reshape(caller, MembershipChange::Add(request)).await
    }

    pub(crate) async fn remove_server(
        &self,
        caller: Caller,
        request: proto::RemoveServerRequest,
    ) -> Result<ServerChange> {
        self.reshape(caller, MembershipChange::Remove(request)).await
    }

    pub(crate) async fn transfer_leadership(
        &self,
        caller: Caller,
        request: proto::TransferLeadershipRequest,
    ) -> Result<ServerChange> {
        self.reshape(caller, MembershipChange::Transfer(request)).await
    }

    async fn reshape(&self, caller: Caller, reshape: MembershipChange) -> Result<ServerChange> {
        let by = caller.release_state().token.identity.user.clone();
        let leader = self.replica.leadership().borrow().leader;
        self.request_membership_change(leader.ok_or_else(|| Error::from(RaftError::NoLeader))?, reshape, &by)
            .await
    }

    pub(crate) async fn verify(&self, _: Caller, _: proto::VerifyRequest) -> Result<proto::Verification> {
        let index = match self.commit(&Command::ConsistencyCheck).await? {
            Reply::ConsistencyCheck(index) => index,
            other => return Err(Error::unexpected(&other)),
        };
        let servers = self.digests_at(index).await.into_iter().map(|(member, digest)| verification::Server {
            name: member.name,
            sha256: digest.map(|digest| digest.0.into()),
        });
        Ok(proto::Verification { index, servers: servers.collect() })
    }
}
