//! Queues, nodes, the cache and the servers.

use allot_api::proto;
use allot_model::{
    AttemptId, BlobView, ClusterView, Digest, HistoryView, JobId, NodeState, NodeView, PoolView, Preempted,
    PreemptionView, QueueView, TaskId, UsageReport, parse_duration,
};
use axum::Json;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use schemars::{JsonSchema, SchemaGenerator};
use serde::Deserialize;
use serde_json::{Value, json};

use super::exchange::{Answer, Call, Limit, Page, Reply, view, views};
use crate::auth::{Caller, check_token};
use crate::error::Result;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct QueuesQuery {
    /// Only this queue and those below it.
    under: Option<String>,
    /// Unless it is 0, the deepest levels are left out until so few remain, or only the first queue's children.
    #[serde(default)]
    most: u32,
    /// Lets the answer of a large and busy cluster be up to 10 s old. For whoever asks over and over.
    #[serde(default)]
    stale: bool,
}

pub(super) async fn queues(Call { server, caller, query, .. }: Call<QueuesQuery>) -> Answer<Vec<QueueView>> {
    let QueuesQuery { under, most, stale } = query;
    views(server.list_queues(caller, proto::ListQueuesRequest { under, most, stale }).await?.queues).map(Json)
}

pub(super) async fn history(Call { server, caller, subject, .. }: Call) -> Answer<Vec<HistoryView>> {
    views(server.get_history(caller, proto::GetHistoryRequest { queue: subject }).await?.histories).map(Json)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct PreemptionsQuery {
    /// 100 by default. 1000 are kept.
    limit: Option<Limit>,
}

pub(super) async fn preemptions(
    Call { server, caller, query, .. }: Call<PreemptionsQuery>,
) -> Answer<Vec<PreemptionView>> {
    let reply = server
        .list_preemptions(caller, proto::ListPreemptionsRequest { limit: Limit::of(query.limit)? })
        .await?;
    Ok(Json(views::<Preempted, _>(reply.preemptions)?.into_iter().map(Into::into).collect()))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct UsageQuery {
    /// How far back to go; `7d` by default.
    since: Option<String>,
    /// What to sum by; `queue,user,pool` by default.
    by: Option<String>,
}

pub(super) async fn usage(Call { server, caller, query, .. }: Call<UsageQuery>) -> Answer<UsageReport> {
    let span = parse_duration(query.since.as_deref().unwrap_or("7d"))?;
    let by = query.by.as_deref().unwrap_or("queue,user,pool").split_terminator(',').map(Into::into).collect();
    view(server.get_usage(caller, proto::GetUsageRequest { span_ms: allot_api::millis(span), by }).await?)
        .map(Json)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NodesQuery {
    /// A part of a name, or a label as `KEY=VALUE`.
    search: Option<String>,
    pool: Option<String>,
    state: Option<NodeState>,
    /// The `next` of the page before.
    from: Option<String>,
    /// 100 by default.
    limit: Option<Limit>,
}

pub(super) async fn nodes(Call { server, caller, query, .. }: Call<NodesQuery>) -> Answer<Page<NodeView>> {
    let request = proto::ListNodesRequest {
        from: query.from.unwrap_or_default(),
        pool: query.pool,
        state: query.state.map_or(proto::node::State::Unspecified, Into::into).into(),
        search: query.search.unwrap_or_default(),
        limit: Limit::of(query.limit)?,
    };
    let reply = server.list_nodes(caller, request).await?;
    Ok(Json(Page { items: views(reply.nodes)?, next: reply.next }))
}

pub(super) async fn pools(Call { server, caller, .. }: Call) -> Answer<Vec<PoolView>> {
    views(server.list_pools(caller, proto::ListPoolsRequest {}).await?.pools).map(Json)
}

pub(super) async fn servers(Call { server, caller, .. }: Call) -> Answer<ClusterView> {
    view(server.get_cluster(caller, proto::GetClusterRequest {}).await?).map(Json)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct BlobsQuery {
    /// The `next` of the page before.
    from: Option<String>,
    /// 100 by default.
    limit: Option<Limit>,
}

pub(super) async fn blobs(Call { server, caller, query, .. }: Call<BlobsQuery>) -> Answer<Page<BlobView>> {
    let from: Digest = query.from.as_deref().map(str::parse).transpose()?.unwrap_or_default();
    let reply = server
        .list_blobs(caller, proto::ListBlobsRequest { from: from.0.into(), limit: Limit::of(query.limit)? })
        .await?;
    let next = reply.next.and_then(|bytes| Some(Digest(bytes.try_into().ok()?).to_string()));
    Ok(Json(Page { items: views(reply.blobs)?, next }))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct DownloadQuery {
    /// With `group` and `index`, lets a queue's admin read the blob as that task's outputs.
    job: Option<u64>,
    /// The group's position in its job.
    #[serde(default)]
    group: u32,
    #[serde(default)]
    index: u32,
}

pub(super) struct Download(u64, axum::body::Body);

impl IntoResponse for Download {
    fn into_response(self) -> Response {
        (
            [
                (CONTENT_TYPE, "application/octet-stream"),
                (CONTENT_DISPOSITION, "attachment"),
                (CONTENT_LENGTH, &self.0.to_string()),
            ],
            self.1,
        )
            .into_response()
    }
}

impl Reply for Download {
    fn describe(_: &mut SchemaGenerator) -> Value {
        json!({ "application/octet-stream": {} })
    }
}

pub(super) async fn download(
    Call { server, caller, subject, query, .. }: Call<DownloadQuery>,
) -> Result<Download> {
    let digest: Digest = subject.parse()?;
    let task = query.job.map(|job| TaskId { job: JobId(job), group: query.group, index: query.index });
    let auth = caller.release_state();
    let piece = move |offset| {
        let server = server.clone();
        let auth = auth.clone();
        let request = proto::ReadBlobRequest {
            sha256: digest.0.into(),
            offset,
            outputs_of: task.map(|task| AttemptId { task, number: 0 }.into()),
        };
        async move {
            let state = server.state();
            check_token(&state, &auth.token)?;
            server.read_blob(Caller { state, auth }, request).await
        }
    };
    let first = piece(0).await?;
    let size = first.size;
    let rest = (0..first.size).step_by(allot_model::limits::BLOB_PIECE).skip(1);
    let pieces = stream::iter([Ok(first)]).chain(stream::iter(rest).then(piece));
    Ok(Download(size, axum::body::Body::from_stream(pieces.map(|piece| piece.map(|piece| piece.data)))))
}
