//! Changes to a live job.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use allot_model::{
    AttemptId, End, Event, Identity, Indexes, JobChange, JobChanged, JobId, JobRef, JobSpec, JobUpdate, Name,
    TaskChoice, TaskId, UpdateError, limits,
};

use super::Step;
use crate::queues::Destination;
use crate::{CommandResult, Job, Rejection, Reply, State, Stop};

impl Job {
    pub(super) fn hindered(&self, why: UpdateError) -> Rejection {
        Rejection::UpdateRefused { job: self.id, why }
    }

    fn group_named(&self, name: Option<&Name>) -> Result<usize, Rejection> {
        let found = match name {
            Some(name) => self
                .spec
                .groups
                .iter()
                .position(|group| group.name == *name)
                .ok_or_else(|| UpdateError::NoSuchGroup(name.clone())),
            None => (self.groups.len() == 1).then_some(0).ok_or(UpdateError::WhichGroup),
        };
        found.map_err(|why| self.hindered(why))
    }

    /// Each with its group's position.
    pub(super) fn find_tasks<'a>(
        &self,
        choices: &'a [TaskChoice],
    ) -> Result<Vec<(usize, &'a Indexes)>, Rejection> {
        let named: u64 =
            choices.iter().filter(|it| it.indexes.is_sound()).map(|it| u64::from(it.indexes.count())).sum();
        let find = |TaskChoice { group, indexes }: &'a TaskChoice| {
            let at = self.group_named(group.as_ref())?;
            indexes.is_sound().then_some(()).ok_or(Rejection::Malformed)?;
            let missing = self.spec.groups[at].all_indexes().first_missing(indexes);
            missing.map_or(Ok((at, indexes)), |index| Err(self.hindered(UpdateError::NoSuchTask(index))))
        };
        let found = choices.iter().map(find).collect::<Result<_, _>>()?;
        (named <= limits::TASKS_PER_JOB.into())
            .then_some(found)
            .ok_or_else(|| self.hindered(UpdateError::TooManyTasks))
    }
}

impl State {
    pub(super) fn release_holds_of(&mut self, id: JobId) {
        Vec::from_iter(self.nodes.nominations_of(id).map(|(_, hold)| hold.id))
            .into_iter()
            .for_each(|hold| drop(self.remove_hold(id, hold)));
    }

    /// Has the agents told again of the job's attempts.
    pub(super) fn revise_attempts(&mut self, job: &Job) {
        BTreeSet::from_iter(job.live_attempts().map(|(_, attempt)| attempt.node))
            .into_iter()
            .for_each(|node| self.nodes.revise(node));
    }
}

