//! Every call that a server takes, and who may make it.

mod health;
mod status;

use std::sync::Arc;

use allot_api::proto::agents_server::Agents;
use allot_api::proto::allot_server::Allot;
use allot_model::{RequestId, TokenHash};
use axum::extract;
use axum::middleware::Next;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::auth::{Audience, Caller, Protocol, Reads, Rule, Size};
use crate::error::{Error, Result};
use crate::server::Server;
use crate::service::proto;

/// Makes [`RULES`], and serves each call of `Allot` with the server's method that is named beside it.
macro_rules! calls {
    (
        with_token {
            $($name:ident: $audience:ident, $reads:ident, $size:ident => $call:ident($request:ident) -> $reply:ident;)+
        }
        open { $($open_name:ident => $open_call:ident($open_request:ident) -> $open_reply:ident;)+ }
        other_services { $($path:literal: $other_audience:ident, $other_size:ident;)+ }
    ) => {
        pub(crate) const RULES: &[Rule] = &[
            $(rule(concat!("/allot.v1.Allot/", stringify!($name)), Audience::$audience, Reads::$reads, Size::$size),)+
            $(rule(concat!("/allot.v1.Allot/", stringify!($open_name)), Audience::Anyone, Reads::Local, Size::Small),)+
            $(rule($path, Audience::$other_audience, Reads::Local, Size::$other_size),)+
        ];

        #[tonic::async_trait]
        impl Allot for Service {
            type BackupStream = proto::BackupStream;

            $(async fn $call(&self, mut request: Request<proto::$request>) -> Result<Response<proto::$reply>, Status> {
                Ok(Response::new(self.0.$call(Caller::of(&mut request)?, request.into_inner()).await?))
            })+
            $(async fn $open_call(
                &self,
                request: Request<proto::$open_request>,
            ) -> Result<Response<proto::$open_reply>, Status> {
                Ok(Response::new(self.0.$open_call(request.into_inner()).await?))
            })+
        }
    };
}

calls! {
    with_token {
        Submit:             UsersAndAdapters, Local,  Small => submit(SubmitRequest) -> SubmitResponse;
        Cancel:             UsersAndAdapters, Local,  Small => cancel(CancelRequest) -> CancelResponse;
        ChangeJob:          Users,            Local,  Small => change_job(ChangeJobRequest) -> ChangeJobResponse;
        Rehearse:           Users,            Latest, Large => rehearse(RehearseRequest) -> Rehearsal;
        GetSpec:            Users,            Latest, Large => get_spec(GetSpecRequest) -> JobSpec;
        SetSchedule:        Users,            Latest, Small => set_schedule(SetScheduleRequest) -> SetScheduleResponse;
        ListSchedules:      Users,            Latest, Large => list_schedules(ListSchedulesRequest) -> ListSchedulesResponse;
        RemoveSchedule:     Users,            Local,  Small => remove_schedule(RemoveScheduleRequest) -> RemoveScheduleResponse;
        GetJob:             UsersAndAdapters, Latest, Small => get_job(GetJobRequest) -> Job;
        Explain:            UsersAndAdapters, Latest, Large => explain(ExplainRequest) -> Explanation;
        ListJobs:           UsersAndAdapters, Latest, Large => list_jobs(ListJobsRequest) -> ListJobsResponse;
        ListTasks:          UsersAndAdapters, Latest, Large => list_tasks(ListTasksRequest) -> ListTasksResponse;
        ReadLogs:           UsersAndAdapters, Latest, Large => read_logs(ReadLogsRequest) -> ReadLogsResponse;
        ListOutputs:        UsersAndAdapters, Latest, Large => list_outputs(ListOutputsRequest) -> ListOutputsResponse;
        FindBlobs:          Users,            Latest, Small => find_blobs(FindBlobsRequest) -> FindBlobsResponse;
        UploadBlob:         UsersAndNodes,    Local,  Small => upload_blob(UploadBlobRequest) -> UploadBlobResponse;
        ReadBlob:           AnyToken,         Latest, Large => read_blob(ReadBlobRequest) -> ReadBlobResponse;
        ListBlobs:          Users,            Latest, Large => list_blobs(ListBlobsRequest) -> ListBlobsResponse;
        PinBlob:            Users,            Local,  Small => pin_blob(PinBlobRequest) -> PinBlobResponse;
        RemoveBlob:         Users,            Local,  Small => remove_blob(RemoveBlobRequest) -> RemoveBlobResponse;
        ListQueues:         UsersAndAdapters, Latest, Large => list_queues(ListQueuesRequest) -> ListQueuesResponse;
        ApplyQueues:        Admins,           Latest, Large => apply_queues(ApplyQueuesRequest) -> ApplyQueuesResponse;
        ExportQueues:       Users,            Latest, Large => export_queues(ExportQueuesRequest) -> ExportQueuesResponse;
        ListPreemptions:    Users,            Latest, Large => list_preemptions(ListPreemptionsRequest) -> ListPreemptionsResponse;
        GetHistory:         Users,            Latest, Large => get_history(GetHistoryRequest) -> GetHistoryResponse;
        GetUsage:           Users,            Latest, Large => get_usage(GetUsageRequest) -> Usage;
        ListPools:          UsersAndAdapters, Latest, Large => list_pools(ListPoolsRequest) -> ListPoolsResponse;
        ListNodes:          UsersAndAdapters, Latest, Large => list_nodes(ListNodesRequest) -> ListNodesResponse;
        ChangeNode:         Admins,           Local,  Small => change_node(ChangeNodeRequest) -> ChangeNodeResponse;
        ListEvents:         UsersAndAdapters, Latest, Large => list_events(ListEventsRequest) -> ListEventsResponse;
        AttachAdapter:      Adapters,         Latest, Small => attach_adapter(AttachAdapterRequest) -> AttachAdapterResponse;
        Steer:              Adapters,         Local,  Small => steer(SteerRequest) -> SteerResponse;
        WatchAdapter:       Adapters,         Latest, Large => watch_adapter(WatchAdapterRequest) -> WatchAdapterResponse;
        ListObstacles:      Adapters,         Latest, Large => list_obstacles(ListObstaclesRequest) -> ListObstaclesResponse;
        PreviewJob:         Adapters,         Latest, Small => preview_job(PreviewJobRequest) -> PreviewJobResponse;
        CreateToken:        Admins,           Local,  Small => create_token(CreateTokenRequest) -> CreateTokenResponse;
        ListTokens:         Users,            Latest, Large => list_tokens(ListTokensRequest) -> ListTokensResponse;
        RevokeTokens:       Users,            Local,  Small => revoke_tokens(RevokeTokensRequest) -> RevokeTokensResponse;
        SignIn:             Users,            Local,  Small => sign_in(SignInRequest) -> SignInResponse;
        GetCluster:         Users,            Local,  Large => get_cluster(GetClusterRequest) -> Cluster;
        AddServer:          Admins,           Latest, Small => add_server(AddServerRequest) -> ServerChange;
        RemoveServer:       Admins,           Latest, Small => remove_server(RemoveServerRequest) -> ServerChange;
        TransferLeadership: Admins,           Latest, Small => transfer_leadership(TransferLeadershipRequest) -> ServerChange;
        Verify:             Admins,           Latest, Large => verify(VerifyRequest) -> Verification;
        Backup:             Admins,           Latest, Large => backup(BackupRequest) -> BackupStream;
        Restore:            Admins,           Latest, Small => restore(RestoreRequest) -> RestoreResponse;
    }
    open {
        Identify => identify(IdentifyRequest) -> ServerIdentity;
        Init => init(InitRequest) -> InitResponse;
    }
    other_services {
        "/allot.v1.Agents/Attend": Nodes, Session;
        "/grpc.health.v1.Health/Check": Anyone, Small;
        "/grpc.health.v1.Health/Watch": Anyone, Watch;
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo": Anyone, Dialogue;
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": Anyone, Dialogue;
    }
}

