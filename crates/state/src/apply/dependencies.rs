//! Jobs that wait for jobs, and groups that wait for groups.
//!
//! A dependency is struck off when it is met, so nothing ever waits on a finished job.

use allot_model::{Dependency, JobId, JobSpec, Name, Progress, TaskCounts, TaskId, Timestamp};

use super::Step;
use crate::{Group, Job, Rejection, State, UnmetDependency};

impl State {
    /// A job can name only those that came before it, so jobs never wait in a circle.
    pub(super) fn resolve_after(
        &self,
        spec: &JobSpec,
        user: &Name,
    ) -> Result<Vec<Dependency<JobId>>, Rejection> {
        let resolve = |Dependency { on, condition }: &Dependency<_>| {
            Ok(Dependency { on: self.jobs.find(on, user)?.id, condition: *condition })
        };
        spec.after.iter().map(resolve).collect()
    }

    pub(super) fn resolve_leader(&self, spec: &JobSpec, user: &Name) -> Result<Option<JobId>, Rejection> {
        let Some(leader) = spec.after_each.as_ref().map(|job| self.jobs.find(job, user)).transpose()? else {
            return Ok(None);
        };
        let indexes = leader.spec.groups[0].all_indexes();
        let is_alike = leader.groups.len() == 1
            && !leader.spec.driven
            && spec.groups.iter().all(|group| group.after_each.is_some() || group.all_indexes() == indexes);
        if is_alike { Ok(Some(leader.id)) } else { Err(Rejection::UnlikeIndexes { job: leader.id, indexes }) }
    }

    /// Releases the tasks that waited for this one to succeed.
    pub(super) fn release_followers(&mut self, task: TaskId) {
        let is_followed = self
            .jobs
            .get(task.job)
            .is_some_and(|job| job.spec.groups.iter().any(|group| group.after_each == Some(task.group)));
        let own = is_followed.then_some((task.job, Some(task.group)));
        for (id, leader) in self.jobs.followers_of(task.job).into_iter().map(|id| (id, None)).chain(own) {
            self.jobs
                .get_mut(id)
                .into_iter()
                .flat_map(|job| job.following(leader))
                .for_each(|group| group.release_task(task.index, self.clock));
        }
    }
}

impl Job {
    /// The groups that go index by index with that one or, with none, with the job that it follows.
    fn following(&mut self, leader: Option<u32>) -> impl Iterator<Item = &mut Group> {
        self.groups
            .iter_mut()
            .zip(&self.spec.groups)
            .filter(move |(_, spec)| spec.after_each == leader)
            .map(|(group, _)| group)
    }

    /// After a group has finished: releases those that waited for it, or skips them.
    pub(super) fn review_groups(&mut self, now: Timestamp) {
        let verdict = |groups: &[Group], after: &[Dependency<u32>]| {
            let mut verdicts =
                after.iter().map(|it| it.condition.is_met_by(groups[it.on as usize].progress()));
            if verdicts.clone().any(|met| met == Some(false)) {
                Some(false)
            } else {
                verdicts.all(|met| met.is_some()).then_some(true)
            }
        };
        loop {
            let mut blocked = (0..self.groups.len()).filter(|at| self.groups[*at].is_blocked());
            if let Some((at, is_met)) =
                blocked.find_map(|at| Some((at, verdict(&self.groups, &self.spec.groups[at].after)?)))
            {
                if is_met {
                    self.groups[at].release(now)
                } else {
                    self.groups[at].skip()
                }
                continue;
            }
            let leader_of = |at: usize| {
                Some(&self.groups[self.spec.groups[at].after_each? as usize])
                    .filter(|leader| leader.progress().is_finished())
            };
            let mut following = (0..self.groups.len()).filter(|at| self.groups[*at].is_following());
            let Some((at, is_skipped)) = following.find_map(|at| Some((at, leader_of(at)?.is_skipped())))
            else {
                return;
            };
            self.groups[at].stop_following();
            if is_skipped {
                self.groups[at].skip();
            }
        }
    }
}

impl Step<'_> {
    /// Tells those that wait for a finished job, and so on for each that this ends.
    pub(super) fn tell_dependents(&mut self, finished: JobId) {
        let mut finished = vec![finished];
        while let Some(id) = finished.pop() {
            let Some(progress) = self.state.jobs.get(id).map(|job| job.progress()) else { continue };
            for dependent in self.state.jobs.take_dependents(id) {
                finished.extend(self.strike_off(dependent, id, progress).then_some(dependent));
            }
            for follower in self.state.jobs.followers_of(id) {
                let Some(job) = self.state.jobs.get_mut(follower) else { continue };
                let before = job.counts();
                job.following(None).for_each(Group::stop_following);
                job.review_groups(self.state.clock);
                finished.extend(self.tally(follower, before).then_some(follower));
            }
        }
    }

    /// Tells a job that is new, or live again, of all that has happened to what it waits for.
    pub(super) fn catch_up(&mut self, id: JobId, before: TaskCounts) {
        let (state, Some(job)) = (&*self.state, self.state.jobs.get(id).cloned()) else { return };
        let is_finished = |id: &JobId| state.jobs.get(*id).is_some_and(|job| !job.is_live());
        let finished = Vec::from_iter(job.awaits.iter().map(|dependency| dependency.on).filter(is_finished));
        let leader = job.follows.and_then(|id| state.jobs.get(id)).cloned();
        let clock = state.clock;
        if let Some(now) = self.state.jobs.get_mut(id) {
            for (group, spec) in
                now.groups.iter_mut().zip(&job.spec.groups).filter(|(group, _)| group.is_following())
            {
                let source = spec
                    .after_each
                    .map(|at| &job.groups[at as usize])
                    .or(leader.as_ref().map(|leader| &leader.groups[0]));
                source
                    .into_iter()
                    .flat_map(Group::succeeded)
                    .for_each(|index| group.release_task(index, clock));
                if spec.after_each.is_none() && leader.as_ref().is_none_or(|leader| !leader.is_live()) {
                    group.stop_following();
                }
            }
            now.review_groups(clock);
        }
        drop(job);
        self.recount(id, before);
        finished.into_iter().for_each(|finished| self.tell_dependents(finished));
    }

    /// Returns whether that has ended the job.
    fn strike_off(&mut self, id: JobId, on: JobId, progress: Progress) -> bool {
        let state = &mut *self.state;
        let Some(job) = state.jobs.get_mut(id).filter(|job| job.is_live()) else { return false };
        let failed =
            job.awaits.iter().find(|it| it.on == on && it.condition.is_met_by(progress) == Some(false));
        if let Some(&dependency) = failed {
            let before = job.counts();
            job.unmet = Some(UnmetDependency { dependency, progress });
            job.groups.iter_mut().for_each(Group::skip);
            return self.tally(id, before);
        }
        job.awaits.retain(|dependency| dependency.on != on);
        if job.awaits.is_empty() {
            job.groups.iter_mut().for_each(|group| group.waiting_since = state.clock);
            job.admitted = state.queues.job_limits(job.queue, &job.user).next().is_none();
            state.admission.add(job, &state.queues);
        }
        false
    }
}
