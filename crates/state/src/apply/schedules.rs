//! Schedules being set, fired and removed. A firing and its job are one step, so neither comes without the other.

use std::sync::Arc;

use allot_model::{
    Condition, Dependency, Event, Identity, JobId, JobSpec, Name, Overlap, Recurrence, SCHEDULE, Timestamp,
    limits,
};

use super::Step;
use crate::schedules::SkipReason;
use crate::{Change, CommandResult, Firing, Rejection, Reply, Schedule, Stale, State};

impl State {
    /// A schedule keeps its blobs as a live job does.
    pub(crate) fn keep_blobs_of(&mut self, spec: &JobSpec, now: Option<Timestamp>) {
        spec.blobs()
            .into_iter()
            .for_each(|digest| self.blobs.refer(digest, now, |references| references.jobs += 1));
    }

    fn drop_schedule(&mut self, user: &Name, name: &Name) -> Option<Schedule> {
        let schedule = self.schedules.remove(self.schedules.named(user, name)?.id)?;
        schedule
            .spec
            .blobs()
            .into_iter()
            .for_each(|digest| self.blobs.refer(digest, Some(self.clock), |references| references.jobs -= 1));
        Some(schedule)
    }
}

impl Step<'_> {
    pub(super) fn set_schedule(
        &mut self,
        owner: &Identity,
        recurrence: Recurrence,
        spec: Arc<JobSpec>,
        first: Timestamp,
    ) -> CommandResult {
        let state = &mut *self.state;
        state.dry_run(owner, Change::Submit(spec.clone()))?;
        let own = state.schedules.all().filter(|schedule| schedule.owner.user == owner.user).count();
        let is_full = own >= limits::SCHEDULES_PER_USER || state.schedules.all().count() >= limits::SCHEDULES;
        let earlier = state.drop_schedule(&owner.user, &recurrence.name);
        if is_full && earlier.is_none() {
            return Err(Rejection::TooManySchedules);
        }
        state.keep_blobs_of(&spec, Some(state.clock));
        state.schedules.last_id += 1;
        self.events.push(Event::ScheduleSet { name: recurrence.name.clone(), by: owner.user.clone() });
        let (runs, skipped, last_job, unfinished) =
            earlier.map(|it| (it.runs, it.skipped, it.last_job, it.unfinished)).unwrap_or_default();
        let id = state.schedules.last_id;
        let owner = owner.clone();
        state.schedules.insert(Schedule {
            id,
            owner,
            recurrence,
            spec,
            next: Some(first),
            runs,
            skipped,
            last_job,
            unfinished,
            last_skip: None,
        });
        Ok(Reply::Done)
    }

    pub(super) fn remove_schedule(&mut self, author: &Identity, user: Name, name: Name) -> CommandResult {
        if !author.may_manage(&user) {
            return Err(Rejection::NotAdmin);
        }
        self.state
            .drop_schedule(&user, &name)
            .ok_or_else(|| Rejection::NoSuchSchedule { user, name: name.clone() })?;
        self.events.push(Event::ScheduleRemoved { name, by: author.user.clone() });
        Ok(Reply::Done)
    }

    pub(super) fn fire(&mut self, Firing { schedule: id, at, next }: Firing) -> Result<(), Stale> {
        let is_due = self.state.schedules.get(id).is_some_and(|schedule| schedule.next == Some(at))
            && next.is_none_or(|next| next > at);
        let mut schedule = is_due.then(|| self.state.schedules.remove(id)).flatten().ok_or(Stale::NotDue)?;
        let is_serial = schedule.recurrence.overlap != Overlap::Allow;
        schedule
            .unfinished
            .retain(|id| is_serial && self.state.jobs.get(*id).is_some_and(|job| job.is_live()));
        match self.run(&schedule, at) {
            Ok(job) => {
                schedule.runs += 1;
                schedule.last_job = Some(job);
                schedule.last_skip = None;
                schedule.unfinished.push(job);
            }
            Err(lapse) => {
                self.events.push(Event::FiringSkipped {
                    name: schedule.recurrence.name.clone(),
                    at,
                    cause: lapse.to_string(),
                });
                schedule.skipped += 1;
                schedule.last_skip = Some(lapse);
            }
        }
        self.state.schedules.insert(Schedule { next, ..schedule });
        Ok(())
    }

    fn run(
        &mut self,
        Schedule { owner, recurrence, spec, unfinished, .. }: &Schedule,
        at: Timestamp,
    ) -> Result<JobId, SkipReason> {
        if !self
            .state
            .tokens
            .named(&owner.user)
            .any(|token| token.identity == *owner && token.is_valid_at(self.state.stamp))
        {
            return Err(SkipReason::OwnerGone);
        }
        let mut spec = JobSpec::clone(spec);
        spec.labels.insert(SCHEDULE.into(), recurrence.name.to_string());
        for launch in spec.groups.iter_mut().flat_map(|group| &mut group.launch) {
            launch.env.insert("ALLOT_SCHEDULED_AT".into(), at.to_string());
        }
        // A run that was itself made late, as after a failover, is no reason to skip or stop another.
        let is_earlier = |id: &&JobId| {
            self.state.jobs.get(**id).is_some_and(|job| job.submitted_at < at && !job.cancelled)
        };
        let overlapped = Vec::from_iter(unfinished.iter().filter(is_earlier).copied());
        if let Some(first) = unfinished.first()
            && (unfinished.len() >= limits::UNFINISHED_RUNS
                || recurrence.overlap == Overlap::Skip && !overlapped.is_empty())
        {
            return Err(SkipReason::Overlapped(*first));
        }
        // For all, since any of them may be cancelled before its turn.
        spec.after.extend(
            unfinished.iter().map(|job| Dependency { on: (*job).into(), condition: Condition::Ended }),
        );
        let id = self.state.jobs.next_id();
        self.submit(owner, owner, spec.into()).map_err(SkipReason::Refused)?;
        for job in overlapped.into_iter().rev().filter(|_| recurrence.overlap == Overlap::Replace) {
            self.events.push(Event::JobCancelled { job, by: owner.user.clone() });
            self.cancel_tasks(job, None);
        }
        Ok(id)
    }
}