#[derive(Clone)]
pub(crate) struct Service(pub(crate) Arc<Server>);

/// The middleware in front of every gRPC method. A method that has no rule is refused.
pub(crate) async fn guard(
    server: extract::State<Arc<Server>>,
    request: extract::Request,
    next: Next,
) -> axum::response::Response {
    let path = request.uri().path();
    let answer = match RULES.iter().find(|rule| rule.path == path) {
        Some(rule) => server.admit(rule, Protocol::Grpc, request, |request| next.run(request)).await,
        None => Err(Error::unimplemented("there is no such call")),
    };
    answer.unwrap_or_else(|error| Status::from(error).into_http())
}

pub(crate) fn request_id(bytes: &[u8]) -> Result<RequestId> {
    let id = bytes.try_into().map_err(|_| Error::invalid_argument("request_id must be 16 random bytes"))?;
    Ok(RequestId(u128::from_le_bytes(id)))
}

pub(crate) fn token_hash(bytes: &[u8]) -> Result<TokenHash> {
    bytes.try_into().map(TokenHash).map_err(|_| Error::invalid_argument("token_sha256 must be 32 bytes"))
}

const fn rule(path: &'static str, audience: Audience, reads: Reads, size: Size) -> Rule {
    Rule { path, audience, reads, size }
}

#[tonic::async_trait]
impl Agents for Service {
    type AttendStream = ReceiverStream<Result<proto::ServerMessage, Status>>;

    async fn attend(
        &self,
        mut request: Request<Streaming<proto::AgentMessage>>,
    ) -> Result<Response<Self::AttendStream>, Status> {
        Ok(Response::new(crate::agents::attend(
            self.0.clone(),
            Caller::of(&mut request)?,
            request.into_inner(),
        )))
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use prost_types::FileDescriptorSet;

    use super::*;

    #[test]
    fn every_call_of_the_protocol_has_one_rule() {
        let sets = [
            proto::DESCRIPTORS,
            tonic_health::pb::FILE_DESCRIPTOR_SET,
            tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET,
            tonic_reflection::pb::v1alpha::FILE_DESCRIPTOR_SET,
        ];
        let mut declared = Vec::new();
        for file in sets.into_iter().flat_map(|set| FileDescriptorSet::decode(set).unwrap().file) {
            for service in &file.service {
                let path = |method| format!("/{}.{}/{method}", file.package(), service.name());
                declared.extend(service.method.iter().map(|method| path(method.name())));
            }
        }
        let mut ruled = Vec::from_iter(RULES.iter().map(|rule| rule.path));
        declared.sort();
        ruled.sort();
        assert_eq!(ruled, declared);
    }
}
