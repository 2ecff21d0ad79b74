//! Submitting, cancelling and looking at jobs.

use std::sync::Arc;
use std::time::Duration;

use allot_api::{proto, required};
use allot_model::{Identity, JobFilter, JobId, JobSpec, Progress, Provenance, TaskCounts};
use allot_state::{Change, Job, Reply, State};
use tracing::Span;

use super::{aside, deadline, page, page_size};
use crate::auth::Caller;
use crate::error::{Error, Result};
use crate::grpc::request_id;
use crate::server::Server;

/// The finished jobs in a list that is not of all.
const RECENT_JOBS: usize = 20;
/// Keeps a page of tasks with long values a small message.
const VALUE_BYTES_IN_A_PAGE: usize = 1 << 20;

/// A copy of the state that does not have the job yet is asked what it would make of it.
fn warnings(state: &State, job: JobId, author: &Identity, change: &Change) -> Option<Vec<String>> {
    let of = |state: &State, job| Some(allot_policy::submission_warnings(state, state.jobs().get(job)?));
    of(state, job).or_else(|| match state.dry_run(author, change.clone()) {
        Ok((Reply::Submitted { job, .. }, state)) => of(&state, job),
        _ => None,
    })
}

fn list(caller: &Caller, filter: &JobFilter, request: &proto::ListJobsRequest) -> proto::ListJobsResponse {
    let jobs = caller.state.jobs();
    let size = page_size(request.limit);
    let ids = match request.from {
        from @ 1.. if request.newest_first => JobId(0)..=JobId(from),
        from => JobId(from)..=JobId(u64::MAX),
    };
    let passes = |job: &&Arc<Job>| {
        ids.contains(&job.id)
            && filter.admits(job.id, &job.spec, &job.queue_path, &job.user, || job.progress())
            && (!request.managed || caller.state.may_manage(caller.identity(), job))
    };
    let mut candidates: Box<dyn DoubleEndedIterator<Item = _>> =
        match request.all && !filter.is_for_live_jobs() {
            true => Box::new(jobs.all().range(ids.clone()).map(|(_, job)| job)),
            false => Box::new(jobs.live_in(ids.clone())),
        };
    if request.newest_first {
        candidates = Box::new(candidates.rev());
    }
    let recent = jobs.finished().iter().rev().filter_map(|(_, id)| jobs.get(*id));
    let recent = recent.take(if request.all { 0 } else { RECENT_JOBS }).filter(passes);
    let mut listed = Vec::from_iter(candidates.filter(passes).take(size + 1).chain(recent));
    listed.sort_by_key(|job| if request.newest_first { !job.id.0 } else { job.id.0 });
    let (listed, next) = page(listed.into_iter(), size);
    proto::ListJobsResponse {
        jobs: listed.iter().map(|job| job.summary().into()).collect(),
        next: next.map(|job| job.id.0),
    }
}

impl Server {
    pub(crate) async fn submit(
        &self,
        caller: Caller,
        request: proto::SubmitRequest,
    ) -> Result<proto::SubmitResponse> {
        let spec: JobSpec = required(request.spec, "spec")?;
        let provenance = Provenance {
            request: request_id(&request.request_id)?,
            trace: allot_telemetry::trace_of(&Span::current()).map(Into::into),
        };
        let spec = Arc::new(JobSpec { provenance, ..spec.with_leases_of(self.config.node_timeout) });
        let change = match request.owner.map(Identity::try_from).transpose()? {
            Some(owner) => Change::SubmitFor { owner, spec: spec.clone() },
            None if caller.identity().person().is_some() => Change::Submit(spec.clone()),
            None => return Err(Error::invalid_argument("an adapter must name the user whose job it is")),
        };
        let (id, queue) = match self.change(&caller, &request.request_id, change.clone()).await? {
            Reply::Submitted { job, queue } => (job, queue),
            other => return Err(Error::unexpected(&other)),
        };
        Span::current().record("job", id.0);
        let mut found = warnings(&self.state(), id, caller.identity(), &change);
        // Only a warning is worth the wait to be sure that this copy does not merely lag.
        if found.as_ref().is_none_or(|found| !found.is_empty())
            && let Ok(state) = self.fresh_state().await
        {
            found = warnings(&state, id, caller.identity(), &change);
        }
        let mut found = found.unwrap_or_default();
        if let Some(named) = spec.queue.as_ref().filter(|named| named.name() != queue.name()) {
            found.push(format!("the placement rules put the job in {queue}, not in {named}"));
        }
        Ok(proto::SubmitResponse { id: id.0, warnings: found, queue: queue.to_string() })
    }

