//! Jobs, their tasks and their outputs.

use allot_api::proto;
use allot_model::{
    Explanation, JobChange, JobChanged, JobFilter, JobId, JobView, OutputView, Progress, Resource, TaskView,
    parse_amount, parse_duration, parse_label,
};
use axum::Json;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::exchange::{Answer, Call, Limit, NoQuery, Page, job_ref, view, views};
use super::job_file::JobFile;

use crate::error::{Error, Result};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ListQuery {
    /// An id, or a part of a name, key or user.
    search: Option<String>,
    /// A whole name, in which `*` stands for any text.
    name: Option<String>,
    /// That queue, or one below it.
    queue: Option<String>,
    user: Option<String>,
    state: Option<Progress>,
    /// `KEY=VALUE`.
    label: Option<String>,
    /// The `next` of the page before.
    from: Option<String>,
    /// 100 by default.
    limit: Option<Limit>,
}

pub(super) async fn list(Call { server, caller, query, .. }: Call<ListQuery>) -> Answer<Page<JobView>> {
    let filter = JobFilter {
        search: query.search,
        name: query.name,
        queue: query.queue.as_deref().map(str::parse).transpose()?,
        user: query.user,
        states: Vec::from_iter(query.state),
        labels: query.label.iter().map(|label| parse_label(label)).collect::<Result<_, _>>()?,
    };
    let from = query.from.map_or(Ok(0), |from| from.parse().map_err(|_| not_a_page()))?;
    let request = proto::ListJobsRequest {
        all: true,
        newest_first: true,
        managed: false,
        from,
        filter: Some(filter.into()),
        limit: Limit::of(query.limit)?,
    };
    let reply = server.list_jobs(caller, request).await?;
    Ok(Json(Page { items: views(reply.jobs)?, next: reply.next.map(|id| id.to_string()) }))
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Submitted {
    id: JobId,
    /// Where the placement rules put it.
    queue: String,
    warnings: Vec<String>,
}

pub(super) async fn submit(
    Call { server, caller, body, request_id, .. }: Call<NoQuery, JobFile>,
) -> Answer<Submitted> {
    let request = proto::SubmitRequest { request_id, spec: Some((&body.0).into()), ..Default::default() };
    let reply = server.submit(caller, request).await?;
    Ok(Json(Submitted { id: JobId(reply.id), queue: reply.queue, warnings: reply.warnings }))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct GetQuery {
    /// How long to hold the answer back while the job is unfinished, as in `5s`. It is cut to 10 s.
    wait: Option<String>,
}

fn millis(duration: Option<String>) -> Result<Option<u64>> {
    duration.map(|text| parse_duration(&text).map(allot_api::millis)).transpose().map_err(Error::from)
}

pub(super) async fn get(Call { server, caller, subject, query, .. }: Call<GetQuery>) -> Answer<JobView> {
    let wait_ms = millis(query.wait)?.unwrap_or(0).try_into().unwrap_or(u32::MAX);
    view(server.get_job(caller, proto::GetJobRequest { job: job_ref(&subject), wait_ms, known: None }).await?)
        .map(Json)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct CancelQuery {
    /// From SIGTERM to SIGKILL, as in `30s`. By default, the job's own.
    grace: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Cancelled {
    id: JobId,
    already_finished: bool,
}

pub(super) async fn cancel(
    Call { server, caller, subject, query, request_id, .. }: Call<CancelQuery>,
) -> Answer<Cancelled> {
    let reply = server
        .cancel(
            caller,
            proto::CancelRequest { request_id, job: job_ref(&subject), grace_ms: millis(query.grace)? },
        )
        .await?;
    Ok(Json(Cancelled { id: JobId(reply.id), already_finished: reply.already_finished }))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RetryQuery {
    /// As in `3`, `3-5,9` or `GROUP.3`. By default, those that failed.
    tasks: Option<String>,
    /// For each task, as in `8Gi`.
    memory: Option<String>,
    time_limit: Option<String>,
}

pub(super) async fn retry(
    Call { server, caller, subject, query, request_id, .. }: Call<RetryQuery>,
) -> Answer<JobChanged> {
    let read = || {
        Ok::<_, allot_model::Invalid>(JobChange::Retry {
            tasks: query.tasks.iter().map(|tasks| tasks.parse()).collect::<Result<_, _>>()?,
            memory: query.memory.map(|size| parse_amount(&Resource::Memory, &size)).transpose()?,
            time_limit: query.time_limit.as_deref().map(parse_duration).transpose()?,
        })
    };
    let request =
        proto::ChangeJobRequest { request_id, job: job_ref(&subject), change: Some(read()?.into()) };
    Ok(Json((&server.change_job(caller, request).await?).into()))
}

pub(super) async fn why(Call { server, caller, subject, .. }: Call) -> Answer<Explanation> {
    view(server.explain(caller, proto::ExplainRequest { job: job_ref(&subject) }).await?).map(Json)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct TasksQuery {
    state: Option<Progress>,
    /// The `next` of the page before.
    from: Option<String>,
    /// 100 by default.
    limit: Option<Limit>,
}

pub(super) async fn tasks(
    Call { server, caller, subject, query, .. }: Call<TasksQuery>,
) -> Answer<Page<TaskView>> {
    let state = query.state.map_or(proto::Progress::Unspecified, Into::into).into();
    let request = proto::ListTasksRequest {
        job: job_ref(&subject),
        state,
        from: position(query.from)?,
        limit: Limit::of(query.limit)?,
    };
    let reply = server.list_tasks(caller, request).await?;
    Ok(Json(Page { items: views(reply.tasks)?, next: reply.next.map(spell) }))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct OutputsQuery {
    /// The `next` of the page before.
    from: Option<String>,
}

pub(super) async fn outputs(
    Call { server, caller, subject, query, .. }: Call<OutputsQuery>,
) -> Answer<Page<OutputView>> {
    let reply = server
        .list_outputs(
            caller,
            proto::ListOutputsRequest { job: job_ref(&subject), from: position(query.from)? },
        )
        .await?;
    Ok(Json(Page { items: views(reply.outputs)?, next: reply.next.map(spell) }))
}

fn spell(proto::TaskPosition { group, index }: proto::TaskPosition) -> String {
    format!("{group}.{index}")
}

fn position(from: Option<String>) -> Result<Option<proto::TaskPosition>> {
    let read = |text: String| {
        let (group, index) = text.split_once('.')?;
        Some(proto::TaskPosition { group: group.parse().ok()?, index: index.parse().ok()? })
    };
    from.map(|text| read(text).ok_or_else(not_a_page)).transpose()
}

fn not_a_page() -> Error {
    Error::invalid_argument("`from` is not the `next` of a page")
}
