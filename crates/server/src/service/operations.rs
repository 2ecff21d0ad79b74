//! Changing the servers, and comparing their states.

use allot_api::proto::{self, ServerChange, verification};
use allot_raft::Error;
use allot_state::{Command, Reply};
use tonic::Status;

use crate::gate::Caller;
use crate::membership::Reshape;
use crate::server::Server;
use crate::status;

impl Server {
    pub(super) async fn add_server(
        &self,
        caller: Caller,
        request: proto::AddServerRequest,
    ) -> Result<ServerChange, Status> {
        self.reshape(caller, Reshape::Add(request)).await
    }

    pub(super) async fn remove_server(
        &self,
        caller: Caller,
        request: proto::RemoveServerRequest,
    ) -> Result<ServerChange, Status> {
        self.reshape(caller, Reshape::Remove(request)).await
    }

    pub(super) async fn transfer_leadership(
        &self,
        caller: Caller,
        request: proto::TransferLeadershipRequest,
    ) -> Result<ServerChange, Status> {
        self.reshape(caller, Reshape::Transfer(request)).await
    }

    async fn reshape(&self, caller: Caller, reshape: Reshape) -> Result<ServerChange, Status> {
        let by = caller.release_state().token.identity.user.clone();
        let leader = self.replica.leadership().borrow().leader;
        self.reshape_through(leader.ok_or_else(|| status::of_log(Error::NoLeader))?, reshape, &by).await
    }

    pub(super) async fn verify(
        &self,
        _: Caller,
        _: proto::VerifyRequest,
    ) -> Result<proto::Verification, Status> {
        let index = match self.commit(&Command::ConsistencyCheck).await? {
            Reply::ConsistencyCheck(index) => index,
            other => return Err(status::unexpected(&other)),
        };
        let servers = self.digests_at(index).await.into_iter().map(|(member, digest)| verification::Server {
            name: member.name,
            sha256: digest.map(|digest| digest.0.into()),
        });
        Ok(proto::Verification { index, servers: servers.collect() })
    }
}