    pub(crate) async fn cancel(
        &self,
        caller: Caller,
        request: proto::CancelRequest,
    ) -> Result<proto::CancelResponse> {
        let job = required(request.job, "job")?;
        let grace = request.grace_ms.map(Duration::from_millis);
        match self.change(&caller, &request.request_id, Change::Cancel { job, grace }).await? {
            Reply::Cancelled { job, already_finished } => {
                Ok(proto::CancelResponse { id: job.0, already_finished })
            }
            other => Err(Error::unexpected(&other)),
        }
    }

    pub(crate) async fn get_job(&self, caller: Caller, request: proto::GetJobRequest) -> Result<proto::Job> {
        let mut job = caller.job(required(request.job, "job"))?;
        let with_commands = caller.state.may_manage(caller.identity(), &job);
        let auth = caller.release_state();
        let known = request.known.map(TaskCounts::from);
        let is_news = |job: &Job| !job.is_live() || known.is_some_and(|known| known != job.counts());
        if request.wait_ms > 0 && !is_news(&job) {
            let deadline = deadline(request.wait_ms);
            let mut states = self.states.clone();
            let waiting = async {
                loop {
                    let Some(now) = states.borrow_and_update().jobs().get(job.id).cloned() else { break };
                    job = now;
                    if is_news(&job) || !self.hold(&mut states, deadline).await {
                        break;
                    }
                }
            };
            self.idly(&auth, waiting).await?;
        }
        Ok(job.view(with_commands).into())
    }

    pub(crate) async fn get_spec(
        &self,
        caller: Caller,
        request: proto::GetSpecRequest,
    ) -> Result<proto::JobSpec> {
        let job = caller.managed_job(required(request.job, "job"))?;
        match job.spec.driven {
            true => Err(Error::failed_precondition(format!(
                "an adapter drives job {}, so it has no job file",
                job.id
            ))),
            false => Ok((&*job.spec).into()),
        }
    }

    pub(crate) async fn explain(
        self: &Arc<Self>,
        caller: Caller,
        request: proto::ExplainRequest,
    ) -> Result<proto::Explanation> {
        let job = caller.job(required(request.job, "job"))?;
        let explanation = self.observe(move |observer, state, now| {
            observer.explain(state, state.jobs().get(job.id).unwrap_or(&job), now)
        });
        Ok(explanation.await?.into())
    }

    pub(crate) async fn list_jobs(
        &self,
        caller: Caller,
        mut request: proto::ListJobsRequest,
    ) -> Result<proto::ListJobsResponse> {
        let filter = request.filter.take().unwrap_or_default().try_into()?;
        aside(move || list(&caller, &filter, &request)).await
    }

    pub(crate) async fn list_tasks(
        &self,
        caller: Caller,
        request: proto::ListTasksRequest,
    ) -> Result<proto::ListTasksResponse> {
        let only = Progress::try_from(request.state()).ok();
        let job = caller.job(required(request.job, "job"))?;
        let from = request.from.unwrap_or_default();
        let (mut tasks, mut next) =
            page(job.tasks(caller.state.nodes(), (from.group, from.index), only), page_size(request.limit));
        let is_open = caller.state.may_manage(caller.identity(), &job);
        let mut bytes = 0;
        for at in (0..tasks.len()).filter(|_| is_open) {
            if bytes > VALUE_BYTES_IN_A_PAGE {
                next = tasks.drain(at..).next();
                break;
            }
            let (group, task) = &mut tasks[at];
            // A finished job's list may have been evicted.
            let Ok(values) = self.values_of(&job, *group, task.index).await else { break };
            bytes += values.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>();
            task.values = values;
        }
        Ok(proto::ListTasksResponse {
            tasks: tasks.into_iter().map(|(_, task)| task.into()).collect(),
            next: next.map(|(group, task)| proto::TaskPosition { group, index: task.index }),
        })
    }
}