impl Step<'_> {
    pub(super) fn change_job(
        &mut self,
        author: &Identity,
        job: &JobRef,
        change: Arc<JobChange>,
    ) -> CommandResult {
        let job = self.state.jobs.find(job, &author.user)?.clone();
        if !self.state.may_manage(author, &job) {
            return Err(Rejection::NotOwner { job: job.id, owner: job.user.clone() });
        }
        let mut changed = JobChanged { id: job.id, tasks: 0, revived: Vec::new() };
        let first_event = self.events.len();
        match &*change {
            _ if job.spec.driven => return Err(job.hindered(UpdateError::Driven)),
            _ if job.is_live() && job.cancelled => return Err(job.hindered(UpdateError::Stopping)),
            JobChange::Retry { tasks, memory, time_limit } => {
                changed = self.retry(&job, tasks, *memory, *time_limit)?
            }
            _ if !job.is_live() => return Err(job.hindered(UpdateError::Finished)),
            JobChange::Update(update) => self.update(author, &job, update)?,
            JobChange::Hold(is_held) => self.hold(&job, *is_held),
            JobChange::CancelTasks { tasks, grace } => {
                changed.tasks = self.cancel_some(&job, tasks, *grace)?
            }
        }
        self.events.insert(
            first_event,
            Event::JobChanged { job: job.id, by: author.user.clone(), change, tasks: changed.tasks },
        );
        self.next_generation();
        Ok(Reply::JobChanged(changed.into()))
    }

    /// One that has not started gives up its place among the running jobs.
    fn hold(&mut self, job: &Job, is_held: bool) {
        let state = &mut *self.state;
        state.release_holds_of(job.id);
        for group in state.jobs.get_mut(job.id).into_iter().flat_map(|job| &mut job.groups) {
            if std::mem::replace(&mut group.is_held, is_held) {
                group.waiting_since = state.clock;
            }
        }
        let is_limited = state.queues.job_limits(job.queue, &job.user).next().is_some();
        self.set_admitted(job.id, job.admitted && !(is_held && is_limited && job.started_at.is_none()));
    }

    fn cancel_some(
        &mut self,
        job: &Job,
        choices: &[TaskChoice],
        grace: Option<Duration>,
    ) -> Result<u32, Rejection> {
        let chosen = job.find_tasks(choices)?;
        let state = &mut *self.state;
        let mut count = 0;
        if chosen.iter().any(|(group, _)| job.spec.gang_of(*group as u32).is_some()) {
            return Err(job.hindered(UpdateError::Gang));
        }
        state.release_holds_of(job.id);
        for (group, index) in chosen
            .into_iter()
            .flat_map(|(group, indexes)| indexes.starting_at(0).map(move |index| (group, index)))
        {
            let task = TaskId { job: job.id, group: group as u32, index };
            if let Some(attempt) = job.groups[group].live(index) {
                let stop = Stop { end: End::Cancelled, grace: grace.unwrap_or(job.spec.groups[group].grace) };
                state.stop(AttemptId { task, number: attempt.number }, stop, None);
                count += 1;
            } else if let Some(backoff) =
                state.jobs.get_mut(job.id).and_then(|job| job.groups[group].cancel_task(index))
            {
                backoff.into_iter().for_each(|until| _ = state.jobs.backoffs.remove(&(until, task)));
                count += 1;
            }
        }
        state.jobs.get_mut(job.id).into_iter().for_each(|job| job.review_groups(state.clock));
        self.recount(job.id, job.counts());
        Ok(count)
    }

    fn update(&mut self, author: &Identity, job: &Job, update: &JobUpdate) -> Result<(), Rejection> {
        let state = &mut *self.state;
        let mut spec = JobSpec::clone(&job.spec);
        let only = (update.group.is_some() || update.count.is_some())
            .then(|| job.group_named(update.group.as_ref()))
            .transpose()?;
        spec.priority = update.priority.unwrap_or(spec.priority);
        for (_, group) in
            spec.groups.iter_mut().enumerate().filter(|(at, _)| only.is_none_or(|only| only == *at))
        {
            group.time_limit = update.time_limit.or(group.time_limit);
        }
        if let Some((at, count)) = only.zip(update.count) {
            state.check_count(job, at, count).map_err(|why| job.hindered(why))?;
            spec.groups[at].count = count;
        }
        // A queue's admin must not be a way into a queue that is closed to the owner.
        let mover = if author.is_admin() { author } else { &job.owner };
        let destination = match update.queue.as_ref().filter(|queue| **queue != job.queue_path) {
            Some(_) if job.counts().running > 0 => return Err(job.hindered(UpdateError::Running)),
            Some(queue) if author.is_admin() => state.queues.enter(queue.clone(), false, author)?,
            Some(queue) => state.queues.place(Some(queue), &spec.labels, mover)?,
            None => Destination::Existing(state.queues.get(job.queue).cloned().ok_or(Rejection::Malformed)?),
        };
        if update.priority.is_some() || update.queue.is_some() {
            state.queues.check_priority(&destination, spec.priority, author)?;
        }
        spec.queue = update.queue.clone().or(spec.queue);

        state.release_holds_of(job.id);
        state.admission.remove(job, &state.queues);
        let queue = self.settle_in(destination);
        let state = &mut *self.state;
        let has_moved = queue.id != job.queue;
        state.jobs.respecify(job.id, spec, |groups, spec| {
            only.into_iter().for_each(|at| groups[at].rebuild_indexes(spec.groups[at].count, false));
        });
        let Some(now) = state.jobs.get_mut(job.id) else { return Ok(()) };
        now.review_groups(state.clock);
        if has_moved {
            now.queue = queue.id;
            now.queue_path = queue.path.clone();
            now.admitted =
                now.awaits.is_empty() && state.queues.job_limits(queue.id, &now.user).next().is_none();
            state.queues.recount(queue.id, None, Some(job.counts()));
            state.queues.recount(job.queue, Some(job.counts()), None);
            self.events.extend(
                state
                    .queues
                    .vacate(job.queue, state.clock)
                    .into_iter()
                    .map(|queue| Event::QueueDrained { queue }),
            );
        }
        state.admission.add(now, &state.queues);
        if update.time_limit.is_some() {
            state.revise_attempts(job);
        }
        self.recount(job.id, job.counts());
        Ok(())
    }
}

impl State {
    fn check_count(&self, job: &Job, at: usize, count: u32) -> Result<(), UpdateError> {
        let spec = &job.spec;
        let own = &job.spec.groups[at];
        let is_linked = spec
            .groups
            .iter()
            .any(|other| other.after_each == Some(at as u32) || other.outputs_of.contains(&(at as u32)));
        let follows = job.follows.is_some()
            || own.after_each.is_some()
            || self.jobs.all().range(job.id..).any(|(_, other)| other.follows == Some(job.id));
        match job.groups[at].least_count().max(1) {
            _ if own.sweep().is_some()
                || own.indexes.is_some()
                || spec.gang_of(at as u32).is_some()
                || is_linked
                || follows =>
            {
                Err(UpdateError::CountIsFixed)
            }
            least if count < least => Err(UpdateError::Started(least)),
            _ if spec.task_count() - u64::from(own.count) + u64::from(count)
                > limits::TASKS_PER_JOB.into() =>
            {
                Err(UpdateError::TooManyTasks)
            }
            _ => Ok(()),
        }
    }
}
