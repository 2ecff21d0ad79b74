//! Runs a job's failed tasks again, and revives the jobs that ended because it had failed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::limits::{AMOUNT, Limits};
use allot_model::{Event, JobChanged, JobId, JobSpec, Progress, Resource, TaskChoice, UpdateError};

use super::Applier;
use crate::queues::Destination;
use crate::{Job, Rejection, State};

/// Task indexes, keyed by the position of their group.
type Tasks = BTreeMap<usize, BTreeSet<u32>>;

impl Job {
    /// The finished tasks that are to run again. If one member of a gang runs again, all do.
    fn tasks_to_retry(&self, choices: &[TaskChoice], limits: &Limits) -> Result<Tasks, Rejection> {
        let mut tasks = Tasks::new();
        for (at, indexes) in self.find_tasks(choices, limits)? {
            let finished = &self.groups[at].finished;
            let has_failed =
                |index: &u32| finished.get(*index).is_some_and(|last| last.progress() != Progress::Succeeded);
            tasks.entry(at).or_default().extend(indexes.starting_at(0).filter(has_failed));
        }
        for (at, group) in self.groups.iter().enumerate().filter(|_| choices.is_empty()) {
            let is_due =
                |progress| progress == Progress::Failed || progress == Progress::Cancelled && self.cancelled;
            let ranges = group.finished.ranges(0).filter(|(_, outcome)| is_due(outcome.progress()));
            tasks.insert(at, ranges.flat_map(|(indexes, _)| indexes).collect());
        }
        tasks.retain(|_, indexes| !indexes.is_empty());
        for at in BTreeSet::from_iter(tasks.keys().filter_map(|at| self.spec.gang_of(*at as u32)).flatten()) {
            tasks.insert(at as usize, (0..self.spec.groups[at as usize].count).collect());
        }
        for (&at, indexes) in &tasks {
            let spec = &self.spec.groups[at];
            let has_started =
                |index: &u32| self.groups[at].finished.get(*index).is_some_and(|last| last.attempt > 0);
            let would_rerun = spec.no_rerun && indexes.iter().any(has_started);
            ensure!(!would_rerun, self.refusal(UpdateError::NoRerun(spec.name.clone())));
        }
        Ok(tasks)
    }

    /// The job's `after_each` job, if some of this job's tasks were cancelled, as they are when that job
    /// fails.
    fn failed_upstream(&self) -> Option<JobId> {
        self.after_each.filter(|_| self.counts().cancelled > 0)
    }

    /// Whether the job was cancelled while some of its tasks had never run.
    fn has_unstarted_cancelled(&self) -> bool {
        let recorded =
            |group: &crate::Group| group.finished.ranges(0).map(|(indexes, _)| indexes.len()).sum::<usize>();
        self.cancelled && self.groups.iter().any(|group| recorded(group) < group.counts().total() as usize)
    }
}

impl State {
    /// Checks that a finished job may become live again, and returns the queue that it would go in.
    fn check_reopen(&self, job: &Job) -> Result<Destination, Rejection> {
        self.check_not_expired(job)?;
        self.check_quota(&job.owner, 0)?;
        self.jobs.check_limits(&job.user, &job.spec, self.limits())?;
        if let Some(key) = &job.spec.key
            && let Some(newer) =
                self.jobs.newest_with_key(key, &job.user).filter(|newest| newest.id != job.id)
        {
            // A key refers to the newest job that has it, so only that job may be live.
            return Err(Rejection::KeyReused { key: key.clone(), job: newer.id });
        }
        for digest in job.spec.blobs() {
            ensure!(self.blobs.get(digest).is_some(), Rejection::NoSuchBlob(digest));
        }
        if let Some(pool) = job.spec.pool.clone().filter(|pool| !self.is_open(pool, job)) {
            return Err(Rejection::PoolClosed { pool, user: job.user.clone() });
        }
        self.queues.enter(job.queue_path.clone(), &job.owner).or_else(|refusal| {
            let placed =
                self.queues.place(job.spec.queue.as_ref(), &job.spec.labels, &job.owner, self.limits());
            placed.map_err(|_| refusal)
        })
    }
}

