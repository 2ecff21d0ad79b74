//! Showing and listing jobs, their tasks and their outputs.

use std::sync::Arc;
use std::time::Duration;

use allot_model::{
    Explanation, JobFilter, JobId, JobRef, JobSpec, JobView, OutputView, Progress, TaskCounts, TaskView,
};
use allot_state::Job;

use super::{PAGE_SIZE, Page, TaskPosition, page_size, poll_deadline};
use crate::auth::Caller;
use crate::error::{Error, Result};
use crate::threads::run_blocking;

/// How many finished jobs a list has, unless it asks for all jobs.
const RECENT_JOBS: usize = 20;
/// Keeps a page small when its tasks have long values.
const VALUE_BYTES_IN_A_PAGE: usize = 1 << 20;
/// A page of outputs is shorter than other pages, because each item may name 64 long paths as missing.
const OUTPUTS_IN_A_PAGE: usize = PAGE_SIZE / 4;

pub struct JobQuery {
    pub filter: JobFilter,
    /// Lists every job that is kept, and not only the live and recently finished jobs.
    pub all: bool,
    /// Lists only the jobs that the caller may manage.
    pub managed: bool,
    pub newest_first: bool,
    /// The id at which the page starts, or 0 for the first page.
    pub from: u64,
    pub limit: u32,
}

impl Caller {
    /// Waits up to `wait` for the job to finish, or for its counts of tasks to differ from `known`.
    pub async fn get_job(self, job: &JobRef, wait: Duration, known: Option<TaskCounts>) -> Result<JobView> {
        let mut job = self.job(job).await?;
        let with_commands = self.may_manage(&job);
        let auth = self.release_state();
        let has_changed = |job: &Job| !job.is_live() || known.is_some_and(|known| known != job.counts());
        if !wait.is_zero() && !has_changed(&job) {
            let deadline = poll_deadline(wait);
            let mut states = auth.server.states.clone();
            let waiting = async {
                loop {
                    let Some(now) = states.borrow_and_update().jobs().get(job.id).cloned() else { break };
                    job = now;
                    if has_changed(&job) || !auth.server.next_state(&mut states, deadline).await {
                        break;
                    }
                }
            };
            auth.long_poll(waiting).await?;
        }
        Ok(job.view(with_commands))
    }

    pub async fn get_spec(&self, job: &JobRef) -> Result<Arc<JobSpec>> {
        let job = self.managed_job(job).await?;
        if job.spec.driven {
            let message = format!("an adapter drives job {}, so it has no job file", job.id);
            return Err(Error::failed_precondition(message));
        }
        Ok(job.spec.clone())
    }

    /// Says why a job waits, and who preempted its tasks.
    pub async fn explain(&self, job: &JobRef) -> Result<Explanation> {
        let job = self.job(job).await?;
        let explanation = self.server().observer.observe(move |planner, state, now| {
            planner.explain(state, state.jobs().get(job.id).unwrap_or(&job), now)
        });
        explanation.await
    }

    pub async fn list_jobs(self, query: JobQuery) -> Result<Page<JobView, u64>> {
        query.filter.check()?;
        run_blocking(move || self.find_jobs(&query)).await
    }

    fn find_jobs(&self, query: &JobQuery) -> Page<JobView, u64> {
        let jobs = self.state.jobs();
        let size = page_size(query.limit);
        let ids = match query.from {
            from @ 1.. if query.newest_first => JobId(0)..=JobId(from),
            from => JobId(from)..=JobId(u64::MAX),
        };
        let matches = |job: &&Arc<Job>| {
            ids.contains(&job.id)
                && query.filter.admits(job.id, &job.spec, &job.queue_path, &job.user, || job.progress())
                && (!query.managed || self.may_manage(job))
        };
        let mut candidates: Box<dyn DoubleEndedIterator<Item = _>> =
            if query.all && !query.filter.is_for_live_jobs() {
                Box::new(jobs.all().range(ids.clone()).map(|(_, job)| job))
            } else {
                Box::new(jobs.live_in(ids.clone()))
            };
        if query.newest_first {
            candidates = Box::new(candidates.rev());
        }
        let recent = jobs.finished().iter().rev().filter_map(|(_, id)| jobs.get(*id));
        let recent = recent.take(if query.all { 0 } else { RECENT_JOBS }).filter(matches);
        let mut listed = Vec::from_iter(candidates.filter(matches).take(size + 1).chain(recent));
        listed.sort_by_key(|job| job.id);
        if query.newest_first {
            listed.reverse();
        }
        Page::of(listed.into_iter(), size, |job| job.summary(), |job| job.id.0)
    }

    /// Only a caller who may manage the job sees the tasks' sweep values.
    pub async fn list_tasks(
        &self,
        job: &JobRef,
        only: Option<Progress>,
        from: TaskPosition,
        limit: u32,
    ) -> Result<Page<TaskView, TaskPosition>> {
        let job = self.job(job).await?;
        let size = page_size(limit);
        let tasks = Vec::from_iter(job.tasks(self.state.nodes(), from, only).take(size + 1));
        let mut with_values = self.may_manage(&job);
        let mut items = Vec::new();
        let mut bytes = 0;
        for (group, mut task) in tasks {
            if items.len() == size || bytes > VALUE_BYTES_IN_A_PAGE {
                return Ok(Page { items, next: Some((group, task.index)) });
            }
            if with_values {
                // A finished job's list may have been evicted.
                let values = self.server().values_of(&job, group, task.index).await;
                with_values = values.is_ok();
                task.values = values.unwrap_or_default();
                bytes += task.values.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>();
            }
            items.push(task);
        }
        Ok(Page { items, next: None })
    }

    pub async fn list_outputs(
        &self,
        job: &JobRef,
        from: TaskPosition,
    ) -> Result<Page<OutputView, TaskPosition>> {
        let job = self.managed_job(job).await?;
        let outputs = self.state.output_views(&job, from);
        Ok(Page::of(outputs, OUTPUTS_IN_A_PAGE, |(_, view)| view, |(group, view)| (group, view.index)))
    }
}
