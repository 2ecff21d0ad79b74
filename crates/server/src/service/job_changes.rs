//! Submitting, cancelling and changing jobs, and dry runs of a submission.

use std::sync::Arc;
use std::time::Duration;

use allot_model::{
    Identity, JobChange, JobChanged, JobId, JobRef, JobSpec, Provenance, Rehearsal, RequestId, format,
};
use allot_policy::{Planner, submission_warnings};
use allot_state::{Change, Job, Reply, State};
use schemars::JsonSchema;
use serde::Serialize;
use tracing::Span;

use super::named_jobs::Named;
use crate::auth::Caller;
use crate::error::{Error, Result};

#[derive(Serialize, JsonSchema)]
pub struct Submitted {
    pub id: JobId,
    /// Where the placement rules put it.
    pub queue: String,
    pub warnings: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Cancelled {
    pub id: JobId,
    pub already_finished: bool,
}

impl Caller {
    /// An adapter or an admin may name the `owner` of the job.
    pub async fn submit(&self, id: RequestId, spec: JobSpec, owner: Option<Identity>) -> Result<Submitted> {
        let (spec, limitations) = self.accept(spec).await?;
        let server = self.server();
        let trace = allot_telemetry::trace_of(&Span::current()).map(Into::into);
        let provenance = Provenance { request: id, trace };
        let spec = Arc::new(JobSpec {
            provenance,
            ..spec.with_leases_of(server.config.node_timeout, server.config.pause_after)
        });
        let change = match owner {
            Some(owner) => Change::SubmitFor { owner, spec: spec.clone() },
            None if self.identity().person().is_some() => Change::Submit(spec.clone()),
            None => return Err(Error::invalid_argument("an adapter must name the user whose job it is")),
        };
        let (job, queue) = match self.commit_naming(id, Named::Upstream(&spec), change.clone()).await? {
            Reply::Submitted { job, queue } => (job, queue),
            other => return Err(Error::unexpected(&other)),
        };
        Span::current().record("job", job.0);
        let mut warnings = self.warnings_for(job, &change, &server.state());
        // A warning may only mean that this server lags, so it is worth confirming against the leader's state.
        if warnings.as_ref().is_none_or(|warnings| !warnings.is_empty())
            && let Ok(state) = server.fresh_state().await
        {
            warnings = self.warnings_for(job, &change, &state);
        }
        let mut warnings = warnings.unwrap_or_default();
        if let Some(named) = spec.queue.as_ref().filter(|named| named.name() != queue.name()) {
            warnings.push(format!("the placement rules put the job in {queue}, not in {named}"));
        }
        warnings.extend(limitations);
        Ok(Submitted { id: job, queue: queue.to_string(), warnings })
    }

    /// Refuses a value that needs a higher cluster version. This server may not know yet that the version has
    /// risen, so it catches up with the leader before it refuses.
    pub async fn check_version(&self, value: &impl Serialize) -> Result<()> {
        let version = self.state.version();
        if version < format::LATEST && version < format::required_version(value) {
            format::check(self.server().fresh_state().await?.version(), value)?;
        }
        Ok(())
    }

    /// If `state` does not have the job yet, the warnings come from a dry run of its submission.
    fn warnings_for(&self, job: JobId, submission: &Change, state: &State) -> Option<Vec<String>> {
        let warnings = |state: &State, job| Some(submission_warnings(state, state.jobs().get(job)?));
        warnings(state, job).or_else(|| match state.dry_run(self.identity(), submission.clone()) {
            Ok((Reply::Submitted { job, .. }, state)) => warnings(&state, job),
            _ => None,
        })
    }

    /// Says what would become of a job if it were submitted now.
    pub async fn dry_run_job(&self, spec: JobSpec) -> Result<Rehearsal> {
        let (mut spec, _) = self.accept(spec).await?;
        // A dry run uploads no files, so the job must not refer to any.
        for launch in spec.groups.iter_mut().flat_map(|group| &mut group.launch) {
            launch.inputs.clear();
            launch.sweep = None;
        }
        let (job, state) = self.with_in_memory(Named::Upstream(&spec)).await?.submit_to_copy(spec.into())?;
        // The observer's planner must never place a task, so a new planner does the work. Going through the
        // observer still limits such work to one thread.
        self.server().observer.observe(move |_, _, now| Planner::default().dry_run(&state, &job, now)).await
    }

    /// Returns the job that a submission would make, and a copy of the state that has the job.
    pub fn submit_to_copy(&self, spec: Arc<JobSpec>) -> Result<(Arc<Job>, State)> {
        match self.dry_run(Change::Submit(spec))? {
            (Reply::Submitted { job, .. }, state) if let Some(job) = state.jobs().get(job).cloned() => {
                Ok((job, state))
            }
            (other, _) => Err(Error::unexpected(&other)),
        }
    }

    pub async fn cancel(&self, id: RequestId, job: JobRef, grace: Option<Duration>) -> Result<Cancelled> {
        match self.commit_naming(id, Named::Target(&job), Change::Cancel { job: job.clone(), grace }).await? {
            Reply::Cancelled { job, already_finished } => Ok(Cancelled { id: job, already_finished }),
            other => Err(Error::unexpected(&other)),
        }
    }

    /// Retries, updates, holds or releases a job, or cancels some of its tasks. Also returns any warnings.
    pub async fn change_job(
        &self,
        id: RequestId,
        job: JobRef,
        change: JobChange,
    ) -> Result<(JobChanged, Vec<String>)> {
        change.check()?;
        self.check_version(&change).await?;
        let may_be_unschedulable = matches!(change, JobChange::Retry { .. } | JobChange::Update(_));
        let is_retry = matches!(change, JobChange::Retry { .. });
        let named = if is_retry { Named::Retried(&job) } else { Named::Target(&job) };
        let changed = match self
            .commit_naming(id, named, Change::Job { job: job.clone(), change: change.into() })
            .await?
        {
            Reply::JobChanged(changed) => *changed,
            other => return Err(Error::unexpected(&other)),
        };
        let mut warnings = Vec::new();
        if may_be_unschedulable
            && let Ok(state) = self.server().fresh_state().await
            && let Some(job) = state.jobs().get(changed.id).filter(|job| job.is_live())
        {
            warnings = submission_warnings(&state, job);
        }
        Ok((changed, warnings))
    }
}