impl Applier<'_> {
    pub(super) fn retry(
        &mut self,
        job: &Job,
        choices: &[TaskChoice],
        memory: Option<u64>,
        time_limit: Option<Duration>,
    ) -> Result<JobChanged, Rejection> {
        let tasks = job.tasks_to_retry(choices, self.state.limits())?;
        let has_unstarted_cancelled = job.has_unstarted_cancelled();
        let is_touched = |at: &usize| tasks.contains_key(at) || has_unstarted_cancelled;
        if let Some(unmet) = job.unmet {
            return Err(job.refusal(UpdateError::Unmet(unmet.dependency.on)));
        }
        ensure!(!has_unstarted_cancelled || choices.is_empty(), job.refusal(UpdateError::StoppedEarly));
        let why_empty = job.failed_upstream().map_or(UpdateError::NothingToRetry, UpdateError::Unmet);
        ensure!(has_unstarted_cancelled || !tasks.is_empty(), job.refusal(why_empty));
        if let Some(bytes) = memory {
            let is_running = tasks.keys().any(|at| job.groups[*at].counts().running > 0);
            ensure!(!is_running, job.refusal(UpdateError::Running));
            ensure!((1..=AMOUNT).contains(&bytes), Rejection::Malformed);
        }
        let mut spec = JobSpec::clone(&job.spec);
        for (_, group) in spec.groups.iter_mut().enumerate().filter(|(at, _)| is_touched(at)) {
            if let Some(bytes) = memory {
                group.request.set(&Resource::Memory, bytes);
            }
            group.time_limit = time_limit.or(group.time_limit);
        }
        if !job.is_live() {
            // The client that was attached to the finished job has gone.
            for launch in spec.groups.iter_mut().flat_map(|group| &mut group.launch) {
                launch.attached = false;
            }
        }
        self.reopen(job, spec, &tasks)?;
        if time_limit.is_some() {
            self.state.revise_attempts(job);
        }
        let retried: usize = tasks.values().map(BTreeSet::len).sum();
        let waiting = self.state.jobs.get(job.id).map_or(0, |job| job.counts().waiting);
        let tasks = if has_unstarted_cancelled { waiting } else { retried as u32 };
        Ok(JobChanged { id: job.id, tasks, revived: self.revive_after(job.id) })
    }

    /// Revives the jobs that ended because job `id` failed. A job depends only on older jobs, so one pass in
    /// order of id finds them all.
    fn revive_after(&mut self, id: JobId) -> Vec<JobId> {
        let mut live_again = BTreeSet::from([id]);
        let mut revived = Vec::new();
        for (_, job) in self.state.jobs.all().clone().range(id..).filter(|(_, job)| !job.cancelled) {
            let gave_up_on = job.unmet.map(|unmet| unmet.dependency.on).or(job.failed_upstream());
            if let Some(after) = gave_up_on.filter(|other| live_again.contains(other))
                && let Some(job) = self.state.jobs.get(job.id).cloned()
                && self.reopen(&job, JobSpec::clone(&job.spec), &Tasks::new()).is_ok()
                && self.state.jobs.get(job.id).is_some_and(|job| job.is_live())
            {
                self.events.push(Event::JobRevived { job: job.id, after });
                live_again.insert(job.id);
                revived.push(job.id);
            }
        }
        revived
    }

    /// Puts `tasks` back to waiting, with all the job's tasks that were skipped for a dependency. A finished
    /// job becomes live.
    fn reopen(&mut self, job: &Job, spec: JobSpec, tasks: &Tasks) -> Result<(), Rejection> {
        if job.is_live() {
            self.state.release_nominations_of(job.id);
        } else {
            let queue =
                self.state.check_reopen(job).map(|destination| self.get_or_create_queue(destination))?;
            let state = &mut *self.state;
            let mut awaits = if job.started_at.is_some() { Vec::new() } else { job.after.clone() };
            awaits.retain(|dependency| state.jobs.get(dependency.on).is_some());
            let mut job = Job {
                queue: queue.id,
                queue_path: queue.path.clone(),
                finished_at: None,
                unmet: None,
                admitted: awaits.is_empty() && !state.queues.limits_jobs(queue.id, &job.user),
                awaits,
                cancelled: false,
                gave_up: false,
                ..job.clone()
            };
            job.results.expires_at = None;
            state.jobs.purge(job.id);
            state.blobs.retain_inputs(&job.spec, &job.user, Some(state.clock));
            state.queues.recount(job.queue, None, Some(job.counts()));
            state.admission.add(&job, &state.queues);
            state.jobs.insert(job);
        }
        let clock = self.state.clock;
        self.state.jobs.replace_spec(job.id, spec, |groups, spec| {
            for (at, (group, spec)) in groups.iter_mut().zip(&spec.groups).enumerate() {
                group.wait_again(!spec.after.is_empty(), clock);
                group.is_held &= job.is_live();
                tasks.get(&at).into_iter().flatten().for_each(|index| group.reopen(*index));
                group.rebuild_indexes(spec.count, false);
            }
        });
        self.catch_up(job.id, job.counts());
        if job.groups.iter().any(|group| group.predates_restore(1)) {
            self.hold_if_no_rerun(job.id);
        }
        Ok(())
    }
}
