//! Running a job's failures again, and reviving the jobs that gave up on it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use allot_model::{Event, JobChanged, JobId, JobSpec, Progress, Resource, TaskChoice, UpdateError, limits};

use super::Step;
use crate::queues::Destination;
use crate::{Job, Rejection, State};

/// By group.
type Tasks = BTreeMap<usize, BTreeSet<u32>>;

impl Job {
    /// The finished tasks that are to run again. A gang's all do, if one does.
    fn failures(&self, choices: &[TaskChoice]) -> Result<Tasks, Rejection> {
        let mut tasks = Tasks::new();
        for (at, indexes) in self.find_tasks(choices)? {
            let has_failed = |index: &u32| {
                self.groups[at]
                    .finished
                    .get(*index)
                    .is_some_and(|outcome| outcome.progress() != Progress::Succeeded)
            };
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
        Ok(tasks)
    }

    /// Whether its cancellation caught tasks that had never run.
    fn is_cut_short(&self) -> bool {
        let recorded =
            |group: &crate::Group| group.finished.ranges(0).map(|(indexes, _)| indexes.len()).sum::<usize>();
        self.cancelled && self.groups.iter().any(|group| recorded(group) < group.counts().total() as usize)
    }
}

impl State {
    /// Where a finished job would go if it came back.
    fn check_return(&self, job: &Job) -> Result<Destination, Rejection> {
        self.jobs.check_room(&job.user, &job.spec)?;
        if let Some(key) = &job.spec.key
            && let Some(newer) =
                self.jobs.newest_with_key(key, &job.user).filter(|newest| newest.id != job.id)
        {
            // A key means the newest job that has it, which must be the live one.
            return Err(Rejection::KeyPassed { key: key.clone(), job: newer.id });
        }
        job.spec
            .blobs()
            .into_iter()
            .try_for_each(|digest| self.blobs.get(digest).map(drop).ok_or(Rejection::NoSuchBlob(digest)))?;
        if let Some(pool) = job.spec.pool.clone().filter(|pool| !self.is_open(pool, job)) {
            return Err(Rejection::PoolClosed { pool, user: job.user.clone() });
        }
        let again = self.queues.enter(job.queue_path.clone(), false, &job.owner);
        again.or_else(|refusal| {
            self.queues.place(job.spec.queue.as_ref(), &job.spec.labels, &job.owner).map_err(|_| refusal)
        })
    }
}

impl Step<'_> {
    pub(super) fn retry(
        &mut self,
        job: &Job,
        choices: &[TaskChoice],
        memory: Option<u64>,
        time_limit: Option<Duration>,
    ) -> Result<JobChanged, Rejection> {
        let tasks = job.failures(choices)?;
        let is_cut_short = job.is_cut_short();
        let is_touched = |at: &usize| tasks.contains_key(at) || is_cut_short;
        let hindrance = match job.unmet {
            Some(unmet) => Some(UpdateError::Unmet(unmet.dependency.on)),
            None if is_cut_short && !choices.is_empty() => Some(UpdateError::CutShort),
            None if tasks.is_empty() && !is_cut_short => Some(
                job.follows
                    .filter(|_| job.counts().cancelled > 0)
                    .map_or(UpdateError::NothingToRetry, UpdateError::Unmet),
            ),
            None => (memory.is_some() && tasks.keys().any(|at| job.groups[*at].counts().running > 0))
                .then_some(UpdateError::Running),
        };
        hindrance.map_or(Ok(()), |why| Err(job.hindered(why)))?;
        if memory.is_some_and(|bytes| !(1..=limits::AMOUNT).contains(&bytes)) {
            return Err(Rejection::Malformed);
        }
        let mut spec = JobSpec::clone(&job.spec);
        for (_, group) in spec.groups.iter_mut().enumerate().filter(|(at, _)| is_touched(at)) {
            memory.into_iter().for_each(|bytes| group.request.set(&Resource::Memory, bytes));
            group.time_limit = time_limit.or(group.time_limit);
        }
        // Its reader has gone.
        spec.groups
            .iter_mut()
            .flat_map(|group| &mut group.launch)
            .filter(|_| !job.is_live())
            .for_each(|launch| launch.attached = false);
        self.reopen(job, spec.into(), &tasks)?;
        if time_limit.is_some() {
            self.state.revise_attempts(job);
        }
        let named: usize = tasks.values().map(BTreeSet::len).sum();
        let waiting = self.state.jobs.get(job.id).map_or(0, |now| now.counts().waiting);
        Ok(JobChanged {
            id: job.id,
            tasks: if is_cut_short { waiting } else { named as u32 },
            revived: self.revive_after(job.id),
        })
    }

    /// A job waits only for older ones, so one pass in order finds them all.
    fn revive_after(&mut self, id: JobId) -> Vec<JobId> {
        let mut live_again = BTreeSet::from([id]);
        let mut revived = Vec::new();
        for (_, job) in self.state.jobs.all().clone().range(id..).filter(|(_, job)| !job.cancelled) {
            let gave_up_on = job
                .unmet
                .map(|unmet| unmet.dependency.on)
                .or(job.follows.filter(|_| job.counts().cancelled > 0));
            if let Some(after) = gave_up_on.filter(|other| live_again.contains(other))
                && let Some(job) = self.state.jobs.get(job.id).cloned()
                && self.reopen(&job, job.spec.clone(), &Tasks::new()).is_ok()
                && self.state.jobs.get(job.id).is_some_and(|job| job.is_live())
            {
                self.events.push(Event::JobRevived { job: job.id, after });
                live_again.insert(job.id);
                revived.push(job.id);
            }
        }
        revived
    }

    /// Lets `tasks` wait again, and with them whatever in the job had given up. A finished job becomes live.
    fn reopen(&mut self, job: &Job, spec: Arc<JobSpec>, tasks: &Tasks) -> Result<(), Rejection> {
        if job.is_live() {
            self.state.release_holds_of(job.id);
        } else {
            let queue = self.state.check_return(job).map(|destination| self.settle_in(destination))?;
            let state = &mut *self.state;
            let awaits = if job.started_at.is_some() { Vec::new() } else { job.after.clone() };
            let awaits = Vec::from_iter(
                awaits.into_iter().filter(|dependency| state.jobs.get(dependency.on).is_some()),
            );
            let admitted = awaits.is_empty() && state.queues.job_limits(queue.id, &job.user).next().is_none();
            let queue_path = queue.path.clone();
            let finished_at = None;
            let unmet = None;
            let job = Job {
                queue: queue.id,
                queue_path,
                finished_at,
                unmet,
                awaits,
                admitted,
                cancelled: false,
                gave_up: false,
                ..job.clone()
            };
            state.jobs.forget(job.id);
            state.keep_blobs_of(&job.spec, Some(state.clock));
            state.queues.recount(job.queue, None, Some(job.counts()));
            state.admission.add(&job, &state.queues);
            state.jobs.insert(job);
        }
        let clock = self.state.clock;
        let state = &mut *self.state;
        state.jobs.respecify(job.id, JobSpec::clone(&spec), |groups, spec| {
            for (at, (group, spec)) in groups.iter_mut().zip(&spec.groups).enumerate() {
                group.wait_again(!spec.after.is_empty(), clock);
                group.is_held &= job.is_live();
                tasks.get(&at).into_iter().flatten().for_each(|index| group.reopen(*index));
                group.rebuild_indexes(spec.count, false);
            }
        });
        self.catch_up(job.id, job.counts());
        Ok(())
    }
}
